"""The messages by which the history is listed, read and undone: the interface io.intentcage.history."""

from typing import Annotated

import msgspec

from intentcage.protocol.messages import Effect, Strict, Value
from intentcage.protocol.stage import MOST_READS, Contents, File, Paths

MOST_LISTED = 200_000
LONGEST_SEARCH_PATH = 1 << 17

Name = Annotated[str, msgspec.Meta(min_length=1, max_length=200)]
Uid = Annotated[int, msgspec.Meta(ge=0, lt=2**32 - 1)]


class LeftAlone(Value, frozen=True):
    path: str
    reason: str


class Selector(Strict, frozen=True):
    """A step must pass each field that is given. With none but `workspace`, the last command is meant."""

    workspace: str
    sandbox: Name | None = None
    command: Name | None = None
    lease: Name | None = None
    since: Annotated[float, msgspec.Meta(ge=0, le=2**40)] | None = None
    session: Name | None = None
    machine: Name | None = None  # whose own history is meant, by its id or name. The workspace is then the machine's


class KeptChange(Value, frozen=True):
    path: str
    kind: Effect
    before: File | None
    after: File | None
    moved_from: str | None


class Step(Value, frozen=True):
    """What one command changed under one lease, or what one apply or undo did."""

    id: str
    time: float
    workspace: str
    sandbox: str
    command: str
    lease: str | None
    intent: str
    why: str
    argv: list[str]
    running: bool
    changes: list[KeptChange]
    omitted: int
    skipped: list[str]
    machine: str | None = None


class Version(Strict, frozen=True):
    path: str
    after: bool


class ListSteps(Strict, frozen=True):
    selector: Selector
    paths: Paths | None = None
    uid: Uid | None = None


class Steps(Value, frozen=True):
    steps: list[Step]


class ReadVersions(Strict, frozen=True):
    step: Name
    files: Annotated[list[Version], msgspec.Meta(max_length=MOST_READS)]
    uid: Uid | None = None
    workspace: str | None = None
    machine: Name | None = None


class Undo(Strict, frozen=True):
    selector: Selector
    paths: Paths | None = None
    force: bool | None = None
    dry_run: bool | None = None
    redo: bool | None = None
    search_path: Annotated[str, msgspec.Meta(max_length=LONGEST_SEARCH_PATH)] | None = None


class Undone(Value, frozen=True):
    """`undid` has the commands that were chosen, each as `SANDBOX/COMMAND: its words`. `undo` names this undo."""

    restored: list[str]
    left_alone: list[LeftAlone]
    skipped: list[str]
    undid: list[str]
    undo: str | None
    lacking: list[str]
    """The chosen commands that the history no longer has."""
    merged: list[str]
    """The restored files that keep someone's later changes in other lines."""
    forcible: bool
    """Whether `force` would put back more."""
    redone: bool
    """Whether it was an undo that was taken back."""


METHODS: dict[type[Strict], type[Value]] = {ListSteps: Steps, ReadVersions: Contents, Undo: Undone}
