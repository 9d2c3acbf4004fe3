"""Ids and capabilities: credentials(7), capabilities(7) and prctl(2)."""

import contextlib
import ctypes
import errno
import os
import select
import signal
import socket
import struct
from collections.abc import Collection, Iterator, Sequence

from intentcage.kernel.libc import checked, libc, syscall

CAPABILITIES = {"net_bind_service": 10, "net_raw": 13}

_PR_SET_PDEATHSIG = 1
_PR_SET_DUMPABLE = 4
_PR_SET_NAME = 15
_PR_CAPBSET_DROP = 24
_PR_SET_SECUREBITS = 28
_PR_SET_NO_NEW_PRIVS = 38
_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE = 47, 2
_SECBIT_NO_SETUID_FIXUP = 1 << 2
_CAPABILITY_VERSION_3 = 0x20080522
_CAP_DAC_OVERRIDE = 1
CAP_KILL, CAP_SYS_ADMIN = 5, 21
_SO_PEERGROUPS = 59
_MOST_GROUPS = 65536


def _prctl(option: int, first: int, second: int = 0) -> None:
    checked(libc.prctl(option, *map(ctypes.c_ulong, (first, second, 0, 0))))


def set_name(name: bytes) -> None:
    checked(libc.prctl(_PR_SET_NAME, name))


def set_dumpable(dumpable: bool) -> None:
    _prctl(_PR_SET_DUMPABLE, dumpable)


def become(uid: int, groups: Sequence[int], *, keep_capabilities: bool = False) -> None:
    """Take these ids for good. The first group is the primary one."""
    if keep_capabilities:
        _prctl(_PR_SET_SECUREBITS, _SECBIT_NO_SETUID_FIXUP)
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
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if select.select([parent], [], [], 0)[0]:
        os._exit(1)


def empty_bounding_set(keep: Collection[str] = ()) -> None:
    kept = {CAPABILITIES[name] for name in keep}
    for number in range(64):
        if number not in kept and libc.prctl(_PR_CAPBSET_DROP, ctypes.c_ulong(number)):
            if ctypes.get_errno() != errno.EINVAL:  # EINVAL: past the last one that this kernel knows
                checked(-1)
            break


def leave_bounding_set(names: Collection[str]) -> None:
    for name in names:
        _prctl(_PR_CAPBSET_DROP, CAPABILITIES[name])


def drop_capabilities(keep: Collection[str] = ()) -> None:
    """Keep only these, also across exec, and set no_new_privs."""
    mask = sum({1 << CAPABILITIES[name] for name in keep})
    header = ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITY_VERSION_3, 0))
    syscall("capset", header, struct.pack("6I", mask, mask, mask, 0, 0, 0))
    for name in keep:
        _prctl(_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE, CAPABILITIES[name])
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)


def keep_only_dac_override() -> None:
    mask = 1 << _CAP_DAC_OVERRIDE
    header = ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITY_VERSION_3, 0))
    syscall("capset", header, struct.pack("6I", mask, mask, 0, 0, 0, 0))
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)


def _own_sets() -> "ctypes.Array[ctypes.c_uint32]":
    """Each half has: effective, permitted, inheritable."""
    sets = (ctypes.c_uint32 * 6)()
    checked(libc.capget(ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITY_VERSION_3, 0)), sets))
    return sets


def has(capability: int) -> bool:
    return bool(_own_sets()[capability // 32 * 3] >> capability % 32 & 1)


def pass_capabilities_on() -> None:
    """Let programs that we run keep all our capabilities, as they would if our id were 0."""
    header = ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITY_VERSION_3, 0))
    sets = _own_sets()
    sets[2], sets[5] = sets[1], sets[4]
    syscall("capset", header, sets)
    for number in range((sets[4] << 32 | sets[1]).bit_length()):
        _prctl(_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE, number)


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
