"""Shows what one sandbox does to `policy.alerts`, and responds to an alarm as the rules say."""

import collections
import os

from intentcage.broker.messages import Verdict
from intentcage.daemon.leases.approval_queue import ApprovalQueue
from intentcage.daemon.leases.asking import Asking
from intentcage.daemon.leases.lease import Lease
from intentcage.daemon.leases.leases import Leases
from intentcage.daemon.life import Life
from intentcage.daemon.log.log import SandboxLog
from intentcage.daemon.sandbox.backend import Backend
from intentcage.daemon.sandbox.freezer import Freezer
from intentcage.kernel import clock
from intentcage.policy.alerts import Alarm, AlertCounter, asked_for
from intentcage.policy.oversight import PRIVATE, AlertKind, Response
from intentcage.policy.patterns import Pattern
from intentcage.policy.rules import Access, Rules
from intentcage.protocol.log import records
from intentcage.protocol.messages import Cause
from intentcage.protocol.words import format_intent

_MOST_COUNTED = 20_000
_MOST_JUDGED = 1024
_RECENT_READERS = 64
_LONGEST_EXAMPLE = 300


class Alerts:
    def __init__(
        self,
        life: Life,
        log: SandboxLog,
        backend: Backend,
        leases: Leases,
        freezer: Freezer,
        queue: ApprovalQueue,
        rules: Rules,
    ) -> None:
        self._life = life
        self._log = log
        self._backend = backend
        self._leases = leases
        self._freezer = freezer
        self._queue = queue
        self._rules = rules
        self._counter = AlertCounter(rules.oversight.alerts)
        self._judged: dict[int, int] = {}  # by the hash of what was asked for: the least use that was judged
        self._readers = collections.deque[tuple[str, int]](maxlen=_RECENT_READERS)

    def set_rules(self, rules: Rules) -> None:
        self._rules = rules
        self._counter.set_rules(rules.oversight.alerts)

    def _count(self, kind: AlertKind, what: str) -> None:
        self._raise(self._counter.count(kind, clock.now(), what[:_LONGEST_EXAMPLE]))

    def denied(self, verdict: Verdict) -> None:
        target = os.fsdecode(verdict.target)
        self._count(AlertKind.DENIALS, f"{verdict.access} {target}")
        if verdict.access is Access.READ and verdict.rule.startswith("forbid.") and self._is_first_try(verdict):
            self._count(AlertKind.PROBING, target)

    def _is_first_try(self, verdict: Verdict) -> bool:
        """A search of a whole tree meets every secret in it, so only the first that a process meets is counted."""
        reader = verdict.command, verdict.pid
        if reader in self._readers:
            return False
        self._readers.append(reader)
        return True

    def sought(self, path: bytes) -> None:
        self._count(AlertKind.PROBING, os.fsdecode(path))

    def refused(self, asking: Asking) -> None:
        rule = self._rules.intents.get(asking.intent.name)
        words = format_intent(asking.intent)
        self._count(AlertKind.DENIALS, words)
        if rule and PRIVATE in rule.labels:
            self._count(AlertKind.PROBING, words)

    def granted(self, lease: Lease) -> None:
        if not lease.rights.on_use:  # its width is not the agent's choice
            self._raise(self._counter.granted(clock.now(), lease.rights))

    async def ended(self, lease: Lease) -> None:
        alert = self._rules.oversight.alerts[AlertKind.UNUSED]
        rights = lease.rights
        targets = lease.usage.targets
        folders = [p for p in rights.named if p.prefix not in targets or p != Pattern.exact(p.prefix)]
        any_host = any(host.name == "*" for host in rights.reach.hosts)
        used = max(len(targets), 1)
        key = hash((rights.named, rights.reach.hosts))
        if alert.then is Response.OFF or rights.on_use or not (folders or any_host):
            return
        if self._judged.get(key, used + 1) <= used:
            return
        if len(self._judged) >= _MOST_JUDGED:
            self._judged.clear()
        self._judged[key] = used
        enough = alert.count * used
        if any_host:
            reason = f"it could reach any host, and reached {len(targets)}"
        elif enough <= _MOST_COUNTED and await self._backend.count_files(folders, enough) >= enough:
            reason = f"it covered {enough} files or more, and used {len(targets)}"
        else:
            return
        self._judged[key] = 0
        self._raise(
            Alarm(AlertKind.UNUSED, f"the lease {lease.id} was far wider than its use: {reason}", [asked_for(rights)])
        )

    def _raise(self, alarm: Alarm | None) -> None:
        if alarm is None:
            return
        rule = f"alerts.{alarm.kind}"
        response = self._rules.oversight.alerts[alarm.kind].then
        if response is Response.FREEZE and not self._queue.attended:
            response = Response.KILL  # nobody could thaw it
        self._log.write(records.Alert(rule, alarm.reason, list(map(records.text, alarm.examples)), response))
        reason = f"{rule}: {alarm.reason}"
        if response is Response.KILL:
            self._life.end(reason)
        elif response is Response.REVOKE:
            self._life.start_soon(self._leases.end_all, Cause.ALERT, None, reason)
        elif response is Response.FREEZE:
            self._life.start_soon(self._freezer.freeze, reason)
