"""Inference for a daemon's clients. It runs in a job, with the caller's rights."""

import json
from collections.abc import Mapping

import msgspec

from intentcage.inference import reading, shell
from intentcage.inference.propose import propose
from intentcage.protocol.oversight import RulesInForce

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
    reading.limit_this_process()
    return json.dumps(msgspec.to_builtins(propose(reading.read, argv, rules, workspace, cwd, reasoning, env)))
