"""The hash chain of the decision log: each line ends with its number, the hash of the line before, and its own."""

import hashlib
import re
from collections.abc import Iterable
from typing import NamedTuple

_DIGITS = 32
_END = re.compile(rb',"seq":(\d{1,18}),"prev":"([0-9a-f]{32})","hash":"([0-9a-f]{32})"\}')
_UNHASHED = len(b',"hash":""}') + _DIGITS


class Head(NamedTuple):
    """The last record of a chain."""

    seq: int
    hash: bytes


START = Head(0, b"0" * _DIGITS)


class Link(NamedTuple):
    seq: int
    prev: bytes
    hash: bytes
    intact: bool


def _digest(hashed: bytes) -> bytes:
    return hashlib.sha256(hashed).hexdigest()[:_DIGITS].encode()


def extend(head: Head, bodies: Iterable[bytes]) -> tuple[list[bytes], Head]:
    """Lines from bodies, which are JSON objects less their closing brace."""
    seq, last = head
    lines = []
    for body in bodies:
        seq += 1
        hashed = b'%b,"seq":%d,"prev":"%b"' % (body, seq, last)
        last = _digest(hashed)
        lines.append(b'%b,"hash":"%b"}\n' % (hashed, last))
    return lines, Head(seq, last)


def head_in(tail: bytes) -> Head | None:
    """Of the last whole record. No text can pass for the end of one, since JSON escapes its quotes."""
    end = len(tail)
    while (end := tail.rfind(b',"seq":', 0, end)) >= 0:
        if match := _END.match(tail, end):
            return Head(int(match[1]), match[3])
    return None


def link_of(line: bytes) -> Link | None:
    line = line.removesuffix(b"\n")
    match = _END.fullmatch(line, max(0, line.rfind(b',"seq":')))
    return match and Link(int(match[1]), match[2], match[3], _digest(line[:-_UNHASHED]) == match[3])
