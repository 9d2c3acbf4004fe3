"""Sorts one sandbox's records into the lanes of a timeline: one for each command, lease, refusal and request."""

import dataclasses

from intentcage.protocol.log import records as r
from intentcage.protocol.log.lines import LoggedRecord
from intentcage.protocol.log.words import intent_words, listed


@dataclasses.dataclass
class Lane:
    kind: str  # sandbox, command, lease, refused or approval
    id: str
    title: str
    start: float
    end: float | None = None  # None: the log does not show it
    command: str | None = None
    events: list[LoggedRecord] = dataclasses.field(default_factory=list)
    calls: list[tuple[float, r.Call]] = dataclasses.field(default_factory=list)


class Story:
    def __init__(self, entries: list[LoggedRecord]) -> None:
        self.entries = entries
        self.start = min(entry.time for entry in entries)
        self.end = max(entry.time for entry in entries)
        self.sandbox = Lane("sandbox", "", "the sandbox", self.start)
        self.lanes = {("sandbox", ""): self.sandbox}
        self._live: dict[str, Lane] = {}
        for entry in entries:
            if isinstance(entry.record, r.Call):
                self._add_call(entry, entry.record)
            else:
                self._lane_of(entry).events.append(entry)

    def _lane(self, kind: str, id: str, entry: LoggedRecord, title: str = "") -> Lane:
        """A lane whose first record is not among ours began before them all."""
        if (kind, id) not in self.lanes:
            start = entry.time if title else self.start
            self.lanes[kind, id] = Lane(kind, id, title or entry.text("intent") or "(began earlier)", start)
        lane = self.lanes[kind, id]
        if title:
            lane.title, lane.start, lane.command = title, entry.time, entry.text("command")
        return lane

    def _add_call(self, entry: LoggedRecord, call: r.Call) -> None:
        """A denial shows under each lease that the command had at the time: it went beyond that intent."""
        lanes = [self._lane("command", call.command, entry) if call.command else self.sandbox]
        if call.verdict != "allow":
            lanes += [lane for lane in self._live.values() if lane.command in (None, call.command)]
        elif call.lease:
            lanes.append(self._lane("lease", call.lease, entry))
        for lane in lanes:
            lane.calls.append((entry.time, call))

    def _lane_of(self, entry: LoggedRecord) -> Lane:
        match it := entry.record:
            case r.CommandStarted():
                return self._lane("command", it.command, entry, listed(it.argv, " "))
            case r.IntentGranted():
                self._live[it.lease] = self._lane("lease", it.lease, entry, intent_words(it.intent, it.params))
                return self._live[it.lease]
            case r.ApprovalAsked():
                return self._lane("approval", it.request, entry, intent_words(it.intent, it.params))
            case r.LeaseRenewed():
                return self._lane("lease", it.lease, entry)
            case r.CommandKilled() | r.ConnectionEnded() | r.TrialDiffers() if it.command:
                return self._lane("command", it.command, entry)
            case r.IntentRefused():
                ended = self._lane("refused", f"#{entry.seq}", entry, intent_words(it.intent, it.params))
            case r.CommandEnded():
                ended = self._lane("command", it.command, entry)
            case r.LeaseEnded():
                self._live.pop(it.lease, None)
                ended = self._lane("lease", it.lease, entry)
            case r.ApprovalAnswered():
                ended = self._lane("approval", it.request, entry)
            case r.SandboxEnded():
                ended = self.sandbox
            case _:
                return self.sandbox
        ended.end = entry.time
        return ended
