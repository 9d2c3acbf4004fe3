"""intentcage approvals: lists the requests that wait, and answers them."""

import argparse
import datetime
import json

import msgspec

from intentcage.cli.say import say
from intentcage.cli.terminal.prompt import Prompt
from intentcage.client import Client, describe
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.oversight import RememberedAnswer
from intentcage.protocol.people import user_name
from intentcage.protocol.words import format_intent, printable

_EXAMPLES = """examples:
  intentcage approvals                           show the requests that wait
  intentcage approvals allow 5f0c2a91            allow one, once
  intentcage approvals allow 5f0c2a91 --always   and its like, for that sandbox's life
  intentcage approvals allow 5f0c2a91 --always-here
  intentcage approvals deny 5f0c2a91
  intentcage approvals placeholders 5f0c2a91     give a program the names in a .env file, without its values
  intentcage approvals remembered                list the answers that were given with --always-here
  intentcage approvals forget 5f0c2a91           withdraw one
  intentcage approvals watch                     be asked at this terminal as requests come
"""


def add_arguments(name: str, parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EXAMPLES
    parser.add_argument(
        "action",
        nargs="?",
        default="list",
        choices=("list", "allow", "deny", "placeholders", "watch", "remembered", "forget"),
    )
    parser.add_argument("request", nargs="?", metavar="REQUEST", help="the id of the request to answer or forget")
    parser.add_argument("--always", action="store_true", help="answer so for the sandbox's life")
    parser.add_argument("--always-here", action="store_true", help="remember the answer for that workspace")
    parser.add_argument("--once", action="store_true", help="where a program opens a secret: for its command alone")
    parser.add_argument("--json", action="store_true", help="print the requests, or the answers, as a JSON list")
    parser.add_argument("--embedded", action="store_true", help="for remembered and forget: use no running daemon")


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


def _meaning(answer: RememberedAnswer) -> str:
    if answer.instead:
        return format_intent(answer.instead)
    if not answer.allowed:
        return f"no to {format_intent(answer.intent)}"
    return format_intent(answer.intent) + (", and then installs and ports" if answer.covers else "")


def _lasting(cage: Client, arguments: argparse.Namespace) -> None:
    if arguments.action == "forget":
        cage.forget(arguments.request)
    elif arguments.json:
        print(json.dumps(msgspec.to_builtins(cage.remembered())))
    elif not (answers := cage.remembered()):
        say("no answer is remembered.")
    else:
        for each in answers:
            day = datetime.date.fromtimestamp(each.time)
            print(printable(f"{each.id}  {day}  {user_name(each.uid)}  {each.workspace}  {_meaning(each)}"))


def run(arguments: argparse.Namespace) -> int:
    if arguments.json and arguments.action not in ("list", "remembered"):
        raise IntentcageError(f"--json is for the lists, and not for {arguments.action}")
    if arguments.action in ("remembered", "forget"):
        if (arguments.action == "forget") != bool(arguments.request):
            raise IntentcageError("forget takes the id of one answer. `intentcage approvals remembered` lists them.")
        with Client.embedded() if arguments.embedded else Client.found() as cage:
            _lasting(cage, arguments)
        return 0
    answering = arguments.action in ("allow", "deny", "placeholders")
    if answering != bool(arguments.request):
        raise IntentcageError(
            "allow, deny and placeholders take the id of one request. `intentcage approvals` lists them."
        )
    with Client.connect() as cage:
        if answering:
            allow = arguments.action == "allow"
            cage.answer(
                arguments.request,
                allow,
                for_sandbox=arguments.always,
                for_workspace=arguments.always_here,
                placeholders=arguments.action == "placeholders",
                once=arguments.once,
            )
        elif arguments.action == "watch":
            _watch(cage)
        elif arguments.json:
            print(json.dumps(msgspec.to_builtins(cage.requests())))
        elif not (waiting := cage.requests()):
            say("no request is waiting.")
        else:
            for request in waiting:
                lasting = "--always|--always-here" if request.outside_mandate else "--always"
                lasting = "--once|--always-here" if request.is_on_use else lasting
                answers = "allow|deny|placeholders" if request.instead else "allow|deny"
                how = f"intentcage approvals {answers} {request.id} [{lasting}]"
                how = (
                    how if request.may_answer else printable(f"the rules do not let you. Who may: {request.approvers}")
                )
                print(f"{describe(request)}\nanswer:    {how}, within {request.seconds:.0f}s\n")
    return 0
