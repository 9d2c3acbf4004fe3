"""Finds a few readable patterns that cover a set of paths, and little else."""

import collections
import os
import re
from collections.abc import Iterable

from intentcage.policy import neighbours
from intentcage.policy.matcher import Matcher
from intentcage.policy.patterns import Name, Pattern, split
from intentcage.policy.places import IMAGINED

MOST_OF_A_KIND = 4  # in one folder. More become `*.ext`
MOST_IN_A_FOLDER = 8  # more become the folder
MOST_PATTERNS = 24

# A hash, a date, or a number of five digits or more.
_VARYING = re.compile(
    rb"(?<![0-9A-Za-z])(?=[a-f-]*\d)[0-9a-f]{8,}(?:-[0-9a-f]{4,})*(?![0-9A-Za-z])"
    rb"|(?:\d{5,}|\d{4}-\d\d-\d\d)(?:[-_.:T]\d+)*(?![0-9A-Za-z])"
)
# What mkstemp and its kin make: a beginning, a random part and an ending.
_RANDOM = re.compile(rb"(\.?tmp[.-]?|.+[.-]|sed|XX|st)([A-Za-z0-9_]{6,})(\.[a-z]{1,4})?")


def steady(name: bytes, *, passing: bool, folder: bool) -> Name:
    """The name, with a star for what the next run would spell differently. `passing`: made, and removed again."""
    if passing and (match := _RANDOM.fullmatch(name)):
        if folder or neighbours.is_nameless(name) or re.search(rb"\d|.[A-Z]", match[2]):
            return match[1], match[3] or b""
    pieces = tuple(_VARYING.split(name))
    return (pieces[0], *filter(None, pieces[1:-1]), pieces[-1]) if len(pieces) > 1 else pieces


def relative(path: bytes, workspace: bytes, home: bytes) -> Pattern:
    """As a rule would name it, for any workspace and any caller."""
    names = split(path)
    for start, base in (("workspace", split(workspace)), ("home", split(home))):
        if base and names[: len(base)] == base:
            return Pattern(tuple((name,) for name in names[len(base) :]), start)  # type: ignore[arg-type]
    return Pattern.exact(path)


def probe(pattern: Pattern) -> bytes:
    """A path that only a star matches where the pattern has one."""
    return b"/" + b"/".join(b"\0".join(name) for name in IMAGINED.bind(pattern).names)


def outermost(patterns: Iterable[Pattern]) -> list[Pattern]:
    found = sorted(set(patterns), key=lambda pattern: (str(pattern), pattern.folder))
    order = {pattern: number for number, pattern in enumerate(found)}
    matcher = Matcher((IMAGINED.bind(pattern), pattern) for pattern in found)
    return [
        pattern
        for pattern in found
        if not any(
            other != pattern and (other.names != pattern.names or order[other] > order[pattern])
            for other in matcher.covering(probe(pattern))
        )
    ]


def _may_fold(folder: Pattern) -> bool:
    """Never the workspace, the home or a top folder of the host as a whole."""
    return len(folder.names) >= (1 if folder.start == "workspace" else 2)


def _by_kind(patterns: list[Pattern]) -> Iterable[Pattern]:
    kinds = collections.defaultdict[Pattern, list[Pattern]](list)
    for pattern in patterns:
        ending = os.path.splitext(b"x".join(pattern.names[-1]))[1] if pattern.names and not pattern.folder else b""
        literal = ending and pattern.names[-1][-1].endswith(ending)
        kinds[Pattern((*pattern.names[:-1], (b"", ending)), pattern.start) if literal else pattern].append(pattern)
    for kind, members in kinds.items():
        yield from [kind] if len(members) > MOST_OF_A_KIND else members


def _fold(patterns: list[Pattern], depth: int, most: int) -> list[Pattern]:
    """Each folder at this depth with more than `most` patterns beneath it stands for them."""
    folders = collections.Counter(Pattern(p.names[:depth], p.start, True) for p in patterns if len(p.names) > depth)
    crowded = {folder for folder, count in folders.items() if count > most and _may_fold(folder)}
    kept = [pattern for pattern in patterns if Pattern(pattern.names[:depth], pattern.start, True) not in crowded]
    return [*kept, *crowded]


def readable(patterns: Iterable[Pattern]) -> list[Pattern]:
    """Exact paths while they are few. Then files of a kind, and then folders, the deepest first."""
    found = list(_by_kind(outermost(patterns)))
    depths = range(max((len(pattern.names) for pattern in found), default=0) - 1, 0, -1)
    for most in (MOST_IN_A_FOLDER, MOST_OF_A_KIND, 1):
        for depth in depths:
            if most == MOST_IN_A_FOLDER or len(found) > MOST_PATTERNS:
                found = _fold(found, depth, most)
    return outermost(found)
