"""The verdict that a sandbox would give, asked of the same functions as its broker and its relay ask."""

import os
from collections.abc import Callable, Iterable, Sequence

from msgspec.structs import replace

from intentcage.policy import hints, hosts, network
from intentcage.policy.decide import (
    FLOOR,
    FLOOR_ALLOWS,
    FLOOR_DENIES,
    Decision,
    Policy,
    decide,
    for_placeholders,
    leased,
    longest,
)
from intentcage.policy.files.examples import Endpoint
from intentcage.policy.intents import Rights
from intentcage.policy.leases import LeaseScope, Subject
from intentcage.policy.patterns import outermost
from intentcage.policy.places import Beside, Had, Places
from intentcage.policy.rules import Access, Group, Rules

PRIVATE = Decision(True, FLOOR, "the sandbox has its own there, and the host's is not shown")

Target = bytes | Endpoint | str
"""A path (for `connect`, a Unix socket's), a host, or the name of a group of calls or of a capability."""


class Judge:
    """`own` says whether a sandbox has a place of its own for this access, as in its /tmp or /dev."""

    def __init__(
        self,
        rules: Rules,
        places: Places,
        own: Callable[[Access, bytes], bool] = lambda *_: False,
        real: Callable[[bytes], bytes] = os.path.normpath,
    ) -> None:
        self.rules = rules
        self.places = places
        self.policy = Policy(rules, places)
        self._own = own
        self.real = real
        self.made: set[bytes] = set()

    def _guard(self, leases: Iterable[LeaseScope]) -> None:
        """As a sandbox does from the first lease with `outside` on."""
        outside = (lease.rights for lease in leases if lease.rights.outside)
        named = outermost(pattern.prefix for rights in outside for pattern in rights.read + rights.write)
        if new := [Beside(path, Had.LEASED) for path in named if not self.places.in_project(path)]:
            self.places = replace(self.places, beside=(*self.places.beside, *new))
            self.policy = Policy(self.rules, self.places)

    def decide(
        self, access: Access, target: Target, leases: Sequence[LeaseScope], subject: Subject = Subject.FILE
    ) -> Decision:
        floor = self.rules.floor
        if isinstance(target, str):
            in_floor = target not in floor.without if access is Access.CALL else target in floor.capabilities
            return FLOOR_ALLOWS if in_floor else _by_right(leases, _giving(access, target))
        if access is Access.CONNECT or isinstance(target, Endpoint):
            if not self.decide(Access.CALL, Group.SOCKETS, leases).allowed:
                return Decision(False, FLOOR, "no lease gives the group of calls `sockets`")
            if isinstance(target, Endpoint):
                return _connect(target, leases)
            return _by_right(leases, _giving(access, target))
        if access is Access.EXEC:
            return self._exec(target, leases)
        self._guard(leases)
        if self._is_private(access, target):
            return PRIVATE
        decision = decide(self.policy, access, target, leases, subject, self.made)
        if access is Access.READ and not decision.allowed:
            return for_placeholders(self.policy, target, leases) or decision
        return decision

    def _is_private(self, access: Access, path: bytes) -> bool:
        """Where some intent could show the host's file in that place, it is the host's that is meant."""
        on_host = (
            self.policy.in_floor(path) or self.places.in_project(path) or self.policy.could_lease(Access.READ, path)
        )
        return not on_host and self._own(access, path)

    def _exec(self, path: bytes, leases: Sequence[LeaseScope]) -> Decision:
        reading = self.decide(Access.READ, path, leases)
        if not reading.allowed or Group.PROGRAMS not in self.rules.floor.without:
            return reading
        return _by_longest(
            lease
            for lease in leases
            if Group.PROGRAMS in lease.rights.calls
            or lease.names(Access.EXEC, path)
            or any(self.real(pattern.prefix) == path for pattern in lease.rights.exec)
        )

    def remedy(self, access: Access, target: Target, subject: Subject) -> hints.Ask | None:
        """The narrowest intent that would help."""
        if isinstance(target, Endpoint):
            return hints.for_host(self.policy, target.host, target.port, target.method or "", os.fsencode(target.path))
        if isinstance(target, str) or access is Access.CONNECT:
            return hints.for_right(self.policy, _giving(access, target))
        if access is Access.EXEC and self.decide(Access.READ, target, ()).allowed:
            return hints.for_program(self.policy, target)
        return hints.for_path(self.policy, Access.READ if access is Access.EXEC else access, target, subject, self.made)


def _by_longest(leases: Iterable[LeaseScope]) -> Decision:
    return leased(lease) if (lease := longest(leases)) else FLOOR_DENIES


def _by_right(leases: Sequence[LeaseScope], gives: Callable[[Rights], bool]) -> Decision:
    return _by_longest(lease for lease in leases if gives(lease.rights))


def _giving(access: Access, target: str | bytes) -> Callable[[Rights], bool]:
    if access is Access.CONNECT:
        return lambda rights: target in rights.reach.sockets
    return lambda rights: target in (rights.calls if access is Access.CALL else rights.capabilities)


def _connect(end: Endpoint, leases: Sequence[LeaseScope]) -> Decision:
    covering = [lease for lease in leases if lease.rights.reach.covers(end.host, end.port)]
    decision = FLOOR_DENIES
    for lease in sorted(covering, key=lambda lease: (lease.deadline, lease.id), reverse=True):
        reach = lease.rights.reach
        address = hosts.as_address(end.host)
        reason = None
        if address and not reach.may_reach(end.host, address, end.port):
            reason = "the address is not public, and no rule names it"
        elif end.method and end.port and (narrowing := reach.requests_for(end.host, end.port)):
            reason = network.refusal(narrowing, end.method, os.fsencode(end.path), has_body=False)
        if reason is None:
            return leased(lease)
        decision = Decision(False, lease.rights.rule, reason)
    return decision
