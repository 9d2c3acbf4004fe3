"""Starts a daemon as a private child of the caller, which ends when the caller does."""

import contextlib
import json
import os
import socket
import sys

from intentcage.client.wire import Ready, Steps
from intentcage.protocol.errors import IntentcageError

StrPath = str | os.PathLike[str]

_PASSED_ON = ("PYTHONHOME", "PYTHONUSERBASE", "LD_LIBRARY_PATH", "HOME", "XDG_RUNTIME_DIR")
_CAP_SYS_ADMIN = 21


def _environment() -> dict[str, str]:
    """None of the caller's secrets is in it, and the daemon imports nothing from its working folder."""
    env = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
    if folders := [folder for folder in os.environ.get("PYTHONPATH", "").split(":") if os.path.isabs(folder)]:
        env["PYTHONPATH"] = ":".join(folders)
    return env


def _gets_monitor() -> bool:
    """Without CAP_SYS_ADMIN a plain user stands in. A program that root runs gets the bounding set, or less."""
    with contextlib.suppress(OSError), open("/proc/self/status", "rb") as status:
        sets = [int(line.split()[1], 16) for line in status if line.startswith((b"CapEff:", b"CapBnd:"))]
        return os.geteuid() == 0 and all(each >> _CAP_SYS_ADMIN & 1 for each in sets)
    return False


def _bind(listening: socket.socket, held: contextlib.ExitStack) -> str:
    if _gets_monitor():
        # The kernel picks an abstract name. No sandbox can reach one, and the daemon serves only its own user.
        listening.bind("")
        return str(listening.getsockname().decode())
    # A plain user's daemon cannot tell its user from its own relays, nor the user nobody from all others. So its
    # socket is a file with no name, which is reached only through a descriptor of ours.
    import tempfile

    try:
        with tempfile.TemporaryDirectory(prefix="intentcage-") as folder, contextlib.ExitStack() as stack:
            stack.callback(os.close, fd := os.open(folder, os.O_PATH))
            listening.bind(path := f"/proc/self/fd/{fd}/socket")  # an address has at most 107 bytes
            held.callback(os.close, pin := os.open(path, os.O_PATH))
    except OSError as problem:
        raise IntentcageError(f"cannot make the embedded daemon's socket: {problem.strerror}. Set TMPDIR.") from None
    return f"/proc/self/fd/{pin}"


class Embedded:
    def __init__(self, rules: StrPath | None, log: StrPath | None) -> None:
        import subprocess  # a client of a running daemon starts faster without it

        self._lifeline, theirs = socket.socketpair()
        self._alive, alive = socket.socketpair()  # it hangs up when the daemon exits
        with theirs, alive, socket.socket(socket.AF_UNIX) as listening:
            self._held = contextlib.ExitStack()
            self.address = _bind(listening, self._held)
            listening.listen(socket.SOMAXCONN)
            settings = {
                "rules": rules and os.fspath(rules),
                "log": log and os.fspath(log),
                "socket": listening.fileno(),
            }
            monitor = "intentcage.monitor.main", json.dumps({"listening": listening.fileno()})
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-X",
                    "utf8",
                    "-m",
                    *(monitor if _gets_monitor() else ["intentcage.daemon.main"]),
                ],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                pass_fds=[listening.fileno(), alive.fileno()],
                env=_environment(),
                start_new_session=True,
            )
        # For proxies and credentials. It goes this way so that the daemon's children do not inherit it.
        self._lifeline.sendall(json.dumps({**settings, "environ": dict(os.environ)}).encode() + b"\n")

    def started(self) -> Steps[None]:
        line = b""
        while not line.endswith(b"\n"):
            yield Ready(self._lifeline.fileno())
            data = b""
            with contextlib.suppress(ConnectionError):
                data = self._lifeline.recv(1 << 16)
            if not data:
                raise IntentcageError("the embedded daemon died while it was starting")
            line += data
        if problem := json.loads(line):
            raise IntentcageError(problem)

    def stop(self) -> Steps[None]:
        with self._held, self._lifeline, contextlib.suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_RDWR)  # a forked child of the caller may hold a copy
        with self._alive:
            if self._process.poll() is None:
                yield Ready(self._alive.fileno())
        self._process.wait()
