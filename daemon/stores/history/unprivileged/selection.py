"""Finds the steps that a selector refers to."""

import os
from typing import NamedTuple

from intentcage.daemon.files.tree import lineage
from intentcage.daemon.stores.history.unprivileged import states
from intentcage.daemon.stores.history.unprivileged.folder import HistoryFolder, sandbox_of, started
from intentcage.daemon.stores.history.unprivileged.steps import StoredStep
from intentcage.daemon.stores.history.unprivileged.timeline import Catalogue, Entry, Timeline, is_of, relocation, stored
from intentcage.policy.patterns import is_under
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.history import Selector
from intentcage.protocol.words import printable, shown

_SHORTEST_ID = 4


class Chosen(NamedTuple):
    entries: list[Entry]  # oldest first
    timeline: Timeline
    paths: list[bytes] | None = None  # the paths of the partial undo that this one continues


def _of_workspace(catalogue: Catalogue, path: bytes) -> list[Entry]:
    """The steps of this folder or, if it has none, of the nearest ancestor. The search stops at a repository's top."""
    for folder in lineage(path):
        if (found := catalogue.of_folder(folder or b"/")) or os.path.lexists(folder + b"/.git"):
            return found
    return []


def _require_concerned(folder: HistoryFolder, entries: list[Entry], path: bytes) -> None:
    """Outside a repository, a folder belongs to the workspace above it only if the steps changed something in it."""
    top = entries[-1].moved(entries[-1].header.workspace) if entries else path
    if top == path or any(os.path.lexists(each + b"/.git") for each in lineage(top)):
        return
    if not any(is_under(span.path, path) for step in stored(folder, entries) for span in step.spans):
        raise IntentcageError(
            f"nothing was undone: the history has no such change of this folder. The workspace {shown(top)} above it "
            "has one. Name that with --workspace."
        )


def _of_sandbox(catalogue: Catalogue, wanted: str, path: bytes) -> list[Entry]:
    """The steps of the sandbox with this id, id prefix or name. A name means the last sandbox that had it."""
    names = catalogue.names
    ids = {sandbox_of(name) for name in names if len(wanted) >= _SHORTEST_ID and sandbox_of(name).startswith(wanted)}
    if wanted not in ids:
        headers = filter(None, map(catalogue.header_of, reversed(names)))
        named = next((header for header in headers if header.sandbox_name == wanted), None)
        ids = {named.sandbox} if named else ids
    if len(ids) > 1:
        raise IntentcageError(f"the ids of several sandboxes begin with {printable(wanted)}. Give more of it.")
    entries = catalogue.entries(name for name in names if sandbox_of(name) in ids)
    for folder in lineage(path) if entries else ():
        if is_of(entries[0].header, folder, states.identity_at(folder)):
            return [each._replace(moved=relocation(each.header.workspace, folder)) for each in entries]
    return entries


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


def _is_bare(selector: Selector) -> bool:
    return selector == Selector(selector.workspace)


def _named(catalogue: Catalogue, selector: Selector, workspace: bytes) -> list[Entry]:
    sandbox, command, lease = _split(selector)
    entries = _of_sandbox(catalogue, sandbox, workspace) if sandbox else _of_workspace(catalogue, workspace)
    if selector.since is not None:
        entries = [each for each in entries if started(each.name) >= selector.since * 1e9]
    if selector.session is not None:
        entries = [each for each in entries if each.header.session == selector.session]
    if command or lease:
        fitting = [x for x in entries if command in (None, x.header.command) and lease in (None, x.header.lease)]
        # Command ids such as c1 repeat in every sandbox.
        entries = [each for each in fitting if each.header.sandbox == fitting[-1].header.sandbox]
    return entries


def _has_changed(folder: HistoryFolder, entry: Entry) -> bool:
    return entry.is_dropped or any(step.has_changed for step in stored(folder, [entry]))


