"""Chooses records of the log by sandbox, intent, verdict, rule, event, path and time."""

import argparse
import contextlib
import datetime
import math
import os
import re
import time

from intentcage.policy import patterns
from intentcage.policy.patterns import Pattern
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.log.lines import LoggedRecord
from intentcage.protocol.log.records import Call, IntentGranted, IntentRefused, SandboxStarted
from intentcage.protocol.units import parse_duration
from intentcage.protocol.words import unescaped

OPTIONS = "sandbox", "intent", "verdict", "rule", "event", "path", "since", "until"

_SHORTEST_ID = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("filters", "A record must pass each filter, and any one value of a repeated one.")
    group.add_argument("-s", "--sandbox", action="append", help="a name, an id, or its first 4 or more digits")
    group.add_argument("--intent", action="append", metavar="NAME", help="its grants, refusals, calls and ends")
    group.add_argument("--verdict", action="append", choices=["allow", "deny"], help="of calls, and of intents")
    group.add_argument("--rule", action="append", metavar="NAME", help="such as floor or forbid.secrets")
    group.add_argument("--event", action="append", metavar="NAME", help="such as alert, or lease for all lease.*")
    group.add_argument("--path", action="append", metavar="PATTERN", help="as in rules; a relative one at any depth")
    group.add_argument("--since", metavar="WHEN", help="10m (ago), 14:30 (today), or 2026-01-31T14:30")
    group.add_argument("--until", metavar="WHEN", help="the same")


def moment(option: str, text: str) -> float:
    with contextlib.suppress(ValueError, OverflowError, OSError):
        if re.match(r"\d{4}-", text):
            return datetime.datetime.fromisoformat(text).timestamp()
        if ":" in text:
            clock = datetime.time.fromisoformat(re.sub(r"^\d:", r"0\g<0>", text))
            return datetime.datetime.combine(datetime.datetime.now(clock.tzinfo), clock).timestamp()
        return time.time() - parse_duration(text.removesuffix("ago"))
    raise IntentcageError(f"--{option}: {text!r} is not a time such as 10m, 14:30, 2026-01-31 or 2026-01-31T14:30Z")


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
        self._intents = arguments.intent
        self._verdicts = arguments.verdict
        self._rules = arguments.rule
        self._events = arguments.event
        self._paths = list(map(_pattern, arguments.path or []))
        self._since = -math.inf if arguments.since is None else moment("since", arguments.since)
        self._until = math.inf if arguments.until is None else moment("until", arguments.until)
        if self._since > self._until:
            raise IntentcageError("--since is later than --until")
        self._prefixes = tuple(each for each in self._sandboxes if len(each) >= _SHORTEST_ID)
        self._ids: set[str | None] = set()

    def introduce(self, sandbox: str | None, name: str | None) -> None:
        if name in self._sandboxes:
            self._ids.add(sandbox)

    def __call__(self, entry: LoggedRecord) -> bool:
        record = entry.record
        if isinstance(record, SandboxStarted):
            self.introduce(entry.sandbox, record.name)
        return (
            self._since <= entry.time <= self._until
            and (not self._sandboxes or entry.sandbox in self._ids or (entry.sandbox or "").startswith(self._prefixes))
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
        return any(patterns.contains(each, target) for each in self._paths)
