"""Each job on a user's history. The first argument is the descriptor of that user's folder."""

import base64
import contextlib
import os
import shlex
import stat
from collections.abc import Iterator

from intentcage.daemon.files import copies
from intentcage.daemon.files.tree import closing
from intentcage.daemon.history.unprivileged import selection, states
from intentcage.daemon.history.unprivileged.contents import Contents
from intentcage.daemon.history.unprivileged.folder import CannotKeep, HistoryFolder, started
from intentcage.daemon.history.unprivileged.plan import Plan, within
from intentcage.daemon.history.unprivileged.recorder import own_step
from intentcage.daemon.history.unprivileged.restore import Restoring
from intentcage.daemon.history.unprivileged.states import FileState, Roots
from intentcage.daemon.history.unprivileged.steps import Span, StoredStep, effects, together
from intentcage.policy.history import HistoryRules
from intentcage.policy.places import Places
from intentcage.protocol import history as messages
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.framing import frame
from intentcage.protocol.messages import Value, reply_for
from intentcage.protocol.stage import LARGEST_READ, Content, File, Refused
from intentcage.protocol.stage import Contents as ReadContents
from intentcage.protocol.words import shown

_WORDS_SHOWN = 60


def _as_reply(value: Value) -> bytes:
    """Only JSON carries names that are not UTF-8."""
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
    steps = selection.select(folder, selector, workspace, to_undo=False)
    found = []
    room = messages.MOST_LISTED
    with _everywhere() as roots:
        for step in steps:
            found.append(_listed(step, together(step.settled(roots)), _absolute(paths, steps), room))
            room -= len(found[-1].changes)
    return _as_reply(messages.Steps([step for step in found if step.changes or step.omitted or step.skipped]))


def _version(span: Span, after: bool, spans: dict[bytes, Span], contents: Contents, roots: Roots) -> bytes | str:
    """Its bytes, or why they are missing."""
    state = span.after if after else span.before
    if state is None or not (state.is_regular or stat.S_ISLNK(state.mode)):
        return "it is neither a file nor a link"
    if not state.is_regular:
        return state.target
    if state.size > LARGEST_READ:
        return f"it is larger than {LARGEST_READ >> 20} MiB"
    if not after and (kept := contents.find(state, span.time, anywhere=False)):
        return contents.read(kept, LARGEST_READ)
    places = (
        [span.path] if after else [x.path for x in spans.values() if x.after and x.after.identity == state.identity]
    )
    for path in places:
        with roots.pinned(path) as pinned:
            if pinned is not None and states.same_content(state, states.state_of(pinned, digest=True)):
                with copies.reading(pinned) as readable:
                    return os.read(readable, LARGEST_READ)
    kept = contents.find(state, span.time)
    return contents.read(kept, LARGEST_READ) if kept else "it was changed later, outside any sandbox"


def read_versions(fd: int, rules: HistoryRules, name: str, versions: list[tuple[bytes, bool]]) -> bytes:
    folder = HistoryFolder(fd, rules)
    if not (steps := selection.stored(folder, [each for each in folder.steps() if each == name])):
        raise IntentcageError("the history has no such step. It may have been dropped.")
    contents = Contents(folder, steps)
    found = []
    total = 0
    with _everywhere() as roots:
        spans = together(steps[0].settled(roots))
        for path, after in versions:
            span = spans.get(os.path.normpath(os.path.join(steps[0].header.workspace, path)))
            try:
                version = _version(span, after, spans, contents, roots) if span else "the step did not change it"
            except OSError as problem:
                version = str(problem.strerror)
            found.append(
                Content("", version) if isinstance(version, str) else Content(base64.b64encode(version).decode(), None)
            )
            total += len(version)
            if total > LARGEST_READ:
                break
    return _as_reply(ReadContents(found))


def _commands(steps: list[StoredStep]) -> list[str]:
    named = {f"{step.header.sandbox}/{step.header.command}": shlex.join(step.header.argv) for step in steps}
    return [
        f"{id}: {words if len(words) <= _WORDS_SHOWN else words[:_WORDS_SHOWN] + '...'}" for id, words in named.items()
    ]


def _require_undoable(steps: list[StoredStep], plan_paths: set[bytes] | None, roots: Roots) -> None:
    for step in steps:
        if step.running:
            raise IntentcageError(
                f"{step.header.sandbox}/{step.header.command} is still changing files. Wait for its end, or end its "
                f"leases: intentcage revoke {step.header.sandbox}"
            )
    touched = {span.path: span for step in steps for span in step.settled(roots) if not span.same}
    for path in plan_paths or ():
        if not within(touched, {path}):
            raise IntentcageError(
                f"{shown(path)} was not changed by {', '.join(_commands(steps)[-3:])}. "
                "`intentcage changes --since 1d PATH` says what changed it."
            )


def undo(
    fd: int, rules: HistoryRules, selector: messages.Selector, workspace: bytes, paths: list[bytes] | None, force: bool
) -> bytes:
    folder = HistoryFolder(fd, rules)
    folder.drop_expired()
    with folder.locked("undoing"), _everywhere() as roots:
        if not (steps := selection.select(folder, selector, workspace, to_undo=True)):
            return _as_reply(messages.Undone([], [], [], [], None))
        chosen = _absolute(paths, steps)
        _require_undoable(steps, chosen, roots)
        workspace = steps[-1].header.workspace
        names = [step.name for step in steps]
        folder.spared = set(names)
        contents = Contents(folder, steps)
        plan = Plan(steps, contents, roots, chosen, force)
        try:
            with own_step(folder, roots, workspace, ["intentcage", "undo"], names) as recorder:
                with recorder.showing_life():
                    restored = Restoring(plan, contents, roots, recorder, workspace).run()
                whole = not plan.left_alone and chosen is None
                recorder.finish(whole=whole)
        except CannotKeep as refusal:
            raise IntentcageError(f"nothing was undone: {refusal}") from None
    skipped = [] if chosen else sorted({_short(path, workspace) for step in steps for path in step.skipped})
    return _as_reply(
        messages.Undone(
            restored=[_short(path, workspace) for path in restored],
            left_alone=[Refused(_short(path, workspace), reason) for path, reason in sorted(plan.left_alone.items())],
            skipped=skipped,
            undid=_commands(steps),
            undo=f"{recorder.name.rpartition('-')[2]}/undo" if recorder.changed else None,
        )
    )
