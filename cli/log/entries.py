"""Records of the log as typed values, in the order in which they were written."""

import contextlib
import datetime
import functools
import os
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, NamedTuple

import msgspec

from intentcage.cli.log import reader
from intentcage.cli.report import say
from intentcage.protocol.log import words
from intentcage.protocol.log.records import Record

_LAG_SECONDS = 60  # a call is stamped when it is decided, which is a little before it is written


class _Common(msgspec.Struct, frozen=True):
    time: Annotated[datetime.datetime, msgspec.Meta(tz=True)]
    sandbox: str | None
    uid: int
    seq: int


def _kinds(base: type[Record]) -> Iterator[type[Record]]:
    for kind in base.__subclasses__():
        yield kind
        yield from _kinds(kind)


_EVENTS = {kind.__struct_config__.tag: kind for kind in _kinds(Record)}


class LoggedRecord(NamedTuple):
    time: float
    sandbox: str | None
    uid: int
    seq: int
    record: Record | None  # None: an event, or a form of one, that this release does not know
    fields: dict[str, Any]

    def text(self, name: str) -> str | None:
        return value if isinstance(value := self.fields.get(name), str) else None

    def words(self) -> words.Line:
        if self.record is not None:
            return words.words(self.record)
        common = {"v", "prev", "hash", *_Common.__struct_fields__}
        return words.plainly({name: value for name, value in self.fields.items() if name not in common})


def entries(records: Iterable[dict[str, Any]]) -> Iterator[LoggedRecord]:
    for fields in records:
        try:
            common = msgspec.convert(fields, _Common)
        except msgspec.ValidationError as problem:
            say(f"skipped a record: {problem}")
            continue
        try:
            record = msgspec.convert(fields, _EVENTS[fields["event"]])
        except (KeyError, msgspec.ValidationError):
            record = None
        yield LoggedRecord(common.time.timestamp(), common.sandbox, common.uid, common.seq, record, fields)


def _first(path: str) -> tuple[float, int]:
    for line in reader.lines(path):
        with contextlib.suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            common = msgspec.json.decode(line, type=_Common)
            return common.time.timestamp(), common.seq
    return float("inf"), 0


def oldest_first(paths: list[str]) -> list[str]:
    """A shell lists `decisions.jsonl*` the other way round. Pipes stay as given: they can be read only once."""
    if len(paths) < 2 or not all(map(os.path.isfile, paths)):
        return paths
    firsts = {path: _first(path) for path in paths}

    def compare(one: str, other: str) -> int:
        (time, seq), (other_time, other_seq) = firsts[one], firsts[other]
        if seq != other_seq and abs(time - other_time) < _LAG_SECONDS:
            return seq - other_seq
        return (time > other_time) - (time < other_time)

    return sorted(paths, key=functools.cmp_to_key(compare))


def read(paths: list[str]) -> Iterator[LoggedRecord]:
    for path in paths:
        yield from entries(reader.records(path))
