import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys

import pytest

from intentcage.kernel.credentials import acting_as
from tests.people import OWNER, STRANGER
from tests.support import ROOT

_START = """
import json, os, sys
from intentcage.monitor import main
main._DAEMON = "scripted"
os._exit(main.main(main.Setup(int(sys.argv[1]), real=([], [])), ["scripted"]))
"""


class Failed(Exception):
    pass


class Scripted:
    def __init__(self, top, stack):
        self.top, self._stack = top, stack
        (code := top / "code").mkdir()
        shutil.copy(ROOT / "tests/monitor/scripted.py", code)
        listening = stack.enter_context(socket.socket(socket.AF_UNIX))
        listening.bind(str(top / "socket"))
        listening.listen()
        (top / "socket").chmod(0o666)
        self.process = subprocess.Popen(
            [sys.executable, "-c", _START, str(listening.fileno())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[listening.fileno()],
            env={**os.environ, "PYTHONPATH": str(code)},
            cwd="/",
            text=True,
        )
        stack.enter_context(self.process)

    def __call__(self, source):
        print(json.dumps(source), file=self.process.stdin, flush=True)
        said = json.loads(self.process.stdout.readline())
        if "error" in said:
            raise Failed(said["error"])
        return said["value"]

    def refusal(self, source):
        with pytest.raises(Failed) as failure:
            self(source)
        return str(failure.value)

    def confine(self, settings=(), receivers=""):
        state, log = (bytes(self.top / name) for name in ("state", "log"))
        self(f"monitor.confine(Confine({state!r}, {log!r}, {tuple(map(bytes, settings))!r}, ({receivers})))")

    def call(self, uid):
        """A user connects. Returns the connection and its ticket."""
        with acting_as(uid, uid, []):
            connection = self._stack.enter_context(socket.socket(socket.AF_UNIX))
            connection.connect(str(self.top / "socket"))
        return connection, self("accept()")


@pytest.fixture
def unconfined(top):
    with contextlib.ExitStack() as stack:
        yield Scripted(top, stack)


@pytest.fixture
def daemon(unconfined):
    """A daemon that was taken over once it had begun to serve."""
    unconfined.confine()
    return unconfined


@pytest.fixture
def homes(top):
    """For OWNER, STRANGER and root: a closed folder with a closed file that holds that id."""
    found = {}
    for uid in (OWNER, STRANGER, 0):
        found[uid] = top / f"home-{uid}"
        found[uid].mkdir(0o700)
        (found[uid] / "file").write_text(str(uid))
        (found[uid] / "file").chmod(0o600)
        for path in (found[uid], found[uid] / "file"):
            os.chown(path, uid, uid)
    return found
