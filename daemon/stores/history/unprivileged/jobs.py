"""The jobs on a user's history. Each takes the descriptor of that user's history folder first."""

import base64
import contextlib
import functools
import os
import shlex
import stat
from collections.abc import Callable, Iterator

from intentcage.daemon.files import copies
from intentcage.daemon.stores.history.orders import UndoOrder
from intentcage.daemon.stores.history.unprivileged import journal, selection, states
from intentcage.daemon.stores.history.unprivileged.contents import Contents
from intentcage.daemon.stores.history.unprivileged.folder import CannotKeep, HistoryFolder, started
from intentcage.daemon.stores.history.unprivileged.recorder import keeping, own_step
from intentcage.daemon.stores.history.unprivileged.states import FileState, Roots
from intentcage.daemon.stores.history.unprivileged.steps import Relocation, Span, StoredStep, effects, together
from intentcage.daemon.stores.history.unprivileged.timeline import Catalogue, Entry, is_of, relocation, stored
from intentcage.daemon.stores.history.unprivileged.undo import git_itself
from intentcage.daemon.stores.history.unprivileged.undo.plan import Hope, Plan, within
from intentcage.daemon.stores.history.unprivileged.undo.undoing import Undoing
from intentcage.kernel.files import closing
from intentcage.policy.history import HistoryRules
from intentcage.policy.places import Places
from intentcage.protocol import history as messages
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.framing import frame
from intentcage.protocol.messages import Value, reply_for
from intentcage.protocol.outputs import group_of
from intentcage.protocol.stage import LARGEST_READ, Content, File
from intentcage.protocol.stage import Contents as ReadContents
from intentcage.protocol.words import shown

_WORDS_SHOWN = 60
_NO_ROOM = "the history had no room for it"


def _as_reply(value: Value) -> bytes:
    """Encodes the reply as JSON, since only that encoding carries names that are not UTF-8."""
    return frame(reply_for(value)["parameters"])[:-1]


@contextlib.contextmanager
def _everywhere() -> Iterator[Roots]:
    with closing(os.open("/", os.O_PATH)) as root:
        yield Roots({b"/": root})


def _short(path: bytes, workspace: bytes) -> str:
    return os.fsdecode(Places(workspace, b"").shown(path))


def _absolute(paths: list[bytes] | None, steps: list[StoredStep]) -> set[bytes] | None:
    if paths is None or not steps:
        return None
    found = {os.path.normpath(os.path.join(steps[-1].header.workspace, path)) for path in paths}
    return {b"" if path == b"/" else path for path in found}


def _file(state: FileState | None) -> File | None:
    return File(state.mode, state.size) if state else None


def _listed(step: StoredStep, spans: dict[bytes, Span], paths: set[bytes] | None, room: int) -> messages.Step:
    header = step.header
    chosen = within(spans, paths)
    changes = [
        messages.KeptChange(
            path=_short(span.path, header.workspace),
            kind=kind,
            before=_file((source or span).before),
            after=_file(span.after),
            moved_from=_short(source.path, header.workspace) if source else None,
        )
        for span, kind, source in effects(chosen)
    ]
    if len(changes) > room:  # source is the last to be left out
        changes.sort(key=lambda each: group_of(each.path) is not None)
    return messages.Step(
        id=step.name,
        time=started(step.name) / 1e9,
        workspace=os.fsdecode(header.workspace),
        sandbox=header.sandbox,
        command=header.command,
        lease=header.lease,
        intent=header.intent,
        why=header.why,
        argv=header.argv,
        running=step.running,
        changes=changes[:room],
        omitted=max(len(changes) - room, 0),
        skipped=[] if paths else sorted({_short(path, header.workspace) for path in step.skipped}),
    )


def list_steps(
    fd: int, rules: HistoryRules, selector: messages.Selector, workspace: bytes, paths: list[bytes] | None
) -> bytes:
    folder = HistoryFolder(fd, rules)
    folder.drop_expired()
    steps = selection.to_list(folder, selector, workspace)
    found = []
    room = messages.MOST_LISTED
    with _everywhere() as roots:
        for step in steps:
            found.append(_listed(step, together(step.settled(roots)), _absolute(paths, steps), room))
            room -= len(found[-1].changes)
    return _as_reply(messages.Steps([step for step in found if step.changes or step.omitted or step.skipped]))


def _version(
    span: Span, after: bool, spans: dict[bytes, Span], own: Contents, later: Callable[[], Contents], roots: Roots
) -> bytes | str:
    """The bytes before or after the span, or why they are missing. Loading `later` steps is slow, so it comes last."""
    state = span.after if after else span.before
    if state is None or not (state.is_regular or stat.S_ISLNK(state.mode)):
        return "it is neither a file nor a link"
    if not state.is_regular:
        return state.target
    if state.size > LARGEST_READ:
        return f"it is larger than {LARGEST_READ >> 20} MiB"
    if not after and (kept := own.find(state, span.time)):
        return own.read(kept, LARGEST_READ) if own.has(kept) else _NO_ROOM
    if after and (text := own.outcome(state)) is not None:
        return text
    places = (
        [span.path] if after else [x.path for x in spans.values() if x.after and x.after.identity == state.identity]
    )
    for path in places:
        with roots.pinned(path) as pinned:
            if pinned is not None and states.same_content(state, states.state_of(pinned, digest=True)):
                with copies.reading(pinned) as readable:
                    return os.read(readable, LARGEST_READ)
    if not (kept := later().find(state, span.time)):
        return "it was changed later, outside any sandbox"
    return own.read(kept, LARGEST_READ) if own.has(kept) else _NO_ROOM


