"""intentcage clear-cache: removes what sandboxes have downloaded and compiled."""

import argparse

from intentcage.cli.say import say
from intentcage.client import Client
from intentcage.protocol.log.words import counted


def add_arguments(name: str, parser: argparse.ArgumentParser) -> None:
    parser.epilog = "examples:\n  intentcage clear-cache\n  intentcage clear-cache --all\n"
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--workspace", metavar="DIR", default=".", help="whose cache to clear (default: this folder's)")
    which.add_argument("--all", action="store_true", help="clear those of all your workspaces")
    parser.add_argument("--homes", action="store_true", help="remove agents' homes instead, with their conversations")
    parser.add_argument("--embedded", action="store_true", help="of embedded daemons, even if one is running")


def run(arguments: argparse.Namespace) -> int:
    with Client.embedded() if arguments.embedded else Client.found() as cage:
        cleared = cage.clear_cache(None if arguments.all else arguments.workspace, homes=arguments.homes)
    say(f"freed {cleared.freed / 2**20:,.1f}MiB.")
    if cleared.in_use:
        left = counted(cleared.in_use, "home" if arguments.homes else "cache")
        say(f"left {left} alone that a sandbox is using. End it, and run this again.")
    return 1 if cleared.in_use else 0
