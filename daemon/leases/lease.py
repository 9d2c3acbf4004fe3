"""One lease: its states, and every way from one to another. Only `Leases` takes these steps.

PREPARING -> STARTING -> LIVE -> ENDING -> ENDED
                 |         |        |
                 +---------+--------+----> ABANDONED
"""

import enum
import functools
import math
import os
import time

import trio
from msgspec.structs import replace

from intentcage.daemon.leases.asking import Admitted, as_logged
from intentcage.daemon.leases.grant import Grant
from intentcage.kernel import clock
from intentcage.policy.usage import Listing, Usage, listed
from intentcage.protocol import messages
from intentcage.protocol.log import records


class State(enum.Enum):
    PREPARING = "it gives nothing yet, and may still be refused"
    STARTING = "it grants, and cannot end while a copy of what it gives is on its way to the broker or a command"
    LIVE = "it grants"
    ENDING = "it grants no more, and what it gave is being taken back"
    ENDED = "the kernel has confirmed its end"
    ABANDONED = "its end was not confirmed, so its sandbox has ended"


_NEXT = {
    State.PREPARING: {State.STARTING},
    State.STARTING: {State.LIVE, State.ABANDONED},
    State.LIVE: {State.ENDING, State.ABANDONED},
    State.ENDING: {State.ENDED, State.ABANDONED},
}


class Lease:
    def __init__(self, id: str, admitted: Admitted, grant: Grant) -> None:
        self.id = id
        self.admitted = admitted
        self.asking = admitted.asking
        self.rights = admitted.rights
        self.command = admitted.asking.command
        self.why = records.text(self.rights.why)
        self.grant = grant
        self.usage = Usage(self.rights)
        self.disconnected: set[str] = set()  # the commands whose connections its end has reset
        self.state = State.PREPARING
        self.granted_at = 0.0
        self.deadline = 0.0
        self.over_at = math.inf  # when it stopped granting, by the clock of a broker's reports
        self.while_granting = trio.CancelScope()
        self._changed = trio.Event()

    def _become(self, state: State) -> None:
        if state not in _NEXT.get(self.state, ()):
            raise RuntimeError(f"the lease {self.id} cannot go from {self.state.name} to {state.name}")
        self.state = state
        if not self.granting:
            self.while_granting.cancel()
        self._changed.set()
        self._changed = trio.Event()

    def start(self, now: float) -> None:
        self._become(State.STARTING)
        self.granted_at = now
        self.deadline = now + self.rights.ttl

    def put_in_place(self) -> None:
        if self.state is State.STARTING:
            self._become(State.LIVE)

    def renew(self, deadline: float) -> None:
        self.deadline = deadline

    def shorten(self, max_ttl: float) -> None:
        self.rights = replace(self.rights, max_ttl=max_ttl)
        self.deadline = min(self.deadline, self.granted_at + max_ttl)

    def stop(self) -> None:
        self._become(State.ENDING)
        self.over_at = time.time() - max(clock.now() - self.deadline, 0)

    def finish(self) -> None:
        self._become(State.ENDED)

    def abandon(self) -> None:
        if self.state not in (State.ENDED, State.ABANDONED):
            self._become(State.ABANDONED)

    async def past(self, state: State) -> None:
        while self.state is state:
            await self._changed.wait()

    @property
    def granting(self) -> bool:
        return self.state in (State.STARTING, State.LIVE)

    def covers(self, command: str) -> bool:
        return self.command in (None, command)

    @functools.cached_property
    def listing(self) -> Listing:
        found = listed(self.rights)
        if self.grant.published:
            found["publish"] = [f"{outer}:{inner}" for inner, outer in self.grant.published.items()]
        if self.rights.handover:
            found["descriptor"] = self.grant.directions
        return found

    def message(self, now: float) -> messages.Lease:
        path = os.fsdecode(self.grant.descriptor_path) if self.grant.descriptor_path else None
        return messages.Lease(self.id, self.rights.intent, max(0, self.deadline - now), path, self.grant.published)

    def record_of_grant(self) -> records.IntentGranted:
        return records.IntentGranted(
            *self.asking.logged(self.rights.rule),
            lease=self.id,
            ttl=self.rights.ttl,
            rights=as_logged(self.listing),
            labels=sorted(self.rights.labels),
            approval=self.admitted.request,
            in_mandate=self.admitted.in_mandate,
            trace=self.asking.trace,
            held=self.asking.held_call,
        )
