"""The format of one step's journal. The file is append-only, so a crash loses at most its last entry.

Each entry is two little-endian 32-bit lengths, a record in msgpack, and that record's payload.
"""

import contextlib
import os
import struct
from collections.abc import Iterator

import msgspec

from intentcage.daemon.stores.history.unprivileged.states import FileState, Identity
from intentcage.daemon.stores.history.unprivileged.worth import Worth
from intentcage.protocol.errors import IntentcageError

FORMAT = 3  # format 1 had no slates, and format 2 none of the records after `Slate`

_LENGTHS = struct.Struct("<II")


class _Versioned(msgspec.Struct, frozen=True):
    format: int


class Header(_Versioned, frozen=True, kw_only=True):
    """The first record."""

    workspace: bytes
    sandbox: str  # an apply or an undo has a random id here
    sandbox_name: str | None = None
    session: str | None = None
    command: str
    lease: str | None = None
    intent: str
    why: str = ""
    argv: list[str] = []
    undoes: list[str] = []  # the names of the steps that this one undoes
    paths: list[bytes] | None = None  # the paths that an undo was limited to
    identity: Identity | None = None  # of the workspace, to recognise it after a rename
    alone: bool = False  # an agent's own write, which does not go with the other steps of its command


class _Record(msgspec.Struct, frozen=True, array_like=True, gc=False):
    pass


class Was(_Record, frozen=True, tag=1):
    """A path's state before the step changes it. Recorded again if another step has changed the path in between."""

    path: bytes
    time: int
    state: FileState | None


class Became(_Record, frozen=True, tag=2):
    path: bytes
    state: FileState | None
    same: bool  # the path is unchanged


class Content(_Record, frozen=True, tag=3):
    """A saved content. Its bytes follow the record, or are in the side file with the number `file`.

    A large content has a side file to itself. Small ones share one, each at its `place`: an offset and a length. If the
    side file is missing, the history had no room for it.
    """

    identity: Identity
    size: int
    modified: int
    digest: bytes
    time: int
    file: int
    worth: Worth = Worth.ORIGINAL
    place: tuple[int, int] | None = None


class Reborn(_Record, frozen=True, tag=4):
    """An undo created the inode `new` to replace `old`, which no longer existed."""

    new: Identity
    old: Identity


class Skipped(_Record, frozen=True, tag=5):
    path: bytes


class Finished(_Record, frozen=True, tag=6):
    """The last record. An undo that was limited to some paths, or left some alone, is not `whole`."""

    whole: bool


class Slate(_Record, frozen=True, tag=7):
    """The step has a slate, whose paths from `offset` on are not in the journal yet. All lie beneath `roots`."""

    roots: list[bytes]
    offset: int


class Outcome(_Record, frozen=True, tag=8):
    """A text as the step left it, which is the base of a three-way merge. Stored like a `Content`."""

    digest: bytes
    file: int
    worth: Worth
    place: tuple[int, int] | None


class Unwritten(_Record, frozen=True, tag=9):
    """The large content with this number was deleted again, since the original file was never overwritten."""

    file: int


class Shared(_Record, frozen=True, tag=10):
    """Another process had the path open for writing at the same time as the step."""

    path: bytes


class Pointed(_Record, frozen=True, tag=11):
    """The refs of one repository that the step updated between `began` and `ended`, each with its old and new value.

    `heads` holds what was checked out in each work tree afterwards.
    """

    common: bytes
    began: int
    ended: int
    moves: dict[bytes, tuple[bytes | None, bytes | None]]
    heads: dict[bytes, bytes]


class AllPointed(_Record, frozen=True, tag=12):
    """The `Pointed` records cover all of the step's ref updates."""


class Retimed(_Record, frozen=True, tag=13):
    """An undo set a file's mtime to `new`, the current time. With this content it originally had `old`."""

    identity: Identity
    new: int
    old: int


class Stayed(_Record, frozen=True, tag=14):
    """The paths that an undo left alone. If `final`, trying again cannot restore more."""

    paths: list[bytes]
    final: bool


Record = (Was | Became | Content | Reborn | Skipped | Finished | Slate) | (
    Outcome | Unwritten | Shared | Pointed | AllPointed | Retimed | Stayed
)

_RECORD = msgspec.msgpack.Decoder(Record)


def entry(record: Header | Record, content: bytes = b"") -> bytes:
    encoded = msgspec.msgpack.encode(record)
    return _LENGTHS.pack(len(encoded), len(content)) + encoded + content


def _entries(fd: int) -> Iterator[tuple[bytes, int, int]]:
    """Each complete record, with the offset and the length of its payload."""
    size = os.fstat(fd).st_size
    offset = 0
    with open(fd, "rb", closefd=False) as file:
        length = -1
        while offset + _LENGTHS.size <= size:
            if length:
                file.seek(offset)
            record_length, length = _LENGTHS.unpack(file.read(_LENGTHS.size).ljust(_LENGTHS.size, b"\0"))
            offset += _LENGTHS.size + record_length + length
            if offset > size or not record_length:  # a power cut can leave zeros at the end
                return
            yield file.read(record_length), offset - length, length


def _damaged(name: str, problem: Exception) -> IntentcageError:
    return IntentcageError(f"the step {name} of the history is damaged ({problem})")


def read_header(fd: int, name: str) -> Header | None:
    """None if the journal's writer died before it wrote the header."""
    for raw, _, _ in _entries(fd):
        try:
            if (found := msgspec.msgpack.decode(raw, type=_Versioned).format) > FORMAT:
                raise IntentcageError(
                    f"the step {name} of the history has format {found}, and this release reads up to {FORMAT}. "
                    "Use a newer one."
                )
            return msgspec.msgpack.decode(raw, type=Header)
        except (msgspec.DecodeError, UnicodeError) as problem:
            raise _damaged(name, problem) from None
    return None


def dropped_entry(name: str, header: Header) -> bytes:
    """The entry in the file `dropped` for an evicted step: its shortened header, and its name."""
    brief = msgspec.structs.replace(header, why="", argv=[word[:80] for word in header.argv[:12]], paths=None)
    return entry(brief, name.encode())


def read_dropped(fd: int) -> Iterator[tuple[str, Header]]:
    for raw, offset, length in _entries(fd):
        with contextlib.suppress(msgspec.DecodeError, UnicodeError):
            yield os.pread(fd, length, offset).decode(), msgspec.msgpack.decode(raw, type=Header)


def read_records(fd: int, name: str) -> Iterator[tuple[Record, int, int]]:
    entries = _entries(fd)
    next(entries, None)
    for raw, offset, length in entries:
        try:
            yield _RECORD.decode(raw), offset, length
        except (msgspec.DecodeError, UnicodeError) as problem:
            raise _damaged(name, problem) from None
