"""Plays a log's intents and calls against other rules, and collects the decisions that would change."""

import collections
import os
import re
from collections.abc import Callable
from typing import NamedTuple

from intentcage.policy.decide import FLOOR, NO_LEASE, Decision
from intentcage.policy.files.examples import Endpoint
from intentcage.policy.intents import Refusal
from intentcage.policy.leases import LeaseScope, Subject
from intentcage.policy.oversight import WAY_OUT
from intentcage.policy.rules import Access
from intentcage.policy.tools.judge import Judge
from intentcage.policy.tools.past import Past, is_host, unescaped
from intentcage.policy.units import format_duration
from intentcage.policy.usage import listed

# What `grant` and a combination say. Any other refusal came from a person, a budget, a quota or the host.
_BY_THE_RULES = re.compile(
    r"has no intent|has no parameter|is not within|beyond its max_ttl|it needs \S+=|level is|is not among|more than it"
)
_BY_REQUESTS = "the lease allows other methods or paths on that host"

UNSTARTED = "records of sandboxes whose start is not in the log"
NOT_BY_RULES = "denials and refusals that these rules do not decide (a person, a limit, the floor's own guards)"
MOVED = "denied renames and links, which a forbid judges by both names and by all that a folder holds"


class ChangedDecision(NamedTuple):
    before: str
    after: str
    what: str
    rule: str
    reason: str


class _Box:
    """One sandbox, as it would have stood under the new rules."""

    def __init__(self, judge: Judge) -> None:
        self.judge = judge
        self.leases: dict[str, LeaseScope] = {}
        self.granted_at: dict[str, float] = {}
        self.unchanged: set[str] = set()  # the leases whose rights are those in the log
        self.kept: set[str] = set()
        self.folders: set[bytes] = set()

    def live(self, record: Past) -> list[LeaseScope]:
        now = record.time.timestamp()
        return [
            lease
            for id, lease in self.leases.items()
            if lease.command in (None, record.command)
            and now < lease.deadline
            and (id == record.lease or self.granted_at[id] <= now)
        ]


