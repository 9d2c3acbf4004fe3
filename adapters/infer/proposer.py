"""What a proposer is asked, and the bounds that its answer is held to."""

import itertools
from collections.abc import Callable, Iterable

import msgspec

from intentcage.client import Intent
from intentcage.inference import marks
from intentcage.protocol.inferring import warn, warning
from intentcage.protocol.messages import MOST_INTENTS
from intentcage.protocol.oversight import IntentRule


class Question(msgspec.Struct, frozen=True):
    command: str
    """As a shell would read it."""
    reasoning: str | None
    workspace: str
    cwd: str
    rules: list[IntentRule]
    """The intents that may be proposed."""
    draft: list[Intent]
    """What inference would propose by itself."""


Proposer = Callable[[Question], Iterable[Intent | str]]


def ask(proposer: Proposer, question: Question) -> list[Intent]:
    """The proposer's answer, less what it may not propose. If it fails, the draft."""
    rules = {rule.name: rule for rule in question.rules}
    try:
        answer = proposer(question)
        said = itertools.islice(answer.splitlines() if isinstance(answer, str) else answer, MOST_INTENTS)
        # Going through its words gives an object and a line of text the same limit on size.
        intents = [Intent.parse(marks.unmarked(str(each))) for each in said]
    except Exception as problem:  # it is somebody else's code, and the draft is a sound answer without it
        warn(warning("the proposer failed, so intents come from the command line", problem))
        return question.draft
    kept = []
    for intent in intents:
        rule = rules.get(intent.name)
        if rule and set(intent.params) - {"ttl", "uses"} == set(rule.params):
            kept.append(intent)
        else:
            warn(warning("left out an intent that the proposer may not ask for", intent))
    return kept
