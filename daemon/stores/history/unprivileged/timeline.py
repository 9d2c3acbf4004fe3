"""The steps of one workspace, across renames of its folder, and which of them are undone."""

import collections
import contextlib
import functools
import os
from collections.abc import Iterable
from typing import NamedTuple

from intentcage.daemon.stores.history.unprivileged import journal, states
from intentcage.daemon.stores.history.unprivileged.folder import HistoryFolder, hashed, workspace_of
from intentcage.daemon.stores.history.unprivileged.states import Identity
from intentcage.daemon.stores.history.unprivileged.steps import Relocation, StoredStep, joined_moves
from intentcage.protocol.errors import IntentcageError


class Entry(NamedTuple):
    name: str
    header: journal.Header
    moved: Relocation
    is_dropped: bool


def relocation(old: bytes, new: bytes) -> Relocation:
    """Finds the folder that was renamed, which may be an ancestor of the workspace that holds the repository."""
    while old != new and os.path.basename(old) == os.path.basename(new) and not os.path.lexists(os.path.dirname(old)):
        old, new = os.path.dirname(old), os.path.dirname(new)
    return Relocation(old, new)


def is_of(header: journal.Header, path: bytes, identity: Identity | None) -> bool:
    """Whether the step's workspace is the folder now at `path`. Ignores st_dev, which may change at a reboot."""
    if not header.identity or not identity or not identity[2]:
        return header.workspace == path
    same = header.identity[1] == identity[1], header.identity[2] == identity[2]
    return any(same) if header.workspace == path else all(same)


class Catalogue:
    """All of a user's steps, including recently evicted ones. Headers are read on demand."""

    def __init__(self, folder: HistoryFolder) -> None:
        self.folder = folder
        self._dropped = folder.dropped()
        self.names = sorted({*folder.steps(), *self._dropped})
        self.header_of = functools.cache(self._header_of)
        self._by_workspace = collections.defaultdict[str, list[str]](list)
        for name in self.names:
            self._by_workspace[workspace_of(name)].append(name)

    def _header_of(self, name: str) -> journal.Header | None:
        return self._dropped.get(name) or self.folder.header_of(name)

    def entries(self, names: Iterable[str]) -> list[Entry]:
        headed = ((name, self.header_of(name)) for name in names)
        return [Entry(name, header, Relocation(), name in self._dropped) for name, header in headed if header]

    def _was_once(self, names: list[str], path: bytes, identity: Identity | None) -> bool:
        with contextlib.suppress(IntentcageError):  # another workspace's step is damaged
            return any(is_of(each.header, path, identity) for each in self.entries({names[0], names[-1]}))
        return False

    def of_folder(self, path: bytes) -> list[Entry]:
        """Oldest first. An old step whose header has no `identity` is matched by its workspace's path."""
        identity = states.identity_at(path)
        here = hashed(path)
        found = []
        for place, names in self._by_workspace.items():
            if place == here or self._was_once(names, path, identity):
                entries = self.entries(names)
                moved = relocation(entries[0].header.workspace, path) if entries else Relocation()
                fitting = (x for x in entries if not x.header.identity or is_of(x.header, path, identity))
                found += [each._replace(moved=moved) for each in fitting]
        return sorted(found, key=lambda each: each.name)


def stored(folder: HistoryFolder, entries: Iterable[Entry]) -> list[StoredStep]:
    found = []
    for each in entries:
        with contextlib.suppress(FileNotFoundError):
            found.append(StoredStep(folder, each.name, each.header, each.moved))
    return found


class Timeline:
    """An undo is a step that reverts other steps, and a redo is one that reverts an undo. Both can be undone."""

    def __init__(self, folder: HistoryFolder, entries: list[Entry]) -> None:
        self.entries = entries
        self.by_name = {each.name: each for each in entries}
        self.undos = {step.name: step for step in stored(folder, (each for each in entries if each.header.undoes))}
        self.undone: set[str] = set()
        self.given_up: set[str] = set()  # steps that are undone as far as they ever can be
        self.put_back = collections.defaultdict[str, set[bytes]](set)  # restored paths of partly undone steps
        for each in reversed(entries):
            if each.header.undoes and each.name not in self.undone:
                self._note(each.header.undoes, self.undos.get(each.name))

    def _note(self, names: list[str], undo: StoredStep | None) -> None:
        if not undo or undo.whole:
            self.undone.update(names)
        elif undo.finished:
            self.given_up.update(names if undo.stayed.final else ())
            paths = {span.path for span in undo.spans if not span.same}.difference(undo.stayed.paths)
            for common in {each.common for each in undo.pointed}:
                moves = joined_moves(each for each in undo.pointed if each.common == common)
                paths.update(common + b"/" + name for name, move in moves.items() if move.old != move.new)
            for name in names:
                self.put_back[name] |= paths

    def first_causes(self, entries: list[Entry]) -> tuple[list[Entry], int]:
        """The original commands behind undos and redos, and the number of undo levels in between."""
        depth = 0
        while entries and all(each.header.undoes for each in entries):
            names = dict.fromkeys(name for each in entries for name in each.header.undoes)
            depth += 1
            if not (earlier := [self.by_name[name] for name in names if name in self.by_name]):
                break
            entries = earlier
        return entries, depth

    def takes_back(self, entry: Entry) -> bool:
        """Whether the entry is an undo, rather than a command or a redo."""
        return self.first_causes([entry])[1] % 2 == 1
