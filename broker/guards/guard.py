"""The interface of a guard: the paths that it watches, and its hooks before a read or a change.

A guard is called only for paths that it watches, and the native loop hands exactly those paths to Python. So a path
missing from `watches` is missed by both loops alike, and the guard's own tests catch that.
"""

import enum
from collections.abc import Callable, Iterable
from typing import NamedTuple

from intentcage.broker.call import Inject, TrappedCall
from intentcage.broker.keeper_protocol import Change
from intentcage.broker.permit import Permit
from intentcage.broker.resolve import Entry, Pinned
from intentcage.broker.state import LiveLease
from intentcage.policy.decide import Policy
from intentcage.policy.leases import Subject
from intentcage.policy.patterns import Name
from intentcage.policy.rules import Forbid

Waiver = Callable[[Forbid], bool]
"""Selects the forbids to ignore for one call."""


class Use(enum.IntEnum):
    """A watch on one use also covers the uses listed after it."""

    READ = enum.auto()
    CHANGE = enum.auto()
    REMOVE = enum.auto()


class Watch(NamedTuple):
    names: tuple[Name, ...]  # a pattern anchored at the root, matched against the lower-case path
    use: Use
    exact: bool  # if false, the watch also covers everything beneath


class Making(NamedTuple):
    """How the handler is to create a new file."""

    leases: list[LiveLease] | None = None  # only these may allow it
    instead: Callable[[int, LiveLease], Inject] | None = None  # maps the new file's O_RDWR descriptor to the answer


class Guard:
    """Each method may raise OSError to deny the call, or Hold to have it retried later. None means no opinion."""

    def watches(self, policy: Policy) -> Iterable[Watch] | None:
        """None if the guard acts only on forbidden or unleased paths, which the native loop never allows by itself."""
        return None

    def recognise(self, call: TrappedCall, path: bytes, pinned: int | None) -> bytes | None:
        """Runs before any use of an existing file. Returns its content if that content lifts a forbid for this call."""
        return None

    def read_forbidden(self, call: TrappedCall, found: Pinned) -> bytes | None:
        """Content to serve instead of a file that neither the floor nor a lease allows reading."""
        return None

    def read_allowed(self, call: TrappedCall, found: Pinned) -> bytes | None:
        """Content to serve instead of a file that the floor allows reading."""
        return None

    def before_writing(self, call: TrappedCall, found: Pinned, flags: int) -> Inject | None:
        """A descriptor to hand out instead of opening an existing file for writing."""
        return None

    def before_making(self, call: TrappedCall, entry: Entry, flags: int, mode: int) -> Inject | Making | None:
        """A descriptor to hand out instead of creating a file, or instructions for creating it."""
        return None

    def before_changing(self, call: TrappedCall, path: bytes, subject: Subject, change: Change) -> None:
        """Runs before `path` is created, renamed to or removed, and before any other change except by an open."""

    def waiver(self, call: TrappedCall, path: bytes, subject: Subject, target: bytes | None) -> Waiver | None:
        """The forbids to waive for a removal, a new folder, or a new symlink to `target`."""
        return None

    def before_naming(self, call: TrappedCall, path: bytes, leave: Permit) -> None:
        """Runs after a lease has allowed a new directory entry, and before it is created."""

    def rename_instead(self, call: TrappedCall, old: Entry, new: Entry, flags: int) -> bool:
        """Runs when a file is renamed to a watched path. Returns True if the guard handled it, and `old` is gone."""
        return False

    def before_renaming(self, call: TrappedCall, old: Entry, new: Entry) -> None:
        """Runs before the real rename of anything to a watched path."""
