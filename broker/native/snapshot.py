"""The rules and the live leases as flat data for verdict.c. Whatever a forbid or a guard may name is left to Python."""

import functools
from collections.abc import Iterable, Iterator

from intentcage.broker.messages import RUN
from intentcage.broker.native import _loop
from intentcage.policy.decide import Policy
from intentcage.policy.intents import Rights
from intentcage.policy.patterns import ANY_NAMES, Name, Pattern, parse
from intentcage.policy.rules import Access

_Tagged = tuple[tuple[Name, ...], int, bool]


@functools.cache
def _names(texts: str) -> list[tuple[Name, ...]]:
    return [parse(text).names for text in texts.split()]


# What broker/guards/ looks at, in lower case: anywhere, and in a git folder that was there.
_SHOWN_CHANGED = _names("config config.worktree index git-rebase-todo")
_PARTS_OF_GIT = _names(".git commondir objects refs head .intentcage-checked-*")
_HOOKS = _names("hooks")
_BRANCHES = _names("packed-refs refs reftable worktrees/*/reftable")
_CHECKED = _names(
    """logs logs/refs logs/refs/stash worktrees worktrees/* sharedindex.* worktrees/*/sharedindex.*
    rebase-merge rebase-merge/strategy worktrees/*/rebase-merge worktrees/*/rebase-merge/strategy
    sequencer sequencer/opts worktrees/*/sequencer worktrees/*/sequencer/opts"""
)
_SUBSTANCE = _names("reftable logs objects/pack/pack-* " + " ".join(f"objects/*/{digit:x}*" for digit in range(16)))


def _at(paths: Iterable[bytes], tags: int) -> Iterator[_Tagged]:
    return ((Pattern.exact(path).names, tags, False) for path in paths)


def _guarded(policy: Policy) -> Iterator[_Tagged]:
    places = policy.places
    yield from (((ANY_NAMES, *name), _loop.NOT_READ, True) for name in _SHOWN_CHANGED)
    yield from (((ANY_NAMES, *name), _loop.NOT_CHANGED, True) for name in _PARTS_OF_GIT)
    yield from (((ANY_NAMES, *name), _loop.NOT_CHANGED, False) for name in _HOOKS)
    yield from _at(map(bytes.lower, places.git_configs), _loop.NOT_READ)
    for folder in {*places.repositories, *(folder for folder, _ in places.work_trees)}:
        top = Pattern.exact(folder.lower()).names
        yield from ((top + name, _loop.NOT_CHANGED, False) for name in _BRANCHES)
        yield from ((top + name, _loop.NOT_CHANGED, True) for name in _CHECKED)
        yield from ((top + name, _loop.NOT_REMOVED, False) for name in _SUBSTANCE)


def _placed(policy: Policy) -> Iterator[_Tagged]:
    places = policy.places
    yield from ((pattern.names, _loop.NOT_READ, False) for pattern in (*policy.named(Access.READ), *policy.watched))
    yield from ((names, _loop.NOT_READ, exact) for names, exact in dict.fromkeys(policy.named_copies()))
    yield from ((pattern.names, _loop.NOT_CHANGED, False) for pattern in policy.named(Access.WRITE))
    yield from ((pattern.names, _loop.NOT_CHANGED, True) for pattern, _ in policy.new)
    yield from ((pattern.names, _loop.SUBSTITUTED, False) for pattern in policy.discarded)
    yield from _at([places.workspace], _loop.IN_FLOOR | _loop.IN_WORKSPACE)
    yield from _at(places.trees, _loop.IN_FLOOR)
    yield from _at((places.top, *places.git), _loop.IN_PROJECT)
    yield from _at(places.caches, _loop.IN_CACHE)
    yield from _at([b"/" if policy.rules.outside() else RUN], _loop.ELSEWHERE)


def rules(policy: Policy, rows: bytes) -> "_loop.Rules":
    """Where a file has many spellings, the loop knows no call."""
    skipped = [(pattern.names, 1, False) for pattern in policy.places.bind_all(policy.rules.history.skip)]
    placed, guarded, skips = map(_loop.matcher, (list(_placed(policy)), list(_guarded(policy)), skipped))
    return _loop.rules(placed, guarded, skips, b"" if policy.places.ignores_case else rows, policy.places.substitutes)


def paths_of(rights: Rights) -> "_loop.Matcher":
    """As `LeaseScope.names` has them."""
    named = len(rights.write) - rights.ignored
    return _loop.matcher(
        [(each.names, _loop.NAMED, False) for each in rights.write[:named]]
        + [
            (each.names, _loop.IGNORED_IF_FOLDER if each.folder else _loop.IGNORED, False)
            for each in rights.write[named:]
        ]
        + [(each.names, _loop.NOT_IGNORED, False) for each in rights.not_ignored]
    )
