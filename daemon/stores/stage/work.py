"""What can be done with one locked stage: compare it, apply it, and drop what the host has too."""

import contextlib
import os
from collections.abc import Collection, Iterator
from typing import TypeVar

from intentcage.daemon.caller import Caller
from intentcage.daemon.files import copies
from intentcage.daemon.files.tree import TOP, Tree
from intentcage.daemon.jobs import Job, JobKind, Jobs
from intentcage.daemon.stores.stage import layer, rewrite
from intentcage.daemon.stores.stage.layer import OverlayEntry
from intentcage.daemon.stores.stage.overlay import Overlay
from intentcage.daemon.stores.stage.results import Applying, Compared, Exported, FoundChange
from intentcage.daemon.stores.stage.store import CHECKPOINT, NO_BASELINE, TRASH, UPPER, StageFolder
from intentcage.kernel import credentials, files, mounts
from intentcage.kernel.files import closing
from intentcage.kernel.mounts import HARMLESS
from intentcage.policy.places import Places
from intentcage.policy.rules import Rules
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.stage import Content
from intentcage.protocol.words import shown

T = TypeVar("T")


class Work:
    """`live` is the overlay of the sandbox that this daemon has on the stage."""

    def __init__(
        self, stack: contextlib.ExitStack, stage: StageFolder, caller: Caller, jobs: Jobs, live: Overlay | None = None
    ) -> None:
        self.stage = stage
        self._caller = caller
        self._jobs = jobs
        self._live = live
        self.header = stage.header()
        self.upper = Tree(stack.enter_context(stage.folder.open(UPPER)))
        self._view = caller.view(stack)
        try:
            with caller.acting(self._view), closing(os.open("/", os.O_PATH)) as root:
                fd = files.openat2(root, self.header.workspace, os.O_DIRECTORY, files.RESOLVE_NO_SYMLINKS)
        except OSError as problem:
            where = shown(self.header.workspace)
            raise IntentcageError(f"cannot open {where}, the workspace of {stage.name}: {problem.strerror}") from None
        self.workspace = Tree(stack.enter_context(closing(fd)))

    def _owner(self) -> tuple[int, int, tuple[int, ...]]:
        """Whose rights the sandbox had. With root's, a workspace's owner could swap in a file of anyone's."""
        if self._caller.uid != 0:
            return self._caller.uid, self._caller.gid, self._caller.groups
        uid, groups = self._caller.owner_of(os.fstat(self.upper.fd))  # unlike the workspace, nobody can swap this
        return uid, groups[0], groups

    def _as_owner(self) -> contextlib.AbstractContextManager[None]:
        return credentials.acting_as(*self._owner())

    def _job(self, kind: JobKind, result: type[T], *arguments: object) -> T:
        return self._jobs.run(Job(kind, self._caller, arguments), [self.upper.fd, self.workspace.fd], result)

    def _job_on_layer(self, kind: JobKind, result: type[T], *arguments: object) -> T:
        return self._job(kind, result, self.stage.name, self.stage.baseline(), self._layer(), *arguments)

    def _layer(self) -> OverlayEntry:
        return layer.read(self.upper, self.header, self._jobs, self._caller)

    def _save(self, baseline: bytes | None) -> None:
        if baseline is not None:
            with contextlib.suppress(OSError):  # a full disk must not hold staged work back
                self.stage.save(baseline)

    def compare(self, paths: Collection[bytes] = (TOP,)) -> Compared:
        compared = self._job_on_layer(JobKind.COMPARE_STAGE, Compared, paths)
        self._save(compared.baseline)
        return compared

    def read(self, sides: list[tuple[bytes, bool]]) -> list[Content]:
        return self._job(JobKind.READ_STAGE, list[Content], sides)

    def tidy(self) -> list[FoundChange]:
        """Drop all that is no change, so that the host shows there again. No overlay may be mounted."""
        compared = self.compare()
        for path in compared.unneeded:
            if os.path.normpath(b"/" + path) != b"/" + path or not path:
                raise IntentcageError(f"a comparison named {shown(path)}, which is not in the stage")
            self.stage.throw_away(os.path.join(UPPER, path))
        for path in (CHECKPOINT, TRASH, os.path.join(UPPER, self.header.spare)):
            self.stage.folder.clear(path)
        return compared.changes

    def settle(self) -> list[FoundChange]:
        """The changes. A stage that has none, and no sandbox, is removed."""
        if self.stage.in_use:
            return self.compare().changes
        if not (changes := self.tidy()):
            self.stage.remove()
        return changes

    def take_up(self) -> list[FoundChange]:
        """Prepare for a new sandbox."""
        changes = [] if self.stage.baseline() == NO_BASELINE else self.tidy()
        keeps_mode = any(change.path == TOP for change in changes)
        if not keeps_mode:
            copies.copy_metadata(self.workspace.fd, self.upper.fd)  # the overlay's top is the upper folder itself
        self.stage.save(self._job_on_layer(JobKind.RENEW_BASELINE, bytes, keeps_mode))
        return changes

    @contextlib.contextmanager
    def mounted(self) -> Iterator[Overlay]:
        """The sandbox's overlay or, for a moment, one with the host's ids."""
        if self._live:
            yield self._live
            return
        with contextlib.ExitStack() as stack:
            with self._caller.seeing(self._view):
                lower = stack.enter_context(closing(mounts.clone(self.workspace.fd, HARMLESS | mounts.RDONLY)))
            folder = stack.enter_context(closing(mounts.clone(self.stage.folder.fd, HARMLESS)))
            request = self.stage.for_monitor(self._caller.ticket, None)
            yield Overlay(stack, self.header, lower, folder, (os.geteuid(), os.getegid()), self._as_owner, request)

    def apply(
        self, paths: Collection[bytes], rules: Rules, own_files: list[bytes], history: int, *, force: bool
    ) -> Exported:
        """`history` is the caller's folder of the history."""
        if renamed := list(rewrite.renamed_folders(self._layer())):
            with self.mounted() as overlay:
                for path in renamed:
                    rewrite.copy_up(overlay, path)
        exported = None
        try:
            places = Places(self.header.workspace, self._caller.home, own_files=tuple(own_files))
            order = Applying(paths, force, self.header.spare, self._owner(), rules, places, self.stage.session())
            job = Job(JobKind.APPLY_STAGE, self._caller, (self.stage.name, self.stage.baseline(), self._layer(), order))
            fds = [self.upper.fd, self.workspace.fd, history]
            exported = self._jobs.run(job, fds, Exported, lock=self.stage.folder.fd)
        finally:
            if self._live and (exported is None or exported.applied or exported.refused):
                self._live.checkpoint = None  # it leans on the host's files
        self._save(exported.baseline)
        with contextlib.suppress(OSError, IntentcageError):  # what was written must be told, and logged
            self.settle()
        return exported
