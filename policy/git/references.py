"""The files in which git keeps its branches and tags: gitrepository-layout(5)."""

import re

from intentcage.policy.places import Places

PACKED = b"packed-refs"

_WATCHED = re.compile(rb"(?is)HEAD|packed-refs|refs|refs/(?:heads|tags|replace)(?:/.*(?<!\.lock))?")
_ID = rb"[0-9a-f]{40}(?:[0-9a-f]{24})?"
_LOOSE = re.compile(rb"(?:(%s)|ref: refs/heads/[^\s\0]+)\n?" % _ID)
_PACKED_LINE = re.compile(rb"# pack-refs with:[ a-z-]*|\^%s|(%s) (refs/[^\s\0]+)" % (_ID, _ID))


def watched(places: Places, path: bytes) -> tuple[bytes, bytes] | None:
    """If the path can hold a branch or a tag of a repository that was there: its git folder and its work tree."""
    for folder, tree in places.work_trees:
        if path.startswith(folder + b"/") and _WATCHED.fullmatch(path, len(folder) + 1):
            return folder, tree
    return None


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
        if packed[2] and _WATCHED.fullmatch(packed[2]):
            named[packed[2]] = packed[1]
    return named
