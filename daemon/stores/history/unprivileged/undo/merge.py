"""A three-way merge of two changes to different lines of a text. Does no I/O."""

import difflib
import io
import itertools
from typing import NamedTuple

_MOST_COMPARED = 2000  # above this many lines, difflib ignores frequent ones, or the time would be cubic


class _Hunk(NamedTuple):
    start: int
    end: int
    lines: tuple[bytes, ...]


def common_start(one: list[bytes], other: list[bytes]) -> int:
    return sum(1 for _ in itertools.takewhile(bool, map(bytes.__eq__, one, other)))


def _hunks(base: list[bytes], new: list[bytes]) -> set[_Hunk]:
    head = common_start(base, new)
    tail = common_start(base[head:][::-1], new[head:][::-1])
    old, new = base[head : len(base) - tail], new[head : len(new) - tail]
    matcher = difflib.SequenceMatcher(None, old, new, autojunk=len(new) > _MOST_COMPARED)
    changes = (each for each in matcher.get_opcodes() if each[0] != "equal")
    return {_Hunk(head + start, head + end, tuple(new[first:last])) for _, start, end, first, last in changes}


def merged(base: bytes, one: bytes, other: bytes) -> bytes | None:
    """None on a conflict. Unlike git, accepts adjacent hunks: two programs may each have appended a line."""
    if any(b"\0" in text for text in (base, one, other)):
        return None
    lines, *changed = (io.BytesIO(text).readlines() for text in (base, one, other))
    result: list[bytes] = []
    last = _Hunk(-1, 0, ())
    for hunk in sorted(_hunks(lines, changed[0]) | _hunks(lines, changed[1])):
        if hunk.start < last.end or hunk[:2] == last[:2]:
            return None
        result += (*lines[last.end : hunk.start], *hunk.lines)
        last = hunk
    result += lines[last.end :]
    return b"".join(result) if all(line.endswith(b"\n") for line in result[:-1]) else None
