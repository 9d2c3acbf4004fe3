"""What the jobs in `unprivileged/` tell the daemon."""

import os

import msgspec

from intentcage.protocol import stage as messages

JOBS = "intentcage.daemon.stage.unprivileged.jobs"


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


class Exported(msgspec.Struct, frozen=True):
    applied: list[bytes]
    refused: dict[bytes, str]
    baseline: bytes | None
