"""When the history is full, what is worth least goes."""

import os

import pytest

from tests import disks
from tests.daemon.stores.history.trees import differences, exactly
from tests.support import GIT, host, ok, sh

ALL = ["edit paths=**"]
REBUILD = "mkdir -p target; rm -f target/*; head -c 2M /dev/urandom > target/big; head -c 1M /dev/urandom | split -b 50K - target/"
INSERT = "head -c 9 /dev/urandom | dd of=data conv=notrunc status=none"


@pytest.fixture
def small(top, monkeypatch, cage_under):
    """A history of the test's own, of 20 MiB."""
    monkeypatch.setenv("INTENTCAGE_STATE", str(top / "state"))
    return cage_under('[history]\nsize = "20MiB"\nlargest = "8MiB"')


def run(cage, ws, script, session="day"):
    with cage.sandbox(ws, session=session) as box:
        ok(box.run(sh(script), intents=ALL))


def used(folder):
    return sum(file.stat().st_blocks * 512 for file in folder.rglob("history/0/*"))


@pytest.mark.parametrize("kind", ["ext4", "xfs", "btrfs"])
@pytest.mark.parametrize("beside", [True, False])
@pytest.mark.root
def test_a_long_session_stays_within_the_bound_and_is_undone_to_its_start(
    top, ws, monkeypatch, cage_under, kind, beside
):
    with disks.image(top / "disk", kind) as disk:
        ws = disk / "ws" if beside else ws
        host(top, f"mkdir -p {ws}; cd {ws}; head -c 2M /dev/urandom | tee data > only; {REBUILD}")
        before = exactly(ws)
        monkeypatch.setenv("INTENTCAGE_STATE", str(disk / "state"))
        with cage_under('[history]\nsize = "30MiB"') as cage:
            with cage.sandbox(ws) as box:
                ok(box.run(sh("rm only; mkdir -p ~/.cache/a/b/c; touch ~/.cache/a/b/c/d"), intents=[*ALL, "build"]))
                for _ in range(12):
                    latest = exactly(ws)
                    results = [box.run(sh(script), intents=ALL) for script in (REBUILD, INSERT)]
                    assert [each.denials for each in results] == [[], []] and used(disk) <= 30 << 20
                after = exactly(ws)
                assert results[1].undo().left_alone == results[0].undo().left_alone == []
                assert differences(ws, latest, after) == {}
                undone = box.undo()
                assert (undone.left_alone, undone.lacking, differences(ws, before, after)) == ([], [], {})
            assert cage.clear_cache(ws).freed and not list(disk.glob("state/caches/0/*"))


@pytest.mark.parametrize("script", [REBUILD, INSERT])
@pytest.mark.parametrize("session", ["day", None])
def test_rewrites_in_many_sandboxes_do_not_push_out_the_only_copy_of_a_file(small, ws, script, session):
    host(ws, "head -c 2M /dev/urandom | tee data ../only > only")
    run(small, ws, "rm only", session)
    for _ in range(12):
        run(small, ws, script, session)
    undone = small.undo(workspace=ws, since=600)
    assert (undone.left_alone, undone.lacking, host(ws, "cmp only ../only; cmp data only; ls")) == (
        [],
        [],
        "data\nonly\n",
    )


def test_a_step_whose_version_was_thinned_out_says_so(small, ws):
    host(ws, "head -c 2M /dev/urandom > data")
    with small.sandbox(ws) as box:
        results = [box.run(sh(INSERT), intents=ALL) for _ in range(12)]
        content = (ws / "data").read_bytes()
        (left,) = results[1].undo(force=True).left_alone
    assert "no room" in left.reason and (ws / "data").read_bytes() == content


def test_an_undo_that_lacks_a_step_says_so_and_exits_with_1(small, cli, ws, top):
    host(ws, "for name in a b c d; do head -c 6M /dev/urandom > $name; done")
    for name in "abcd":
        run(small, ws, f"rm {name}")
    for _ in range(2):
        done = cli("undo", "--rules", top / "rules.toml", "--session", "day")
        assert done.returncode == 1 and "the history no longer has" in done.stderr and "rm a" in done.stderr
    assert sorted(os.listdir(ws)) == ["b", "c", "d"]


def test_removing_what_a_step_made_needs_no_room(small, ws):
    host(ws, "for name in a b c; do head -c 6M /dev/urandom > $name; done")
    with small.sandbox(ws) as box:
        ok(box.run(sh("rm a b c; head -c 30M /dev/urandom | tee huge > other; head -c 7M huge > large"), intents=ALL))
        ok(box.run(["rm", "other"], intents=ALL))
        assert box.undo().left_alone == [] and sorted(os.listdir(ws)) == ["a", "b", "c"]


def test_what_an_undo_keeps_for_a_redo_does_not_push_out_an_only_copy(small, ws):
    host(ws, "head -c 6M /dev/urandom > only")
    run(small, ws, "rm only", None)
    run(small, ws, "head -c 30M /dev/urandom | split -b 2M", None)
    assert [small.undo(workspace=ws).lacking for _ in range(2)] == [[], []] and os.listdir(ws) == ["only"]


@pytest.mark.parametrize("index", ["--index-version 2", "--index-version 4", "--split-index"])
@pytest.mark.parametrize(
    "script", ["rm -r d", "cd d/node_modules; echo x | tee a/tracked > other; mv a b; seq 20 | xargs touch"]
)
def test_a_tracked_file_is_kept_in_a_skipped_folder(box, ws, index, script):
    host(
        ws,
        f"{GIT} init -q; mkdir -p d/node_modules/a; echo 1 > d/node_modules/a/tracked; git add .; git update-index {index}",
    )
    host(ws, "echo unsaved >> d/node_modules/a/tracked; echo 1 > d/node_modules/other")
    undone = box.run(sh(script), intents=ALL).undo()
    assert (undone.left_alone, undone.skipped) == ([], ["d/node_modules"])
    assert host(ws, "cat d/node_modules/a/tracked") == "1\nunsaved\n" and "d/node_modules/other" not in undone.restored


def test_skipping_all_turns_the_history_off_for_tracked_files_too(ruled, ws):
    host(ws, f"{GIT} init -q; echo 1 > a; git add a")
    with ruled('[history]\nskip = ["**"]') as box:
        assert box.run(["rm", "a"], intents=ALL).undo().restored == [] and not (ws / "a").exists()
