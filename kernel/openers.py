"""Who has a file open: the leases of fcntl(2), and inotify(7)."""

import contextlib
import fcntl
import os
import signal
import struct
from collections.abc import Iterator

from intentcage.kernel.credentials import making_files_as
from intentcage.kernel.files import own_path
from intentcage.kernel.libc import checked, libc

IN_MODIFY = 0x2
IN_CLOSE_WRITE = 0x8
IN_CLOSE_NOWRITE = 0x10
IN_OPEN = 0x20
IN_IGNORED = 0x8000

_EVENT = struct.Struct("iIII")


def _as_owner(fd: int) -> contextlib.AbstractContextManager[None]:
    """Only its owner gets a lease on a file. What works for root can take any user's id."""
    owner = os.fstat(fd).st_uid
    return making_files_as(owner, os.getegid()) if owner and not os.geteuid() else contextlib.nullcontext()


def is_open(pinned: int, *, to_write: bool) -> bool | None:
    """In any process, also as a mapping. None where that cannot be told: of another user's file, or over NFS.

    The kernel refuses a lease on a file that is open. We give ours up at once.
    """
    try:
        fd = os.open(own_path(pinned), os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return None
    try:
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)  # an open meanwhile sends it, and SIGIO would kill us
        with _as_owner(fd):
            fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK if to_write else fcntl.F_WRLCK)
    except OSError as problem:
        return isinstance(problem, BlockingIOError) or None
    finally:
        os.close(fd)
    return False


def is_locked(pinned: int) -> bool:
    """Whether a process has a record lock on any part of it."""
    whole = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
    with contextlib.suppress(OSError), open(own_path(pinned), "rb", buffering=0) as file:
        return bool(struct.unpack_from("h", fcntl.fcntl(file, fcntl.F_GETLK, whole))[0] != fcntl.F_UNLCK)
    return False


def inotify() -> int:
    return checked(libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))


def remove_watch(fd: int, watch: int) -> None:
    """That of a removed file has gone by itself."""
    libc.inotify_rm_watch(fd, watch)


def events(fd: int) -> Iterator[tuple[int, int]]:
    """The watch and the mask of each that is waiting. Only files may be watched, whose events have no name."""
    with contextlib.suppress(BlockingIOError):
        while True:
            for watch, mask, _, _ in _EVENT.iter_unpack(os.read(fd, 256 * _EVENT.size)):
                yield watch, mask
