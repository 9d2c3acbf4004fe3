"""Folders beside the workspace: added at the start, or leased by `read` and `edit-outside`."""

import os

import pytest

from intentcage.client import Intent, IntentcageError, IntentRefused
from tests.support import GIT, host, major, ok, records, sh

SECRETS = (".env", "deep/server.pem", "secrets.yaml", "auth.json", "linked.txt", "secrets.yaml.bak")
HOST_RUNS = (".git/hooks/pre-commit", ".git/config", ".vscode/tasks.json", ".github/workflows/ci.yml", "argparse.py")


@pytest.fixture
def lib(top):
    """A repository next door, with secrets of several kinds."""
    (top / "lib/deep").mkdir(parents=True)
    host(top / "lib", f"echo 1 > code.py; echo out > .gitignore; {GIT} init -q; git add .; {GIT} commit -qm first")
    host(top / "lib", f"for f in {' '.join(SECRETS)}; do echo canary > $f; done; ln -s linked.txt .env.local")
    host(top / "lib", "mkdir -p .vscode .github/workflows")
    return top / "lib"


@pytest.fixture(params=["added", "leased", "allowed in the mandate"])
def writing(request, cage, ws, lib):
    """Runs a script that may change that repository."""
    intent = f"edit-outside paths={lib}"
    options = {"add_dirs": [lib]} if request.param == "added" else {"mandate": [intent]}
    with cage.sandbox(ws, **options) as box:
        yield lambda script: box.run(
            sh(script), **{"intents": [intent]} if request.param == "leased" else {"infer": True}
        )


def test_a_folder_next_door_can_be_changed_committed_and_undone(writing, lib):
    first = host(lib, "git rev-parse HEAD")
    result = writing(f"cd ../lib && echo 2 > code.py && mkdir new && echo 3 > new/a && {GIT} commit -qm second code.py")
    assert (ok(result), major(result)) == ("", [])
    assert host(lib, "cat code.py new/a; git log -1 --format=%s") == "2\n3\nsecond\n"
    assert f"{lib}/code.py" in [each.path for each in result.changes]
    assert not result.undo().left_alone
    assert host(lib, "cat code.py; git rev-parse HEAD; ls -d new || true") == f"1\n{first}"


def test_no_secret_comes_with_a_folder(writing):
    result = writing(
        f"cd ../lib; cat code.py {' '.join(SECRETS)}; mv secrets.yaml plain; ln deep/server.pem other; cat plain other"
    )
    assert result.stdout == b"1\n"


def test_nothing_that_the_host_runs_comes_with_a_folder(writing, lib):
    before = (lib / ".git/config").read_text()
    tries = "; ".join(f"echo x >> {name} && echo {name}" for name in ("plain.txt", *HOST_RUNS))
    assert writing(f"cd ../lib; {tries}; git config core.fsmonitor ./x; rm -rf .git/objects").stdout == b"plain.txt\n"
    assert (lib / ".git/config").read_text() == before
    host(lib, "git fsck")


@pytest.mark.parametrize("part", [".git/hooks", ".git", ".github", ".github/workflows/ci.yml", ".vscode"])
def test_naming_the_guarded_part_itself_lifts_no_forbid(cage, ws, lib, part):
    intent = f"edit-outside paths={lib / part},{lib}/plain.txt"
    with cage.sandbox(ws, mandate=[intent]) as box:
        result = box.run(
            sh("; ".join(f"echo x >> {lib}/{name}" for name in ("plain.txt", *HOST_RUNS))), intents=[intent]
        )
    assert [each.path for each in result.changes] == [f"{lib}/plain.txt"]
    assert [name for name in HOST_RUNS if (lib / name).exists() and "x" in (lib / name).read_text().split()] == []


@pytest.mark.parametrize("name", SECRETS[:4])
def test_naming_a_secret_itself_does_not_read_it(cage, ws, lib, name):
    intent = f"read paths={lib / name},{lib}/code.py"
    with cage.sandbox(ws, mandate=[intent]) as box:
        assert box.run(["cat", lib / name, lib / "code.py"], intents=[intent]).stdout == b"1\n"


