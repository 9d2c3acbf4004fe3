"""Gives a guest FIFOs and named Unix sockets, which qemu refuses to make over 9p.

Each is made in the guest's own /dev/shm, and its name in the sandbox's tree is a link to that. This guards nothing.
"""

import _queue
import contextlib
import ctypes
import errno
import fcntl
import os
import socket
import stat
import struct
from collections.abc import Callable
from typing import NoReturn

from intentcage.inside.vm import link

_BIND, _MKNOD, _MKNODAT, _SECCOMP, _PIDFD_OPEN, _PIDFD_GETFD = 49, 133, 259, 317, 434, 438
_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_CLONE_FS = 0x200
_OWN = b"/dev/shm/.special-"
_X86_64 = 0xC000003E
_FILTER = [
    (0x20, 0, 0, 4),  # load the architecture
    (0x15, 0, 4, _X86_64),
    (0x20, 0, 0, 0),  # load the call's number
    (0x15, 3, 0, _BIND),
    (0x15, 2, 0, _MKNOD),
    (0x15, 1, 0, _MKNODAT),
    (0x06, 0, 0, 0x7FFF0000),  # allow
    (0x06, 0, 0, 0x7FC00000),  # notify
]

_libc = ctypes.CDLL(None, use_errno=True)
_links: dict[bytes, bytes] = {}  # where each leads, by its path in the sandbox


def _own(stack: contextlib.ExitStack, fd: int) -> int:
    if fd < 0:
        raise OSError(ctypes.get_errno(), "")
    stack.callback(os.close, fd)
    return fd


class _Caller:
    def __init__(self, stack: contextlib.ExitStack, proc: int, thread: int) -> None:
        self._stack = stack
        self._folder = _own(stack, os.open(str(thread), os.O_PATH, dir_fd=proc))
        lines = os.read(self._open("status"), 1 << 16).splitlines()
        self._status = {words[0]: words[-1] for words in map(bytes.split, lines)}

    def _open(self, name: str, flags: int = os.O_RDONLY) -> int:
        return _own(self._stack, os.open(name, flags, dir_fd=self._folder))

    def read(self, address: int, size: int) -> bytes:
        return os.pread(self._open("mem"), size, address)

    def bind(self, number: int, path: bytes) -> None:
        process = _own(self._stack, _libc.syscall(_PIDFD_OPEN, int(self._status[b"Tgid:"]), 0))
        address = struct.pack("H", socket.AF_UNIX) + path
        if _libc.bind(_own(self._stack, _libc.syscall(_PIDFD_GETFD, process, number, 0)), address, len(address)):
            raise OSError(ctypes.get_errno(), "")

    def make(self, start: int, path: bytes, mode: int, make: Callable[[bytes], None]) -> bool:
        """False leaves the call to the kernel."""
        os.fchdir(self._open("root", os.O_PATH))
        os.chroot(".")
        os.fchdir(self._open(f"fd/{start}" if start >= 0 and path[:1] != b"/" else "cwd", os.O_PATH))
        above, name = os.path.split(path)
        folder = _own(self._stack, os.open(above or b".", os.O_PATH | os.O_DIRECTORY))
        if not name or os.fstat(folder).st_dev == os.stat("/dev/shm").st_dev:
            return False
        with contextlib.suppress(OSError):  # a guest that was killed has left it
            if (old := os.readlink(name, dir_fd=folder)).startswith(_OWN) and not os.path.exists(old):
                os.unlink(name, dir_fd=folder)
        os.symlink(real := _OWN + os.urandom(8).hex().encode(), name, dir_fd=folder)
        os.fchdir(folder)
        _links[os.path.join(os.getcwdb(), name)] = real
        make(real)
        os.chmod(real, mode & 0o777 & ~int(self._status[b"Umask:"], 8))
        os.chown(real, int(self._status[b"Uid:"]), int(self._status[b"Gid:"]))
        return True


def _perform(caller: _Caller, call: int, arguments: list[int]) -> bool:
    first = ctypes.c_int(arguments[0]).value
    if call == _BIND:
        address = caller.read(arguments[1], min(arguments[2], 110))
        path = address[2:].partition(b"\0")[0] if address[:2] == struct.pack("H", socket.AF_UNIX) else b""
        return bool(path) and caller.make(-1, path, 0o777, lambda real: caller.bind(first, real))
    name, mode = arguments[1:3] if call == _MKNODAT else arguments[:2]
    start = first if call == _MKNODAT else -1
    return stat.S_ISFIFO(mode & 0xFFFF) and caller.make(
        start, caller.read(name, 4096).partition(b"\0")[0], mode, os.mkfifo
    )


def _serve(given: "_queue.SimpleQueue[int]") -> NoReturn:
    _libc.unshare(_CLONE_FS)
    proc = os.open("/proc", os.O_PATH)
    listener = given.get()
    while True:
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:  # the caller has gone
            fcntl.ioctl(listener, _RECEIVE, notice := bytearray(80))
            id, thread, call, *arguments = struct.unpack("QI4xi12x6Q", notice)
            try:
                code, flags = 0, 0 if _perform(_Caller(stack, proc, thread), call, arguments) else _CONTINUE
            except OverflowError:
                code, flags = errno.EFAULT, 0
            except OSError as problem:
                in_use = call == _BIND and problem.errno == errno.EEXIST
                code, flags = errno.EADDRINUSE if in_use else problem.errno or errno.EIO, 0
            fcntl.ioctl(listener, _SEND, bytearray(struct.pack("QqiI", id, 0, -code, flags)))


def provide() -> None:
    """For all that this thread starts from now on."""
    given = _queue.SimpleQueue[int]()
    link.spawn(_serve, given)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in _FILTER))
    listen_and_wait_killably = 8 | 32
    program = struct.pack("HP", len(_FILTER), ctypes.addressof(code))
    if (listener := _libc.syscall(_SECCOMP, 1, listen_and_wait_killably, program)) >= 0:
        given.put(listener)


def remove_links(root: bytes) -> None:
    """They would lead nowhere once the guest has gone."""
    for path, real in list(_links.items()):
        with contextlib.suppress(OSError):
            if os.readlink(root + path) == real:
                os.unlink(root + path)
