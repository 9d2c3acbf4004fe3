"""Finds the allowed writes that the log only counts: those to the many new files of a build, an install or a commit."""

import functools

from intentcage.broker.messages import Verdict
from intentcage.daemon.sandbox.unkept_changes import image_folder
from intentcage.policy.history import HistoryRules, Skipping
from intentcage.policy.patterns import Pattern
from intentcage.policy.places import Places
from intentcage.protocol.log.records import Act

NAMED_FIRST = 100  # new names of one lease in one such folder, which keep their own records

_REMEMBERED = 4096
_ON_A_NEW_FILE = frozenset((Act.MADE, Act.OPENED, Act.CHANGED, Act.METADATA, Act.LINKED, Act.REMOVED))


class NewOutputs:
    """A file that was there before may be source, whatever its folder is called."""

    def __init__(self, rules: HistoryRules, places: Places) -> None:
        objects = [Pattern.exact(folder + b"/objects") for folder in places.git]
        skipped = places.bind_all(rules.skip)
        if Skipping(skipped).top_of(places.workspace + b"/.git"):  # that turns the history off, and names no output
            skipped = ()
        outputs = Skipping((*places.bind_all(rules.outputs), *skipped, *objects))
        self._top_of = functools.lru_cache(_REMEMBERED)(outputs.top_of)
        self._skipped_top = functools.lru_cache(_REMEMBERED)(Skipping(skipped).top_of)
        self._shown = places.shown
        self._layer = places.layer
        self._made: dict[tuple[str | None, bytes], int] = {}  # by lease and folder
        self._is_counted: dict[tuple[str | None, bytes], bool] = {}  # by lease and path, of the latest

    def _in_image(self, verdict: Verdict) -> bytes | None:
        """No file there is source, so after a lease's first few calls all are counted."""
        if len(self._made) > _REMEMBERED:
            self._made.clear()
        calls = self._made[verdict.lease, b""] = self._made.get((verdict.lease, b""), 0) + 1
        return image_folder(verdict.target, self._layer.root) if calls > NAMED_FIRST else None

    def skipped_folder(self, path: bytes) -> bytes | None:
        """The one that the path lies in, of those that the history skips."""
        top = self._skipped_top(path.rpartition(b"/")[0])
        return top and self._shown(top)

    def _renames_a_new_file(self, verdict: Verdict) -> bool:
        """The target of a rename may be source, but not in a folder that the lease has made and filled."""
        source = verdict.moved_from or verdict.target
        folder = source.rpartition(b"/")[0]
        known = (self._is_counted.get((verdict.lease, each)) for each in (folder, source))
        return all(known) and verdict.target.rpartition(b"/")[0] == folder

    def folder_of(self, verdict: Verdict) -> bytes | None:
        """The folder under which this call is counted, if it is."""
        path = verdict.target
        if verdict.effect and self._layer.holds(path):
            return self._in_image(verdict)
        if verdict.effect is None or not (top := self._top_of(path.rpartition(b"/")[0])):
            return None
        if max(len(self._is_counted), len(self._made)) > _REMEMBERED:
            self._is_counted.clear()
            self._made = dict(list(self._made.items())[-_REMEMBERED // 2 :])
        counted = self._is_counted.get((verdict.lease, path))
        if counted is None and verdict.effect is Act.MADE:
            made = self._made[verdict.lease, top] = self._made.get((verdict.lease, top), 0) + 1
            counted = made > NAMED_FIRST
        if verdict.effect in (Act.MOVED, Act.MOVED_AWAY):
            counted = counted is not False and self._renames_a_new_file(verdict)
        else:
            counted = bool(counted) and verdict.effect in _ON_A_NEW_FILE
        self._is_counted[verdict.lease, path] = counted
        return top if counted else None
