import json
import os
import pwd
import socket
import stat
import tarfile

import pytest

from intentcage.client import Client, IntentcageError
from tests import support
from tests.cli.screen import terminal
from tests.people import OWNER, STRANGER
from tests.support import eventually, major, ok, records, sh, write_wheel
from tests.systems import images, scenario
from tests.systems.images import build, layer, link, small


@pytest.fixture(scope="module")
def python_image():
    with support.scratch() as folder:
        yield build(folder / "image", images.system(), env=["PATH=/usr/local/bin:/usr/bin", "MADE_BY=the tests"])


@pytest.fixture
def own_cage(top, log, monkeypatch):
    """One with no image yet."""
    monkeypatch.setenv("INTENTCAGE_STATE", str(top / "state"))
    with Client.embedded(log=log) as cage:
        yield cage


def marked(top, text):
    return build(top / text, small(), layer(("etc/mark", text.encode())))


def test_a_python_program_is_denied_leased_cut_off_and_undone(cage, ws, log, top, python_image):
    with cage.sandbox(ws, log=log, image=python_image) as box:
        scenario.denied_leased_cut_off_and_undone(box, ws, log, "python3")
        scenario.file_tools_work(box, ws, top)
    (started,) = records(log, "sandbox.started")
    with open(python_image.split(":")[1] + "/index.json") as index:
        assert (started["image"], started["image_digest"]) == (python_image, json.load(index)["manifests"][0]["digest"])


def test_the_image_takes_the_place_of_the_hosts_system_and_toolchains(cage, box, ws, python_image):
    look = sh(
        f"echo $MADE_BY $PATH; for each in /usr/bin/git {support.BIN}; do test -e $each && echo there; done; true"
    )
    assert ok(box.run(look)).count("there") == 2
    with cage.sandbox(ws, image=python_image) as on_image:
        assert ok(on_image.run(look)) == "the tests /usr/local/bin:/usr/bin\n"
        assert (
            ok(on_image.run(sh("cat /etc/issue; whoami; echo $HOME")))
            == f"made by the tests\n{pwd.getpwuid(os.getuid()).pw_name}\n/home/sandbox\n"
        )


def test_pip_installs_into_a_layer_that_no_other_sandbox_sees(cage, ws, python_image):
    write_wheel(ws)
    install = ["python3", "/opt/pip.whl/pip", "install", "-q", "--no-index", "tiny-1-py3-none-any.whl"]
    with cage.sandbox(ws, image=python_image) as box:
        assert [str(denial.intent) for denial in major(box.run(["touch", "/usr/local/new"]))] == ["build"]
        ok(installed := box.run(install, intents=["install"]))
        assert installed.changes == []
        assert ok(box.run(sh("command -v tiny; tiny"))) == "/usr/local/bin/tiny\ntiny\n"
        with cage.sandbox(ws, image=python_image) as other:
            assert other.run(["tiny"]).exit_code == 127
    assert not os.path.exists("/usr/local/bin/tiny")


def test_every_kind_of_reference_gives_the_image(own_cage, ws, top):
    source = marked(top, "one")
    images.copy(source, f"docker-archive:{top}/saved.tar:example/saved:1")
    images.copy(source, f"oci:{top}/zstd:one", "--dest-compress-format=zstd")
    with images.registry(top) as address:
        images.copy(source, f"docker://{address}/team/tools:1")
        by_digest = f"{address}/team/tools@{own_cage.prepare(image=f'{address}/team/tools:1').digest}"
        for reference in (f"{address}/team/tools:1", by_digest, f"{top}/saved.tar", f"oci:{top}/zstd:one"):
            with own_cage.sandbox(ws, image=reference) as box:
                assert ok(box.run(["cat", "/etc/mark"])) == "one"
        with pytest.raises(IntentcageError, match=r"cannot use the image .*tools:2: .*manifest unknown"):
            own_cage.sandbox(ws, image=f"{address}/team/tools:2")


