"""Reads git's index: gitformat-index(5)."""

import hashlib
import struct
from collections.abc import Iterator, Mapping

LARGEST = 64 << 20

_HEADER = struct.Struct(">4sII")
_MODE = 24
_OWNER = 28
_BEFORE_THE_ID = 40
_EXTENDED = 0x40
_UNREADABLE = (struct.error, IndexError, ValueError)


def _id_size(index: bytes) -> int:
    """With index.skipHash, the checksum at its end is zero."""
    return 32 if index[-32:] in (bytes(32), hashlib.sha256(index[:-32]).digest()) else 20


def _entries(index: bytes, id_size: int) -> Iterator[tuple[int, int]]:
    """Where each begins, and where its name ends."""
    magic, version, count = _HEADER.unpack_from(index)
    if magic != b"DIRC" or version not in (2, 3, 4):
        raise ValueError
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
        yield start, end
        start = following


def entries(index: bytes) -> list[tuple[bytes, int, bytes]]:
    """Each one's path, mode and object. Raises ValueError. In a split index, one that replaces another has no path."""
    id_size = _id_size(index)
    found = []
    path = b""
    try:
        for start, end in _entries(index, id_size):
            flags = start + _BEFORE_THE_ID + id_size
            at = flags + (4 if index[flags] & _EXTENDED else 2)
            dropped = len(path)
            if index[7] == 4:
                dropped = index[at] & 0x7F
                while index[(at := at + 1) - 1] & 0x80:
                    dropped = (dropped + 1) << 7 | index[at] & 0x7F
            path = path[: len(path) - dropped] + index[at : end - 1]
            found.append((path, int.from_bytes(index[start + _MODE : start + _OWNER]), index[flags - id_size : flags]))
    except _UNREADABLE:
        raise ValueError("it is no index of git's") from None
    return found


def staged(index: bytes) -> bytes | None:
    """Each entry's mode, object, flags and name. None if this is no index that we can read.

    Even `git status` writes the index anew, to note the files' times. That changes nothing of this.
    """
    try:
        return b"".join(
            index[start + _MODE : start + _OWNER] + index[start + _BEFORE_THE_ID : end]
            for start, end in _entries(index, _id_size(index))
        )
    except _UNREADABLE:
        return None


def with_owners(index: bytes, owners: Mapping[tuple[int, int], tuple[int, int]]) -> bytes:
    """The same, with another user and group in the entries that have one of these. A damaged one stays as it is."""
    packed = {struct.pack(">II", *old): struct.pack(">II", *new) for old, new in owners.items()}
    id_size = _id_size(index)
    hashed = hashlib.sha256 if id_size == 32 else hashlib.sha1
    body = bytearray(index[:-id_size])
    has_checksum = any(index[-id_size:])
    if has_checksum and hashed(body).digest() != index[-id_size:]:
        return index
    try:
        for start, _ in _entries(index, id_size):
            if new := packed.get(index[start + _OWNER : start + _OWNER + 8]):
                body[start + _OWNER : start + _OWNER + 8] = new
    except _UNREADABLE:
        return index
    return bytes(body) + (hashed(body).digest() if has_checksum else bytes(id_size))
