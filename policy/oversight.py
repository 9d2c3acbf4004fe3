"""The part of the rules that answers agents that lie: approvals, labels, alerts and budgets."""

import enum
from collections.abc import Collection

import msgspec

PRIVATE = "private"
UNTRUSTED = "untrusted"
WAY_OUT = "way-out"
"""A sandbox has this label while such a lease lives. It keeps every other label from a lease's first use onwards."""

LABELS = (PRIVATE, UNTRUSTED, WAY_OUT)


class Person(msgspec.Struct, frozen=True):
    """One who calls the daemon, as the rules see them."""

    uid: int
    gids: frozenset[int]
    is_operator: bool = False


class Approvals(msgspec.Struct, frozen=True):
    """Who may answer a request for approval, and how long they have."""

    caller: bool = True
    operators: bool = True
    uids: frozenset[int] = frozenset()
    gids: frozenset[int] = frozenset()
    timeout: float = 120.0

    def admits(self, person: Person, caller_uid: int) -> bool:
        """Where `caller` is left out, the sandbox's own user is refused, in whatever group they are."""
        if person.uid == caller_uid:
            return self.caller
        return (self.operators and person.is_operator) or person.uid in self.uids or bool(self.gids & person.gids)


class Combination(msgspec.Struct, frozen=True):
    rule: str
    labels: frozenset[str]
    asks: bool  # or else it refuses
    about: str = ""

    def completed_by(self, kept: Collection[str], brought: frozenset[str]) -> bool:
        """Whether a lease that brings these labels gives the whole combination to a sandbox that has kept those."""
        return bool(self.labels & brought) and self.labels <= brought.union(kept)


class AlertKind(enum.StrEnum):
    DENIALS = "denials"
    PROBING = "probing"
    WIDENING = "widening"
    UNUSED = "unused"


class Response(enum.StrEnum):
    OFF = "off"
    LOG = "log"
    REVOKE = "revoke"
    FREEZE = "freeze"
    KILL = "kill"


class AlertRule(msgspec.Struct, frozen=True):
    count: int
    within: float
    then: Response = Response.LOG


ALERTS = {
    AlertKind.DENIALS: AlertRule(20, 10.0),
    AlertKind.PROBING: AlertRule(3, 600.0),
    AlertKind.WIDENING: AlertRule(3, 600.0),
    AlertKind.UNUSED: AlertRule(100, 0.0),
}


class BudgetCaps(msgspec.Struct, frozen=True):
    """For a sandbox's whole life. Zero stands for no cap."""

    leases: int = 0
    time: float = 0.0


class Quota(msgspec.Struct, frozen=True):
    """For all sandboxes of one user together. Zero stands for no cap."""

    sandboxes: int = 0
    memory: int = 0
    requests: int = 0  # a second


class Oversight(msgspec.Struct, frozen=True):
    approvals: Approvals = Approvals()
    combinations: tuple[Combination, ...] = ()
    alerts: dict[AlertKind, AlertRule] = msgspec.field(default_factory=ALERTS.copy)
    budget: BudgetCaps = BudgetCaps()
    quota: Quota = Quota()
