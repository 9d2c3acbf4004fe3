"""Finds what earlier commits have at one path. It runs with the caller's rights.

A command can write any object under any name, so each one is hashed again. And it can commit anything, so the commits
that sandboxes have left as the tips of branches are noted in the user's history, and do not count as earlier ones.
"""

import collections
import contextlib
import hashlib
import os
import re
import subprocess
from collections.abc import Iterator, Mapping
from typing import IO

from intentcage.broker.messages import Committed
from intentcage.daemon.files import gitdir
from intentcage.daemon.files.findings import Repository
from intentcage.kernel import credentials, landlock
from intentcage.kernel.files import read_small

MOST_COMMITS = 1000

_LARGEST_OBJECT = 16 << 20
_MOST_NOTED = 20_000
_ENVIRONMENT = {"PATH": os.defpath + ":/usr/local/bin", "GIT_NO_LAZY_FETCH": "1", "GIT_CONFIG_NOSYSTEM": "1"}
_GIT = ["git", "--no-replace-objects", "-c", "protocol.allow=never", "cat-file", "--batch"]


def _name_of(repository: Repository) -> str:
    return "tips-" + hashlib.sha256(repository.folders[0]).hexdigest()[:16]


def _noted(history: int, repository: Repository) -> list[bytes]:
    """Each line is a commit, after `-` if a sandbox has left it, and after `+` if it was a tip before that."""
    with contextlib.suppress(FileNotFoundError):
        return read_small(_name_of(repository), history, _MOST_NOTED * 200).split()
    return []


def note_new_tips(history: int, repository: Repository) -> None:
    """After a lease has written in its git folder."""
    before = repository.tips.split()
    now = gitdir.tips(repository.folders).split()
    if new := set(now) - set(before):
        noted = _noted(history, repository)
        lines = {b"-" + commit for commit in new} | {b"+" + commit for commit in set(before) - set(now)}
        flags = os.O_WRONLY | os.O_CREAT | (os.O_TRUNC if len(noted) > _MOST_NOTED else os.O_APPEND)
        kept = [b"-" + commit for commit in set(now) if b"-" + commit in noted] if flags & os.O_TRUNC else []
        with open(os.open(_name_of(repository), flags, 0o600, dir_fd=history), "wb") as file:
            file.writelines(line + b"\n" for line in (*kept, *lines.difference(noted)))


def _confine() -> None:
    """git can then write nothing but /dev/null."""
    credentials.drop_capabilities()
    reachable = [(b"/", landlock.READING), (b"/dev/null", landlock.WRITE_FILE)]
    landlock.restrict_self(landlock.ruleset(reachable, unix_sockets=False))


class _Objects:
    def __init__(self, asking: IO[bytes], answers: IO[bytes]) -> None:
        self._asking = asking
        self._answers = answers
        self._entries: dict[tuple[bytes, bytes], bytes | None] = {}

    def read(self, id: bytes, kind: bytes) -> bytes:
        """Empty unless it is whole and of that kind."""
        self._asking.write(id + b"\n")
        self._asking.flush()
        match self._answers.readline(200).split():
            case [_, found, size] if int(size) <= _LARGEST_OBJECT:
                content = self._answers.read(int(size) + 1)[:-1]
                hashed = hashlib.sha1 if len(id) == 40 else hashlib.sha256
                whole = hashed(b"%s %d\0%s" % (found, len(content), content)).hexdigest().encode() == id
                return content if whole and found == kind else b""
            case [_, b"missing"]:
                return b""
        raise EOFError

    def _entry(self, tree: bytes, name: bytes) -> bytes | None:
        if (tree, name) not in self._entries:
            listing = re.findall(rb"(?s)[0-7]+ ([^\0]+)\0(.{%d})" % (len(tree) // 2), self.read(tree, b"tree"))
            self._entries[tree, name] = next((id.hex().encode() for each, id in listing if each == name), None)
        return self._entries[tree, name]

    def versions(self, tips: list[bytes], path: bytes, most: int) -> Iterator[bytes]:
        waiting = collections.deque(dict.fromkeys(tips))
        seen = set(waiting)
        for _ in range(most):
            if not waiting:
                return
            head = self.read(waiting.popleft(), b"commit").partition(b"\n\n")[0]
            parents = [each for each in re.findall(rb"(?m)^parent ([0-9a-f]+)$", head) if each not in seen]
            seen.update(parents)
            waiting += parents
            found = (tree := re.match(rb"tree ([0-9a-f]+)", head)) and tree[1]
            for name in path.split(b"/"):
                found = found and self._entry(found, name)
            if found:
                yield bytes.fromhex(found.decode())


def find(history: int, repositories: Mapping[bytes, Repository], tree: bytes, path: bytes) -> Committed:
    """`path` lies in the work tree `tree`. One that is new was cloned or linked from one of the others."""
    earlier: set[bytes] = set()
    checked_out: list[bytes] = []
    inner = path[len(tree) + 1 :]
    for repository in [repositories[tree]] if tree in repositories else repositories.values():
        noted = _noted(history, repository)
        left = {line[1:] for line in noted if line.startswith(b"-")}
        tips = [*repository.tips.split(), *(line[1:] for line in reversed(noted) if line.startswith(b"+"))]
        env = {**_ENVIRONMENT, "GIT_DIR": os.fsdecode(repository.folders[0])}
        pipes = subprocess.PIPE, subprocess.PIPE, subprocess.DEVNULL
        with (
            contextlib.suppress(OSError, EOFError),
            subprocess.Popen(_GIT, -1, None, *pipes, preexec_fn=_confine, env=env, cwd="/") as git,
        ):
            assert git.stdin and git.stdout
            objects = _Objects(git.stdin, git.stdout)
            checked_out += objects.versions(tips[:1], inner, 1) if tree in repositories else ()
            earlier.update(objects.versions([tip for tip in tips if tip not in left], inner, MOST_COMMITS))
    return Committed(path, checked_out, sorted(earlier))
