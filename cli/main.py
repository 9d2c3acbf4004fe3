"""Reads the command line, and hands over to one subcommand.

A subcommand's module has `add_arguments(name, parser)` and `run(arguments)`, which returns the exit status. Only the
module of the chosen subcommand is loaded.
"""

import argparse
import gc
import os
import sys
from collections.abc import Collection
from types import ModuleType
from typing import Any, NoReturn

from intentcage.cli.say import say
from intentcage.protocol.errors import IntentcageError

FAILED = 125

SUBCOMMANDS = {
    "run": "run one command in a sandbox",
    "agent": "run a whole coding agent, such as claude or codex",
    "output": "show what a detached command has written",
    "intend": "inside a sandbox: run a command under an intent",
    "daemon": "serve sandboxes on a socket",
    "doctor": "try each kernel feature, and say how to fix what is missing",
    "rules": "check, explain, show, compare, test, replay and learn rules",
    "reload": "have the daemon read its rules again",
    "approvals": "answer requests for approval",
    "allow": "remember a yes to an intent for this workspace",
    "unlabel": "take the label private off files",
    "log": "read, follow, verify and report on the decision log",
    "ps": "list sandboxes and their commands",
    "leases": "list live leases",
    "top": "watch sandboxes, with their leases counting down",
    "metrics": "print or serve Prometheus metrics",
    "revoke": "end a sandbox's leases",
    "freeze": "stop every process of a sandbox",
    "thaw": "let a frozen sandbox run on",
    "kill": "end a sandbox",
    "changes": "list what commands made, changed, moved and removed",
    "undo": "put back what a command, a lease or a sandbox changed",
    "redo": "take the last undo back",
    "clear-cache": "remove what sandboxes have downloaded and compiled",
    "images": "list, fetch and remove images",
    "snapshots": "list, take, remove, export and import snapshots",
    "stages": "list staged work",
    "diff": "show staged changes",
    "apply": "export staged changes to the workspace",
    "discard": "drop staged changes",
    "mcp": "serve MCP, or run another MCP server in a sandbox",
    "hook": "the hook for Claude Code",
    "dial": "carry a client's calls from ssh to this machine's daemon",
    "completion": "print a shell's completion script",
}

_EXAMPLES = """examples:
  intentcage run -i 'edit paths=notes.txt' -- sh -c 'echo hi > notes.txt'
  intentcage log -f --verdict deny
  intentcage COMMAND --help
"""


class _Parser(argparse.ArgumentParser):
    def __init__(self, **keywords: Any) -> None:
        super().__init__(**{"formatter_class": argparse.RawDescriptionHelpFormatter, "allow_abbrev": False, **keywords})

    def error(self, message: str) -> NoReturn:
        raise IntentcageError(f"{message}. See {self.prog} --help.")


def _module(name: str) -> ModuleType:
    module: ModuleType
    match name:
        case "run" | "intend":
            from intentcage.cli import run as module
        case "agent":
            from intentcage.cli.agent import command as module
        case "output":
            from intentcage.cli import output as module
        case "daemon" | "reload":
            from intentcage.cli import daemon as module
        case "doctor":
            from intentcage.cli import doctor as module
        case "rules":
            from intentcage.cli.rules import command as module
        case "approvals":
            from intentcage.cli.oversight import approvals as module
        case "allow":
            from intentcage.cli.oversight import allow as module
        case "unlabel":
            from intentcage.cli.oversight import unlabel as module
        case "log":
            from intentcage.cli.log import command as module
        case "ps" | "leases" | "revoke" | "freeze" | "thaw" | "kill":
            from intentcage.cli import operate as module
        case "top":
            from intentcage.cli import top as module
        case "metrics":
            from intentcage.cli import metrics as module
        case "changes" | "undo" | "redo":
            from intentcage.cli import history as module
        case "clear-cache":
            from intentcage.cli import cache as module
        case "images":
            from intentcage.cli.systems import images as module
        case "snapshots":
            from intentcage.cli.systems import snapshots as module
        case "stages" | "diff" | "apply" | "discard":
            from intentcage.cli import stage as module
        case "mcp":
            from intentcage.cli import mcp as module
        case "hook":
            from intentcage.cli import hook as module
        case "dial":
            from intentcage.cli import dial as module
        case "completion":
            from intentcage.cli import completion as module
    return module


def parser(chosen: Collection[str] = SUBCOMMANDS) -> argparse.ArgumentParser:
    """With the arguments of the chosen subcommands. If there are none, it lists all by name."""
    about = "Runs commands in a sandbox whose rights follow declared intents."
    top = _Parser(prog="intentcage", description=about, epilog=_EXAMPLES)
    commands = top.add_subparsers(dest="subcommand", required=True, metavar="COMMAND")
    for name in chosen or SUBCOMMANDS:
        summary = SUBCOMMANDS[name]
        command = commands.add_parser(name, help=summary, description=summary[0].upper() + summary[1:] + ".")
        if chosen:
            module = _module(name)
            module.add_arguments(name, command)
            command.set_defaults(perform=module.run, whole_parser=parser)
    return top


def main() -> NoReturn:
    for fd in range(3):  # or our own descriptors would take the numbers of closed standard streams
        if not os.path.lexists(f"/proc/self/fd/{fd}"):
            os.open(os.devnull, os.O_RDWR)
    if sys.stdout is None:  # it was closed when Python started
        sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115
    if sys.stderr is None:
        sys.stderr = open(2, "w", closefd=False)  # noqa: SIM115
    words = sys.argv[1:]
    try:
        if words[:1] == ["intend"]:
            from intentcage import inside

            inside.main()
        gc.disable()  # imports make many objects, and no garbage
        arguments = parser([word for word in words[:1] if word in SUBCOMMANDS]).parse_args(words)
        gc.freeze()
        gc.enable()
        status = arguments.perform(arguments)
        sys.stdout.flush()
    except IntentcageError as problem:
        say(str(problem))
        status = FAILED
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:  # as in `intentcage log | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        status = 141
    if words[:1] == ["run"]:  # all is closed and written, and tearing Python down would take longer than the command
        os._exit(status)
    sys.exit(status)
