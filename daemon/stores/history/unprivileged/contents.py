"""Finds a file's earlier content. A step that only renamed the file did not save it, but a later step may have."""

import collections
import contextlib
import functools
import os
from collections.abc import Iterable

from msgspec.structs import replace

from intentcage.daemon.files import copies
from intentcage.daemon.stores.history.unprivileged.folder import HistoryFolder, started
from intentcage.daemon.stores.history.unprivileged.states import FileState, Identity
from intentcage.daemon.stores.history.unprivileged.steps import KeptContent, KeptOutcome, StoredStep
from intentcage.daemon.stores.history.unprivileged.timeline import Entry, stored
from intentcage.kernel.files import closing

TICK_NS = 20_000_000


class Contents:
    def __init__(self, folder: HistoryFolder, steps: list[StoredStep], workspace: Iterable[Entry] = ()) -> None:
        """Indexes `steps` and the workspace's later undos. Other later steps are loaded on demand."""
        self._folder = folder
        self._kept = collections.defaultdict[Identity, list[KeptContent]](list)
        self._reborn: dict[Identity, Identity] = {}
        self._retimed = collections.defaultdict[tuple[Identity, int], set[int]](set)
        self._unwritten = collections.defaultdict[tuple[Identity, int], list[range]](list)
        self._outcomes = {digest: outcome for step in steps for digest, outcome in step.outcomes.items()}
        chosen = {step.name for step in steps}
        first = min(started(name) for name in chosen)
        self._later = [each for each in workspace if each.name not in chosen and self._lasted_until(each.name) >= first]
        self._unread = [each for each in self._later if not each.header.undoes]
        self.later_undos = stored(folder, (each for each in self._later if each.header.undoes))
        known = [*steps, *self.later_undos]
        for step in known:
            self._reborn |= step.reborn
        self._old_times = {(self.original(x.identity), x.new): x.old for step in known for x in step.retimed}
        self.add(known)
        self._own = {content.record.time for step in steps for content in step.contents}

    @functools.cached_property
    def later_paths(self) -> set[bytes]:
        return {span.path for step in stored(self._folder, self._later) for span in step.spans}

    def _old_time(self, identity: Identity, time: int) -> int:
        identity = self.original(identity)
        for _ in self._old_times:
            if (identity, time) not in self._old_times:
                break
            time = self._old_times[identity, time]
        return time

    def with_old_time(self, state: FileState | None) -> FileState | None:
        """Maps an mtime that an undo set back to the original one, since both stand for the same version."""
        if not state or not self._old_times:
            return state
        return replace(state, modified=self._old_time(state.identity, state.modified))

    def _lasted_until(self, name: str) -> int:
        """When the step last wrote its journal, plus a tick: mtimes come from a coarser clock than step names."""
        try:
            return max(started(name), os.lstat(name, dir_fd=self._folder.fd).st_mtime_ns + TICK_NS)
        except FileNotFoundError:
            return 0

    def add(self, steps: Iterable[StoredStep]) -> None:
        for step in steps:
            for span in step.spans if self._old_times else ():
                span.before, span.after = self.with_old_time(span.before), self.with_old_time(span.after)
            for content in step.contents:
                self.add_one(content)
            self._note_new_times(step)

    def _note_new_times(self, step: StoredStep) -> None:
        """Records which mtimes mean the same content: a step can change a file's mtime without writing to it."""
        written = {content.record.identity for content in step.contents if not self._is_void(content)}
        later = {span.after.identity: span.after.modified for span in step.spans if span.after}
        for span in step.spans:
            if (then := span.before) and then.identity not in written:
                key = self.original(then.identity), then.modified
                self._unwritten[key].append(range(span.time, step.last_life + TICK_NS))
                if then.identity in later:
                    self._retimed[key].add(later[then.identity])

    def _times_of(self, state: FileState) -> list[int]:
        identity = self.original(state.identity)
        kept = [each.record for each in self._kept.get(identity, ())]
        times = [state.modified]
        for time in times:  # the list grows during the loop
            periods = self._unwritten.get((identity, time), ())
            meanwhile = {each.modified for each in kept if any(each.time in period for period in periods)}
            times += meanwhile.union(self._retimed.get((identity, time), ())).difference(times)
        return times

    def add_one(self, content: KeptContent) -> None:
        record = content.record
        if self._old_times:
            content = replace(
                content, record=replace(record, modified=self._old_time(record.identity, record.modified))
            )
        self._kept[self.original(record.identity)].append(content)

    def original(self, identity: Identity) -> Identity:
        """The inode that this one was restored from, through any number of undos."""
        seen = {identity}
        while (older := self._reborn.get(identity)) and older not in seen:
            seen.add(identity := older)
        return identity

    def find(self, state: FileState, since: int, *, anywhere: bool = True) -> KeptContent | None:
        """The record of the file's content at the time `since`. Its bytes may have been evicted.

        Without `anywhere`, finding no match does not load the later steps.
        """
        found = self._nearest(state, since)
        # Size and mtime can match several contents, and a step that is not loaded yet may have saved an earlier one.
        doubtful = found and not state.digest and found.record.time not in self._own
        if self._unread and (doubtful or (anywhere and not found)):
            self.add(stored(self._folder, self._unread))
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
        fitting.sort(key=lambda each: (each.record.time < since, abs(each.record.time - since)))
        nearest = next((each for each in fitting if not self._is_void(each)), None)
        if nearest and nearest.record.digest and not self.has(nearest):
            return next((x for x in fitting if x.record.digest == nearest.record.digest and self.has(x)), nearest)
        return nearest

    def _is_void(self, content: KeptContent) -> bool:
        return content.may_be_void and not self.has(content)

    def has(self, content: KeptContent | KeptOutcome) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return bool(os.lstat(content.name, dir_fd=self._folder.fd))
        return False

    def outcome(self, state: FileState) -> bytes | None:
        """The text with this state's digest, if one of the steps saved it as its result."""
        with contextlib.suppress(FileNotFoundError):
            return self.read(kept, state.size) if (kept := self._outcomes.get(state.digest)) else None
        return None

    def read(self, content: KeptContent | KeptOutcome, most: int) -> bytes:
        with closing(self._folder.open(content.name)) as fd:
            offset, length = content.place or (0, min(most, os.fstat(fd).st_size))
            return os.pread(fd, length, offset)

    def is_in(self, content: KeptContent, pinned: int) -> bool:
        """Whether the file `pinned`, which is large and of the same size, has this content."""
        with contextlib.suppress(FileNotFoundError), closing(self._folder.open(content.name, os.O_PATH)) as kept:
            return copies.have_same_bytes(kept, pinned)
        return False

    def write(self, content: KeptContent, target: int) -> None:
        """Writes the content to `target`, which must be empty."""
        if content.place:
            copies.write_at(target, self.read(content, 0), 0)
        else:
            with closing(self._folder.open(content.name)) as fd:
                copies.copy_content(fd, target)
