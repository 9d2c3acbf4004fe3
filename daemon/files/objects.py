"""Reads git's objects. A command can write any object under any name, so each one is hashed again."""

import contextlib
import functools
import hashlib
import os
import re
import subprocess
from collections.abc import Iterator
from typing import IO, NamedTuple

from intentcage.kernel import credentials, landlock

_LARGEST = 16 << 20
_DEEPEST_TAG = 8
_ENVIRONMENT = {"PATH": os.defpath + ":/usr/local/bin", "GIT_NO_LAZY_FETCH": "1", "GIT_CONFIG_NOSYSTEM": "1"}
_GIT = ["git", "--no-replace-objects", "-c", "protocol.allow=never", "cat-file", "--batch"]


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

    def _entries(self, tree: bytes) -> list[TreeEntry]:
        kind, content = self._read(tree)
        found = re.findall(rb"(?s)([0-7]+) ([^\0]+)\0(.{%d})" % (len(tree) // 2), content)
        if kind != b"tree" or sum(len(part) for each in found for part in each) + 2 * len(found) != len(content):
            raise Unreadable
        return [TreeEntry(int(mode, 8), name, id.hex().encode()) for mode, name, id in found]

    def _entry(self, tree: bytes, name: bytes) -> TreeEntry | None:
        return next((each for each in self.entries(tree) if each.name == name), None)


def _confine() -> None:
    """git can then write nothing but /dev/null."""
    credentials.drop_capabilities()
    reachable = [(b"/", landlock.READING), (b"/dev/null", landlock.WRITE_FILE)]
    landlock.restrict_self(landlock.ruleset(reachable, unix_sockets=False))


@contextlib.contextmanager
def objects_of(folder: bytes) -> Iterator[Objects]:
    """Raises OSError or EOFError if git cannot read the repository."""
    env = {**_ENVIRONMENT, "GIT_DIR": os.fsdecode(folder)}
    pipes = subprocess.PIPE, subprocess.PIPE, subprocess.DEVNULL
    with subprocess.Popen(_GIT, -1, None, *pipes, preexec_fn=_confine, env=env, cwd="/") as git:
        assert git.stdin and git.stdout
        yield Objects(git.stdin, git.stdout)
