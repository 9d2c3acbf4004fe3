"""intentcage snapshots: lists, takes, removes, exports and imports the caller's snapshots."""

import argparse
import datetime

import msgspec

from intentcage.cli.columns import columns
from intentcage.cli.operate import find
from intentcage.cli.say import say
from intentcage.client import Client
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.systems import Snapshot

_TAKES = {"list": "", "take": "SANDBOX", "rm": "ID...", "export": "ID FILE", "import": "FILE"}
_EXAMPLES = """examples:
  intentcage snapshots                       list yours
  intentcage snapshots take dev              of a running sandbox. It prints the id
  intentcage run --snapshot ID -- ls
  intentcage snapshots export ID saved.tar   for `intentcage snapshots import saved.tar` on another host
  intentcage snapshots rm ID
"""


def add_arguments(name: str, parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EXAMPLES
    parser.add_argument("action", nargs="?", default="list", choices=_TAKES)
    parser.add_argument("words", nargs="*", metavar="ARG")
    parser.add_argument("--json", action="store_true", help="list one JSON object on each line")
    parser.add_argument("--embedded", action="store_true", help="of embedded daemons, even if one is running")


def _row(each: Snapshot) -> list[str]:
    if each.problem:
        return [each.id, "-", "-", "-", "-", each.problem]
    taken = f"{datetime.datetime.fromtimestamp(each.created):%Y-%m-%d %H:%M}"
    return [
        each.id,
        taken,
        f"{each.size / 2**20:,.1f}MiB",
        ",".join(each.labels) or "-",
        each.workdir or "-",
        each.image,
    ]


def run(arguments: argparse.Namespace) -> int:
    with Client.embedded() if arguments.embedded else Client.found() as cage:
        match [arguments.action, *arguments.words]:
            case ["take", sandbox]:
                print(cage.take_snapshot(find(cage.sandboxes(), sandbox).id).id)
            case ["rm", _, *_]:
                for id in arguments.words:
                    cage.remove_snapshot(id)
            case ["export", id, path]:
                cage.export_snapshot(id, path)
            case ["import", path]:
                print(cage.import_snapshot(path).id)
            case ["list"] if arguments.json:
                for each in cage.snapshots():
                    print(msgspec.json.encode(each).decode())
            case ["list"]:
                if snapshots := cage.snapshots():
                    print(*columns("SNAPSHOT TAKEN SIZE LABELS WORKDIR IMAGE", list(map(_row, snapshots))), sep="\n")
                else:
                    say("you have no snapshot.")
            case _:
                raise IntentcageError(f"usage: intentcage snapshots {arguments.action} {_TAKES[arguments.action]}")
    return 0
