"""What git's index says is staged: gitformat-index(5).

Even `git status` writes the index anew, to note the files' times. That is no later work which an undo would destroy.
"""

import hashlib
import struct

LARGEST = 64 << 20

_HEADER = struct.Struct(">4sII")
_MODE = slice(24, 28)
_BEFORE_THE_ID = 40
_EXTENDED = 0x40


def staged(index: bytes) -> bytes | None:
    """Each entry's mode, object, flags and name, without its times. None if this is no index that we can read."""
    try:
        magic, version, count = _HEADER.unpack_from(index)
        if magic != b"DIRC" or version not in (2, 3, 4):
            return None
        id_size = 32 if hashlib.sha256(index[:-32]).digest() == index[-32:] else 20
        entries: list[bytes] = []
        start = _HEADER.size
        for _ in range(count):
            flags = start + _BEFORE_THE_ID + id_size
            name = flags + (4 if index[flags] & _EXTENDED else 2)
            if version == 4:  # a number says how much of the last name goes, and there is no padding
                while index[name] & 0x80:
                    name += 1
                end = following = index.index(0, name + 1) + 1
            else:
                end = index.index(0, name) + 1
                following = start + (end - start + 7) // 8 * 8
            entries += index[start : start + _BEFORE_THE_ID][_MODE], index[start + _BEFORE_THE_ID : end]
            start = following
    except (struct.error, IndexError, ValueError):
        return None
    return b"".join(entries)
