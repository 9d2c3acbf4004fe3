"""Classifies the paths in a git folder: gitrepository-layout(5)."""

import enum
import os
import re
from collections.abc import Callable

from intentcage.daemon.files.tree import lineage


class Part(enum.Enum):
    """Each value is a pattern for paths relative to the git folder. The first match wins."""

    LOCK = rb".*\.lock"
    OBJECT = rb"(?:lfs/)?objects(?:/\w\w(?:/\w+){0,2}|/pack(?:/pack-.*)?|/info(?:/alternates)?)?|lfs|sharedindex\.\w+"
    ABOUT_OBJECTS = rb"(?:objects|lfs)/.*|shallow"  # metadata that describes the current objects
    REFERENCE = rb"HEAD|packed-refs|(?:refs|reftable)(?:/.*)?|logs/refs/stash"
    LOG = rb"logs(?:/.*)?"
    SCRATCH = rb"ORIG_HEAD|FETCH_HEAD|AUTO_MERGE|REBASE_HEAD|\w+_EDITMSG|gc\.\w+|info|info/refs|worktrees|rr-cache.*"
    INDEX = rb"index"
    CONFIG = rb"config"
    OTHER = rb".*"


_PARTS = re.compile(b"(?s)" + b"|".join(b"(?P<%s>%s)" % (part.name.encode(), part.value) for part in Part))

Exists = Callable[[bytes], bool]


def part_of(path: bytes, folder: bytes) -> Part:
    found = _PARTS.fullmatch(path[len(folder) + 1 :])
    return Part[found.lastgroup] if found and found.lastgroup else Part.OTHER


def is_git_folder(folder: bytes, exists: Exists = os.path.lexists) -> bool:
    """Whether git can use `folder`, as a repository's git folder or as a linked work tree's."""
    if not exists(folder + b"/HEAD"):
        return False
    return (exists(folder + b"/objects") and exists(folder + b"/refs")) or exists(folder + b"/commondir")


def common_of(folder: bytes) -> bytes:
    """git's common directory, which holds the objects and the branches."""
    above, name = os.path.split(os.path.dirname(folder))
    return above if name == b"worktrees" and not os.path.isdir(folder + b"/objects") else folder


def nearest(path: bytes) -> bytes:
    """The git folder that the path lies in, if any."""
    return next(
        (each for each in lineage(os.path.dirname(path)) if each.endswith(b"/.git") or is_git_folder(each)), b""
    )
