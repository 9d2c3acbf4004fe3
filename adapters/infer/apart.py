"""Reads a command line in a process of its own, under limits.

The parser is C, and some texts make it crash or eat memory. That must cost a command its intents, and never the
controller its life.
"""

import atexit
import contextlib
import json
import os
import resource
import select
import signal
import socket
import subprocess
import sys

import msgspec

from intentcage.adapters.infer import reasoning
from intentcage.adapters.infer.call import unknown
from intentcage.adapters.infer.choose import IntentChoice
from intentcage.adapters.infer.contents import Unreadable
from intentcage.adapters.infer.needs import MOST_SECONDS, Chore, Needs, Spent, WorkAllowance
from intentcage.adapters.infer.optional import OptionalIntent
from intentcage.adapters.infer.proposer import warn
from intentcage.adapters.infer.tree import WorkspaceView
from intentcage.client import Intent
from intentcage.client.values import InferredIntents
from intentcage.protocol import messages
from intentcage.protocol.oversight import IntentRule

_MEMORY = 512 << 20
_LONGEST_WAIT = 60
_IDLE_SECONDS = 300
_PASSED_ON = ("PYTHON", "HOME", "LD_LIBRARY_PATH")  # what it takes to start, and none of the caller's secrets


class Task(msgspec.Struct, frozen=True):
    command: str | list[str]
    prose: str
    workspace: str
    cwd: str
    env: dict[str, str]
    rules: list[IntentRule]
    unreadable: list[Unreadable] = []


class Reading(msgspec.Struct, frozen=True):
    intents: list[messages.Intent]
    optional: list[messages.Intent]
    whole: bool
    inference: messages.Inference


def read(task: Task) -> Reading:
    from intentcage.adapters.infer.shell import Shell  # only the child loads the parser

    tree = WorkspaceView(task.workspace, Needs(), WorkAllowance(), task.unreadable)
    whole = False
    shell = Shell(tree, task.cwd, task.env)
    # To stop early can only leave the command with fewer rights. A link may vanish while it is read.
    with contextlib.suppress(Spent, RecursionError, OSError):
        if isinstance(task.command, str):
            shell.script(task.command, ["sh"], task.cwd, unknown())
        else:
            shell.program(task.command, task.cwd, unknown())
        if tree.needs.opaque:
            reasoning.read_prose(task.prose, tree, task.cwd)
        whole = True
    choice = IntentChoice(task.rules, task.workspace)
    # An install runs other people's code, and so may the part of a line that was not read.
    installs = (Chore.INSTALL in tree.needs.jobs or not whole) and not tree.needs.opaque
    needed, optional = choice.intents(tree.needs, may_build=installs and whole)
    return Reading(needed, optional, whole, messages.Inference.INSTALL if installs else messages.Inference.ON_USE)


def _limit(kind: int, most: int) -> None:
    with contextlib.suppress(ValueError):  # the caller's own limit is lower still
        resource.setrlimit(kind, (most, most))


def limit_this_process() -> None:
    """For one task."""
    _limit(resource.RLIMIT_AS, _MEMORY)
    _limit(resource.RLIMIT_CORE, 0)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS + 2)


def main() -> None:
    """Answers each line with a line. json, unlike msgspec, carries the surrogates in names that are not UTF-8."""
    while select.select([sys.stdin], [], [], _IDLE_SECONDS)[0] and (line := sys.stdin.readline()):
        limit_this_process()
        print(json.dumps(msgspec.to_builtins(read(msgspec.convert(json.loads(line), Task)))), flush=True)


class _Parser:
    """The child. It is kept for the next command, since its start takes many times as long as a reading."""

    def __init__(self) -> None:
        argv = [sys.executable, "-P", "-X", "utf8", "-c", f"from {__name__} import main; main()"]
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


def read_apart(task: Task) -> list[Intent]:
    told = json.dumps(msgspec.to_builtins(task)).encode()
    try:
        kept = _idle.pop(_owner(), None)
        if not kept or isinstance(answer := _answer(kept, told), str):  # it may have left, or used up its memory
            answer = _answer(_Parser(), told)
    except OSError as problem:
        warn("inferred nothing, since the parser did not answer", type(problem).__name__)
        return []
    if isinstance(answer, str):
        warn("inferred nothing, since the parser failed on this command line", answer)
        return []
    return intents_of(msgspec.convert(json.loads(answer), Reading))


def intents_of(reading: Reading) -> list[Intent]:
    if not reading.whole:
        warn("intents may be missing", "the command line is too involved to be read to its end")
    intents = [*map(Intent.of, reading.intents), *map(OptionalIntent.of, reading.optional)]
    return InferredIntents(intents, reading.inference)