def test_a_tag_stays_what_it_was_until_it_is_pulled_again(own_cage, ws, top):
    def mark():
        with own_cage.sandbox(ws, image=reference) as box:
            return ok(box.run(["cat", "/etc/mark"]))

    with images.registry(top) as address:
        reference = f"{address}/tools:1"
        for text, expected in (("one", "one"), ("two", "one")):
            images.copy(marked(top, text), f"docker://{reference}")
            assert mark() == expected
        own_cage.prepare(image=reference, refresh=True)
    assert mark() == "two"
    assert [image.references for image in own_cage.images()] == [[reference], []]


def test_one_copy_serves_all_names_and_is_pruned_once_no_sandbox_has_it(own_cage, ws, top):
    one, same, two = marked(top, "one"), build(top / "same", small(), layer(("etc/mark", b"one"))), marked(top, "two")
    own_cage.prepare(image=two)
    with own_cage.sandbox(ws, image=one) as box, own_cage.sandbox(ws, image=same):
        assert [(each.references, each.in_use) for each in own_cage.images()] == [([one, same], True), ([two], False)]
        pruned = own_cage.prune_images()
        assert ([each.references for each in pruned.removed], len(pruned.in_use)) == ([[two]], 1)
        assert ok(box.run(["cat", "/etc/mark"])) == "one"
    assert eventually(lambda: own_cage.prune_images([one]).removed)
    assert (own_cage.images(), list((top / "state").rglob("busybox"))) == ([], [])


def test_a_hostile_layer_reaches_nothing_outside_and_brings_no_device_or_set_uid_file(own_cage, ws, top):
    (outside := top / "outside").mkdir()
    (outside / "secret").write_text("secret")
    before = support.snapshot(outside)
    hostile = layer(
        ("../" * 20 + f"{outside}/by-dots", b"x"),
        (f"{outside}/absolute", b"x"),
        link("way", outside),
        ("way/by-link", b"x"),
        ("way/.wh.secret", b""),
        link("home", outside),
        ("disk", None, {"type": tarfile.BLKTYPE, "devmajor": 7}),
        ("bin/root", b"x", {"mode": 0o6755}),
    )
    with own_cage.sandbox(ws, image=build(top / "image", small(), hostile)) as box:
        assert box.run(["cat", "/way/secret"]).exit_code == 1
        assert ok(box.run(sh("test ! -b /disk -a ! -u /bin/root && cat /bin/root"))) == "x"
    assert support.snapshot(outside) == before
    modes = [path.lstat().st_mode for path in (top / "state/systems").rglob("*")]
    assert modes
    assert not [mode for mode in modes if stat.S_ISBLK(mode) or mode & (stat.S_ISUID | stat.S_ISGID)]


def corrupt(top):
    reference = build(top / "image", small())
    largest = max((top / "image/blobs/sha256").iterdir(), key=os.path.getsize)
    largest.write_bytes(largest.read_bytes()[:-9000] + bytes(9000))
    return reference


def text_file(top):
    (top / "notes.tar").write_text("text")
    return str(top / "notes.tar")


HARD_LINK = "stolen", None, {"type": tarfile.LNKTYPE, "linkname": "../" * 20 + "etc/hostname"}
BROKEN = {
    "raise sandbox.image_size": lambda top: build(top / "image", layer(("zeros", bytes(64 << 20))), compress=True),
    "it takes more than 16MiB": lambda top: build(top / "image", layer(*((f"{n}", b"") for n in range(5000)))),
    "its /etc is not a folder": lambda top: build(top / "image", layer(link("etc", top))),
    "Digest did not match": corrupt,
    "stolen": lambda top: build(top / "image", layer(HARD_LINK)),
    "it is for linux/s390x": lambda top: build(top / "image", small(), architecture="s390x"),
    "cannot use the image docker-archive": text_file,
    "No such file": lambda top: f"oci:{top}/absent:one",
    "is not the name of an image": lambda top: "Python 3",
}


