import json
import os
import random
import signal
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from intentcage.client import Client, IntentcageError
from tests import disks, support
from tests.people import OWNER, STRANGER
from tests.support import eventually, ok, sh
from tests.systems.images import build, folder, layer, link, small

LISTING = sh("cd /opt; find . | sort | while read p; do stat -c '%N %f %u' $p; test -f $p && cat $p; done; true")


@pytest.fixture(scope="module")
def image():
    tools = (link(f"bin/{name}", "busybox") for name in "find sort stat mkdir rm mv ln chmod chown head true".split())
    files = ((f"opt/{a}/{b}", f"{a}{b}".encode()) for a in "ab" for b in "ab")
    with support.scratch() as top:
        yield build(top / "image", small(), layer(*tools, *files))


@pytest.fixture
def own_state(top, monkeypatch):
    monkeypatch.setenv("INTENTCAGE_STATE", str(top / "state"))
    return top / "state"


@pytest.fixture
def cage(own_state, cage_under):
    return cage_under('[sandbox]\nsnapshots = "24MiB"', extends='extends = "hosted"')


def test_a_snapshot_outlasts_its_sandbox_with_the_labels_and_goes_when_removed(cage, image, own_state):
    with cage.sandbox(image=image, workdir="/work") as box:
        box.files.write("a", "before")
        box.label("private")
        snapshot = box.snapshot()
        box.files.write("a", "after")
    assert cage.snapshots() == [snapshot] and snapshot.size < 1 << 20
    with cage.sandbox(snapshot=snapshot.id) as again:
        cage.remove_snapshot(snapshot.id)
        assert (again.workspace, again.files.read("a")) == ("/work", b"before")
        assert [each.labels for each in cage.sandboxes()] == [["private"]]
    with pytest.raises(IntentcageError, match=snapshot.id):
        cage.sandbox(snapshot=snapshot.id)
    eventually(lambda: not list(own_state.glob("systems/*/layers/*")))


@pytest.mark.parametrize("seed", [0, 1])
def test_every_fork_and_archive_has_what_its_sandbox_had_then(cage, image, top, seed):
    """More rounds than a machine can have layers."""
    chance = random.Random(seed)
    steps = ["echo {n} >> {a}", "mkdir -p {a}", "rm -rf {a}", "mv {a} {b}", "ln -s x{n} {a}", "chmod 7{m}0 {a}"]
    steps += ["chown {n} {a}", "rm -rf {a}; mkdir {a}", "ln {a} {b}"]
    box, taken = cage.sandbox(image=image, workdir="/work"), []
    for round in range(40):
        for _ in range(3):
            a, b = ("/opt/" + "/".join(chance.choices("abc", k=chance.randint(1, 2))) for _ in "ab")
            box.run(sh(chance.choice(steps).format(a=a, b=b, n=round, m=round % 8)))
        expected = ok(box.run(LISTING))
        taken += [(box.snapshot().id, expected)] if round % 13 == 0 else []
        fork = box.fork()
        assert ok(fork.run(LISTING)) == expected
        box, ending = (fork, box) if chance.random() < seed / 2 else (box, fork)
        ending.close()
    for id, expected in taken:
        cage.export_snapshot(id, top / "saved.tar")
        cage.remove_snapshot(id)
        with cage.sandbox(snapshot=cage.import_snapshot(top / "saved.tar").id) as again:
            assert ok(again.run(LISTING)) == expected


def test_snapshots_are_bounded_and_the_earlier_ones_stay(cage, image):
    with cage.sandbox(image=image, workdir="/work") as box:
        ok(box.run(sh("head -c 15000000 /dev/urandom > /opt/one")))
        first = box.snapshot()
        assert box.snapshot().size == first.size  # it shares the first one's files
        ok(box.run(sh("head -c 15000000 /dev/urandom > /opt/two")))
        with pytest.raises(IntentcageError, match="sandbox.snapshots"):
            box.snapshot()
    with cage.sandbox(snapshot=first.id) as again:
        assert ok(again.run(["ls", "/opt"])) == "a\nb\none\n"


HOSTILE = {
    "no path in a layer": lambda top: [folder("0"), ("0/../../../../../escaped", b"x")],
    "at 0/way/escaped": lambda top: [folder("0"), link("0/way", top), ("0/way/escaped", b"x")],
    "no such kind": lambda top: [folder("0"), ("0/disk", None, {"type": tarfile.BLKTYPE})],
    "at 0/linked": lambda top: [folder("0"), ("0/linked", None, {"type": tarfile.LNKTYPE, "linkname": "/etc/passwd"})],
    "ends before": lambda top: [folder("0")],
    "sandbox.snapshots": lambda top: [folder("0"), ("0/big", bytes(25 << 20))],
    "format 2": lambda top: [("snapshot.json", json.dumps({"format": 2}).encode())],
}