def read_versions(
    fd: int, rules: HistoryRules, name: str, workspace: bytes | None, versions: list[tuple[bytes, bool]]
) -> bytes:
    folder = HistoryFolder(fd, rules)
    header = folder.header_of(name)
    is_there = header and workspace and is_of(header, workspace, states.identity_at(workspace))
    moved = relocation(header.workspace, workspace) if header and workspace and is_there else Relocation()
    if not (steps := stored(folder, [Entry(name, header, moved, False)] if header else [])):
        raise IntentcageError("the history has no such step. It may have been dropped.")
    own = Contents(folder, steps)

    @functools.cache
    def later() -> Contents:
        return Contents(folder, steps, Catalogue(folder).of_folder(steps[0].header.workspace))

    found = []
    total = 0
    with _everywhere() as roots:
        spans = together(steps[0].settled(roots))
        for path, after in versions:
            span = spans.get(os.path.normpath(os.path.join(steps[0].header.workspace, path)))
            try:
                version = _version(span, after, spans, own, later, roots) if span else "the step did not change it"
            except OSError as problem:
                version = str(problem.strerror)
            found.append(
                Content("", version) if isinstance(version, str) else Content(base64.b64encode(version).decode(), None)
            )
            total += len(version)
            if total > LARGEST_READ:
                break
    return _as_reply(ReadContents(found))


def _commands(entries: list[Entry]) -> list[str]:
    named = {f"{each.header.sandbox}/{each.header.command}": shlex.join(each.header.argv) for each in entries}
    return [
        f"{id}: {words if len(words) <= _WORDS_SHOWN else words[:_WORDS_SHOWN] + '...'}" for id, words in named.items()
    ]


def _require_undoable(steps: list[StoredStep], paths: set[bytes] | None, commands: list[str]) -> None:
    for step in steps:
        if step.running:
            raise IntentcageError(
                f"{step.header.sandbox}/{step.header.command} is still changing files. Wait for its end, or end its "
                f"leases: intentcage revoke {step.header.sandbox}"
            )
    touched = {span.path: span for step in steps for span in step.spans if not span.same}
    for path in paths or ():
        if not within(touched, {path}):
            raise IntentcageError(
                f"{shown(path)} was not changed by {', '.join(commands[-3:])}. "
                "`intentcage changes --since 1d PATH` says what changed it."
            )


def _carry_out(
    folder: HistoryFolder, plan: Plan, undoing: Undoing, verb: str, paths: set[bytes] | None
) -> tuple[list[bytes], str | None]:
    """Returns the restored paths, and this undo's id if it changed anything."""
    folder.spared = plan.needed_files()
    names = [step.name for step in plan.steps]
    argv = ["intentcage", verb]
    try:
        with (
            _everywhere() as roots,
            own_step(folder, roots, plan.workspace, argv, undoes=names, paths=sorted(paths or ()) or None) as recorder,
        ):
            with recorder.showing_life():
                restored = undoing.run(recorder, " ".join(argv).encode())
            final = paths is None and all(each.hope is Hope.NONE for each in plan.left_alone.values())
            with contextlib.suppress(CannotKeep), keeping():
                recorder.append(journal.Stayed(list(plan.left_alone), final))
            recorder.finish(whole=not plan.left_alone and paths is None, worth_keeping=True)
    except CannotKeep as refusal:
        raise IntentcageError(f"nothing was undone: {refusal}") from None
    return restored, f"{recorder.name.rpartition('-')[2]}/{verb}" if recorder.changed else None


def undo(fd: int, rules: HistoryRules, order: UndoOrder) -> bytes:
    folder = HistoryFolder(fd, rules)
    folder.drop_expired()
    with folder.locked("undoing"), closing(os.open("/", os.O_PATH)) as root:
        entries, timeline, earlier_paths = selection.to_undo(
            folder, order.selector, order.workspace, redo=order.redo, force=order.force
        )
        causes, depth = timeline.first_causes(entries)
        commands = _commands(causes)
        every = stored(folder, entries)
        paths = _absolute(order.paths, every) if order.paths is not None else set(earlier_paths or ()) or None
        _require_undoable(every, paths if order.paths else None, commands)
        steps = [step for step in every if step.name not in timeline.undone]
        lacking = [each for each in entries if each.is_dropped and each.name not in timeline.undone]
        if not steps:
            return _as_reply(messages.Undone([], [], [], commands, None, _commands(lacking), [], False, depth % 2 == 1))
        workspace = steps[-1].header.workspace
        folder.rules = rules.bound(Places(workspace, b"/").bind_all)
        plan = Plan(steps, Contents(folder, steps, timeline.entries), root, timeline.put_back)
        undoing = Undoing(plan, paths, git_itself.programs_on(order.search_path, workspace), order.force)
        if order.dry_run:
            restored, id = undoing.foresee(), None
        else:
            restored, id = _carry_out(folder, plan, undoing, "redo" if depth % 2 else "undo", paths)
    return _as_reply(
        messages.Undone(
            restored=[_short(path, workspace) for path in restored],
            left_alone=[
                messages.LeftAlone(_short(path, workspace), x.reason) for path, x in sorted(plan.left_alone.items())
            ],
            skipped=[] if paths else sorted({_short(path, workspace) for step in steps for path in step.skipped}),
            undid=commands,
            undo=id,
            lacking=_commands(lacking),
            merged=[_short(path, workspace) for path in sorted(plan.merged)],
            forcible=any(each.hope is Hope.FORCE for each in plan.left_alone.values()),
            redone=depth % 2 == 1,
        )
    )
