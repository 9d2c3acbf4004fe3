"""Chooses records of the log by session, sandbox, user, intent, access, verdict, rule, event, path and time."""

import argparse
import math
import os

from intentcage.cli.log.moments import moment
from intentcage.policy import patterns
from intentcage.policy.files.values import user_id
from intentcage.policy.patterns import Pattern, is_under
from intentcage.policy.rules import Access
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.log.lines import LoggedRecord
from intentcage.protocol.log.records import Call, ConnectionEnded, IntentGranted, IntentRefused, SandboxStarted
from intentcage.protocol.words import unescaped

OPTIONS = "session", "sandbox", "user", "access", "intent", "verdict", "rule", "event", "path", "since", "until"

_SHORTEST_ID = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("filters", "A record must pass each filter, and any one value of a repeated one.")
    group.add_argument("--session", action="append", metavar="NAME", help="`intentcage log sessions` lists them")
    group.add_argument("--user", action="append", help="who made the sandbox: a name or a number")
    group.add_argument(
        "--access", action="append", choices=list(map(str, Access)), help="of calls, and connections' ends"
    )
    group.add_argument("-s", "--sandbox", action="append", help="a name, an id, or its first 4 or more digits")
    group.add_argument("--intent", action="append", metavar="NAME", help="its grants, refusals, calls and ends")
    group.add_argument("--verdict", action="append", choices=["allow", "deny"], help="of calls, and of intents")
    group.add_argument("--rule", action="append", metavar="NAME", help="such as floor or forbid.secrets")
    group.add_argument("--event", action="append", metavar="NAME", help="such as alert, or lease for all lease.*")
    group.add_argument("--path", action="append", metavar="PATTERN", help="as in rules; a relative one at any depth")
    group.add_argument("--since", metavar="WHEN", help="10m (ago), yesterday, 14:30 (today), or 2026-01-31T14:30")
    group.add_argument("--until", metavar="WHEN", help="the same")


def _user(name: str) -> int:
    try:
        return user_id(name)
    except ValueError as problem:
        raise IntentcageError(f"--user: {problem}") from None


def _pattern(text: str) -> Pattern:
    try:
        pattern = patterns.parse(text)
    except ValueError as problem:
        raise IntentcageError(f"--path: {problem}") from None
    if pattern.start == "root":
        return pattern
    if pattern.start == "home" or text.partition("/")[0] == ".":
        return pattern.beneath(Pattern.exact(os.path.realpath(os.path.expanduser(text[0].encode()))))
    return pattern.beneath(Pattern((patterns.ANY_NAMES,)))


def _verdict(entry: LoggedRecord) -> str | None:
    if isinstance(entry.record, IntentGranted | IntentRefused):
        return "allow" if isinstance(entry.record, IntentGranted) else "deny"
    return entry.text("verdict")


def _named(name: str | None, wanted: list[str]) -> bool:
    return name is not None and any(name == each or name.startswith(each + ".") for each in wanted)


class Selection:
    """It must see every record in order, since only the first of a sandbox has its name."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._sandboxes: list[str] = arguments.sandbox or []
        self._sessions = arguments.session
        self._users = list(map(_user, arguments.user or []))
        self._accesses = arguments.access
        self._intents = arguments.intent
        self._verdicts = arguments.verdict
        self._rules = arguments.rule
        self._events = arguments.event
        self._paths = list(map(_pattern, arguments.path or []))
        self.since = -math.inf if arguments.since is None else moment("since", arguments.since)
        self._until = math.inf if arguments.until is None else moment("until", arguments.until)
        if self.since > self._until:
            raise IntentcageError("--since is later than --until")
        self._prefixes = tuple(each for each in self._sandboxes if len(each) >= _SHORTEST_ID)
        self._ids: set[str | None] = set()

    def introduce(self, sandbox: str | None, name: str | None) -> None:
        if name in self._sandboxes:
            self._ids.add(sandbox)

    def is_of_its_sandboxes(self, entry: LoggedRecord) -> bool:
        if isinstance(entry.record, SandboxStarted):
            self.introduce(entry.sandbox, entry.record.name)
        return (
            (not self._sandboxes or entry.sandbox in self._ids or (entry.sandbox or "").startswith(self._prefixes))
            and (not self._sessions or entry.text("session") in self._sessions)
            and (not self._users or entry.uid in self._users)
        )

    def is_in_time(self, moment: float) -> bool:
        return self.since <= moment <= self._until

    def __call__(self, entry: LoggedRecord) -> bool:
        record = entry.record
        access = Access.CONNECT if isinstance(record, ConnectionEnded) else entry.text("access")
        return (
            self.is_of_its_sandboxes(entry)
            and self.is_in_time(entry.time)
            and (not self._accesses or access in self._accesses)
            and (not self._intents or entry.text("intent") in self._intents)
            and (not self._verdicts or _verdict(entry) in self._verdicts)
            and (not self._rules or _named(entry.text("rule"), self._rules))
            and (not self._events or _named(entry.text("event"), self._events))
            and (not self._paths or (isinstance(record, Call) and self._on_path(record)))
        )

    def _on_path(self, call: Call) -> bool:
        if not call.target.startswith("/"):
            return False
        target = Pattern.exact(unescaped(call.target))
        if call.folder and any(is_under(each.prefix, unescaped(call.folder)) for each in self._paths):
            return True  # it may have counted a write there
        return any(patterns.contains(each, target) for each in self._paths)
