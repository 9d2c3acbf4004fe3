"""Reads one table of a repository that keeps its references in reftables: Documentation/technical/reftable in git."""

import zlib
from collections.abc import Iterator

LARGEST = 64 << 20

_FOOTER = 44  # after a copy of the header
_BLOCK_HEADER = 4
_RESTART = 3
_DELETED, _ONE_ID, _TWO_IDS, _SYMBOLIC = range(4)


class _Records:
    """Those of one block. Whoever takes a key must read its value before the next."""

    def __init__(self, block: bytes, id_size: int) -> None:
        self._block = block[: -2 - _RESTART * int.from_bytes(block[-2:])]
        self._id_size = id_size
        self._at = 0

    def take(self, length: int) -> bytes:
        self._at += length
        if self._at > len(self._block):
            raise ValueError("a record passes the end of its block")
        return self._block[self._at - length : self._at]

    def number(self) -> int:
        value = -1
        for _ in range(10):
            (byte,) = self.take(1)
            value = (value + 1) << 7 | byte & 0x7F
            if byte < 0x80:
                return value
        raise ValueError("a number is too long")

    def text(self) -> bytes:
        return self.take(self.number())

    def id(self) -> bytes:
        return self.take(self._id_size).hex().encode()

    def keys(self) -> Iterator[tuple[bytes, int]]:
        """Each with the type of its value."""
        key = b""
        while self._at < len(self._block):
            shared = self.number()
            length, kind = divmod(self.number(), 8)
            key = key[:shared] + self.take(length)
            yield key, kind


def _blocks(table: bytes, wanted: bytes) -> Iterator[_Records]:
    header = {b"REFT\1": 24, b"REFT\2": 28}.get(table[:5])
    if header is None or not table[-_FOOTER - header :].startswith(table[:header]):
        raise ValueError("it is no reftable")
    id_size = 32 if table[24:header] == b"s256" else 20
    end = len(table) - _FOOTER - header
    start = 0  # the first block's length counts the file's header
    at = header
    inflated = 0
    while at < end:
        kind = table[at : at + 1]
        length = start + int.from_bytes(table[at + 1 : at + _BLOCK_HEADER]) - at - _BLOCK_HEADER
        at += _BLOCK_HEADER
        if length < 2 or kind not in b"riog":
            raise ValueError("a block is damaged")
        if kind != b"g":
            block = table[at : at + length]
            at += length
        elif wanted != b"g":  # the logs come last
            return
        else:
            stream = zlib.decompressobj()
            packed = table[at : at + 2 * length + 64]
            try:
                block = stream.decompress(packed, length + 1)
            except zlib.error as problem:
                raise ValueError(problem) from None
            at += len(packed) - len(stream.unused_data)
            if not stream.eof or (inflated := inflated + length) > 4 * LARGEST:
                raise ValueError("a log is damaged or too large")
        if kind == wanted:
            yield _Records(block, id_size)
        while at < end and not table[at]:
            at += 1
        start = at


def references(table: bytes) -> dict[bytes, bytes | None]:
    """By name: an id in hexadecimal, `ref: ` and a name, or None for a deletion. Raises ValueError."""
    found: dict[bytes, bytes | None] = {}
    for records in _blocks(table, b"r"):
        for name, kind in records.keys():  # noqa: SIM118
            records.number()
            if kind > _SYMBOLIC or name in found:
                raise ValueError("a reference is damaged")
            if kind == _SYMBOLIC:
                found[name] = b"ref: " + records.text()
            else:
                found[name] = None if kind == _DELETED else records.id()
            if kind == _TWO_IDS:
                records.id()
    return found


def log(table: bytes, name: bytes) -> dict[int, tuple[bytes, bytes] | None]:
    """One reference's log, by the number of the update: the new id and the message, or None for a deletion."""
    found: dict[int, tuple[bytes, bytes] | None] = {}
    for records in _blocks(table, b"g"):
        for key, kind in records.keys():  # noqa: SIM118
            entry = None
            if kind != _DELETED:
                _, new = records.id(), records.id()
                _ = records.text(), records.text(), records.number(), records.take(2)  # who, and when
                entry = new, records.text().rstrip(b"\n")
            if key[:-9] == name:
                found[2**64 - 1 - int.from_bytes(key[-8:])] = entry
    return found
