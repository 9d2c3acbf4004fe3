"""Reads git's objects. A command can write any object under any name, so each one is hashed again."""

import contextlib
import functools
import hashlib
import re
from collections.abc import Iterator
from typing import IO, NamedTuple

from intentcage.daemon.git import confined_git

_LARGEST = 16 << 20
_DEEPEST_TAG = 8


class Unreadable(Exception):
    """An object is missing, too large, or not what its name says."""


class Commit(NamedTuple):
    id: bytes
    tree: bytes
    parents: list[bytes]


class TreeEntry(NamedTuple):
    mode: int
    name: bytes
    id: bytes


class Objects:
    """Ids are in hexadecimal."""

    def __init__(self, asking: IO[bytes], answers: IO[bytes]) -> None:
        self._asking = asking
        self._answers = answers
        self.entries = functools.lru_cache(256)(self._entries)
        self.entry = functools.cache(self._entry)

    def _read(self, id: bytes) -> tuple[bytes, bytes]:
        self._asking.write(id + b"\n")
        self._asking.flush()
        match self._answers.readline(200).split():
            case [_, kind, size] if int(size) <= _LARGEST:
                content = self._answers.read(int(size) + 1)[:-1]
                hashed = hashlib.sha1 if len(id) == 40 else hashlib.sha256
                if hashed(b"%s %d\0%s" % (kind, len(content), content)).hexdigest().encode() == id:
                    return kind, content
                raise Unreadable
            case [_, b"missing"]:
                raise Unreadable
        raise EOFError

    def commit(self, id: bytes) -> Commit | None:
        """Through any tags. None if they lead to something else."""
        for _ in range(_DEEPEST_TAG):
            kind, content = self._read(id)
            if kind not in (b"commit", b"tag"):
                return None
            if not (first := re.match(rb"(?:tree|object) ([0-9a-f]+)\n((?:parent \w+\n)*)", content)):
                break
            if kind == b"commit":
                return Commit(id, first[1], first[2].lower().split()[1::2])
            id = first[1]
        raise Unreadable

    def blob(self, id: bytes) -> bytes:
        kind, content = self._read(id)
        if kind != b"blob":
            raise Unreadable
        return content

    def _entries(self, tree: bytes) -> list[TreeEntry]:
        kind, content = self._read(tree)
        found = re.findall(rb"(?s)([0-7]+) ([^\0]+)\0(.{%d})" % (len(tree) // 2), content)
        if kind != b"tree" or sum(len(part) for each in found for part in each) + 2 * len(found) != len(content):
            raise Unreadable
        return [TreeEntry(int(mode, 8), name, id.hex().encode()) for mode, name, id in found]

    def _entry(self, tree: bytes, name: bytes) -> TreeEntry | None:
        return next((each for each in self.entries(tree) if each.name == name), None)


@contextlib.contextmanager
def objects_of(folder: bytes) -> Iterator[Objects]:
    """Raises OSError or EOFError if git cannot read the repository."""
    with confined_git.start(folder, "cat-file", "--batch") as git:
        assert git.stdin and git.stdout
        yield Objects(git.stdin, git.stdout)
