"""The C library, and the one way in which its failures become OSError."""

import ctypes
import os

from intentcage.kernel.calls import NUMBERS

libc = ctypes.CDLL(None, use_errno=True)
libc.syscall.restype = ctypes.c_long

AT_FDCWD = -100
AT_SYMLINK_NOFOLLOW = 0x100
AT_REMOVEDIR = 0x200
AT_EACCESS = 0x200
AT_SYMLINK_FOLLOW = 0x400
AT_EMPTY_PATH = 0x1000
AT_RECURSIVE = 0x8000


def error(code: int) -> OSError:
    return OSError(code, os.strerror(code))


def checked(result: int) -> int:
    if result == -1:
        raise error(ctypes.get_errno())
    return result


def syscall(name: str, *arguments: object) -> int:
    """syscall(2) is variadic, so each integer is widened here: ctypes would pass 32 bits."""
    wide = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    return checked(libc.syscall(NUMBERS[name], *wide))
