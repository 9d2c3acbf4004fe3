"""What the rules on trial would make of a sandbox, an intent and a lease. It is pure."""

from collections.abc import Callable, Collection, Iterator

from msgspec.structs import replace

from intentcage.daemon.leases.admission import Admission
from intentcage.daemon.leases.asking import Asking
from intentcage.policy.files import structs
from intentcage.policy.intents import Refusal, Rights
from intentcage.policy.rules import IntentRule, Rules
from intentcage.protocol.log import records
from intentcage.protocol.units import format_duration, format_size
from intentcage.protocol.words import format_intent

_LONGEST_TARGET = 4096
_JUDGED = ("read", "agent_intents", "isolation", "images", "level", "hosts")
_UNSEEN: dict[str, Callable[[IntentRule], object]] = {
    "requests": lambda rule: (rule.reach.requests, rule.remotes, rule.forge),
    "credentials": lambda rule: rule.reach.credentials,
    "publish": lambda rule: rule.reach.publish,
    "limits": lambda rule: rule.limits,
    "labels": lambda rule: rule.labels,
    "fresh_home": lambda rule: rule.fresh_home,
    "cache": lambda rule: rule.cache,
    "ask_on_denial": lambda rule: rule.ask_on_denial,
    "on_use": lambda rule: rule.on_use,
    "ask_on_use": lambda rule: rule.ask_on_use,
}


def untried(in_force: Rules, trial: Rules) -> Iterator[str]:
    """The settings in which they differ, and that no verdict shows."""
    tables = {"sandbox": "floor", "network": "network", "history": "history"}
    for table, field in tables.items():
        old, new = (structs.entries(getattr(rules, field)) for rules in (in_force, trial))
        yield from (f"{table}.{key}" for key in old if old[key] != new[key] and key not in _JUDGED)
    for table in ("approvals", "alerts", "budget", "quota"):
        if getattr(in_force.oversight, table) != getattr(trial.oversight, table):
            yield table
    for name in sorted(in_force.intents.keys() & trial.intents.keys()):
        before, after = in_force.intents[name], trial.intents[name]
        yield from (f"intent.{name}.{key}" for key, of in _UNSEEN.items() if of(before) != of(after))


def _outcome(
    admission: Admission, asking: Asking, kept: Collection[str], with_command: bool
) -> tuple[str, str, str, Rights | None]:
    try:
        admitted = admission.check(asking, kept, with_command=with_command)
    except Refusal as refusal:
        return "refuse", refusal.rule, refusal.reason[:1000], None
    for rule, reason in admission.questions(admitted, kept).items():
        return "ask", rule, reason, admitted.rights
    return "grant", admitted.rights.rule, "the rules grant it", admitted.rights


def compare(
    admission: Admission, trial: Rules, asking: Asking, kept: Collection[str], with_command: bool
) -> tuple[Rights | None, records.TrialDiffers | None]:
    """The rights that they would give, and the difference if there is one."""
    in_force = _outcome(admission, asking, kept, with_command)[0]
    would_be, rule, reason, rights = _outcome(replace(admission, rules=trial), asking, kept, with_command)
    if would_be == in_force:
        return rights, None
    target = records.text(format_intent(asking.intent)[:_LONGEST_TARGET])
    why = rule, records.text(reason), trial.place_of(rule)
    return rights, records.TrialDiffers(asking.command, "intent", target, in_force, would_be, *why)


class TriedLease:
    """What no single call shows: that a lease would have ended sooner, or have let less be sent."""

    def __init__(self, asking: Asking, real: Rights, tried: Rights, trial: Rules) -> None:
        self._asking = asking
        self._real = real
        self._tried = tried
        self._place = trial.place_of(tried.rule)
        self._sent = 0
        self._life = tried.ttl

    def _differs(self, access: str, target: str, would_be: str, reason: str) -> records.TrialDiffers:
        why = self._tried.rule, reason, self._place
        return records.TrialDiffers(self._asking.command, access, target, "allow", would_be, *why)

    def renew(self, age: float) -> None:
        if age < self._life or self._tried.ttl >= self._real.ttl:
            self._life = self._tried.max_ttl

    def send(self, target: str, size: int) -> records.TrialDiffers | None:
        before, self._sent, most = self._sent, self._sent + size, self._tried.reach.max_sent
        if most is None or most == self._real.reach.max_sent or not before <= most < self._sent:
            return None
        return self._differs("connect", target, "deny", f"its max_sent lets only {format_size(most)} be sent")

    def end(self, age: float, uses: int) -> records.TrialDiffers | None:
        is_shorter = self._tried.ttl < self._real.ttl or self._tried.max_ttl < self._real.max_ttl
        if not (uses and is_shorter and age > self._life):
            return None
        reason = f"it would last only {format_duration(self._life)}, and what is open then is cut off"
        return self._differs("lease", self._real.intent, "end", reason)
