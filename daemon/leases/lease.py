"""What the daemon knows of one intent and of the lease that it became."""

import contextlib
import enum
import functools
import os
from collections.abc import Iterator
from typing import NamedTuple

import trio

from intentcage.daemon.linux.grants.attached import Attached
from intentcage.daemon.linux.grants.handover import Handed
from intentcage.kernel import clock
from intentcage.policy.intents import Rights
from intentcage.policy.places import Places
from intentcage.policy.rules import Limits
from intentcage.policy.usage import Listing, Usage, listed
from intentcage.protocol import messages
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.log import records
from intentcage.protocol.log.records import text
from intentcage.protocol.oversight import HeldCall

_LOGGED_TEXT = 16384
_LOGGED_PARAMETERS = 64


class By(enum.StrEnum):
    CONTROLLER = "controller"
    INFERRED = "inferred"
    AGENT = "agent"
    DENIAL = "denial"


class Asking(NamedTuple):
    intent: messages.Intent
    command: str | None
    descriptor: int | None = None
    by: By = By.CONTROLLER
    held: HeldCall | None = None

    @classmethod
    def of(cls, intent: messages.Intent, fds: Iterator[int], command: str | None) -> "Asking":
        by = By.INFERRED if intent.inferred else By.CONTROLLER
        if "fd" not in (intent.params or {}):
            return cls(intent, command, by=by)
        if (fd := next(fds, None)) is None:
            raise IntentcageError("an intent has the parameter fd, but no descriptor came with the call")
        return cls(intent, command, fd, by)

    def logged(self, rule: str) -> tuple[str, dict[str, list[str]], str, str, str | None, str]:
        """The fields of `records.Asked`."""
        asked = list((self.intent.params or {}).items())[:_LOGGED_PARAMETERS]
        params = {text(key[:_LOGGED_TEXT]): [text(value[:_LOGGED_TEXT]) for value in values] for key, values in asked}
        name, why = self.intent.name[:_LOGGED_TEXT], (self.intent.why or "")[:_LOGGED_TEXT]
        return text(name), params, text(why), self.by, self.command, rule


class Admitted(NamedTuple):
    """An intent that may become a lease."""

    asking: Asking
    rights: Rights
    with_command: bool
    digest: str  # of the rules that gave these rights
    approved: frozenset[str] = frozenset()  # the rules that wanted a yes, and got it
    request: str | None = None


def as_logged(listing: Listing) -> Listing:
    return {name: list(map(text, some)) for name, some in listing.items()}


class Lease:
    def __init__(self, id: str, admitted: Admitted, places: Places) -> None:
        asking, rights = admitted.asking, admitted.rights
        self.id, self.admitted, self.asking, self.rights, self.command = id, admitted, asking, rights, asking.command
        self.usage = Usage(rights)
        self.why = text(rights.why)
        self.held = contextlib.ExitStack()
        self.timer = clock.timer()
        self.held.callback(os.close, self.timer)
        self.granted_at = self.deadline = 0.0
        self.attached: list[Attached] = []
        self.handed: Handed | None = None
        self.outside = {p.prefix for p in rights.read + rights.write if places.tree_of(p.prefix) is None}
        self.published: dict[str, int] = {}
        self.neighbours: set[bytes] = set()
        self.watching = trio.CancelScope()
        self.in_place = trio.Event()  # no copy of what it gives is still on its way to the broker or a command
        self.stopped = False
        self.over = trio.Event()

    @property
    def has_effects(self) -> bool:
        return bool(self.outside) or self.rights.fresh_home or self.rights.limits != Limits()

    def covers(self, command: str) -> bool:
        return self.command in (None, command)

    def run_until(self, deadline: float) -> None:
        self.deadline = deadline
        clock.set_timer(self.timer, deadline)

    def message(self) -> messages.Lease:
        path = os.fsdecode(self.handed.path) if self.handed else None
        return messages.Lease(self.id, self.rights.intent, max(0, self.deadline - clock.now()), path, self.published)

    @functools.cached_property
    def listing(self) -> Listing:
        found = listed(self.rights)
        if self.published:
            found["publish"] = [f"{outer}:{inner}" for inner, outer in self.published.items()]
        if self.handed:
            found["descriptor"] = sorted(self.handed.directions)
        return found

    def granted(self) -> records.IntentGranted:
        rights, asked = self.rights, self.asking.logged(self.rights.rule)
        return records.IntentGranted(
            *asked, self.id, rights.ttl, as_logged(self.listing), sorted(rights.labels), self.admitted.request
        )