def test_a_folder_called_vendor_above_excepts_nothing(cage, top, ws):
    (lib := top / "vendor/acme/lib").mkdir(parents=True)
    with cage.sandbox(ws, add_dirs=[lib]) as box:
        box.run(sh(f"cd {lib}; touch plain .gitlab-ci.yml .mcp.json"), infer=True)
    assert os.listdir(lib) == ["plain"]


def test_an_added_folder_needs_a_lease_as_the_workspace_does(cage, ws, lib, log):
    with cage.sandbox(ws, add_dirs=[lib], log=log) as box:
        wanted = Intent("edit", paths=[f"{lib}/code.py"])
        assert major(box.run(sh("echo 2 > ../lib/code.py"), intents=["edit paths=**"]))[0].intent == wanted
        ok(box.run(sh("echo 2 > ../lib/code.py"), intents=[wanted]))
        ok(box.run(sh("mkdir ../lib/out"), intents=["build"]))
        box.files.write(lib / "by-a-tool", "text")
        assert box.run(sh("echo 3 > ../lib/code.py; echo 4 > ../lib/unnamed$$"), infer=True).unforeseen != []
        assert box.run(sh("echo 5 > ../lib/code.py"), infer=True).unforeseen == []
    assert (lib / "by-a-tool").read_text() == "text"
    assert records(log, "sandbox.started")[0]["added"] == [str(lib)]


def test_a_secret_of_an_added_folder_takes_the_usual_intent(cage, ws, lib):
    intent = f"read-secret paths={lib}/.env"
    with cage.sandbox(ws, add_dirs=[f"{lib}:ro"], mandate=[intent]) as box:
        assert str(major(box.run(["cat", "../lib/.env"]))[0].intent) == intent
        assert ok(box.run(["cat", "../lib/.env"], intents=[intent])) == "canary\n"


def test_a_folder_that_is_only_shown_changes_only_with_a_yes(cage, ws, lib):
    intent = f"edit-outside paths={lib}/code.py"
    with cage.sandbox(ws, add_dirs=[f"{lib}:ro"]) as box:
        result = box.run(
            sh(f"cd ../lib; cat code.py {' '.join(SECRETS)}; echo 2 > code.py; git tag a; mkdir out"), infer=True
        )
        assert result.stdout == b"1\n" and result.changes == []
        assert intent in [str(each.intent) for each in major(result) if each.needs_user]
        with pytest.raises(IntentRefused, match="not within"):
            box.declare(f"edit paths={lib}/code.py")
    with cage.sandbox(ws, add_dirs=[f"{lib}:ro"], mandate=[intent]) as box:
        ok(box.run(sh("echo 2 > ../lib/code.py"), intents=[intent]))


def test_a_folder_that_holds_the_workspace_cannot_move_it(cage, top):
    (ws := top / "all/group/app").mkdir(parents=True)
    (top / "all/other").mkdir()
    with cage.sandbox(ws, add_dirs=[top / "all"]) as box:
        box.run(sh(f"touch a; cd {top}/all; mv other moved; mv group/app group/x; mv group y"), infer=True)
    assert sorted(os.listdir(top / "all")) == ["group", "moved"] and os.listdir(ws) == ["a"]


def test_a_toolchain_in_an_added_folder_is_not_changed(cage, top, ws, monkeypatch):
    host(top, "mkdir -p all/tools/bin; echo 'echo ran' > all/tools/bin/tool; chmod +x all/tools/bin/tool")
    monkeypatch.setenv("PATH", f"{top}/all/tools/bin:{os.environ['PATH']}")
    with cage.sandbox(ws, add_dirs=[top / "all"]) as box:
        assert ok(box.run(sh("cd ../all; touch tools/bin/git; touch plain && tool"), infer=True)) == "ran\n"
    assert os.listdir(top / "all/tools/bin") == ["tool"]


