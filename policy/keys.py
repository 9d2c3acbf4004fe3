"""How a field of the rules stands in a rules file.

A field that is annotated with a `Key` needs nothing else: `files/` derives its reading, its printing and its schema.
"""

import dataclasses
import enum
import functools
import typing
from collections.abc import Iterator

import msgspec


class Kind(enum.Enum):
    """What a key holds. `files/kinds.py` has the spelling of each."""

    TEXT = enum.auto()
    FLAG = enum.auto()
    DURATION = enum.auto()
    SIZE = enum.auto()
    BYTES = enum.auto()
    COUNT = enum.auto()
    THRESHOLD = enum.auto()
    CPUS = enum.auto()
    PROCESSES = enum.auto()
    FUEL = enum.auto()
    PROFILE = enum.auto()
    ISOLATION = enum.auto()
    IMAGES = enum.auto()
    LEVEL = enum.auto()
    RESPONSE = enum.auto()
    ASK_OR_REFUSE = enum.auto()
    PROXY = enum.auto()
    FILE = enum.auto()
    WORD = enum.auto()
    SECRET_FORMAT = enum.auto()
    HOST = enum.auto()
    FILES = enum.auto()
    TREES = enum.auto()
    PATTERNS = enum.auto()
    TEMPLATES = enum.auto()
    HOSTS = enum.auto()
    ADDRESSES = enum.auto()
    SERVERS = enum.auto()
    PORTS = enum.auto()
    LOCAL = enum.auto()
    METHODS = enum.auto()
    OPERATIONS = enum.auto()
    URL_PATHS = enum.auto()
    GROUPS_OF_CALLS = enum.auto()
    CAPABILITIES = enum.auto()
    LEASED_CAPABILITIES = enum.auto()
    DIRECTIONS = enum.auto()
    INTENTS = enum.auto()
    LABELS = enum.auto()
    USERS = enum.auto()
    USER = enum.auto()
    URL = enum.auto()
    PROGRAM = enum.auto()
    NOTICES = enum.auto()
    NOTICE_FORMAT = enum.auto()
    USER_GROUPS = enum.auto()


class Key(msgspec.Struct, frozen=True):
    kind: Kind
    about: str
    name: str = ""  # if it is not the field's
    adds: bool = False  # a list that adds to what the rules extend, in place of replacing it
    empty_counts: bool = False  # a list that means something else when it is left out than when it is empty


@dataclasses.dataclass(frozen=True)
class Origin:
    """FILE:LINE of a rule's table, and then of each pattern in its `read` and `write`. No comparison looks at it."""

    places: tuple[str, ...] = dataclasses.field(default=(), compare=False)

    def of(self, pattern: int = -1) -> str | None:
        return self.places[pattern + 1] if pattern + 1 < len(self.places) else None


INLINE = "inline"
"""For a field that is a struct, whose own keys stand in the same table."""

ABOUT = Key(Kind.TEXT, "What it is for, in a few words.")


@functools.cache
def marked(struct: type) -> dict[str, tuple[type, Key | str]]:
    """The fields that have a `Key` or `INLINE`, each with its type."""
    hints = typing.get_type_hints(struct, include_extras=True).items()
    return {field: typing.get_args(hint) for field, hint in hints if typing.get_origin(hint) is typing.Annotated}


def keys(struct: type) -> Iterator[tuple[str, Key]]:
    """All that stand in a struct's table, by their names there."""
    for field, (kind, mark) in marked(struct).items():
        if isinstance(mark, Key):
            yield mark.name or field, mark
        else:
            yield from keys(kind)
