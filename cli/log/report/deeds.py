"""What one session did, from its records: files, hosts, secrets and questions."""

import collections
import dataclasses
import os
from collections.abc import Iterable, Iterator

from intentcage.cli.log.report.fates import MOVED_FROM, OPENED, WRITTEN, fates, fold
from intentcage.cli.log.selection import Selection
from intentcage.cli.log.sessions import Session, Sessions
from intentcage.policy.oversight import PRIVATE
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.log import records as r
from intentcage.protocol.log.lines import LoggedRecord
from intentcage.protocol.log.words import counted
from intentcage.protocol.messages import Effect
from intentcage.protocol.people import user_name

MOST_RECORDS = 500_000

_KEPT_FIELDS = "command", "intent", "session"
_OF_A_CALL = {
    r.Act.MADE: Effect.MADE,
    r.Act.REMOVED: Effect.REMOVED,
    r.Act.MOVED_AWAY: Effect.REMOVED,
    r.Act.CHANGED: WRITTEN,
    r.Act.MOVED: WRITTEN,
    r.Act.OPENED: OPENED,
    None: OPENED,
}


@dataclasses.dataclass
class Traffic:
    connections: int = 0
    ended: int = 0
    sent: int = 0
    received: int = 0
    intents: dict[str, None] = dataclasses.field(default_factory=dict)


