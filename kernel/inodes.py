"""Calls on a file itself that the os module lacks. conda's Pythons, built for an old libc, lack more."""

import ctypes
import errno
import fcntl
import os
import struct

from intentcage.kernel.arch import NATIVE
from intentcage.kernel.calls import NUMBERS
from intentcage.kernel.files import own_path
from intentcage.kernel.libc import (
    AT_EACCESS,
    AT_EMPTY_PATH,
    AT_FDCWD,
    AT_SYMLINK_NOFOLLOW,
    checked,
    error,
    libc,
    syscall,
)

_MFD_CLOEXEC = 1
_MFD_ALLOW_SEALING = 2
_F_ADD_SEALS = 1033
_F_SEAL_SHRINK = 0x2
_F_SEAL_GROW = 0x4
_F_SEAL_FUTURE_WRITE = 0x10
XATTR_NAME_MAX = 255
XATTR_SIZE_MAX = 65536
UTIME_OMIT = (1 << 30) - 2

IN_DONT_FOLLOW = 0x2000000

RENAME_NOREPLACE = 1
RENAME_EXCHANGE = 2
RENAME_WHITEOUT = 4

# Requests of ioctl_iflags(2) and its relatives: each changes an inode through a descriptor that may be read-only.
INODE_IOCTLS = {
    "FS_IOC_SETFLAGS": 0x40086602,
    "FS_IOC32_SETFLAGS": 0x40046602,
    "FS_IOC_SETVERSION": 0x40087602,
    "EXT4_IOC_SETVERSION": 0x40086604,
    "EXT4_IOC_MIGRATE": 0x6609,
    "FS_IOC_FSSETXATTR": 0x401C5820,
    "FS_IOC_ENABLE_VERITY": 0x40806685,
    "FS_IOC_SET_ENCRYPTION_POLICY": 0x800C6613,
}
_BILLION = 1_000_000_000
_STATUS = struct.Struct("=I12xIIIH2xQQ32xqI4xqI4xqI4x8xII")
_STATX_BASIC = 0x7FF
_STATX_BTIME = 0x800
_STATX_MNT_ID = 0x1000
_STATX_ATTR_MOUNT_ROOT = 0x2000
_STATX = NUMBERS["statx"]
_Statx = ctypes.c_char * 256


def renameat2(old_folder: int, old: bytes, new_folder: int, new: bytes, flags: int) -> None:
    syscall("renameat2", old_folder, old, new_folder, new, flags)


def set_times(fd: int, times: bytes | None) -> None:
    syscall("utimensat", fd, b"", times, AT_EMPTY_PATH)


def has_fchmodat2() -> bool:
    """Linux has it from 6.6."""
    return libc.syscall(NUMBERS["fchmodat2"], -1, b"", 0, 0) == 0 or ctypes.get_errno() != errno.ENOSYS


def check_access(fd: int, mode: int) -> None:
    syscall("faccessat2", fd, b"", mode, AT_EMPTY_PATH | AT_EACCESS)


def add_watch(inotify: int, fd: int, mask: int) -> int:
    return checked(libc.inotify_add_watch(inotify, own_path(fd), ctypes.c_uint32(mask & ~IN_DONT_FOLLOW)))


def _statx(folder: int, path: bytes, mask: int) -> bytes:
    buffer = _Statx()
    checked(libc.syscall(_STATX, folder, path, AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW, mask, buffer))  # ints to the kernel
    return buffer.raw


def mount_id(fd: int) -> int:
    return int(struct.unpack_from("Q", _statx(fd, b"", _STATX_MNT_ID), 144)[0])


def is_mount_root(folder: int, name: bytes) -> bool:
    return bool(struct.unpack_from("Q", _statx(folder, name, 0), 8)[0] & _STATX_ATTR_MOUNT_ROOT)


def birth_ns(path: bytes, folder: int = AT_FDCWD) -> int | None:
    """When a file was made, where its file system records that. No call can set it."""
    raw = _statx(folder, path, _STATX_BTIME)
    if not struct.unpack_from("I", raw, 0)[0] & _STATX_BTIME:
        return None
    seconds, nanoseconds = struct.unpack_from("qI", raw, 80)
    return int(seconds * 1_000_000_000 + nanoseconds)


Status = tuple[int, tuple[int, int], int, int, int, int, tuple[int, int, int]]
"""Mode, owner and group, size, the times of modification and of change, links, and device, inode and time of birth."""


def status_if_there(folder: int, name: bytes) -> Status | None:
    """Times are in nanoseconds. That of birth is 0 where it is not recorded."""
    buffer = _Statx()
    if libc.syscall(_STATX, folder, name, AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW, _STATX_BASIC | _STATX_BTIME, buffer):
        if ctypes.get_errno() == errno.ENOENT:
            return None
        raise error(ctypes.get_errno())
    known, links, uid, gid, mode, inode, size, b, b_ns, c, c_ns, m, m_ns, major, minor = _STATUS.unpack_from(buffer)
    born = b * _BILLION + b_ns if known & _STATX_BTIME else 0
    identity = os.makedev(major, minor), inode, born
    return mode, (uid, gid), size, m * _BILLION + m_ns, c * _BILLION + c_ns, links, identity


def status_of(fd: int) -> Status:
    if (status := status_if_there(fd, b"")) is None:
        raise error(errno.ENOENT)
    return status


def memfd_create(name: bytes, *, sealable: bool = False) -> int:
    return syscall("memfd_create", name, _MFD_CLOEXEC | (_MFD_ALLOW_SEALING if sealable else 0))


def seal(memfd: int) -> None:
    """From now on each write to it fails with EPERM, through any descriptor."""
    fcntl.fcntl(memfd, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW | _F_SEAL_FUTURE_WRITE)


def _with_owner(raw: bytes, offset: int, owner: tuple[int, int] | None) -> bytes:
    return raw[:offset] + struct.pack("II", *owner) + raw[offset + 8 :] if owner else raw


def raw_status(fd: int, owner: tuple[int, int] | None) -> bytes:
    """The struct stat that fstat(2) writes, with another owner if one is given."""
    buffer = ctypes.create_string_buffer(NATIVE.stat_size)
    syscall("fstat", fd, buffer)
    return _with_owner(buffer.raw, NATIVE.owner_in_stat, owner)


def raw_statx(fd: int, mask: int, owner: tuple[int, int]) -> bytes:
    return _with_owner(_statx(fd, b"", mask & 0x7FFFFFFF), 20, owner)


def sync_file_system(fd: int) -> None:
    checked(libc.syncfs(fd))
