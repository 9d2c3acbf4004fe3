"""Inference for a daemon's clients. It runs in a job, with the caller's rights."""

import json
from collections.abc import Mapping

import msgspec

from intentcage.adapters.infer import apart, infer_with, shell
from intentcage.adapters.infer.optional import OptionalIntent
from intentcage.client.values import InferredIntents
from intentcage.protocol.oversight import Inferred, RulesInForce

__all__ = ["infer_for", "shell"]  # the parser is loaded now, while the job can still read our own files


def infer_for(
    argv: list[str],
    rules: RulesInForce,
    workspace: str,
    cwd: str | None,
    env: Mapping[str, str] | None,
    reasoning: str | None,
) -> str:
    """An `Inferred` as JSON, which carries names that are not UTF-8."""
    apart.limit_this_process()
    found = infer_with(
        lambda task: apart.intents_of(apart.read(task)), argv, rules, workspace, cwd, reasoning, None, env
    )
    needed = [each.message() for each in found if not isinstance(each, OptionalIntent)]
    optional = [each.message() for each in found if isinstance(each, OptionalIntent)]
    return json.dumps(msgspec.to_builtins(Inferred(needed, optional, InferredIntents.inference_of(found))))
