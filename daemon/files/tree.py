"""Reaches the files beneath one folder, through no symbolic link and into no other mount."""

import contextlib
import errno
import os
import secrets
import stat
from collections.abc import Callable, Iterator

from intentcage.kernel import files
from intentcage.kernel.files import closing

TOP = b""  # the path of the folder itself

Acting = Callable[[], contextlib.AbstractContextManager[None]]

_WITHIN = files.RESOLVE_BENEATH | files.RESOLVE_NO_SYMLINKS | files.RESOLVE_NO_XDEV


def is_folder(status: os.stat_result | None) -> bool:
    return status is not None and stat.S_ISDIR(status.st_mode)


def lineage(path: bytes) -> Iterator[bytes]:
    """A path and each folder above it, up to TOP."""
    while path:
        yield path
        path = path.rpartition(b"/")[0]
    yield TOP


_BLOCK = 4096
_TOO_MUCH = 1 << 62


class Tree:
    def __init__(self, fd: int, acting: Acting = contextlib.nullcontext) -> None:
        """Paths are opened with the rights that `acting` gives the thread."""
        self.fd = fd
        self._acting = acting

    def open(self, path: bytes, flags: int = os.O_PATH) -> contextlib.AbstractContextManager[int]:
        with self._acting():
            return closing(files.openat2(self.fd, path or b".", flags | os.O_NOFOLLOW, _WITHIN))

    def folder_of(self, path: bytes) -> contextlib.AbstractContextManager[int]:
        return self.open(os.path.dirname(path), os.O_PATH | os.O_DIRECTORY)

    def lstat(self, path: bytes) -> os.stat_result | None:
        try:
            with self.open(path) as fd:
                return os.fstat(fd)
        except OSError as problem:
            if problem.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                raise
            return None

    def names(self, path: bytes) -> set[bytes]:
        """None, if it is no folder."""
        if not is_folder(self.lstat(path)):
            return set()
        with self.open(path, os.O_DIRECTORY) as fd:
            return set(map(os.fsencode, os.listdir(fd)))

    def size(self, top: bytes) -> int:
        """The disk space of the files beneath a folder. One that is nested too deeply to count has too much."""
        total = 0
        waiting = [top]
        while waiting:
            try:
                with self.open(folder := waiting.pop(), os.O_DIRECTORY) as fd, os.scandir(fd) as entries:
                    for entry in entries:
                        with contextlib.suppress(FileNotFoundError):
                            total += max(entry.stat(follow_symlinks=False).st_blocks * 512, _BLOCK)
                        if entry.is_dir(follow_symlinks=False):
                            waiting.append(folder + b"/" + os.fsencode(entry.name))
            except OSError as problem:
                if problem.errno == errno.ENAMETOOLONG:
                    return _TOO_MUCH
                if problem.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):  # a command has just moved it
                    raise
        return total

    def remove(self, path: bytes, status: os.stat_result) -> None:
        with self.folder_of(path) as folder:
            (os.rmdir if is_folder(status) else os.unlink)(os.path.basename(path), dir_fd=folder)

    def clear(self, path: bytes) -> None:
        """Remove whatever is there. Inner folders are moved to its top first, so that no depth is too much."""
        if (status := self.lstat(path)) is None:
            return
        if is_folder(status):
            with self.open(path, os.O_DIRECTORY) as top:
                while names := Tree(top).names(TOP):  # opened anew, since btrfs lists no later name
                    for name in names:
                        _dissolve(top, name)
        self.remove(path, status)


def _dissolve(top: int, name: bytes) -> None:
    try:
        os.unlink(name, dir_fd=top)
    except IsADirectoryError:
        with Tree(top).open(name, os.O_DIRECTORY) as folder:
            for inner in os.listdir(folder):
                try:
                    os.unlink(inner, dir_fd=folder)
                except IsADirectoryError:
                    os.rename(inner, secrets.token_hex(16), src_dir_fd=folder, dst_dir_fd=top)
        os.rmdir(name, dir_fd=top)