class Deeds:
    def __init__(self, source: Iterable[LoggedRecord], wanted: Selection) -> None:
        self.entries: dict[str, list[LoggedRecord]] = {}  # by sandbox
        self.started: dict[str, r.SandboxStarted] = {}
        self.private_since: dict[str, float] = {}
        self._grants: dict[tuple[str, str | None], r.IntentGranted] = {}
        undos = []
        of_stages = []
        sessions = Sessions()
        count = 0
        for entry in source:
            if isinstance(entry.record, r.HistoryUndone):
                undos.append((entry, entry.record))
            elif isinstance(entry.record, r.StageApplied | r.StageDiscarded):
                of_stages.append(entry)
            elif entry.sandbox and wanted.is_of_its_sandboxes(entry):
                self._remember(entry.sandbox, entry)
                if wanted.is_in_time(entry.time):
                    sessions.add(entry)
                    if len(sessions.all) == 1:
                        lean = entry._replace(fields={key: entry.text(key) for key in _KEPT_FIELDS})
                        self.entries.setdefault(entry.sandbox, []).append(lean if entry.record else entry)
                        if (count := count + 1) > MOST_RECORDS:
                            raise IntentcageError(
                                f"a report takes at most {MOST_RECORDS} records. Use --since and --until."
                            )
        self.session = self._only(list(sessions.all.values()))
        self.started = {id: each for id, each in self.started.items() if id in self.entries}
        self.undos = [(x, it) for x, it in undos if any(each.partition("/")[0] in self.entries for each in it.commands)]
        self._of_stages = [entry for entry in of_stages if entry.uid == self.session.uid]

    def ends_of(self, stage: str) -> list[LoggedRecord]:
        """The applies and discards that took this session's work. Later ones are of other work under the same name."""
        starts = [self.entries[id][0].time for id, each in self.started.items() if each.stage == stage]
        since = [x for x in self._of_stages if x.text("stage") == stage and x.time >= min(starts)]
        first_after = next((x for x in since if x.time > max(starts)), None)
        return [x for x in since if x.time <= max(starts) or x is first_after or self.is_of_the_session(x)]

    def is_of_the_session(self, entry: LoggedRecord) -> bool:
        return self.session.session is not None and entry.text("session") == self.session.session

    def _remember(self, sandbox: str, entry: LoggedRecord) -> None:
        """Also from before the chosen time."""
        match it := entry.record:
            case r.SandboxStarted():
                self.started[sandbox] = it
            case r.IntentGranted() if PRIVATE in it.labels:
                self._grants[sandbox, it.lease] = it
                self.private_since.setdefault(sandbox, entry.time)
            case r.LabelAdded() if PRIVATE in it.labels:
                self.private_since.setdefault(sandbox, entry.time)

    @staticmethod
    def _only(found: list[Session]) -> Session:
        if not found:
            raise IntentcageError("no sandbox's records match, so there is nothing to report")
        if len(found) > 1:
            several = len({each.uid for each in found}) > 1
            options = (x.option + f" --user {user_name(x.uid).removeprefix('user ')}" * several for x in found[-5:])
            raise IntentcageError(
                f"{len(found)} sessions or lone sandboxes match. Choose one; the latest are {', '.join(options)}. "
                "`intentcage log sessions` lists them all."
            )
        return found[0]

    def every(self) -> list[LoggedRecord]:
        return sorted((entry for some in self.entries.values() for entry in some), key=lambda entry: entry.time)

    def _changes(self, sandbox: str) -> Iterator[tuple[float, dict[str, str]]]:
        """A command's end has what the history saw. Its calls tell of the rest, such as what the history skips."""
        started = self.started.get(sandbox)
        workspace = started.workspace if started else ""
        by_calls = collections.defaultdict[str, dict[str, str]](dict)
        stopovers = set()  # names that were first met as a move's target, as a temporary one is
        for entry in self.entries[sandbox]:
            it = entry.record
            if isinstance(it, r.Call) and (it.verdict, it.access) == ("allow", "write") and it.effect in _OF_A_CALL:
                if started and started.image and not it.target.startswith(f"{workspace}/"):
                    continue  # the command's end sums those up
                if it.folder:
                    by_calls[it.command].setdefault(it.folder, Effect.CHANGED)
                else:
                    if it.effect is r.Act.MOVED and it.target not in by_calls[it.command]:
                        stopovers.add((it.command, it.target))
                    fold(kinds := by_calls[it.command], it.target, _OF_A_CALL[it.effect])
                    if kinds.get(it.target) == Effect.REMOVED and (it.command, it.target) in stopovers:
                        del kinds[it.target]
            elif isinstance(it, r.CommandEnded):
                kinds = by_calls.pop(it.command, {})
                if it.changes is not None and not it.changes_omitted:
                    kinds = {path: kind for path, kind in kinds.items() if kind != OPENED}
                for each in it.image_changes:
                    kinds[f"{each.folder} ({counted(each.paths, 'path')} of the image)"] = Effect.CHANGED
                for change in it.changes or ():
                    moved = change.moved_from and os.path.join(workspace, change.moved_from)
                    kinds.pop(moved or "", None)
                    kinds[os.path.join(workspace, change.path)] = MOVED_FROM + moved if moved else change.kind
                yield entry.time, kinds
        yield from ((self.entries[sandbox][-1].time, kinds) for kinds in by_calls.values())

    def files(self) -> dict[tuple[str, str | None], dict[str, str]]:
        """By workspace and stage: what each path has come to."""
        found = collections.defaultdict[tuple[str, str | None], list[tuple[float, dict[str, str]]]](list)
        for sandbox in self.entries:
            started = self.started.get(sandbox)
            found[(started.workspace, started.stage) if started else ("", None)] += self._changes(sandbox)
        folded = {place: fates(x for _, x in sorted(some, key=lambda each: each[0])) for place, some in found.items()}
        return {place: kinds for place, kinds in folded.items() if kinds}

    def hosts(self) -> dict[str, Traffic]:
        found = collections.defaultdict[str, Traffic](Traffic)
        for it in (entry.record for some in self.entries.values() for entry in some):
            if isinstance(it, r.Call) and it.verdict == "allow" and it.syscall in ("connect", "accept"):
                if it.access == "connect":
                    found[it.target].connections += it.count
                    found[it.target].intents[it.intent or ""] = None
            elif isinstance(it, r.ConnectionEnded):
                found[it.target].ended += 1
                found[it.target].sent += it.sent
                found[it.target].received += it.received
        reached = ((target, it) for target, it in found.items() if it.sent or it.received or it.connections > it.ended)
        return dict(sorted(reached, key=lambda item: -item[1].sent))

    def secrets(self) -> list[tuple[float, str, str, str]]:
        """When, what, under which intent, and why."""
        found: dict[str, tuple[float, str, str, str]] = {}
        for sandbox, entries in self.entries.items():
            for entry in entries:
                it = entry.record
                if isinstance(it, r.Call) and it.verdict == "allow" and (sandbox, it.lease) in self._grants:
                    if it.effect in (None, r.Act.OPENED):
                        found.setdefault(it.target, (entry.time, it.target, it.intent or "", it.why or ""))
                elif isinstance(it, r.LabelAdded) and PRIVATE in it.labels and it.lease is None:
                    found.setdefault(f"\0{it.why}", (entry.time, "(what has the label private)", "", it.why))
        return sorted(found.values())

    def questions(self) -> list[tuple[float, r.ApprovalAsked, r.ApprovalAnswered | None]]:
        every = self.every()
        answers = {it.request: it for it in (entry.record for entry in every) if isinstance(it, r.ApprovalAnswered)}
        return [
            (x.time, x.record, answers.get(x.record.request)) for x in every if isinstance(x.record, r.ApprovalAsked)
        ]
