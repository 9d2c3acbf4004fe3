"""Writes staged changes to the workspace.

Each step leaves a path either as it was or as it is staged, and keeps no state. So after a crash the next comparison
finds exactly what is left to do.
"""

import contextlib
import errno
import os
import stat
from collections.abc import Callable, Collection, Iterable, Mapping

from intentcage.daemon.files import copies
from intentcage.daemon.files.tree import Tree, is_folder, lineage
from intentcage.daemon.files.writer import Spare, spare_in
from intentcage.daemon.stores.stage.unprivileged.changes import WHILE_FILLING, StagedChange
from intentcage.kernel import files
from intentcage.protocol.words import printable

_EXPORTED = (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK, stat.S_IFIFO)
_CHANGED = "it was changed on the host meanwhile"
_CAUSES = {
    errno.ENOTEMPTY: "the folder still holds files on the host",
    errno.EEXIST: "it was made on the host meanwhile",
    errno.ELOOP: "a folder above it is a symbolic link on the host",
    errno.EXDEV: "a file system is mounted there",
}


class _Refused(Exception):
    pass


class _Conflict(_Refused):
    pass


def chosen(changes: Iterable[StagedChange], paths: Collection[bytes]) -> list[StagedChange]:
    """The changes at or beneath these paths, and the new folders above them."""
    changes = list(changes)
    named = {change.path for change in changes if any(above in paths for above in lineage(change.path))}
    needed = {above for path in named for above in lineage(path)}
    return [
        c for c in changes if c.path in named or (c.path in needed and is_folder(c.staged) and not is_folder(c.host))
    ]


