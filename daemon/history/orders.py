"""What the daemon and a keeper say to each other, and what the history's jobs are told."""

import msgspec

from intentcage.daemon.caller import Caller
from intentcage.daemon.files.findings import Repository
from intentcage.policy.history import HistoryRules
from intentcage.protocol.history import Selector
from intentcage.protocol.messages import Effect

JOBS = "intentcage.daemon.history.unprivileged.jobs"
MOST_IN_OUTCOME = 10_000


class UndoOrder(msgspec.Struct, frozen=True):
    selector: Selector
    workspace: bytes
    paths: list[bytes] | None
    redo: bool
    force: bool
    dry_run: bool
    search_path: bytes


class KeeperSetup(msgspec.Struct, frozen=True):
    """With the two channels to the broker and, unless it is `unusable`, the user's folder of the history."""

    caller: Caller
    workspace: bytes
    sandbox: str
    sandbox_name: str | None
    session: str | None
    unusable: str | None
    repositories: list[Repository]


class SetLimits(msgspec.Struct, frozen=True):
    rules: HistoryRules  # its patterns start at the root


class WatchLease(msgspec.Struct, frozen=True):
    """With a descriptor of each of the host's folders that it can write in."""

    lease: str
    intent: str
    why: str
    roots: list[bytes]


class NameCommand(msgspec.Struct, frozen=True):
    command: str
    argv: list[str]


class FinishLease(msgspec.Struct, frozen=True):
    """Nothing holds its files any more. The answer has `locks`."""

    lease: str


class FinishCommand(msgspec.Struct, frozen=True):
    """None of its processes is left. There is no answer."""

    command: str


class TellChanges(msgspec.Struct, frozen=True):
    """Without `leases` it is asked once for each command. The answer has `changes`."""

    command: str
    leases: list[str] | None = None  # only what it did under these, while it runs on


Order = SetLimits | WatchLease | NameCommand | FinishLease | FinishCommand | TellChanges


class KeeperAnswer(msgspec.Struct, frozen=True):
    locks: list[bytes] = []  # those of git's that were made and are still there
    changes: list[tuple[bytes, Effect, bytes | None]] = []
    omitted: int = 0
