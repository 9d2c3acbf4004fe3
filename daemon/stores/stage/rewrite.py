"""Changes staged files through a mounted overlay, which is the one way that commands notice: checkpoints and renames.

New files are made under the stage's spare name at the top, which no command may touch, and then renamed into place.
"""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator

from intentcage.daemon.files import copies
from intentcage.daemon.files.tree import TOP, is_folder
from intentcage.daemon.stores.stage.layer import OverlayEntry
from intentcage.daemon.stores.stage.overlay import Overlay
from intentcage.daemon.stores.stage.store import CHECKPOINT, UPPER
from intentcage.kernel import files, inodes
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.words import shown


def _walk(entry: OverlayEntry) -> Iterator[OverlayEntry]:
    yield entry
    for child in filter(None, entry.names.values()):
        yield from _walk(child)


def _copy_of(status: os.stat_result) -> bytes:
    """A file that has not changed since the last checkpoint has its copy already."""
    return CHECKPOINT + b"/%d-%d-%d" % copies.version(status)


def checkpoint(overlay: Overlay, top: OverlayEntry) -> None:
    """`top` is what is staged now. If this fails, the last checkpoint stays."""
    store = overlay.folder
    wanted = {_copy_of(entry.status): entry.path for entry in _walk(top) if entry.status}
    with overlay.writing():
        if not store.lstat(CHECKPOINT):
            os.mkdir(CHECKPOINT, 0o700, dir_fd=store.fd)
        kept = {os.path.join(CHECKPOINT, name) for name in store.names(CHECKPOINT)}
        with store.open(CHECKPOINT) as folder:
            for copy in wanted.keys() - kept:
                with store.open(os.path.join(UPPER, wanted[copy])) as source:
                    copies.copy(source, folder, os.path.basename(copy))
                    if not is_folder(status := os.fstat(source)) and _copy_of(status) != copy:
                        store.clear(copy)
                        raise IntentcageError("a command is changing staged files. Take the checkpoint between steps.")
        overlay.checkpoint = top
        for copy in kept - wanted.keys():
            store.clear(copy)


def roll_back(overlay: Overlay, top: OverlayEntry, to: OverlayEntry) -> None:
    """Make the overlay show a checkpoint again, or what the host has."""
    rollback = _Rollback(overlay)
    with _using_spare(overlay):
        rollback.restore(TOP, top, to)
    if rollback.closed:
        first, *more = sorted(rollback.closed)
        names = f"{shown(first)} and {len(more)} more" if more else shown(first)
        raise IntentcageError(
            f"restored all but {names}, which you may not read. End the sandbox, and discard its stage."
        )


@contextlib.contextmanager
def _using_spare(overlay: Overlay) -> Iterator[None]:
    overlay.merged.clear(overlay.header.spare)
    try:
        yield
    finally:
        overlay.merged.clear(overlay.header.spare)


class _Rollback:
    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay
        self._merged = overlay.merged
        self._spare = overlay.header.spare
        self._first_names: dict[tuple[bool, int], bytes] = {}
        self.closed: list[bytes] = []

    def restore(self, path: bytes, now: OverlayEntry | None, then: OverlayEntry | None) -> None:
        """Where `now` is None, nothing is known of what is there."""
        try:
            self._restore(path, now, then)
        except PermissionError as problem:
            if problem.errno != errno.EACCES:
                raise
            self.closed.append(path)

    def _restore(self, path: bytes, now: OverlayEntry | None, then: OverlayEntry | None) -> None:
        if now and then and _is_same_file(now, then):
            return
        present = self._merged.lstat(path)
        wanted = (then.status or self._overlay.lower.lstat(then.path)) if then else None
        if present and (not wanted or is_folder(present) != is_folder(wanted)):
            for name in self._merged.names(path):
                self.restore(os.path.join(path, name), None, None)
            self._merged.remove(path, present)
            present = None
        if not then or not wanted:
            return
        tree, origin = (self._overlay.folder, _copy_of(wanted)) if then.status else (self._overlay.lower, then.path)
        with tree.open(origin) as source:
            if not present or not is_folder(wanted):
                self._put(path, source, wanted, (then.status is None, wanted.st_ino))
            elif any(getattr(present, key) != getattr(wanted, key) for key in ("st_mode", "st_uid", "st_gid")):
                with self._merged.open(path) as folder:
                    copies.copy_metadata(source, folder)
        if is_folder(wanted):
            self._restore_inside(path, now if present else None, then)

    def _restore_inside(self, path: bytes, now: OverlayEntry | None, then: OverlayEntry) -> None:
        names = {*then.names, *(now.names if now else ())}
        if not now or now.below != then.below:
            names |= self._merged.names(path)
            names |= set() if then.below is None else self._overlay.lower.names(then.below)
        for name in names:
            self.restore(os.path.join(path, name), now and now.child(name), then.child(name))

    def _put(self, path: bytes, source: int, status: os.stat_result, inode: tuple[bool, int]) -> None:
        top = self._merged.fd
        first = self._first_names.setdefault(inode, path)
        if first != path and stat.S_ISREG(status.st_mode):
            with self._overlay.shown.open(first) as other, self._overlay.writing():
                os.link(files.own_path(other), self._spare, dst_dir_fd=top)
        else:
            with self._overlay.writing():
                copies.copy(source, top, self._spare)
            os.utime(self._spare, ns=(status.st_atime_ns, status.st_mtime_ns), dir_fd=top, follow_symlinks=False)
        with self._merged.folder_of(path) as folder:
            os.rename(self._spare, os.path.basename(path), src_dir_fd=top, dst_dir_fd=folder)


def _is_same_file(now: OverlayEntry, then: OverlayEntry) -> bool:
    if not now.status or not then.status:
        return not now.status and then.is_hosts(now.path)
    return not is_folder(now.status) and copies.version(now.status) == copies.version(then.status)


def renamed_folders(entry: OverlayEntry) -> Iterator[bytes]:
    """The outermost folders that show the host's files of another path."""
    if entry.below not in (None, entry.path):
        yield entry.path
    else:
        for child in filter(None, entry.names.values()):
            yield from renamed_folders(child)


def copy_up(overlay: Overlay, path: bytes) -> None:
    """Give a renamed folder files of its own, so that the host's can go. It is rebuilt aside and swapped in."""
    merged = overlay.merged
    spare = overlay.header.spare

    def rebuild(old: bytes, new: bytes) -> None:
        with overlay.shown.open(old) as source, merged.folder_of(new) as folder, overlay.writing():
            if is_folder(os.fstat(source)):
                copies.copy(source, folder, os.path.basename(new))
            else:  # linking makes the overlay copy it
                os.link(files.own_path(source), os.path.basename(new), dst_dir_fd=folder)
        for name in overlay.shown.names(old):
            rebuild(os.path.join(old, name), os.path.join(new, name))

    try:
        with _using_spare(overlay):
            rebuild(path, spare)
            with merged.folder_of(path) as folder:
                inodes.renameat2(merged.fd, spare, folder, os.path.basename(path), inodes.RENAME_EXCHANGE)
    except OSError as problem:
        raise IntentcageError(
            f"cannot apply the renaming of {shown(path)}, since not all in it can be copied: "
            f"{problem.strerror}. Nothing was applied."
        ) from None
