"""Carries out a plan. Whatever it overwrites or removes is first saved in a step of its own.

There is no other state, so after a crash the next plan finds what is left to do.
"""

import contextlib
import errno
import functools
import os
import stat
import time
from collections.abc import Callable, Iterable, Iterator

from msgspec.structs import replace

from intentcage.broker.keeper_protocol import Change
from intentcage.daemon.files import copies
from intentcage.daemon.files.tree import lineage
from intentcage.daemon.files.writer import Spare, spare_in
from intentcage.daemon.stores.history.unprivileged import journal, states
from intentcage.daemon.stores.history.unprivileged.folder import CannotKeep
from intentcage.daemon.stores.history.unprivileged.recorder import Recorder, keeping
from intentcage.daemon.stores.history.unprivileged.states import SET_ID, FileState, Identity
from intentcage.daemon.stores.history.unprivileged.steps import KeptContent, Span
from intentcage.daemon.stores.history.unprivileged.undo.plan import (
    CHANGED_LATER,
    NO_ROOM,
    STAYS_FULL,
    Hope,
    Plan,
    Refusal,
)
from intentcage.kernel.files import closing, own_path

_SPARE = b".intentcage-undo"
_MOST_SEARCHED = 1_000_000
_CAUSES = {
    errno.EEXIST: "it was made on the host meanwhile",
    errno.ESTALE: "another program is changing its folder",
    errno.ENOENT: "a folder above it is gone",
    errno.ENOTDIR: "a folder above it is now a file or a symbolic link",
    errno.ELOOP: "a folder above it is now a symbolic link",
}


class _LeftAlone(Exception):
    def __init__(self, refusal: Refusal) -> None:
        self.refusal = refusal


def _set_state(pinned: int, state: FileState, *, trusted: bool) -> None:
    """Sets mode, owner, xattrs and mtime. Only `trusted` content, which comes from the history, gets a set-id bit."""
    attributes = {os.fsdecode(name): value for name, value in state.attributes.items()}
    copies.set_metadata(pinned, state.mode if trusted else copies.safe_mode(state.mode), state.owner, attributes)
    if state.is_regular:
        os.utime(own_path(pinned), ns=(os.fstat(pinned).st_atime_ns, state.modified))


