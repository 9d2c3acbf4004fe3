"""Plays a log's intents and calls against other rules, and collects the decisions that would change."""

import collections
import os
import re
from collections.abc import Callable, Collection
from typing import NamedTuple

from intentcage.policy.decide import FLOOR, NO_LEASE, Decision
from intentcage.policy.files.examples import Endpoint
from intentcage.policy.intents import NO_RULE, Params, Refusal, Rights
from intentcage.policy.leases import LeaseScope, Subject
from intentcage.policy.mandate import MANDATE
from intentcage.policy.network import OTHER_REQUESTS
from intentcage.policy.oversight import WAY_OUT
from intentcage.policy.rules import Access
from intentcage.policy.tools.calls import allowed, is_host, subject_of, target_of
from intentcage.policy.tools.judge import Judge
from intentcage.policy.usage import listed
from intentcage.protocol.log import records
from intentcage.protocol.log.lines import LoggedRecord
from intentcage.protocol.messages import OWN_INTENT
from intentcage.protocol.units import format_duration
from intentcage.protocol.words import unescaped

# What `grant` said in the release whose records have no `by_rules`. It is no copy of today's messages.
_IN_EARLIER_LOGS = re.compile(
    r"has no parameter|is not within|beyond its max_ttl|it needs \S+=|level is|is not among|more than it"
)

UNSTARTED = "records of sandboxes whose start is not in the log"
NOT_BY_RULES = "denials and refusals that these rules do not decide (a person, a limit, the floor's own guards)"
OF_AN_AGENT = "an agent's own way to its model, which only `[network]` limits"
MOVED = "denied renames and links, which a forbid judges by both names and by all that a folder holds"

JudgeFor = Callable[[LoggedRecord, records.SandboxStarted], Judge]
Admit = Callable[[Judge, str, Params, Collection[str], bool, bool], tuple[Rights, list[str]]]
"""The daemon's admission, which is told an intent, the labels kept, whether the lease comes with a command, and
whether it lies within the mandate.

It returns the rights and the rules that want a person's yes, or raises Refusal.
"""


class ChangedDecision(NamedTuple):
    before: str
    after: str
    what: str
    rule: str
    reason: str


class _ReplayedSandbox:
    """One sandbox, as it would have stood under the new rules."""

    def __init__(self, judge: Judge) -> None:
        self.judge = judge
        self.leases: dict[str, LeaseScope] = {}
        self.granted_at: dict[str, float] = {}
        self.unchanged: set[str] = set()  # the leases whose rights are those in the log
        self.kept: set[str] = set()
        self.folders: set[bytes] = set()

    def live(self, record: records.Call, now: float) -> list[LeaseScope]:
        return [
            lease
            for id, lease in self.leases.items()
            if lease.command in (None, record.command)
            and now < lease.deadline
            and (id == record.lease or self.granted_at[id] <= now)
        ]


