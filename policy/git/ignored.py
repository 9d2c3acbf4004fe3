"""Turns git's lists of ignored files into patterns: gitignore(5)."""

import itertools
import math
import re
from collections.abc import Iterator

from intentcage.policy.patterns import ANY_NAMES, MOST_NAMES, MOST_STARS, Name, Pattern

_MOST_SPELLINGS = 64  # of one line, such as *.py[cod]
_TOKEN = re.compile(rb"(?s)\\(.)|(\*+)|\[(?![!^])((?:[\w.+~]-[\w.+~]|[\w.+~$@#%=,-])+)\]|(\?|\[.+?\])|(.)")
_STAR = b"\0"


def _members(letters: bytes) -> list[bytes]:
    spans = re.findall(rb"(.)(?:-(.))?", letters)
    return [bytes([code]) for first, last in spans for code in range(first[0], (last or first)[0] + 1)]


def _choices(line: bytes, *, wider: bool) -> Iterator[list[bytes]]:
    """For each of its places. What we cannot spell becomes a star if the pattern may be `wider`, and else nothing."""
    for escaped, stars, letters, unknown, plain in _TOKEN.findall(line):
        if letters and not (wider and len(_members(letters)) > 2):
            yield _members(letters)
        elif letters or unknown:
            yield [_STAR] if wider else []
        else:
            yield [_STAR * len(stars) + escaped + plain]


def _name(text: bytes) -> Name:
    return ANY_NAMES if text == _STAR * 2 else tuple(re.split(b"\0+", text))


def _patterns(line: bytes, folder: bytes, *, wider: bool) -> Iterator[Pattern]:
    base = Pattern.exact(folder).names + (() if b"/" in line.rstrip(b"/") else (ANY_NAMES,))
    choices = list(_choices(line, wider=wider))
    if math.prod(map(len, choices)) > _MOST_SPELLINGS or line.count(b"*") > MOST_STARS or len(line) > 4 * MOST_NAMES:
        yield from [Pattern.exact(folder)] if wider else []
        return
    for pieces in itertools.product(*choices):
        names = [_name(text) for text in b"".join(pieces).split(b"/") if text]
        if names[-1:] == [ANY_NAMES]:  # all that is in the folder, but not the folder
            names[-1] = (b"", b"")
        if names and not {(b".",), (b"..",)}.intersection(names):
            yield Pattern((*base, *names), folder=line.endswith(b"/"))


def parse(text: bytes, folder: bytes, *, to_hide: bool = False) -> tuple[list[Pattern], list[Pattern]]:
    """What a list in this folder ignores, and its exceptions. We let an exception win wherever it stands.

    In doubt less counts as ignored, or with `to_hide` more.
    """
    ignored = list[Pattern]()
    excepted = list[Pattern]()
    for raw in text.removeprefix(b"\xef\xbb\xbf").split(b"\n"):
        line = raw.removesuffix(b"\r")
        line = line.rstrip(b" ") + (b" " if line.rstrip(b" ").endswith(b"\\") else b"")
        if line.startswith(b"!"):
            excepted += _patterns(line[1:], folder, wider=not to_hide)
        elif line and not line.startswith(b"#") and _STAR not in line:
            ignored += _patterns(line, folder, wider=to_hide)
    return ignored, excepted
