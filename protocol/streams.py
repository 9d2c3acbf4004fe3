"""The interface io.intentcage.streams: a command's streams in calls, for clients that cannot take descriptors."""

from typing import Annotated

import msgspec

from intentcage.protocol.messages import Nothing, Outcome, Spawn, Strict, TerminalSize, Value

Number = Annotated[int, msgspec.Meta(ge=0, le=2)]


class Read(Strict, frozen=True):
    sandbox: str
    command: str
    since: Annotated[int, msgspec.Meta(ge=0)] | None = None
    at_once: bool | None = None


class Piece(Value, frozen=True):
    stream: int
    data: bytes


class Output(Value, frozen=True):
    pieces: list[Piece]
    next: int
    skipped: int
    settled: bool
    ended: bool
    outcome: Outcome | None = None


class Write(Strict, frozen=True):
    sandbox: str
    command: str
    data: bytes


class Written(Value, frozen=True):
    open: bool


class Close(Strict, frozen=True):
    sandbox: str
    command: str
    stream: Number


class Resize(Strict, frozen=True):
    sandbox: str
    command: str
    size: TerminalSize


class ListDetached(Strict, frozen=True):
    sandbox: str


class Detached(Value, frozen=True):
    commands: list[str]


Call = Read | Write | Close | Resize | ListDetached

METHODS: dict[type[Strict], type[Value]] = {
    Read: Output,
    Write: Written,
    Close: Nothing,
    Resize: Nothing,
    ListDetached: Detached,
}


def ends_by_number(request: Spawn) -> dict[int, int]:
    """For each stream that the controller has: which of the command's outer ends it is."""
    if not request.terminal:
        return {number: number for number in range(2 if request.merge_output else 3)}
    piped = {number: place for place, number in enumerate(sorted(set(request.piped or ())), 1)}
    return {0: 0, 2 if 1 in piped else 1: 0} | piped
