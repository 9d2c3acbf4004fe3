"""The messages by which staged work is listed, read, applied and dropped: the interface io.intentcage.stage."""

import enum
from typing import Annotated

import msgspec

from intentcage.protocol.messages import Nothing, Strict, Value

INTERFACE = "io.intentcage.stage"
MOST_PATHS = 4096
MOST_READS = 1024
LARGEST_READ = 2 * 2**20

Paths = Annotated[list[str], msgspec.Meta(max_length=MOST_PATHS)]


class StageState(Value, frozen=True):
    """With `problem`, its changes could not be counted."""

    name: str
    workspace: str
    created: float
    in_use: bool
    changes: int
    problem: str | None


class File(Value, frozen=True):
    """`mode` is st_mode, so it has the file's type too."""

    mode: int
    size: int


class ChangeKind(enum.StrEnum):
    ADDED = "added"
    MODIFIED = "modified"
    DELETED = "deleted"


class Change(Value, frozen=True):
    """`path` starts at the workspace. `conflict` says why applying it would be refused."""

    path: str
    kind: ChangeKind
    host: File | None
    staged: File | None
    moved_from: str | None
    conflict: str | None


class Refused(Value, frozen=True):
    path: str
    reason: str
    conflict: bool = False  # the host has changed it meanwhile, and `force` would write it


class Side(Strict, frozen=True):
    path: str
    staged: bool


class Content(Value, frozen=True):
    base64: str
    problem: str | None


class ListStages(Strict, frozen=True):
    pass


class Stages(Value, frozen=True):
    stages: list[StageState]


class FindStage(Strict, frozen=True):
    workspace: str
    stage: str | None = None


class Found(Value, frozen=True):
    stage: str
    workspace: str


class ListChanges(Strict, frozen=True):
    stage: str
    paths: Paths | None = None


class Changes(Value, frozen=True):
    changes: list[Change]


class Read(Strict, frozen=True):
    stage: str
    files: Annotated[list[Side], msgspec.Meta(max_length=MOST_READS)]


class Contents(Value, frozen=True):
    contents: list[Content]


class Apply(Strict, frozen=True):
    stage: str
    paths: Paths | None = None
    force: bool | None = None


class Applied(Value, frozen=True):
    applied: list[str]
    refused: list[Refused]


class Discard(Strict, frozen=True):
    stage: str


class Discarded(Value, frozen=True):
    found: bool


class Checkpoint(Strict, frozen=True):
    stage: str


class RollBack(Strict, frozen=True):
    stage: str


METHODS: dict[type[Strict], type[Value]] = {
    ListStages: Stages,
    FindStage: Found,
    ListChanges: Changes,
    Read: Contents,
    Apply: Applied,
    Discard: Discarded,
    Checkpoint: Nothing,
    RollBack: Nothing,
}
