"""Path patterns: their syntax, and whether one lies within another.

Only `*` (within a name) and `**` (any number of names) are special. A pattern that matches a folder covers all that
is beneath it.
"""

import functools
import os
import re
from collections.abc import Iterable
from typing import Literal

import msgspec

LONGEST_PATTERN = 16384  # room for a longest path with every byte escaped
MOST_STARS = 32
MOST_NAMES = 256

Name = tuple[bytes, ...]
"""The literal pieces between the stars of one name: `a*b` is (b"a", b"b"), and `a` is (b"a",)."""

ANY_NAMES: Name = ()
"""`**`"""

_TOKEN = re.compile(rb"\\x([0-9a-fA-F]{2})|\\(.)|(\*+)|(/)|([^\\*/]+)|(\\)", re.DOTALL)


class Pattern(msgspec.Struct, frozen=True):
    names: tuple[Name, ...]
    start: Literal["root", "workspace", "home"] = "root"
    folder: bool = False  # written with a final `/` or `/**`, so not meant as one file

    @classmethod
    def exact(cls, path: bytes, *, folder: bool = False) -> "Pattern":
        return cls(tuple((name,) for name in split(path)), folder=folder)

    def beneath(self, base: "Pattern") -> "Pattern":
        return Pattern(base.names + self.names, base.start, self.folder or (base.folder and not self.names))

    @property
    def prefix(self) -> bytes:
        """The path that the names before the first star spell."""
        literal = []
        for name in self.names:
            if len(name) != 1:
                break
            literal.append(name[0])
        return b"/" + b"/".join(literal)

    def __str__(self) -> str:
        names = ["*".join(escape(piece) for piece in name) if name else "**" for name in self.names]
        lead = {"root": "/", "workspace": "", "home": "~/"}[self.start]
        return lead + "/".join(names + (["**"] if self.folder else [])) or "."


def split(path: bytes) -> list[bytes]:
    return [name for name in path.split(b"/") if name]


def is_under(path: bytes, folder: bytes) -> bool:
    """Whether `path` is `folder` or lies beneath it. Both are absolute and normal."""
    return path.startswith(folder) and (path[len(folder) : len(folder) + 1] in (b"", b"/") or folder == b"/")


def outermost(paths: Iterable[bytes]) -> list[bytes]:
    found: list[bytes] = []
    for path in sorted(set(paths), key=lambda path: path.split(b"/")):
        if not found or not is_under(path, found[-1]):
            found.append(path)
    return found


def escape(path: bytes) -> str:
    """A pattern for this path and no other, which is also safe in a list and on a terminal."""
    text = re.sub(r"[\\*,]|^[~{]|^ | $", r"\\\g<0>", os.fsdecode(path))
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else "".join(f"\\x{byte:02x}" for byte in os.fsencode(c)) for c in text)


def parse(text: str) -> Pattern:
    if not text:
        raise ValueError("a pattern cannot be empty")
    if len(text) > LONGEST_PATTERN:
        raise ValueError(f"a pattern has at most {LONGEST_PATTERN} characters")
    try:
        return _parse(text)
    except ValueError as problem:
        raise ValueError(f"the pattern {text[:200]!r} {problem}") from None


def _parse(text: str) -> Pattern:
    start: Literal["root", "workspace", "home"] = "root" if text[0] == "/" else "workspace"
    if text == "~" or text.startswith("~/"):
        start = "home"
        text = "." + text[1:]
    try:
        raw = os.fsencode(text)
    except UnicodeEncodeError:
        raise ValueError("is not valid text") from None
    names: list[Name] = []
    pieces = [b""]
    stars = []
    total = 0
    for code, escaped, star, slash, plain, lone in [*_TOKEN.findall(raw), (b"", b"", b"", b"/", b"", b"")]:
        literal = bytes.fromhex(code.decode()) if code else escaped + plain
        if lone:
            raise ValueError("ends with a backslash that escapes nothing")
        if b"\0" in literal or b"/" in literal:
            raise ValueError("has a NUL byte or an escaped slash, which no name can hold")
        if star:
            pieces.append(b"")
            stars.append(len(star))
            total += 1
        elif not slash:
            pieces[-1] += literal
        else:
            if stars == [2] and not any(pieces):
                names += [ANY_NAMES] if names[-1:] != [ANY_NAMES] else []
            elif max(stars, default=1) > 1:
                raise ValueError("has `**` inside a name: write `**/*.py` for any depth, or `*.py` for one folder")
            elif pieces == [b".."]:
                raise ValueError("has `..`: write the path that it leads to")
            elif pieces not in ([b""], [b"."]):
                names.append(tuple(pieces))
            pieces = [b""]
            stars = []
    if total > MOST_STARS or len(names) > MOST_NAMES:
        raise ValueError(f"has more than {MOST_STARS} stars or {MOST_NAMES} names")
    folder = names[-1:] == [ANY_NAMES]
    return Pattern(tuple(names[:-1] if folder else names), start, folder or raw.endswith(b"/"))


def expression(name: Name) -> bytes:
    """A regular expression for one name with stars. The atomic groups keep matching linear."""
    first, *middle, last = map(re.escape, name)
    return first + b"".join(b"(?>.*?%s)" % piece for piece in middle) + b".*" + last


@functools.lru_cache(1024)
def _fits(outer: Name, inner: Name) -> bool:
    if len(outer) == 1:
        return outer == inner
    # No literal holds a NUL, so only a star of `outer` can match the place of a star of `inner`.
    return re.fullmatch(expression(outer), b"\0".join(inner), re.DOTALL) is not None


def contains(outer: Pattern, inner: Pattern) -> bool:
    """Whether `outer` covers every path that `inner` does. Where that is hard to tell, the answer is no."""
    if outer.start != inner.start:
        return False
    places = {0}
    for name in (*inner.names, None):
        places |= {place + 1 for place in places if outer.names[place : place + 1] == (ANY_NAMES,)}
        if len(outer.names) in places:
            return True
        if name is None:
            break
        staying = {place for place in places if outer.names[place] == ANY_NAMES}
        places = staying | {place + 1 for place in places - staying if name and _fits(outer.names[place], name)}
    return False


def inside(pattern: Pattern, folder: bytes) -> list[Pattern]:
    """Patterns that begin with the folder, and cover just what this one covers in it. It starts at the root."""
    base = Pattern.exact(folder)
    places = {0}
    for name in base.names:
        if len(pattern.names) in places:
            break
        staying = {place for place in places if pattern.names[place] == ANY_NAMES}
        places = staying | {
            place + 1
            for place in (places - staying) | {each + 1 for each in staying}
            if _has_name(pattern, place, name)
        }
    if len(pattern.names) in places:
        return [base]
    return [Pattern(pattern.names[place:], folder=pattern.folder).beneath(base) for place in sorted(places)]


def _has_name(pattern: Pattern, place: int, name: Name) -> bool:
    return place < len(pattern.names) and _fits(pattern.names[place], name)


def may_overlap(one: Pattern, other: Pattern) -> bool:
    """Whether two patterns of the same start cover a path in common. Where that is hard to tell, the answer is yes."""
    for first, second in zip(one.names, other.names, strict=False):
        if ANY_NAMES in (first, second):
            break
        if min(len(first), len(second)) == 1 and not _fits(first, second) and not _fits(second, first):
            return False
    return True
