"""A line of the decision log as a typed value."""

import datetime
from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

import msgspec

from intentcage.protocol.log import words
from intentcage.protocol.log.records import Record


class Common(msgspec.Struct, frozen=True):
    """What every line has besides its record, the format's version and the chain."""

    time: Annotated[datetime.datetime, msgspec.Meta(tz=True)]
    sandbox: str | None
    uid: int
    seq: int


def _kinds(base: type[Record]) -> Iterator[type[Record]]:
    for kind in base.__subclasses__():
        yield kind
        yield from _kinds(kind)


EVENTS = {str(kind.__struct_config__.tag): kind for kind in _kinds(Record) if not kind.__subclasses__()}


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
        common = {"v", "session", "prev", "hash", *Common.__struct_fields__}
        return words.plainly({name: value for name, value in self.fields.items() if name not in common})


def typed(fields: dict[str, Any], *, strict: bool = False) -> LoggedRecord:
    """Raises ValidationError if a common field is wrong or, with `strict`, one of an event that we know."""
    common = msgspec.convert(fields, Common)
    try:
        record = msgspec.convert(fields, EVENTS[fields["event"]]) if fields["event"] in EVENTS else None
    except msgspec.ValidationError:
        if strict:
            raise
        record = None
    return LoggedRecord(common.time.timestamp(), common.sandbox, common.uid, common.seq, record, fields)
