"""Helpers shared by the guards: reading and replacing the host's files, and creating memfds."""

import contextlib
import os
import stat
from collections.abc import Callable

from intentcage.broker.call import TrappedCall
from intentcage.broker.state import LeaseTree
from intentcage.kernel import files, inodes
from intentcage.kernel.inodes import memfd_create

LARGEST = 8 << 20  # size limit for a file whose content a guard inspects
LARGEST_OF_GITS = 64 << 20
SPARE = b".intentcage-checked-"


def is_git(call: TrappedCall) -> bool:
    """Goes by the process name, which any program can set: PR_SET_NAME in prctl(2).

    So rely on it only to prevent accidents, or where the result is checked anyway.
    """
    return files.read_small(b"/proc/%d/comm" % call.thread).startswith((b"git\n", b"git-"))


def status_of(root: int, path: bytes) -> os.stat_result | None:
    """The status of `path` under a command's root, or None if it is missing. Follows no symlink."""
    try:
        fd = files.pin_beneath(root, path[1:], os.O_NOFOLLOW)
    except (FileNotFoundError, NotADirectoryError):
        return None
    try:
        return os.fstat(fd)
    finally:
        os.close(fd)


def content_of(own_fds: int, pinned: int, most: int = LARGEST) -> bytes | None:
    """The content behind an O_PATH descriptor. None if it is not a regular file, is too large, or has grown."""
    status = os.fstat(pinned)
    if not stat.S_ISREG(status.st_mode) or status.st_size > most:
        return None
    with open(os.open(b"%d" % pinned, os.O_RDONLY, dir_fd=own_fds), "rb") as file:
        content = file.read(status.st_size + 1)
    return content if len(content) <= status.st_size else None


def content_at(call: TrappedCall, path: bytes, most: int = LARGEST) -> bytes | None:
    pinned = files.pin_beneath(call.command.root, path[1:], os.O_NOFOLLOW)
    try:
        return content_of(call.sandbox.own_fds, pinned, most)
    finally:
        os.close(pinned)


def text_at(call: TrappedCall, path: bytes) -> bytes:
    """The content of a file in a git folder. Empty if the file is missing or too large."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return content_at(call, path, LARGEST_OF_GITS) or b""
    return b""


def blob_at(call: TrappedCall, path: bytes) -> bytes | None:
    """What git would store as the blob: a file's content, or a symlink's target."""
    pinned = files.pin_beneath(call.command.root, path[1:], os.O_NOFOLLOW)
    try:
        is_link = stat.S_ISLNK(os.fstat(pinned).st_mode)
        return os.readlink(b"", dir_fd=pinned) if is_link else content_of(call.sandbox.own_fds, pinned)
    finally:
        os.close(pinned)


def in_memory(content: bytes = b"") -> int:
    fd = memfd_create(b"in-memory")
    with open(fd, "wb", closefd=False) as file:
        file.write(content)
    return fd


def set_attribute(pinned: int, name: str, value: bytes) -> None:
    path = files.own_path(pinned)
    try:
        os.setxattr(path, name, value)
    except PermissionError:  # git makes its objects read-only
        mode = stat.S_IMODE(os.fstat(pinned).st_mode)
        os.chmod(path, mode | stat.S_IWUSR)
        try:
            os.setxattr(path, name, value)
        finally:
            os.chmod(path, mode)


def copy_times(status: os.stat_result, fd: int) -> None:
    os.utime(files.own_path(fd), ns=(status.st_atime_ns, status.st_mtime_ns))


def put(
    tree: LeaseTree, path: bytes, content: bytes, mode: int, finish: Callable[[int], None] | None = None, flags: int = 0
) -> None:
    """Writes a temporary file and renames it to `path`.

    The inode is new, so the command has no descriptor or hard link through which to alter the checked content. `finish`
    gets the descriptor before the rename. `flags` are those of renameat2(2).
    """
    head, name = os.path.split(path)
    spare = SPARE + os.urandom(8).hex().encode()  # random, since another sandbox may write to the same folder
    folder = tree.pin(head)
    try:
        with open(os.open(spare, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder), "wb") as file:
            try:
                file.write(content)
                file.flush()
                os.chmod(files.own_path(file.fileno()), mode & 0o777)
                if finish:
                    finish(file.fileno())
                inodes.renameat2(folder, spare, folder, name, flags)
            except OSError:
                os.unlink(spare, dir_fd=folder)
                raise
    finally:
        os.close(folder)
