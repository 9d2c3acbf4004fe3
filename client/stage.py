"""Staged work, for both clients: see it, apply it, drop it, and roll it back."""

import os
from collections.abc import Iterable

from intentcage.client.embedded import StrPath
from intentcage.client.wire import Connections, Steps
from intentcage.protocol import stage as m
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.messages import Nothing
from intentcage.protocol.words import printable

Paths = StrPath | Iterable[StrPath] | None


class ApplyRefused(IntentcageError):
    """Some changes were not applied, and are still staged. `applied` has the paths of the others."""

    def __init__(self, applied: list[str], refused: list[m.Refused]) -> None:
        super().__init__(applied, refused)
        self.applied = applied
        self.refused = refused

    def __str__(self) -> str:
        first, *more = self.refused
        return f"did not apply {printable(first.path)}: {first.reason}" + (f" (and {len(more)} more)" if more else "")


def listed(paths: Paths) -> list[str] | None:
    if paths is None:
        return None
    return [os.fsdecode(path) for path in ([paths] if isinstance(paths, str | bytes | os.PathLike) else paths)]


def stage_field(stage: bool | str | None) -> str | None:
    """What CreateSandbox takes for the keyword `stage`."""
    if stage == "":
        raise IntentcageError("a stage's name cannot be empty")
    return stage if isinstance(stage, str) else "" if stage else None


class StageCalls:
    def __init__(self, connections: Connections, name: str, workspace: str) -> None:
        self._connections = connections
        self.name = name
        self.workspace = workspace

    @classmethod
    def find(cls, connections: Connections, name: str | None, workspace: StrPath) -> "Steps[StageCalls]":
        found, _ = yield from connections.call(m.FindStage(connections.absolute(workspace), name), m.Found)
        return cls(connections, found.stage, found.workspace)

    def changes(self, paths: Paths) -> Steps[list[m.Change]]:
        return (yield from self._connections.call(m.ListChanges(self.name, listed(paths)), m.Changes))[0].changes

    def diff(self, paths: Paths, raw: bool) -> Steps[str]:
        from intentcage.client.stage_diff import Diff  # with difflib, which most clients never need

        diff = Diff((yield from self.changes(paths)), raw=raw)
        return (yield from diff.fetch_and_render(self._connections, lambda sides: m.Read(self.name, sides)))

    def apply(self, paths: Paths, force: bool) -> Steps[list[str]]:
        reply, _ = yield from self._connections.call(m.Apply(self.name, listed(paths), force), m.Applied)
        if reply.refused:
            raise ApplyRefused(reply.applied, reply.refused)
        return reply.applied

    def discard(self) -> Steps[bool]:
        return (yield from self._connections.call(m.Discard(self.name), m.Discarded))[0].found

    def checkpoint(self) -> Steps[None]:
        yield from self._connections.call(m.Checkpoint(self.name), Nothing)

    def rollback(self) -> Steps[None]:
        yield from self._connections.call(m.RollBack(self.name), Nothing)
