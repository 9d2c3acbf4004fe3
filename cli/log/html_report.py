"""intentcage log report: one sandbox's timeline as an HTML page that has no script and loads nothing.

The page is built as a tree of elements, so no text can become markup.
"""

import collections
import os
import sys
import time
from collections.abc import Iterable
from xml.etree.ElementTree import Element, SubElement, tostring

from intentcage.cli.log import summary
from intentcage.cli.log.style import STYLE
from intentcage.cli.log.timeline import Lane, Story, of_one_sandbox
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.log import records as r
from intentcage.protocol.log.lines import LoggedRecord
from intentcage.protocol.log.words import Tone, counted, rights_words, safe, span

MOST_LANES = 2000
MOST_ROWS = 200
LONGEST_CELL = 16_000
_PLACES = 200  # along a lane; calls that share one share a mark
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_NOTABLE = r.Alert, r.ApprovalAsked, r.ApprovalAnswered, r.IntentRefused, r.LabelAdded, r.Operated, r.RulesChanged

Rows = list[tuple[str, tuple[object, ...]]]  # each with its class


def _add(parent: Element, tag: str, text: object = None, kind: str = "", **attributes: str) -> Element:
    element = SubElement(parent, tag, {name: safe(value) for name, value in attributes.items()})
    element.text = None if text is None else safe(str(text), LONGEST_CELL)
    if kind:
        element.set("class", kind)
    return element


def _table(parent: Element, header: str, rows: Rows) -> None:
    if rows:
        table = _add(parent, "table")
        head = _add(table, "tr")
        for word in header.split():
            _add(head, "th", word)
        for kind, cells in rows[:MOST_ROWS]:
            row = _add(table, "tr", kind=kind)
            for word, cell in zip(header.split(), cells, strict=True):
                _add(row, "td", cell, word.lower())
    if len(rows) > MOST_ROWS:
        _add(parent, "p", f"And {len(rows) - MOST_ROWS} more, which intentcage log shows.", "quiet")


