"""Puts the page together, and writes it."""

import os
import sys
from collections.abc import Iterable
from xml.etree.ElementTree import Element, tostring

from intentcage.cli.log import summary
from intentcage.cli.log.report import diffs
from intentcage.cli.log.report.answer import Answer
from intentcage.cli.log.report.deeds import Deeds
from intentcage.cli.log.report.elements import Rows, add, local, table
from intentcage.cli.log.report.lanes import NOTABLE, Room, Timeline
from intentcage.cli.log.report.style import STYLE
from intentcage.cli.log.report.timeline import Story
from intentcage.cli.log.selection import Selection
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.log import records as r
from intentcage.protocol.log.lines import LoggedRecord
from intentcage.protocol.log.words import counted

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_ASKING = r.ApprovalAsked, r.ApprovalAnswered


def _sandbox_title(deeds: Deeds, id: str) -> str:
    name = deeds.started[id].name if id in deeds.started else None
    return f"Sandbox {name} ({id})" if name else f"Sandbox {id}"


def _tables(parent: Element, entries: list[LoggedRecord], it: summary.Summary) -> None:
    add(parent, "h2", "Denials", id="denials")
    table(parent, "Rule Access Target Calls", [("", (d.rule, d.access, d.target, d.count)) for d in it.denials])
    if not it.denials:
        add(parent, "p", "None.", "quiet")
    if notable := [x for x in entries if isinstance(x.record, NOTABLE) and not isinstance(x.record, _ASKING)]:
        add(parent, "h2", "Alerts, refusals and other events")
        worded = ((entry, entry.words()) for entry in notable)
        table(parent, "Time Event Details", [(w.tone, (local(e.time), w.verb, w.text)) for e, w in worded])
    if it.tried:
        add(parent, "h2", "What the trial rules would have changed")
        rows: Rows = [("", (x.would_be, x.rule, x.access, x.target, x.count)) for x in it.tried]
        table(parent, "Would Rule Access Target Count", rows)
    if it.unused:
        add(parent, "h2", "Unused rights")
        rows = [("", (u.intent, u.access, u.target, f"{u.count} of {u.leases}")) for u in it.unused]
        table(parent, "Intent Access Target Leases", rows)


def _timelines(parent: Element, deeds: Deeds) -> None:
    add(parent, "h2", "Timeline")
    legend = add(parent, "p", kind="legend quiet")
    for kind, meaning in (("call good", "allowed"), ("call bad", "denied"), ("event notice", "other event")):
        add(legend, "i", kind=kind).tail = meaning
    add(legend, "span", "Open a row for its calls. A lease also shows what was denied while it was live.")
    room = Room()
    for number, (id, entries) in enumerate(deeds.entries.items()):
        if not room.lanes:
            left = len(deeds.entries) - number
            add(parent, "p", f"The timelines of {left} more of the sandboxes are left out: use --since.", "bad")
            return
        story = Story(entries)
        unended = ", and the records end before it does" if story.sandbox.end is None else ""
        add(parent, "h3", f"{_sandbox_title(deeds, id)}, from {local(story.start)}{unended}")
        Timeline(story, room).draw(parent)


def _html(deeds: Deeds, wanted: Selection) -> str:
    session = deeds.session
    title = f"Session {session.session}" if session.session else _sandbox_title(deeds, session.sandboxes[0])
    page = Element("html", lang="en")
    head = add(page, "head")
    add(head, "meta", charset="utf-8")
    add(head, "meta", content=_POLICY).set("http-equiv", "Content-Security-Policy")
    add(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    add(head, "style").text = STYLE
    add(head, "title", title)
    body = add(add(page, "body"), "main")
    entries = deeds.every()
    it = summary.summarise(entries)
    sandboxes = f"{it.sandboxes} {'sandbox' if it.sandboxes == 1 else 'sandboxes'}"
    add(
        add(body, "h1", title),
        "small",
        f"{sandboxes}, {counted(it.commands, 'command')}, {counted(it.leases, 'lease')}",
    )
    answer = Answer(deeds)
    answer.opening(body, it.denied_calls)
    answer.files_and_undo(body)
    answer.traffic(body)
    if answer.files:
        answer.diffs(body, diffs.fetch(deeds, wanted))
    _tables(body, entries, it)
    _timelines(body, deeds)
    add(body, "p", "Each why is the claim of whoever declared the intent, and proves nothing.", "quiet")
    return f"<!doctype html>\n{tostring(page, encoding='unicode', method='html')}\n"


def write(entries: Iterable[LoggedRecord], wanted: Selection, output: str | None, logs: list[str]) -> None:
    if output is None and sys.stdout.isatty():
        raise IntentcageError("a report is an HTML page. Say where it goes, as in: -o report.html")
    page = _html(Deeds(entries, wanted), wanted).encode()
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
