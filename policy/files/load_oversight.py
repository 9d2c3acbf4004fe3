"""Reads the keys of a rules file that bear on approvals, labels, alerts, budgets and quotas."""

import grp
import pwd
from collections.abc import Iterable

from msgspec.structs import replace

from intentcage.policy.files.document import Table, number, one_of, string
from intentcage.policy.oversight import (
    LABELS,
    PRIVATE,
    UNTRUSTED,
    WAY_OUT,
    AlertKind,
    AlertRule,
    Approvals,
    BudgetCaps,
    Combination,
    Oversight,
    Quota,
    Response,
)
from intentcage.policy.rules import Forbid, IntentRule
from intentcage.policy.units import parse_duration, parse_size

INTENT_KEYS = ("approval", "ask_on_denial", "labels", "without_labels")

_COUNT = number(1, 10**9, int)


def user_id(name: str) -> int:
    try:
        return int(name) if name.isascii() and name.isdigit() else pwd.getpwnam(name).pw_uid
    except KeyError:
        raise ValueError(f"there is no user {name!r}. Write a name that `id` knows, or a number.") from None


def group_id(name: str) -> int:
    try:
        return int(name) if name.isascii() and name.isdigit() else grp.getgrnam(name).gr_gid
    except KeyError:
        raise ValueError(f"there is no group {name!r}. Write a name that `getent group` knows, or a number.") from None


def _approvals(table: Table, base: Approvals) -> Approvals:
    table.only("by", "users", "groups", "timeout")
    if any(key in table for key in ("by", "users", "groups")):
        by = table.each("by", one_of(("caller", "operators")))
        uids, gids = frozenset(table.each("users", user_id)), frozenset(table.each("groups", group_id))
        base = Approvals("caller" in by, "operators" in by, uids, gids, base.timeout)
    return replace(base, timeout=table.value("timeout", parse_duration, base.timeout))


def _combination(name: str, table: Table) -> Combination:
    table.only("about", "labels", "then")
    labels = frozenset(table.each("labels", one_of(LABELS)))
    if len(labels) < 2 and table.sound("labels"):
        table.complain("labels", f"needs two or three of: {', '.join(LABELS)}")
    asks = table.value("then", one_of(("refuse", "ask")), "refuse") == "ask"
    return Combination(f"combination.{name}", labels, asks, table.value("about", string, ""))


def _alert(table: Table, base: AlertRule) -> AlertRule:
    table.only("count", "then", *(["within"] if base.within else []))
    return AlertRule(
        count=table.value("count", number(2, 10_000, int), base.count),
        within=table.value("within", parse_duration, base.within),
        then=table.value("then", one_of(list(Response)), base.then),
    )


def oversight(top: Table, base: Oversight) -> Oversight:
    alerts, budget, quota = top.table("alerts"), top.table("budget"), top.table("quota")
    alerts.only(*map(str, AlertKind))
    budget.only("leases", "time")
    quota.only("sandboxes", "memory", "requests")
    own = [_combination(name, table) for name, table in top.tables("combination", several=True)]
    combinations = dict.fromkeys([*base.combinations, *own])
    return Oversight(
        approvals=_approvals(top.table("approvals"), base.approvals),
        combinations=tuple(sorted(combinations, key=lambda each: (each.asks, each.rule))),
        alerts={sign: _alert(alerts.table(sign), base.alerts[sign]) for sign in AlertKind},
        budget=BudgetCaps(
            budget.value("leases", _COUNT, base.budget.leases), budget.value("time", parse_duration, base.budget.time)
        ),
        quota=Quota(
            quota.value("sandboxes", _COUNT, base.quota.sandboxes),
            quota.value("memory", parse_size, base.quota.memory),
            quota.value("requests", _COUNT, base.quota.requests),
        ),
    )


def labels(table: Table, key: str) -> frozenset[str]:
    return frozenset(table.each(key, one_of(LABELS)))


def with_implied_labels(rule: IntentRule, forbids: Iterable[Forbid]) -> IntentRule:
    """A rule that says nothing of labels must not slip past a combination for that."""
    implied = set(rule.labels)
    if rule.reach or rule.host_params or rule.uses_indexes:
        implied |= {WAY_OUT, UNTRUSTED}
    if any(forbid.read and rule.name in forbid.unless for forbid in forbids):
        implied.add(PRIVATE)
    return replace(rule, labels=frozenset(implied - rule.without_labels))
