"""Finds the bytes that a file once had. A step that only moved a file has none, but a later one may."""

import collections
import contextlib
import os
from collections.abc import Iterable

from intentcage.daemon.files import copies
from intentcage.daemon.files.tree import closing
from intentcage.daemon.history.unprivileged import selection
from intentcage.daemon.history.unprivileged.folder import HistoryFolder, started, workspace_of
from intentcage.daemon.history.unprivileged.states import FileState, Identity
from intentcage.daemon.history.unprivileged.steps import KeptContent, StoredStep

_TICK_NS = 20_000_000


class Contents:
    def __init__(self, folder: HistoryFolder, steps: list[StoredStep]) -> None:
        """Of these steps, and of the undos that followed them. Other later steps are read when they are needed."""
        self._folder = folder
        self._kept = collections.defaultdict[Identity, list[KeptContent]](list)
        self._reborn: dict[Identity, Identity] = {}
        self._retimed = collections.defaultdict[tuple[Identity, int], set[int]](set)
        self._unwritten = collections.defaultdict[tuple[Identity, int], list[range]](list)
        self._own = {content for step in steps for content in step.contents}
        workspaces = {workspace_of(step.name) for step in steps}
        chosen = {step.name for step in steps}
        first = min(started(name) for name in chosen)
        later = [
            name
            for name in folder.steps()
            if workspace_of(name) in workspaces and name not in chosen and self._lasted_until(name) >= first
        ]
        undos = [name for name, header in selection.headed(folder, later) if header.undoes]
        self._unread = sorted(set(later) - set(undos))
        self.later_undos = selection.stored(folder, undos)
        for step in (*steps, *self.later_undos):
            self._reborn |= step.reborn
        self.add([*steps, *self.later_undos])

    def _lasted_until(self, name: str) -> int:
        """A file's time comes from a coarser clock than a step's name."""
        try:
            return max(started(name), os.lstat(name, dir_fd=self._folder.fd).st_mtime_ns + _TICK_NS)
        except FileNotFoundError:
            return 0

    def add(self, steps: Iterable[StoredStep]) -> None:
        for step in steps:
            for content in step.contents:
                self.add_one(content)
            self._note_new_times(step)

    def _note_new_times(self, step: StoredStep) -> None:
        """A file that a step never wrote has its old content under its new time, and under any it had meanwhile."""
        written = {content.record.identity for content in step.contents if self._is_there(content)}
        later = {span.after.identity: span.after.modified for span in step.spans if span.after}
        for span in step.spans:
            if (then := span.before) and then.identity not in written:
                key = self.original(then.identity), then.modified
                self._unwritten[key].append(range(span.time, step.last_life + _TICK_NS))
                if then.identity in later:
                    self._retimed[key].add(later[then.identity])

    def _times_of(self, state: FileState) -> list[int]:
        identity = self.original(state.identity)
        kept = [each.record for each in self._kept.get(identity, ())]
        times = [state.modified]
        for time in times:  # it grows as we go
            periods = self._unwritten.get((identity, time), ())
            meanwhile = {each.modified for each in kept if any(each.time in period for period in periods)}
            times += meanwhile.union(self._retimed.get((identity, time), ())).difference(times)
        return times

    def add_one(self, content: KeptContent) -> None:
        self._kept[self.original(content.record.identity)].append(content)

    def original(self, identity: Identity) -> Identity:
        """The file that this one stands in for, through any number of undos."""
        seen = {identity}
        while (older := self._reborn.get(identity)) and older not in seen:
            seen.add(identity := older)
        return identity

    def find(self, state: FileState, since: int, *, anywhere: bool = True) -> KeptContent | None:
        """What the file had at the time `since`. Without `anywhere`, no step is read only because nothing fits."""
        found = self._nearest(state, since)
        # Size and time fit several contents, and a step that is still unread may have kept an earlier one.
        doubtful = found and not state.digest and found not in self._own
        if self._unread and (doubtful or (anywhere and not found)):
            self.add(selection.stored(self._folder, self._unread))
            self._unread = []
            return self._nearest(state, since)
        return found

    def _nearest(self, state: FileState, since: int) -> KeptContent | None:
        times = self._times_of(state)
        fitting = [
            each
            for each in self._kept.get(self.original(state.identity), ())
            if each.record.size == state.size
            and each.record.modified in times
            and state.digest in (b"", each.record.digest)
        ]
        for each in sorted(fitting, key=lambda each: (each.record.time < since, abs(each.record.time - since))):
            if self._is_there(each):
                return each
        return None

    def _is_there(self, content: KeptContent) -> bool:
        """A large one is dropped if the file was not written after all."""
        with contextlib.suppress(FileNotFoundError):
            os.lstat(content.name, dir_fd=self._folder.fd)
            return True
        return False

    def read(self, content: KeptContent, most: int) -> bytes:
        with closing(self._folder.open(content.name)) as fd:
            return os.pread(fd, most, 0) if content.record.file else os.pread(fd, content.length, content.offset)

    def is_in(self, content: KeptContent, pinned: int) -> bool:
        """Whether a large file of its size has it."""
        with closing(self._folder.open(content.name, os.O_PATH)) as kept:
            return copies.have_same_bytes(kept, pinned)

    def write(self, content: KeptContent, target: int) -> None:
        """Into an empty file."""
        with closing(self._folder.open(content.name)) as fd:
            if content.record.file:
                copies.copy_content(fd, target)
            else:
                copies.write_at(target, os.pread(fd, content.length, content.offset), 0)
