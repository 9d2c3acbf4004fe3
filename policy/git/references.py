"""The files of a git folder that say what the host's git will commit, check out or run: gitrepository-layout(5)."""

import re
from typing import NamedTuple

from intentcage.policy.places import Places

PACKED = b"packed-refs"
STASH = b"refs/stash"
STASHES = b"logs/refs/stash"
TABLES = b"reftable/tables.list"

_REFERENCE = rb"HEAD|refs|refs/stash|refs/(?:heads|tags|replace)(?:/.*(?<!\.lock))?"
_TABLE = rb"[\w-]+\.(?:ref|log)"
# Each work tree has these for itself. A folder on the way counts too, since it could be moved there.
_OF_A_WORK_TREE = (
    rb"HEAD|index|sharedindex\.[^/]*|rebase-merge(?:/git-rebase-todo|/strategy)?|sequencer(?:/opts)?"
    rb"|reftable(?:/tables\.list|/%s)?" % _TABLE
)
_SHARED = rb"%s|packed-refs|logs(?:/refs(?:/stash)?)?|worktrees(?:/[^/]+)?" % _REFERENCE
_WATCHED = re.compile(rb"(?is)(?:worktrees/[^/]+/)?(%s)|(%s)" % (_OF_A_WORK_TREE, _SHARED))
_CHECKED = re.compile(rb"(?is)" + _REFERENCE)
_ID = rb"[0-9a-f]{40}(?:[0-9a-f]{24})?"
_LOOSE = re.compile(rb"(?:(%s)|ref: refs/heads/[^\s\0]+)\n?" % _ID)
_PACKED_LINE = re.compile(rb"# pack-refs with:[ a-z-]*|\^%s|(%s) (refs/[^\s\0]+)" % (_ID, _ID))
_LOG_LINE = re.compile(rb"(%s) (%s) " % (_ID, _ID))


class Watched(NamedTuple):
    folder: bytes  # the git folder, or a linked work tree's own
    name: bytes  # from there
    tree: bytes


def watched(places: Places, path: bytes) -> Watched | None:
    """If the path is such a file of a repository that was there."""
    found = None
    longest = 0
    for folder, tree in places.work_trees:
        if len(folder) > longest and path.startswith(folder + b"/"):
            if match := _WATCHED.fullmatch(path, len(folder) + 1):
                name = match[1] or match[2]
                found = Watched(path[: -len(name) - 1], name, tree)
                longest = len(folder)
    return found


def is_checked(reference: bytes) -> bool:
    return _CHECKED.fullmatch(reference) is not None


def id_in(text: bytes) -> bytes | None:
    """Of a reference's own file."""
    return loose[1] if (loose := _LOOSE.fullmatch(text)) else None


def is_a_list_of_tables(text: bytes) -> bool:
    return re.fullmatch(rb"(?:%s\n)*" % _TABLE, text) is not None


def newly_logged(old: bytes, new: bytes) -> set[bytes]:
    """The ids that only the new text of a reference's log has. Raises ValueError for a line that git does not write."""
    lines = [_LOG_LINE.match(line) for line in set(new.split(b"\n")).difference(old.split(b"\n"), [b""])]
    if not all(lines):
        raise ValueError
    had = {id for line in old.split(b"\n") if (match := _LOG_LINE.match(line)) for id in match.groups()}
    return {id for line in lines if line for id in line.groups() if id.strip(b"0")} - had


def newly_named(name: bytes, old: bytes, new: bytes) -> dict[bytes, bytes]:
    """By reference, the ids that a file's new text gives it. Raises ValueError for a text that git does not write."""
    if name.lower() != PACKED:
        if not (loose := _LOOSE.fullmatch(new)):
            raise ValueError
        return {name: loose[1]} if loose[1] and new != old else {}
    named = {}
    for line in set(new.split(b"\n")).difference(old.split(b"\n"), [b""]):
        if not (packed := _PACKED_LINE.fullmatch(line)) or packed[2] in named:
            raise ValueError
        if packed[2] and is_checked(packed[2]):
            named[packed[2]] = packed[1]
    return named
