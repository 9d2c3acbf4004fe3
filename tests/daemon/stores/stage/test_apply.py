"""What apply writes, what it refuses, and with whose rights."""

import base64
import fcntl
import json
import os
import random
import signal
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import pytest

from intentcage.client import ApplyRefused, Client, IntentcageError
from intentcage.kernel.files import closing
from tests import support
from tests.people import CLIENTS, OPERATOR, OWNER, STRANGER, As
from tests.support import NOBODY, give_to_nobody, host, ok, py, sh, snapshot

ALL = ["edit paths=**"]


def refusals(stage, *arguments, **keywords):
    with pytest.raises(ApplyRefused) as caught:
        stage.apply(*arguments, **keywords)
    return {refused.path: refused.reason for refused in caught.value.refused}


def test_what_changed_on_the_host_meanwhile_is_refused_and_stays_staged_until_forced(stage_of, ws):
    host(ws, "mkdir folder gone; for f in edited disguised removed deleted calm same folder/f; do echo old > $f; done")
    stage = stage_of(
        "for f in edited disguised removed made calm same gone/new; do echo new > $f; done; rm -r deleted folder"
    )
    host(ws, "for f in edited made deleted folder/extra; do echo host > $f; done; rm -r removed gone; echo new > same")
    host(ws, "touch -r disguised t; echo OLD > disguised; touch -r t disguised; rm t")
    stage_of("true")  # a later sandbox does not make them forgotten
    told = {change.path for change in stage.changes() if change.conflict}
    assert told == {"edited", "disguised", "removed", "made", "deleted", "folder/extra", "gone"}
    refused = refusals(stage)
    assert refused.keys() == told | {"folder", "gone/new"}
    assert [refused[path].split()[2] for path in ("edited", "removed", "made")] == ["changed", "removed", "made"]
    assert (
        host(ws, "cat calm edited made deleted disguised; ls folder").split() == "new host host host OLD extra".split()
    )
    assert refusals(stage) == refused
    assert stage.apply("edited", force=True) == ["edited"]
    assert (ws / "made").read_text() == "host\n"
    stage.apply(force=True)
    assert host(ws, "grep -rL new .; ls").split() == "calm disguised edited gone made removed same".split()


def test_a_host_change_from_before_the_sandbox_that_edits_the_file_is_no_conflict(stage_of, ws):
    host(ws, "echo 1 > a; echo 1 > read")
    stage_of("touch other; : >> read")
    host(ws, "echo 2 >> a; echo 2 >> read")
    assert stage_of("cat read >> a").apply() == ["a", "other"]
    assert (ws / "a").read_text() == "1\n2\n1\n2\n"


def test_chosen_paths_bring_their_new_folders_and_the_rest_stays_staged(stage_of, ws):
    host(ws, "mkdir old; echo kept > old/f")
    stage = stage_of("mkdir -p a/b; touch a/b/c a/b/cd a/x; mv old new")
    assert stage.apply(["a/b/c", ws / "old"]) == ["a", "a/b", "a/b/c", "old", "old/f"]
    assert stage.apply([]) == []
    assert refusals(stage, "typo") == {"typo": "neither the stage nor the workspace has it"}
    for outside in ("../x", "/etc/passwd", "a/../.."):
        with pytest.raises(IntentcageError, match="lies outside the workspace"):
            stage.apply(outside)
    assert stage.apply() == ["a/b/cd", "a/x", "new", "new/f"]
    assert (ws / "new/f").read_text() == "kept\n"


