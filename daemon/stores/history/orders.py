"""Messages between the daemon and a keeper, and the arguments of the history's jobs."""

import msgspec

from intentcage.daemon.caller import Caller
from intentcage.daemon.files.findings import Repository
from intentcage.policy.history import HistoryRules
from intentcage.protocol.history import Selector
from intentcage.protocol.messages import Effect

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
    """Sent with the caller's view, the two sockets to the broker and, unless `unusable`, the user's history folder."""

    caller: Caller
    workspace: bytes
    sandbox: str
    sandbox_name: str | None
    session: str | None
    unusable: str | None
    is_an_overlay: bool


class SetLimits(msgspec.Struct, frozen=True):
    rules: HistoryRules  # its patterns start at the root
    repositories: list[Repository]


class WatchLease(msgspec.Struct, frozen=True):
    """Sent with a descriptor for each of `roots`, the host folders that the lease can write in."""

    lease: str
    intent: str
    why: str
    roots: list[bytes]
    alone: bool


class NameCommand(msgspec.Struct, frozen=True):
    """An interpreter is named anew for each cell. That is answered, once the files that it has open are saved."""

    command: str
    argv: list[str]
    shown_as: str
    leases: list[str] | None = None  # under which it opened them
    written: list[bytes] = []


class EndStep(msgspec.Struct, frozen=True):
    """Answered with what an interpreter has changed since it was last named."""

    command: str
    leases: list[str]


class FinishLease(msgspec.Struct, frozen=True):
    """No process has the lease's files open any more. The answer carries `locks`."""

    lease: str


class FinishCommand(msgspec.Struct, frozen=True):
    """All of the command's processes have exited. There is no answer."""

    command: str


class TellChanges(msgspec.Struct, frozen=True):
    """Asks for a command's `changes`. Sent without `leases` exactly once for each command."""

    command: str
    leases: list[str] | None = None  # only its changes under these leases, while it is still running


Order = SetLimits | WatchLease | NameCommand | EndStep | FinishLease | FinishCommand | TellChanges


class KeeperAnswer(msgspec.Struct, frozen=True):
    locks: list[bytes] = []  # git lock files that the lease created and left behind
    changes: list[tuple[bytes, Effect, bytes | None]] = []
    omitted: int = 0
