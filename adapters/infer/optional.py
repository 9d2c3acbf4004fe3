"""Inferred intents that a command may well do without, so that their refusal must not stop it."""

from collections.abc import Callable
from typing import TypeVar

from intentcage.client import Intent, IntentRefused
from intentcage.client.values import InferredIntents
from intentcage.protocol.inferring import warn, warning

T = TypeVar("T")


class OptionalIntent(Intent):
    """Such as `pull`, in a repository whose remotes cannot be seen."""


def start(attempt: Callable[[list[Intent]], T], intents: list[Intent]) -> T:
    """Calls `attempt` with the intents, and again without each optional one that is refused."""
    while True:
        try:
            return attempt(intents)
        except IntentRefused as refused:
            kept = [each for each in intents if not isinstance(each, OptionalIntent) or each.name != refused.intent]
            if len(kept) == len(intents):
                raise
            warn(warning(f"going on without the inferred intent {refused.intent}", refused))
            intents = InferredIntents.like(intents, kept)
