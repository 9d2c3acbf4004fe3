"""Carries verdicts to the daemon's log, away from the notify loop, and words the hint of each denial."""

import collections
import contextlib
import os
import queue
import shlex
import threading
from collections.abc import Callable
from typing import NamedTuple

from intentcage.broker.link import DaemonLink
from intentcage.broker.messages import Carried, Differs, Done, Hint, Verdict, Verdicts
from intentcage.policy.decide import Decision, Policy
from intentcage.policy.hints import Remedy, instead_of
from intentcage.policy.rules import Access
from intentcage.policy.tools.cite import Citation, cite
from intentcage.protocol.log.records import Act
from intentcage.protocol.messages import Intent
from intentcage.protocol.words import advice, format_intent, printable

_GATHER_SECONDS = 0.02
_BATCH = 256
_BACKLOG = 2048


class QueuedVerdict(NamedTuple):
    time: float
    command: str
    pid: int
    syscall: str
    access: Access
    target: bytes
    decision: Decision
    remedy: Remedy | None = None
    minor: bool = False
    effect: Act | None = None
    moved_from: bytes | None = None


_Worded = dict[tuple[Access, bytes, str, bool], tuple[Hint, Citation]]


class Recorder:
    def __init__(self, link: DaemonLink, policy: Callable[[], Policy]) -> None:
        self._link = link
        self._policy = policy
        self._records: collections.deque[QueuedVerdict | Verdict | Carried | Differs] = collections.deque()
        self._owed = queue.SimpleQueue[Done | None]()  # None: there are records
        self._told = False
        self._flushing = threading.Lock()
        self.collect: Callable[[], None] = lambda: None  # those of the native loop. It takes the sandbox's lock

    def add(self, record: QueuedVerdict | Carried | Differs) -> None:
        self._records.append(record)
        self.expect()

    def add_allowed(self, verdicts: list[Verdict]) -> None:
        if verdicts:
            self._records += verdicts
            self.expect()

    def expect(self) -> None:
        if not self._told:
            self._told = True
            self._owed.put(None)

    @property
    def pending(self) -> bool:
        return bool(self._records) or self._flushing.locked()

    def keep_pace(self) -> None:
        """Slow down a command that makes records faster than the log takes them, so that none is dropped."""
        if len(self._records) > _BACKLOG:
            self.flush()

    def send_after_records(self, done: Done) -> None:
        """Wording many hints takes time, and the next order must not wait for that."""
        self._owed.put(done)

    def run(self) -> None:
        while True:
            done = self._owed.get()
            if done is None:
                with contextlib.suppress(queue.Empty):
                    done = self._owed.get(timeout=_GATHER_SECONDS)
            self._told = False
            self.collect()
            self.flush()
            if done:
                self._link.send(done)

    def flush(self) -> None:
        with self._flushing:
            left = len(self._records)
            while left:
                batch = [self._records.popleft() for _ in range(min(left, _BATCH))]
                left -= len(batch)
                hints: _Worded = {}
                verdicts: list[Verdict] = []
                for record in batch:
                    if isinstance(record, Carried | Differs):
                        self._send(verdicts)
                        self._link.send(record)
                    else:
                        verdicts.append(self._verdict(record, hints))
                self._send(verdicts)

    def _send(self, verdicts: list[Verdict]) -> None:
        if verdicts:
            self._link.send(Verdicts(verdicts))
            verdicts.clear()

    def _verdict(self, record: QueuedVerdict | Verdict, hints: _Worded) -> Verdict:
        if isinstance(record, Verdict):
            return record
        decision = record.decision
        lease = decision.lease.id if decision.lease else None
        if decision.allowed:
            return Verdict(*record[:6], decision.rule, decision.reason, lease, None, record.effect, record.moved_from)
        key = record.access, record.target, decision.reason, record.minor
        hint, citation = hints[key] = hints.get(key) or self._word(record)
        return Verdict(*record[:6], decision.rule, decision.reason, lease, hint, None, None, *citation)

    def _word(self, record: QueuedVerdict) -> tuple[Hint, Citation]:
        policy = self._policy()
        shown = printable(os.fsdecode(policy.places.shown(record.target)))
        at, pattern = citation = cite(policy, record.decision, record.access, record.target)
        where = "" if at is None else f" It matches {pattern}, at {at}." if pattern else f" The rule is at {at}."
        text = printable(f"denied {record.access} {shown}: {record.decision.reason}.{where}")
        ask = record.remedy(policy) if record.remedy else None
        instead = instead_of(policy, record.target) if record.remedy and record.access is Access.READ else None
        if instead:
            text += f" For its names with placeholders: -i {shlex.quote(format_intent(Intent(*instead)))}."
        if ask is None:
            has_remedy = instead or record.decision.rule.startswith("history")
            return Hint(None, {}, text if has_remedy else text + advice(None), record.minor, instead), citation
        return Hint(*ask, text + advice(Intent(*ask)), record.minor, instead), citation
