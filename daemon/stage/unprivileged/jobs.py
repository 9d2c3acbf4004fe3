"""Each job on a stage. The descriptors come first: the upper folder's and the workspace's."""

import base64
import os
import stat
from collections.abc import Collection, Iterator

from intentcage.daemon.files import copies
from intentcage.daemon.files.tree import TOP, Tree, lineage
from intentcage.daemon.stage.layer import Marks, OverlayEntry
from intentcage.daemon.stage.results import Compared, Exported
from intentcage.daemon.stage.store import intact
from intentcage.daemon.stage.unprivileged import export
from intentcage.daemon.stage.unprivileged.baseline import Baseline
from intentcage.daemon.stage.unprivileged.changes import Comparison, StagedChange
from intentcage.kernel import credentials
from intentcage.protocol import stage as messages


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
    return Compared(
        changes=[change.found() for change in export.chosen(changes, paths)],
        unneeded=list(_unneeded(top, changes)),
        baseline=baseline.encode() if baseline.unsaved else None,
    )


def renew_baseline(upper: int, workspace: int, stage: str, stored: bytes, top: OverlayEntry, keeps_mode: bool) -> bytes:
    renewed = _decoded(stage, stored).renewed(Tree(workspace), lambda path: top.covers(path) if path else keeps_mode)
    return renewed.encode()


def apply(
    upper: int,
    workspace: int,
    stage: str,
    stored: bytes,
    top: OverlayEntry,
    paths: Collection[bytes],
    force: bool,
    spare: bytes,
    writer: tuple[int, int, tuple[int, ...]],
) -> Exported:
    """`writer` has the ids to write with. They are the caller's, unless that is root."""
    baseline = _decoded(stage, stored)
    changes = export.chosen(Comparison(top, Tree(upper), Tree(workspace), baseline).changes, paths)
    exporting = export.Export(Tree(upper), Tree(workspace), spare)
    with credentials.acting_as(*writer):
        for path in paths:
            if not top.covers(path) and not Tree(workspace).lstat(path):
                exporting.refused[path] = "neither the stage nor the workspace has it"
        exporting.run(changes, force=force)
    applied = [change.path for change in changes if change.path not in exporting.refused]
    return Exported(applied, exporting.refused, baseline.encode() if baseline.unsaved else None)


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
