"""For an agent inside a sandbox: declares intents for its own command, where the rules allow that.

This file is also put into such sandboxes, so it uses the standard library only.
"""

import argparse
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

_FAILED, _CANNOT_RUN, _NOT_FOUND = 125, 126, 127


class IntendError(Exception):
    """The intent was not granted. `rule` names the rule that refused it, if one did."""

    def __init__(self, message: str, rule: str | None = None) -> None:
        super().__init__(message)
        self.rule = rule


def _call(connection: socket.socket, method: str, **parameters: object) -> Any:
    line = b""
    with contextlib.suppress(ConnectionError):
        call = {"method": f"io.intentcage.agent.{method}", "parameters": parameters}
        connection.sendall(json.dumps(call).encode() + b"\0")
        while not line.endswith(b"\0") and (data := connection.recv(1 << 16)):
            line += data
    if not line.endswith(b"\0"):
        raise IntendError("the sandbox's socket hung up. The request may be too long, or too many intents are open.")
    reply = json.loads(line[:-1])
    if "error" in reply:
        raise IntendError(reply["parameters"]["message"], reply["parameters"].get("rule"))
    return reply["parameters"]


def _values(value: object) -> list[str]:
    several = value if isinstance(value, list | tuple | set | frozenset) else [value]
    return [os.fsdecode(each) if isinstance(each, bytes | os.PathLike) else str(each) for each in several]


@contextlib.contextmanager
def intend(intent: str, /, *, why: str | None = None, **params: object) -> Iterator[str]:
    """`with intend("edit", paths=["notes.txt"], why="..."):` or `with intend("edit paths=notes.txt"):`.

    The lease belongs to the whole of the calling command, and ends with the block. Gives the lease's id.
    """
    path = os.environ.get("INTENTCAGE_AGENT_SOCKET", "/run/intentcage/socket")
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            connection.connect(path)
        except OSError:
            raise IntendError(
                "there is no socket to declare intents on. This works inside a sandbox whose rules list "
                "agent_intents under [sandbox]."
            ) from None
        listed = {key: _values(value) for key, value in params.items() if value is not None}
        asked = {"name": intent, "params": listed} if listed else intent
        lease = _call(connection, "Declare", intent=asked, why=why)["lease"]["id"]
        try:
            yield lease
        finally:
            _call(connection, "Revoke", lease=lease)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "intentcage intend [--why TEXT] INTENT... -- CMD..."
    parser.add_argument("--why", metavar="TEXT", help="the reason, for the log")
    parser.add_argument("-i", "--intent", action="append", default=[], help=argparse.SUPPRESS)
    parser.add_argument("intents", nargs="*", metavar="INTENT", help="such as 'edit paths=notes.txt'")


def _fail(message: object, status: int) -> int:
    print(f"intentcage: {message}", file=sys.stderr)
    return status


def run(arguments: argparse.Namespace, command: Sequence[str]) -> int:
    intents: list[str] = list(arguments.intent)
    for word in arguments.intents:  # `edit paths=a` may come as two words
        if intents and "=" in word.partition(" ")[0]:
            intents[-1] += ' "' + word.replace("\\", "\\\\").replace('"', '\\"') + '"'
        else:
            intents.append(word)
    if not intents or not command:
        return _fail("intend needs an intent and a command: intentcage intend 'edit paths=a.txt' -- CMD", _FAILED)
    signal.signal(signal.SIGINT, lambda *_: None)  # the command gets it too, and decides
    try:
        with contextlib.ExitStack() as stack:
            for intent in intents:
                stack.enter_context(intend(intent, why=arguments.why))
            status = subprocess.call(command, close_fds=False)
    except IntendError as problem:
        return _fail(problem, _FAILED)
    except OSError as problem:
        missing = isinstance(problem, FileNotFoundError)
        return _fail(f"cannot run {command[0]!r}: {problem.strerror}", _NOT_FOUND if missing else _CANNOT_RUN)
    return status if status >= 0 else 128 - status


def main() -> NoReturn:
    """The `intentcage` command of a sandbox, which has only `intend`."""
    words = sys.argv[1:]
    end = words.index("--") if "--" in words else len(words)
    parser = argparse.ArgumentParser(prog="intentcage")
    add_arguments(parser.add_subparsers(required=True).add_parser("intend", help="run a command under an intent"))
    sys.exit(run(parser.parse_args(words[:end]), words[end + 1 :]))