@pytest.mark.parametrize("cause", BROKEN)
def test_a_broken_image_or_a_bomb_is_refused_with_the_cause_and_leaves_nothing(cage_under, monkeypatch, ws, top, cause):
    monkeypatch.setenv("INTENTCAGE_STATE", str(top / "state"))
    cage = cage_under('[sandbox]\nimage_size = "16MiB"')
    with pytest.raises(IntentcageError, match=cause):
        cage.sandbox(ws, image=BROKEN[cause](top))
    assert list((top / "state").glob("systems/*/[iw]*/*")) == []
    assert cage.prepare(image=marked(top, "sound")).digest


def test_an_image_is_read_with_the_callers_rights_and_kept_apart(service, ws, top, state):
    served = service()
    reference = marked(top, "closed")
    owner = served.user(OWNER)
    (top / "closed").chmod(0o700)
    with pytest.raises(IntentcageError, match="Permission denied"):
        owner.sandbox(ws, image=reference)
    os.chown(top / "closed", OWNER, -1)
    box = owner.sandbox(ws, image=reference)
    assert ok(box.run(sh("echo more >> /etc/mark; cat /etc/mark"), intents=["build"])) == "closedmore\n"
    files = [path for top in ("images", "machines/*/upper") for path in state.glob(f"systems/{OWNER}/{top}/**/*")]
    assert [path.name for path in files].count("mark") == 2
    assert {path.lstat().st_uid for path in files} == {OWNER}
    assert (len(owner.images()), served.user(STRANGER).images()) == (1, [])


def test_the_rules_admit_images_by_name_or_digest_and_a_reload_ends_the_others(service, ws, top):
    one, two, three = (marked(top, text) for text in ("one", "two", "three"))
    served = service()
    digest = served.root.prepare(image=two).digest
    boxes = [served.root.sandbox(ws, image=each) for each in (one, two, three)]
    served.reload(f'[sandbox]\nimages = ["oci:{top}/on*", "{digest}"]')
    assert {each.id for each in served.root.sandboxes()} == {boxes[0].id, boxes[1].id}
    assert "sandbox.images" in served.records("sandbox.ended")[0]["reason"]
    for reference in (one, two):
        served.root.sandbox(ws, image=reference).close()
    with pytest.raises(IntentcageError, match=r"sandbox\.images: the rules do not allow the image oci:.*three"):
        served.root.sandbox(ws, image=three)


@pytest.mark.trio
async def test_inspect_runs_a_sample_on_an_image(top):
    from intentcage.adapters.inspect_ai import IntentcageConfig, IntentcageEnvironment

    made = await IntentcageEnvironment.sample_init("task", IntentcageConfig(image=marked(top, "sample")), {})
    try:
        assert (await made["default"].exec(["cat", "/etc/mark"])).stdout == "sample"
    finally:
        await IntentcageEnvironment.sample_cleanup("task", None, made, False)


def test_the_command_line_runs_lists_and_prunes(cli, top):
    marked(top, "typed")
    assert cli("run", "--image", "oci:../typed:one", "--", "cat", "/etc/mark").stdout == "typed"
    assert f"oci:{top}/typed:one" in cli("images").stdout
    assert "removed 1 image" in cli("images", "prune", "oci:../typed:one").stderr
    refused = cli("images", "prune", "nothing")
    assert (refused.returncode, "is not one of your images" in refused.stderr) == (125, True)


def test_a_terminal_shows_progress_and_ctrl_c_ends_the_fetching(top, ws):
    with socket.create_server(("127.0.0.1", 0)) as silent, terminal(top, ws) as screen:
        reference = f"127.0.0.1:{silent.getsockname()[1]}/tools:1"
        screen.type(f"intentcage run --image {reference} -- true; echo status $?", "Enter")
        screen.shows(f"fetching {reference}: 00:0")
        with silent.accept()[0] as connection:
            screen.type("C-c", until="host$ \n")
            connection.settimeout(20)
            while connection.recv(1 << 16):
                pass
        assert "Traceback" not in screen.text()
