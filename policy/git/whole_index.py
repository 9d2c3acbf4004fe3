"""All that git would commit from an index, read strictly, since a command may have written it: gitformat-index(5).

git takes a folder's tree from the index's cache without a look at the entries, and two extensions can have it read the
entries from other places. So an index goes to the host only as `for_the_host` writes it.
"""

import hashlib
import re
import struct
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

Owners = Mapping[tuple[int, int], tuple[int, int]]

_HEADER = struct.Struct(">4sII")
_EXTENSION = struct.Struct(">4sI")
_MODE, _OWNER, _ID = 24, 28, 40  # where they are in an entry
_EXTENDED = 0x4000
_NAME_LENGTH = 0xFFF
_INTENT_TO_ADD = 0x20
_NO_MODE = bytes(4)
_OFFSETS = (b"EOIE", b"IEOT")
_NODE = re.compile(rb"([^\0]*)\0(-?[0-9]{1,9}) ([0-9]{1,9})\n")
_MOST_NAME_BYTES = 128 << 20  # version 4 spells a long name in a few bytes


class Index(NamedTuple):
    """An entry is its mode, its object and its path, joined. One that is only to be added has no mode."""

    id_size: int
    entries: list[bytes]
    starts: list[int]
    end: int
    extensions: dict[bytes, bytes]

    def split(self, entry: bytes) -> tuple[int, bytes, bytes]:
        return int.from_bytes(entry[:4]), entry[4 : 4 + self.id_size], entry[4 + self.id_size :]


def digest(content: bytes | bytearray, id_size: int) -> bytes:
    return (hashlib.sha256 if id_size == 32 else hashlib.sha1)(content).digest()


def _entries(text: bytes, id_size: int) -> tuple[list[bytes], list[int], int]:
    magic, version, count = _HEADER.unpack_from(text)
    if magic != b"DIRC" or version not in (2, 3, 4):
        raise ValueError
    entries = []
    starts = []
    start = _HEADER.size
    path = b""
    spelt = 0
    for _ in range(count):
        starts.append(start)
        at = after_id = start + _ID + id_size
        flags = text[at] << 8 | text[at + 1]
        mode = text[start + _MODE : start + _OWNER]
        id = text[start + _ID : after_id]
        at += 2
        if flags & _EXTENDED:
            mode = _NO_MODE if text[at] & _INTENT_TO_ADD else mode
            at += 2
        if version == 4:
            dropped = text[at] & 0x7F
            while text[at] & 0x80 and dropped <= len(path):
                at += 1
                dropped = (dropped + 1) << 7 | text[at] & 0x7F
            start = text.index(0, at + 1) + 1
            if dropped > len(path) or (spelt := spelt + len(path)) > _MOST_NAME_BYTES:
                raise ValueError
            path = path[: len(path) - dropped] + text[at + 1 : start - 1]
        else:
            path = text[at : text.index(0, at)]
            start += (at + len(path) - start + 8) & ~7
        if flags & _NAME_LENGTH != len(path) and flags & _NAME_LENGTH != min(len(path), _NAME_LENGTH):
            raise ValueError  # git goes by the number
        entries.append(mode + id + path)
    return entries, starts, start


def parse(text: bytes, id_size: int) -> Index:
    """Raises ValueError."""
    extensions = {}
    try:
        entries, starts, end = _entries(text, id_size)
        at = end
        while at < len(text) - id_size:
            name, size = _EXTENSION.unpack_from(text, at)
            at += _EXTENSION.size + size
            if name in extensions or not (name[:1].isupper() or name in (b"link", b"sdir")):
                raise ValueError
            extensions[name] = text[at - size : at]
    except (struct.error, IndexError):
        raise ValueError from None
    if at != len(text) - id_size:
        raise ValueError
    return Index(id_size, entries, starts, end, extensions)


def _ends_with_offsets(body: bytes | bytearray) -> bool:
    """git looks for that extension at a fixed distance from the end, also in the middle of something else."""
    return any(body[-12 - size :].startswith(_EXTENSION.pack(b"EOIE", 4 + size)) for size in (20, 32))


