"""Counts records as they pass, for the metrics."""

import collections

from intentcage.daemon.log.fold import Timed
from intentcage.protocol.log import records as r

MOST_SERIES = 2000

# Each counter with its labels and its help. No label holds text that a command or a controller chose.
COUNTERS: dict[str, tuple[tuple[str, ...], str]] = {
    "calls": (("verdict", "access", "rule"), "Calls that a lease allowed, or that were denied and not minor."),
    "floor_calls": ((), "Trapped calls that the floor allowed, in commands that have ended."),
    "sandboxes_started": ((), "Sandboxes started."),
    "commands_started": ((), "Commands started."),
    "intents": (("outcome", "rule"), "Intents that were granted or refused."),
    "leases_ended": (("cause",), "Leases ended."),
    "holders": (("fate",), "Processes that still held something when its lease ended."),
    "approvals": (("answer",), "Requests for approval that are settled."),
    "alerts": (("rule", "response"), "Alerts raised."),
    "operations": (("action",), "Times that somebody revoked, froze, thawed or killed."),
    "reloads": (("outcome",), "Times that the rules were read again."),
}


class Counts:
    def __init__(self) -> None:
        self.series: dict[tuple[str, ...], int] = collections.defaultdict(int)

    def _add(self, *key: str, amount: int = 1) -> None:
        if len(self.series) >= MOST_SERIES and key not in self.series:
            key = key[0], *["other"] * (len(key) - 1)
        self.series[key] += amount

    def add(self, records: list[Timed]) -> None:
        for _, it in records:
            match it:
                case r.Call(minor=False):
                    self._add("calls", it.verdict, it.access, it.rule, amount=it.count)
                case r.SandboxStarted():
                    self._add("sandboxes_started")
                case r.CommandStarted():
                    self._add("commands_started")
                case r.CommandEnded():
                    self._add("floor_calls", amount=it.floor_calls)
                case r.IntentGranted():
                    self._add("intents", "granted", it.rule)
                case r.IntentRefused():
                    self._add("intents", "refused", it.rule)
                case r.LeaseEnded():
                    self._add("leases_ended", it.cause)
                    for holder in it.holders:
                        self._add("holders", holder.fate)
                case r.ApprovalAnswered():
                    self._add("approvals", "none" if it.by_uid is None else "yes" if it.allowed else "no")
                case r.Alert():
                    self._add("alerts", it.rule, it.response)
                case r.Operated():
                    self._add("operations", it.action)
                case r.RulesReloaded():
                    self._add("reloads", "failed" if it.error else "done")
