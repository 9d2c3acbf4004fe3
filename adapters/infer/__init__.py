"""Proposes intents for a command that declares none, from its command line and the model's reasoning."""

import contextlib
import os
import shlex
from collections.abc import Sequence

from intentcage.adapters.infer import marks
from intentcage.adapters.infer import reasoning as reading
from intentcage.adapters.infer.call import unknown
from intentcage.adapters.infer.choose import Choice, offered, secret_intents
from intentcage.adapters.infer.needs import Budget, Needs, Spent
from intentcage.adapters.infer.proposer import Proposer, Question, ask
from intentcage.adapters.infer.tree import Tree
from intentcage.client import Intent, IntentcageError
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
) -> list[Intent]:
    """`command` is a shell script, or a program with its arguments. Nothing is run.

    Raises IntentcageError for input past the limits, and for an intent block that cannot be read.
    """
    for name, parts in (("command", command), ("reasoning", reasoning or "")):
        if (len(parts) if isinstance(parts, str) else sum(len(part) + 1 for part in parts)) > LONGEST_INPUT:
            raise IntentcageError(
                f"the {name} is too long to infer intents from: the limit is {LONGEST_INPUT} characters"
            )
    command = marks.unmarked(command) if isinstance(command, str) else [marks.unmarked(word) for word in command]
    prose = marks.unmarked(reasoning or "").encode(errors="replace").decode()
    workspace = os.path.realpath(workspace)
    tree = Tree(workspace, Needs(), Budget())
    cwd = os.path.realpath(os.path.join(workspace, marks.unmarked(cwd or ".")))
    intents = reading.block(prose)
    if intents is None:
        _read(command, prose, tree, cwd)
        intents = Choice(rules, workspace).intents(tree.needs)
        if proposer:
            line = command if isinstance(command, str) else shlex.join(command)
            intents = ask(proposer, Question(line, prose or None, workspace, cwd, offered(rules), intents))
    # Whatever proposed them, they all leave through here.
    secret = secret_intents(rules)
    kept = [intent for intent in intents if intent.name not in secret][:MOST_INTENTS]
    for intent in kept:
        intent.why = intent.why or reading.why(prose)
    return [intent.as_inferred() for intent in kept]


def _read(command: str | Sequence[str], prose: str, tree: Tree, cwd: str) -> None:
    from intentcage.adapters.infer.shell import Shell  # the parser is loaded only for those who use it

    shell = Shell(tree, cwd)
    # To stop early is safe: it can only leave the command with fewer rights. A link may vanish while it is read.
    with contextlib.suppress(Spent, RecursionError, OSError):
        if isinstance(command, str):
            shell.script(command, ["sh"], cwd, unknown())
        else:
            shell.program(command, cwd, unknown())
        if tree.needs.opaque:
            reading.read_prose(prose, tree, cwd)
