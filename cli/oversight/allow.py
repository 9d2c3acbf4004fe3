"""intentcage allow: remembers a yes for a workspace, before anything has asked."""

import argparse
import shlex

from intentcage.cli.say import say
from intentcage.client import Client
from intentcage.protocol.words import format_intent, printable

_EXAMPLES = """examples:
  intentcage allow 'local port=5432'                 the host's Postgres, as localhost
  intentcage allow 'read paths=~/.config/tidy' sign
  intentcage approvals remembered                    list what is allowed
"""


def add_arguments(name: str, parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EXAMPLES
    parser.add_argument("intents", nargs="+", metavar="INTENT", help="one that needs the mandate")
    parser.add_argument("--workspace", metavar="DIR", default=".", help="default: this folder")
    parser.add_argument("--rules", metavar="FILE", help="embed a daemon with these rules")
    parser.add_argument("--embedded", action="store_true", help="use no running daemon")


def _whole(words: list[str]) -> list[str]:
    """Without quotes, an intent's parameters come as words of their own."""
    intents: list[str] = []
    for word in words:
        if intents and "=" in word.split(" ")[0]:
            key, _, value = word.partition("=")
            intents[-1] += f" {key}={shlex.quote(value)}"
        else:
            intents.append(word)
    return intents


def run(arguments: argparse.Namespace) -> int:
    with Client.embedded(arguments.rules) if arguments.embedded else Client.found(arguments.rules) as cage:
        way_back = "intentcage approvals forget {}" + " --embedded" * cage.is_embedded
        for answer in cage.allow(_whole(arguments.intents), arguments.workspace):
            allowed = printable(f"{format_intent(answer.intent)} in {answer.workspace}")
            say(f"allowed {allowed}. To take it back: {way_back.format(answer.id)}")
    return 0