def test_no_link_is_followed_out_of_the_workspace(stage_of, top, ws):
    host(top, "mkdir out ws/d ws/e; echo out | tee out/f ws/d/f ws/e/f ws/f; ln -s ../out ws/link; ln out/f ws/hard")
    stage = stage_of(
        "rm link e/f; mkdir link; for f in link/f d/f d/new f hard; do echo new > $f; done; ln -s ../out/f l"
    )
    host(ws, "rm -r d e f; ln -s ../out d; ln -s ../out e; ln -s ../out/f f")
    assert refusals(stage).keys() == {"d", "d/f", "d/new", "f"}
    stage.apply(force=True)
    assert (
        host(top, "ls out; cat out/f ws/d/f ws/link/f ws/hard; readlink ws/l").split()
        == "f out new new new ../out/f".split()
    )

    stage = stage_of("echo newer > f")
    host(top, "mv ws moved; ln -s out ws")
    with pytest.raises(IntentcageError, match=r"cannot open .* symbolic links"):
        stage.apply(force=True)
    assert (top / "out/f").read_text() == "out\n"


@pytest.mark.root
def test_owners_modes_links_and_attributes_arrive_and_privileges_do_not(staged, ws):
    host(ws, "mkdir replaced; touch replaced/old plain; cp /bin/true setuid; mknod device c 1 3")
    give_to_nobody(ws)
    host(ws, "chmod 6755 setuid")
    os.setxattr(ws / "plain", "user.kept", b"1")
    script = """mv setuid moved; mv device null; rm -r replaced; mkdir replaced sealed; echo x >> plain; chmod 640 plain
        echo x > sealed/f; ln sealed/f twin; chmod 555 sealed; mkfifo pipe; ln -s plain link; chmod 750 ."""
    with staged() as box:
        ok(box.run(["sh", "-ec", script], intents=ALL))
        ok(box.run(py("import os; os.setxattr('plain', 'user.overlay.opaque', b'y')"), intents=ALL))
    moved = "it was moved to null, which was refused"
    assert refusals(box.stage) == {"null": "no device is ever made on the host", "device": moved}
    (ws / "device").unlink()
    found = {path: (stat.filemode(mode), uid) for path, (mode, uid, *_) in snapshot(ws).items()}
    modes = {".": "drwxr-x---", "moved": "-rwxr-xr-x", "replaced": "drwxr-xr-x", "sealed": "dr-xr-xr-x"}
    modes |= {"plain": "-rw-r-----", "sealed/f": "-rw-r--r--", "twin": "-rw-r--r--", "pipe": "prw-r--r--"}
    assert found == {path: (mode, NOBODY) for path, mode in {**modes, "link": "lrwxrwxrwx"}.items()}
    assert (ws / "twin").samefile(ws / "sealed/f") and (ws / "twin").stat().st_gid == NOBODY
    assert [name for path in found for name in os.listxattr(ws / path, follow_symlinks=False)] == ["user.kept"]


def test_a_huge_sparse_file_costs_only_its_data(staged, ws):
    box = staged()
    ok(box.run(sh("echo start > huge; truncate -s 1T huge; echo end >> huge; truncate -s 2T huge"), intents=ALL))
    box.stage.checkpoint()
    assert "larger than 2 MiB" in box.stage.diff()
    box.stage.apply()
    with open(ws / "huge", "rb") as file:
        assert (os.pread(file.fileno(), 6, 0), os.pread(file.fileno(), 5, 1 << 40)) == (b"start\n", b"end\n\0")
        assert os.fstat(file.fileno()).st_blocks < 1000 and os.fstat(file.fileno()).st_size == 2 << 40
    assert box.stage.changes() == []


@pytest.mark.root
def test_a_full_disk_loses_nothing_and_leaves_nothing_half_written(stage_of, ws):
    host(ws, "mkdir small; mount -t tmpfs -o size=1m tmpfs small; echo old > small/a")
    try:
        stage = stage_of("head -c 2M /dev/urandom > a", True, ws / "small")
        assert refusals(stage) == {"a": "No space left on device"}
        assert host(ws, "ls -A small; cat small/a; mount -o remount,size=4m small") == "a\nold\n"
        assert stage.apply() == ["a"] and (ws / "small/a").stat().st_size == 2 << 20
    finally:
        host(ws, "umount small")


