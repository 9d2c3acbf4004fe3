"""Reads one table of a repository that keeps its references in reftables: Documentation/technical/reftable in git."""

import zlib
from collections.abc import Iterator

LARGEST = 64 << 20

FOOTER = 44  # after a copy of the header
REFERENCES, OBJECTS, LOGS, INDEX = b"r", b"o", b"g", b"i"

_BLOCK_HEADER = 4
_RESTART = 3
_LONGEST_KEY = 8192
_DELETED, _ONE_ID, _TWO_IDS, _SYMBOLIC = range(4)


class Block:
    """Whoever takes a key must read its value before the next. `start` and `end` are places in the table."""

    def __init__(self, kind: bytes, start: int, end: int, skipped: int, body: bytes, id_size: int) -> None:
        self.kind = kind
        self.start = start
        self.end = end
        length = len(body) - 2 - _RESTART * int.from_bytes(body[-2:])
        if length <= 0:
            raise ValueError("a block has no records")
        self._records = body[:length]
        offsets = (body[at : at + _RESTART] for at in range(length, len(body) - 2, _RESTART))
        self._restarts = [int.from_bytes(offset) - skipped for offset in offsets]
        self._id_size = id_size
        self._at = 0

    def take(self, length: int) -> bytes:
        self._at += length
        if self._at > len(self._records):
            raise ValueError("a record passes the end of its block")
        return self._records[self._at - length : self._at]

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

    def _keys(self) -> Iterator[tuple[bytes, int]]:
        """Each with the type of its value. git seeks by the restarts, so each must be where a whole key begins."""
        key = b""
        restarts = self._restarts[::-1]
        if restarts[-1:] != [0]:
            raise ValueError("a block does not begin with a restart")
        while self._at < len(self._records):
            if restarts and restarts[-1] == self._at:
                restarts.pop()
                key = b""
            shared = self.number()
            length, kind = divmod(self.number(), 8)
            if shared > len(key):
                raise ValueError("a key shares more than the one before it has")
            if shared + length > _LONGEST_KEY:
                raise ValueError("a key is too long")
            key = key[:shared] + self.take(length)
            yield key, kind
        if restarts:
            raise ValueError("a restart is not at a record")

    def references(self) -> Iterator[tuple[bytes, bytes | None, list[bytes]]]:
        """Each name with its value, and the ids in it."""
        for name, kind in self._keys():
            self.number()
            if kind > _SYMBOLIC:
                raise ValueError("a reference is damaged")
            ids = [self.id() for _ in range(kind)] if kind in (_ONE_ID, _TWO_IDS) else []
            value = b"ref: " + self.text() if kind == _SYMBOLIC else next(iter(ids), None)
            if b"\0" in name + (value or b""):
                raise ValueError("git would read a name only up to its NUL")
            yield name, value, ids

    def logs(self) -> Iterator[tuple[bytes, tuple[bytes, bytes] | None]]:
        """A key is a name, a NUL and the inverted number of the update."""
        for key, kind in self._keys():
            if kind > _ONE_ID or len(key) < 10 or key.find(b"\0") != len(key) - 9:
                raise ValueError("a log is damaged")
            entry = None
            if kind != _DELETED:
                _, new = self.id(), self.id()
                _ = self.text(), self.text(), self.number(), self.take(2)  # who, and when
                entry = new, self.text().rstrip(b"\n")
            yield key, entry

    def objects(self) -> Iterator[tuple[bytes, list[int]]]:
        """The start of each id, with the blocks whose references have it."""
        for key, count in self._keys():
            places: list[int] = []
            for _ in range(count or self.number()):
                places.append(self.number() + (places[-1] if places else 0))
            yield key, places

    def index(self) -> Iterator[tuple[bytes, int]]:
        """Each block's last key, and its start."""
        return ((key, self.number()) for key, _ in self._keys())


def header_of(table: bytes) -> bytes:
    header = table[: {b"REFT\1": 24, b"REFT\2": 28}.get(table[:5], 0)]
    if not header or len(table) < 2 * len(header) + FOOTER or not table[:-FOOTER].endswith(header):
        raise ValueError("it is no reftable")
    return header


def blocks(table: bytes, *, with_logs: bool = True) -> Iterator[Block]:
    header = header_of(table)
    id_size = 32 if header[24:] == b"s256" else 20
    end = len(table) - FOOTER - len(header)
    start = 0  # the first block's length counts the file's header
    at = len(header)
    inflated = 0
    while at < end:
        kind = table[at : at + 1]
        skipped = at + _BLOCK_HEADER - start
        length = int.from_bytes(table[at + 1 : at + _BLOCK_HEADER]) - skipped
        at += _BLOCK_HEADER
        if length < 2 or kind not in (REFERENCES, OBJECTS, LOGS, INDEX):
            raise ValueError("a block is damaged")
        if kind != LOGS:
            body = table[at : at + length]
            at += length
        elif not with_logs:  # they come last
            return
        else:
            stream = zlib.decompressobj()
            packed = table[at : at + 2 * length + 64]
            try:
                body = stream.decompress(packed, length + 1)
            except zlib.error as problem:
                raise ValueError(problem) from None
            at += len(packed) - len(stream.unused_data)
            if not stream.eof or (inflated := inflated + length) > 4 * LARGEST:
                raise ValueError("a log is damaged or too large")
        if at > end or len(body) != length:
            raise ValueError("a block is not as long as it says")
        yield Block(kind, start, at, skipped, body, id_size)
        while at < end and not table[at]:
            at += 1
        start = at


def references(table: bytes) -> dict[bytes, bytes | None]:
    """By name: an id in hexadecimal, `ref: ` and a name, or None for a deletion. Raises ValueError."""
    found = (block for block in blocks(table, with_logs=False) if block.kind == REFERENCES)
    return {name: value for block in found for name, value, _ in block.references()}


def log(table: bytes, name: bytes) -> dict[int, tuple[bytes, bytes] | None]:
    """One reference's log, by the number of the update: the new id and the message, or None for a deletion."""
    entries = (each for block in blocks(table) if block.kind == LOGS for each in block.logs())
    return {2**64 - 1 - int.from_bytes(key[-8:]): entry for key, entry in entries if key[:-9] == name}
