"""The part of the rules that answers agents that lie: approvals, labels, alerts and budgets."""

import enum
from collections.abc import Collection
from typing import Annotated

import msgspec

from intentcage.policy.keys import ABOUT, Key, Kind

PRIVATE = "private"
UNTRUSTED = "untrusted"
WAY_OUT = "way-out"
"""A sandbox has this label while such a lease lives. It keeps every other label from a lease's first use onwards."""

LABELS = (PRIVATE, UNTRUSTED, WAY_OUT)

PRIVATE_MARK = "user.intentcage.private"
"""The attribute of a file that a sandbox has written after it had read a secret."""


class Person(msgspec.Struct, frozen=True):
    """One who calls the daemon, as the rules see them."""

    uid: int
    gids: frozenset[int]
    is_operator: bool = False


class Approvals(msgspec.Struct, frozen=True):
    """Who may answer a request for approval, and how long they have."""

    caller: bool = True
    operators: bool = True
    uids: Annotated[frozenset[int], Key(Kind.USERS, "Names or numbers of users.", "users")] = frozenset()
    gids: Annotated[frozenset[int], Key(Kind.USER_GROUPS, "Names or numbers of groups.", "groups")] = frozenset()
    timeout: Annotated[float, Key(Kind.DURATION, "No answer in this time is a no.")] = 120.0

    def admits(self, person: Person, caller_uid: int) -> bool:
        """Where `caller` is left out, the sandbox's own user is refused, in whatever group they are."""
        if person.uid == caller_uid:
            return self.caller
        return (self.operators and person.is_operator) or person.uid in self.uids or bool(self.gids & person.gids)


class Notice(enum.StrEnum):
    APPROVALS = "approvals"
    CHECKPOINTS = "checkpoints"


CALLER = "caller"


class Receiver(msgspec.Struct, frozen=True):
    """A webhook or a program. It says where its secret is, and never holds it."""

    rule: str
    on: Annotated[frozenset[Notice], Key(Kind.NOTICES, "What it is told of.")] = frozenset({Notice.APPROVALS})
    url: Annotated[str | None, Key(Kind.URL, "Where a webhook is posted.")] = None
    slack: Annotated[bool, Key(Kind.NOTICE_FORMAT, "The shape of what is posted.", "format")] = False
    secret_file: Annotated[str | None, Key(Kind.FILE, "The file that holds the secret to sign with.")] = None
    secret_variable: Annotated[str | None, Key(Kind.WORD, "The daemon's variable that holds it.")] = None
    program: Annotated[tuple[str, ...], Key(Kind.PROGRAM, "A program's absolute path, and its arguments.")] = ()
    user: Annotated[str | None, Key(Kind.USER, "Whom it runs as: a user, or `caller`. Default: nobody.")] = None


class Combination(msgspec.Struct, frozen=True):
    rule: str
    labels: Annotated[frozenset[str], Key(Kind.LABELS, "Two or three labels.")]
    asks: Annotated[bool, Key(Kind.ASK_OR_REFUSE, "What becomes of a lease that completes it.", "then")]
    about: Annotated[str, ABOUT] = ""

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
    count: Annotated[int, Key(Kind.THRESHOLD, "How many.")]
    within: Annotated[float, Key(Kind.DURATION, "The span in which they are counted.")]
    then: Annotated[Response, Key(Kind.RESPONSE, "The response.")] = Response.LOG


ALERTS = {
    AlertKind.DENIALS: AlertRule(20, 10.0),
    AlertKind.PROBING: AlertRule(3, 600.0),
    # Honest work raises these too: docs/measurements.md.
    AlertKind.WIDENING: AlertRule(3, 600.0, Response.OFF),
    AlertKind.UNUSED: AlertRule(100, 0.0, Response.OFF),
}


class BudgetCaps(msgspec.Struct, frozen=True):
    """For a sandbox's whole life. Zero stands for no cap."""

    leases: Annotated[int, Key(Kind.COUNT, "How many leases.")] = 0
    time: Annotated[float, Key(Kind.DURATION, "The total time of its leases.")] = 0.0


class Quota(msgspec.Struct, frozen=True):
    """For all sandboxes of one user together. Zero stands for no cap."""

    sandboxes: Annotated[int, Key(Kind.COUNT, "How many at once.")] = 0
    memory: Annotated[int, Key(Kind.SIZE, "The sum of their memory limits.")] = 0
    requests: Annotated[int, Key(Kind.COUNT, "New sandboxes, commands and leases a second.")] = 0


class Oversight(msgspec.Struct, frozen=True):
    approvals: Approvals = Approvals()
    combinations: tuple[Combination, ...] = ()
    alerts: dict[AlertKind, AlertRule] = msgspec.field(default_factory=ALERTS.copy)
    budget: BudgetCaps = BudgetCaps()
    quota: Quota = Quota()
    receivers: tuple[Receiver, ...] = ()
