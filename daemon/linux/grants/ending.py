"""Takes back the mounts and descriptors of one sandbox's leases. Those that end together share one pass."""

import collections
import contextlib
import threading
import time

import trio

from intentcage.daemon.life import Life
from intentcage.daemon.linux.grants.holders import maps
from intentcage.daemon.linux.grants.holdings import LeaseHolding
from intentcage.daemon.linux.grants.sever import Claim, Severing, grip_of, holds
from intentcage.daemon.linux.grants.tracing import Stopper, Tracing
from intentcage.daemon.threads import in_own_thread
from intentcage.protocol.errors import IntentcageError

_BROKER_SECONDS = 0.02
_FEW = 4  # of more endings than that, the holders are stopped before the loop gets busy with the broker
_MOST_LOOKED_AT = 16  # of more threads than that, all are stopped first, and looked at afterwards


class Unconfirmed(IntentcageError):
    """The kernel would not confirm. Nothing is left but to end the sandbox."""

    def __init__(self, cause: str = "the kernel would not confirm the end of a lease") -> None:
        super().__init__(cause)


class Ending(Claim):
    """One lease on its way out."""

    def __init__(self, lease: LeaseHolding) -> None:
        super().__init__(lease.covers, lease.attached, lease.handed.streams if lease.handed else ())
        self.command = lease.command
        self.handed = lease.handed
        self.broker_has_let_go = threading.Event()
        self.holders_stopped = trio.Event()
        self.sealed = trio.Event()
        self.problem: Exception | None = None


class Ender:
    """A thread works off the endings in batches. Whoever holds a lease that arrives meanwhile is stopped at once."""

    def __init__(self, life: Life, tracing: Tracing) -> None:
        self._life = life
        self._tracing = tracing
        self._token = trio.lowlevel.current_trio_token()
        self._arrived = collections.deque[Ending]()
        self._waiting: list[Ending] = []  # their holders are stopped
        self._stopped: list[Ending] = []  # the loop has not heard of that yet
        self._reserved: set[int] = set()  # those holders' threads
        self._unsealed: set[Ending] = set()
        self._working = False

    def is_held(self, lease: LeaseHolding) -> bool:
        """In a thread of its own."""
        grip = grip_of([Claim(lease.covers, lease.attached)])
        with self._tracing.turn:
            return any(holds(each, grip) or maps(each.pid, grip) for each in self._tracing.processes(lease.covers))

    def begin(self, lease: LeaseHolding) -> Ending:
        ending = Ending(lease)
        self._unsealed.add(ending)
        self._arrived.append(ending)
        if len(self._unsealed) <= _FEW:
            ending.holders_stopped.set()
        if not self._working:
            self._working = True
            self._life.start_soon(self._work)
        return ending

    async def _work(self) -> None:
        try:
            while self._arrived:
                await in_own_thread(self._work_off)
        except Exception as problem:
            self._arrived.clear()
            self._waiting = []
            for ending in list(self._unsealed):
                ending.problem = problem
                self._tell(ending)
        finally:
            self._working = False

    def _tell(self, ending: Claim) -> None:
        if isinstance(ending, Ending):
            self._unsealed.discard(ending)
            ending.holders_stopped.set()
            ending.sealed.set()

    def _on_sealed(self, ending: Claim) -> None:
        self._token.run_sync_soon(self._tell, ending)

    def _take_arrived(self) -> list[Ending]:
        return [self._arrived.popleft() for _ in range(len(self._arrived))]

    def _stop_holders(self, stopper: Stopper, endings: list[Ending]) -> None:
        self._seize_holders(stopper, endings)
        self._stopped += endings
        if not self._arrived:  # the loop would take the GIL from us while there is more to stop
            stopped, self._stopped = self._stopped, []
            self._token.run_sync_soon(lambda: [ending.holders_stopped.set() for ending in stopped])

    def _seize_holders(self, stopper: Stopper, endings: list[Ending]) -> None:
        if self._tracing.cgroup.frozen or not (endings := [each for each in endings if each.attached or each.streams]):
            return
        commands = {each.command for each in endings}

        def covers(command: str) -> bool:
            return None in commands or command in commands

        threads = self._tracing.threads(covers)
        if len(threads) <= _MOST_LOOKED_AT:
            grip = grip_of(endings)
            threads = [
                t for process in self._tracing.processes(covers) if holds(process, grip) for t in process.threads
            ]
        stopper.seize(threads)
        self._reserved.update(threads)

    def _work_off(self) -> None:
        def meanwhile() -> None:
            while self._arrived:
                arrived = self._take_arrived()
                self._waiting += arrived
                self._stop_holders(stopper, arrived)

        with self._tracing.turn, contextlib.ExitStack() as stack:
            stopper = Stopper(self._tracing, stack, meanwhile)
            try:
                while batch := self._waiting + self._take_arrived():
                    self._waiting = []
                    self._end(stopper, batch)
                    if not self._waiting:
                        self._reserved.clear()
                    stopper.release(stopper.tracees.keys() - self._reserved)
            finally:
                stopper.release(stopper.tracees)

    def _wait_for_broker(self, stopper: Stopper, batch: list[Ending], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        for ending in batch:
            while not ending.broker_has_let_go.wait(0.002):
                stopper.meanwhile()
                if time.monotonic() > deadline:
                    return False
        return True

    def _end(self, stopper: Stopper, batch: list[Ending]) -> None:
        # One lease alone is first just sealed: mostly nobody holds it, and then nobody need be disturbed.
        if len(batch) == 1 and not batch[0].handed and batch[0].broker_has_let_go.wait(_BROKER_SECONDS / 4):
            if batch[0].seal():
                self._on_sealed(batch[0])
                return
        self._stop_holders(stopper, batch)
        self._reserved.clear()
        stopper.meanwhile()
        severing = Severing(stopper, batch, self._on_sealed)
        # The seal must wait for a broker that is busy, but holders must not gain by that.
        for seconds, parked in ((_BROKER_SECONDS, False), (_BROKER_SECONDS * 10, True), (float("inf"), True)):
            if self._wait_for_broker(stopper, batch, seconds * len(batch)):
                break
            severing.cut_off(parked=parked)
            stopper.release(stopper.tracees.keys() - self._reserved)
        if handed := [ending.handed for ending in batch if ending.handed]:
            severing.sever_holders()  # first, so that a reader gets an error, and not the end of its input
            for each in handed:
                each.stop()
                stopper.meanwhile()
        if not severing.run():
            raise Unconfirmed