def _same_command(entries: list[Entry], one: Entry) -> list[Entry]:
    if one.header.alone:
        return [one]
    return [x for x in entries if (x.header.sandbox, x.header.command) == (one.header.sandbox, one.header.command)]


def to_list(folder: HistoryFolder, selector: Selector, workspace: bytes) -> list[StoredStep]:
    """Oldest first."""
    entries = [each for each in _named(Catalogue(folder), selector, workspace) if not each.is_dropped]
    if _is_bare(selector):
        last = next((each for each in reversed(entries) if _has_changed(folder, each)), None)
        entries = _same_command(entries, last) if last else []
    return stored(folder, entries)


def _going_on(timeline: Timeline, entry: Entry, force: bool) -> Chosen | None:
    """After a partial undo, the next one continues with the same steps."""
    undo = timeline.undos.get(entry.name)
    if not undo or undo.whole or (undo.stayed.final and not force):
        return None
    entries = [timeline.by_name[name] for name in entry.header.undoes if name in timeline.by_name]
    is_open = undo.stayed.paths or not undo.finished
    paths = list(map(entry.moved, entry.header.paths)) if entry.header.paths and is_open else None
    return Chosen(entries, timeline, paths)


def _require_no_open_undo(timeline: Timeline, last: Entry) -> None:
    """Refuses a bare --force that could mean a partial undo or a later command, since forcing overwrites files."""
    undo = max(timeline.undos.values(), key=lambda step: step.name, default=None)
    if undo and undo.stayed.paths and not undo.stayed.final and undo.name < last.name:
        earlier = timeline.by_name.get(undo.header.undoes[-1], last).header
        if last.name not in undo.header.undoes:
            raise IntentcageError(
                "nothing was undone: another command has changed files since the undo that left some alone. Say which "
                f"to force: --command {earlier.sandbox}/{earlier.command}, or --command "
                f"{last.header.sandbox}/{last.header.command} for the later one."
            )


def _last(folder: HistoryFolder, timeline: Timeline, *, redo: bool, force: bool) -> Chosen:
    """As in an editor: each undo goes further back, and a redo reverts an undo that no command has followed."""
    is_latest = True
    for entry in reversed(timeline.entries):
        is_open = entry.name not in timeline.undone and entry.name not in timeline.given_up
        # An earlier undo if we undo, or an earlier redo if we redo.
        if entry.header.undoes and timeline.takes_back(entry) != redo:
            if is_latest and (chosen := _going_on(timeline, entry, force)):
                return chosen
            is_latest = False
        elif redo and not entry.header.undoes:
            if _has_changed(folder, entry):
                break
        elif is_open and _has_changed(folder, entry):
            if force and not redo:
                _require_no_open_undo(timeline, entry)
            return Chosen(_same_command(timeline.entries, entry), timeline)
    return Chosen([], timeline)


def to_undo(folder: HistoryFolder, selector: Selector, workspace: bytes, *, redo: bool, force: bool) -> Chosen:
    catalogue = Catalogue(folder)
    entries = _named(catalogue, selector, workspace)
    if _is_bare(selector):
        chosen = _last(folder, Timeline(folder, entries), redo=redo, force=force)
    elif entries:
        last = entries[-1]
        every = catalogue.of_folder(top := last.moved(last.header.workspace))
        if last.name not in {each.name for each in every}:
            raise IntentcageError(
                f"nothing was undone: {shown(top)} is no longer the folder that was changed. If that was renamed, "
                "run the undo in it."
            )
        names = {each.name for each in entries}
        # Leave out an undo whose steps are all chosen too: undoing it would only redo them.
        own = [each for each in entries if not each.header.undoes or not names.issuperset(each.header.undoes)]
        chosen = Chosen(own, Timeline(folder, every))
    else:
        chosen = Chosen([], Timeline(folder, []))
    if not _split(selector)[0]:
        _require_concerned(folder, chosen.entries, workspace)
    return chosen
