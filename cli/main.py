"""Reads the command line, and hands over to one subcommand.

A subcommand's module has `add_arguments(name, parser)` and `run(arguments)`, which returns the exit status. Only the
module of the chosen subcommand is loaded.
"""

import argparse
import gc
import importlib
import os
import sys
from collections.abc import Collection
from typing import Any, NoReturn

from intentcage.cli.say import say
from intentcage.protocol.errors import IntentcageError

FAILED = 125

SUBCOMMANDS = {
    "run": ("run", "run one command in a sandbox"),
    "agent": ("agent.command", "run a whole coding agent, such as claude or codex"),
    "output": ("output", "show what a detached command has written"),
    "intend": ("run", "inside a sandbox: run a command under an intent"),
    "daemon": ("daemon", "serve sandboxes on a socket"),
    "doctor": ("doctor", "try each kernel feature, and say how to fix what is missing"),
    "rules": ("rules.command", "check, explain, show, compare, test, replay and learn rules"),
    "reload": ("daemon", "have the daemon read its rules again"),
    "approvals": ("approvals", "answer requests for approval"),
    "unlabel": ("unlabel", "take the label private off files"),
    "log": ("log.command", "read, follow, verify and report on the decision log"),
    "ps": ("operate", "list sandboxes and their commands"),
    "leases": ("operate", "list live leases"),
    "top": ("top", "watch sandboxes, with their leases counting down"),
    "metrics": ("metrics", "print or serve Prometheus metrics"),
    "revoke": ("operate", "end a sandbox's leases"),
    "freeze": ("operate", "stop every process of a sandbox"),
    "thaw": ("operate", "let a frozen sandbox run on"),
    "kill": ("operate", "end a sandbox"),
    "changes": ("history", "list what commands made, changed, moved and removed"),
    "undo": ("history", "put back what a command, a lease or a sandbox changed"),
    "redo": ("history", "take the last undo back"),
    "clear-cache": ("cache", "remove what sandboxes have downloaded and compiled"),
    "images": ("systems.images", "list, fetch and remove images"),
    "stages": ("stage", "list staged work"),
    "diff": ("stage", "show staged changes"),
    "apply": ("stage", "export staged changes to the workspace"),
    "discard": ("stage", "drop staged changes"),
    "mcp": ("mcp", "serve MCP, or run another MCP server in a sandbox"),
    "hook": ("hook", "the hook for Claude Code"),
    "dial": ("dial", "carry a client's calls from ssh to this machine's daemon"),
    "completion": ("completion", "print a shell's completion script"),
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


def parser(chosen: Collection[str] = SUBCOMMANDS) -> argparse.ArgumentParser:
    """With the arguments of the chosen subcommands. If there are none, it lists all by name."""
    about = "Runs commands in a sandbox whose rights follow declared intents."
    top = _Parser(prog="intentcage", description=about, epilog=_EXAMPLES)
    commands = top.add_subparsers(dest="subcommand", required=True, metavar="COMMAND")
    for name in chosen or SUBCOMMANDS:
        module_name, summary = SUBCOMMANDS[name]
        command = commands.add_parser(name, help=summary, description=summary[0].upper() + summary[1:] + ".")
        if chosen:
            module = importlib.import_module(f"intentcage.cli.{module_name}")
            module.add_arguments(name, command)
            command.set_defaults(perform=module.run)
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
