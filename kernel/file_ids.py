"""The ids with which one thread makes files: setfsuid(2)."""

import contextlib
import ctypes
import errno
import os
from collections.abc import Iterator

from intentcage.kernel.libc import checked, error, libc

_PR_GET_SECUREBITS, _PR_SET_SECUREBITS = 27, 28
_SECBIT_NO_SETUID_FIXUP = 1 << 2


def _set(uid: int, gid: int) -> None:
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
        _set(uid, gid)
        yield
    finally:
        _set(os.geteuid(), os.getegid())
        checked(libc.prctl(_PR_SET_SECUREBITS, ctypes.c_ulong(bits)))
