"""Making and entering namespaces: unshare(2), setns(2) and user_namespaces(7)."""

import contextlib
import ctypes
import fcntl
import os
import signal
import socket
import struct
from collections.abc import Iterable, Iterator

from intentcage.kernel.files import closing, write_small
from intentcage.kernel.libc import checked, libc

CLONE_NEWTIME = 0x80
CLONE_VM = 0x100
CLONE_FS = 0x200
CLONE_VFORK = 0x4000
CLONE_THREAD = 0x10000
CLONE_NEWNS = 0x20000
CLONE_NEWCGROUP = 0x2000000
CLONE_NEWUTS = 0x4000000
CLONE_NEWIPC = 0x8000000
CLONE_NEWUSER = 0x10000000
CLONE_NEWPID = 0x20000000
CLONE_NEWNET = 0x40000000
NEW_NAMESPACE = (CLONE_NEWNS, CLONE_NEWCGROUP, CLONE_NEWUTS, CLONE_NEWIPC, CLONE_NEWUSER, CLONE_NEWPID, CLONE_NEWNET)

IdRange = tuple[int, int, int]  # first id inside, first id outside, count

_SLEEP_SECONDS = 60
_SIOCSIFFLAGS = 0x8914
_NS_GET_PARENT = 0xB702
_IFF_UP = 1
_STACK_BYTES = 1 << 16


def unshare(flags: int) -> None:
    checked(libc.unshare(flags))


def setns(fd: int, kinds: int) -> None:
    checked(libc.setns(fd, kinds))


@contextlib.contextmanager
def visiting(mount_namespace: int) -> Iterator[None]:
    """Move this thread into a mount namespace, and back. It must import nothing meanwhile."""
    unshare(CLONE_FS)
    with contextlib.ExitStack() as back:
        home = os.open("/proc/thread-self/ns/mnt", os.O_RDONLY)
        back.callback(os.close, home)
        root = os.open("/", os.O_PATH)
        back.callback(os.close, root)
        setns(mount_namespace, CLONE_NEWNS)
        try:
            yield
        finally:
            setns(home, CLONE_NEWNS)
            os.fchdir(root)
            os.chroot(".")


def write_id_maps(pid: int, users: Iterable[IdRange], groups: Iterable[IdRange]) -> None:
    for name, ranges in (("uid_map", users), ("gid_map", groups)):
        write_small(f"/proc/{pid}/{name}", "".join(f"{inside} {outside} {n}\n" for inside, outside, n in ranges))


def enter_own_user_namespace(inside: tuple[int, int] | None = None) -> None:
    """A new one with our two ids, as they are or as `inside`. It takes no privilege, but a single thread."""
    uid, gid = own = os.geteuid(), os.getegid()
    user, group = inside or own
    unshare(CLONE_NEWUSER)
    for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {uid} 1"), ("gid_map", f"{group} {gid} 1")):
        write_small(f"/proc/self/{name}", text)


def enter_user_namespace_above(pid: int) -> None:
    """The parent of a process's user namespace."""
    with (
        closing(os.open(f"/proc/{pid}/ns/user", os.O_RDONLY)) as theirs,
        closing(fcntl.ioctl(theirs, _NS_GET_PARENT)) as above,
    ):
        setns(above, CLONE_NEWUSER)


def user_namespace(users: Iterable[IdRange], groups: Iterable[IdRange]) -> int:
    """A user namespace with these maps and no process, to idmap a mount with.

    The child only sleeps, and shares our memory, so nothing is copied. It must be alive, or its files in /proc would be
    those of the host's root.
    """
    stack = ctypes.create_string_buffer(_STACK_BYTES)
    top = ctypes.c_void_p(ctypes.addressof(stack) + _STACK_BYTES)
    pid = checked(libc.clone(libc.sleep, top, CLONE_NEWUSER | CLONE_VM | signal.SIGCHLD, _SLEEP_SECONDS))
    try:
        write_id_maps(pid, users, groups)
        return os.open(f"/proc/{pid}/ns/user", os.O_RDONLY)
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def raise_loopback() -> None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