class Replay:
    """`judge_for` is given each `sandbox.started`."""

    def __init__(self, judge_for: Callable[[Past], Judge]) -> None:
        self._judge_for = judge_for
        self._boxes: dict[str | None, _Box] = {}
        self.changes = collections.Counter[ChangedDecision]()
        self.untold = collections.Counter[str]()
        self.same = self.floor_calls = 0

    def feed(self, record: Past) -> None:
        if record.event == "sandbox.started":
            self._boxes[record.sandbox] = _Box(self._judge_for(record))
        elif (box := self._boxes.get(record.sandbox)) is None:
            if record.event in ("call", "intent.granted", "intent.refused"):
                self.untold[UNSTARTED] += record.count
        elif record.event == "call":
            self._call(box, record)
        elif record.event in ("intent.granted", "intent.refused"):
            self._intent(box, record)
        elif record.event == "lease.renewed":
            self._renewal(box, record)
        elif record.event == "lease.ended":
            box.leases.pop(record.lease or "", None)
        elif record.event == "label.added" and record.lease is None:
            box.kept.update(record.labels)
        elif record.event == "command.ended":
            self.floor_calls += record.floor_calls
        elif record.event == "sandbox.ended":
            del self._boxes[record.sandbox]

    def _note(self, change: ChangedDecision, count: int = 1) -> None:
        if change.before == change.after:
            self.same += count
        else:
            self.changes[change] += count

    def _intent(self, box: _Box, record: Past) -> None:
        name, granted = record.intent or "", record.event == "intent.granted"
        params = {key: [os.fsdecode(unescaped(value)) for value in values] for key, values in record.params.items()}
        what = " ".join(["intent", name, *(f"{key}={','.join(values)}" for key, values in params.items())])
        before = "refuse" if not granted else "ask" if record.approval else "grant"
        try:
            lease = box.judge.lease(name, params, with_command=record.command is not None)
            asking = box.judge.approvals(lease.rights, box.kept)
        except Refusal as refusal:
            self._note(ChangedDecision(before, "refuse", what, refusal.rule, refusal.reason))
            return
        rights = lease.rights
        if granted:
            self._begin(box, record, lease)
        elif not _BY_THE_RULES.search(record.reason) and (asking or not record.rule.startswith("combination.")):
            self.untold[NOT_BY_RULES] += 1
            return
        if asking or (record.approval and box.judge.rules.intents[name].ask_on_denial):
            self._note(ChangedDecision(before, "ask", what, (*asking, rights.rule)[0], "a person must approve it"))
        else:
            self._note(ChangedDecision(before, "grant", what, rights.rule, "the rules grant it"))

    @staticmethod
    def _begin(box: _Box, record: Past, lease: LeaseScope) -> None:
        id, rights, now = record.lease or "", lease.rights, record.time.timestamp()
        # The log says when it ended. Only a shorter life needs our own clock.
        deadline = now + rights.ttl if rights.ttl < record.ttl else float("inf")
        box.leases[id], box.granted_at[id] = LeaseScope(id, rights, deadline, record.command), now
        if listed(rights) == record.rights:
            box.unchanged.add(id)

    def _renewal(self, box: _Box, record: Past) -> None:
        if lease := box.leases.get(record.lease or ""):
            now, most = record.time.timestamp(), lease.rights.max_ttl
            # The two records are written a moment after what they tell of.
            fits = now < lease.deadline and now + record.ttl <= box.granted_at[lease.id] + most + 1
            lease.deadline = float("inf") if fits else min(lease.deadline, box.granted_at[lease.id] + most)
            reason = f"the lease would be over, or last beyond its max_ttl of {format_duration(most)}"
            self._note(
                ChangedDecision(
                    "grant", "grant" if fits else "refuse", f"renew {record.intent}", lease.rights.rule, reason
                )
            )

    def _call(self, box: _Box, record: Past) -> None:
        aim = record.aim
        if record.allowed:
            decision = self._allowed(box, record)
        elif record.rule.startswith("forbid.") and record.syscall.startswith(("rename", "link")):
            decision = box.judge.decide(record.access, aim, box.live(record), record.subject)
            if decision.allowed and any(forbid.rule == record.rule for forbid in box.judge.rules.forbids):
                self.untold[MOVED] += record.count
                return
        elif record.rule == "forbid.intentcage" or (isinstance(aim, Endpoint) and not is_host(aim)):
            decision = Decision(False, record.rule, record.reason)
        elif record.rule.startswith("forbid.") or record.reason in (NO_LEASE, _BY_REQUESTS):
            # A lease that is as it was did not help then: it was ending, or spent.
            leases = [x for x in box.live(record) if record.rule != FLOOR or x.id not in box.unchanged]
            decision = box.judge.decide(record.access, aim, leases, record.subject)
        else:
            self.untold[NOT_BY_RULES] += record.count
            return
        if decision.allowed and decision.lease:
            box.kept |= decision.lease.rights.labels - {WAY_OUT}
        shown = os.fsdecode(box.judge.places.shown(aim)) if isinstance(aim, bytes) else record.target
        after = "allow" if decision.allowed else "deny"
        self._note(
            ChangedDecision(record.verdict, after, f"{record.access} {shown}", decision.rule, decision.reason),
            record.count,
        )

    def _allowed(self, box: _Box, record: Past) -> Decision:
        judge, aim, leases = box.judge, record.aim, box.live(record)
        own = next((lease for lease in leases if lease.id == record.lease), None)
        if own and _is_its_own(own, record):
            return Decision(True, own.rights.rule, record.reason, own)
        decision = judge.decide(record.access, aim, leases, record.subject)
        if isinstance(aim, bytes) and record.access is Access.WRITE:
            if Subject.FOLDER in record.subject:
                box.folders.add(aim)
            if not decision.allowed:  # the log does not say whether the name was new, as a temporary one must be
                kind = Subject.FOLDER if aim in box.folders else Subject.FILE
                if (lenient := judge.decide(Access.WRITE, aim, leases, kind | Subject.NEW)).allowed:
                    decision = lenient
            if decision.allowed and judge.policy.lifts_forbid(aim) and Subject.NEW in record.subject:
                judge.made.add(aim)
        if not decision.allowed and decision.rule == FLOOR and own is None:
            return Decision(False, FLOOR, f"the lease for {record.intent} would be refused, or over by then")
        return decision


def _is_its_own(lease: LeaseScope, record: Past) -> bool:
    """Whether the call went to the lease's descriptor or published port, which only that lease gives."""
    aim = record.aim
    if record.syscall == "accept" and isinstance(aim, Endpoint):
        return any(inner == aim.port for _, inner in lease.rights.reach.publish)
    handover = lease.rights.handover
    return handover is not None and record.target.endswith(f"/{lease.id}") and record.access in handover.allowed
