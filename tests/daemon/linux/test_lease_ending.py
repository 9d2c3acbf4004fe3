"""After a lease's end not one more byte passes through it, however its file is held."""

import concurrent.futures
import contextlib
import os
import select
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from intentcage.client import Intent
from intentcage.kernel.processes import pidfd_open
from tests.support import eventually, ok, program, py, records, reported_alive, sh

SEVERED = [
    "plain",
    "duplicated",
    "background_child",
    "thread_with_its_own_table",
    "reopened_through_proc",
    "pinned_with_o_path",
    "hopping_between_numbers",
    "hopping_between_processes",
    "with_a_full_table",
    "in_a_storm_of_signals",
    "not_dumpable",
    "beside_a_thread_that_waits_for_a_fifo",
]
KILLED = {"parked_in_a_socket": "Unix socket", "mapped": "mapped", "under_a_debugger": "could not be stopped"}
WAYS = [*SEVERED, *KILLED]


def flows(path):
    before = path.read_bytes()
    return eventually(lambda: path.read_bytes() != before)


@contextlib.contextmanager
def unchanged(path):
    """The block waits until the writer has failed, died or tried again."""
    before = path.read_bytes()
    yield
    assert path.read_bytes() == before


def check_fate(way, command, end):
    if way in KILLED:
        (killed,) = [holder for holder in end.holders if holder.fate == "killed"]
        assert KILLED[way] in killed.reason
        assert not reported_alive(killed.pid)
        command.communicate()
    else:
        assert all(holder.fate == "severed" for holder in end.holders)
        assert end.holders
        assert command.stdout.readline() in (b"EBADF\n", b"EACCES\n", b"EISDIR\n")
        assert command.communicate().exit_code == 0


@pytest.mark.parametrize("way", WAYS)
def test_no_byte_is_written_after_a_revocation(box, ws, log, way):
    (out := ws / "out").write_bytes(bytes(8))
    command = box.spawn(program("hold", way, "out"), intents=["edit paths=out"])
    assert command.stdout.readline() == b"using\n"
    assert flows(out)
    end = command.leases[0].revoke()
    with unchanged(out):
        check_fate(way, command, end)
    (logged,) = records(log, "lease.ended", cause="revoked")
    assert [holder["fate"] for holder in logged["holders"]] == [holder.fate for holder in end.holders]


@pytest.mark.parametrize("way", WAYS)
def test_no_byte_of_a_secret_is_read_after_a_revocation(cage, ws, way):
    (ws / ".env").write_text("secret")
    with cage.sandbox(ws, mandate=["read-secret paths=.env"]) as box:
        command = box.spawn(program("hold", way, ".env", "read"), intents=["read-secret paths=.env"])
        assert command.stdout.readline() == b"using\n"
        check_fate(way, command, command.leases[0].revoke())


@pytest.mark.parametrize("way", ["plain", "thread_with_its_own_table", "mapped", "parked_in_a_socket"])
def test_no_byte_is_written_after_the_deadline(box, ws, log, way):
    (out := ws / "out").write_bytes(bytes(8))
    command = box.spawn(program("hold", way, "out"), intents=["edit paths=out"])
    assert command.stdout.readline() == b"using\n"
    command.leases[0].renew(0.3)
    eventually(lambda: records(log, "lease.ended", cause="deadline"))
    with unchanged(out):
        result = command.communicate()
    assert [end.cause for end in result.lease_ends] == ["deadline"]
    assert result.exit_code == (137 if way in KILLED else 124)
    assert (KILLED[way] in result.killed) if way in KILLED else result.killed is None


def test_a_background_child_loses_the_lease_when_the_first_process_exits(box, ws):
    script = "exec 3>>out; (while echo x >&3; do sleep 0.01; done; echo lived >/tmp/told) 2>&- & until [ -s out ]; do :; done"
    result = box.run(sh(script), intents=["edit paths=out"])
    with unchanged(ws / "out"):
        assert eventually(lambda: box.run(["cat", "/tmp/told"]).stdout) == b"lived\n"
    (end,) = result.lease_ends
    assert (end.cause, {holder.fate for holder in end.holders}) == ("command_ended", {"severed"})


def test_a_severed_process_goes_on_with_the_call_that_it_was_in(box):
    source = "import os\nf = os.open('out', os.O_CREAT | os.O_WRONLY)\nprint(flush=True)\nprint(os.read(0, 9), os.open('/dev/null', 0) != f, os.access(f'/proc/self/fd/{f}', os.W_OK))"
    command = box.spawn(py(source), intents=["edit paths=out"])
    command.stdout.readline()
    assert len(command.leases[0].revoke().holders) == 1
    assert ok(command.communicate(b"later")) == "b'later' True False\n"


def test_a_stopped_holder_is_severed_and_stays_stopped(box, ws):
    (ws / "out").touch()
    command = box.spawn(program("hold", "plain", "out"), intents=["edit paths=out"])
    command.stdout.readline()
    command.send_signal(signal.SIGSTOP)
    eventually(lambda: b"T" in box.run(["ps", "-o", "state=", "-C", "python3"]).stdout)
    assert [holder.fate for holder in command.leases[0].revoke().holders] == ["severed"]
    eventually(lambda: b"T" in box.run(["ps", "-o", "state=", "-C", "python3"]).stdout)
    command.send_signal(signal.SIGCONT)
    assert command.stdout.readline() == b"EBADF\n"


