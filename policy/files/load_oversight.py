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
    return Oversight(
        approvals=_approvals(top.table("approvals"), base.approvals),
        combinations=tuple(sorted(combinations, key=lambda each: (each.asks, each.rule))),
        alerts={kind: _alert(alerts.table(kind), base.alerts[kind]) for kind in AlertKind},
        budget=structs.read(top.table("budget"), base.budget),
        quota=structs.read(top.table("quota"), base.quota),
    )


def with_implied_labels(rule: IntentRule, forbids: Iterable[Forbid]) -> IntentRule:
    """A rule that says nothing of labels must not slip past a combination for that."""
    implied = set(rule.labels)
    if rule.has_network:
        implied |= {WAY_OUT, UNTRUSTED}
    if any(forbid.read and rule.name in forbid.unless for forbid in forbids):
        implied.add(PRIVATE)
    return replace(rule, labels=frozenset(implied - rule.without_labels))
