"""What the rules on trial would make of a sandbox, and of an intent. It is pure."""

from collections.abc import Collection, Iterator

from msgspec.structs import replace

from intentcage.daemon.leases.admission import Admission
from intentcage.daemon.leases.asking import Asking
from intentcage.policy.files import structs
from intentcage.policy.intents import Refusal, Rights
from intentcage.policy.rules import Rules
from intentcage.protocol.log import records
from intentcage.protocol.words import format_intent

_LONGEST_TARGET = 4096
_JUDGED = ("read", "agent_intents", "isolation", "images", "level", "hosts")


def untried(in_force: Rules, trial: Rules) -> Iterator[str]:
    """The settings in which they differ, and that no verdict shows."""
    tables = {"sandbox": "floor", "network": "network", "history": "history"}
    for table, field in tables.items():
        old, new = (structs.entries(getattr(rules, field)) for rules in (in_force, trial))
        yield from (f"{table}.{key}" for key in old if old[key] != new[key] and key not in _JUDGED)
    for table in ("approvals", "alerts", "budget", "quota"):
        if getattr(in_force.oversight, table) != getattr(trial.oversight, table):
            yield table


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
