"""From a command line and a model's reasoning to intents, less those that only a controller may declare."""

import os
from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from intentcage.inference import marks
from intentcage.inference import reasoning as thoughts
from intentcage.inference.choose import offered
from intentcage.inference.reading import Reading, Task
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.inferring import warning
from intentcage.protocol.messages import LONGEST_INFERRED, MOST_INTENTS, Intent
from intentcage.protocol.oversight import Inferred, RulesInForce
from intentcage.protocol.words import format_intent


def propose(
    read: Callable[[Task], Reading | None],
    command: str | Sequence[str],
    rules: RulesInForce,
    workspace: str,
    cwd: str | None,
    reasoning: str | None,
    env: Mapping[str, str] | None,
    revise: Callable[[Task, Inferred], Inferred] = lambda _, draft: draft,
) -> Inferred:
    """`read` gives None if the parser has failed."""
    for name, parts in (("command", command), ("reasoning", reasoning or "")):
        if (len(parts) if isinstance(parts, str) else sum(len(part) + 1 for part in parts)) > LONGEST_INFERRED:
            raise IntentcageError(
                f"the {name} is too long to infer intents from: the limit is {LONGEST_INFERRED} characters"
            )
    command = marks.unmarked(command) if isinstance(command, str) else [marks.unmarked(word) for word in command]
    prose = marks.unmarked(reasoning or "").encode(errors="replace").decode()
    workspace = os.path.realpath(workspace)
    cwd = os.path.realpath(os.path.join(workspace, marks.unmarked(cwd or ".")))
    warnings: list[str] = []
    if (block := thoughts.block(prose)) is not None:
        found = Inferred(block, [])
    else:
        task = Task(command, prose, workspace, cwd, dict(env or {}), offered(rules), rules.unreadable, rules.tools)
        reading = read(task)
        if reading and not reading.whole:
            warnings.append("intents may be missing: the command line is too involved to be read to its end")
        found = revise(
            task, Inferred(reading.intents, reading.optional, reading.inference) if reading else Inferred([], [])
        )
    secret = {rule.name for rule in rules.intents if not rule.inferable}

    def kept(intents: list[Intent]) -> list[Intent]:
        """Whatever proposed them, they all leave through here."""
        left = []
        for intent in intents:
            if intent.name in secret or "fd" in (intent.params or {}):
                warnings.append(
                    warning("left out an intent that only the controller may declare", format_intent(intent))
                )
            else:
                left.append(replace(intent, why=intent.why or thoughts.why(prose), inferred=True))
        return left

    needed = found.needed[:MOST_INTENTS]
    optional = [] if rules.offline else found.optional[: MOST_INTENTS - len(needed)]
    return Inferred(kept(needed), kept(optional), found.inference, warnings)
