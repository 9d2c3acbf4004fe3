"""Proposes intents for a command that declares none, from its command line and the model's reasoning."""

import os
import shlex
from collections.abc import Callable, Mapping, Sequence

from intentcage.adapters.infer import marks
from intentcage.adapters.infer import reasoning as reading
from intentcage.adapters.infer.apart import Task, read_apart
from intentcage.adapters.infer.choose import is_offline, offered, secret_intents, unreadable
from intentcage.adapters.infer.optional import OptionalIntent
from intentcage.adapters.infer.proposer import Proposer, Question, ask, warn
from intentcage.client import Intent, IntentcageError
from intentcage.client.values import InferredIntents
from intentcage.protocol.messages import MOST_INTENTS
from intentcage.protocol.oversight import RulesInForce

__all__ = ["LONGEST_INPUT", "Proposer", "Question", "infer"]

LONGEST_INPUT = 1 << 20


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
    return infer_with(read_apart, command, rules, workspace, cwd, reasoning, proposer, env)


def infer_with(
    read: Callable[[Task], list[Intent]],
    command: str | Sequence[str],
    rules: RulesInForce,
    workspace: str,
    cwd: str | None,
    reasoning: str | None,
    proposer: Proposer | None,
    env: Mapping[str, str] | None,
) -> list[Intent]:
    for name, parts in (("command", command), ("reasoning", reasoning or "")):
        if (len(parts) if isinstance(parts, str) else sum(len(part) + 1 for part in parts)) > LONGEST_INPUT:
            raise IntentcageError(
                f"the {name} is too long to infer intents from: the limit is {LONGEST_INPUT} characters"
            )
    command = marks.unmarked(command) if isinstance(command, str) else [marks.unmarked(word) for word in command]
    prose = marks.unmarked(reasoning or "").encode(errors="replace").decode()
    workspace = os.path.realpath(workspace)
    cwd = os.path.realpath(os.path.join(workspace, marks.unmarked(cwd or ".")))
    intents = reading.block(prose)
    kept = InferredIntents()
    if intents is None:
        intents = read(Task(command, prose, workspace, cwd, dict(env or {}), offered(rules), unreadable(rules)))
        kept = InferredIntents.like(intents, ())
        if proposer:
            line = command if isinstance(command, str) else shlex.join(command)
            intents = ask(proposer, Question(line, prose or None, workspace, cwd, offered(rules), intents))
    # Whatever proposed them, they all leave through here.
    secret = secret_intents(rules)
    for intent in intents[:MOST_INTENTS]:
        if intent.name in secret or "fd" in intent.params:
            warn("left out an intent that only the controller may declare", intent)
        else:
            if isinstance(intent, OptionalIntent) and is_offline(rules):
                continue
            intent.why = intent.why or reading.why(prose)
            kept.append(intent.as_inferred())
    return kept
