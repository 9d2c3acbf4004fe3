"""What can be done with one locked stage: compare it, apply it, and drop what the host has too."""

import contextlib
import os
from collections.abc import Collection, Iterator

from intentcage.daemon.caller import Caller
from intentcage.daemon.stage import copies, export, layer, rewrite
from intentcage.daemon.stage.changes import Comparison, StagedChange
from intentcage.daemon.stage.layer import OverlayEntry
from intentcage.daemon.stage.overlay import HARMLESS, Overlay
from intentcage.daemon.stage.store import CHECKPOINT, TRASH, UPPER, StageFolder
from intentcage.daemon.stage.tree import TOP, Tree, closing, lineage
from intentcage.kernel import credentials, files, mounts
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.words import printable


class Work:
    """`live` is the overlay of the sandbox that this daemon has on the stage."""

    def __init__(
        self, stack: contextlib.ExitStack, stage: StageFolder, caller: Caller, live: Overlay | None = None
    ) -> None:
        self.stage, self._caller, self._live = stage, caller, live
        self.header = stage.header()
        self.upper = Tree(stack.enter_context(stage.folder.open(UPPER)))
        try:
            with closing(os.open("/", os.O_PATH)) as root, caller.acting():
                fd = files.openat2(root, self.header.workspace, os.O_DIRECTORY, files.RESOLVE_NO_SYMLINKS)
        except OSError as problem:
            where = printable(os.fsdecode(self.header.workspace))
            raise IntentcageError(f"cannot open {where}, the workspace of {stage.name}: {problem.strerror}") from None
        self.workspace = Tree(stack.enter_context(closing(fd)))

    def _as_owner(self) -> contextlib.AbstractContextManager[None]:
        """With the rights that the sandbox had. With root's, a workspace's owner could swap in a file of anyone's."""
        if self._caller.uid != 0:
            return self._caller.acting()
        uid, groups = self._caller.owner_of(os.fstat(self.upper.fd))  # unlike the workspace, nobody can swap this
        return credentials.acting_as(uid, groups[0], groups)

    def layer(self) -> OverlayEntry:
        """With the daemon's rights, which the overlay's marks need. It reads no file."""
        return layer.read(self.upper, self.header.marks, self.header.spare)

    def compare(self) -> Comparison:
        top, baseline = self.layer(), self.stage.baseline()
        with self._caller.acting():
            comparison = Comparison(top, self.upper, self.workspace, baseline)
        if baseline.unsaved:
            with contextlib.suppress(OSError):  # a full disk must not hold staged work back
                self.stage.save(baseline)
        return comparison

    def tidy(self) -> list[StagedChange]:
        """Drop all that is no change, so that the host shows there again. No overlay may be mounted."""
        comparison = self.compare()
        needed = {above for change in comparison.changes for above in lineage(change.path)}
        unjudged = {change.path for change in comparison.changes if change.unreadable}

        def prune(folder: OverlayEntry) -> None:
            for name, child in folder.names.items() if folder.path not in unjudged else ():
                if (path := os.path.join(folder.path, name)) not in needed:
                    self.stage.throw_away(os.path.join(UPPER, path))
                elif child and child.below == path:
                    prune(child)

        prune(comparison.top)
        for path in (CHECKPOINT, TRASH, os.path.join(UPPER, self.header.spare)):
            self.stage.folder.clear(path)
        return comparison.changes

    def settle(self) -> list[StagedChange]:
        """The changes. A stage that has none, and no sandbox, is removed."""
        if self.stage.in_use:
            return self.compare().changes
        if not (changes := self.tidy()):
            self.stage.remove()
        return changes

    def take_up(self) -> list[StagedChange]:
        """Prepare for a new sandbox."""
        baseline = self.stage.baseline()
        changes = self.tidy() if baseline.files else []
        keeps_mode = any(change.path == TOP for change in changes)
        if not keeps_mode:
            copies.copy_metadata(self.workspace.fd, self.upper.fd)  # the overlay's top is the upper folder itself
        top, baseline = self.layer(), self.stage.baseline()
        with self._caller.acting():
            baseline = baseline.renewed(self.workspace, lambda path: top.covers(path) if path else keeps_mode)
        self.stage.save(baseline)
        return changes

    @contextlib.contextmanager
    def mounted(self) -> Iterator[Overlay]:
        """The sandbox's overlay or, for a moment, one with the host's ids."""
        if self._live:
            yield self._live
            return
        with contextlib.ExitStack() as stack:
            lower = stack.enter_context(closing(mounts.clone(self.workspace.fd, HARMLESS | mounts.RDONLY)))
            folder = stack.enter_context(closing(mounts.clone(self.stage.folder.fd, HARMLESS)))
            yield Overlay(stack, self.header, lower, folder, (os.geteuid(), os.getegid()), self._as_owner)

    def apply(self, paths: Collection[bytes], *, force: bool) -> tuple[list[bytes], dict[bytes, str]]:
        """The paths that were written, and why the others were not."""
        if renamed := list(rewrite.renamed_folders(self.layer())):
            with self.mounted() as overlay:
                for path in renamed:
                    rewrite.copy_up(overlay, path)
        comparison = self.compare()
        changes = export.chosen(comparison.changes, paths)
        writer = export.Export(self.upper, self.workspace, self.header.spare)
        if self._live and changes:
            self._live.checkpoint = None  # it leans on the host's files
        with self._as_owner():
            for path in paths:
                if not comparison.top.covers(path) and not self.workspace.lstat(path):
                    writer.refused[path] = "neither the stage nor the workspace has it"
            writer.run(changes, force=force)
        with contextlib.suppress(OSError, IntentcageError):  # what was written must be told, and logged
            self.settle()
        return [change.path for change in changes if change.path not in writer.refused], writer.refused
