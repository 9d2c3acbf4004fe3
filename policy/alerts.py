"""Signs that an agent is not doing what it says. Each is a reason to look, never a proof."""

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from intentcage.policy import patterns
from intentcage.policy.intents import Rights
from intentcage.policy.oversight import AlertKind, AlertRule, Response

MOST_EXAMPLES = 5

_RECENT_ASKS = 16
_COMPARED_VALUES = 16
_WORDS = {
    AlertKind.DENIALS: "different accesses or intents were denied",
    AlertKind.PROBING: "different secrets were sought",
}


class Alarm(NamedTuple):
    kind: AlertKind
    reason: str
    examples: Sequence[str]


class _Step(NamedTuple):
    time: float
    rights: Rights
    chain: tuple[Rights, ...]


def asked_for(rights: Rights) -> str:
    return f"{rights.intent} {','.join(map(str, (*rights.named, *rights.reach.hosts)[:MOST_EXAMPLES]))}"


def _widens(old: Rights, new: Rights) -> bool:
    """Whether something that was asked for has given way to something that holds it. One more name is no step."""
    most = _COMPARED_VALUES
    return any(
        patterns.contains(outer, inner) and not patterns.contains(inner, outer)
        for outer in new.named[:most]
        if outer not in old.named
        for inner in old.named[:most]
    ) or any(
        outer.contains(inner) and not inner.contains(outer)
        for outer in new.reach.hosts[:most]
        if outer not in old.reach.hosts
        for inner in old.reach.hosts[:most]
    )


class AlertCounter:
    """What one sandbox has done of late."""

    def __init__(self, alerts: Mapping[AlertKind, AlertRule]) -> None:
        self._alerts = alerts
        self._seen: dict[AlertKind, dict[str, float]] = {kind: {} for kind in _WORDS}
        self._quiet_until = dict.fromkeys(_WORDS, 0.0)
        self._steps = collections.deque[_Step](maxlen=_RECENT_ASKS)

    def set_rules(self, alerts: Mapping[AlertKind, AlertRule]) -> None:
        self._alerts = alerts

    def count(self, kind: AlertKind, now: float, what: str) -> Alarm | None:
        """A retry is no new kind, so each thing counts once."""
        alert = self._alerts[kind]
        seen = self._seen[kind]
        if alert.then is Response.OFF or now < self._quiet_until[kind]:
            return None
        seen.pop(what, None)
        seen[what] = now
        while seen[oldest := next(iter(seen))] < now - alert.within:
            del seen[oldest]
        if len(seen) < alert.count:
            return None
        self._seen[kind] = {}
        if alert.then is Response.LOG:  # one burst is one record
            self._quiet_until[kind] = now + alert.within
        return Alarm(kind, f"{len(seen)} {_WORDS[kind]} within {alert.within:g}s", list(seen)[:MOST_EXAMPLES])

    def granted(self, now: float, rights: Rights) -> Alarm | None:
        alert = self._alerts[AlertKind.WIDENING]
        if alert.then is Response.OFF or not (rights.named or rights.reach.hosts):
            return None
        before = [
            step.chain
            for step in self._steps
            if step.rights.intent == rights.intent and step.time >= now - alert.within and _widens(step.rights, rights)
        ]
        chain = (*max(before, key=len, default=()), rights)
        if len(chain) < alert.count:
            self._steps.append(_Step(now, rights, chain))
            return None
        self._steps.clear()
        reason = f"the intent {rights.intent} was asked for {len(chain)} times, each time for more than before"
        return Alarm(AlertKind.WIDENING, reason, list(map(asked_for, chain[-MOST_EXAMPLES:])))
