"""Work that the daemon does not do, because it reads what a command chose. A child does it with a user's rights."""

import enum
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol, TypeVar

import msgspec

from intentcage.daemon.caller import Caller
from intentcage.protocol.errors import IntentcageError

T = TypeVar("T")


class JobKind(enum.Enum):
    """All that a job can be. daemon/linux/process/job_functions.py has their code, which the daemon never loads."""

    SURVEY = enum.auto()
    FIND_SURROUNDINGS = enum.auto()
    FIND_COMMITTED = enum.auto()
    FIND_BROUGHT = enum.auto()
    INFER = enum.auto()
    NOTIFY = enum.auto()
    LIST_STEPS = enum.auto()
    READ_VERSIONS = enum.auto()
    UNDO = enum.auto()
    READ_MARKS = enum.auto()
    COMPARE_STAGE = enum.auto()
    READ_STAGE = enum.auto()
    RENEW_BASELINE = enum.auto()
    APPLY_STAGE = enum.auto()
    OBTAIN_IMAGE = enum.auto()
    LIST_IMAGES = enum.auto()
    PRUNE_IMAGES = enum.auto()
    CAPTURE_LAYER = enum.auto()
    EXPORT_SNAPSHOT = enum.auto()
    IMPORT_SNAPSHOT = enum.auto()
    OBTAIN_VM = enum.auto()
    OBTAIN_WASM = enum.auto()


class Job(msgspec.Struct, frozen=True):
    """Its function is called with the job's descriptors and then its arguments."""

    kind: JobKind
    caller: Caller
    arguments: tuple[object, ...] = ()
    in_our_mounts: bool = False  # it sees what the thread that runs it sees, and not its caller's view
    as_owner: bool = False  # the modes of the caller's own files do not stop it
    stays: bool = False  # for that caller's next job of its kind. It must be safe to do twice


class Workplace(NamedTuple):
    """As whom, and in which view, the keeper and the jobs work on one sandbox's workspace."""

    user: Caller
    view: int | None  # None: the user's own, as it is now
    history: Callable[[], AbstractContextManager[int]]  # opens its folder. Raises IntentcageError
    is_an_overlay: bool = False


class Finished(msgspec.Struct, frozen=True):
    """Without an error, the result is in the file that the job came in."""

    error: bytes | None = None
    errno: int | None = None  # of an OSError
    cause: int | None = None  # of the OSError behind another error


class JobDied(IntentcageError):
    pass


class Jobs(Protocol):
    def run(
        self, job: Job, fds: Sequence[int], result: type[T], lock: int | None = None, *, view: int | None = None
    ) -> T:
        """From a thread of its own. The result is checked against its type. Raises IntentcageError or OSError.

        The job keeps `lock` open. It outlives a killed daemon by a moment, in which no other daemon may take over.
        It sees `view`, or else its caller's.
        """

    def dismiss(self, view: int) -> None:
        """From a thread of its own. Ends the jobs that have stayed in that view."""