def test_staged_work_is_its_users_alone_and_is_read_and_applied_with_that_users_rights(service, ws, state):
    daemon = service()
    host(ws, f"mkdir closed; chown {OWNER} closed; echo secret > roots; chmod 600 roots")
    box = daemon.user(OWNER).sandbox(ws, stage=True)
    ok(box.run(sh("echo mine | tee a closed/a; ! mv roots taken"), intents=ALL))
    box.close()
    (upper,) = state.glob(f"stages/{OWNER}/{box.stage.name}/upper")
    host(upper, f"cp -a {ws}/roots taken; mknod roots c 0 0")  # as an earlier release has staged that move
    name, stage = box.stage.name, As(OWNER, box.stage)
    for other in (daemon.user(STRANGER), daemon.user(OPERATOR), daemon.root):
        assert name not in [state.name for state in other.stages()]
        with pytest.raises(IntentcageError, match="you have no stage"):
            other.stage(name)
    assert "+mine" in stage.diff() and "secret" not in stage.diff()
    host(ws, "chown 0 closed")
    assert refusals(stage, ["a", "closed", "taken"]) == dict.fromkeys(["closed/a", "taken"], "Permission denied")
    assert ((ws / "a").stat().st_uid, (ws / "a").stat().st_gid) == (OWNER, CLIENTS)
    assert stage.discard()
    (applied,) = daemon.records("stage.applied", uid=OWNER, stage=name)
    assert (applied["paths"], applied["refused"], len(daemon.records("stage.discarded"))) == (["a"], 2, 1)


def contents(folder):
    return {path: (stat.S_IFMT(mode), content) for path, (mode, _, _, content) in snapshot(folder).items()}


@pytest.mark.root
def test_staged_work_outlives_killed_daemons_and_an_apply_that_is_killed_can_be_run_again(top, ws):
    """INTENTCAGE_KILLS sets how often. Each kill comes a random while after the apply has changed the host."""
    kills, rng = int(os.environ.get("INTENTCAGE_KILLS", 5)), random.Random(0)
    each = f"for n in $(seq {kills * 8}); do"
    host(ws, f"{each} mkdir -p $n/dir $n/old; seq 20000 | tee $n/edit $n/file $n/dir/f $n/old/f > $n/gone; done")
    script = f"""{each} cd $n; seq 30000 > edit; rm -r gone dir file; echo $n > dir; mkdir file; seq $n > file/f
        chmod 555 file; mv old new; cd ..; done"""
    host(top, f"cp -a ws twin; cd twin; {script}")
    old, new = contents(ws), contents(top / "twin")

    def folders():
        return [os.stat(ws / name).st_mtime_ns for name in os.listdir(ws)]

    def kill_once_it_writes(daemon, before, over):
        while folders() == before and not over.wait(0.001):
            pass
        over.wait(rng.random() * 0.015)
        daemon.kill()

    with support.daemon(top / "socket", "--log", top / "log") as daemon, Client.connect(top / "socket") as cage:
        ok(cage.sandbox(ws, stage=True).run(["sh", "-ec", script], intents=ALL))
        daemon.kill()
    cut_short = 0
    for _ in range(kills):
        with support.daemon(top / "socket", "--log", top / "log") as daemon, Client.connect(top / "socket") as cage:
            stage = cage.stage(workspace=ws)
            killer = threading.Thread(target=kill_once_it_writes, args=(daemon, folders(), over := threading.Event()))
            killer.start()
            try:
                stage.apply()
            except IntentcageError as problem:
                assert "has gone" in str(problem)
                cut_short += 1
            finally:
                over.set()
                killer.join()
        with Client.embedded() as cage:
            cage.stage(workspace=ws).changes()  # it gets the stage only once the killed daemon's apply has stopped
        for path, found in contents(ws).items():
            assert found in ((old.get(path), new.get(path)) if ".intentcage-" not in path else new.values()), path
    with Client.embedded() as cage:
        cage.stage(workspace=ws).apply()
        assert str(ws) not in [state.workspace for state in cage.stages()]
    assert cut_short and contents(ws) == new
    assert host(ws, "find . -printf '%m %p\\n' | sort") == host(top / "twin", "find . -printf '%m %p\\n' | sort")


