"""intentcage images: lists, fetches and removes the caller's images."""

import argparse
import datetime

import msgspec

from intentcage.cli.columns import columns
from intentcage.cli.say import say
from intentcage.cli.systems.progress import prepare
from intentcage.client import Client
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.log.words import counted
from intentcage.protocol.systems import Image

_EXAMPLES = """examples:
  intentcage images                    list yours
  intentcage images pull python:3.12   fetch one, or what its tag names now
  intentcage images prune python:3.12  remove one, by its name or the first digits of its digest
  intentcage images prune              remove all that no sandbox is using
"""


def add_arguments(name: str, parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EXAMPLES
    parser.add_argument("action", nargs="?", default="list", choices=("list", "pull", "prune"))
    parser.add_argument("images", nargs="*", metavar="IMAGE")
    parser.add_argument("--json", action="store_true", help="list one JSON object on each line")
    parser.add_argument("--embedded", action="store_true", help="of embedded daemons, even if one is running")


def _size(*images: Image) -> str:
    return f"{sum(image.size for image in images) / 2**20:,.1f}MiB"


def _row(image: Image) -> list[str]:
    used = "now" if image.in_use else f"{datetime.datetime.fromtimestamp(image.used_at):%Y-%m-%d %H:%M}"
    return [image.digest[:19], _size(image), used, ", ".join(image.references) or "-"]


def run(arguments: argparse.Namespace) -> int:
    if arguments.action != "prune" and (arguments.action == "pull") != bool(arguments.images):
        raise IntentcageError("pull takes the names of images, and list takes none. See intentcage images --help.")
    with Client.embedded() if arguments.embedded else Client.found() as cage:
        if arguments.action == "pull":
            for image in arguments.images:
                print(prepare(cage, image, None, refresh=True).digest)
        elif arguments.action == "prune":
            pruned = cage.prune_images(arguments.images or None)
            say(f"removed {counted(len(pruned.removed), 'image')}, {_size(*pruned.removed)}.")
            if pruned.in_use:
                say(f"left {counted(len(pruned.in_use), 'image')} alone that a sandbox is using.")
                return 1 if arguments.images else 0
        elif arguments.json:
            for each in cage.images():
                print(msgspec.json.encode(each).decode())
        elif images := cage.images():
            print(*columns("DIGEST SIZE USED NAMES", list(map(_row, images))), sep="\n")
        else:
            say("you have no image.")
    return 0
