"""The options of `intentcage run` that infer intents."""

import argparse
import os
from collections.abc import Callable

from intentcage.cli.say import say
from intentcage.client import Client, Command, Intent, IntentcageError

_KEY = "INTENTCAGE_PROPOSER_KEY"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("inference")
    group.add_argument("--infer", action="store_true", help="add the intents that the command turns out to need")
    group.add_argument("--show-inferred", action="store_true", help="say which, before the command starts")
    reasoning = group.add_mutually_exclusive_group()
    reasoning.add_argument("--reasoning", metavar="TEXT", help="what the model said before it chose the command")
    reasoning.add_argument("--reasoning-file", metavar="FILE", help="the same, from a file")
    group.add_argument("--proposer", metavar="URL", help=f"ask this OpenAI-compatible endpoint; the key is in ${_KEY}")
    group.add_argument("--proposer-model", metavar="NAME", help="the model to ask there")


def _reasoning(arguments: argparse.Namespace, longest: int) -> str | None:
    if arguments.reasoning_file is None:
        return None if arguments.reasoning is None else str(arguments.reasoning)
    try:
        with open(arguments.reasoning_file, encoding="utf-8-sig", errors="replace") as file:
            return file.read(longest + 1)
    except OSError as problem:
        raise IntentcageError(f"cannot read the reasoning in {arguments.reasoning_file}: {problem.strerror}") from None


def start(arguments: argparse.Namespace, spawn: Callable[[list[Intent]], Command], intents: list[Intent]) -> Command:
    if not arguments.infer:
        return spawn(intents)
    from intentcage.adapters.infer import optional

    return optional.start(spawn, intents)


def intents(
    arguments: argparse.Namespace, argv: list[str], cage: Client, workspace: str, cwd: str | None, env: dict[str, str]
) -> list[Intent]:
    if not arguments.infer:
        for name in ("show_inferred", "reasoning", "reasoning_file", "proposer", "proposer_model"):
            if getattr(arguments, name) not in (None, False):
                raise IntentcageError(f"--{name.replace('_', '-')} needs --infer")
        return []
    from intentcage.adapters.infer import LONGEST_INPUT, infer

    if bool(arguments.proposer) != bool(arguments.proposer_model):
        raise IntentcageError("--proposer and --proposer-model go together")
    proposer = None
    if arguments.proposer:
        from intentcage.adapters.infer.endpoint import EndpointProposer

        proposer = EndpointProposer(arguments.proposer, arguments.proposer_model, key=os.environ.get(_KEY))
    reasoning = _reasoning(arguments, LONGEST_INPUT)
    found = infer(
        argv, rules=cage.rules(), workspace=workspace, cwd=cwd, reasoning=reasoning, proposer=proposer, env=env
    )
    for intent in found:
        intent.why = arguments.why or intent.why
    if arguments.show_inferred:
        for line in list(map(str, found)) or ["no intent"]:
            say(f"inferred {line}")
    return found
