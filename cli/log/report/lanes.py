"""Draws one sandbox's timeline."""

import collections
import dataclasses
from xml.etree.ElementTree import Element

from intentcage.cli.log.report.elements import MOST_ROWS, Rows, add, table
from intentcage.cli.log.report.timeline import Lane, Story
from intentcage.protocol.log import records as r
from intentcage.protocol.log.lines import LoggedRecord
from intentcage.protocol.log.words import cited, counted, rights_words, safe, span

NOTABLE = r.Alert, r.ApprovalAsked, r.ApprovalAnswered, r.IntentRefused, r.LabelAdded, r.Operated, r.RulesChanged

_PLACES = 200  # along a lane; calls that share one share a mark


@dataclasses.dataclass
class Room:
    """What is left for all timelines of a page together, so that a browser opens it at once."""

    lanes: int = 2000
    rows: int = 10_000
    marks: int = 20_000


class Timeline:
    def __init__(self, story: Story, room: Room) -> None:
        self._story = story
        self._room = room
        self._seconds = max(story.end - story.start, 0.001)

    def _table(self, parent: Element, header: str, rows: Rows) -> None:
        table(parent, header, rows, most := min(MOST_ROWS, self._room.rows, len(rows)))
        self._room.rows -= most

    def _after(self, moment: float) -> str:
        seconds = moment - self._story.start
        return f"+{seconds:.3f}s" if seconds < 60 else f"+{span(seconds)}"

    def _share(self, moment: float) -> float:
        return (moment - self._story.start) / self._seconds

    def _events(self, parent: Element, entries: list[LoggedRecord]) -> None:
        worded = ((entry, entry.words()) for entry in entries)
        self._table(parent, "Time Event Details", [(w.tone, (self._after(e.time), w.verb, w.text)) for e, w in worded])

    def _track(self, parent: Element, lane: Lane) -> None:
        track = add(parent, "span", kind="track")
        left = self._share(lane.start)
        right = self._share(self._story.end if lane.end is None else lane.end)
        add(
            track,
            "i",
            kind="bar open" if lane.end is None else "bar",
            style=f"left:{left:.2%};width:{right - left:.2%}",
        )
        marks = collections.defaultdict[tuple[str, int], list[r.Call]](list)
        for moment, call in lane.calls:
            marks["good" if call.verdict == "allow" else "bad", round(self._share(moment) * _PLACES)].append(call)
        for (kind, place), calls in marks.items():
            if (room := self._room).marks <= 0 and kind == "good":
                continue
            room.marks -= 1
            more = sum(call.count for call in calls) - 1
            title = f"{calls[0].verdict} {calls[0].access} {calls[0].target}" + (f" and {more} more" if more else "")
            add(track, "i", kind=f"call {kind}", style=f"left:{place / _PLACES:.2%}", title=safe(title, 200))
        for entry in lane.events[:MOST_ROWS]:
            if isinstance(entry.record, (*NOTABLE, r.LeaseRenewed, r.CommandKilled)):
                tone, verb, text = entry.words()
                add(
                    track,
                    "i",
                    kind=f"event {tone}",
                    style=f"left:{self._share(entry.time):.2%}",
                    title=f"{verb} {text}",
                )

    def _lane(self, parent: Element, lane: Lane) -> None:
        details = add(parent, "details", kind=f"lane is-{lane.kind}")
        heading = add(details, "summary")
        label = add(heading, "span", kind="label", title=lane.title)
        add(label, "b", lane.kind if lane.kind in ("sandbox", "refused") else f"{lane.kind} {lane.id}")
        add(label, "bdi", "" if lane.kind == "sandbox" else lane.title)
        self._track(heading, lane)
        calls = collections.Counter[tuple[str, ...]]()
        firsts = dict[tuple[str, ...], float]()
        for moment, call in lane.calls:
            rule = cited(call.rule, call.rule_at)
            calls[key := (call.verdict, call.effect or call.access, call.target, rule, call.reason)] += call.count
            firsts.setdefault(key, moment)
        allowed = sum(count for key, count in calls.items() if key[0] == "allow")
        add(heading, "span", allowed or "", "count good")
        add(heading, "span", calls.total() - allowed or "", "count bad")
        body = add(details, "div", kind="body")
        self._events(body, lane.events)
        rights: Rows = []
        for it in (entry.record for entry in lane.events):
            if isinstance(it, r.IntentGranted):
                rights.append(("", ("granted", rights_words(it.rights))))
            elif isinstance(it, r.LeaseEnded) and (unused := rights_words(it.unused)):
                rights.append(("notice", ("unused", unused)))
        self._table(body, "Rights Details", rights)
        rows: Rows = [
            ("good" if key[0] == "allow" else "bad", (self._after(firsts[key]), *key, count))
            for key, count in sorted(calls.items(), key=lambda item: item[0][0] == "allow")
        ]
        self._table(body, "First Verdict Access Target Rule Reason Calls", rows)

    def draw(self, parent: Element) -> None:
        timeline = add(parent, "div", kind="timeline")
        axis = add(timeline, "div", kind="axis quiet")
        add(axis, "span")
        scale = add(axis, "span", kind="scale")
        for step in range(5):
            seconds = self._seconds * step / 4
            add(scale, "span", f"{seconds * 1000:.0f}ms" if self._seconds < 2 else span(seconds))
        add(axis, "span", "allowed", "count")
        add(axis, "span", "denied", "count")
        lanes = sorted(self._story.lanes.values(), key=lambda lane: lane.start)
        shown = lanes[: self._room.lanes]
        self._room.lanes -= len(shown)
        for lane in shown:
            self._lane(timeline, lane)
        if len(lanes) > len(shown):
            add(parent, "p", f"{counted(len(lanes) - len(shown), 'later row')} left out: use --since.", "bad")
