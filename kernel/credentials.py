"""Ids: credentials(7) and prctl(2)."""

import contextlib
import ctypes
import errno
import os
import select
import signal
import socket
import struct
from collections.abc import Iterator, Sequence

from intentcage.kernel.libc import checked, error, libc, syscall

_PR_SET_PDEATHSIG = 1
_PR_SET_DUMPABLE = 4
_PR_SET_NAME = 15
_PR_GET_SECUREBITS, _PR_SET_SECUREBITS = 27, 28
_SECBIT_NO_SETUID_FIXUP = 1 << 2
_SO_PEERGROUPS = 59
_MOST_GROUPS = 65536


def prctl(option: int, first: int, second: int = 0) -> None:
    checked(libc.prctl(option, *map(ctypes.c_ulong, (first, second, 0, 0))))


def set_name(name: bytes) -> None:
    checked(libc.prctl(_PR_SET_NAME, name))


def set_dumpable(dumpable: bool) -> None:
    prctl(_PR_SET_DUMPABLE, dumpable)


def become(uid: int, groups: Sequence[int], *, keep_capabilities: bool = False) -> None:
    """Take these ids for good. The first group is the primary one."""
    if keep_capabilities:
        prctl(_PR_SET_SECUREBITS, _SECBIT_NO_SETUID_FIXUP)
    os.setgroups(groups)
    os.setresgid(groups[0], groups[0], groups[0])
    os.setresuid(uid, uid, uid)


def become_user(uid: int, gid: int, groups: Sequence[int], *, real: int) -> None:
    """Take a user's rights for good. With another `real` id, that user cannot signal or trace this process."""
    if uid != os.geteuid():
        os.setgroups(groups)
        os.setresgid(real, gid, real)
        os.setresuid(real, uid, real)


def die_with_parent(parent: int) -> None:
    """`parent` is its pidfd: getppid(2) cannot tell from inside a PID namespace whether it has died already."""
    prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if select.select([parent], [], [], 0)[0]:
        os._exit(1)


def sender(connection: socket.socket) -> int | None:
    """The pid that wrote the next byte to a socket with SO_PASSCRED, if one waits."""
    with contextlib.suppress(BlockingIOError):
        data, control, _, _ = connection.recvmsg(1, socket.CMSG_SPACE(12), socket.MSG_DONTWAIT)
        if data:
            return int(struct.unpack("iII", control[0][2])[0])
    return None


def _set_thread_groups(real: int, gid: int, groups: Sequence[int]) -> None:
    syscall("setgroups", len(groups), struct.pack(f"{len(groups)}I", *groups))
    syscall("setresgid", real, gid, -1)


@contextlib.contextmanager
def acting_as(uid: int, gid: int, groups: Sequence[int], real: int = 0) -> Iterator[None]:
    """Give this thread of root's a user's rights. The raw calls are needed: libc would change every thread.

    `real` is the id that SCM_CREDENTIALS shows. It must not be the user's, who could then signal the thread.
    """
    own_uid = os.geteuid()
    own_gid = os.getegid()
    own_groups = os.getgroups()
    if uid == own_uid:
        yield
        return
    try:
        _set_thread_groups(real, gid, groups)
        syscall("setresuid", real, uid, -1)
        yield
    finally:
        syscall("setresuid", own_uid, own_uid, -1)
        _set_thread_groups(own_gid, own_gid, own_groups)


@contextlib.contextmanager
def passing_for(uid: int) -> Iterator[None]:
    """This thread has another effective id, but its rights to files. Cgroup v1 moves only its writer's processes."""
    own = os.geteuid()
    if uid == own:
        yield
        return
    syscall("setresuid", -1, uid, -1)
    try:
        libc.setfsuid(own)
        yield
    finally:
        syscall("setresuid", -1, own, -1)


def peer(connection: int) -> tuple[int, int, int, tuple[int, ...]]:
    """The pid, uid, gid and groups that a Unix socket's other end had when it connected."""

    def option(name: int, size: int) -> bytes:
        buffer = ctypes.create_string_buffer(size)
        length = ctypes.c_uint(size)
        checked(libc.getsockopt(connection, socket.SOL_SOCKET, name, buffer, ctypes.byref(length)))
        return buffer[: length.value]  # type: ignore[return-value]

    pid, uid, gid = struct.unpack("iII", option(socket.SO_PEERCRED, 12))
    groups = option(_SO_PEERGROUPS, 4 * _MOST_GROUPS)
    return pid, uid, gid, struct.unpack(f"{len(groups) // 4}I", groups)


def _set_file_ids(uid: int, gid: int) -> None:
    for call, id in ((libc.setfsuid, uid), (libc.setfsgid, gid)):
        call(ctypes.c_uint(id))
        if call(-1) & 0xFFFFFFFF != id:  # neither call reports a failure
            raise error(errno.EPERM)


@contextlib.contextmanager
def making_files_as(uid: int, gid: int) -> Iterator[None]:
    """This thread keeps its capabilities. An idmapped mount takes no new file from an id that it does not map."""
    bits = checked(libc.prctl(_PR_GET_SECUREBITS))
    checked(libc.prctl(_PR_SET_SECUREBITS, ctypes.c_ulong(bits | _SECBIT_NO_SETUID_FIXUP)))
    try:
        _set_file_ids(uid, gid)
        yield
    finally:
        _set_file_ids(os.geteuid(), os.getegid())
        checked(libc.prctl(_PR_SET_SECUREBITS, ctypes.c_ulong(bits)))
