"""Remembers, in the user's history, the commits that sandboxes have left in a repository without a check."""

import contextlib
import hashlib
import os
from collections.abc import Collection

from intentcage.daemon.files.findings import Repository
from intentcage.daemon.git import gitdir
from intentcage.kernel.files import read_small

_MOST_NOTED = 20_000


def _name_of(repository: Repository) -> str:
    return "tips-" + hashlib.sha256(repository.folders[0]).hexdigest()[:16]


def _noted(history: int, repository: Repository) -> list[bytes]:
    """Each line is a commit, after `-` if a sandbox has left it, and after `+` if it was a tip before that."""
    with contextlib.suppress(FileNotFoundError):
        return read_small(_name_of(repository), history, _MOST_NOTED * 200).split()
    return []


def trusted(history: int, repository: Repository) -> list[bytes]:
    noted = _noted(history, repository)
    left = {line[1:] for line in noted if line.startswith(b"-")}
    tips = [*repository.tips.split(), *(line[1:] for line in reversed(noted) if line.startswith(b"+"))]
    return [tip for tip in tips if tip not in left]


def note_new(history: int, repository: Repository, vouched_for: Collection[bytes] = ()) -> None:
    """After a lease or an apply has written in its git folder."""
    before = repository.tips.split()
    now = gitdir.tips(repository.folders).split()
    if new := set(now).difference(before, vouched_for):
        noted = _noted(history, repository)
        lines = {b"-" + commit for commit in new} | {b"+" + commit for commit in set(before) - set(now)}
        flags = os.O_WRONLY | os.O_CREAT | (os.O_TRUNC if len(noted) > _MOST_NOTED else os.O_APPEND)
        kept = [b"-" + commit for commit in set(now) if b"-" + commit in noted] if flags & os.O_TRUNC else []
        with open(os.open(_name_of(repository), flags, 0o600, dir_fd=history), "wb") as file:
            file.writelines(line + b"\n" for line in (*kept, *lines.difference(noted)))