def _bitmap(text: bytes, at: int, most: int) -> tuple[list[int], int]:
    """The bits that are set in an EWAH bitmap, and where it ends."""
    (count,) = struct.unpack_from(">4xI", text, at)
    words = iter(struct.unpack_from(f">{count}Q", text, at + 8))
    bits: list[int] = []
    position = 0
    for marker in words:
        run = 64 * (marker >> 1 & 0xFFFFFFFF)
        if position + run + 64 * (marker >> 33) > most + 64:
            raise ValueError
        bits += range(position, position + run) if marker & 1 else ()
        position += run
        for _ in range(marker >> 33):
            word = next(words)
            bits += (position + bit for bit in range(word.bit_length()) if word >> bit & 1)
            position += 64
    return bits, at + 12 + 8 * count


def all_entries(index: Index, shared: Callable[[bytes], bytes]) -> set[bytes]:
    """With those that a split index has from its `shared` one, which is asked for by its id. Raises ValueError."""
    size = index.id_size
    link = index.extensions.get(b"link", b"")
    if not any(link[:size]):
        return set(index.entries)
    base = parse(text := shared(link[:size]), size)
    if base.extensions or _ends_with_offsets(text[:-size]):
        raise ValueError
    entries = base.entries
    try:
        deleted, at = _bitmap(link, size, len(entries)) if link[size:] else ([], 0)
        replaced = _bitmap(link, at, len(entries))[0] if link[size:] else []
        for position, entry in zip(replaced, index.entries[: len(replaced)], strict=True):
            entries[position] = entry[: 4 + size] + entries[position][4 + size :]
        for position in deleted:
            entries[position] = b""
    except (struct.error, IndexError, StopIteration):
        raise ValueError from None
    return {*entries, *index.entries[len(replaced) :]} - {b""}


def _cached_trees(index: Index) -> Iterator[tuple[bytes, bytes, bytes]]:
    """Each folder's path, its record, and the record which would say that its tree is not known."""
    text = index.extensions.get(b"TREE", b"")
    above: list[tuple[bytes, int]] = []  # the folders that have children to come, and how many
    at = 0
    while at < len(text):
        if not (node := _NODE.match(text, at)) or bool(above) != bool(at):
            raise ValueError
        path = b""
        if above:
            folder, left = above.pop()
            path = folder + node[1] + b"/"
            above += [(folder, left - 1)] if left > 1 else []
        above += [(path, int(node[3]))] if int(node[3]) else []
        if len(path) > 4096:
            raise ValueError
        end = node.end() + (index.id_size if int(node[2]) >= 0 else 0)
        yield path, text[at:end], b"%s\0-1 %s\n" % (node[1], node[3])
        at = end
    if above:
        raise ValueError


def _checked_cache(new: Index, old: Index | None, changed: Collection[bytes]) -> bytes:
    """Only the trees stay that the host had, of folders in which nothing has changed. git makes the others again."""
    stale = set()
    for entry in changed:
        path = new.split(entry)[2]
        while (path := path[: path.rfind(b"/", 0, -1) + 1]) not in stale:
            stale.add(path)
    had = {(path, record) for path, record, _ in _cached_trees(old)} if old else set()
    return b"".join(
        record if (path, record) in had and path not in stale else unknown
        for path, record, unknown in _cached_trees(new)
    )


class Passed(NamedTuple):
    """An index as the host got it."""

    parsed: Index
    text: bytes
    shown: bytes  # with the owners that the sandbox sees


def for_the_host(text: bytes, new: Index, old: Index | None, changed: Collection[bytes], owners: Owners) -> Passed:
    """`changed` are the entries that only one of the two has. `owners` is as in `index.with_owners`."""
    extensions = {name: content for name, content in new.extensions.items() if name not in _OFFSETS}
    if b"TREE" in extensions and (changed or not old or old.extensions.get(b"TREE") != extensions[b"TREE"]):
        extensions[b"TREE"] = _checked_cache(new, old, changed)
    body = bytearray(text[: new.end])
    for name, content in extensions.items():
        body += _EXTENSION.pack(name, len(content)) + content

    def whole() -> bytes:
        return bytes(body) + (digest(body, new.id_size) if any(text[-new.id_size :]) else bytes(new.id_size))

    shown = text if extensions == new.extensions else whole()
    packed = {struct.pack(">II", *shown): struct.pack(">II", *real) for shown, real in owners.items()}
    for start in new.starts if packed else ():
        if real := packed.get(text[start + _OWNER : start + _OWNER + 8]):
            body[start + _OWNER : start + _OWNER + 8] = real
    if _ends_with_offsets(body):
        raise ValueError
    return Passed(new._replace(extensions=extensions), whole() if packed else shown, shown)
