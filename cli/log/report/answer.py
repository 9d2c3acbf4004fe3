"""The top of a report: the task, and what came of it."""

import collections
import os
import shlex
import time
from collections.abc import Iterator
from xml.etree.ElementTree import Element

from intentcage.cli.log.report.deeds import Deeds
from intentcage.cli.log.report.diffs import Diffs
from intentcage.cli.log.report.elements import Rows, add, local, table
from intentcage.cli.log.report.fates import Fate
from intentcage.protocol import outputs
from intentcage.protocol.log import records as r
from intentcage.protocol.log.lines import LoggedRecord
from intentcage.protocol.log.words import counted, intent_words, listed, size_words, span
from intentcage.protocol.people import user_name
from intentcage.protocol.words import unescaped

MOST_FILES = 1000

_CROWD = 100  # paths in a folder at the top, from which it is one row
_OPEN_LINES = 400  # of diffs, that show without a click
_LINES = {"+++ ": "quiet", "--- ": "quiet", "+": "good", "-": "bad", "@": "lease", "diff ": "file"}
_KINDS = {"made": "good", "removed": "bad"}


def _file_rows(workspace: str, kinds: dict[str, str]) -> Rows:
    """Source comes first. A folder of output, and one with a great many changes, are one row each."""
    inside = f"{workspace}/"
    named, groups = outputs.folded(Fate(path.removeprefix(inside), kind) for path, kind in sorted(kinds.items()))
    tops = collections.defaultdict[str, list[Fate]](list)
    for each in named if len(named) > MOST_FILES else ():
        tops["".join(each.path.partition("/")[:2])].append(each)
    crowded = {top: some for top, some in tops.items() if len(some) > _CROWD}
    named = [each for each in named if "".join(each.path.partition("/")[:2]) not in crowded]
    rows: Rows = [(_KINDS.get(kind, "notice"), (path, kind.replace(f" {inside}", " "))) for path, kind in named]
    return rows + [("", (top, outputs.tally(some))) for top, some in (crowded | groups).items()]


def _facts(deeds: Deeds) -> Iterator[tuple[str, list[str]]]:
    it = deeds.session
    started = deeds.started.values()
    yield "Task", [each.task for each in started if each.task] or ["none was given"]
    yield "Mandate", [intent for each in started for intent in each.mandate] or ["empty"]
    yield "User", [user_name(it.uid)]
    zone = time.strftime("%Z", time.localtime(it.first))
    yield "From", [f"{local(it.first)} {zone}, for {span(it.last - it.first)}"]
    yield "Workspace", [each.workspace for each in started]
    yield "Image", [f"{each.image} ({each.image_digest})" for each in started if each.image]
    yield "Isolation", [each.isolation for each in started if each.isolation != "namespace"]
    yield "Rules", [each.rules for each in started]


def _section(parent: Element, id: str, title: str, is_empty: bool) -> Element:
    section = add(parent, "section", id=id)
    add(section, "h2", title)
    if is_empty:
        add(section, "p", "None.", "quiet")
    return section


def _answer_of(answer: r.ApprovalAnswered | None) -> tuple[str, str]:
    if answer is None or answer.by_uid is None:
        return "notice", "nobody answered"
    said = f"yes ({answer.scope})" if answer.allowed else "placeholders" if answer.placeholders else "no"
    return "good" if answer.allowed else "bad", f"{user_name(answer.by_uid)} said {said}"


