"""Starts a daemon as a private child of the caller, which ends when the caller does."""

import contextlib
import json
import os
import socket
import subprocess
import sys

from intentcage.client.wire import Ready, Steps
from intentcage.protocol.errors import IntentcageError

StrPath = str | os.PathLike[str]

_FOR_PYTHON = ("PYTHONHOME", "PYTHONUSERBASE", "LD_LIBRARY_PATH", "HOME")


def _environment() -> dict[str, str]:
    """None of the caller's secrets is in it, and the daemon imports nothing from its working folder."""
    env = {name: os.environ[name] for name in _FOR_PYTHON if name in os.environ}
    if folders := [folder for folder in os.environ.get("PYTHONPATH", "").split(":") if os.path.isabs(folder)]:
        env["PYTHONPATH"] = ":".join(folders)
    return env


class Embedded:
    def __init__(self, rules: StrPath | None, log: StrPath | None) -> None:
        self._lifeline, theirs = socket.socketpair()
        with theirs, socket.socket(socket.AF_UNIX) as listening:
            # The kernel picks an abstract name. No sandbox can reach one, and the daemon serves only its own user.
            listening.bind("")
            listening.listen(socket.SOMAXCONN)
            self.address = listening.getsockname().decode()
            settings = {
                "rules": rules and os.fspath(rules),
                "log": log and os.fspath(log),
                "socket": listening.fileno(),
            }
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-X", "utf8", "-m", "intentcage.daemon.main"],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                pass_fds=[listening.fileno()],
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
        with self._lifeline, contextlib.suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_RDWR)  # a forked child of the caller may hold a copy
        if self._process.poll() is None:
            handle = os.pidfd_open(self._process.pid)
            try:
                yield Ready(handle)
            finally:
                os.close(handle)
        self._process.wait()
