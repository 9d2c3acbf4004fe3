"""What the history keeps, for how long, and for whom."""

import hashlib
import os
import struct
import time

import msgspec
import pytest

from intentcage.client import Client, IntentcageError
from tests import disks
from tests.daemon.stores.history.trees import differences, exactly
from tests.people import CLIENTS, OWNER, STRANGER
from tests.support import UID, host, major, ok, sh

ALL = ["edit paths=**"]


@pytest.fixture
def kept(top, monkeypatch):
    """A history of the test's own."""
    monkeypatch.setenv("INTENTCAGE_STATE", str(top / "state"))
    return top / f"state/history/{UID}"


def megabytes(ws, **sizes):
    for name, size in sizes.items():
        (ws / name).write_bytes(os.urandom(size << 20))


def test_folders_that_can_be_made_again_are_skipped_and_named(box, ws):
    host(ws, "mkdir -p node_modules/x .venv; echo 1 | tee node_modules/x/a .venv/b > c")
    result = box.run(sh("rm -r node_modules .venv c"), intents=ALL)
    undone = result.undo()
    assert (undone.restored, undone.skipped, os.listdir(ws)) == (["c"], [".venv", "node_modules"], ["c"])


def test_rules_can_have_them_kept(ruled, ws):
    host(ws, "mkdir node_modules; echo 1 > node_modules/a")
    with ruled("[history]\nskip = []") as box:
        assert box.run(sh("rm -r node_modules"), intents=ALL).undo().restored == ["node_modules", "node_modules/a"]


def test_work_that_is_moved_into_a_skipped_folder_and_removed_there_comes_back(box, ws):
    host(ws, "mkdir -p node_modules src/d; echo precious > src/d/a")
    before = exactly(ws)
    ok(box.run(sh("mv src node_modules/; rm -r node_modules/src"), intents=ALL))
    assert box.undo().left_alone == [] and exactly(ws) == before


@pytest.mark.parametrize("script", ["rm big", "echo x >> big", "touch new; mv new big"])
def test_a_change_that_is_too_large_to_keep_is_denied_with_the_way_to_allow_it(kept, ruled, ws, script):
    megabytes(ws, big=3)
    content = (ws / "big").read_bytes()
    with ruled('[history]\nlargest = "2MiB"') as box:
        (denial,) = major(box.run(sh(script), intents=ALL))
        assert (denial.rule, (ws / "big").read_bytes()) == ("history.largest", content)
        assert "raise history.largest in the rules, or add it to history.skip" in denial.hint
        ok(box.run(sh("mv big other; chmod 600 other; mv other big"), intents=ALL))
    with ruled('[history]\nlargest = "2MiB"\nskip = ["big"]') as box:
        ok(box.run(sh(script), intents=ALL))


def test_the_oldest_steps_make_room_but_never_a_live_sandboxs(kept, cage_under, ws):
    megabytes(ws, a=3, b=3, c=3, d=3)
    cage = cage_under('[history]\nsize = "8MiB"')
    with cage.sandbox(ws) as old:
        ok(old.run(["rm", "a"], intents=ALL))
    with cage.sandbox(ws) as live, cage.sandbox(ws) as other:
        ok(live.run(["rm", "b"], intents=ALL))
        assert len(cage.changes(workspace=ws, since=60)) == 2
        ok(other.run(["rm", "c"], intents=ALL))
        assert [step.sandbox for step in cage.changes(workspace=ws, since=60)] == [live.id, other.id]
        assert [denial.rule for denial in other.run(["rm", "d"], intents=ALL).denials] == ["history.size"]
        assert sum(file.stat().st_size for file in kept.iterdir()) < 8 << 20
        assert live.undo().restored == ["b"]


def test_steps_expire_but_never_a_live_sandboxs(kept, cage_under, ws):
    cage = cage_under('[history]\nkeep = "0.2s"')
    with cage.sandbox(ws) as box:
        ok(box.run(["touch", "a"], intents=ALL))
        time.sleep(0.3)
        assert len(cage.changes(workspace=ws)) == 1
    assert cage.changes(workspace=ws) == [] and sorted(os.listdir(kept)) == ["dropped", "used"]


@pytest.mark.root
def test_a_history_on_another_disk_copies_and_denies_when_that_is_full(top, ws, monkeypatch):
    megabytes(ws, a=2, b=2)
    content = (ws / "a").read_bytes()
    with disks.tmpfs(top / "small", "16M") as small:
        monkeypatch.setenv("INTENTCAGE_STATE", str(small))
        with Client.embedded() as cage, cage.sandbox(ws) as box:
            ok(box.run(["rm", "a"], intents=ALL))
            filler = disks.fill(small)
            (denial,) = box.run(["rm", "b"], intents=ALL).denials
            assert "the disk that holds the history is full" in denial.hint and (ws / "b").exists()
            filler.unlink()
            assert box.undo().restored == ["a"] and (ws / "a").read_bytes() == content


