"""A step's slate: a file beside its journal, to which the native loop appends each path that it is about to create.

So the broker need not wait for the keeper, and the paths survive a crash of both. The keeper copies them into the
journal. Each entry is a time in nanoseconds, a length and a path, as broker/native/history.c writes them.
"""

import os
import struct
from collections.abc import Sequence

from intentcage.policy.patterns import is_under

ENDING = ".new"
ROOM = 1 << 16  # bytes that the broker may write before it asks again

_HEAD = struct.Struct("=qH")

NewName = tuple[int, bytes]


def read(fd: int, offset: int, roots: Sequence[bytes]) -> tuple[list[NewName], int]:
    """The complete entries within `ROOM` bytes of `offset`, and the offset after them.

    Paths outside `roots` are ignored, since a broker is not trusted beyond its lease.
    """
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
