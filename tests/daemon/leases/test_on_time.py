"""Leases end when they should: not before a command's last writer, and not late because something of ours is stuck."""

import contextlib
import fcntl
import json
import os
import signal
import socket
import sqlite3
import threading

import pytest

from intentcage.client import Client
from tests import census, disks, support
from tests.support import eventually, host, ok, py, records, sh

ALL = ["edit paths=**"]
WRITER = sh("exec 3>>out; while echo x >&3; do sleep 0.01; done; echo cut")


def test_a_writer_that_finishes_after_the_first_process_is_not_cut_off(box, ws):
    result = box.run(["bash", "-c", "seq 1000 | tee >(sleep 0.3; sort -rn > sorted) > /dev/null"], intents=ALL)
    assert len((ws / "sorted").read_text().split()) == 1000 and result.still_running == []


def test_whoever_is_cut_off_after_that_is_named(cli):
    done = cli("run", "-i", ALL[0], "--", "sh", "-c", "tail -f /dev/null > held & sleep 60 &")
    assert "cut off tail: its descriptor" in done.stderr and "cut off sleep: still running" in done.stderr


def test_that_wait_never_passes_a_deadline(box, ws):
    result = box.run(sh("(sleep 1; touch late) &"), intents=["edit paths=** ttl=0.4s"])
    assert [end.cause for end in result.lease_ends] == ["deadline"] and not (ws / "late").exists()


def test_a_timeout_lets_every_process_clean_up_and_then_kills(box, ws):
    script = """touch lock; (trap 'rm lock; exit' TERM; sleep 60 & wait) & trap '' TERM; while :; do sleep 0.1; done"""
    result = box.run(sh(script), intents=ALL, timeout=1)
    assert (result.exit_code, result.signal, os.listdir(ws)) == (124, signal.SIGKILL, [])


def test_a_killed_shell_never_sees_its_child_die(box):
    """Each level would print as soon as the one beneath it has gone."""
    script = "down() { if [ $1 = 0 ]; then echo ready; sleep 60; else (down $(($1 - 1))); fi; echo went on; }; down 40"
    for _ in range(10):
        command = box.spawn(sh(script))
        assert command.stdout.readline() == b"ready\n"
        command.kill()
        assert (command.stdout.read(), command.wait().signal) == (b"", signal.SIGKILL)


def test_a_lease_on_a_database_covers_the_journal_that_a_host_program_has_open(box, ws):
    with contextlib.closing(sqlite3.connect(ws / "db", isolation_level=None)) as own:
        own.executescript("pragma journal_mode=wal; create table t(x); insert into t values (1)")
        ok(box.run(["sqlite3", "db", "insert into t values (2)"], intents=["edit paths=db"]))
        own.execute("insert into t values (3)")
        assert host(ws, "sqlite3 db 'select sum(x) from t'") == "6\n"
        assert box.run(sh("echo x >> db-wal"), intents=["edit paths=other"]).exit_code


def test_many_leases_that_end_together_each_name_their_own_holder(cage, box, ws):
    commands = [box.spawn(sh(f"exec 3>{n}; exec cat"), intents=[f"edit paths={n}"]) for n in range(30)]
    eventually(lambda: len(os.listdir(ws)) == 30)
    ends = {end.lease: [(each.command, each.fate) for each in end.holders] for end in cage.revoke(box.id)}
    assert ends == {command.leases[0].id: [(command.id, "severed")] for command in commands}
    assert [ok(command.communicate("on")) for command in commands] == ["on"] * 30


@contextlib.contextmanager
def stopped(pids):
    assert pids
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)


def test_a_sandbox_ends_by_itself_if_its_daemon_hangs_past_a_deadline(service, ws):
    daemon = service()
    idle, box = daemon.root.sandbox(ws), daemon.root.sandbox(ws)
    bystander = idle.spawn(["cat"], intents=["edit paths=unused ttl=1s"])
    command = box.spawn(WRITER, intents=["edit paths=out ttl=1s"])
    eventually((ws / "out").exists)
    with stopped([daemon.process.inner]):
        assert command.stdout.read() == b""
    assert "did not end the lease for edit on time" in command.wait().killed
    assert ok(bystander.communicate("on")) == "on"


