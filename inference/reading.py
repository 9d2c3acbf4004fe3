"""One reading of a command line, under limits. As a program, it answers a controller's tasks."""

import contextlib
import functools
import json
import resource
import select
import signal
import sys
from typing import Any

import msgspec

from intentcage.inference import reasoning
from intentcage.inference.call import unknown
from intentcage.inference.choose import IntentChoice
from intentcage.inference.needs import MOST_SECONDS, Chore, Needs, Spent, WorkAllowance
from intentcage.inference.tree import WorkspaceView
from intentcage.protocol import messages, tools
from intentcage.protocol.oversight import IntentRule, Unreadable

_MEMORY = 512 << 20
_IDLE_SECONDS = 300


class Task(msgspec.Struct, frozen=True):
    command: str | list[str]
    prose: str
    workspace: str
    cwd: str
    env: dict[str, str]
    rules: list[IntentRule]
    unreadable: list[Unreadable] = []
    tools: dict[str, Any] = {}  # the rows that the rules add


class Reading(msgspec.Struct, frozen=True):
    intents: list[messages.Intent]
    optional: list[messages.Intent]
    whole: bool
    inference: messages.Inference


def read(task: Task) -> Reading:
    from intentcage.inference.shell import Shell  # a controller never loads the parser

    tree = WorkspaceView(task.workspace, Needs(), WorkAllowance(), task.unreadable)
    whole = False
    shell = Shell(tree, task.cwd, task.env, tools.in_force(msgspec.convert(task.tools, dict[str, tools.Tool])))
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


@functools.cache
def _size_at_start() -> int:
    """A job starts with all the address space of the launcher that it was forked from."""
    with open("/proc/self/statm") as file:
        return int(file.read().split()[0]) * resource.getpagesize()


def limit_this_process() -> None:
    """For one task."""
    _limit(resource.RLIMIT_AS, _size_at_start() + _MEMORY)
    _limit(resource.RLIMIT_CORE, 0)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS + 2)


def main() -> None:
    """Answers each line with a line. json, unlike msgspec, carries the surrogates in names that are not UTF-8."""
    while select.select([sys.stdin], [], [], _IDLE_SECONDS)[0] and (line := sys.stdin.readline()):
        limit_this_process()
        print(json.dumps(msgspec.to_builtins(read(msgspec.convert(json.loads(line), Task)))), flush=True)


if __name__ == "__main__":
    main()
