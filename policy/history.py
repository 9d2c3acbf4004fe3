"""The part of the rules that bounds the history, and what it leaves out."""

from collections.abc import Callable
from typing import Annotated

import msgspec

from intentcage.policy import patterns
from intentcage.policy.keys import Key, Kind
from intentcage.policy.matcher import Matcher
from intentcage.policy.patterns import Pattern
from intentcage.protocol.outputs import DEPENDENCIES, OUTPUTS


class HistoryRules(msgspec.Struct, frozen=True):
    keep: Annotated[float, Key(Kind.DURATION, "How long a change can be undone.")] = 7 * 86400.0
    size: Annotated[int, Key(Kind.SIZE, "The disk space for all of one user's history.")] = 10 * 2**30
    largest: Annotated[int, Key(Kind.SIZE, "A file that takes more space than this is not changed.")] = 2 * 2**30
    skip: Annotated[
        tuple[Pattern, ...],
        Key(Kind.PATTERNS, "Patterns that are not saved. Your list replaces this one.", empty_counts=True),
    ] = tuple(map(patterns.parse, DEPENDENCIES))
    outputs: Annotated[
        tuple[Pattern, ...],
        Key(Kind.PATTERNS, "Build output, which is kept only while there is room.", empty_counts=True),
    ] = tuple(map(patterns.parse, OUTPUTS))

    def bound(self, bind_all: Callable[[tuple[Pattern, ...]], tuple[Pattern, ...]]) -> "HistoryRules":
        """With patterns that start at the root."""
        return msgspec.structs.replace(self, skip=bind_all(self.skip), outputs=bind_all(self.outputs))


class Skipping:
    """Made of patterns that start at the root."""

    def __init__(self, skip: tuple[Pattern, ...]) -> None:
        self._skipped = Matcher((pattern, True) for pattern in skip)

    def top_of(self, path: bytes) -> bytes | None:
        """The skipped path that this one is, or lies in."""
        top = None
        while path and self._skipped.covering(path):
            top = path
            path = path.rpartition(b"/")[0]
        return top
