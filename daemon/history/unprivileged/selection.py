"""Finds the steps that a selector means."""

import contextlib
import os
from collections.abc import Iterator

from intentcage.daemon.files.tree import closing
from intentcage.daemon.history.unprivileged import journal
from intentcage.daemon.history.unprivileged.folder import HistoryFolder, hashed, sandbox_of, started, workspace_of
from intentcage.daemon.history.unprivileged.states import is_rewrite
from intentcage.daemon.history.unprivileged.steps import StoredStep
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.history import Selector
from intentcage.protocol.words import printable

_SHORTEST_ID = 4

Headed = tuple[str, journal.Header]


def headed(folder: HistoryFolder, names: list[str]) -> Iterator[Headed]:
    for name in names:
        with contextlib.suppress(FileNotFoundError), closing(folder.open(name)) as fd:  # it has just been dropped
            if header := journal.read_header(fd, name):
                yield name, header


def stored(folder: HistoryFolder, names: list[str]) -> list[StoredStep]:
    found = []
    for name, header in headed(folder, names):
        with contextlib.suppress(FileNotFoundError):
            found.append(StoredStep(folder, name, header))
    return found


def _of_workspace(names: list[str], path: bytes) -> list[str]:
    """Of this folder or, if it has none, of the nearest one above."""
    while not (found := [name for name in names if workspace_of(name) == hashed(path)]) and path != b"/":
        path = os.path.dirname(path)
    return found


def _of_sandbox(folder: HistoryFolder, names: list[str], wanted: str) -> list[str]:
    """By its id, by the start of that, or by its name. A name means the last sandbox that had it."""
    ids = {sandbox_of(name) for name in names if len(wanted) >= _SHORTEST_ID and sandbox_of(name).startswith(wanted)}
    if wanted not in ids:
        named = next((header for _, header in headed(folder, names[::-1]) if header.sandbox_name == wanted), None)
        ids = {named.sandbox} if named else ids
    if len(ids) > 1:
        raise IntentcageError(f"the ids of several sandboxes begin with {printable(wanted)}. Give more of it.")
    return [name for name in names if sandbox_of(name) in ids]


def _split(selector: Selector) -> tuple[str | None, str | None, str | None]:
    """The sandbox, the command and the lease. Either of the last two may be written as SANDBOX/ID."""
    sandbox = selector.sandbox
    ids = []
    for given in (selector.command, selector.lease):
        within, _, id = (given or "").rpartition("/")
        if given and not id:
            raise IntentcageError(f"{printable(given)} names nothing. Write an id such as c1, or SANDBOX/c1.")
        sandbox = sandbox or within or None
        ids.append(id or None)
    return sandbox, ids[0], ids[1]


def _last_command(folder: HistoryFolder, names: list[str], *, to_undo: bool) -> list[str]:
    """After an undo that was not whole, the next one goes on with the same steps."""
    for name in reversed(names):
        for last in stored(folder, [name]):
            if to_undo and last.header.undoes and not last.whole:
                return [each for each in folder.steps() if each in last.header.undoes]
            if last.skipped or any(not (span.same or is_rewrite(span.before, span.after)) for span in last.spans):
                together = [each for each in names if sandbox_of(each) == last.header.sandbox]
                return [each for each, header in headed(folder, together) if header.command == last.header.command]
    return []


def select(folder: HistoryFolder, selector: Selector, workspace: bytes, *, to_undo: bool) -> list[StoredStep]:
    """Oldest first."""
    sandbox, command, lease = _split(selector)
    names = folder.steps()
    names = _of_sandbox(folder, names, sandbox) if sandbox else _of_workspace(names, workspace)
    if selector.since is not None:
        names = [name for name in names if started(name) >= selector.since * 1e9]
    if selector.session is not None:
        names = [name for name, header in headed(folder, names) if header.session == selector.session]
    if command or lease:
        fitting = [
            name
            for name, header in headed(folder, names)
            if command in (None, header.command) and lease in (None, header.lease)
        ]
        names = [name for name in fitting if sandbox_of(name) == sandbox_of(fitting[-1])]  # each sandbox has a c1
    elif not sandbox and selector.since is None and selector.session is None:
        names = _last_command(folder, names, to_undo=to_undo)
    return stored(folder, names)
