"""The calls that the native loop may answer, and which register has which argument."""

from collections.abc import Mapping
from typing import NamedTuple

from intentcage.broker.native import _loop
from intentcage.policy.rules import Group

_NONE = 255


class _Row(NamedTuple):
    operation: int
    folder: int = _NONE  # or the descriptor, where there is no path
    path: int = _NONE
    new_folder: int = _NONE
    new_path: int = _NONE
    flags: int = _NONE
    value: int = _NONE  # a mode, or the address of two times


_ROWS = {
    "open": _Row(_loop.OPEN, path=0, flags=1, value=2),
    "openat": _Row(_loop.OPEN, 0, 1, flags=2, value=3),
    "mkdir": _Row(_loop.MKDIR, path=0, value=1),
    "mkdirat": _Row(_loop.MKDIR, 0, 1, value=2),
    "unlink": _Row(_loop.UNLINK, path=0),
    "unlinkat": _Row(_loop.UNLINK, 0, 1, flags=2),
    "rmdir": _Row(_loop.RMDIR, path=0),
    "rename": _Row(_loop.RENAME, path=0, new_path=1),
    "renameat": _Row(_loop.RENAME, 0, 1, 2, 3),
    "renameat2": _Row(_loop.RENAME, 0, 1, 2, 3, flags=4),
    "link": _Row(_loop.LINK, path=0, new_path=1),
    "linkat": _Row(_loop.LINK, 0, 1, 2, 3, flags=4),
    "chmod": _Row(_loop.CHMOD, path=0, value=1),
    "fchmod": _Row(_loop.CHMOD, 0, value=1),
    "fchmodat": _Row(_loop.CHMOD, 0, 1, value=2),
    "fchmodat2": _Row(_loop.CHMOD, 0, 1, flags=3, value=2),
    "utimensat": _Row(_loop.TIMES, 0, 1, flags=3, value=2),
    "execve": _Row(_loop.EXECUTE, path=0),
    "stat": _Row(_loop.STATUS, path=0),
    "lstat": _Row(_loop.STATUS, path=0),
    "fstat": _Row(_loop.STATUS, 0),
    "newfstatat": _Row(_loop.STATUS, 0, 1),
    "statx": _Row(_loop.STATUS, 0, 1),
    **dict.fromkeys(("getuid", "geteuid", "getgid", "getegid", "getresuid", "getresgid"), _Row(_loop.OWN_IDS)),
    "access": _Row(_loop.ACCESS, path=0),
    "faccessat": _Row(_loop.ACCESS, 0, 1),
    "faccessat2": _Row(_loop.ACCESS, 0, 1, flags=3),
}


def rows(trapped: Mapping[int, str], without: frozenset[Group]) -> bytes:
    """In the order of the calls' numbers."""
    size = len(_Row._fields)
    table = bytearray(size * (max(trapped, default=0) + 1))
    for number, name in trapped.items():
        if name in _ROWS and not (name == "execve" and Group.PROGRAMS in without):
            table[number * size : (number + 1) * size] = _ROWS[name]
    return bytes(table)
