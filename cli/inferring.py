"""The options of `intentcage run` that infer intents."""

import argparse
import os

from intentcage.cli.say import say
from intentcage.client import Client, Command, Intent, IntentcageError, Sandbox
from intentcage.client.options import CommandOptions
from intentcage.client.values import InferredIntents
from intentcage.protocol.messages import LONGEST_INFERRED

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


def _reasoning(arguments: argparse.Namespace) -> str | None:
    if arguments.reasoning_file is None:
        return None if arguments.reasoning is None else str(arguments.reasoning)
    try:
        with open(arguments.reasoning_file, encoding="utf-8-sig", errors="replace") as file:
            return file.read(LONGEST_INFERRED + 1)
    except OSError as problem:
        raise IntentcageError(f"cannot read the reasoning in {arguments.reasoning_file}: {problem.strerror}") from None


def start(
    arguments: argparse.Namespace,
    cage: Client,
    box: Sandbox,
    argv: list[str],
    typed: list[Intent],
    told: CommandOptions,
) -> Command:
    """The daemon's parser is warm. Ours is started only if we need the intents before the command has them."""

    def spawn(intents: list[Intent]) -> Command:
        return box.spawn(argv, **told | CommandOptions(intents=intents))

    if not arguments.infer:
        for name in ("show_inferred", "reasoning", "reasoning_file", "proposer", "proposer_model"):
            if getattr(arguments, name) not in (None, False):
                raise IntentcageError(f"--{name.replace('_', '-')} needs --infer")
        return spawn(typed)
    if bool(arguments.proposer) != bool(arguments.proposer_model):
        raise IntentcageError("--proposer and --proposer-model go together")
    if not (arguments.show_inferred or arguments.proposer or arguments.why):
        return box.spawn(argv, **told | CommandOptions(intents=typed, infer=True, reasoning=_reasoning(arguments)))
    from intentcage.adapters.infer import optional

    inferred = _inferred(arguments, cage, box, argv, told)
    return optional.start(spawn, InferredIntents.like(inferred, [*typed, *inferred]))


def _inferred(
    arguments: argparse.Namespace, cage: Client, box: Sandbox, argv: list[str], told: CommandOptions
) -> list[Intent]:
    from intentcage.adapters.infer import infer

    proposer = None
    if arguments.proposer:
        from intentcage.adapters.infer.endpoint import EndpointProposer

        proposer = EndpointProposer(arguments.proposer, arguments.proposer_model, key=os.environ.get(_KEY))
    found = infer(
        argv,
        rules=cage.rules(),
        workspace=box.workspace,
        cwd=os.fspath(told.get("cwd") or "."),
        reasoning=_reasoning(arguments),
        proposer=proposer,
        env=told.get("env"),
    )
    for intent in found:
        intent.why = arguments.why or intent.why
    if arguments.show_inferred:
        for line in list(map(str, found)) or ["no intent"]:
            say(f"inferred {line}")
    return found
