"""Decides which paths an undo restores, and which it leaves alone."""

import collections
import contextlib
import enum
from collections.abc import Collection, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from intentcage.daemon.files.tree import lineage
from intentcage.daemon.stores.history.unprivileged import states
from intentcage.daemon.stores.history.unprivileged.contents import Contents
from intentcage.daemon.stores.history.unprivileged.states import SMALL, FileState, Identity, Roots
from intentcage.daemon.stores.history.unprivileged.steps import Span, StoredStep, joined, linked_files
from intentcage.daemon.stores.history.unprivileged.undo import merge
from intentcage.policy.places import Places
from intentcage.protocol.words import shown


class Hope(enum.Enum):
    """What could still restore a path that was left alone."""

    FORCE = enum.auto()
    RETRY = enum.auto()
    NONE = enum.auto()


class Refusal(NamedTuple):
    reason: str
    hope: Hope


CHANGED_LATER = Refusal("it was changed later", Hope.FORCE)
STAYS_FULL = Refusal("the folder holds files that stay", Hope.NONE)
NO_ROOM = Refusal("the history had no room for its earlier state", Hope.NONE)
_REMOVED_LATER = Refusal("it was removed later", Hope.FORCE)
_SHARED = Refusal("another process may have written to it at the same time", Hope.FORCE)


class _TimedRoots(Roots):
    """Reports the original mtime for a file whose mtime an undo has set to the current time."""

    def __init__(self, folders: Mapping[bytes, int], contents: Contents) -> None:
        super().__init__(folders)
        self._contents = contents
        self.retimed: set[bytes] = set()

    def state(self, path: bytes, *, digest: bool = False) -> FileState | None:
        state = self._contents.with_old_time(real := super().state(path, digest=digest))
        self.retimed.update([path] if state != real else [])
        return state


def within(spans: dict[bytes, Span], paths: Collection[bytes] | None) -> dict[bytes, Span]:
    if paths is None:
        return spans
    return {path: span for path, span in spans.items() if any(above in paths for above in lineage(path))}


