"""The daemon as systemd starts it: with a socket handed in, and one to report to."""

import contextlib
import os
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from intentcage.client import Client
from tests import support
from tests.support import eventually, ok


@contextlib.contextmanager
def activated(top, options, **env):
    """systemd-socket-activate becomes the daemon when the first client connects."""
    variables = [f"--setenv={name}={value}" for name, value in env.items()]
    command = ["systemd-socket-activate", *options, *variables, *support.INTENTCAGE, "daemon", "--log", top / "log"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        try:
            for _ in range(options.count("-l")):
                assert "Listening" in process.stderr.readline()
            yield process
        finally:
            process.terminate()


@pytest.mark.parametrize("abstract", [False, True])
@pytest.mark.root
def test_the_daemon_serves_the_socket_that_it_is_handed_and_reports_each_state(top, ws, abstract):
    address = f"{'@' * abstract}{top}/notify"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(address.replace("@", "\0"))
        if not abstract:
            os.chmod(address, 0o777)  # as systemd has it
        manager.settimeout(120)

        def hears(*unheeded):
            while (state := manager.recv(4096).decode()) in unheeded:
                pass
            return state

        # The kernel queues only ten datagrams, so the watchdog's must be rare.
        with activated(top, ["-l", top / "socket"], NOTIFY_SOCKET=address, WATCHDOG_USEC=9_000_000) as daemon:
            with Client.connect(top / "socket") as cage, cage.sandbox(ws) as box:
                assert hears("WATCHDOG=1") == "READY=1"
                assert ok(box.run(["echo", "hello"])) == "hello\n"
            assert hears() == "WATCHDOG=1"

            assert address.encode() in Path(f"/proc/{daemon.pid}/cmdline").read_bytes()
            launchers = support.children(support.daemon_of(daemon.pid))
            assert len(launchers) == 2
            for launcher in launchers:
                for given in ("environ", "cmdline"):
                    assert address.encode() not in Path(f"/proc/{launcher}/{given}").read_bytes()
                held = set()
                for fd in Path(f"/proc/{launcher}/fd").iterdir():
                    with contextlib.suppress(FileNotFoundError):  # it passes on those of a spare sandbox meanwhile
                        held.add(os.readlink(fd))
                assert held and os.readlink(f"/proc/{daemon.pid}/fd/3") not in held

            daemon.send_signal(signal.SIGHUP)
            assert hears("WATCHDOG=1").startswith("RELOADING=1\nMONOTONIC_USEC=")
            assert hears("WATCHDOG=1") == "READY=1"
            daemon.terminate()
            assert (hears("WATCHDOG=1"), daemon.wait()) == ("STOPPING=1", 0)
    assert (top / "socket").exists()  # it is systemd's


@pytest.mark.parametrize(
    ("more", "prefix", "kind", "cause"),
    [
        (["-l", "@{top}/second"], "", socket.SOCK_STREAM, "listens on one socket"),
        (["--seqpacket"], "", socket.SOCK_SEQPACKET, "not a listening Unix stream socket"),
        ([], "@", socket.SOCK_STREAM, "with a path"),
    ],
)
def test_a_socket_that_cannot_keep_callers_apart_is_refused(top, more, prefix, kind, cause):
    address = f"{prefix}{top}/socket"
    with activated(top, ["-l", address, *(each.format(top=top) for each in more)]) as daemon:
        with socket.socket(socket.AF_UNIX, kind) as client:
            client.connect(address.replace("@", "\0"))
            eventually(lambda: daemon.poll() is not None, 120)
        assert daemon.returncode == 125 and cause in daemon.stderr.read().splitlines()[-1]


def test_what_was_meant_for_another_process_is_ignored_and_not_passed_on():
    source = """
import os
from intentcage.daemon import activation
print(activation.inherited_socket(), activation.watchdog_seconds(), activation.notify("READY=1"), flush=True)
os.system("env")
"""
    env = {"LISTEN_PID": "1", "LISTEN_FDS": "1", "WATCHDOG_PID": "1", "WATCHDOG_USEC": "9", "NOTIFY_SOCKET": "/absent"}
    said = subprocess.check_output([support.INTENTCAGE[0], "-Pc", source], env={**env, "OTHER": "1"}, text=True)
    assert said.startswith("None None None\n") and [name for name in (*env, "OTHER") if name in said] == ["OTHER"]


@pytest.mark.root
def test_the_daemon_takes_the_journal_for_its_own_if_systemd_has_started_its_monitor(top):
    """In a mount namespace, where the test's socket takes the journal's place."""
    (top / "journal").mkdir()
    start = f"""mount -t tmpfs none /run; mkdir /run/systemd; ln -s {top}/journal /run/systemd/journal
        JOURNAL_STREAM=$(stat -Lc %d:%i /proc/$$/fd/2)
        export JOURNAL_STREAM SYSTEMD_EXEC_PID=$$; exec "$@" """
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as journal, pytest.MonkeyPatch.context() as patch:
        journal.bind(str(top / "journal/socket"))
        journal.settimeout(60)
        patch.setattr(support, "INTENTCAGE", ["unshare", "-m", "sh", "-ec", start, "sh", *support.INTENTCAGE])
        with support.daemon(top / "socket", "--log", top / "log"), Client.connect(top / "socket") as cage:
            cage.reload()
            assert b"INTENTCAGE_EVENT=" in journal.recv(1 << 16)
