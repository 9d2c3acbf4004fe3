"""intentcage approvals: lists the requests that wait, and answers them."""

import argparse
import os

from intentcage.cli.prompt import Prompt
from intentcage.cli.say import say
from intentcage.client import Client, describe
from intentcage.protocol.errors import IntentcageError

_EXAMPLES = """examples:
  intentcage approvals                           show the requests that wait
  intentcage approvals allow 5f0c2a91            allow one, once
  intentcage approvals allow 5f0c2a91 --always   and its like, for that sandbox's life
  intentcage approvals deny 5f0c2a91
  intentcage approvals watch                     be asked at this terminal as requests come
"""


def add_arguments(name: str, parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EXAMPLES
    parser.add_argument("action", nargs="?", default="list", choices=("list", "allow", "deny", "watch"))
    parser.add_argument("request", nargs="?", metavar="REQUEST", help="the id of the request to allow or deny")
    parser.add_argument("--always", action="store_true", help="answer so for the sandbox's life")


def _watch(cage: Client) -> None:
    if not (prompt := Prompt.at_terminal(cage)):
        raise IntentcageError("watch needs a terminal. Without one, use: intentcage approvals allow REQUEST")
    say("waiting for requests. Ctrl-C stops.")
    seen: list[str] = []
    while True:
        waiting = cage.requests(known=seen)
        seen = [request.id for request in waiting if request.id in seen]
        if request := next((request for request in waiting if request.id not in seen), None):
            seen.append(request.id)
            prompt.ask(request)


def run(arguments: argparse.Namespace) -> int:
    answering = arguments.action in ("allow", "deny")
    if answering != bool(arguments.request):
        raise IntentcageError("allow and deny take the id of one request. `intentcage approvals` lists them.")
    with Client.connect() as cage:
        if answering:
            cage.answer(arguments.request, arguments.action == "allow", for_sandbox=arguments.always)
        elif arguments.action == "watch":
            _watch(cage)
        elif not (waiting := cage.requests()):
            say("no request is waiting.")
        else:
            for request in waiting:
                how = f"intentcage approvals allow|deny {request.id} [--always]"
                how = how if request.may_answer else f"the rules do not let the user {os.geteuid()} answer it"
                print(f"{describe(request)}\nanswer:    {how}, within {request.seconds:.0f}s\n")
    return 0
