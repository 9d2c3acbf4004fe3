"""Reads a repository's references from its files, in either of git's formats. Starting git would take far longer."""

import contextlib
import functools
import os
import re
import stat
from collections.abc import Iterator, Sequence

from intentcage.daemon.files import copies
from intentcage.kernel.files import read_small
from intentcage.policy.git import reftable

STASH = b"refs/stash"

_MOST_LOOSE = 100_000
_TRIES = 5
_ID = rb"[0-9a-f]{40}(?:[0-9a-f]{24})?"
_VALUE = re.compile(rb"(%s|ref: [^\s\0]+)\s*" % _ID)
_PACKED = re.compile(rb"(?m)^(%s) (refs/[^\s\0]+)$" % _ID)
_LOGGED = re.compile(rb"(?m)^%s (%s) [^\t\n]*\t?(.*)$" % (_ID, _ID))


def _content(path: bytes) -> bytes:
    if not stat.S_ISREG((status := os.stat(path)).st_mode):
        raise FileNotFoundError
    if status.st_size > reftable.LARGEST:
        raise ValueError("a file of references is too large")
    return read_small(path, limit=status.st_size + 4096)


def _text(path: bytes) -> bytes:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return _content(path)
    return b""


@functools.lru_cache(2)
def _unpacked(path: bytes, _version: object) -> dict[bytes, bytes]:
    return {name: id for id, name in _PACKED.findall(_text(path))}


class Store:
    """The references of one git folder. A value is an id, or `ref: ` and a name. Raises OSError or ValueError.

    It reads the tables once, so it is for one moment.
    """

    def __init__(self, folder: bytes) -> None:
        self._folder = folder
        self._has_tables = os.path.exists(folder + b"/reftable/tables.list")

    def _tables(self) -> list[bytes]:
        """Oldest first. git may be joining them."""
        for _ in range(_TRIES):
            with contextlib.suppress(FileNotFoundError):
                names = _content(self._folder + b"/reftable/tables.list").split()
                return [_content(self._folder + b"/reftable/" + os.path.basename(name)) for name in names]
        raise ValueError("a table of references is missing")

    @functools.cached_property
    def _in_tables(self) -> dict[bytes, bytes]:
        found = {name: value for table in self._tables() for name, value in reftable.references(table).items()}
        return {name: value for name, value in found.items() if value}

    def _loose(self, name: bytes) -> bytes | None:
        found = _VALUE.fullmatch(_text(self._folder + b"/" + name))
        return found[1] if found else None

    def _loose_names(self) -> Iterator[bytes]:
        yield b"HEAD"
        count = 0
        for above, _, names in os.walk(self._folder + b"/refs"):
            if (count := count + len(names)) > _MOST_LOOSE:
                raise ValueError("there are too many references")
            yield from (above[len(self._folder) + 1 :] + b"/" + name for name in names if not name.endswith(b".lock"))

    def packed(self) -> dict[bytes, bytes]:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return _unpacked(path := self._folder + b"/packed-refs", copies.version(os.stat(path)))
        return {}

    def all(self) -> dict[bytes, bytes]:
        if self._has_tables:
            return self._in_tables
        loose = {name: value for name in self._loose_names() if (value := self._loose(name))}
        return self.packed() | loose  # in this order, since git packs a reference before it removes its file

    def get(self, name: bytes) -> bytes | None:
        return self._in_tables.get(name) if self._has_tables else self._loose(name) or self.packed().get(name)

    def stashes(self) -> list[tuple[bytes, bytes]]:
        """Each one's commit and message, oldest first."""
        if not self._has_tables:
            return _LOGGED.findall(_text(self._folder + b"/logs/" + STASH))
        found = {number: entry for table in self._tables() for number, entry in reftable.log(table, STASH).items()}
        return [entry for _, entry in sorted(found.items()) if entry and entry[0].strip(b"0")]


def read(folders: Sequence[bytes]) -> dict[bytes, bytes]:
    """As the work tree sees them whose own git folder is the last."""
    return {name: value for folder in folders for name, value in Store(folder).all().items()}
