"""What the daemon knows of one command, and the outcome that it makes of that."""

import os
import signal

import trio
from msgspec.structs import replace

from intentcage.broker.messages import Hint, Verdict
from intentcage.daemon.sandbox.backend import Processes
from intentcage.kernel import clock
from intentcage.protocol.messages import ChangedPath, Denial, Fate, Holder, Intent, LeaseEnd, Outcome, Spawn

MOST_DENIALS = 1000
MOST_LEASE_ENDS = 1000
TIMED_OUT = 124

_SHOWN_WORDS = 32
_SHOWN_TEXT = 256


class Command:
    def __init__(self, id: str, processes: Processes, request: Spawn) -> None:
        self.id = id
        self.processes = processes
        self.argv = [word[:_SHOWN_TEXT] for word in request.argv[:_SHOWN_WORDS]]
        self.started_at = clock.now()
        self.status = signal.SIGKILL.value  # as it stands if PID 1 dies first
        self.exited = trio.Event()  # its first process has
        self.finished = trio.Event()  # its outcome is known
        self.gone = False  # not one of its processes is left
        self.collected = False
        self.timed_out = False
        self.killed: str | None = None
        self.limits: list[str] = []
        self.only_declared = bool(request.only_declared)
        self.holds_calls = not self.only_declared
        self.refused: set[str] = set()  # the intents that its held calls did not get
        self.changes: list[ChangedPath] = []
        self.changes_omitted = 0
        self.still_running: list[str] = []
        self.floor_calls = 0
        self.denied = 0
        self._denials: dict[bool, dict[tuple[str, bytes], Denial]] = {False: {}, True: {}}
        self._omitted = 0
        self._lease_ends: list[LeaseEnd] = []

    def add_denial(self, verdict: Verdict, hint: Hint) -> None:
        """Minor denials have a limit of their own, so that they cannot crowd out the others."""
        self.denied += 1
        known = self._denials[hint.minor]
        key = verdict.access.value, verdict.target
        if key in known:
            known[key] = replace(known[key], count=known[key].count + 1)
        elif len(known) < MOST_DENIALS:
            intent = Intent(hint.intent, hint.params) if hint.intent else None
            target = os.fsdecode(verdict.target)
            known[key] = Denial(key[0], target, verdict.rule, verdict.reason, hint.text, intent, hint.minor, 1)
        else:
            self._omitted += 1

    def take_denials(self) -> list[Denial]:
        taken = self._denials
        self._denials = {False: {}, True: {}}
        return [*taken[False].values(), *taken[True].values()]

    def add_lease_end(self, end: LeaseEnd) -> None:
        self._lease_ends = [*self._lease_ends[1 - MOST_LEASE_ENDS :], end]

    def add_holder(self, holder: Holder, intent: str) -> None:
        if holder.fate is Fate.KILLED and holder.pid == self.processes.pid:
            self.killed = f"the lease for {intent} ended, and {holder.reason}"

    def outcome(self) -> Outcome:
        number = os.WTERMSIG(self.status) if os.WIFSIGNALED(self.status) else None
        return Outcome(
            exit_code=TIMED_OUT if self.timed_out else 128 + number if number else os.WEXITSTATUS(self.status),
            signal=number,
            timed_out=self.timed_out,
            killed=self.killed,
            denials=[*self._denials[False].values(), *self._denials[True].values()],
            denials_omitted=self._omitted,
            lease_ends=self._lease_ends,
            limits=self.limits,
            changes=self.changes,
            changes_omitted=self.changes_omitted,
            still_running=self.still_running,
        )