class _Page:
    def __init__(self, story: Story) -> None:
        self._story = story
        self._seconds = max(story.end - story.start, 0.001)
        self._summary = summary.summarise(story.entries)

    def _after(self, moment: float) -> str:
        seconds = moment - self._story.start
        return f"+{seconds:.3f}s" if seconds < 60 else f"+{span(seconds)}"

    def _share(self, moment: float) -> float:
        return (moment - self._story.start) / self._seconds

    def _events(self, parent: Element, entries: list[LoggedRecord]) -> None:
        worded = ((entry, entry.words()) for entry in entries)
        _table(parent, "Time Event Details", [(w.tone, (self._after(e.time), w.verb, w.text)) for e, w in worded])

    def _track(self, parent: Element, lane: Lane) -> None:
        track = _add(parent, "span", kind="track")
        left = self._share(lane.start)
        right = self._share(self._story.end if lane.end is None else lane.end)
        _add(
            track,
            "i",
            kind="bar open" if lane.end is None else "bar",
            style=f"left:{left:.2%};width:{right - left:.2%}",
        )
        marks = collections.defaultdict[tuple[str, int], list[r.Call]](list)
        for moment, call in lane.calls:
            marks["good" if call.verdict == "allow" else "bad", round(self._share(moment) * _PLACES)].append(call)
        for (kind, place), calls in marks.items():
            more = sum(call.count for call in calls) - 1
            title = f"{calls[0].verdict} {calls[0].access} {calls[0].target}" + (f" and {more} more" if more else "")
            _add(track, "i", kind=f"call {kind}", style=f"left:{place / _PLACES:.2%}", title=safe(title, 200))
        for entry in lane.events[:MOST_ROWS]:
            if isinstance(entry.record, (*_NOTABLE, r.LeaseRenewed, r.CommandKilled)):
                tone, verb, text = entry.words()
                _add(
                    track,
                    "i",
                    kind=f"event {tone}",
                    style=f"left:{self._share(entry.time):.2%}",
                    title=f"{verb} {text}",
                )

    def _lane(self, parent: Element, lane: Lane) -> None:
        details = _add(parent, "details", kind=f"lane is-{lane.kind}")
        heading = _add(details, "summary")
        label = _add(heading, "span", kind="label", title=lane.title)
        _add(label, "b", lane.kind if lane.kind in ("sandbox", "refused") else f"{lane.kind} {lane.id}")
        _add(label, "bdi", "" if lane.kind == "sandbox" else lane.title)
        self._track(heading, lane)
        calls = collections.Counter[tuple[str, ...]]()
        firsts = dict[tuple[str, ...], float]()
        for moment, call in lane.calls:
            calls[key := (call.verdict, call.access, call.target, call.rule, call.reason)] += call.count
            firsts.setdefault(key, moment)
        allowed = sum(count for key, count in calls.items() if key[0] == "allow")
        _add(heading, "span", allowed or "", "count good")
        _add(heading, "span", calls.total() - allowed or "", "count bad")
        body = _add(details, "div", kind="body")
        self._events(body, lane.events)
        rights: Rows = []
        for it in (entry.record for entry in lane.events):
            if isinstance(it, r.IntentGranted):
                rights.append(("", ("granted", rights_words(it.rights))))
            elif isinstance(it, r.LeaseEnded) and (unused := rights_words(it.unused)):
                rights.append(("notice", ("unused", unused)))
        _table(body, "Rights Details", rights)
        rows: Rows = [
            ("good" if key[0] == "allow" else "bad", (self._after(firsts[key]), *key, count))
            for key, count in sorted(calls.items(), key=lambda item: item[0][0] == "allow")
        ]
        _table(body, "First Verdict Access Target Rule Reason Calls", rows)

    def _timeline(self, parent: Element) -> None:
        _add(parent, "h2", "Timeline")
        legend = _add(parent, "p", kind="legend quiet")
        for kind, meaning in (("call good", "allowed"), ("call bad", "denied"), ("event notice", "other event")):
            _add(legend, "i", kind=kind).tail = meaning
        _add(legend, "span", "Open a row for its calls. A lease also shows what was denied while it was live.")
        timeline = _add(parent, "div", kind="timeline")
        axis = _add(timeline, "div", kind="axis quiet")
        _add(axis, "span")
        scale = _add(axis, "span", kind="scale")
        for step in range(5):
            seconds = self._seconds * step / 4
            _add(scale, "span", f"{seconds * 1000:.0f}ms" if self._seconds < 2 else span(seconds))
        _add(axis, "span", "allowed", "count")
        _add(axis, "span", "denied", "count")
        lanes = sorted(self._story.lanes.values(), key=lambda lane: lane.start)
        for lane in lanes[:MOST_LANES]:
            self._lane(timeline, lane)
        if len(lanes) > MOST_LANES:
            _add(parent, "p", f"{counted(len(lanes) - MOST_LANES, 'later row')} left out: use --since.", "bad")

    def _heading(self, parent: Element) -> str:
        first = self._story.entries[0]
        it = self._summary
        started = first.record if isinstance(first.record, r.SandboxStarted) else None
        title = f"Sandbox {started.name} ({first.sandbox})" if started and started.name else f"Sandbox {first.sandbox}"
        _add(parent, "h1", title)
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(self._story.start))
        lasted = span(self._seconds) + (
            ", and the records end before it does" if self._story.sandbox.end is None else ""
        )
        facts = {"User": str(first.uid), "From": f"{when} UTC, for {lasted}"}
        facts |= {"Workspace": started.workspace, "Rules": started.rules} if started else {}
        listing = _add(parent, "dl")
        for name, value in facts.items():
            _add(listing, "dt", name)
            _add(listing, "dd", value)
        figures = _add(parent, "ul", kind="figures")
        for number, name, tone in (
            (it.commands, "commands", Tone.PLAIN),
            (it.leases, "leases", Tone.PLAIN),
            (it.allowed_calls, "allowed calls", Tone.GOOD),
            (it.denied_calls, "denied calls", Tone.BAD),
            (sum(each.count for each in it.refusals), "refused intents", Tone.BAD),
            (it.alerts, "alerts", Tone.BAD),
        ):
            _add(_add(figures, "li"), "b", f"{number:,}", tone if number else "").tail = name
        return title

    def html(self) -> str:
        page = Element("html", lang="en")
        head = _add(page, "head")
        body = _add(_add(page, "body"), "main")
        _add(head, "meta", charset="utf-8")
        _add(head, "meta", content=_POLICY).set("http-equiv", "Content-Security-Policy")
        _add(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
        _add(head, "style").text = STYLE
        _add(head, "title", self._heading(body))
        self._timeline(body)
        if notable := [entry for entry in self._story.entries if isinstance(entry.record, _NOTABLE)]:
            _add(body, "h2", "Alerts, approvals and other events")
            self._events(body, notable)
        if denials := self._summary.denials:
            _add(body, "h2", "Denials")
            _table(body, "Rule Access Target Calls", [("", (d.rule, d.access, d.target, d.count)) for d in denials])
        if unused := self._summary.unused:
            _add(body, "h2", "Unused rights")
            rows: Rows = [("", (u.intent, u.access, u.target, f"{u.count} of {u.leases}")) for u in unused]
            _table(body, "Intent Access Target Leases", rows)
        _add(body, "p", "Each why is the claim of whoever declared the intent, and proves nothing.", "quiet")
        return f"<!doctype html>\n{tostring(page, encoding='unicode', method='html')}\n"


def write(entries: Iterable[LoggedRecord], output: str | None, logs: list[str]) -> None:
    if output is None and sys.stdout.isatty():
        raise IntentcageError("a report is an HTML page. Say where it goes, as in: -o report.html")
    page = _Page(Story(of_one_sandbox(entries))).html().encode()
    if output in (None, "-"):
        sys.stdout.buffer.write(page)
        return
    try:
        if os.path.exists(output) and any(log != "-" and os.path.samefile(log, output) for log in logs):
            raise IntentcageError(f"{output} is the log itself, and the report would replace it")
        # As private as the log that it quotes.
        with open(output, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(page)
    except OSError as problem:
        raise IntentcageError(f"cannot write the report {output}: {problem.strerror}") from None