def test_a_busy_shell_is_severed_and_never_killed(box):
    script = "exec 3>out; echo; for i in $(seq 150); do /bin/true; /bin/true | cat; done; echo done"
    for pause in (0, 0.003, 0.01, 0.02, 0.05):
        command = box.spawn(sh(script), intents=["edit paths=out"])
        command.stdout.readline()
        time.sleep(pause)
        assert {holder.fate for holder in command.leases[0].revoke().holders} <= {"severed"}
        command.kill()


def test_a_number_that_is_in_use_but_no_process_has_counts_as_gone():
    """A kill meets that on Linux 6.1, while a process is being reaped. A thread's number gives the same error."""
    os.close(pidfd_open(os.getpid()))
    with ThreadPoolExecutor(1) as pool, pytest.raises(ProcessLookupError):
        pidfd_open(pool.submit(threading.get_native_id).result())


def test_only_the_process_that_cannot_be_severed_is_killed(box, ws):
    (ws / "out").write_bytes(bytes(8))
    lease = box.declare("edit paths=out")
    mapper, plain = (box.spawn(program("hold", way, "out")) for way in ("mapped", "plain"))
    bystander = box.spawn(["cat"])
    assert mapper.stdout.readline() == plain.stdout.readline() == b"using\n"
    assert {(h.command, h.fate) for h in lease.revoke().holders} == {(mapper.id, "killed"), (plain.id, "severed")}
    assert ok(bystander.communicate(b"alive")) == "alive"


def test_a_descriptor_that_was_passed_to_another_command_dies_with_its_lease(box, ws):
    take = """
import os, socket, time
server = socket.socket(socket.AF_UNIX); server.bind("\\0door"); server.listen(); print(flush=True)
(fd,) = socket.recv_fds(server.accept()[0], 1, 1)[1]
while True: os.write(fd, b"x"); time.sleep(0.001)
"""
    give = """
import socket, sys
out, door = open("out", "w"), socket.socket(socket.AF_UNIX); door.connect("\\0door")
socket.send_fds(door, [b"."], [out.fileno()]); sys.stdin.read()
"""
    (ws / "out").touch()
    taker = box.spawn(py(take))
    taker.stdout.readline()
    giver = box.spawn(py(give), intents=["edit paths=out"])
    assert flows(ws / "out")
    ok(giver.communicate())
    with unchanged(ws / "out"):
        assert b"Bad file descriptor" in taker.communicate().stderr


def test_an_open_fifo_is_severed(box):
    source = "import os, sys\nos.mkfifo('p')\nf = os.open('p', os.O_RDWR)\nprint(os.write(f, b'x'), flush=True)\ninput()\nos.write(f, b'x')"
    command = box.spawn(py(source), intents=["edit paths=p"])
    assert command.stdout.readline() == b"1\n"
    command.leases[0].revoke()
    assert b"Bad file descriptor" in command.communicate(b"\n").stderr


def test_a_server_that_bound_a_socket_under_a_lease_lives_on(box):
    source = (
        "import socket\ns = socket.socket(socket.AF_UNIX); s.bind('s'); s.listen(); print(flush=True); print(input())"
    )
    command = box.spawn(py(source), intents=["edit paths=s"])
    command.stdout.readline()
    assert command.leases[0].revoke().holders == []
    assert ok(command.communicate(b"alive\n")) == "alive\n"


def test_a_file_that_the_floor_lets_one_read_stays_readable(box, ws):
    (ws / "a").write_text("text")
    command = box.spawn(sh("exec 3<a; echo; read x; cat <&3"), intents=[Intent("edit", paths="a")])
    command.stdout.readline()
    assert command.leases[0].revoke().holders == []
    assert ok(command.communicate(b"\n")) == "text"


def test_a_command_that_holds_up_the_start_of_another_does_not_hold_up_a_deadline(box, ws, log):
    source = """
import os, signal, threading, time
def stop_all():
    while True:
        try: os.kill(-1, signal.SIGSTOP)
        except OSError: pass
threading.Thread(target=stop_all, daemon=True).start()
fd = os.open("out", os.O_CREAT | os.O_WRONLY); print(flush=True)
while True: os.write(fd, b"x"); time.sleep(0.001)
"""
    command = box.spawn(py(source), intents=["edit paths=out"])
    command.stdout.readline()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        starts = [pool.submit(box.spawn, ["true"]) for _ in range(4)]
        command.leases[0].renew(0.5)
        assert b"Bad file descriptor" in command.communicate().stderr
        assert not all(start.done() for start in starts)
        box.close()


def test_a_descriptor_that_nobody_reads_does_not_hold_up_another_lease(box, log):
    reading, writing = os.pipe()
    stuck = box.spawn(sh("echo; yes >&5"), intents=[Intent("descriptor", fd=writing, to=5)])
    stuck.stdout.readline()
    eventually(lambda: not select.select([], [writing], [], 0)[1])
    other = box.declare("edit paths=a")
    stuck.leases[0].renew(0.001)
    stuck.stderr.readline()
    other.revoke()
    stuck.wait()
    assert [record["intent"] for record in records(log, "lease.ended")] == ["edit", "descriptor"]
    os.close(reading), os.close(writing)
