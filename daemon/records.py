"""The records of the decision log. `log` adds the fields that all of them have."""

import msgspec

from intentcage.protocol.messages import Cause, Holder
from intentcage.protocol.words import as_bytes, lossless

VERSION = 1


def text(value: str | bytes) -> str:
    return lossless(value if isinstance(value, bytes) else as_bytes(value))


class Record(msgspec.Struct, frozen=True, tag_field="event"):
    pass


class SandboxStarted(Record, frozen=True, tag="sandbox.started"):
    workspace: str
    rules: str
    host_id: int
    idmapped: bool
    trees: list[str]
    warnings: list[str]


class SandboxEnded(Record, frozen=True, tag="sandbox.ended"):
    reason: str


class CommandStarted(Record, frozen=True, tag="command.started"):
    command: str
    pid: int
    argv: list[str]
    cwd: str


class CommandEnded(Record, frozen=True, tag="command.ended"):
    command: str
    exit_code: int
    timed_out: bool
    killed: str | None
    denials: int
    floor_calls: int


class Asked(Record, frozen=True):
    intent: str
    params: dict[str, list[str]]
    why: str
    by: str
    command: str | None
    rule: str


class IntentGranted(Asked, frozen=True, tag="intent.granted"):
    lease: str
    ttl: float
    rights: dict[str, list[str]]


class IntentRefused(Asked, frozen=True, tag="intent.refused"):
    reason: str


class LeaseRenewed(Record, frozen=True, tag="lease.renewed"):
    lease: str
    intent: str
    ttl: float


class LeaseEnded(Record, frozen=True, tag="lease.ended"):
    lease: str
    intent: str
    command: str | None
    cause: Cause
    uses: int
    holders: list[Holder]
    removed: list[str]


class Call(Record, frozen=True, tag="call"):
    command: str
    pid: int
    syscall: str
    access: str
    target: str
    verdict: str
    reason: str
    rule: str
    lease: str | None
    intent: str | None
    why: str | None
