"""Each job on a stage. The descriptors come first: the upper folder's and the workspace's."""

import base64
import contextlib
import os
import stat
from collections.abc import Collection, Iterator

from intentcage.broker.keeper_protocol import Change
from intentcage.daemon.files import copies
from intentcage.daemon.files.findings import usual_configs
from intentcage.daemon.files.tree import TOP, Tree, lineage
from intentcage.daemon.git import tips
from intentcage.daemon.stores.history.unprivileged.folder import CannotKeep, HistoryFolder
from intentcage.daemon.stores.history.unprivileged.recorder import Recorder, keeping, own_step
from intentcage.daemon.stores.history.unprivileged.states import Roots
from intentcage.daemon.stores.stage.layer import OverlayEntry
from intentcage.daemon.stores.stage.results import Applying, Compared, Exported
from intentcage.daemon.stores.stage.store import intact
from intentcage.daemon.stores.stage.unprivileged import export, guards
from intentcage.daemon.stores.stage.unprivileged.baseline import Baseline
from intentcage.daemon.stores.stage.unprivileged.changes import Comparison, StagedChange
from intentcage.daemon.stores.stage.unprivileged.times import times_for
from intentcage.daemon.survey import survey
from intentcage.kernel import credentials
from intentcage.kernel.overlays import Marks
from intentcage.policy.decide import Policy
from intentcage.policy.patterns import is_under
from intentcage.protocol import stage as messages
from intentcage.protocol.errors import IntentcageError


def read_marks(marks: dict[bytes, Marks]) -> dict[bytes, bytes | None]:
    """For each folder of the upper one, parents first: the folder of the workspace whose names show through it."""
    below: dict[bytes, bytes | None] = {}
    for path, (redirect, opaque) in marks.items():
        above = below[os.path.dirname(path)] if path else TOP
        old = redirect or os.path.basename(path)
        if opaque == b"y":
            below[path] = None
        elif old.startswith(b"/"):
            below[path] = old[1:]
        else:
            below[path] = None if above is None else os.path.join(above, old)
    return below


def _decoded(stage: str, stored: bytes) -> Baseline:
    with intact(stage):
        return Baseline.decode(stored)


def _unneeded(top: OverlayEntry, changes: list[StagedChange]) -> Iterator[bytes]:
    needed = {above for change in changes for above in lineage(change.path)}
    unjudged = {change.path for change in changes if change.unreadable}

    def within(folder: OverlayEntry) -> Iterator[bytes]:
        for name, child in folder.names.items() if folder.path not in unjudged else ():
            if (path := os.path.join(folder.path, name)) not in needed:
                yield path
            elif child and child.below == path:
                yield from within(child)

    return within(top)


def compare(
    upper: int, workspace: int, stage: str, stored: bytes, top: OverlayEntry, paths: Collection[bytes]
) -> Compared:
    baseline = _decoded(stage, stored)
    changes = Comparison(top, Tree(upper), Tree(workspace), baseline).changes
    if any(guards.git_folder(change.path) for change in changes):
        changes = guards.as_whole_repositories(changes, guards.HostChanges(baseline, Tree(workspace)), ())
    return Compared(
        changes=[change.found() for change in export.chosen(changes, paths)],
        unneeded=list(_unneeded(top, changes)),
        baseline=baseline.encode() if baseline.unsaved else None,
    )


def renew_baseline(upper: int, workspace: int, stage: str, stored: bytes, top: OverlayEntry, keeps_mode: bool) -> bytes:
    renewed = _decoded(stage, stored).renewed(Tree(workspace), lambda path: top.covers(path) if path else keeps_mode)
    return renewed.encode()


def _with_whole_repositories(paths: Collection[bytes], others: Collection[bytes]) -> set[bytes]:
    return {guards.git_folder(path, others) or path for path in paths}


def _keep(recorder: Recorder, changes: list[StagedChange], policy: Policy, refused: dict[bytes, str]) -> None:
    for change in changes:
        path = os.path.join(policy.places.workspace, change.path).rstrip(b"/")
        try:
            with keeping():
                if top := recorder.kinds.skipped_top(path):
                    recorder.note_skipped(top)
                else:
                    recorder.note_unless_skipped(path, Change.REMOVE)
        except CannotKeep as refusal:
            refused[change.path] = str(refusal)


def apply(
    upper: int, workspace: int, history: int, stage: str, stored: bytes, top: OverlayEntry, order: Applying
) -> Exported:
    baseline = _decoded(stage, stored)
    home = order.places.workspace
    own_home = order.places.home
    found = survey(None, home, lambda: order.rules, own_home, usual_configs(own_home), alone=True)
    policy = Policy(order.rules, found.added_to(order.places))
    repositories = [folder[len(home) + 1 :] for folder in found.git.folders if is_under(folder, home)]
    every = Comparison(top, Tree(upper), Tree(workspace), baseline).changes
    host = guards.HostChanges(baseline, Tree(workspace))
    every = guards.as_whole_repositories(every, host, repositories)
    changes = export.chosen(every, _with_whole_repositories(order.paths, repositories))
    exporting = export.Export(Tree(upper), Tree(workspace), order.spare, times_for(changes, host, Tree(upper)))
    exporting.refused |= guards.forbidden_now(changes, policy, host)
    going_ahead = [
        each for each in changes if each.path not in exporting.refused and (order.force or not each.conflict)
    ]
    folder = HistoryFolder(history, order.rules.history.bound(policy.places.bind_all))
    try:
        with own_step(
            folder, Roots({home: workspace}), home, ["intentcage", "apply", "--stage", stage], session=order.session
        ) as recorder:
            _keep(recorder, going_ahead, policy, exporting.refused)
            with recorder.showing_life(), credentials.acting_as(*order.writer):
                for path in order.paths:
                    if not top.covers(path) and not Tree(workspace).lstat(path):
                        exporting.refused[path] = "neither the stage nor the workspace has it"
                exporting.run(changes, force=order.force)
            recorder.finish()
            for repository in found.git.work_trees.values():
                with contextlib.suppress(OSError):
                    tips.note_new(history, repository)
    except CannotKeep as refusal:
        raise IntentcageError(f"nothing was applied: {refusal}") from None
    applied = [change.path for change in changes if change.path not in exporting.refused]
    return Exported(applied, exporting.refused, exporting.conflicts, baseline.encode() if baseline.unsaved else None)


def _content(tree: Tree, path: bytes) -> tuple[bytes, str | None]:
    try:
        with tree.open(path) as fd:
            status = os.fstat(fd)
            if stat.S_ISLNK(status.st_mode):
                return os.readlink(b"", dir_fd=fd), None
            if not stat.S_ISREG(status.st_mode):
                return b"", "it is neither a file nor a link"
            if status.st_size > messages.LARGEST_READ:
                return b"", f"it is larger than {messages.LARGEST_READ >> 20} MiB"
            with copies.reading(fd) as readable:
                return os.read(readable, messages.LARGEST_READ), None
    except OSError as failure:
        return b"", failure.strerror


def read(upper: int, workspace: int, sides: list[tuple[bytes, bool]]) -> list[messages.Content]:
    """Each side is a path, and whether the staged file is meant. A command can stage what the caller cannot read."""
    found = []
    total = 0
    for path, staged in sides:
        content, problem = _content(Tree(upper if staged else workspace), path)
        found.append(messages.Content(base64.b64encode(content).decode(), problem))
        total += len(content)
        if total > messages.LARGEST_READ:
            break
    return found
