"""The calls that the native loop may answer, and which register has which argument."""

import enum
from collections.abc import Mapping
from typing import NamedTuple

from intentcage.policy.rules import Group

_NONE = 255


class _Operation(enum.IntEnum):
    """As in loop.h."""

    OTHER = 0
    OPEN = enum.auto()
    MKDIR = enum.auto()
    UNLINK = enum.auto()
    RMDIR = enum.auto()
    RENAME = enum.auto()
    LINK = enum.auto()
    CHMOD = enum.auto()
    TIMES = enum.auto()
    EXECUTE = enum.auto()
    ACCESS = enum.auto()


class _Row(NamedTuple):
    operation: _Operation
    folder: int = _NONE  # or the descriptor, where there is no path
    path: int = _NONE
    new_folder: int = _NONE
    new_path: int = _NONE
    flags: int = _NONE
    value: int = _NONE  # a mode, or the address of two times


_ROWS = {
    "open": _Row(_Operation.OPEN, path=0, flags=1, value=2),
    "openat": _Row(_Operation.OPEN, 0, 1, flags=2, value=3),
    "mkdir": _Row(_Operation.MKDIR, path=0, value=1),
    "mkdirat": _Row(_Operation.MKDIR, 0, 1, value=2),
    "unlink": _Row(_Operation.UNLINK, path=0),
    "unlinkat": _Row(_Operation.UNLINK, 0, 1, flags=2),
    "rmdir": _Row(_Operation.RMDIR, path=0),
    "rename": _Row(_Operation.RENAME, path=0, new_path=1),
    "renameat": _Row(_Operation.RENAME, 0, 1, 2, 3),
    "renameat2": _Row(_Operation.RENAME, 0, 1, 2, 3, flags=4),
    "link": _Row(_Operation.LINK, path=0, new_path=1),
    "linkat": _Row(_Operation.LINK, 0, 1, 2, 3, flags=4),
    "chmod": _Row(_Operation.CHMOD, path=0, value=1),
    "fchmod": _Row(_Operation.CHMOD, 0, value=1),
    "fchmodat": _Row(_Operation.CHMOD, 0, 1, value=2),
    "fchmodat2": _Row(_Operation.CHMOD, 0, 1, flags=3, value=2),
    "utimensat": _Row(_Operation.TIMES, 0, 1, flags=3, value=2),
    "execve": _Row(_Operation.EXECUTE, path=0),
    "access": _Row(_Operation.ACCESS, path=0),
    "faccessat": _Row(_Operation.ACCESS, 0, 1),
    "faccessat2": _Row(_Operation.ACCESS, 0, 1, flags=3),
}


def rows(trapped: Mapping[int, str], without: frozenset[Group]) -> bytes:
    """In the order of the calls' numbers."""
    size = len(_Row._fields)
    table = bytearray(size * (max(trapped, default=0) + 1))
    for number, name in trapped.items():
        if name in _ROWS and not (name == "execve" and Group.PROGRAMS in without):
            table[number * size : (number + 1) * size] = _ROWS[name]
    return bytes(table)
