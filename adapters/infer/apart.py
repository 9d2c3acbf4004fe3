"""Reads a command line in a process of its own, under limits.

The parser is C, and some texts make it crash or eat memory. That must cost a command its intents, and never the
controller its life.
"""

import atexit
import contextlib
import json
import os
import socket
import subprocess
import sys

import msgspec

from intentcage.inference import reading
from intentcage.inference.reading import Reading, Task
from intentcage.protocol.inferring import warn, warning

_LONGEST_WAIT = 60
_PASSED_ON = ("PYTHON", "HOME", "LD_LIBRARY_PATH")  # what it takes to start, and none of the caller's secrets


class _Parser:
    """The child. It is kept for the next command, since its start takes many times as long as a reading."""

    def __init__(self) -> None:
        argv = [sys.executable, "-P", "-X", "utf8", "-m", reading.__name__]
        env = {name: value for name, value in os.environ.items() if name.startswith(_PASSED_ON)}
        self._line, theirs = socket.socketpair()
        self._line.settimeout(_LONGEST_WAIT)
        with theirs:
            fd = theirs.fileno()
            self._process = subprocess.Popen(argv, stdin=fd, stdout=fd, stderr=subprocess.PIPE, cwd="/", env=env)

    def ask(self, told: bytes) -> bytes:
        """Returns nothing if it has died."""
        with contextlib.suppress(ConnectionError), self._line.makefile("rb") as answers:
            self._line.sendall(told + b"\n", socket.MSG_NOSIGNAL)
            if (answer := answers.readline()).endswith(b"\n"):
                return answer
        return b""

    def end(self) -> str:
        """Returns its last words."""
        self._line.close()
        self._process.kill()
        said = self._process.communicate()[1].decode(errors="replace").strip().rpartition("\n")[2]
        return said or f"status {self._process.returncode}"


_idle: dict[tuple[int, int], _Parser] = {}


def _owner() -> tuple[int, int]:
    """A controller may fork, or give up its rights."""
    return os.getpid(), os.geteuid()


@atexit.register
def _end_idle() -> None:
    if parser := _idle.pop(_owner(), None):
        parser.end()


def _answer(parser: _Parser, told: bytes) -> bytes | str:
    """The answer, or why there is none."""
    try:
        answer = parser.ask(told)
    except BaseException:
        parser.end()
        raise
    if not answer:
        return parser.end()
    if _idle.setdefault(_owner(), parser) is not parser:
        parser.end()
    return answer


def read_apart(task: Task) -> Reading | None:
    told = json.dumps(msgspec.to_builtins(task)).encode()
    try:
        kept = _idle.pop(_owner(), None)
        if not kept or isinstance(answer := _answer(kept, told), str):  # it may have left, or used up its memory
            answer = _answer(_Parser(), told)
    except OSError as problem:
        warn(warning("inferred nothing, since the parser did not answer", type(problem).__name__))
        return None
    if isinstance(answer, str):
        warn(warning("inferred nothing, since the parser failed on this command line", answer))
        return None
    return msgspec.convert(json.loads(answer), Reading)