class Plan:
    """`wanted` holds the paths to restore, each with its target state as `before`. `present` holds current states."""

    def __init__(
        self, steps: list[StoredStep], contents: Contents, root: int, put_back: Mapping[str, Collection[bytes]]
    ) -> None:
        """`put_back` maps a step to the paths that earlier undos have already restored."""
        self.steps = steps
        self.contents = contents
        self.roots = roots = _TimedRoots({b"/": root}, contents)
        self.workspace = steps[-1].header.workspace
        spans = [x for step in steps for x in step.settled(roots) if x.path not in put_back.get(step.name, ())]
        self.pointed = [
            replace(each, moves={x: to for x, to in each.moves.items() if each.common + b"/" + x not in done})
            for step in steps
            for done in [put_back.get(step.name, ())]
            for each in step.pointed
        ]
        self._linked = linked_files(steps)
        self._written = {each.record.identity for step in steps for each in step.contents}
        self._spans = collections.defaultdict[bytes, list[Span]](list)
        for span in sorted(spans, key=lambda span: span.time):
            self._spans[span.path] += [] if span.same else [span]
        self.seen = joined(spans, {identity for identity, file in self._linked.items() if not file.foreign})
        self._use_earliest(spans)
        for span in self.seen.values():
            self._follow_file(span, roots)
        # Steps with no net change may still have overwritten what someone else did in between.
        self.all = {path: x for path, x in self.seen.items() if not x.same or (x.foreign and self._spans[path][1:])}
        self.ended = max(step.last_life for step in steps)
        self.left_alone: dict[bytes, Refusal] = {}
        self.present: dict[bytes, FileState | None] = {}
        self.wanted: dict[bytes, Span] = {}
        self.merged: dict[bytes, tuple[bytes, int]] = {}  # merged text and mode, for some of `wanted`
        self.optional: set[bytes] = set()  # not reported if left alone
        self.unlisted: set[bytes] = set()  # not reported if restored
        self.together: dict[bytes, list[bytes]] = {}  # groups of paths that are restored all or none
        self._cut_short = self._paths_of_crashed_undos({step.name for step in steps})

    def short(self, path: bytes) -> str:
        return shown(Places(self.workspace, b"").shown(path))

    def pass_over(self, path: bytes) -> None:
        for each in (self.wanted, self.merged, self.left_alone):
            each.pop(path, None)

    def leave(self, path: bytes, refusal: Refusal) -> None:
        for each in self.together.get(path, [path]):
            self.pass_over(each)
        if path not in self.optional:
            self.left_alone[path] = refusal

    def worth_telling(self) -> list[bytes]:
        listed = (span for path, span in self.wanted.items() if path not in self.unlisted)
        paths = [span.path for span in listed if not states.is_rewrite(span.before, self.present[span.path])]
        return sorted(paths, key=lambda path: path.split(b"/"))

    def needed_files(self) -> set[str]:
        """The names of the files in the history folder that this undo reads."""
        spans = [span for span in self.wanted.values() if span.before and span.before.is_regular]
        kept = (self.contents.find(span.before, span.time, anywhere=False) for span in spans if span.before)
        return {each.name for each in kept if each} | {step.name for step in self.steps}

    def _use_earliest(self, spans: list[Span]) -> None:
        """A file may have been changed through one hard link before another was first recorded."""
        earliest: dict[Identity, Span] = {}
        for span in sorted(spans, key=lambda span: span.time):
            if span.before and not span.before.is_folder and span.before.links > 1:
                earliest.setdefault(span.before.identity, span)
        for span in self.seen.values():
            if span.before and (first := earliest.get(span.before.identity)) and first.time < span.time:
                span.before = first.before
                span.time = first.time

    def _follow_file(self, span: Span, roots: Roots) -> None:
        """Corrects the span if the steps changed its inode through another hard link, or invisibly to `stat`."""
        then, after = span.before, span.after
        if not after:
            return
        if then and then.identity in self._written and then.changed != after.changed:
            if kept := self.contents.find(then, span.time, anywhere=False):
                span.before = replace(then, digest=kept.record.digest)
                span.same &= bool(after.digest) and after.digest == kept.record.digest
        if file := self._linked.get(after.identity):
            span.foreign |= file.foreign
            with contextlib.suppress(OSError):
                now = roots.state(span.path, digest=True)
                if now and now.identity == after.identity and not file.foreign and file.was_left_as(now):
                    span.after = now
                    span.same &= not states.is_change(span.before, now)

    def chosen(self, paths: Collection[bytes] | None) -> dict[bytes, Span]:
        """The spans under `paths`, plus the sources of files renamed there, and removed parent folders."""
        chosen = within(self.all, paths)
        arrived = {span.after.identity for span in chosen.values() if span.after}
        gone = {path: (span, span.before) for path, span in self.all.items() if span.before and not span.after}
        chosen = chosen | {path: span for path, (span, before) in gone.items() if before.identity in arrived}
        needed = {above for path, span in chosen.items() if span.before for above in lineage(path)}
        return chosen | {path: span for path, (span, _) in gone.items() if path in needed}

    def _paths_of_crashed_undos(self, names: set[str]) -> dict[bytes, tuple[int, FileState | None]]:
        """The paths that a crashed undo may have half restored.

        Each maps to the time until which a change counts as that undo's, and the state that the first such undo found.
        """
        crashed = [each for each in self.contents.later_undos if not each.finished and names & {*each.header.undoes}]
        met = {span.path: span.before for each in reversed(crashed) for span in each.spans}
        return {span.path: (each.last_life, met[span.path]) for each in crashed for span in each.spans}

    def _as_original(self, state: FileState | None) -> FileState | None:
        return state and replace(state, identity=self.contents.original(state.identity))

    def was_cut_short(self, path: bytes) -> bool:
        """Whether the path's current state is the work of an undo that was killed."""
        present = self.roots.state(path) if path in self._cut_short else None
        return path in self._cut_short and (not present or present.changed <= self._cut_short[path][0])

    def _was_merging(self, span: Span) -> bool:
        """Whether the killed undo found someone else's lines in the file, which are therefore still in it."""
        met = self._cut_short[span.path][1]
        return bool(met and met.digest and (span.foreign or not states.looks_alike(met, span.after)))

    def is_as_left(self, span: Span) -> bool:
        return not span.foreign and states.looks_alike(span.after, self.roots.state(span.path, digest=True))

    def judge(self, span: Span, *, force: bool, may_merge: bool) -> None:
        try:
            self.present[span.path] = self.roots.state(span.path, digest=True)
            self._judge(span, force, may_merge)
        except OSError as problem:
            self.left_alone[span.path] = Refusal(f"it cannot be looked at: {problem.strerror}", Hope.RETRY)

    def _judge(self, span: Span, force: bool, may_merge: bool) -> None:
        path, then, present = span.path, span.before, self.present[span.path]
        ours = self.was_cut_short(path) and not self._was_merging(span)
        if not (ours or force or span.shared) and span.foreign and states.looks_alike(then, present):
            if states.looks_alike(span.after, present) and len(runs := self._runs(path)) > 1:
                self._judge_between(runs[-1], present if may_merge else None)
                return
        if not ours and not states.is_change(self._as_original(then), self._as_original(present)):
            if not self._may_hide_a_write(span, present):
                return
        if force or (states.looks_alike(span.after, present) and not span.foreign) or ours:
            kept = self.contents.find(then, span.time, anywhere=False) if then and then.is_regular else None
            if kept and not self.contents.has(kept) and not (present and present.digest == kept.record.digest != b""):
                self.left_alone[path] = NO_ROOM
            else:
                self.wanted[path] = span
        elif not states.looks_alike(then, present) and not states.is_rewrite(then, span.after):
            if may_merge and present and (merged := self._merge(span, present)):
                self.wanted[path] = span
                self.merged[path] = merged
            else:
                self.left_alone[path] = _REMOVED_LATER if not present else _SHARED if span.shared else CHANGED_LATER

    def _judge_between(self, last: Span, text: FileState | None) -> None:
        """Restores what someone else did between two steps, and the last step overwrote."""
        self.wanted[last.path] = last
        if text and (merged := self._merge(last, text)):
            self.merged[last.path] = merged

    def _runs(self, path: bytes) -> list[Span]:
        """The steps' changes to `path`, joined wherever nobody else changed it in between."""
        runs: list[Span] = []
        for each in self._spans[path]:
            if runs and states.looks_alike(runs[-1].after, each.before):
                runs[-1] = replace(runs[-1], after=each.after)
            else:
                runs.append(each)
        return runs

    def _merge(self, span: Span, present: FileState) -> tuple[bytes, int] | None:
        """Reverts the steps' changes in a text by three-way merges, newest first."""
        runs = self._runs(span.path)
        versions = [present, *(state for each in runs for state in (each.before, each.after))]
        if span.shared or not runs or not all(x and x.digest and x.links == 1 for x in versions):
            return None
        text: bytes | None = self.roots.read_whole(span.path, SMALL)
        mode = present.mode
        for each in reversed(runs):
            assert each.before and each.after and text is not None
            if not (kept := self.contents.find(each.before, each.time)) or not self.contents.has(kept):
                return None
            earlier = self.contents.read(kept, SMALL)
            if states.digest_of(text) == each.after.digest:
                text = earlier
            elif (left := self.contents.outcome(each.after)) is None or (
                text := merge.merged(left, text, earlier)
            ) is None:
                return None
            mode = each.before.mode if mode == each.after.mode else mode
        assert text is not None
        return text, mode

    def _may_hide_a_write(self, span: Span, present: FileState | None) -> bool:
        """A large file has no digest, so it may have been written and still have its old size and mtime."""
        if not present or not span.after or not present.is_regular or present.digest:
            return False
        if span.before and span.after.identity in self._written:
            if kept := self.contents.find(span.before, span.time, anywhere=False):
                with self.roots.open(span.path) as pinned:
                    return not self.contents.is_in(kept, pinned)
        return (present.identity, present.changed) == (span.after.identity, span.after.changed)

    def keep_both_ends_of_moves(self) -> None:
        """Leaves a renamed file at its new path if its old path cannot be restored."""
        taken = {}
        for path in self.left_alone:
            if path in self.all and (before := self.all[path].before) and not before.is_folder:
                taken[before.identity] = path
        for path, span in list(self.wanted.items()):
            if span.after and not span.before and (old := taken.get(span.after.identity)):
                self.leave(path, Refusal(f"its old place, {self.short(old)}, is left alone", self.left_alone[old].hope))

    def keep_folders_that_stay_full(self) -> None:
        """For a dry run: predicts the ENOTEMPTY that a real undo gets from rmdir."""
        for path, span in sorted(self.wanted.items(), reverse=True):
            if (now := self.present[path]) and now.is_folder and not (span.before and span.before.is_folder):
                with contextlib.suppress(OSError):
                    if any(inner not in self.wanted for inner, _, _ in self.roots.listing(path)):
                        self.leave(path, STAYS_FULL)
