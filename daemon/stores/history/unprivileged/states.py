"""The state of one file, and what counts as a change of it."""

import contextlib
import errno
import hashlib
import os
import stat
from collections.abc import Callable, Mapping

import msgspec

from intentcage.daemon.files import copies
from intentcage.kernel import files, inodes
from intentcage.kernel.files import closing
from intentcage.policy.git import index as git_index
from intentcage.policy.patterns import is_under

SMALL = 1 << 20  # a content up to this size has a digest, and can be stored inside the journal
SET_ID = stat.S_ISUID | stat.S_ISGID

_OPEN_FOLDERS = 300  # git spreads its objects over 256

Identity = tuple[int, int, int]
"""A file's device, inode number and birth time. The birth time distinguishes files that reuse an inode number."""


class FileState(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Stored in journals as an array, so the fields must keep their order. Times are in nanoseconds."""

    mode: int
    owner: tuple[int, int]
    size: int
    modified: int
    changed: int
    links: int
    identity: Identity
    target: bytes  # of a symbolic link
    attributes: dict[bytes, bytes]
    digest: bytes = b""
    staged: bytes = b""  # for git's index: a digest of its entries only

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_regular(self) -> bool:
        return stat.S_ISREG(self.mode)


def digest_of(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:16]


def _read_small(fd: int, size: int) -> bytes:
    content = os.pread(fd, size + 1, 0)  # allocating `SMALL` bytes would cost more than most reads
    return content if len(content) <= size else os.pread(fd, SMALL + 1, 0)


def read_small(pinned: int, size: int) -> bytes:
    with copies.reading(pinned) as fd:
        return _read_small(fd, size)


def _state(status: inodes.Status, target: bytes, attributes: dict[bytes, bytes], digest: bytes) -> FileState:
    mode, owner, size, modified, changed, links, identity = status
    return FileState(mode, owner, size, modified, changed, links, identity, target, attributes, digest)


def state_of(pinned: int, *, digest: bool = False) -> FileState:
    status = inodes.status_of(pinned)
    mode, _, size, *_ = status
    if stat.S_ISLNK(mode):
        return _state(status, os.readlink(b"", dir_fd=pinned), {}, b"")
    attributes = {}
    found = b""
    with contextlib.suppress(PermissionError):  # the file belongs to another user
        attributes = {os.fsencode(name): value for name, value in copies.attributes_of(pinned).items()}
        if digest and stat.S_ISREG(mode) and size <= SMALL:
            found = digest_of(read_small(pinned, size))
    return _state(status, b"", attributes, found)


def _with_staged(state: FileState, pinned: int) -> FileState:
    with contextlib.suppress(PermissionError), copies.reading(pinned) as fd:
        raw = os.pread(fd, state.size, 0) if os.pread(fd, 4, 0) == b"DIRC" else b""
        if (entries := git_index.staged(raw)) is not None:
            return msgspec.structs.replace(state, staged=digest_of(entries))
    return state


def state_at(path: bytes, pinned: int, *, digest: bool = False) -> FileState:
    state = state_of(pinned, digest=digest)
    is_index = path.endswith(b"/index") and state.is_regular and state.size <= git_index.LARGEST
    return _with_staged(state, pinned) if is_index else state


def is_still(state: FileState, pinned: int) -> bool:
    return inodes.status_of(pinned)[2:5] == (state.size, state.modified, state.changed)


def identity_at(path: bytes) -> Identity | None:
    with contextlib.suppress(OSError), closing(os.open(path, os.O_PATH)) as fd:
        return inodes.status_of(fd)[-1]
    return None


def same_content(one: FileState, other: FileState) -> bool:
    """Compares digests if both states have one, and otherwise size and mtime."""
    if not one.is_regular or not other.is_regular:
        return (stat.S_IFMT(one.mode), one.target) == (stat.S_IFMT(other.mode), other.target)
    if one.digest and other.digest:
        return one.digest == other.digest
    return (one.size, one.modified) == (other.size, other.modified)


def looks_alike(one: FileState | None, other: FileState | None) -> bool:
    """Whether the two are interchangeable: the same mode and content or, for git's index, the same entries."""
    if one is None or other is None:
        return one is other
    if one.staged and other.staged:
        return one.staged == other.staged
    return one.mode == other.mode and same_content(one, other)


def _metadata(state: FileState) -> tuple[object, ...]:
    return state.mode, state.owner, state.attributes


def is_rewrite(before: FileState | None, after: FileState | None) -> bool:
    """Whether a file was only rewritten with the same content. An undo restores it, but it is not reported."""
    if not before or not after or _metadata(before) != _metadata(after) or max(before.links, after.links) > 1:
        return False
    return bool((before.digest and after.digest) or (before.staged and after.staged)) and looks_alike(before, after)


def is_change(before: FileState | None, after: FileState | None) -> bool:
    if before is None or after is None:
        return before is not after
    if not same_content(before, after) or _metadata(before) != _metadata(after):
        return True
    if before.is_folder:
        return False
    return before.identity != after.identity or (before.is_regular and before.modified != after.modified)


def _open_beneath(folder: int, path: bytes, flags: int) -> int:
    if len(path) < files.PATH_MAX:
        return files.openat2(folder, path, flags | os.O_NOFOLLOW, files.RESOLVE_BENEATH | files.RESOLVE_NO_SYMLINKS)
    cut = path.rindex(b"/", 0, files.PATH_MAX)  # one system call takes at most PATH_MAX bytes
    with closing(files.pin_beneath(folder, path[:cut])) as inner:
        return _open_beneath(inner, path[cut + 1 :], flags)


class Roots:
    """Opens absolute paths beneath the given folders, without following any symlink."""

    def __init__(self, folders: Mapping[bytes, int]) -> None:
        self.paths = list(folders)
        self._deepest_first = sorted(folders.items(), reverse=True)

    def open(self, path: bytes, flags: int = os.O_PATH) -> contextlib.AbstractContextManager[int]:
        for root, fd in self._deepest_first:
            if root == b"/" or is_under(path, root):
                return closing(_open_beneath(fd, path[len(root) :].lstrip(b"/") or b".", flags))
        raise PermissionError(errno.EACCES, "it lies outside the lease's folders")

    def pinned(self, path: bytes) -> contextlib.AbstractContextManager[int | None]:
        """None if nothing is there."""
        try:
            return self.open(path)
        except OSError as problem:
            if problem.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                raise
            return contextlib.nullcontext()

    def state(self, path: bytes, *, digest: bool = False) -> FileState | None:
        with self.pinned(path) as fd:
            return None if fd is None else state_at(path, fd, digest=digest)

    def read_whole(self, path: bytes, most: int) -> bytes:
        """Empty if `path` is not a regular file."""
        with self.pinned(path) as pinned:
            if pinned is None or not stat.S_ISREG((status := os.fstat(pinned)).st_mode):
                return b""
            with copies.reading(pinned) as fd:
                return os.pread(fd, min(status.st_size + 1, most), 0)

    def listing(self, folder: bytes) -> list[tuple[bytes, int, bool]]:
        """Each entry's path, its inode number, and whether it is a folder."""
        with self.open(folder, os.O_DIRECTORY) as fd, os.scandir(fd) as entries:
            return [
                (os.path.join(folder, os.fsencode(each.name)), each.inode(), each.is_dir(follow_symlinks=False))
                for each in entries
            ]


class Survey:
    """Reads many paths' states in a third of the time of `Roots.state`, by keeping their folders open."""

    def __init__(self, roots: Roots, wants_digest: Callable[[Identity], bool]) -> None:
        self._roots = roots
        self._wants_digest = wants_digest
        self._folders: dict[bytes, int] = {}
        self.last_read = b""

    def _folder(self, path: bytes) -> int:
        if len(self._folders) >= _OPEN_FOLDERS:
            self.close()
        with self._roots.open(path, os.O_PATH | os.O_DIRECTORY) as fd:
            self._folders[path] = os.dup(fd)
        return self._folders[path]

    def _plain(self, path: bytes) -> FileState | None:
        """The fast path, for a missing file or a small one without xattrs. Raises OSError for anything else."""
        head, _, name = path.rpartition(b"/")
        folder = self._folders.get(head) or self._folder(head)
        if (status := inodes.status_if_there(folder, name)) is None:
            return None
        mode, _, size, _, _, _, identity = status
        if not stat.S_ISREG(mode) or size > SMALL or name == b"index" or not self._wants_digest(identity):
            raise OSError
        fd = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=folder)
        try:
            if os.listxattr(fd) and copies.attribute_names(fd):
                raise OSError
            self.last_read = _read_small(fd, size)
            return _state(status, b"", {}, digest_of(self.last_read))
        finally:
            os.close(fd)

    def state(self, path: bytes) -> FileState | None:
        try:
            return self._plain(path)
        except OSError:
            return self._any(path)

    def _any(self, path: bytes) -> FileState | None:
        with self._roots.pinned(path) as fd:
            if fd is None:
                return None
            state = state_at(path, fd)
            return state_at(path, fd, digest=True) if state.is_regular and self._wants_digest(state.identity) else state

    def close(self) -> None:
        while self._folders:
            os.close(self._folders.popitem()[1])
