"""A step's slate: a file beside its journal, to which the broker's native loop adds each name that it is about to make.

So the broker does not wait for the keeper, and the names still outlast the death of both. The keeper copies them into
the journal. Each entry is a time in nanoseconds, a length and a path, as broker/native/history.c writes them.
"""

import os
import struct
from collections.abc import Sequence

from intentcage.policy.patterns import is_under

ENDING = ".new"
ROOM = 1 << 16  # what the broker may write before it asks again

_HEAD = struct.Struct("=qH")

NewName = tuple[int, bytes]


def read(fd: int, offset: int, roots: Sequence[bytes]) -> tuple[list[NewName], int]:
    """The whole entries of one `ROOM` from there, and where they end. A broker is not trusted beyond its lease."""
    raw = os.pread(fd, ROOM, offset)
    found = []
    at = 0
    while at + _HEAD.size <= len(raw):
        time, length = _HEAD.unpack_from(raw, at)
        if not length or at + _HEAD.size + length > len(raw):
            break
        at += _HEAD.size + length
        path = raw[at - length : at]
        if b"\0" not in path and os.path.normpath(path) == path and any(is_under(path, root) for root in roots):
            found.append((time, path))
    return found, offset + at