class Answer:
    def __init__(self, deeds: Deeds) -> None:
        self._deeds = deeds
        self.files = deeds.files()
        self._hosts = deeds.hosts()
        self._secrets = deeds.secrets()
        self._questions = deeds.questions()

    def _command(self, verb: str, workspace: str) -> str:
        session = self._deeds.session
        which = ["--session", session.session] if session.session else ["--sandbox", session.sandboxes[0]]
        place = ["--workspace", os.fsdecode(unescaped(workspace))] if workspace else []
        return f"intentcage {verb} {shlex.join(which + place)}"

    def opening(self, parent: Element, denied: int) -> None:
        listing = add(parent, "dl")
        for name, values in _facts(self._deeds):
            if values := list(dict.fromkeys(values)):
                add(listing, "dt", name)
                entry = add(listing, "dd")
                for value in values[:50] + ([f"and {len(values) - 50} more"] if values[50:] else []):
                    for line in value.splitlines():
                        add(entry, "div", line)
        figures = add(parent, "ul", kind="figures")
        for number, name in (
            (sum(map(len, self.files.values())), "paths changed"),
            (len(self._hosts), "hosts reached"),
            (size_words(sum(each.sent for each in self._hosts.values())), "sent"),
            (len(self._secrets), "secrets read"),
            (len(self._questions), "questions asked"),
            (denied, "denied calls"),
        ):
            add(add(figures, "li"), "b", f"{number:,}" if isinstance(number, int) else number).tail = name

    def _end_of_stage(self, parent: Element, end: LoggedRecord, workspace: str) -> None:
        if isinstance(end.record, r.StageDiscarded):
            add(parent, "p", f"Discarded at {local(end.time)}.", "notice")
            return
        add(parent, "p", f"Applied to the host at {local(end.time)}: {end.words().text}", "notice")
        if not self._deeds.is_of_the_session(end):
            words = "That apply is no step of one session, so it must be undone by itself. To find it: "
            options = [
                "--since",
                f"@{int(self._deeds.session.first)}",
                "--workspace",
                os.fsdecode(unescaped(workspace)),
            ]
            add(add(parent, "p", words, "notice"), "code", f"intentcage changes {shlex.join(options)}")

    def files_and_undo(self, parent: Element) -> None:
        section = _section(parent, "files", "Files changed", not self.files)
        undoable: dict[str, None] = {}
        for (workspace, stage), kinds in self.files.items():
            ends = self._deeds.ends_of(stage) if stage else []
            if stage:
                add(section, "h3", f"In the stage {stage} of {workspace}{'' if ends else ', and not on the host'}")
            elif len(self.files) > 1:
                add(section, "h3", workspace)
            table(section, "Target Change", _file_rows(workspace, kinds), MOST_FILES)
            for end in ends:
                self._end_of_stage(section, end, workspace)
            if not stage or any(map(self._deeds.is_of_the_session, ends)):
                undoable[workspace] = None
        for workspace in undoable:
            undo = add(section, "p", f"To undo the session, {user_name(self._deeds.session.uid)} runs ", "undo")
            add(undo, "code", self._command("undo", workspace))
        for entry, record in self._deeds.undos:
            done = "Redone" if record.redone else "Undone"
            add(section, "p", f"{done} at {local(entry.time)}: {entry.words().text}", "notice")

    def traffic(self, parent: Element) -> None:
        rows: Rows = []
        for target, it in self._hosts.items():
            unended = f", {it.connections - it.ended} with no end logged" if it.connections > it.ended else ""
            amounts = size_words(it.sent), size_words(it.received)
            rows.append(("", (target, *amounts, f"{max(it.connections, it.ended)}{unended}", ", ".join(it.intents))))
        table(_section(parent, "hosts", "Hosts reached", not rows), "Target Sent Received Connections Intent", rows)
        rows = [("", (local(when), what, intent, why)) for when, what, intent, why in self._secrets]
        table(_section(parent, "secrets", "Secrets read", not rows), "Time Target Intent Why", rows)
        rows = []
        for when, asked, answer in self._questions:
            tone, said = _answer_of(answer)
            rows.append((tone, (local(when), intent_words(asked.intent, asked.params), said, asked.reason, asked.why)))
        table(_section(parent, "questions", "Questions asked", not rows), "Time Target Answer Reason Why", rows)

    def diffs(self, parent: Element, diffs: Diffs) -> None:
        section = _section(parent, "diffs", "Diffs", False)
        shown = 0
        for step, lines in diffs.shown:
            details = add(section, "details", kind="diff", **({"open": ""} if shown < _OPEN_LINES else {}))
            title = f"{local(step.time)}  {step.sandbox}/{step.command}  {listed(step.argv, ' ')[:300]}"
            add(details, "summary", f"{title}  ({counted(len(lines), 'line')})")
            block = add(details, "pre")
            for line in lines:
                kind = next((kind for start, kind in _LINES.items() if line.startswith(start)), "")
                add(block, "span", line.expandtabs(4), kind)
            shown += len(lines)
        for note in diffs.notes:
            add(section, "p", note, "quiet")
        commands = (
            "intentcage diff"
            if stage and not self._deeds.ends_of(stage)
            else self._command("changes --diff", workspace)
            for workspace, stage in (self.files if diffs.notes else ())
        )
        for command in dict.fromkeys(commands):
            add(add(section, "p", "For all: ", "quiet"), "code", command)
