"""Proposes intents for a command that declares none, from its command line and the model's reasoning."""

import shlex
from collections.abc import Mapping, Sequence

from intentcage.adapters.infer.apart import read_apart
from intentcage.adapters.infer.optional import OptionalIntent
from intentcage.adapters.infer.proposer import Proposer, Question, ask
from intentcage.client import Intent
from intentcage.client.values import InferredIntents
from intentcage.inference.propose import propose
from intentcage.inference.reading import Task
from intentcage.protocol.inferring import warn
from intentcage.protocol.messages import LONGEST_INFERRED as LONGEST_INPUT
from intentcage.protocol.oversight import Inferred, RulesInForce

__all__ = ["LONGEST_INPUT", "Proposer", "Question", "infer"]


def infer(
    command: str | Sequence[str],
    *,
    rules: RulesInForce,
    workspace: str,
    cwd: str | None = None,
    reasoning: str | None = None,
    proposer: Proposer | None = None,
    env: Mapping[str, str] | None = None,
) -> list[Intent]:
    """`command` is a shell script, or a program with its arguments, and `env` what it will be given. None of it is run.

    A command that is given the list as it is gets leases on use too.

    Raises IntentcageError for input past the limits, and for an intent block that cannot be read.
    """

    def revise(task: Task, draft: Inferred) -> Inferred:
        if not proposer:
            return draft
        line = task.command if isinstance(task.command, str) else shlex.join(task.command)
        answer = ask(
            proposer, Question(line, task.prose or None, task.workspace, task.cwd, task.rules, _intents(draft))
        )
        needed = [each.message() for each in answer if not isinstance(each, OptionalIntent)]
        optional = [each.message() for each in answer if isinstance(each, OptionalIntent)]
        return Inferred(needed, optional, draft.inference)

    found = propose(read_apart, command, rules, workspace, cwd, reasoning, env, revise)
    warn(*found.warnings)
    return InferredIntents([each.as_inferred() for each in _intents(found)], found.inference)


def _intents(found: Inferred) -> InferredIntents:
    return InferredIntents([*map(Intent.of, found.needed), *map(OptionalIntent.of, found.optional)], found.inference)
