"""What systemd hands a service and hears from it: sd_listen_fds(3), sd_notify(3) and sd_watchdog_enabled(3)."""

import contextlib
import functools
import os
import socket
import time

from intentcage.protocol.errors import IntentcageError

_FIRST_DESCRIPTOR = 3
_SEND_SECONDS = 5
_VARIABLES = ("LISTEN_PID", "LISTEN_FDS", "LISTEN_FDNAMES", "NOTIFY_SOCKET", "WATCHDOG_PID", "WATCHDOG_USEC")


@functools.cache
def _given() -> dict[str, str]:
    """Whichever function comes first takes all of these out of the environment, so that no child inherits one."""
    return {name: os.environ.pop(name) for name in _VARIABLES if name in os.environ}


def hand_on() -> dict[str, str]:
    """What the daemon needs of them, as a child of ours."""
    wanted = ["NOTIFY_SOCKET", "WATCHDOG_USEC"] if watchdog_seconds() else ["NOTIFY_SOCKET"]
    return {name: value for name, value in _given().items() if name in wanted}


def take_over(given: dict[str, str]) -> None:
    """What systemd has started is our monitor, and that stands for us."""
    _given().update(given)
    if os.environ.get("SYSTEMD_EXEC_PID") == str(os.getppid()):
        os.environ["SYSTEMD_EXEC_PID"] = str(os.getpid())


def inherited_socket() -> socket.socket | None:
    """The listening socket, if this process was started with one. Only the first call gets it."""
    if _given().pop("LISTEN_PID", None) != str(os.getpid()):
        return None
    if (count := _given().get("LISTEN_FDS", "0")) != "1":
        raise IntentcageError(f"the daemon listens on one socket, and was handed {count!r}. Keep one ListenStream=.")
    try:
        given = socket.socket(fileno=_FIRST_DESCRIPTOR)
    except OSError as problem:
        raise IntentcageError(f"cannot use the socket that the daemon was handed: {problem.strerror}") from None
    # Only a Unix socket says who the caller is, and only one with a path has a mode that keeps other users out.
    if not (
        (given.family, given.type) == (socket.AF_UNIX, socket.SOCK_STREAM)
        and isinstance(given.getsockname(), str)
        and given.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
    ):
        given.close()
        raise IntentcageError(
            "the daemon was handed a socket that is not a listening Unix stream socket with a path. "
            "Use ListenStream=/PATH with Accept=no."
        )
    given.set_inheritable(False)
    return given


def notify(state: str) -> None:
    """Tell systemd, if it is listening. A message that is lost shows there, as a timeout."""
    if not (address := _given().get("NOTIFY_SOCKET")):
        return
    if state.startswith("RELOADING=1"):
        state += f"\nMONOTONIC_USEC={time.monotonic_ns() // 1000}"
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        sender.settimeout(_SEND_SECONDS)
        sender.connect("\0" + address[1:] if address.startswith("@") else address)
        sender.send(state.encode(errors="replace"))


def watchdog_seconds() -> float | None:
    """How long to wait between two `WATCHDOG=1`: a third of the time after which systemd ends the daemon."""
    microseconds = _given().get("WATCHDOG_USEC", "")
    if _given().get("WATCHDOG_PID", str(os.getpid())) != str(os.getpid()) or not microseconds.isdecimal():
        return None
    return int(microseconds) / 3e6 or None