def test_a_hostile_archive_is_refused_with_the_cause(cage, image, top, own_state):
    with cage.sandbox(image=image, workdir="/work") as box:
        earlier = box.snapshot()
    for cause, entries in HOSTILE.items():
        (top / "bad.tar").write_bytes(layer(*entries(top)))
        with pytest.raises(IntentcageError, match=cause):
            cage.import_snapshot(top / "bad.tar")
    assert cage.snapshots() == [earlier] and not list(top.rglob("escaped"))
    eventually(lambda: not list(own_state.glob("systems/*/machines/*")))


def test_a_snapshot_belongs_to_its_user(service, image):
    served = service()
    owner, stranger = served.user(OWNER), served.user(STRANGER)
    box = owner.sandbox(image=image, workdir="/work")
    snapshot = box.snapshot()
    assert (owner.snapshots(), stranger.snapshots()) == ([snapshot], [])
    for attempt in (stranger.remove_snapshot, lambda id: stranger.sandbox(snapshot=id)):
        with pytest.raises(IntentcageError, match=snapshot.id):
            attempt(snapshot.id)
    with pytest.raises(IntentcageError):
        stranger.take_snapshot(box.id)
    owner.remove_snapshot(snapshot.id)


@pytest.mark.root
def test_a_full_disk_gives_an_error_and_loses_nothing(top, image, monkeypatch):
    with disks.image(top / "disk", "ext4") as disk:
        monkeypatch.setenv("INTENTCAGE_STATE", str(disk / "state"))
        with Client.embedded() as cage, cage.sandbox(image=image, workdir="/work") as box:
            box.files.write("a", "first")
            first = box.snapshot()
            ok(box.run(sh("head -c 20000000 /dev/zero > /opt/big"), intents=["build"]))
            filler = disks.fill(disk)
            with pytest.raises(IntentcageError, match="No space left"):
                box.snapshot()
            filler.unlink()
            assert cage.sandbox(snapshot=first.id).files.read("a") == b"first"
            assert box.fork().files.stat("/opt/big").size == 20000000


def test_a_daemon_that_is_killed_in_mid_snapshot_loses_nothing(top, image, own_state):
    serving = top / "socket", "--log", top / "log"
    with support.daemon(*serving) as daemon, Client.connect(top / "socket") as cage, ThreadPoolExecutor() as pool:
        box = cage.sandbox(image=image, workdir="/work", name="dev")
        first = box.snapshot()
        ok(box.run(sh("i=0; while [ $i -lt 4000 ]; do echo $i > /opt/$((i=i+1)); done"), intents=["build"]))
        taking = pool.submit(box.snapshot)
        eventually(lambda: list(own_state.glob("systems/*/machines/*/new/opt")))
        os.kill(daemon.inner, signal.SIGKILL)
        assert isinstance(taking.exception(), IntentcageError)
        daemon.wait()
    with support.daemon(*serving), Client.connect(top / "socket") as cage:
        assert cage.snapshots() == [first]
        assert ok(cage.sandbox(snapshot=first.id).run(["ls", "/opt"])) == "a\nb\n"
        assert len(cage.attach("dev").fork().files.list("/opt")) == 4002


def test_named_machines_and_their_forks_come_back_side_by_side(top, image, own_state):
    (top / "hosted.toml").write_text('version = 1\nextends = "hosted"\n')
    serving = top / "socket", "--rules", top / "hosted.toml", "--log", top / "log"

    def run(name, script):
        with Client.connect(top / "socket") as cage, cage.sandbox(snapshot=base, name=name, memory="1GiB") as box:
            said = ok(box.run(sh(script)))
            if script.startswith("echo"):
                box.fork(name=f"{name}.copy").close()
            return said

    with ThreadPoolExecutor(3) as pool:
        with support.daemon(*serving), Client.connect(top / "socket") as cage:
            with cage.sandbox(image=image, workdir="/opt") as box:
                ok(box.run(sh("echo > base")))
                base = box.snapshot().id
            list(pool.map(lambda name: run(name, f"echo {name} > own"), "abcd"))
        with support.daemon(*serving):
            names = [each for name in "abcd" for each in (name, f"{name}.copy")]
            assert list(pool.map(lambda name: run(name, "cat own"), names)) == [f"{name[0]}\n" for name in names]
