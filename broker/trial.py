"""Judges each call by the rules on trial too, and reports where they differ. Nothing here bears on a call's answer."""

import math
import os
import time
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from intentcage.broker.messages import Differs
from intentcage.kernel import clock
from intentcage.policy.decide import Decision
from intentcage.policy.files.examples import PATH_ACCESSES
from intentcage.policy.intents import Rights
from intentcage.policy.leases import LeaseScope, Subject
from intentcage.policy.patterns import Pattern, contains
from intentcage.policy.places import Places
from intentcage.policy.rules import Access, Forbid, Rules
from intentcage.policy.tools.calls import endpoint_of
from intentcage.policy.tools.cite import cite
from intentcage.policy.tools.judge import Judge, Target

_MOST_REMEMBERED = 100_000


class _TriedLease(LeaseScope):
    """It ends with the real one, or earlier if its rule gives it less time."""

    def __init__(self, real: LeaseScope, rights: Rights) -> None:
        began = clock.now()
        super().__init__(real.id, rights, began + rights.ttl if rights.ttl < real.rights.ttl else math.inf)
        self.latest = began + rights.max_ttl if rights.max_ttl < real.rights.max_ttl else math.inf
        self.parents = real.parents
        self.neighbours = real.neighbours


def _target(syscall: str, access: Access, target: bytes) -> Target:
    if target.startswith(b"/"):
        return target
    return endpoint_of(syscall, os.fsdecode(target)) if access is Access.CONNECT else os.fsdecode(target)


class Trial:
    """All methods are called with the sandbox's lock."""

    def __init__(self, rules: Rules, report: Callable[[Differs], None]) -> None:
        self._rules = rules
        self._report = report
        self._leases: dict[str, _TriedLease] = {}
        self._told: set[tuple[str, Access, bytes]] = set()

    def stand_beside(self, in_force: Rules, places: Places) -> list[Pattern]:
        """Returns what the floor lets be read, and these rules may not."""
        kept = self._rules.floor.read
        lost = [places.bind(tree) for tree in in_force.floor.read if not any(contains(each, tree) for each in kept)]
        trees = tuple(tree for tree in places.trees if not any(contains(each, Pattern.exact(tree)) for each in lost))
        self._real = Judge(in_force, places)
        self._tried = Judge(self._rules, replace(places, trees=trees))
        return [*lost, *self._tried.policy.named(Access.READ)]

    def add_lease(self, lease: LeaseScope, tried: Rights | None) -> None:
        """An intent that would be refused is one difference, and its calls make no more."""
        self._leases[lease.id] = _TriedLease(lease, tried or lease.rights)

    def renew_lease(self, id: str) -> None:
        if clock.now() < (lease := self._leases[id]).deadline:
            lease.deadline = lease.latest

    def end_lease(self, id: str) -> None:
        self._leases.pop(id, None)

    def _forbids(self, judge: Judge, access: Access, target: Target, subject: Subject) -> set[Forbid]:
        return set(judge.policy.forbidding(access, target, subject, judge.made) if isinstance(target, bytes) else ())

    def compare(
        self,
        command: str,
        syscall: str,
        access: Access,
        named: bytes,
        allowed: bool,
        leases: Iterable[LeaseScope],
        subject: Subject = Subject.FILE,
    ) -> None:
        """Guards decide some calls by a file's content, so both sets of rules are asked the same plain question."""
        target = _target(syscall, access, named)
        leases = list(leases)
        if (command, access, named) in self._told or (isinstance(target, str) and access in PATH_ACCESSES):
            return
        now = clock.now()
        tried_leases = [each for lease in leases if (each := self._leases.get(lease.id)) and now < each.deadline]
        tried = self._tried.decide(access, target, tried_leases, subject)
        if tried.allowed != allowed:
            new = self._forbids(self._tried, access, target, subject) - self._forbids(
                self._real, access, target, subject
            )
            if self._real.decide(access, target, leases, subject).allowed == allowed or (allowed and new):
                self._tell(command, access, named, tried, new)
        if allowed and Subject.NEW in subject:
            for judge in (self._real, self._tried):
                judge.made |= {named} if judge.policy.lifts_forbid(named) else set()

    def _tell(self, command: str, access: Access, target: bytes, decision: Decision, forbids: set[Forbid]) -> None:
        if len(self._told) < _MOST_REMEMBERED:
            self._told.add((command, access, target))
        goes_by_content = any(
            each.committed or each.except_made or each.without_logins or each.discard for each in forbids
        )
        reason = decision.reason + (
            ", unless its `committed`, `except_made`, `without_logins` or `discard` applies" if goes_by_content else ""
        )
        citation = cite(self._tried.policy, decision, access, target)
        self._report(Differs(time.time(), command, access, target, decision.allowed, decision.rule, reason, *citation))
