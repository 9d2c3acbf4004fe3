"""Reads the command line, and hands over to one subcommand."""

import argparse
import os
import sys
from typing import NoReturn

from intentcage import inside
from intentcage.cli import run
from intentcage.cli.report import say
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.framing import DEFAULT_SOCKET

FAILED = 125

_EXAMPLES = """examples:
  intentcage run -- pytest                             read the workspace, change nothing
  intentcage run -i 'edit paths=src/**,notes.txt ttl=30s' -- sh fix.sh
  intentcage run -i commit --why 'save the fix' -- git commit -am 'Fix the parser'
  intentcage run -i 'descriptor fd=3 ttl=5s' -- sh -c 'date >&3' 3>>dates.txt
"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise IntentcageError(f"{message}. See {self.prog} --help.")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="intentcage", description="Runs commands in a sandbox whose rights follow declared intents.")
    commands = parser.add_subparsers(dest="subcommand", required=True, metavar="COMMAND")

    running = commands.add_parser(
        "run",
        help="run one command in a new sandbox",
        usage="intentcage run [OPTIONS] [-i INTENT]... -- CMD...",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    running.add_argument("--workspace", default=".", metavar="DIR", help="the folder to work in (default: this one)")
    running.add_argument("--rules", metavar="FILE", help="embed a daemon with these rules")
    running.add_argument("--log", metavar="FILE", help="append this sandbox's records to a file")
    running.add_argument("--timeout", metavar="30s", help="end the whole process tree after this long")
    running.add_argument("--env", action="append", default=[], metavar="NAME[=VALUE]", help="set or pass on a variable")
    running.add_argument("-i", "--intent", action="append", default=[], help="what the command is for")
    running.add_argument("--why", metavar="TEXT", help="the reason for the intents, for the log")
    running.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)

    daemon = commands.add_parser("daemon", help="serve sandboxes on a socket", allow_abbrev=False)
    daemon.add_argument("--rules", metavar="FILE", help="default: the built-in rules")
    daemon.add_argument("--socket", metavar="PATH", help=f"default: INTENTCAGE_SOCKET, or {DEFAULT_SOCKET}")
    daemon.add_argument("--log", metavar="FILE", help="default: /var/log/intentcage/decisions.jsonl")
    daemon.add_argument("--group", help="let this group's members connect, besides root")

    inside.add_arguments(commands.add_parser("intend", help="inside a sandbox: run a command under an intent"))
    return parser


def _dispatch(words: list[str]) -> int:
    if words[:1] == ["intend"]:
        inside.main()
    arguments = _parser().parse_args(words)
    if arguments.subcommand == "run":
        return run.run(arguments)
    from intentcage.daemon.main import run_daemon

    path = arguments.socket or os.environ.get("INTENTCAGE_SOCKET") or DEFAULT_SOCKET
    run_daemon(arguments.rules, path, arguments.log, arguments.group)
    return 0


def main() -> NoReturn:
    for fd in range(3):  # or our own descriptors would take the numbers of closed standard streams
        if not os.path.lexists(f"/proc/self/fd/{fd}"):
            os.open(os.devnull, os.O_RDWR)
    try:
        status = _dispatch(sys.argv[1:])
    except IntentcageError as problem:
        say(str(problem))
        status = FAILED
    except KeyboardInterrupt:
        status = 130
    sys.exit(status)
