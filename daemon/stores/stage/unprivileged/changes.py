"""Compares three versions of each staged path: the baseline's, the stage's and the host's."""

import contextlib
import os
import stat
from typing import NamedTuple

from intentcage.daemon.files import copies
from intentcage.daemon.files.copies import safe_mode
from intentcage.daemon.files.tree import TOP, Tree, is_folder
from intentcage.daemon.stores.stage.layer import OverlayEntry
from intentcage.daemon.stores.stage.results import FoundChange
from intentcage.daemon.stores.stage.unprivileged.baseline import Baseline, Seen, still_is
from intentcage.protocol import stage as messages
from intentcage.protocol.stage import ChangeKind

WHILE_FILLING = stat.S_IRWXU  # what a folder's mode has in addition until apply has filled it


class StagedChange(NamedTuple):
    path: bytes
    kind: ChangeKind
    host: os.stat_result | None
    staged: os.stat_result | None
    moved_from: bytes | None = None
    conflict: str | None = None
    unreadable: bool = False  # then `host` and `staged` say nothing

    def found(self) -> FoundChange:
        host = messages.File(self.host.st_mode, self.host.st_size) if self.host else None
        staged = messages.File(safe_mode(self.staged.st_mode), self.staged.st_size) if self.staged else None
        return FoundChange(self.path, self.kind, host, staged, self.moved_from, self.conflict)


def _conflict(base: Seen | None, host: os.stat_result | None, staged: os.stat_result | None) -> str | None:
    if still_is(base, host):
        return None
    # The next three are what an apply leaves that was cut short, and the removal of a folder whose mode has changed.
    if host and staged and is_folder(staged) and host.st_mode == staged.st_mode | WHILE_FILLING:
        return None
    if base and staged and not host and stat.S_ISDIR(base.mode) != is_folder(staged):
        return None
    if base and stat.S_ISDIR(base.mode) and is_folder(host) and not is_folder(staged):
        return None
    return f"it was {'made' if not base else 'changed' if host else 'removed'} on the host meanwhile"


def _left_alone(base: Seen | None, host: os.stat_result | None, staged: os.stat_result | None) -> bool:
    """Whether only the host differs from the baseline."""
    if not staged:
        return False
    if is_folder(staged):
        if base and stat.S_ISDIR(base.mode):
            return base.mode == staged.st_mode
        return host is not None and is_folder(host) and host.st_mode != staged.st_mode | WHILE_FILLING  # both made it
    if not base or still_is(base, host):
        return False
    # The baseline's content has gone, so this is all that can be compared.
    now = safe_mode(staged.st_mode), staged.st_size, staged.st_mtime
    return (safe_mode(base.mode), base.size, base.copy_modified) == now


class Comparison:
    """`changes` has each folder before what is in it. Where stage and host are equal, the baseline moves up to them."""

    def __init__(self, top: OverlayEntry, upper: Tree, workspace: Tree, baseline: Baseline) -> None:
        self._upper = upper
        self._workspace = workspace
        self._baseline = baseline
        self.top = top
        self.changes: list[StagedChange] = []
        self._visit(TOP, top)

    def _visit(self, path: bytes, entry: OverlayEntry | None) -> None:
        if entry and entry.is_hosts(path):
            return
        try:
            host = self._workspace.lstat(path)
            staged = (entry.status or self._workspace.lstat(entry.path)) if entry else None
            if staged and stat.S_ISSOCK(staged.st_mode):
                staged = None  # it ends with the sandbox that listens on it
            names = self._names(path, entry if is_folder(staged) else None)
            change = self._judge(path, entry, host, staged)
        except OSError as problem:
            reason = f"it cannot be compared: {problem.strerror}"
            self.changes.append(StagedChange(path, ChangeKind.MODIFIED, None, None, conflict=reason, unreadable=True))
            return
        first = len(self.changes)
        for name in sorted(names):
            self._visit(os.path.join(path, name), entry.child(name) if entry and is_folder(staged) else None)
        if not change and is_folder(staged) and not is_folder(host) and self.changes[first:]:
            conflict = _conflict(self._baseline.files.get(path), host, staged)
            change = StagedChange(path, ChangeKind.MODIFIED, host, staged, conflict=conflict)
        if change:
            self.changes.insert(first, change)

    def _names(self, path: bytes, folder: OverlayEntry | None) -> set[bytes]:
        """Those beneath a path at which the stage may differ."""
        if folder and folder.below == path:
            return set(folder.names)
        listed = folder.below if folder else path
        names = set() if listed is None else self._workspace.names(listed)
        return names.union(self._baseline.names.get(path, ()), folder.names if folder else ())

    def _judge(
        self, path: bytes, entry: OverlayEntry | None, host: os.stat_result | None, staged: os.stat_result | None
    ) -> StagedChange | None:
        base = self._baseline.files.get(path)
        if (not host and not staged) or (host and staged and entry and self._is_equal(path, entry)):
            self._baseline.agree(path, host, staged)
            return None
        if _left_alone(base, host, staged):
            return None
        kind = ChangeKind.DELETED if not staged else ChangeKind.MODIFIED if base else ChangeKind.ADDED
        moved_from = entry.path if staged and entry and not entry.status else None
        return StagedChange(path, kind, host, staged, moved_from, _conflict(base, host, staged))

    def _is_equal(self, path: bytes, entry: OverlayEntry) -> bool:
        tree = self._upper if entry.status else self._workspace
        with contextlib.suppress(PermissionError), self._workspace.open(path) as host, tree.open(entry.path) as staged:
            return copies.are_equal(staged, host)
        return False
