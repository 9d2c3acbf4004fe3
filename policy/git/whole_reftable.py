"""Checks that git finds the same records in a reftable as one who reads it from start to end.

git seeks instead: by the footer, the indexes, the size of a block and the order of the keys.
"""

import collections
import itertools
import re
import struct
import zlib

from intentcage.policy.git import reftable
from intentcage.policy.git.reftable import INDEX, LOGS, OBJECTS, REFERENCES, Block

_FOOTER = struct.Struct(">5QI")
_SECTIONS = re.compile(rb"(r+i*)?((?<=[ri])o+i*)?(g+i*)?")
_ID_LENGTH_BITS = 5


def _expect(holds: bool, otherwise: str) -> None:
    if not holds:
        raise ValueError(otherwise)


def _check_spacing(table: bytes, blocks: list[Block]) -> None:
    """If a NUL follows a block that is no log, git goes on at the table's block size from its start."""
    size = int.from_bytes(table[5:8])
    for block, following in itertools.zip_longest(blocks, blocks[1:]):
        is_padded = bool(size) and block.kind != LOGS
        _expect(not is_padded or block.end <= block.start + size, "a block is larger than the table allows")
        if following:
            found_at = block.start + size if is_padded and not table[block.end] else block.end
            _expect(following.start == found_at, "a block is not where git would look for it")


def _top_of_index(blocks: list[Block], keys: list[list[bytes]]) -> int:
    """Of a section, whose first blocks have these keys. Each level must list all blocks of the one before it."""
    _expect(all(a < b for a, b in itertools.pairwise(itertools.chain(*keys))), "the keys are not in order")
    level = [(some[-1], block.start) for block, some in zip(blocks, keys, strict=False)]
    waiting = collections.deque(blocks[len(keys) :])
    top = 0
    while waiting:
        top = waiting[0].start
        listed: list[tuple[bytes, int]] = []
        above = []
        while waiting and len(listed) < len(level):
            block = waiting.popleft()
            listed += block.index()
            above.append((listed[-1][0], block.start))
        _expect(listed == level, "an index does not agree with its blocks")
        level = above
    return top


def _keys_of_objects(blocks: list[Block], ids: list[tuple[bytes, int]], length: int) -> list[list[bytes]]:
    """`ids` has each id with the block that names it. A record with no blocks has git search them all."""
    expected = collections.defaultdict[bytes, dict[int, None]](dict)
    for id, start in ids if blocks else ():
        expected[bytes.fromhex(id.decode())[:length]][start] = None
    found = [list(block.objects()) for block in blocks if block.kind == OBJECTS]
    for key, places in itertools.chain(*found):
        _expect(key in expected and places in (list(expected.pop(key)), []), "an object has other references")
    _expect(not expected, "an object is left out")
    return [[key for key, _ in some] for some in found]


def check(table: bytes) -> None:
    """Raises ValueError."""
    header = reftable.header_of(table)
    *said, checksum = _FOOTER.unpack(table[-_FOOTER.size :])
    _expect(header[24:] in (b"", b"sha1", b"s256"), "its hash is unknown")
    _expect(checksum == zlib.crc32(table[-_FOOTER.size - len(header) : -4]), "its footer is damaged")
    blocks = list(reftable.blocks(table))
    _check_spacing(table, blocks)
    if not (sections := _SECTIONS.fullmatch(b"".join(block.kind for block in blocks))):
        raise ValueError("its sections are not in order")
    references, objects, logs = (blocks[slice(*sections.span(number))] for number in (1, 2, 3))
    names = []
    ids = []
    for block in references:
        if block.kind == REFERENCES:
            records = list(block.references())
            names.append([name for name, _, _ in records])
            ids += [(id, block.start) for _, _, some in records for id in some]
    said[1], id_length = divmod(said[1], 1 << _ID_LENGTH_BITS)
    found = [
        _top_of_index(references, names),
        objects[0].start if objects else 0,
        _top_of_index(objects, _keys_of_objects(objects, ids, id_length)),
        logs[0].start if logs else 0,
        _top_of_index(logs, [[key for key, _ in block.logs()] for block in logs if block.kind != INDEX]),
    ]
    _expect(said == found, "its footer does not agree with its blocks")