class Export:
    def __init__(self, upper: Tree, workspace: Tree, spare: bytes, times: Mapping[bytes, int]) -> None:
        self._upper = upper
        self._workspace = workspace
        self._spare = spare
        self._times = times
        self._first_names: dict[int, tuple[bytes, int]] = {}  # by staged inode: its path and inode on the host
        self._folders: dict[bytes, int] = {}  # the inodes whose modes are ours to set
        self.refused: dict[bytes, str] = {}
        self.conflicts: set[bytes] = set()  # those of them that `force` would write

    def run(self, changes: list[StagedChange], *, force: bool) -> None:
        for change in changes:
            if change.conflict and (change.unreadable or not force):
                if not change.unreadable and change.path not in self.refused:
                    self.conflicts.add(change.path)
                self.refused.setdefault(change.path, change.conflict)
            elif change.staged and stat.S_IFMT(change.staged.st_mode) not in _EXPORTED:
                self.refused[change.path] = "no device is ever made on the host"
        folders = [change for change in changes if is_folder(change.staged)]
        # In the order of their making, so that git's objects come before the references to them.
        others = sorted(
            (change for change in changes if change.staged and not is_folder(change.staged)),
            key=lambda change: change.staged.st_mtime_ns if change.staged else 0,
        )
        removed = list(filter(_is_in_the_way, reversed(changes)))
        replaced = {change.path for change in removed if change.staged}
        last = [change for change in removed if replaced.isdisjoint(lineage(change.path))]
        self._keep_moved(others, changes)
        self._each(self._open_folder, (change for change in folders if is_folder(change.host)))
        self._each(self._remove, (change for change in removed if replaced.intersection(lineage(change.path))))
        self._each(self._put, [change for change in folders if not is_folder(change.host)] + others)
        self._keep_moved(others, last)
        self._each(self._remove, last)
        self._each(self._set_mode, reversed(folders))
        self._flush({os.path.dirname(change.path) for change in changes})

    def _each(self, step: Callable[[StagedChange], None], changes: Iterable[StagedChange]) -> None:
        for change in changes:
            try:
                if change.path not in self.refused:
                    step(change)
            except _Refused as refusal:
                self.refused[change.path] = str(refusal)
                if isinstance(refusal, _Conflict):
                    self.conflicts.add(change.path)
            except OSError as problem:
                if problem.errno == errno.EEXIST:
                    self.conflicts.add(change.path)
                cause = _CAUSES.get(problem.errno or 0, str(problem.strerror))
                if problem.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                    if any(above in self.refused for above in lineage(change.path)):
                        cause = "a folder above it was refused"
                self.refused[change.path] = cause

    def _keep_moved(self, written: list[StagedChange], waiting: list[StagedChange]) -> None:
        """A host's file stays until it has its new name. A stage notes no move, but a move keeps size and time."""
        refused = [change for change in written if change.path in self.refused]
        moved = {_mark(change.staged): change.path for change in refused if _mark(change.staged) != _mark(change.host)}
        for change in waiting:
            if (mark := _mark(change.host)) and mark in moved:
                new = printable(os.fsdecode(moved[mark]))
                self.refused.setdefault(change.path, f"it was moved to {new}, which was refused")

    def _open_folder(self, change: StagedChange) -> None:
        assert change.host
        self._folders[change.path] = change.host.st_ino
        self._set_mode(change, WHILE_FILLING)

    def _set_mode(self, change: StagedChange, more: int = 0) -> None:
        assert change.staged
        with self._workspace.open(change.path, os.O_PATH | os.O_DIRECTORY) as folder:
            if (found := os.fstat(folder)).st_ino != self._folders[change.path]:
                raise _Conflict(_CHANGED)
            if found.st_mode != change.staged.st_mode | more:
                os.chmod(files.own_path(folder), stat.S_IMODE(change.staged.st_mode) | more)

    def _check_host(self, change: StagedChange) -> None:
        """Comparing took a while, so look again just before the host's file goes."""
        then = change.host
        now = self._workspace.lstat(change.path)
        if then and now and (then.st_ino, then.st_mode) == (now.st_ino, now.st_mode):
            if is_folder(then) or (then.st_size, then.st_mtime_ns) == (now.st_size, now.st_mtime_ns):
                return
        raise _Conflict(_CHANGED)

    def _remove(self, change: StagedChange) -> None:
        assert change.host
        self._check_host(change)
        self._workspace.remove(change.path, change.host)

    def _put(self, change: StagedChange) -> None:
        assert change.staged
        with (
            self._workspace.folder_of(change.path) as folder,
            self._upper.open(change.path) as source,
            spare_in(folder, self._spare) as spare,
        ):
            # A command could swap the file for one of another kind, before it is pinned or while it is copied.
            self._check_staged(change.staged, source)
            if not self._link(change.staged, spare):
                filling = WHILE_FILLING if is_folder(change.staged) else 0
                copies.copy(source, folder, spare.name, durable=True, more_mode=filling)
                if (moment := self._times.get(change.path)) is not None:
                    os.utime(spare.name, ns=(moment, moment), dir_fd=folder, follow_symlinks=False)
            self._check_staged(change.staged, source)
            made = os.lstat(spare.name, dir_fd=folder)
            if replacing := bool(change.host and not _is_in_the_way(change)):
                self._check_host(change)
            spare.rename(os.path.basename(change.path), replacing=replacing)
        if is_folder(made):
            self._folders[change.path] = made.st_ino
        else:
            self._first_names.setdefault(change.staged.st_ino, (change.path, made.st_ino))

    @staticmethod
    def _check_staged(then: os.stat_result, source: int) -> None:
        now = os.fstat(source)
        if then.st_mode != now.st_mode or (not is_folder(then) and copies.version(then) != copies.version(now)):
            raise _Refused("a command is still changing it")

    def _link(self, staged: os.stat_result, spare: Spare) -> bool:
        """Names of one staged file become names of one file on the host."""
        if staged.st_ino not in self._first_names:
            return False
        path, inode = self._first_names[staged.st_ino]
        with self._workspace.open(path) as first:
            if os.fstat(first).st_ino != inode:
                return False
            spare.link(first)
        return True

    def _flush(self, folders: set[bytes]) -> None:
        """The staged copies are dropped next, so the new names must outlast a power cut."""
        for path in folders:
            with contextlib.suppress(OSError), self._workspace.open(path, os.O_DIRECTORY) as folder:
                os.fsync(folder)


def _is_in_the_way(change: StagedChange) -> bool:
    """Whether the host's file must be removed. A rename replaces only a file with a file."""
    return change.host is not None and (not change.staged or is_folder(change.host) != is_folder(change.staged))


def _mark(status: os.stat_result | None) -> tuple[int, int] | None:
    return (status.st_size, status.st_mtime_ns) if status and not is_folder(status) else None
