"""Reads a command line in a process of its own, under limits.

The parser is C, and some texts make it crash or eat memory. That must cost a command its intents, and never the
controller its life.
"""

import contextlib
import json
import os
import resource
import subprocess
import sys

import msgspec

from intentcage.adapters.infer import reasoning
from intentcage.adapters.infer.call import unknown
from intentcage.adapters.infer.choose import IntentChoice
from intentcage.adapters.infer.contents import Unreadable
from intentcage.adapters.infer.needs import MOST_SECONDS, Chore, Needs, Spent, WorkAllowance
from intentcage.adapters.infer.optional import OptionalIntent, is_free
from intentcage.adapters.infer.proposer import warn
from intentcage.adapters.infer.tree import WorkspaceView
from intentcage.client import Intent
from intentcage.client.values import InferredIntents
from intentcage.protocol import messages
from intentcage.protocol.oversight import IntentRule

_MEMORY = 512 << 20
_LONGEST_WAIT = 60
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
    taken_ports: list[int]
    """Those that would be published, if the host did not use them."""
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
    serving = {port: intent for port in tree.needs.ports if (intent := choice.serving(port))}
    taken = [port for port in serving if not is_free(port)]
    optional += [intent for port, intent in serving.items() if port not in taken and intent not in optional]
    return Reading(
        needed, optional, whole, taken, messages.Inference.INSTALL if installs else messages.Inference.ON_USE
    )


def limit_this_process() -> None:
    limits = {resource.RLIMIT_AS: _MEMORY, resource.RLIMIT_CPU: MOST_SECONDS + 2, resource.RLIMIT_CORE: 0}
    for kind, most in limits.items():
        with contextlib.suppress(ValueError):  # the caller's own limit is lower still
            resource.setrlimit(kind, (most, most))


def main() -> None:
    limit_this_process()
    # json, unlike msgspec, carries the surrogates that stand for bytes of a name that are not UTF-8.
    json.dump(msgspec.to_builtins(read(msgspec.convert(json.load(sys.stdin), Task))), sys.stdout)


def read_apart(task: Task) -> list[Intent]:
    argv = [sys.executable, "-P", "-X", "utf8", "-c", f"from {__name__} import main; main()"]
    told = json.dumps(msgspec.to_builtins(task)).encode()
    env = {name: value for name, value in os.environ.items() if name.startswith(_PASSED_ON)}
    try:
        done = subprocess.run(argv, input=told, capture_output=True, cwd="/", env=env, timeout=_LONGEST_WAIT)
    except (OSError, subprocess.TimeoutExpired) as problem:
        warn("inferred nothing, since the parser did not answer", type(problem).__name__)
        return []
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        warn("inferred nothing, since the parser failed on this command line", said or f"status {done.returncode}")
        return []
    return intents_of(msgspec.convert(json.loads(done.stdout), Reading))


def intents_of(reading: Reading) -> list[Intent]:
    if not reading.whole:
        warn("intents may be missing", "the command line is too involved to be read to its end")
    for port in reading.taken_ports:
        warn("the server's port is not published, since it is taken on the host", port)
    intents = [*map(Intent.of, reading.intents), *map(OptionalIntent.of, reading.optional)]
    return InferredIntents(intents, reading.inference)
