"""Reads and writes the entries of a workspace through folder descriptors, so that no link is ever followed."""

import contextlib
import enum
import errno
import hashlib
import os
import secrets
import stat
from collections.abc import Collection, Iterator

import msgspec

from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.words import printable

MOST_ENTRIES = 100_000
MOST_DEPTH = 100

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class FileKind(enum.StrEnum):
    FILE = "file"
    FOLDER = "folder"
    LINK = "link"
    OTHER = "other"  # a device, a FIFO or a socket


_KINDS = {stat.S_IFREG: FileKind.FILE, stat.S_IFDIR: FileKind.FOLDER, stat.S_IFLNK: FileKind.LINK}

State = tuple[FileKind, int, bytes]
"""What two equal entries share: the kind, the mode and a digest."""


class FileVersion(msgspec.Struct, frozen=True, array_like=True):
    kind: FileKind
    mode: int = 0
    content: bytes = b""  # of a link, its target
    mtime: int = 0

    @property
    def plain_mode(self) -> int:
        """Never set-uid or set-gid. A folder stays open to its owner, who must fill it."""
        return {FileKind.FILE: self.mode & 0o777, FileKind.FOLDER: self.mode & 0o777 | 0o700}.get(self.kind, 0)

    def state(self) -> State:
        return self.kind, self.plain_mode, hashlib.sha256(self.content).digest()


class Parcel(msgspec.Struct, frozen=True):
    """What crosses between machines. An entry of None was removed."""

    entries: list[tuple[bytes, FileVersion | None]]
    unread: list[tuple[bytes, str]] = []


class TooLarge(IntentcageError):
    pass


def shown(path: bytes) -> str:
    return printable(os.fsdecode(path))


def is_inside(path: bytes) -> bool:
    return b"\0" not in path and not {b"", b".", b".."} & set(path.split(b"/"))


def is_within(path: bytes, places: Collection[bytes]) -> bool:
    while path and path not in places:
        path = path.rpartition(b"/")[0]
    return bool(path)