@pytest.mark.parametrize(
    ("name", "said"), [("brok", "broker"), ("init", "PID 1"), ("trac", "tracer"), ("keep", "keeper of the history")]
)
def test_a_timeout_holds_when_one_of_our_processes_is_stopped(service, ws, name, said):
    daemon = service()
    box = daemon.root.sandbox(ws)
    command = box.spawn(sh("touch out; sleep 600"), intents=ALL, timeout=1)
    eventually((ws / "out").exists)
    names = census.names(census.family(daemon.process.pid))
    with stopped([pid for pid, each in names.items() if each == f"intentcage-{name}"]):
        assert command.wait().timed_out
        (ended,) = eventually(lambda: daemon.records("sandbox.ended"))
    assert ended["reason"] == f"the sandbox's {said} was stopped, and so has been killed"


def test_a_stopped_launcher_is_replaced(service, ws):
    daemon = service()
    with stopped(set(census.family(daemon.process.inner)) - {daemon.process.inner}):
        assert ok(daemon.root.sandbox(ws).run(["echo", "on"])) == "on\n"


def test_a_lease_ends_while_another_program_holds_the_logs_lock_and_no_record_is_lost(top, ws, log):
    """The daemon is given so much patience that a wait on its loop would outlast the test."""
    patient = "from intentcage.daemon.log import file; file.LOCK_SECONDS = 3600"
    (top / "sitecustomize.py").write_text(f"import sys\nif 'intentcage.daemon.main' in sys.orig_argv: {patient}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(top))
        with support.daemon(top / "socket", "--log", log), Client.connect(top / "socket") as cage:
            command = cage.sandbox(ws).spawn(sh(f"read x; {WRITER[2]}"), intents=["edit paths=out ttl=1s"])
            with log.open() as held:
                fcntl.flock(held, fcntl.LOCK_EX)
                command.stdin.write(b"\n")
                assert command.stdout.readline() == b"cut\n" and not records(log, "call", verdict="allow")
            command.wait()
            assert [each["event"] for each in records(log)][-2:] == ["lease.ended", "command.ended"]
            assert records(log, "call", verdict="allow")


def test_a_large_call_is_read_whole_and_one_of_too_many_parts_is_refused(served, ws):
    def answer(parameters):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(served))
            call = json.dumps({"method": "io.intentcage.Run", "parameters": parameters}).encode() + b"\0"
            sender = threading.Thread(target=connection.sendall, args=[call])
            sender.start()
            reply = connection.recv(1 << 16)
            sender.join()
        return json.loads(reply[:-1])["parameters"]

    assert answer({"workspace": str(ws), "argv": ["wc", "-c"], "input": "\u00e9,[" * 200_000})["stdout"] == "800000\n"
    assert "at most 100000 lists and objects" in answer({"argv": [[]] * 200_000})["message"]


@pytest.mark.root
def test_a_live_lease_ends_when_the_logs_disk_is_full_and_the_caller_is_told(cage, top, ws):
    with disks.tmpfs(top / "small", "64K") as small, cage.sandbox(ws, log=small / "log") as box:
        source = "import itertools\ninput()\nfor n in itertools.count(): open(str(n), 'w').close()"
        command = box.spawn(py(source), intents=ALL)
        disks.fill(small)
        result = command.communicate("\n")
    assert b"PermissionError" in result.stderr
    assert [end.reason for end in result.lease_ends] == ["the log cannot be written (No space left on device)"]


def test_a_closed_output_gives_no_traceback(cli):
    done = cli("run", "--", "echo", "hi", stdout=None, preexec_fn=lambda: os.close(1))
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    ("script", "status"),
    [
        ("(echo a; sleep 1.5; echo b) | tee a | cat", 124),
        ("sleep 1.5; echo b > a; true", 124),
        ("sleep 1.5; echo b > a; exit 3", 3),
        ("echo b > a; sleep 1.5; touch never-leased; true", 0),
    ],
)
def test_a_command_that_a_deadline_cut_off_does_not_report_success(box, script, status):
    result = box.run(sh(script), intents=["edit paths=a ttl=1s"])
    assert (result.exit_code, result.timed_out) == (status, False)


def test_the_command_line_says_why_it_does_not_report_success(cli, log):
    done = cli("run", "--log", log, "-i", "edit paths=a ttl=0.3s", "--", *sh("sleep 0.6; touch a; true"))
    assert done.returncode == 124 and "reached its deadline" in done.stderr
    assert records(log, "command.ended")[-1]["exit_code"] == 124
    assert cli("run", "--timeout", "0.5", "--", *sh("trap 'exit 0' TERM; sleep 60 & wait")).returncode == 124
