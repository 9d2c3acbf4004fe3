"""Work that root must not do itself, because it reads what a command chose. A child does it with a user's rights."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

import msgspec

from intentcage.daemon.caller import Caller
from intentcage.protocol.errors import IntentcageError

T = TypeVar("T")


class Job(msgspec.Struct, frozen=True):
    """The function is called with the job's descriptors and then its arguments. The daemon never loads its module."""

    module: str
    function: str
    caller: Caller
    arguments: tuple[object, ...] = ()
    in_our_mounts: bool = False  # it sees what the thread that runs it sees
    as_owner: bool = False  # the modes of the caller's own files do not stop it
    stays: bool = False  # for that caller's next job of its kind. It must be safe to do twice


class JobDied(IntentcageError):
    pass


class Jobs(Protocol):
    def run(self, job: Job, fds: Sequence[int], result: type[T], lock: int | None = None) -> T:
        """From a thread of its own. The result is checked against its type. Raises IntentcageError or OSError.

        The job keeps `lock` open. It outlives a killed daemon by a moment, in which no other daemon may take over.
        """
