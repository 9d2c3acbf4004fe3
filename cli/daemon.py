"""intentcage daemon, and intentcage reload."""

import argparse
import os

from intentcage.cli.say import say
from intentcage.protocol.framing import DEFAULT_SOCKET

_MOST_SPARES = 64
_EXAMPLES = {
    "daemon": "  intentcage daemon --rules /etc/intentcage/rules.toml --group intentcage --operators adm",
    "reload": "  intentcage rules check /etc/intentcage/rules.toml && intentcage reload",
}


def _count(text: str) -> int:
    if not text.isdecimal() or len(text) > 3 or int(text) > _MOST_SPARES:
        raise argparse.ArgumentTypeError(f"it is a number from 0 to {_MOST_SPARES}")
    return int(text)


def add_arguments(name: str, parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"example:\n{_EXAMPLES[name]}"
    parser.add_argument("--socket", metavar="PATH", help=f"default: INTENTCAGE_SOCKET, or {DEFAULT_SOCKET}")
    if name == "daemon":
        parser.add_argument("--rules", metavar="FILE", help="default: the built-in rules")
        parser.add_argument("--trial-rules", metavar="FILE", help="judge these too, and log where they differ")
        parser.add_argument("--log", metavar="FILE", help="default: /var/log/intentcage/decisions.jsonl")
        parser.add_argument("--group", help="let this group's members connect, besides root")
        parser.add_argument("--operators", metavar="GROUP", help="let this group's members oversee every sandbox")
        parser.add_argument(
            "--user", help="the user that the daemon runs as, if root starts it (default: the id 69898)"
        )
        parser.add_argument(
            "--spares",
            type=_count,
            default=1,
            metavar="N",
            help="how many sandboxes to prepare in advance (default: 1)",
        )


def run(arguments: argparse.Namespace) -> int:
    path = arguments.socket or os.environ.get("INTENTCAGE_SOCKET") or DEFAULT_SOCKET
    if arguments.subcommand == "reload":
        from intentcage.client import Client  # not above, or the daemon would load it too

        with Client.connect(path) as cage:
            done = cage.reload()
        ended = f"Leases ended: {done.leases_ended}. Sandboxes ended: {done.sandboxes_ended}."
        say(f"the rules are now {done.digest[:19]}. {ended}")
        return 0

    from intentcage.daemon.start import Options, take_socket

    people = arguments.group, arguments.operators
    rest = arguments.spares, arguments.trial_rules, arguments.user
    taken = take_socket(Options(arguments.rules, path, arguments.log, *people, *rest))

    from intentcage.daemon.main import run_alone  # root never loads it

    run_alone(*taken)
    return 0
