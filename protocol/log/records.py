"""The records of the decision log, for all who write or read it. `lines` has the fields that all of them share."""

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
    name: str | None = None
    home: str = ""  # the caller's, which `~` in the rules stands for
    stage: str | None = None
    task: str = ""
    mandate: list[str] = []
    session: str | None = None
    isolation: str = "namespace"
    accelerator: str | None = None
    image: str | None = None
    image_digest: str | None = None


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
    limits: list[str] = []
    slow_calls: int = 0


class CommandKilled(Record, frozen=True, tag="command.killed"):
    """For what a command left running after its command.ended."""

    command: str
    reason: str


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
    labels: list[str] = []
    approval: str | None = None  # the request that a person said yes to
    in_mandate: bool | None = None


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
    used: dict[str, list[str]] = {}  # of the `rights` of intent.granted, those that take a call to use
    unused: dict[str, list[str]] = {}
    reason: str | None = None
    left_behind: list[str] = []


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
    count: int = 1  # how many equal calls it stands for


class ApprovalAsked(Asked, frozen=True, tag="approval.asked"):
    request: str
    reason: str
    rights: dict[str, list[str]]
    held: str | None
    argv: list[str] = []


class ApprovalAnswered(Record, frozen=True, tag="approval.answered"):
    request: str
    intent: str
    allowed: bool
    scope: str
    by_uid: int | None  # None: nobody answered


class AnswerForgotten(Record, frozen=True, tag="approval.forgotten"):
    """It belongs to no sandbox."""

    request: str
    workspace: str
    intent: str


class LabelAdded(Record, frozen=True, tag="label.added"):
    labels: list[str]
    lease: str | None  # None: the controller added them
    why: str


class Alert(Record, frozen=True, tag="alert"):
    rule: str
    reason: str
    examples: list[str]
    response: str


class Operated(Record, frozen=True, tag="sandbox.operated"):
    action: str  # revoke, freeze, thaw or kill
    by_uid: int


class RulesChanged(Record, frozen=True, tag="sandbox.rules"):
    rules: str


class RulesReloaded(Record, frozen=True, tag="rules.reloaded"):
    """It belongs to no sandbox. With `error`, the old rules stay in force."""

    rules: str
    error: str | None


class StageApplied(Record, frozen=True, tag="stage.applied"):
    stage: str
    applied: int
    refused: int
    forced: bool
    paths: list[str]  # the first few that were applied


class StageDiscarded(Record, frozen=True, tag="stage.discarded"):
    stage: str


class StageRolledBack(Record, frozen=True, tag="stage.rolled_back"):
    stage: str


class HistoryUndone(Record, frozen=True, tag="history.undone"):
    """It belongs to no sandbox."""

    commands: list[str]
    restored: int
    left_alone: int
    forced: bool
    paths: list[str]  # the first few that were restored
