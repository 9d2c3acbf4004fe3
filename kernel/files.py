"""Resolving and opening paths: openat2(2), and small files."""

import contextlib
import ctypes
import errno
import functools
import os
import stat
import struct
from collections.abc import Iterator

from intentcage.kernel.calls import NUMBERS
from intentcage.kernel.libc import checked, error, libc, syscall

PATH_MAX = 4096
MAX_SYMLINKS = 40
O_TMPFILE_BIT = os.O_TMPFILE & ~os.O_DIRECTORY

RESOLVE_NO_XDEV = 0x01
RESOLVE_NO_MAGICLINKS = 0x02
RESOLVE_NO_SYMLINKS = 0x04
RESOLVE_BENEATH = 0x08
RESOLVE_IN_ROOT = 0x10
RESOLVE_CACHED = 0x20
OPENAT2_REGULAR = 1 << 32
OPEN_HOW = struct.Struct("QQQ")


_PROC_SUPER_MAGIC = 0x9FA0
_OPENAT2 = NUMBERS["openat2"]
_HOW_SIZE = ctypes.c_long(OPEN_HOW.size)
_RENAME_RACE_TRIES = 64
_how = functools.lru_cache(256)(OPEN_HOW.pack)


@contextlib.contextmanager
def closing(fd: int) -> Iterator[int]:
    try:
        yield fd
    finally:
        os.close(fd)


def try_openat2(folder: int, path: bytes, flags: int, resolve: int) -> int:
    """A failure comes back as a negative errno, which costs far less than an exception."""
    how = _how(flags | os.O_CLOEXEC, 0, resolve)
    tries = _RENAME_RACE_TRIES
    while (fd := libc.syscall(_OPENAT2, folder, path, how, _HOW_SIZE)) < 0:
        tries -= 1
        if ctypes.get_errno() != errno.EAGAIN or not tries:
            return -ctypes.get_errno()
    return int(fd)


def openat2(folder: int, path: bytes, flags: int, resolve: int) -> int:
    fd = try_openat2(folder, path, flags, resolve)
    if fd < 0:
        raise error(-fd)
    return fd


def opens_only_regular() -> bool:
    """Whether openat2 has OPENAT2_REGULAR (Linux 7.2), with which no FIFO or device is opened by mistake."""
    return try_openat2(-1, b"", OPENAT2_REGULAR, 0) != -errno.EINVAL


def pin_beneath(folder: int, path: bytes, flags: int = 0) -> int:
    """An O_PATH descriptor for a path under `folder`, reached through no symbolic link."""
    return openat2(folder, path or b".", os.O_PATH | flags, RESOLVE_BENEATH | RESOLVE_NO_SYMLINKS)


def check_open_how(how: bytes) -> None:
    """Raise what openat2 says of these flags. It checks them before it looks at the (empty) path."""
    try:
        syscall("openat2", -1, b"", how, len(how))
    except FileNotFoundError:
        return


def open_once(path: bytes, flags: int) -> int:
    """Unlike os.open, this gives up when a signal arrives."""
    return checked(libc.open(path, flags | os.O_CLOEXEC, 0))


def own_path(fd: int) -> bytes:
    """A path that leads to exactly the object behind one of our descriptors."""
    return b"/proc/self/fd/%d" % fd


def file_system_type(fd: int) -> int:
    buffer = ctypes.create_string_buffer(256)
    checked(libc.fstatfs(fd, buffer))
    return int(struct.unpack_from("l", buffer)[0])


def is_in_proc(fd: int) -> bool:
    return file_system_type(fd) == _PROC_SUPER_MAGIC


def open_log(path: bytes, *, again: bool, create: bool, folder: int | None = None) -> int:
    """To read and append. Only the first opening follows a link, or takes a pipe."""
    flags = os.O_RDWR | os.O_APPEND | os.O_NOCTTY | os.O_CREAT * create | (os.O_NOFOLLOW | os.O_NONBLOCK) * again
    fd = os.open(path, flags, 0o600, dir_fd=folder)
    if again and not stat.S_ISREG(os.fstat(fd).st_mode):
        os.close(fd)
        raise OSError(errno.EINVAL, "it is no longer a regular file")
    return fd


def read_small(path: str | bytes, folder: int | None = None, limit: int = 1 << 16) -> bytes:
    """The start of a file, in one read: for /proc and cgroup files, without a file object's cost."""
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=folder)
    try:
        return os.read(fd, limit)
    finally:
        os.close(fd)


def write_small(path: str | bytes, text: str, folder: int | None = None) -> None:
    fd = os.open(path, os.O_WRONLY, dir_fd=folder)
    try:
        os.write(fd, text.encode())
    finally:
        os.close(fd)


def links_and_end(path: bytes) -> list[bytes]:
    """Where each symbolic link that a path passes lies, and last the real path. Replacing any of them redirects it."""
    found: list[bytes] = []
    here = b"/"
    names = os.path.join(b"/" if path.startswith(b"/") else os.getcwdb(), path).split(b"/")[::-1]
    while names:
        here = os.path.normpath(os.path.join(here, names.pop()))
        if len(found) < MAX_SYMLINKS and os.path.islink(here):
            found.append(here)
            target = os.readlink(here)
            here = b"/" if target.startswith(b"/") else os.path.dirname(here)
            names = names + target.split(b"/")[::-1]
    return [*found, here]


def close_all_but(keep: set[int]) -> None:
    start = 0
    for fd in sorted(keep):
        if start < fd:
            syscall("close_range", start, fd - 1, 0)
        start = fd + 1
    syscall("close_range", start, 2**31 - 1, 0)
