"""Leases on one descriptor of the controller's."""

import os
import socket
import struct

import pytest

from intentcage.client import Client, Intent, IntentRefused
from intentcage.kernel.credentials import acting_as
from tests.support import NOBODY, eventually, host, ok, program, py, sh

WRITER = """
import os, signal, sys
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
os.write(3, b"before"); print(flush=True); input()
try: os.write(3, b"after")
except OSError as problem: print(problem.strerror)
"""


@pytest.fixture(params=["file", "memfd", "pipe", "socket"])
def channel(request, top):
    """A descriptor to hand over for writing, and a function that gives all that came through it."""
    if request.param in ("file", "memfd"):
        fd = os.open(top / "file", os.O_RDWR | os.O_CREAT) if request.param == "file" else os.memfd_create("m")
        yield fd, lambda: os.pread(fd, 1 << 24, 0)
        os.close(fd)
        return
    ours, theirs = os.pipe() if request.param == "pipe" else (end.detach() for end in socket.socketpair())
    os.set_blocking(ours, False)
    with open(ours, "rb", buffering=0) as reader:
        yield theirs, lambda: reader.read() or b""
    os.close(theirs)


def test_a_descriptor_takes_bytes_until_its_lease_ends_and_the_holder_lives_on(box, channel):
    fd, received = channel
    command = box.spawn(py(WRITER), intents=[Intent("descriptor", fd=fd, to=3, access="write", ttl=60)])
    command.stdout.readline()
    assert [holder.fate for holder in command.leases[0].revoke().holders] == ["severed"]
    assert ok(command.communicate(b"\n")) == "Bad file descriptor\n"
    assert received() == b"before"


def test_a_running_command_opens_a_handed_descriptor_by_its_path(box, channel):
    fd, received = channel
    shell = box.spawn(sh('read path; echo one > "$path"; cat "$path"'))
    lease = box.declare(Intent("descriptor", fd=fd, access="write"), command=shell)
    assert box.run(sh(f"echo other > {lease.path}")).exit_code
    assert b"Permission denied" in shell.communicate(lease.path + "\n").stderr
    assert received() == b"one\n"


def test_all_that_was_written_in_time_arrives(box, top):
    reading, writing = os.pipe()
    command = box.spawn(sh("head -c 3000000 /dev/zero > /dev/fd/7"), intents=[Intent("descriptor", fd=writing, to=7)])
    os.close(writing)
    with open(reading, "rb") as reader:
        assert len(reader.read()) == 3_000_000
    ok(command.wait())


def test_what_was_not_read_in_time_is_never_read(box):
    reading, writing = os.pipe()
    os.write(writing, b"first" + b"x" * 100)
    source = "import os\nprint(os.read(3, 5), flush=True); input(); os.read(3, 5)"
    command = box.spawn(py(source), intents=[Intent("descriptor", fd=reading, to=3)])
    assert command.stdout.readline() == b"b'first'\n"
    command.leases[0].revoke()
    assert b"Bad file descriptor" in command.communicate(b"\n").stderr
    os.close(reading), os.close(writing)


def test_a_socket_works_both_ways(box):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        command = box.spawn(sh("tr a-z A-Z <&3 >&3"), intents=[Intent("descriptor", fd=theirs, to=3)])
        ours.sendall(b"quiet")
        ours.shutdown(socket.SHUT_WR)
        assert ours.recv(9) == b"QUIET"
        ok(command.wait())


def test_a_file_can_be_sought_in_and_the_controller_goes_on_where_the_command_stopped(box, top):
    with open(top / "file", "w+b", buffering=0) as file:
        file.write(b"abcdef")
        ok(
            box.run(
                py("import os; os.lseek(3, -4, 1); os.write(3, b'XY')"), intents=[Intent("descriptor", fd=file, to=3)]
            )
        )
        file.write(b"!")
    assert (top / "file").read_bytes() == b"abXY!f"


def test_a_handed_file_gives_no_more_than_it_was_leased_for(box, top):
    (top / "file").write_text("private")
    with open(top / "file", "r+") as file:
        for access, script in (("write", "cat /dev/fd/3; cat <&3"), ("read", "echo >> /dev/fd/3; chmod 777 /dev/fd/3")):
            result = box.run(sh(script), intents=[Intent("descriptor", fd=file, to=3, access=access)])
            assert result.exit_code and not result.stdout
        assert (
            ok(box.run(sh("cat /dev/fd/3"), intents=[Intent("descriptor", fd=file, to=3, access="read")])) == "private"
        )
    assert (top / "file").read_text() == "private" and (top / "file").stat().st_mode & 0o777 == 0o644


def test_a_mapping_of_a_handed_file_ends_with_the_lease(box, top):
    (top / "file").write_bytes(bytes(8))
    with open(top / "file", "r+") as file:
        command = box.spawn(program("hold", "mapped", "/dev/fd/9"), intents=[Intent("descriptor", fd=file, to=9)])
    eventually(lambda: any((top / "file").read_bytes()))
    assert "killed" in [holder.fate for holder in command.leases[0].revoke().holders]


def test_a_folder_the_log_and_a_wrong_direction_are_refused(box, top, log):
    folder = os.open(top, os.O_RDONLY)
    with open(log, "a") as own, open(os.devnull) as readable:
        for intent, cause in (
            (Intent("descriptor", fd=folder), "must be an open file"),
            (Intent("descriptor", fd=own), "own files"),
            (Intent("descriptor", fd=readable, access="write"), "not open to write"),
        ):
            with pytest.raises(IntentRefused, match=cause):
                box.declare(intent)
    os.close(folder)


@pytest.mark.root
def test_the_daemon_lends_a_caller_none_of_its_privilege(served, ws):
    ours, theirs = socket.socketpair()
    ours.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
    host(ws, f"touch log; chown 0:{NOBODY} log; chmod 4660 log")
    with ours, theirs, acting_as(NOBODY, NOBODY, []), Client.connect(served) as user:
        ok(user.sandbox(ws, log=ws / "log").run(sh("echo >&5"), intents=[Intent("descriptor", fd=theirs, to=5)]))
        assert 0 not in struct.unpack("iII", ours.recvmsg(1, 99)[1][0][2])
    assert (ws / "log").stat().st_mode & 0o7777 == 0o660
