"""What each path has come to after a row of commands, beside what it was before the first."""

import os
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from intentcage.protocol.messages import Effect

WRITTEN, OPENED = "written", "opened for writing"
"""Where only calls tell of a path, and not the history."""

MOVED_FROM = "moved from "


class Fate(NamedTuple):
    path: str
    kind: str


def fold(kinds: dict[str, str], path: str, kind: str) -> None:
    """One more change that is no move."""
    before = kinds.get(path)
    if before == Effect.MADE and kind == Effect.REMOVED:
        del kinds[path]
    elif before == Effect.REMOVED and kind != Effect.REMOVED:
        kinds[path] = Effect.CHANGED
    elif before is None or kind == Effect.REMOVED or before == OPENED or (before == WRITTEN and kind != OPENED):
        kinds[path] = kind


def _through(moves: Mapping[str, str], path: str) -> str:
    """The path, after the innermost of these moves that takes it along."""
    above = path
    while moves and above not in moves and above != (parent := os.path.dirname(above)):
        above = parent
    return moves[above] + path[len(above) :] if above in moves else path


def fates(commands: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """Each command has what it did to each path, all at once. What is gone is named as it was called at first."""
    kinds: dict[str, str] = {}  # by the present path
    origins: dict[str, str] = {}  # of what was moved
    gone = set()
    for changes in commands:
        for path in (path for path, kind in changes.items() if kind == Effect.REMOVED):
            if kinds.pop(path, None) != Effect.MADE:
                gone.add(_through(origins, path))
        if removed := {path: "" for path, kind in changes.items() if kind == Effect.REMOVED}:
            kinds = {
                path: kind for path, kind in kinds.items() if kind != Effect.MADE or _through(removed, path) == path
            }
        moves = {kind.removeprefix(MOVED_FROM): path for path, kind in changes.items() if kind.startswith(MOVED_FROM)}
        origins |= {source: _through(origins, source) for source in moves if kinds.get(source) != Effect.MADE}
        origins = {_through(moves, now): was for now, was in origins.items() if changes.get(now) != Effect.REMOVED}
        if moves:
            kinds = {_through(moves, path): kind for path, kind in kinds.items()}
        for path, kind in changes.items():
            if kind != Effect.REMOVED and not kind.startswith(MOVED_FROM):
                fold(kinds, path, kind)
    for now, was in origins.items():
        if now != was:
            kinds[now] = f"{MOVED_FROM}{was}" + (f", and {kinds[now]}" if now in kinds else "")
    for path in gone:
        kind = kinds.get(path, Effect.REMOVED)
        kinds[path] = Effect.CHANGED if kind == Effect.MADE else kind
    return kinds