@pytest.mark.root
def test_an_apply_keeps_its_stage_locked_for_as_long_as_it_outlives_its_daemon(state, top, ws):
    with support.daemon(top / "socket", "--log", top / "log") as daemon, Client.connect(top / "socket") as cage:
        with cage.sandbox(ws, stage=True) as box:
            ok(box.run(sh("mkdir new; cd new; seq 2000 | xargs touch"), intents=ALL))
        stage = cage.stage(workspace=ws)
        with ThreadPoolExecutor() as pool, closing(os.open(state / "stages/0" / stage.name, os.O_DIRECTORY)) as folder:
            applying = pool.submit(stage.apply)
            support.eventually((ws / "new").exists)
            below = [pid for launcher in support.children(daemon.inner) for pid in support.children(launcher)]
            *_, job = [pid for pid in below if support.alive(pid) and "-job" in Path(f"/proc/{pid}/comm").read_text()]
            os.kill(job, signal.SIGSTOP)
            try:
                daemon.kill()
                daemon.wait()
                assert "has gone" in str(applying.exception())
                with pytest.raises(BlockingIOError):
                    fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            finally:
                os.kill(job, signal.SIGCONT)
            fcntl.flock(folder, fcntl.LOCK_EX)
    with Client.embedded() as cage:
        cage.stage(workspace=ws).apply()
    assert len(os.listdir(ws / "new")) == 2000


@pytest.mark.root
def test_a_stage_of_format_1_opens_and_a_newer_or_damaged_one_is_named_and_kept(cage, state, top, ws):
    """It is spelt out here, and must never change: a later release has to read it."""
    host(ws, "mkdir old replaced; echo moved > old/f; touch gone replaced/f")
    (folder := state / "stages/0" / top.name).mkdir(parents=True)
    host(state, "chmod 700 stages/0")
    host(folder, "mkdir work upper; cd upper; mkdir new replaced; mknod gone c 0 0; mknod old c 0 0; echo x > added")
    os.setxattr(folder / "upper/new", "trusted.overlay.redirect", b"old")
    os.setxattr(folder / "upper/replaced", "trusted.overlay.opaque", b"y")
    seen = {os.fsencode(path) * (path != "."): (ws / path).lstat() for path in snapshot(ws)}
    fields = {path: [s.st_mode, s.st_ino, s.st_size, s.st_mtime, s.st_ctime_ns, s.st_mtime] for path, s in seen.items()}
    (folder / "baseline").write_bytes(msgspec.msgpack.encode(fields))
    header = {"workspace": base64.b64encode(bytes(ws)).decode(), "created": 1.0, "marks": "trusted", "token": "ab"}
    for text, words in ((json.dumps({"format": 99}), "has format 99"), ("{", "is damaged")):
        (folder / "stage.json").write_text(text)
        for use in (lambda: cage.stage(top.name).apply(), lambda: cage.sandbox(ws, stage=top.name)):
            with pytest.raises(IntentcageError, match=words):
                use()
        assert words in next(each.problem for each in cage.stages() if each.name == top.name)
    (folder / "stage.json").write_text(json.dumps({"format": 1, **header}))
    cage.stage(workspace=ws).apply()
    assert host(ws, "find * | sort; cat new/f").split() == "added new new/f replaced moved".split()


def test_a_moved_file_keeps_its_old_name_on_the_host_until_it_has_its_new_one(stage_of, ws):
    host(ws, "mkdir d; echo precious > d/a; echo other > d/b")
    stage = stage_of("mv d/a taken; mv d/b free; rmdir d")
    host(ws, "echo host > taken")
    refused = refusals(stage)
    assert (refused.keys(), refused["d/a"]) == ({"taken", "d/a", "d"}, "it was moved to taken, which was refused")
    assert host(ws, "cat d/a free; ls d").split() == ["precious", "other", "a"]
    stage.apply(force=True)
    assert host(ws, "cat taken; ls").split() == ["precious", "free", "taken"]
