"""The rules and the live leases as flat data for verdict.c. Whatever a forbid or a guard may name is left to Python."""

from collections.abc import Iterable, Iterator

from intentcage.broker import guarding
from intentcage.broker.guards.guard import Use
from intentcage.broker.messages import RUN
from intentcage.broker.native import _loop
from intentcage.policy.beyond import beside
from intentcage.policy.decide import Policy
from intentcage.policy.intents import Rights
from intentcage.policy.patterns import Name, Pattern
from intentcage.policy.rules import Access

_Tagged = tuple[tuple[Name, ...], int, bool]


_TAGS = {Use.READ: _loop.NOT_READ, Use.CHANGE: _loop.NOT_CHANGED, Use.REMOVE: _loop.NOT_REMOVED}


def _at(paths: Iterable[bytes], tags: int) -> Iterator[_Tagged]:
    return ((Pattern.exact(path).names, tags, False) for path in paths)


def _placed(policy: Policy) -> Iterator[_Tagged]:
    places = policy.places
    yield from ((pattern.names, _loop.NOT_READ, False) for pattern in (*policy.named(Access.READ), *policy.watched))
    yield from ((names, _loop.NOT_READ, exact) for names, exact in dict.fromkeys(policy.named_copies()))
    yield from ((pattern.names, _loop.NOT_CHANGED, False) for pattern in policy.named(Access.WRITE))
    yield from ((pattern.names, _loop.NOT_CHANGED, True) for pattern, _ in policy.new)
    yield from ((pattern.names, _loop.SUBSTITUTED, False) for pattern in policy.discarded)
    yield from _at(places.workspaces, _loop.IN_FLOOR | _loop.IN_WORKSPACE)
    yield from _at(places.trees, _loop.IN_FLOOR)
    yield from _at((*places.projects, *places.git), _loop.IN_PROJECT)
    yield from _at(places.caches, _loop.IN_CACHE)
    yield from _at(places.layer.trees, _loop.IN_IMAGE)
    yield from _at(places.layer.beneath, _loop.MOUNTED_IN_IMAGE)
    yield from _at((b"/proc", RUN) if places.layer.is_whole else (), _loop.NOT_READ)  # they lie in its floor's tree
    yield from _at(places.trees_in_caches, _loop.HOSTS_IN_CACHE)
    yield from _at(beside.around(places), _loop.AROUND)
    yield from _at((file for file, _ in places.linked), _loop.NOT_READ)
    yield from _at([b"/" if policy.rules.outside() else RUN], _loop.ELSEWHERE)


def rules(policy: Policy, rows: bytes) -> "_loop.Rules":
    """Where a file has many spellings, the loop knows no call."""
    skipped = [(pattern.names, 1, False) for pattern in policy.places.bind_all(policy.rules.history.skip)]
    watched = [(watch.names, _TAGS[watch.use], watch.exact) for _, watch in guarding.watches(policy)]
    placed, guarded, skips = map(_loop.matcher, (list(_placed(policy)), watched, skipped))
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
        + [(each.names, _loop.NAMED_IN_IMAGE, False) for each in rights.in_image]
    )
