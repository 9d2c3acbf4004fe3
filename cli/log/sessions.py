"""intentcage log sessions: each session, and each sandbox that has none."""

import time
from collections.abc import Iterable

import msgspec

from intentcage.cli.columns import columns
from intentcage.protocol.log import records as r
from intentcage.protocol.log.lines import LoggedRecord
from intentcage.protocol.log.words import quoted, safe, span
from intentcage.protocol.people import user_name


class Session(msgspec.Struct):
    session: str | None
    uid: int
    first: float
    last: float
    sandboxes: list[str] = []
    commands: int = 0
    denied_calls: int = 0
    workspace: str = ""
    task: str = ""

    @property
    def option(self) -> str:
        return f"--session {self.session}" if self.session else f"--sandbox {self.sandboxes[0]}"


class Sessions:
    """Two users can each have a session of one name."""

    def __init__(self, entries: Iterable[LoggedRecord] = ()) -> None:
        self.all: dict[tuple[int, str], Session] = {}
        self._seen: set[str] = set()
        for entry in entries:
            self.add(entry)

    def add(self, entry: LoggedRecord) -> None:
        if entry.sandbox is None:
            return
        name = entry.text("session")
        key = entry.uid, name or f"/{entry.sandbox}"
        it = self.all.get(key) or self.all.setdefault(key, Session(name, entry.uid, entry.time, entry.time))
        it.last = max(it.last, entry.time)
        if entry.sandbox not in self._seen or not it.sandboxes:
            self._seen.add(entry.sandbox)
            it.sandboxes.append(entry.sandbox)
        match record := entry.record:
            case r.SandboxStarted():
                it.workspace, it.task = it.workspace or record.workspace, it.task or record.task
            case r.CommandStarted():
                it.commands += 1
            case r.Call(verdict="deny", minor=False):
                it.denied_calls += record.count


def lines(sessions: list[Session]) -> list[str]:
    rows = [
        (
            it.session or f"({it.sandboxes[0]})",
            user_name(it.uid).removeprefix("user "),
            time.strftime("%Y-%m-%d %H:%M", time.localtime(it.first)),
            span(it.last - it.first),
            *(len(it.sandboxes), it.commands, it.denied_calls),
            quoted(it.workspace) if it.workspace else "-",
            quoted(safe(it.task, 60)) if it.task else "-",
        )
        for it in sessions
    ]
    return columns("SESSION USER FROM FOR SANDBOXES COMMANDS DENIED WORKSPACE TASK", rows)
