"""Reads a decision log: plain or compressed with gzip, whole or torn."""

import contextlib
import gzip
import io
import os
import sys
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from intentcage.cli.say import say
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.log.records import VERSION

LONGEST_LINE = 64 << 20
_MOST_BEFORE_A_RECORD = 100
_DECODER = msgspec.json.Decoder(dict[str, Any])

StrPath = str | os.PathLike[str]


@contextlib.contextmanager
def reading(path: StrPath) -> Iterator[None]:
    """Turns whatever goes wrong with the file into one line."""
    try:
        yield
    except (OSError, EOFError, zlib.error) as problem:
        cause = getattr(problem, "strerror", None) or f"its gzip data is damaged ({problem})"
        raise IntentcageError(f"cannot read the log {path}: {cause}") from None


def is_compressed(file: io.BufferedReader) -> bool:
    return file.peek(2)[:2] == b"\x1f\x8b"


def next_line(file: io.BufferedIOBase, path: StrPath) -> bytes:
    line = file.readline(LONGEST_LINE + 1)
    if len(line) > LONGEST_LINE:
        raise IntentcageError(f"{path} is not a decision log: it has a line of more than {LONGEST_LINE >> 20} MiB")
    return line


def lines(path: StrPath) -> Iterator[bytes]:
    """Each with its newline, but for a torn last one. `-` is standard input."""
    with reading(path), open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as raw:
        file = gzip.GzipFile(fileobj=raw) if is_compressed(raw) else raw
        while line := next_line(file, path):
            yield line


def parse(line: bytes, path: StrPath) -> dict[str, Any] | None:
    """None for a line that is no record."""
    try:
        record = _DECODER.decode(line)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None
    if not isinstance(record.get("event"), str) or not isinstance(record.get("v"), int):
        return None
    if record["v"] != VERSION:
        raise IntentcageError(f"{path} has records of format {record['v']}, and this intentcage reads {VERSION}")
    return record


def parsed(source: Iterable[bytes], path: StrPath, *, known: bool = False) -> Iterator[dict[str, Any]]:
    """`known`: these are further lines of a file that has shown itself to be a log."""
    found = known
    skipped = 0
    first = 0
    for number, line in enumerate(source, 1):
        if record := parse(line, path):
            found = True
            yield record
        elif line.strip():
            skipped = skipped + 1
            first = first or number
            if not found and (skipped > _MOST_BEFORE_A_RECORD or not line.lstrip(b"\0").startswith(b"{")):
                raise IntentcageError(f"{path} is not a decision log: line {first} is not a record")
    if skipped:
        which = "a line" if known else f"line {first}"
        more = f" and {skipped - 1} more" if skipped > 1 else ""
        say(f"{path}: skipped {which}{more}: not a whole record")


def records(path: StrPath) -> Iterator[dict[str, Any]]:
    """Each has `event`. Torn lines, as a full disk or a crash leaves them, are skipped with a word on stderr."""
    return parsed(lines(path), path)