class Replay:
    def __init__(self, judge_for: JudgeFor, admit: Admit) -> None:
        self._judge_for = judge_for
        self._admit = admit
        self._sandboxes: dict[str | None, _ReplayedSandbox] = {}
        self.changes = collections.Counter[ChangedDecision]()
        self.untold = collections.Counter[str]()
        self.same = self.floor_calls = 0

    def feed(self, line: LoggedRecord) -> None:
        sandbox = self._sandboxes.get(line.sandbox)
        match record := line.record:
            case records.SandboxStarted():
                self._sandboxes[line.sandbox] = _ReplayedSandbox(self._judge_for(line, record))
            case records.Call(rule=rule) | records.IntentGranted(rule=rule) if rule == f"intent.{OWN_INTENT}":
                self.untold[OF_AN_AGENT] += getattr(record, "count", 1)
            case records.Call() if sandbox:
                self._call(sandbox, record, line.time)
            case records.Call():
                self.untold[UNSTARTED] += record.count
            case records.IntentGranted() | records.IntentRefused() if sandbox:
                self._intent(sandbox, record, line.time)
            case records.IntentGranted() | records.IntentRefused():
                self.untold[UNSTARTED] += 1
            case records.LeaseRenewed() if sandbox:
                self._renewal(sandbox, record, line.time)
            case records.LeaseEnded() if sandbox:
                sandbox.leases.pop(record.lease, None)
            case records.LabelAdded(lease=None) if sandbox:
                sandbox.kept.update(record.labels)
            case records.CommandEnded() if sandbox:
                self.floor_calls += record.floor_calls
            case records.SandboxEnded() if sandbox:
                del self._sandboxes[line.sandbox]

    def _note(self, change: ChangedDecision, count: int = 1) -> None:
        if change.before == change.after:
            self.same += count
        else:
            self.changes[change] += count

    def _intent(
        self, sandbox: _ReplayedSandbox, record: records.IntentGranted | records.IntentRefused, now: float
    ) -> None:
        params = {key: [os.fsdecode(unescaped(value)) for value in values] for key, values in record.params.items()}
        what = " ".join(["intent", record.intent, *(f"{key}={','.join(values)}" for key, values in params.items())])
        before = "refuse" if isinstance(record, records.IntentRefused) else "ask" if record.approval else "grant"
        # A log that does not say where the mandate ended is taken to have had all within it.
        outside = record.in_mandate is False if isinstance(record, records.IntentGranted) else record.rule == MANDATE
        with_command = record.command is not None
        try:
            rights, asking = self._admit(sandbox.judge, record.intent, params, sandbox.kept, with_command, not outside)
        except Refusal as refusal:
            self._note(ChangedDecision(before, "refuse", what, refusal.rule, refusal.reason))
            return
        if isinstance(record, records.IntentGranted):
            self._begin(sandbox, record, rights, now)
        elif not _is_by_rules(record) and (asking or not record.rule.startswith("combination.")):
            self.untold[NOT_BY_RULES] += 1
            return
        if asking or (before == "ask" and sandbox.judge.rules.intents[record.intent].ask_on_denial):
            self._note(ChangedDecision(before, "ask", what, (*asking, rights.rule)[0], "a person must approve it"))
        else:
            self._note(ChangedDecision(before, "grant", what, rights.rule, "the rules grant it"))

    @staticmethod
    def _begin(sandbox: _ReplayedSandbox, record: records.IntentGranted, rights: Rights, now: float) -> None:
        # The log says when it ended. Only a shorter life needs our own clock.
        deadline = now + rights.ttl if rights.ttl < record.ttl else float("inf")
        sandbox.leases[record.lease] = LeaseScope(record.lease, rights, deadline, record.command)
        sandbox.granted_at[record.lease] = now
        if listed(rights) == record.rights:
            sandbox.unchanged.add(record.lease)

    def _renewal(self, sandbox: _ReplayedSandbox, record: records.LeaseRenewed, now: float) -> None:
        if lease := sandbox.leases.get(record.lease):
            most = lease.rights.max_ttl
            # The two records are written a moment after what they tell of.
            fits = now < lease.deadline and now + record.ttl <= sandbox.granted_at[lease.id] + most + 1
            lease.deadline = float("inf") if fits else min(lease.deadline, sandbox.granted_at[lease.id] + most)
            reason = f"the lease would be over, or last beyond its max_ttl of {format_duration(most)}"
            self._note(
                ChangedDecision(
                    "grant", "grant" if fits else "refuse", f"renew {record.intent}", lease.rights.rule, reason
                )
            )

    def _call(self, sandbox: _ReplayedSandbox, record: records.Call, now: float) -> None:
        target = target_of(record)
        if allowed(record):
            decision = self._allowed(sandbox, record, now)
        elif record.rule.startswith("forbid.") and record.syscall.startswith(("rename", "link")):
            decision = sandbox.judge.decide(
                Access(record.access), target, sandbox.live(record, now), subject_of(record)
            )
            if decision.allowed and any(forbid.rule == record.rule for forbid in sandbox.judge.rules.forbids):
                self.untold[MOVED] += record.count
                return
        elif record.rule == "forbid.intentcage" or (isinstance(target, Endpoint) and not is_host(target)):
            decision = Decision(False, record.rule, record.reason)
        elif record.rule.startswith("forbid.") or record.reason in (NO_LEASE, OTHER_REQUESTS):
            # A lease that is as it was did not help then: it was ending, or spent.
            leases = [x for x in sandbox.live(record, now) if record.rule != FLOOR or x.id not in sandbox.unchanged]
            decision = sandbox.judge.decide(Access(record.access), target, leases, subject_of(record))
        else:
            self.untold[NOT_BY_RULES] += record.count
            return
        if decision.allowed and decision.lease:
            sandbox.kept |= decision.lease.rights.labels - {WAY_OUT}
        shown = os.fsdecode(sandbox.judge.places.shown(target)) if isinstance(target, bytes) else record.target
        after = "allow" if decision.allowed else "deny"
        self._note(
            ChangedDecision(record.verdict, after, f"{record.access} {shown}", decision.rule, decision.reason),
            record.count,
        )

    def _allowed(self, sandbox: _ReplayedSandbox, record: records.Call, now: float) -> Decision:
        judge = sandbox.judge
        target = target_of(record)
        leases = sandbox.live(record, now)
        own = next((lease for lease in leases if lease.id == record.lease), None)
        if own and _is_its_own(own, record):
            return Decision(True, own.rights.rule, record.reason, own)
        decision = judge.decide(Access(record.access), target, leases, subject_of(record))
        if isinstance(target, bytes) and record.access == Access.WRITE:
            if Subject.FOLDER in subject_of(record):
                sandbox.folders.add(target)
            if not decision.allowed:  # the log does not say whether the name was new, as a temporary one must be
                kind = Subject.FOLDER if target in sandbox.folders else Subject.FILE
                if (lenient := judge.decide(Access.WRITE, target, leases, kind | Subject.NEW)).allowed:
                    decision = lenient
            if decision.allowed and judge.policy.lifts_forbid(target) and Subject.NEW in subject_of(record):
                judge.made.add(target)
        if not decision.allowed and decision.rule == FLOOR and own is None:
            return Decision(False, FLOOR, f"the lease for {record.intent} would be refused, or over by then")
        return decision


def _is_by_rules(record: records.IntentRefused) -> bool:
    if record.by_rules is None:
        return record.rule == NO_RULE or bool(_IN_EARLIER_LOGS.search(record.reason))
    return record.by_rules


def _is_its_own(lease: LeaseScope, record: records.Call) -> bool:
    """Whether the call went to the lease's descriptor or published port, which only that lease gives."""
    target = target_of(record)
    if record.syscall == "accept" and isinstance(target, Endpoint):
        return any(inner == target.port for _, inner in lease.rights.reach.publish)
    handover = lease.rights.handover
    return handover is not None and record.target.endswith(f"/{lease.id}") and record.access in handover.allowed
