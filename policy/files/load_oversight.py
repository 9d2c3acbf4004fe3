"""Reads the keys of a rules file that bear on approvals, labels, alerts, budgets and quotas."""

from collections.abc import Iterable

from msgspec.structs import replace

from intentcage.policy.files import structs
from intentcage.policy.files.document import Table, one_of
from intentcage.policy.oversight import (
    LABELS,
    PRIVATE,
    UNTRUSTED,
    WAY_OUT,
    AlertKind,
    AlertRule,
    Approvals,
    Combination,
    Oversight,
    Receiver,
    Response,
)
from intentcage.policy.rules import Forbid, IntentRule

APPROVERS = ("caller", "operators")


def _approvals(table: Table, base: Approvals) -> Approvals:
    if any(key in table for key in ("by", "users", "groups")):
        by = table.each("by", one_of(APPROVERS))
        base = Approvals("caller" in by, "operators" in by, timeout=base.timeout)
    return structs.read(table, base, "by")


def _combination(name: str, table: Table) -> Combination:
    combination = structs.read(table, Combination(f"combination.{name}", frozenset(), asks=False))
    if len(combination.labels) < 2 and table.sound("labels"):
        table.complain("labels", f"needs two or three of: {', '.join(LABELS)}")
    return combination


def _receiver(name: str, table: Table) -> Receiver:
    receiver = structs.read(table, Receiver(f"notify.{name}"))
    secrets = [key for key in ("secret_file", "secret_variable") if key in table]
    if not table.sound("url", "program", "format", "on"):
        return receiver
    if bool(receiver.url) == bool(receiver.program):
        table.complain(None, "needs either `url` or `program`")
    elif receiver.program and not receiver.program[0].startswith("/"):
        table.complain("program", 'must begin with an absolute path, such as ["/usr/bin/notify-send", "{title}"]')
    elif receiver.program and (secrets or "format" in table):
        table.complain((*secrets, "format")[0], "is for a `url`, not for a `program`")
    elif receiver.url and (len(secrets) > 1 or not (secrets or receiver.slack)):
        table.complain(None, "needs either `secret_file` or `secret_variable`, to sign with")
    elif not receiver.on:
        table.complain("on", 'names nothing. Write ["approvals"], ["checkpoints"] or both.')
    return receiver


def _alert(table: Table, base: AlertRule) -> AlertRule:
    # Whoever tunes one that is off wants it on.
    rule = structs.read(table, replace(base, then=Response.LOG) if len(table) and base.then is Response.OFF else base)
    if not base.within:  # this one is not counted over a span of time
        table.only("count", "then")
    return rule


def oversight(top: Table, base: Oversight) -> Oversight:
    alerts = top.table("alerts")
    alerts.only(*map(str, AlertKind))
    own = [_combination(name, table) for name, table in top.tables("combination", several=True)]
    combinations = dict.fromkeys([*base.combinations, *own])
    named = (_receiver(name, table) for name, table in top.tables("notify"))
    receivers = {each.rule: each for each in (*base.receivers, *named)}
    return Oversight(
        approvals=_approvals(top.table("approvals"), base.approvals),
        combinations=tuple(sorted(combinations, key=lambda each: (each.asks, each.rule))),
        alerts={kind: _alert(alerts.table(kind), base.alerts[kind]) for kind in AlertKind},
        budget=structs.read(top.table("budget"), base.budget),
        quota=structs.read(top.table("quota"), base.quota),
        receivers=tuple(sorted(receivers.values(), key=lambda each: each.rule)),
    )


def with_implied_labels(rule: IntentRule, forbids: Iterable[Forbid]) -> IntentRule:
    """A rule that says nothing of labels must not slip past a combination for that."""
    implied = set(rule.labels)
    if rule.has_network:
        implied |= {WAY_OUT, UNTRUSTED}
    if any(forbid.read and rule.name in forbid.unless for forbid in forbids):
        implied.add(PRIVATE)
    return replace(rule, labels=frozenset(implied - rule.without_labels))
