"""intentcage daemon, and intentcage reload."""

import argparse
import os

from intentcage.protocol.framing import DEFAULT_SOCKET

_EXAMPLES = """examples:
  intentcage daemon --rules /etc/intentcage/rules.toml --group intentcage --operators adm
"""


def add_arguments(name: str, parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EXAMPLES
    parser.add_argument("--rules", metavar="FILE", help="default: the built-in rules")
    parser.add_argument("--socket", metavar="PATH", help=f"default: INTENTCAGE_SOCKET, or {DEFAULT_SOCKET}")
    parser.add_argument("--log", metavar="FILE", help="default: /var/log/intentcage/decisions.jsonl")
    parser.add_argument("--group", help="let this group's members connect, besides root")


def run(arguments: argparse.Namespace) -> int:
    from intentcage.daemon.main import run_daemon

    path = arguments.socket or os.environ.get("INTENTCAGE_SOCKET") or DEFAULT_SOCKET
    run_daemon(arguments.rules, path, arguments.log, arguments.group)
    return 0
