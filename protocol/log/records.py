"""The records of the decision log, for all who write or read it. `lines` has the fields that all of them share."""

import enum

import msgspec

from intentcage.protocol.messages import Cause, ChangedPath, Holder, ImageChange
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
    isolation: str = "namespace"
    accelerator: str | None = None
    image: str | None = None
    image_digest: str | None = None
    added: list[str] = []  # folders, as --add-dir takes them
    user: str | None = None  # of the image's
    machine: bool = False  # its workspace lies in its image
    start: str | None = None  # where its files come from, if not from the image alone


class SandboxEnded(Record, frozen=True, tag="sandbox.ended"):
    reason: str


class CommandStarted(Record, frozen=True, tag="command.started"):
    command: str
    pid: int
    argv: list[str]
    cwd: str
    trace: str | None = None


class CommandEnded(Record, frozen=True, tag="command.ended"):
    command: str
    exit_code: int
    timed_out: bool
    killed: str | None
    denials: int
    floor_calls: int
    limits: list[str] = []
    slow_calls: int = 0
    changes: list[ChangedPath] | None = None  # None: it is not known, as in a staged sandbox
    changes_omitted: int = 0
    image_changes: list[ImageChange] = []
    skipped_changes: list[ImageChange] = []  # in the folders that the history skips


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
    trace: str | None = None
    held: str | None = None  # the call that it was granted for
    rule_at: str | None = None


class IntentRefused(Asked, frozen=True, tag="intent.refused"):
    reason: str
    rule_at: str | None = None
    by_rules: bool | None = None  # and not by a person, a limit or the host. None: an earlier release wrote the record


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


class Act(enum.StrEnum):
    """What an allowed write did."""

    MADE = "made"
    CHANGED = "changed"  # its content was cut or replaced
    OPENED = "opened"  # for writing, which no later call tells of
    METADATA = "metadata"
    REMOVED = "removed"
    MOVED = "moved"
    MOVED_AWAY = "moved_away"
    LINKED = "linked"
    NOTHING = "nothing"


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
    effect: Act | None = None
    moved_from: str | None = None
    rule_at: str | None = None
    pattern: str | None = None
    folder: str | None = None  # then `count` is of calls on new files in there, and `target` is the last of them
    minor: bool = False  # a denial that programs usually shrug off


class ConnectionEnded(Record, frozen=True, tag="connection.ended"):
    command: str
    pid: int
    target: str
    lease: str
    intent: str | None
    sent: int
    received: int
    seconds: float


class TrialStarted(Record, frozen=True, tag="trial.started"):
    file: str
    rules: str | None  # None: they came with the sandbox, and are not stored
    untried: list[str]


class TrialDiffers(Record, frozen=True, tag="trial.differs"):
    command: str | None
    access: str  # or `intent`, `lease` or `sandbox`
    target: str
    in_force: str
    would_be: str
    rule: str
    reason: str
    rule_at: str | None = None
    pattern: str | None = None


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
    placeholders: bool = False


class AnswerRemembered(Record, frozen=True, tag="approval.remembered"):
    """A yes that no request came before. It belongs to no sandbox."""

    request: str
    workspace: str
    intent: str


class AgentEmbedded(Record, frozen=True, tag="agent.embedded"):
    """It belongs to no sandbox."""

    workspace: str
    rules_file: str
    agent_session: str


class AnswerForgotten(Record, frozen=True, tag="approval.forgotten"):
    """It belongs to no sandbox."""

    request: str
    workspace: str
    intent: str


class LabelAdded(Record, frozen=True, tag="label.added"):
    labels: list[str]
    lease: str | None  # None: the controller or the session added them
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


class SnapshotTaken(Record, frozen=True, tag="snapshot.taken"):
    snapshot: str


class SnapshotOperated(Record, frozen=True, tag="snapshot.operated"):
    """It belongs to no sandbox."""

    snapshot: str
    action: str  # remove, export or import


class HistoryUndone(Record, frozen=True, tag="history.undone"):
    """It belongs to no sandbox."""

    commands: list[str]
    restored: int
    left_alone: int
    forced: bool
    paths: list[str]  # the first few that were restored
    redone: bool = False  # it took an undo of those commands back


class Checkpoint(Record, frozen=True, tag="log.checkpoint"):
    """It belongs to no sandbox. Each record is named as SEQ:HASH."""

    head: str
    previous: str | None  # the head of the checkpoint before
    interrupted: list[str]  # the daemon's own records after which another program wrote to the file
    key: str
    signature: str


class NotifyFailed(Record, frozen=True, tag="notify.failed"):
    """It belongs to no sandbox."""

    rule: str
    about: str
    reason: str
