"""A workspace at home: what of it is sent to a node, and which of the node's changes it takes back."""

import contextlib
import errno
import os
from collections.abc import Iterable, Iterator

import msgspec

from intentcage.adapters.ray.rules import PoolRules
from intentcage.client.embedded import StrPath
from intentcage.client.folders import (
    FileKind,
    FileVersion,
    Parcel,
    State,
    TooLarge,
    WorkspaceFolder,
    is_inside,
    is_within,
    shown,
)
from intentcage.policy.rules import Access
from intentcage.protocol.errors import IntentcageError

SPECIAL = "it is a device, a FIFO or a socket"
CHANGED = "it has changed at home meanwhile"


class Refused(msgspec.Struct, frozen=True):
    path: str
    reason: str
    content: bytes | None
    """The node's version, if it is a file."""

    def __repr__(self) -> str:
        return f"Refused({self.path!r}, {self.reason!r})"


class ChangesRefused(IntentcageError):
    """Some changes did not come back. All the others did."""

    def __init__(self, refused: list[Refused], brought: list[str]) -> None:
        super().__init__(refused, brought)
        self.refused = refused
        self.brought = brought

    def __str__(self) -> str:
        first = self.refused[0]
        more = len(self.refused) - 1
        others = f" (and {more} more: see .refused)" if more else ""
        return f"{shown(os.fsencode(first.path))} was not brought back: {first.reason}{others}"


class Workspace:
    def __init__(
        self,
        path: StrPath,
        rules: PoolRules,
        exclude: Iterable[StrPath],
        max_bytes: int,
        mandated: Iterable[str] = (),
    ) -> None:
        if "\0" in os.fsdecode(path):
            raise IntentcageError("the workspace has a NUL byte")
        self.path = os.path.realpath(os.fsencode(path))
        self._rules = rules
        self._mandated = list(mandated)
        self.max_bytes = max_bytes
        listed = [exclude] if isinstance(exclude, str | os.PathLike) else exclude
        self.excluded = {os.path.normpath(os.fsencode(each)) for each in listed}
        if outside := [each for each in self.excluded if not is_inside(each)]:
            raise IntentcageError(f"exclude= takes relative paths inside the workspace, not {shown(outside[0])}")
        self.withheld: dict[bytes, str] = {}
        self.agreed: dict[bytes, State] = {}
        """What both sides had when they last agreed."""

    @contextlib.contextmanager
    def _opened(self) -> Iterator[WorkspaceFolder]:
        try:
            with contextlib.closing(WorkspaceFolder(self.path, self.max_bytes)) as tree:
                yield tree
        except OSError as problem:
            raise IntentcageError(f"cannot use the workspace {shown(self.path)}: {problem.strerror}") from None

    def pack(self) -> bytes:
        with self._opened() as tree:
            kinds = tree.listing(self.excluded, self.withheld)
            self.withheld |= {path: SPECIAL for path, kind in kinds.items() if kind is FileKind.OTHER}
            asked = [(path, kind, False) for path, kind in kinds.items() if kind is not FileKind.OTHER]
            forbidden = self._rules.forbidden(self.path, Access.READ, asked)
            for path in [path for path, _, _ in asked if path not in forbidden]:
                while path := path.rpartition(b"/")[0]:  # an exception needs the folders on its way
                    forbidden.pop(path, None)
            self.withheld |= {path: f"{rule} forbids reading it" for path, rule in forbidden.items()}
            entries = [each for each in tree.read_all(kinds, self.withheld) if each[1].kind is not FileKind.OTHER]
        self.agreed = {path: entry.state() for path, entry in entries}
        return msgspec.msgpack.encode(Parcel(list(entries)))

    def take(self, packed: bytes) -> list[str]:
        """The node's paths, kinds and modes are all checked again here."""
        try:
            parcel = msgspec.msgpack.decode(packed, type=Parcel)
        except msgspec.DecodeError as problem:
            raise IntentcageError(f"the node's changes cannot be read: {problem}") from None
        changes = dict(parcel.entries)
        refused = dict(parcel.unread)
        for path, entry in changes.items():
            if not is_inside(path) or is_within(path, self.excluded):
                refused[path] = "it is outside the workspace, or excluded"
            elif entry and entry.kind is FileKind.OTHER:
                refused[path] = SPECIAL
        with self._opened() as tree:
            wanted = {path: entry for path, entry in changes.items() if path not in refused}
            refused |= self._forbidden(wanted)
            brought = self._apply(tree, {path: wanted[path] for path in wanted if path not in refused}, refused)
        if refused:
            files = {path: entry.content for path, entry in changes.items() if entry and entry.kind is FileKind.FILE}
            raise ChangesRefused([Refused(os.fsdecode(p), refused[p], files.get(p)) for p in sorted(refused)], brought)
        return brought

    def _forbidden(self, changes: dict[bytes, FileVersion | None]) -> dict[bytes, str]:
        """The node has judged these by its own paths. Absolute patterns and the pool's own files lie at home."""
        asked = [(path, self.agreed[path][0], False) for path in changes if path in self.agreed]
        for path, entry in changes.items():
            if entry and (path not in self.agreed or self.agreed[path][0] is not entry.kind):
                # What stayed at home is not the sandbox's making, and so lifts no forbid.
                new = path in self.agreed or not os.path.lexists(os.path.join(self.path, path))
                asked.append((path, entry.kind, new))
        forbidden = self._rules.forbidden(self.path, Access.WRITE, asked, self._mandated)
        return {path: f"{rule} forbids it" for path, rule in forbidden.items()}

    def _apply(
        self, tree: WorkspaceFolder, changes: dict[bytes, FileVersion | None], refused: dict[bytes, str]
    ) -> list[str]:
        """Removals go first and from the inside out, so that a folder and a file can trade places."""
        removed = sorted((path for path in changes if changes[path] is None), reverse=True)
        brought = []
        for path in [*removed, *sorted(path for path in changes if changes[path])]:
            try:
                if is_within(path.rpartition(b"/")[0], refused) and changes[path] and path not in self.agreed:
                    refused[path] = "its folder was not brought back"
                elif self._put(tree, path, changes[path]):
                    brought.append(os.fsdecode(path))
                else:
                    refused[path] = CHANGED
            except TooLarge:
                refused[path] = CHANGED
            except OSError as problem:
                kept = problem.errno == errno.ENOTEMPTY
                refused[path] = "at home it holds something that the node never had" if kept else str(problem.strerror)
        return sorted(brought)

    def _put(self, tree: WorkspaceFolder, path: bytes, entry: FileVersion | None) -> bool:
        present = tree.read(path)
        now = present and present.state()
        wanted = entry and entry.state()
        if now != wanted:
            if now != self.agreed.get(path):
                return False
            if present and (not entry or (present.kind is FileKind.FOLDER) != (entry.kind is FileKind.FOLDER)):
                tree.remove(path, present.kind)
            if entry:
                tree.write(path, entry)
        if wanted:
            self.agreed[path] = wanted
        else:
            self.agreed.pop(path, None)
        return True
