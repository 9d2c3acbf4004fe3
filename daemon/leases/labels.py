"""What a sandbox has really used, and the leases that may not live beside that."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from intentcage.daemon.leases.lease import Lease
from intentcage.policy.files.document import suggestion
from intentcage.policy.intents import Refusal
from intentcage.policy.oversight import PRIVATE, UNTRUSTED, WAY_OUT
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.log import records
from intentcage.protocol.messages import Cause

if TYPE_CHECKING:
    from intentcage.daemon.sandbox.sandbox import Sandbox

_ADDED = (PRIVATE, UNTRUSTED, WAY_OUT)


class Labels:
    """Each way of adding one returns only when the leases that it rules out have ended."""

    def __init__(self, sandbox: "Sandbox") -> None:
        self._sandbox = sandbox
        self.kept: frozenset[str] = frozenset()

    async def on_use(self, lease: Lease) -> None:
        await self._keep(lease.rights.labels - {WAY_OUT}, lease.id, lease.why)

    async def add(self, labels: Collection[str], why: str) -> None:
        """For what the model saw, or can do, outside the sandbox. So a way out is kept too."""
        for label in labels:
            if label not in _ADDED:
                raise IntentcageError(f"there is no label {label[:40]!r}. {suggestion(label[:40], _ADDED)}")
        await self._keep(frozenset(labels), None, records.text(why))

    async def _keep(self, labels: frozenset[str], lease: str | None, why: str) -> None:
        sandbox = self._sandbox
        if new := labels - self.kept:
            self.kept |= new
            sandbox.log.write(records.LabelAdded(sorted(new), lease, why))
        ruled_out = {}
        for each in sandbox.leases.live.values():  # also those whose end is under way
            try:
                sandbox.admission.require_approved(each.admitted)
            except Refusal as refusal:
                ruled_out[each] = f"{refusal.rule}: {refusal.reason}"
        await sandbox.leases.end_each(ruled_out, Cause.LABELS)
        if ruled_out and sandbox.ending:  # their end may have failed
            raise IntentcageError(f"the sandbox has ended: {sandbox.ending}")
