"""What the daemon knows of one command, and the outcome that it makes of that."""

import os
import signal

import trio
from msgspec.structs import replace

from intentcage.broker.messages import Hint, Verdict
from intentcage.daemon.linux.cgroups.groups import CommandGroup
from intentcage.kernel import clock
from intentcage.protocol.messages import Denial, Fate, Holder, Intent, LeaseEnd, Outcome

MOST_DENIALS = 1000
MOST_LEASE_ENDS = 1000
TIMED_OUT = 124

_SHOWN_WORDS, _SHOWN_TEXT = 32, 256


class Command:
    def __init__(self, id: str, group: CommandGroup, argv: list[str]) -> None:
        self.id, self.group = id, group
        self.argv, self.started_at = [word[:_SHOWN_TEXT] for word in argv[:_SHOWN_WORDS]], clock.now()
        self.pid = 0
        self.namespace = -1  # its mount namespace, while it has processes
        self.wants_fresh_home = self.has_fresh_home = False
        self.status = signal.SIGKILL.value  # as it stands if PID 1 dies first
        self.exited, self.finished = trio.Event(), trio.Event()
        self.gone = False  # not one of its processes is left
        self.collected = False
        self.timed_out = False
        self.killed: str | None = None
        self.limits: list[str] = []
        self.holds_calls, self.refused = True, set[str]()  # the intents that its held calls did not get
        self.only_declared = False
        self.floor_calls = 0
        self.denied = 0
        self._denials: dict[bool, dict[tuple[str, bytes], Denial]] = {False: {}, True: {}}
        self._omitted = 0
        self._lease_ends: list[LeaseEnd] = []

    def add_denial(self, verdict: Verdict, hint: Hint) -> None:
        """Minor denials have a limit of their own, so that they cannot crowd out the others."""
        self.denied += 1
        known, key = self._denials[hint.minor], (verdict.access.value, verdict.target)
        if key in known:
            known[key] = replace(known[key], count=known[key].count + 1)
        elif len(known) < MOST_DENIALS:
            intent = Intent(hint.intent, hint.params) if hint.intent else None
            target = os.fsdecode(verdict.target)
            known[key] = Denial(key[0], target, verdict.rule, verdict.reason, hint.text, intent, hint.minor, 1)
        else:
            self._omitted += 1

    def take_denials(self) -> list[Denial]:
        taken, self._denials = self._denials, {False: {}, True: {}}
        return [*taken[False].values(), *taken[True].values()]

    def add_lease_end(self, end: LeaseEnd) -> None:
        self._lease_ends = [*self._lease_ends[1 - MOST_LEASE_ENDS :], end]

    def add_holder(self, holder: Holder, intent: str) -> None:
        if holder.fate is Fate.KILLED and holder.pid == self.pid:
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
        )
