"""What the jobs in `unprivileged/` tell the daemon."""

import os
from collections.abc import Collection

import msgspec

from intentcage.policy.places import Places
from intentcage.policy.rules import Rules
from intentcage.protocol import stage as messages


class FoundChange(msgspec.Struct, frozen=True, array_like=True):
    path: bytes
    kind: messages.ChangeKind
    host: messages.File | None
    staged: messages.File | None
    moved_from: bytes | None
    conflict: str | None

    def message(self) -> messages.Change:
        path = os.fsdecode(self.path) or "."
        moved_from = None if self.moved_from is None else os.fsdecode(self.moved_from)
        return messages.Change(path, self.kind, self.host, self.staged, moved_from, self.conflict)


class Compared(msgspec.Struct, frozen=True):
    changes: list[FoundChange]
    unneeded: list[bytes]  # what the upper folder has that is no change
    baseline: bytes | None  # if it has moved up


class Applying(msgspec.Struct, frozen=True):
    """What the job that applies is told."""

    paths: Collection[bytes]
    force: bool
    spare: bytes
    writer: tuple[int, int, tuple[int, ...]]  # the ids to write with. They are the caller's, unless that is root
    rules: Rules
    places: Places  # with the workspace, the home and the daemon's own files. The job finds the rest
    session: str | None


class Exported(msgspec.Struct, frozen=True):
    applied: list[bytes]
    refused: dict[bytes, str]
    conflicts: set[bytes]
    baseline: bytes | None
