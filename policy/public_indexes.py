"""Which public indexes a sandbox may read, by the tools' rows, and what it may ask of each."""

import functools
from collections.abc import Collection, Iterable, Iterator

from intentcage.policy import hosts
from intentcage.policy.hosts import HostPattern
from intentcage.policy.patterns import Pattern
from intentcage.protocol.tools import Tools, built_in

Place = tuple[HostPattern, str]  # with an empty path, all of the host
Paths = tuple[tuple[str, Pattern], ...]  # each with the name of its host


@functools.lru_cache(256)
def _host(text: str) -> HostPattern:
    return hosts.parse(text if ":" in text else f"{text}:443")


@functools.lru_cache(1024)
def _path(text: str) -> Pattern:
    return Pattern.exact(text.strip("/").encode())


def places(entries: Iterable[str], names: Collection[str]) -> Iterator[Place]:
    """Raises ValueError."""
    for host, _, path in (entry.partition("/") for entry in entries):
        for each in [path.replace("<name>", name) for name in names] if "<name>" in path else [path]:
            yield _host(host), each


def in_use(rows: Tools, asked: Collection[str], mirrored: Collection[str], named: Iterable[HostPattern]) -> list[Place]:
    """`asked` are the rows of tools that the caller has, and `named` the hosts of the caller's own indexes."""
    own = {host.name for host in named}
    found: list[Place] = []
    for name, row in rows.items():
        if name in asked or not (row.programs or row.follows):
            public = list(places(row.public, row.names))
            found += public if name not in mirrored or (public and public[0][0].name in own) else []
            found += places(row.always, row.names)
        elif row.follows and row.public and name in mirrored and _host(row.public[0]).name in own:
            found += places(row.public, row.names)
    return found


def paths(rows: Tools, public: list[Place], configured: list[Place]) -> Paths:
    """For each host that is open only in part. One that no row lists whole stays so, also if the caller names it."""
    listed = [each for row in rows.values() for each in places((*row.public, *row.always), row.names)]
    listed_whole = {host.name for host, path in listed if not path}
    never_whole = {host.name for host, _ in listed} - listed_whole
    whole = {host.name for host, path in public if not path} | {host.name for host, _ in configured} - never_whole
    named = {host.name for host, _ in configured} & never_whole
    parts = (*public, *configured, *(each for each in listed if each[0].name in named))
    kept = ((host.name, _path(path)) for host, path in parts if path.strip("/") and host.name not in whole)
    return tuple(dict.fromkeys(kept))


def paths_at(index: HostPattern, known: Paths | None) -> tuple[Pattern, ...]:
    """All, for most indexes. With nothing `known` of a sandbox, the built-in rows decide."""
    known = paths(built_in(), [], [(index, "")]) if known is None else known
    return tuple(path for host, path in known if host == index.name) or (_path(""),)
