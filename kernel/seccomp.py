"""Loading a filter, and answering the calls that it traps: seccomp(2) and seccomp_unotify(2)."""

import contextlib
import ctypes
import errno
import fcntl
import functools
import os
import select
import struct

from intentcage.kernel.libc import syscall

SET_MODE_FILTER = 1
FLAG_NEW_LISTENER = 1 << 3
ERESTARTSYS = 512  # the kernel turns it into a restart or EINTR, but only for a thread that has a signal pending

_FLAG_WAIT_KILLABLE_RECV = 1 << 5
_FLAG_RESTART_BEFORE_RECV = 1 << 6
_RECV = 0xC0502100
_SEND = 0xC0182101
_ID_VALID = 0x40082102
_ADDFD = 0x40182103
_SET_FLAGS = 0x40082104
_SYNC_WAKE_UP = 1
_CONTINUE = 1
_ADDFD_SETFD = 1
_ADDFD_SEND = 2
_NOTIFICATION = struct.Struct("QI4xi4x8x6Q")
_RESPONSE = struct.Struct("QqiI")
_ADDITION = struct.Struct("QIIII")
_BLANK = bytes(_NOTIFICATION.size)


def load(program: bytes, *, listen: bool = False) -> int:
    """Load compiled BPF. With `listen`, return the notify descriptor."""
    instructions = ctypes.create_string_buffer(program, len(program))
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(instructions))
    flags = FLAG_NEW_LISTENER | _FLAG_WAIT_KILLABLE_RECV if listen else 0
    if listen and restarts_by_itself():
        flags |= _FLAG_RESTART_BEFORE_RECV
    return syscall("seccomp", SET_MODE_FILTER, flags, header)


def probe(more_flags: int = 0) -> None:
    """Raise unless the kernel knows our flags. It checks them before it reads the (missing) program."""
    try:
        syscall("seccomp", SET_MODE_FILTER, FLAG_NEW_LISTENER | _FLAG_WAIT_KILLABLE_RECV | more_flags, None)
    except OSError as problem:
        if problem.errno != errno.EFAULT:
            raise


@functools.cache
def restarts_by_itself() -> bool:
    """Whether the kernel can restart a trapped call that a signal interrupts before it is received (Linux 7.4)."""
    try:
        probe(_FLAG_RESTART_BEFORE_RECV)
    except OSError:
        return False
    return True


class Listener:
    """A notify descriptor. Each answer raises FileNotFoundError when the caller is gone."""

    def __init__(self, fd: int, *, polls_first: bool = True) -> None:
        """Before Linux 6.11 RECV alone would sleep for ever after the last process, so it needs `polls_first`."""
        self.fd = fd
        self._polls_first = polls_first
        self._buffer = bytearray(_NOTIFICATION.size)
        self._poll = select.poll()
        self._poll.register(fd, select.POLLIN)
        with contextlib.suppress(OSError):  # only a matter of speed, and absent before Linux 6.6
            fcntl.ioctl(fd, _SET_FLAGS, _SYNC_WAKE_UP)

    def receive(self) -> tuple[int, ...] | None:
        """The next call as (id, thread, number, six arguments), or None once the last process has gone."""
        polling = self._polls_first
        while not polling or self._poll.poll()[0][1] & select.POLLIN:
            self._buffer[:] = _BLANK
            try:
                fcntl.ioctl(self.fd, _RECV, self._buffer)
            except (FileNotFoundError, InterruptedError):
                polling = True
                continue
            return _NOTIFICATION.unpack_from(self._buffer)
        return None

    def confirm(self, call: int) -> None:
        """Check that the caller still waits, and so that its pid is still its own."""
        fcntl.ioctl(self.fd, _ID_VALID, struct.pack("Q", call))

    def answer(self, call: int, value: int = 0, error: int = 0) -> None:
        fcntl.ioctl(self.fd, _SEND, _RESPONSE.pack(call, value, -error, 0))

    def let_continue(self, call: int) -> None:
        fcntl.ioctl(self.fd, _SEND, _RESPONSE.pack(call, 0, 0, _CONTINUE))

    def inject(self, call: int, fd: int, flags: int, number: int = 0, *, answer: bool) -> int:
        """Copy a descriptor into the caller and return its number there. Of `flags` only O_CLOEXEC counts.

        With no `number` it gets the lowest free one.
        """
        how = (_ADDFD_SEND if answer else 0) | (_ADDFD_SETFD if number else 0)
        addition = _ADDITION.pack(call, how, fd, number, flags & os.O_CLOEXEC)
        return int(fcntl.ioctl(self.fd, _ADDFD, bytearray(addition)))