class WorkspaceFolder:
    """Paths are relative to its root."""

    def __init__(self, root: bytes, max_bytes: int) -> None:
        self._root = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
        self._max_bytes = max_bytes

    def close(self) -> None:
        os.close(self._root)

    @contextlib.contextmanager
    def _folder(self, path: bytes) -> Iterator[int]:
        fd = os.open(".", _FOLDER, dir_fd=self._root)
        try:
            for name in path.split(b"/") if path else ():
                fd, outer = os.open(name, _FOLDER, dir_fd=fd), fd
                os.close(outer)
            yield fd
        finally:
            os.close(fd)

    def listing(self, excluded: Collection[bytes], unread: dict[bytes, str]) -> dict[bytes, FileKind]:
        """A folder comes before what is in it. `unread` gains the folders that cannot be listed."""
        found: dict[bytes, FileKind] = {}
        folders = [b""]
        while folders:
            if (folder := folders.pop()).count(b"/") >= MOST_DEPTH:
                raise TooLarge(f"the workspace is more than {MOST_DEPTH} folders deep at {shown(folder[:100])}")
            try:
                with self._folder(folder) as fd, os.scandir(fd) as listing:
                    for each in listing:
                        if (path := os.path.join(folder, os.fsencode(each.name))) in excluded:
                            continue
                        with contextlib.suppress(FileNotFoundError):
                            found[path] = _KINDS.get(
                                stat.S_IFMT(each.stat(follow_symlinks=False).st_mode), FileKind.OTHER
                            )
                            folders += [path] if found[path] is FileKind.FOLDER else []
                        if len(found) > MOST_ENTRIES:
                            raise TooLarge(f"the workspace has more than {MOST_ENTRIES:,} entries. Use exclude=.")
            except OSError as problem:
                if not folder:
                    raise
                unread[folder] = f"it cannot be read: {problem.strerror}"
        return found

    def read(self, path: bytes, room: int | None = None) -> FileVersion | None:
        room = self._max_bytes if room is None else room
        parent, _, name = path.rpartition(b"/")
        try:
            with self._folder(parent) as folder:
                status = os.lstat(name, dir_fd=folder)
                kind = _KINDS.get(stat.S_IFMT(status.st_mode), FileKind.OTHER)
                if kind is not FileKind.FILE:
                    target = os.readlink(name, dir_fd=folder) if kind is FileKind.LINK else b""
                    return FileVersion(kind, status.st_mode, target)
                fd = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=folder)
        except (FileNotFoundError, NotADirectoryError):  # the second also where a link is in a folder's place
            return None
        with open(fd, "rb") as file:
            if not stat.S_ISREG((status := os.fstat(fd)).st_mode):
                return FileVersion(FileKind.OTHER)
            if status.st_size > room:
                limit = f"{self._max_bytes:,} bytes, counting {shown(path)}"
                raise TooLarge(f"the workspace has more than {limit}. Use exclude=, or raise max_bytes=.")
            return FileVersion(kind, status.st_mode, file.read(status.st_size), status.st_mtime_ns)

    def read_all(self, paths: Collection[bytes], unread: dict[bytes, str]) -> Iterator[tuple[bytes, FileVersion]]:
        room = self._max_bytes
        for path in paths:
            try:
                if not is_within(path, unread) and (entry := self.read(path, room)):
                    room -= len(entry.content)
                    yield path, entry
            except OSError as problem:
                unread[path] = f"it cannot be read: {problem.strerror}"

    def remove(self, path: bytes, kind: FileKind) -> None:
        parent, _, name = path.rpartition(b"/")
        with self._folder(parent) as folder:
            (os.rmdir if kind is FileKind.FOLDER else os.unlink)(name, dir_fd=folder)

    def write(self, path: bytes, entry: FileVersion) -> None:
        """A file or a link takes its place in one step. What root writes keeps its owner, or gets its folder's."""
        parent, _, name = path.rpartition(b"/")
        with self._folder(parent) as folder:
            try:
                like = os.lstat(name, dir_fd=folder)
            except FileNotFoundError:
                like = os.fstat(folder)
            owner = (like.st_uid, like.st_gid) if os.geteuid() == 0 else (-1, -1)
            if entry.kind is FileKind.FOLDER:
                _write_folder(folder, name, entry, owner)
                return
            temporary = f".intentcage-{secrets.token_hex(8)}"
            try:
                _create(folder, temporary, entry, owner)
                os.rename(temporary, name, src_dir_fd=folder, dst_dir_fd=folder)
            except BaseException:
                with contextlib.suppress(OSError):
                    os.unlink(temporary, dir_fd=folder)
                raise


def _write_folder(parent: int, name: bytes, entry: FileVersion, owner: tuple[int, int]) -> None:
    with contextlib.suppress(FileExistsError):
        os.mkdir(name, 0o700, dir_fd=parent)
    fd = os.open(name, _FOLDER, dir_fd=parent)
    try:
        os.fchown(fd, *owner)
        os.fchmod(fd, entry.plain_mode | os.fstat(fd).st_mode & (stat.S_ISGID | stat.S_ISVTX))
    finally:
        os.close(fd)


def _create(folder: int, name: str, entry: FileVersion, owner: tuple[int, int]) -> None:
    if entry.kind is FileKind.LINK:
        if b"\0" in entry.content:
            raise OSError(errno.EINVAL, "its target has a NUL byte")
        os.symlink(entry.content, name, dir_fd=folder)
        os.chown(name, *owner, dir_fd=folder, follow_symlinks=False)
        return
    with open(fd := os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder), "wb") as file:
        file.write(entry.content)
        file.flush()
        os.fchown(fd, *owner)
        os.fchmod(fd, entry.plain_mode)
        os.utime(fd, ns=(entry.mtime, entry.mtime))