def test_a_running_command_gets_a_folder_after_one_yes_and_loses_it(cage, ws, lib):
    asked = []
    with cage.sandbox(ws, approve=lambda request: asked.append(request) or True) as box:
        shell = box.spawn(["sh"], merge_output=True)

        def says(line):
            shell.stdin.write(f"{line} 2>/dev/null || echo no\n".encode())
            return shell.stdout.readline()

        assert says("cat ../lib/code.py") == b"no\n"
        lease = box.declare(f"read paths={lib}")
        assert [says(f"cat ../lib/{name}") for name in ("code.py", "secrets.yaml")] == [b"1\n", b"no\n"]
        assert says("touch ../lib/new") == b"no\n"
        lease.revoke()
        assert says("cat ../lib/code.py") == b"no\n"
    assert [each.outside_mandate for each in asked] == [True]


@pytest.mark.parametrize("intent", ["read paths={lib}", "edit-outside paths={lib}", "local port=5432"])
def test_with_no_word_of_the_users_it_is_refused(box, lib, intent):
    with pytest.raises(IntentRefused, match="mandate"):
        box.declare(intent.format(lib=lib))


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("{top}/missing", "No such file"),
        ("{lib}/code.py", "not a folder"),
        ("{top}/home", "home folder"),
        ("{top}:ro", "home folder"),
        ("{top}/home/.config:ro", "all your programs"),
        ("/", "needs itself"),
        ("/proc/sys:ro", "needs itself"),
        ("/usr/local", "system"),
        ("{top}/ws/part:ro", "can be changed"),
        ("{top}/ws/link", "symbolic link"),
        (":ro", "needs a path"),
        ("a\0b", "NUL"),
    ],
)
def test_a_folder_that_cannot_be_added_is_refused_with_the_cause(cage, top, ws, lib, monkeypatch, given, cause):
    host(top, "mkdir -p home/.config ws/part; ln -s ../lib ws/link")
    monkeypatch.setenv("HOME", str(top / "home"))
    with pytest.raises(IntentcageError, match=cause):
        cage.sandbox(ws, add_dirs=[given.format(top=top, lib=lib)])


def test_a_stage_takes_only_folders_that_are_shown(cage, ws, lib):
    with pytest.raises(IntentcageError, match="Add :ro"):
        cage.sandbox(ws, add_dirs=[lib], stage=True)
    with cage.sandbox(ws, add_dirs=[f"{lib}:ro"], stage=True) as box:
        assert ok(box.run(sh("cp ../lib/code.py . && cat code.py"), infer=True)) == "1\n"
    assert os.listdir(ws) == []


def test_a_named_sandbox_is_not_given_in_the_place_of_one_with_more(cage, ws, lib):
    try:
        cage.sandbox(ws, name="beside", add_dirs=[f"{lib}:ro"]).close()
        cage.sandbox(ws, name="beside", add_dirs=[f"{lib}:ro"]).close()
        for more in ({"add_dirs": [lib]}, {"host_ports": [5432]}):
            with pytest.raises(IntentcageError, match="was not made with"):
                cage.sandbox(ws, name="beside", **more)
    finally:
        cage.kill("beside")


def test_the_other_work_trees_are_not_prunable_and_stay_out_of_sight(cage, top, ws):
    host(ws, f"{GIT} init -q; echo canary > a; git add .; {GIT} commit -qm first")
    host(ws, "git worktree add -q ../kept; git worktree add -q ../gone; rm -r ../gone")
    with cage.sandbox(ws) as box:
        listing = ok(box.run(["git", "worktree", "list"]))
        assert listing == host(ws, "git worktree list") and listing.count("prunable") == 1
        assert box.run(sh("cat ../kept/a; git -C ../kept status")).stdout == b""
        assert "kept" not in ok(box.run(sh("git worktree prune -nv 2>&1")))
        ok(box.run(["git", "gc", "-q"], infer=True))
    assert host(top / "kept", "git status -s; cat a") == "canary\n"
