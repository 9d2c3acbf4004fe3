"""Reads git's config: "Syntax" in git-config(1). A broker cannot run git, so a test holds this to the real one."""

import re
from collections.abc import Iterator
from typing import NamedTuple

LARGEST = 1 << 20

_BETWEEN = re.compile(rb"(?:[ \t\r\n]++|[#;][^\n]*+)*+")
_HEADER = re.compile(rb'\[([A-Za-z0-9.-]++)(?:[ \t]++"((?:[^"\\\n\0]|\\[^\n\0])*+)")?\]')
_NAME = re.compile(rb"([A-Za-z][A-Za-z0-9-]*+)[ \t]*+(?:(=)|(?=\r?\n|\Z))")
_PIECE = re.compile(rb'(\\\r?\n|\\\Z)|\\([ntb"\\])|(")|(\r?\n|\Z)|([#;])|([ \t\r])|([^\\"\r\n#; \t\0]++)')
_ESCAPES = {b"n": b"\n", b"t": b"\t", b"b": b"\b"}


class Setting(NamedTuple):
    """One value or, with no name, the header of a section."""

    section: bytes
    subsection: bytes | None
    name: bytes
    value: bytes | None
    start: int
    end: int

    @property
    def key(self) -> bytes:
        return b".".join(part for part in (self.section, self.subsection, self.name) if part is not None)

    @property
    def kind(self) -> str:
        """Its key, with a star for the subsection."""
        return b".".join([self.section, *([] if self.subsection is None else [b"*"]), self.name]).decode()


def _value(text: bytes, at: int) -> tuple[bytes, int]:
    """With where its last character ends."""
    pieces: list[bytes] = []
    spaces = 0
    quoted = False
    end = at
    while match := _PIECE.match(text, at):
        joint, escape, quote, line_end, comment, space, _ = match.groups()
        at = match.end()
        if line_end is not None or (comment and not quoted):
            if quoted:
                break
            return b"".join(pieces), end
        if space and not quoted:
            spaces += any(pieces)
            continue
        pieces += [b" " * spaces, b"" if joint or quote else _ESCAPES.get(escape, escape) if escape else match[0]]
        spaces = 0
        quoted ^= bool(quote)
        end = at
    raise ValueError("a value has an open quote, an unknown escape or a NUL byte")


def settings(text: bytes) -> Iterator[Setting]:
    """In order, headers too. Raises ValueError where git would not read on, and at a few oddities that it would."""
    section = b""
    subsection = None
    at = 3 if text.startswith(b"\xef\xbb\xbf") else 0
    while (between := _BETWEEN.match(text, at)) and (at := between.end()) < len(text):
        if header := _HEADER.match(text, at):
            section, dot, inner = header[1].lower().partition(b".")
            named = [inner] if dot else []
            named += [] if header[2] is None else [re.sub(rb"(?s)\\(.)", rb"\1", header[2])]
            subsection = b".".join(named) if named else None
            found = Setting(section, subsection, b"", None, at, header.end())
        elif section and (name := _NAME.match(text, at)):
            value, end = _value(text, name.end()) if name[2] else (None, name.end())
            found = Setting(section, subsection, name[1].lower(), value, at, end)
        else:
            raise ValueError("it has a line that is neither a section nor a setting")
        yield found
        at = found.end


def readable(text: bytes) -> list[Setting]:
    """Those before the first fault."""
    found: list[Setting] = []
    try:
        found.extend(settings(text))
    except ValueError:
        return found
    return found


def quoted(value: bytes) -> bytes:
    return b'"%s"' % re.sub(rb'["\\]', rb"\\\g<0>", value).replace(b"\n", rb"\n")


def id_size(text: bytes) -> int:
    """Of the objects of the repository that has this config, in bytes."""
    formats = [each.value for each in readable(text) if each.kind == "extensions.objectformat"]
    return 32 if formats[-1:] == [b"sha256"] else 20
