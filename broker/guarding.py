"""Lists the guards and selects those that watch a path, for both the handlers and the native loop's snapshot."""

import functools
from collections.abc import Iterable, Iterator
from typing import TypeVar

from intentcage.broker.call import TrappedCall
from intentcage.broker.guards.git.guards import CommittedFiles, GitFolders, HookSetup
from intentcage.broker.guards.guard import Guard, Use, Watch
from intentcage.broker.guards.placeholders import Placeholders
from intentcage.broker.guards.settings import PackageSettings
from intentcage.broker.guards.written import WrittenSecrets
from intentcage.broker.keeper_protocol import Change
from intentcage.broker.permit import Permit
from intentcage.policy.decide import Policy
from intentcage.policy.leases import Subject
from intentcage.policy.matcher import Matcher
from intentcage.policy.patterns import Pattern

T = TypeVar("T")

# Order matters: the first guard that returns an answer decides.
GUARDS = (HookSetup(), GitFolders(), PackageSettings(), CommittedFiles(), WrittenSecrets(), Placeholders())


def watches(policy: Policy) -> Iterator[tuple[Guard, Watch]]:
    return ((guard, watch) for guard in GUARDS for watch in guard.watches(policy) or ())


class _Watched:
    def __init__(self, policy: Policy) -> None:
        self._always = {guard for guard in GUARDS if guard.watches(policy) is None}
        every = list(watches(policy))
        self._beneath, self._exactly = (
            Matcher((Pattern(watch.names), (guard, watch.use)) for guard, watch in every if watch.exact is exact)
            for exact in (False, True)
        )

    def guards(self, path: bytes, use: Use) -> list[Guard]:
        tags = self._beneath.covering(folded := path.lower()) | self._exactly.matching(folded)
        hearing = self._always.union(guard for guard, watched in tags if watched <= use)
        return [guard for guard in GUARDS if guard in hearing]


_watched = functools.lru_cache(1)(_Watched)


def of(call: TrappedCall, path: bytes, use: Use = Use.CHANGE) -> list[Guard]:
    return _watched(call.sandbox.policy).guards(path, use)


def first(answers: Iterable[T | None]) -> T | None:
    return next((answer for answer in answers if answer is not None), None)


def recognise(call: TrappedCall, path: bytes, pinned: int | None = None) -> bytes | None:
    return first(guard.recognise(call, path, pinned) for guard in of(call, path, Use.READ))


def before_changing(call: TrappedCall, path: bytes, subject: Subject, change: Change) -> None:
    for guard in of(call, path, Use.REMOVE if change is Change.REMOVE else Use.CHANGE):
        guard.before_changing(call, path, subject, change)


def before_naming(call: TrappedCall, path: bytes, leave: Permit) -> None:
    for guard in of(call, path):
        guard.before_naming(call, path, leave)
