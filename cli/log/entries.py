"""Records of the log as typed values, in the order in which they were written."""

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from intentcage.cli.log import reader
from intentcage.cli.say import say
from intentcage.protocol.log.lines import Common, LoggedRecord, typed

_LAG_SECONDS = 60  # a call is stamped when it is decided, which is a little before it is written


def entries(records: Iterable[dict[str, Any]]) -> Iterator[LoggedRecord]:
    for fields in records:
        try:
            yield typed(fields)
        except msgspec.ValidationError as problem:
            say(f"skipped a record: {problem}")


def _first(path: str) -> tuple[float, int]:
    for line in reader.lines(path):
        with contextlib.suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            common = msgspec.json.decode(line, type=Common)
            return common.time.timestamp(), common.seq
    return float("inf"), 0


def oldest_first(paths: list[str]) -> list[str]:
    """A shell lists `decisions.jsonl*` the other way round. Pipes stay as given: they can be read only once."""
    if len(paths) < 2 or not all(map(os.path.isfile, paths)):
        return paths
    firsts = {path: _first(path) for path in paths}

    def compare(one: str, other: str) -> int:
        (time, seq) = firsts[one]
        (other_time, other_seq) = firsts[other]
        if seq != other_seq and abs(time - other_time) < _LAG_SECONDS:
            return seq - other_seq
        return (time > other_time) - (time < other_time)

    return sorted(paths, key=functools.cmp_to_key(compare))


def read(paths: list[str]) -> Iterator[LoggedRecord]:
    for path in paths:
        yield from entries(reader.records(path))