class Restoring:
    def __init__(self, plan: Plan, recorder: Recorder) -> None:
        self._plan = plan
        self._contents = plan.contents
        self._roots = plan.roots
        self._recorder = recorder
        self._workspace = plan.workspace
        self.done: set[bytes] = set()
        self._restored: dict[Identity, bytes] = {}  # original inode to a path at which it is restored
        self._named_anew: set[Identity] = set()  # relinked inodes: unlinking their current path loses nothing
        self._stranded: set[Identity] = set()  # renamed inodes that could not get their old path back
        self._living: dict[Identity, bytes] = {}  # inodes that still exist, by their current path in the plan
        recorder.on_content = plan.contents.add_one
        for path, span in plan.wanted.items():
            # The steps' own output is saved for a redo only if there is room.
            if (now := plan.present[path]) and now.is_regular and not span.foreign and self._is_theirs(span, now):
                with contextlib.suppress(OSError), self._roots.open(path) as pinned:
                    recorder.origins.remember(states.state_of(pinned))

    def _is_theirs(self, span: Span, now: FileState) -> bool:
        return states.looks_alike(span.after, now) and span.path not in self._plan.merged

    def keep_first(self, paths: Iterable[bytes]) -> None:
        """Raises CannotKeep."""
        for path in filter(self._plan.wanted.__contains__, paths):
            self._note(path, Change.REMOVE)

    def run(self, paths: Iterable[bytes]) -> None:
        """Restores the paths. Those that fail are added to the plan's `left_alone`."""
        present = self._plan.present
        wanted = self._plan.wanted
        chosen = [wanted[path] for path in paths if path in wanted and path not in self.done]
        spans = sorted(chosen, key=lambda span: span.path.split(b"/"))
        self._living = {span.after.identity: span.path for span in spans if span.after and present[span.path]}
        old_times = {x.path: x.before.modified for x in spans if x.before and self._needs_present_time(x)}
        # Keep the old order of the mtimes, so that one restored file is older than another only if it was before.
        start = time.time_ns() - len(old_times)
        new_times = {path: start + rank for rank, path in enumerate(sorted(old_times, key=old_times.__getitem__))}

        def put(span: Span) -> None:
            self._put(span)
            if span.path in new_times:
                self._give_present_time(span, new_times[span.path])

        folders = [span for span in spans if span.before and span.before.is_folder]
        going = [
            span
            for span in reversed(spans)
            if (now := present[span.path]) and (not span.before or span.before.is_folder != now.is_folder)
        ]
        replaced = {span.path for span in going if span.before}
        self._each(self._remove, [span for span in going if replaced.intersection(lineage(span.path))])
        self._each(self._make_folder, folders)
        self._each(put, [span for span in spans if span.before and not span.before.is_folder])
        for span in spans:
            if span.before and span.path not in wanted and span.before.identity not in self._restored:
                if not span.before.is_folder and (name := self._living.get(span.before.identity)):
                    self._stranded.update(now.identity for now in [present[name]] if now)
        self._each(self._remove, [span for span in going if replaced.isdisjoint(lineage(span.path))])
        self._each(self._finish_folder, reversed(folders))
        self.done.update(span.path for span in spans if span.path in wanted)

    def _each(self, step: Callable[[Span], None], spans: Iterable[Span]) -> None:
        for span in spans:
            try:
                if span.path in self._plan.wanted:
                    step(span)
            except _LeftAlone as left:
                self._plan.leave(span.path, left.refusal)
            except CannotKeep as reason:
                self._plan.leave(span.path, Refusal(str(reason), Hope.RETRY))
            except OSError as problem:
                refusal = Refusal(_CAUSES.get(problem.errno or 0, str(problem.strerror)), Hope.RETRY)
                self._plan.leave(span.path, STAYS_FULL if problem.errno == errno.ENOTEMPTY else refusal)

    def _note(self, path: bytes, change: Change) -> None:
        with keeping():
            self._recorder.note(path, change)

    def _note_going(self, path: bytes) -> bool:
        """Rechecks and saves a path before it is replaced, since planning took time. Returns whether it exists."""
        now = self._roots.state(path)
        then = self._plan.present[path]
        if now and (not then or now.identity != then.identity):
            raise _LeftAlone(CHANGED_LATER)
        self._note(path, Change.METADATA if now and now.identity in self._named_anew else Change.REMOVE)
        return now is not None

    def _folder_of(self, path: bytes) -> contextlib.AbstractContextManager[int]:
        return self._roots.open(os.path.dirname(path), os.O_PATH | os.O_DIRECTORY)

    def _remove(self, span: Span) -> None:
        present = self._plan.present[span.path]
        assert present
        if present.identity in self._stranded:
            raise _LeftAlone(Refusal("it could not be moved back", Hope.RETRY))
        self._note_going(span.path)
        with self._folder_of(span.path) as folder:
            (os.rmdir if present.is_folder else os.unlink)(os.path.basename(span.path), dir_fd=folder)
        self._plan.present[span.path] = None

    def _make_folder(self, span: Span) -> None:
        self._note(span.path, Change.METADATA)
        if not self._plan.present[span.path]:
            with self._folder_of(span.path) as folder:
                os.mkdir(os.path.basename(span.path), 0o700, dir_fd=folder)

    def _finish_folder(self, span: Span) -> None:
        assert span.before
        with self._roots.open(span.path, os.O_PATH | os.O_DIRECTORY) as folder:
            _set_state(folder, span.before, trusted=True)

    def _put(self, span: Span) -> None:
        """Relinks the original inode if it still exists. Otherwise creates a new file."""
        then = span.before
        assert then
        if span.path in self._plan.merged:
            self._put_merged(span.path)
            return
        with self._folder_of(span.path):  # fail before any change if the folder is gone
            other = self._restored.get(then.identity) or self._revive(span, then)
        if other != span.path:
            with self._spare_beside(span.path) as spare:
                if not other or not self._link(other, spare):
                    self._make(span, then, spare, other)
                spare.rename(os.path.basename(span.path), replacing=self._note_going(span.path))
        self._restored.setdefault(then.identity, span.path)

    def _put_merged(self, path: bytes) -> None:
        text, mode = self._plan.merged[path]
        present = self._plan.present[path]
        assert present
        with self._spare_beside(path) as spare:
            with spare.create() as made:
                copies.write_at(made, text, 0)
                _set_state(made, replace(present, mode=mode, modified=time.time_ns()), trusted=False)
            self._note_going(path)
            if not states.looks_alike(present, self._roots.state(path, digest=True)):
                raise _LeftAlone(CHANGED_LATER)
            spare.rename(os.path.basename(path), replacing=True)

    def _needs_present_time(self, span: Span) -> bool:
        """Whether the path needs a fresh mtime: its content will change, or an undo has just changed it."""
        then, now = span.before, self._plan.present[span.path]
        if not then or not then.is_regular or span.path in self._plan.merged:
            return False
        if not self._plan.roots.retimed.isdisjoint((span.path, self._living.get(then.identity))):
            return True
        if not now or (then.digest and now.digest) or then.size != now.size or not now.is_regular:
            return bool(now and not states.same_content(then, now))
        if not (kept := self._contents.find(then, span.time, anywhere=False)):
            return self._contents.original(then.identity) != self._contents.original(now.identity)
        if kept.record.digest:
            return kept.record.digest != now.digest
        with contextlib.suppress(OSError), self._roots.open(span.path) as pinned:
            return not self._contents.is_in(kept, pinned)
        return True

    def _give_present_time(self, span: Span, moment: int) -> None:
        """Sets a fresh mtime as a checkout does, so that what was built from the other content is out of date.

        Build output keeps its old mtime. So does git's index, whose mtime git compares with its entries'.
        """
        assert span.before
        if b"/.git/" in span.path or span.before.staged or not self._recorder.kinds.is_source(span.path):
            return
        with self._roots.open(span.path) as pinned:
            if states.state_of(pinned).modified == span.before.modified:
                os.utime(own_path(pinned), ns=(moment, moment))
                now = states.state_of(pinned)
                with keeping():
                    self._recorder.append(journal.Retimed(now.identity, now.modified, span.before.modified))

    @contextlib.contextmanager
    def _spare_beside(self, path: bytes) -> Iterator[Spare]:
        with self._folder_of(path) as folder, spare_in(folder, _SPARE) as spare:
            yield spare

    def _link(self, other: bytes, spare: Spare) -> bool:
        # The file system may not support hard links.
        with contextlib.suppress(OSError), self._roots.open(other) as source:
            spare.link(source)
            return True
        return False

    @functools.cached_property
    def _by_original(self) -> dict[Identity, list[bytes]]:
        """The workspace's files by original inode.

        Scanned only for a file that had hard links, or was renamed again.
        """
        found: dict[Identity, list[bytes]] = {}
        waiting = [self._workspace]
        while waiting and len(found) < _MOST_SEARCHED:
            with contextlib.suppress(OSError):
                for path, _, is_folder in self._roots.listing(waiting.pop()):
                    if is_folder:
                        waiting.append(path)
                    elif os.path.basename(path) != _SPARE and (state := self._roots.state(path)):
                        found.setdefault(self._contents.original(state.identity), []).append(path)
        return found

    def _names_now(self, then: FileState) -> Iterator[tuple[bytes, FileState]]:
        """The inode's current paths. Each is rechecked, since it may have been replaced after the scan."""
        original = self._contents.original(then.identity)
        for path in self._by_original.get(original, ()):
            if (now := self._roots.state(path, digest=True)) and self._contents.original(now.identity) == original:
                yield path, now

    def _find_living(self, then: FileState) -> tuple[bytes, FileState] | None:
        path = self._living.get(then.identity)
        if path and (planned := self._plan.present[path]) and (now := self._roots.state(path, digest=True)):
            if now.identity == planned.identity:
                return path, now
        for path, now in self._names_now(then) if then.links > 1 else ():
            if path in self._plan.left_alone:
                return None
            if min(now.modified, now.changed) <= self._plan.ended or states.same_content(then, now):
                return path, now
        return None

    def _revive(self, span: Span, then: FileState) -> bytes | None:
        """If the original inode still exists, restores its content and metadata, and returns a path to it."""
        if not (living := self._find_living(then)):
            return None
        path, now = living
        if stat.S_IFMT(now.mode) != stat.S_IFMT(then.mode) or now.target != then.target:
            return None
        content = self._contents.find(then, span.time, anywhere=not states.same_content(then, now))
        intact = content is None or (bool(now.digest) and now.digest == content.record.digest)
        if then.is_regular and (then.mode & SET_ID or (not intact and then.links == 1)):
            return None
        if content and not intact and not self._contents.has(content):
            raise _LeftAlone(NO_ROOM)
        self._note(path, Change.METADATA if intact else Change.WRITE)
        with self._roots.open(path) as pinned:
            if states.state_of(pinned).identity != now.identity:
                raise _LeftAlone(CHANGED_LATER)
            if content and not intact:  # in place, since its other hard links must see it too
                with closing(os.open(own_path(pinned), os.O_WRONLY | os.O_TRUNC)) as fd:
                    self._contents.write(content, fd)
            _set_state(pinned, then, trusted=False)
        if path != span.path:
            self._named_anew.add(now.identity)
        return path

    def _copy_of(self, span: Span, then: FileState, other: bytes | None) -> KeptContent | bytes:
        """The content from the history, or the path of a file that still has it."""
        if (content := self._contents.find(then, span.time)) and self._contents.has(content):
            return content
        if content:
            raise _LeftAlone(NO_ROOM)
        for path, now in [(other, self._roots.state(other, digest=True))] if other else self._names_now(then):
            if now and states.same_content(then, now):
                return path
        raise _LeftAlone(Refusal("it was moved, and then changed or removed outside any sandbox", Hope.NONE))

    def _make(self, span: Span, then: FileState, spare: Spare, other: bytes | None) -> None:
        source = self._copy_of(span, then, other) if then.is_regular else None
        if other and (unlinked := self._roots.state(other)):
            self._named_anew.discard(unlinked.identity)
        with contextlib.ExitStack() as stack:
            if source is not None:
                made = stack.enter_context(spare.create())
                if isinstance(source, KeptContent):
                    self._contents.write(source, made)
                else:
                    with self._roots.open(source) as pinned, copies.reading(pinned) as readable:
                        copies.copy_content(readable, made)
            elif stat.S_IFMT(then.mode) in (stat.S_IFLNK, stat.S_IFIFO, stat.S_IFSOCK):
                made = stack.enter_context(copies.making_node(spare.folder, spare.name, then.mode, then.target))
            else:
                raise _LeftAlone(Refusal("no device is ever made", Hope.NONE))
            _set_state(made, then, trusted=isinstance(source, KeptContent))
            with keeping():
                self._recorder.append(journal.Reborn(states.state_of(made).identity, then.identity))