def test_without_a_place_for_the_history_nothing_is_changed_and_the_denial_says_why(top, ws, monkeypatch):
    (top / "file").touch()
    monkeypatch.setenv("INTENTCAGE_STATE", str(top / "file"))
    with Client.embedded() as cage, cage.sandbox(ws) as box:
        (denial,) = box.run(["touch", "a"], intents=ALL).denials
    assert "INTENTCAGE_STATE" in denial.hint and os.listdir(ws) == []


def test_a_large_file_whose_removal_failed_is_not_kept_by_a_name_that_can_change(box, ws):
    host(ws, "mkdir d")
    megabytes(ws / "d", big=2)
    before = exactly(ws)
    ok(box.run(sh("chmod 555 d; ! rm -f d/big && echo x > d/big"), intents=ALL))
    after = exactly(ws)
    assert box.undo().left_alone == [] and differences(ws, before, after) == {} and (ws / "d/big").stat().st_nlink == 1


def test_a_set_id_file_comes_back_with_its_bit(box, ws):
    host(ws, "echo 1 > a; chmod 4755 a")
    before = exactly(ws)
    ok(box.run(sh("chmod 755 a; echo 2 > a"), intents=ALL))
    after = exactly(ws)
    assert box.undo().left_alone == [] and differences(ws, before, after) == {}


def test_a_user_undoes_files_that_are_closed_to_themselves_and_no_other_user_sees_them(kept, service, ws):
    host(ws, f"mkdir d; echo secret | tee a > d/b; chmod 0 a; chown -R {OWNER}:{CLIENTS} .")
    before, daemon = exactly(ws), service()
    owner, stranger = daemon.user(OWNER), daemon.user(STRANGER)
    ok(owner.sandbox(ws).run(sh("rm -f a; echo x > d/b; mkdir e; touch e/f; chmod 0 d e"), intents=ALL))
    assert stranger.changes(workspace=ws) == daemon.root.changes(workspace=ws) == []
    status = (kept.parent / str(OWNER)).stat()
    assert (status.st_uid, status.st_mode & 0o777) == (OWNER, 0o700)
    after = exactly(ws)
    assert owner.undo(workspace=ws).left_alone == [] and differences(ws, before, after) == {}


def test_an_undo_has_no_right_that_its_user_lacks(kept, service, ws):
    host(ws, f"mkdir d; echo 1 > d/a; chown -R {OWNER}:{CLIENTS} .")
    owner = service().user(OWNER)
    ok(owner.sandbox(ws).run(["rm", "d/a"], intents=ALL))
    os.chown(ws / "d", 0, 0)
    assert [each.reason for each in owner.undo(workspace=ws).left_alone] == ["Permission denied"]
    os.chown(ws / "d", OWNER, CLIENTS)
    assert owner.undo(workspace=ws).restored == ["d/a"]


def test_no_lease_reaches_a_history_that_lies_in_the_workspace(ws, monkeypatch):
    monkeypatch.setenv("INTENTCAGE_STATE", str(ws / "state"))
    host(ws, "echo secret > a")
    with Client.embedded() as cage, cage.sandbox(ws) as box:
        ok(box.run(sh("rm a; echo control > state/beside"), intents=ALL))
        assert "secret" in host(ws, f"cat state/history/{UID}/* | tr -cd a-z")
        result = box.run(sh(f"cat state/history/{UID}/*; rm -r state/history; mv state x"), intents=ALL)
        assert b"secret" not in result.stdout and {each.rule for each in result.denials} == {"forbid.intentcage"}
        assert "a" in box.undo().restored


def test_a_step_of_format_1_opens_and_a_later_format_is_named(kept, ws):
    """The journal is spelt out here, so that a change of the code's structs cannot change it too."""

    def journal(format):
        state = [0o100640, [0, 0], 4, 10**18, 10**18, 1, [1, 2, 3], b"", {}, b"", b""]
        header = {"format": format, "workspace": bytes(ws), "sandbox": "0" * 12, "command": "c1", "intent": "edit"}
        digest = hashlib.sha256(b"old\n").digest()[:16]
        path = bytes(ws / "a")
        entries = [
            header,
            [1, path, 1, state],
            [3, [1, 2, 3], 4, 10**18, digest, 2, 0],
            [2, path, None, False],
            [6, True],
        ]
        parts = [(msgspec.msgpack.encode(each), b"old\n" if each == entries[2] else b"") for each in entries]
        return b"".join(struct.pack("<II", len(record), len(content)) + record + content for record, content in parts)

    kept.mkdir(0o700, parents=True)
    file = kept / f"{time.time_ns()}-{hashlib.sha256(bytes(ws)).hexdigest()[:16]}-{'0' * 12}"
    with Client.embedded() as cage:
        file.write_bytes(journal(4))
        with pytest.raises(IntentcageError, match="has format 4, and this release reads up to 3"):
            cage.undo(workspace=ws)
        file.write_bytes(journal(1) + b"\x40\0\0\0\0\0\0\0torn")
        assert cage.undo(workspace=ws).restored == ["a"]
    assert host(ws, "cat a; stat -c '%a %Y' a") == "old\n640 1000000000\n"
