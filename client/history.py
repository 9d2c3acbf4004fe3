"""The history, for both clients: see what leases changed, and undo it."""

import datetime
import os
import stat
import time
from typing import TypedDict

from intentcage.client.embedded import StrPath
from intentcage.client.stage import Paths, listed
from intentcage.client.values import Duration, How, seconds
from intentcage.client.wire import Connections, Steps
from intentcage.protocol import history as m
from intentcage.protocol import stage


class Selection(TypedDict, total=False):
    """Which steps are meant. With none of the last five, those of the last command that changed the workspace."""

    workspace: StrPath
    """The folder, or one inside it. Default: this one."""
    machine: str | None
    """In its place: a machine, which has a history of its own, by its id or name."""
    sandbox: str | None
    """An id, its first four or more digits, or a name."""
    command: str | None
    """Such as `c1`, which is the last one of that id, or `SANDBOX/c1`."""
    lease: str | None
    session: str | None
    since: Duration | datetime.datetime | None
    """A moment, or so long ago."""


def _moment(since: Duration | datetime.datetime | None) -> float | None:
    if since is None:
        return None
    if isinstance(since, datetime.datetime):
        return max(since.timestamp(), 0)
    return max(time.time() - (seconds(since) or 0), 0)


def selector(connections: Connections, selection: Selection) -> m.Selector:
    if unknown := selection.keys() - Selection.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    workspace = connections.absolute(selection.get("workspace", "."))
    ids = selection.get("sandbox"), selection.get("command"), selection.get("lease")
    return m.Selector(
        workspace, *ids, _moment(selection.get("since")), selection.get("session"), selection.get("machine")
    )


def changes(connections: Connections, chosen: m.Selector, paths: Paths, uid: int | None = None) -> Steps[list[m.Step]]:
    return (yield from connections.call(m.ListSteps(chosen, listed(paths), uid), m.Steps))[0].steps


def undo(connections: Connections, chosen: m.Selector, how: How, *, redo: bool = False) -> Steps[m.Undone]:
    search_path = None if connections.route.far else os.environ.get("PATH")
    request = m.Undo(chosen, listed(how.paths), how.force, how.dry_run, redo, search_path)
    return (yield from connections.call(request, m.Undone))[0]


def redo(connections: Connections, workspace: StrPath, machine: str | None, how: How) -> Steps[m.Undone]:
    return undo(connections, m.Selector(connections.absolute(workspace), machine=machine), how, redo=True)


def _as_staged(change: m.KeptChange) -> list[stage.Change]:
    """A diff knows a move as a removal, and a new file that says where it came from."""
    kind = stage.ChangeKind.MODIFIED
    if change.moved_from is None:
        return [stage.Change(change.path, kind, change.before, change.after, None, None)]
    source = None if change.after and stat.S_ISDIR(change.after.mode) else change.moved_from
    return [
        stage.Change(change.moved_from, kind, change.before, None, None, None),
        stage.Change(change.path, kind, None, change.after, source, None),
    ]


def diff(connections: Connections, step: m.Step, raw: bool, uid: int | None = None) -> Steps[str]:
    from intentcage.client.stage_diff import Diff  # with difflib, which most clients never need

    found = Diff([each for change in step.changes for each in _as_staged(change)], raw=raw)

    def request(sides: list[stage.Side]) -> m.ReadVersions:
        return m.ReadVersions(
            step.id, [m.Version(side.path, side.staged) for side in sides], uid, step.workspace, step.machine
        )

    return found.fetch_and_render(connections, request)
