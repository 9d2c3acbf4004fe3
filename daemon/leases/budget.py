"""How many leases, and how much leased time, one sandbox has had."""

from typing import TYPE_CHECKING

import trio

from intentcage.daemon.leases.lease import Lease
from intentcage.kernel import clock
from intentcage.policy.intents import Refusal
from intentcage.policy.units import format_duration
from intentcage.protocol.messages import Cause

if TYPE_CHECKING:
    from intentcage.daemon.sandbox.sandbox import Sandbox


class Budget:
    """Time is charged as it passes, for each live lease. When it is spent, they all end."""

    def __init__(self, sandbox: "Sandbox") -> None:
        self._sandbox = sandbox
        self._leases, self._past = 0, 0.0
        self._watching = trio.CancelScope()

    def _seconds_left(self) -> float:
        now, live = clock.now(), self._sandbox.leases.granting()
        return self._sandbox.host.rules.oversight.budget.time - self._past - sum(now - x.granted_at for x in live)

    def afford(self, seconds: float, *, leases: int = 0) -> None:
        caps = self._sandbox.host.rules.oversight.budget
        if leases and caps.leases and self._leases + leases > caps.leases:
            raise Refusal("budget.leases", f"the sandbox has had {self._leases} of its {caps.leases} leases")
        if caps.time and ((left := self._seconds_left()) <= 0 or left < seconds):
            raise Refusal(
                "budget.time", f"the sandbox has {max(left, 0):.1f}s left of its {format_duration(caps.time)} of leases"
            )

    def granted(self) -> None:
        self._leases += 1
        self.watch()

    def stopped(self, lease: Lease) -> None:
        self._past += clock.now() - lease.granted_at

    def watch(self) -> None:
        self._watching.cancel()
        if self._sandbox.host.rules.oversight.budget.time:
            self._watching = trio.CancelScope()
            self._sandbox.start_soon(self._end_when_spent, self._watching)

    async def _end_when_spent(self, watching: trio.CancelScope) -> None:
        leases = self._sandbox.leases
        with watching:
            while (live := leases.granting()) and (left := self._seconds_left()) > 0:
                await trio.sleep(left / len(live))
        if not watching.cancel_called:
            await leases.end_all(Cause.BUDGET, reason="budget.time: the sandbox's leased time is spent")
