"""Finds out which system calls a seccomp filter above us refuses, without having the right to make them."""

import ctypes
import errno
import os
import struct
from collections.abc import Sequence

from intentcage.kernel import capability_sets, seccomp
from intentcage.kernel.calls import NUMBERS
from intentcage.kernel.libc import libc

_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_FIRST_ARGUMENT = 16
_TRACE, _ALLOW = 0x7FF00000, 0x7FFF0000
# With no tracer, this gives ENOSYS to each call whose first argument is -1. Another filter's error takes precedence.
_STOP_SHORT = b"".join(
    struct.pack("HBBI", *each)
    for each in (
        (_LOAD, 0, 0, _FIRST_ARGUMENT),
        (_JUMP_IF_EQUAL, 0, 1, 0xFFFFFFFF),
        (_RETURN, 0, 0, _TRACE),
        (_RETURN, 0, 0, _ALLOW),
    )
)


def _error_of(name: str) -> int:
    """No call that we ask about does anything with these arguments."""
    nonsense = [ctypes.c_long(-1)] * 6
    ctypes.set_errno(0)
    if name in NUMBERS:
        libc.syscall(NUMBERS[name], *nonsense)
    else:
        getattr(libc, name)(*nonsense)
    return ctypes.get_errno()


def _refused(names: Sequence[str]) -> list[str]:
    """The kernel says EPERM too, for want of a capability. So the second round keeps the calls from reaching it."""
    absent = {name for name in names if _error_of(name) == errno.ENOSYS}
    capability_sets.drop_capabilities()
    seccomp.load(_STOP_SHORT)
    return [name for name in names if name in absent or _error_of(name) != errno.ENOSYS]


def refused(names: Sequence[str]) -> list[str]:
    """For a process with one thread. It finds none under a filter that kills, or that allows no further filter."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            os.write(writing, " ".join(_refused(names)).encode())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading) as pipe:
        found = pipe.read().split()
    os.waitpid(child, 0)
    return found
