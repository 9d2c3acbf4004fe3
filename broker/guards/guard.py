"""The interface of a guard: the names that it watches, and what it does before a read or a change.

A guard hears only of what it watches, and the native loop leaves just those paths to Python. So a name that a guard
forgets is missed under both loops, where its own tests see that.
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
"""Chooses the forbids that do not stand against a call."""


class Use(enum.IntEnum):
    """Whoever watches one of these also hears of the later ones."""

    READ = enum.auto()
    CHANGE = enum.auto()
    REMOVE = enum.auto()


class Watch(NamedTuple):
    names: tuple[Name, ...]  # a pattern from the root, for the path in lower case
    use: Use
    exact: bool  # it does not cover what lies beneath


class Making(NamedTuple):
    """How the handler is to make a new file."""

    leases: list[LiveLease] | None = None  # only these may allow it
    instead: Callable[[int, LiveLease], Inject] | None = None  # from the file, open to read and write, to the answer


class Guard:
    """Each method may raise OSError to deny the call, or Hold to have it decided again. None means no opinion."""

    def watches(self, policy: Policy) -> Iterable[Watch] | None:
        """None if it acts only where a forbid names the path, or no lease covers it. The native loop allows neither."""
        return None

    def recognise(self, call: TrappedCall, path: bytes, pinned: int | None) -> bytes | None:
        """Before any use of a file that exists: its content, if that lifts a forbid for this call."""
        return None

    def read_forbidden(self, call: TrappedCall, found: Pinned) -> bytes | None:
        """What may be read in the place of a file that neither the floor nor a lease allows."""
        return None

    def read_allowed(self, call: TrappedCall, found: Pinned) -> bytes | None:
        """What is read in the place of a file that the floor allows."""
        return None

    def before_writing(self, call: TrappedCall, found: Pinned, flags: int) -> Inject | None:
        """What is opened in the place of a file that exists."""
        return None

    def before_making(self, call: TrappedCall, entry: Entry, flags: int, mode: int) -> Inject | Making | None:
        """What is opened in the place of a new file, or how that is made."""
        return None

    def before_changing(self, call: TrappedCall, path: bytes, subject: Subject, change: Change) -> None:
        """Before a name is made, moved to or removed, and before its file is changed other than by an open."""

    def waiver(self, call: TrappedCall, path: bytes, subject: Subject, target: bytes | None) -> Waiver | None:
        """For a removal, a new folder, or a new link to `target`."""
        return None

    def before_naming(self, call: TrappedCall, path: bytes, leave: Permit) -> None:
        """Once a lease has allowed a new name."""

    def rename_instead(self, call: TrappedCall, old: Entry, new: Entry, flags: int) -> bool:
        """For a file that gets a watched name. Returns whether the guard has done that itself, and `old` is gone."""
        return False

    def before_renaming(self, call: TrappedCall, old: Entry, new: Entry) -> None:
        """Before the kernel gives anything a watched name."""
