"""Decides which paths an undo puts back, and which it leaves alone."""

import contextlib
import re
from collections.abc import Collection

from msgspec.structs import replace

from intentcage.daemon.files.tree import lineage
from intentcage.daemon.history.unprivileged import states
from intentcage.daemon.history.unprivileged.contents import Contents
from intentcage.daemon.history.unprivileged.states import FileState, Identity, Roots
from intentcage.daemon.history.unprivileged.steps import Span, StoredStep, joined, linked_files
from intentcage.protocol.words import shown

CHANGED_LATER = "it was changed later"

_IN_OBJECT_STORE = re.compile(rb"(?:/lfs)?/objects(?=/)")


def within(spans: dict[bytes, Span], paths: Collection[bytes] | None) -> dict[bytes, Span]:
    if paths is None:
        return spans
    return {path: span for path, span in spans.items() if any(above in paths for above in lineage(path))}


class Plan:
    """`wanted` has the paths to put back, each with its state of then as `before`. `present` has them as they are."""

    def __init__(
        self, steps: list[StoredStep], contents: Contents, roots: Roots, paths: Collection[bytes] | None, force: bool
    ) -> None:
        self._contents = contents
        self._roots = roots
        spans = [span for step in steps for span in step.settled(roots)]
        self._linked = linked_files(steps)
        self._written = {each.record.identity for step in steps for each in step.contents}
        self.all = joined(spans, {identity for identity, file in self._linked.items() if not file.foreign})
        self._use_earliest(spans)
        for span in self.all.values():
            self._follow_file(span, roots)
        self.all = {path: span for path, span in self.all.items() if not span.same and not self._is_new_object(span)}
        self.ended = max(step.last_life for step in steps)
        self.left_alone: dict[bytes, str] = {}
        self.present: dict[bytes, FileState | None] = {}
        self.wanted: dict[bytes, Span] = {}
        self._cut_short = self._paths_of_crashed_undos({step.name for step in steps})
        for path, span in self._chosen(paths).items():
            try:
                self.present[path] = roots.state(path, digest=True)
                self._judge(span, force)
            except OSError as problem:
                self.left_alone[path] = f"it cannot be looked at: {problem.strerror}"
        self._keep_both_ends_of_moves()

    def _is_new_object(self, span: Span) -> bool:
        """Later commits may need it, so no undo removes one."""
        found = _IN_OBJECT_STORE.finditer(span.path) if not span.before else ()
        return any(self._roots.state(span.path[: each.start()] + b"/HEAD") for each in found)

    def _use_earliest(self, spans: list[Span]) -> None:
        """A file may have been changed under one of its names before another was first noted."""
        earliest: dict[Identity, Span] = {}
        for span in sorted(spans, key=lambda span: span.time):
            if span.before and not span.before.is_folder and span.before.links > 1:
                earliest.setdefault(span.before.identity, span)
        for span in self.all.values():
            if span.before and (first := earliest.get(span.before.identity)) and first.time < span.time:
                span.before = first.before
                span.time = first.time

    def _follow_file(self, span: Span, roots: Roots) -> None:
        """The steps may have changed its file under another name, or in a way that no state shows."""
        then, after = span.before, span.after
        if not after:
            return
        if then and then.identity in self._written and then.changed != after.changed:
            if kept := self._contents.find(then, span.time, anywhere=False):
                span.before = replace(then, digest=kept.record.digest)
                span.same &= bool(after.digest) and after.digest == kept.record.digest
        if file := self._linked.get(after.identity):
            span.foreign |= file.foreign
            with contextlib.suppress(OSError):
                now = roots.state(span.path, digest=True)
                if now and now.identity == after.identity and not file.foreign and file.was_left_as(now):
                    span.after = now
                    span.same &= not states.is_change(span.before, now)

    def _chosen(self, paths: Collection[bytes] | None) -> dict[bytes, Span]:
        """With the old name of what was moved there, and the removed folders above them."""
        chosen = within(self.all, paths)
        arrived = {span.after.identity for span in chosen.values() if span.after}
        gone = {path: (span, span.before) for path, span in self.all.items() if span.before and not span.after}
        chosen = chosen | {path: span for path, (span, before) in gone.items() if before.identity in arrived}
        needed = {above for path, span in chosen.items() if span.before for above in lineage(path)}
        return chosen | {path: span for path, (span, _) in gone.items() if path in needed}

    def _paths_of_crashed_undos(self, names: set[str]) -> dict[bytes, int]:
        """They may be half restored. Each has the time until which a change was that undo's."""
        crashed = [each for each in self._contents.later_undos if not each.finished and names & {*each.header.undoes}]
        return {span.path: each.last_life for each in crashed for span in each.spans}

    def _as_original(self, state: FileState | None) -> FileState | None:
        return state and replace(state, identity=self._contents.original(state.identity))

    def _judge(self, span: Span, force: bool) -> None:
        present = self.present[span.path]
        ours = span.path in self._cut_short and (not present or present.changed <= self._cut_short[span.path])
        if not ours and not states.is_change(self._as_original(span.before), self._as_original(present)):
            if not self._may_hide_a_write(span, present):
                return
        if force or ours or (states.looks_alike(span.after, present) and not span.foreign):
            self.wanted[span.path] = span
        elif not states.looks_alike(span.before, present) and not states.is_rewrite(span.before, span.after):
            self.left_alone[span.path] = CHANGED_LATER if present else "it was removed later"

    def _may_hide_a_write(self, span: Span, present: FileState | None) -> bool:
        """A large file has no digest. It may have been written, and given its old size and time again."""
        if not present or not span.after or not present.is_regular or present.digest:
            return False
        if span.before and span.after.identity in self._written:
            if kept := self._contents.find(span.before, span.time, anywhere=False):
                with self._roots.open(span.path) as pinned:
                    return not self._contents.is_in(kept, pinned)
        return (present.identity, present.changed) == (span.after.identity, span.after.changed)

    def _keep_both_ends_of_moves(self) -> None:
        """A file stays where it was moved to, if its old place is taken."""
        taken = {}
        for path in self.left_alone:
            if (before := self.all[path].before) and not before.is_folder:
                taken[before.identity] = path
        for path, span in list(self.wanted.items()):
            if span.after and not span.before and span.after.identity in taken:
                del self.wanted[path]
                self.left_alone[path] = f"its old place, {shown(taken[span.after.identity])}, was changed later"
