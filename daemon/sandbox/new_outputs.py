"""Finds the allowed writes that the log only counts: those to the many new files of a build, an install or a commit."""

import functools

from intentcage.broker.messages import Verdict
from intentcage.daemon.sandbox import image_changes
from intentcage.policy.history import HistoryRules, Skipping
from intentcage.policy.patterns import Pattern
from intentcage.policy.places import Places
from intentcage.protocol.log.records import Act

NAMED_FIRST = 100  # new names of one lease in one such folder, which keep their own records

_REMEMBERED = 4096
_ON_A_NEW_FILE = frozenset((Act.MADE, Act.OPENED, Act.CHANGED, Act.METADATA, Act.LINKED, Act.REMOVED))


class NewOutputs:
    """A file that was there before may be source, whatever its folder is called. So may the target of a rename."""

    def __init__(self, rules: HistoryRules, places: Places) -> None:
        objects = [Pattern.exact(folder + b"/objects") for folder in places.git]
        skipped = places.bind_all(rules.skip)
        if Skipping(skipped).top_of(places.workspace + b"/.git"):  # that turns the history off, and names no output
            skipped = ()
        outputs = Skipping((*places.bind_all(rules.outputs), *skipped, *objects))
        self._top_of = functools.lru_cache(_REMEMBERED)(outputs.top_of)
        self._layer = places.layer
        self._made: dict[tuple[str | None, bytes], int] = {}  # by lease and folder
        self._is_counted: dict[tuple[str | None, bytes], bool] = {}  # by lease and path, of the latest

    def _in_image(self, verdict: Verdict) -> bytes | None:
        """No file there is source, so after a lease's first few calls all are counted."""
        if len(self._made) > _REMEMBERED:
            self._made.clear()
        calls = self._made[verdict.lease, b""] = self._made.get((verdict.lease, b""), 0) + 1
        return image_changes.folder_of(verdict.target, self._layer.root) if calls > NAMED_FIRST else None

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
        counted = self._is_counted[verdict.lease, path] = bool(counted) and verdict.effect in _ON_A_NEW_FILE
        return top if counted else None
