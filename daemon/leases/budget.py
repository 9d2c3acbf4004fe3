"""How many leases, and how much leased time, one sandbox has had. It is pure: each method is told the time."""

from intentcage.policy.intents import Refusal
from intentcage.policy.oversight import BudgetCaps
from intentcage.protocol.units import format_duration


class Budget:
    """Time is charged as it passes, for each live lease."""

    def __init__(self) -> None:
        self._leases = 0
        self._past_seconds = 0.0
        self._granted_at: dict[str, float] = {}

    def granted(self, lease: str, now: float) -> None:
        self._leases += 1
        self._granted_at[lease] = now

    def stopped(self, lease: str, now: float) -> None:
        self._past_seconds += now - self._granted_at.pop(lease)

    def _seconds_left(self, caps: BudgetCaps, now: float) -> float:
        return caps.time - self._past_seconds - sum(now - since for since in self._granted_at.values())

    def afford(self, caps: BudgetCaps, now: float, *, seconds: float = 0, leases: int = 0) -> None:
        """Raises Refusal unless so many more leases, and so much more time, are left."""
        if leases and caps.leases and self._leases + leases > caps.leases:
            raise Refusal("budget.leases", f"the sandbox has had {self._leases} of its {caps.leases} leases")
        left = self._seconds_left(caps, now)
        if caps.time and (left <= 0 or left < seconds):
            raise Refusal(
                "budget.time", f"the sandbox has {max(left, 0):.1f}s left of its {format_duration(caps.time)} of leases"
            )

    def lasts(self, caps: BudgetCaps, now: float) -> float | None:
        """For how many seconds the live leases can all go on. None if nothing is being spent."""
        if not caps.time or not self._granted_at:
            return None
        return max(self._seconds_left(caps, now), 0) / len(self._granted_at)
