"""Ends the sandbox if the daemon does not end a lease on time. Only the daemon can take back an open file."""

import threading
import time
from collections.abc import Callable

from intentcage.broker.messages import Overdue
from intentcage.broker.state import BrokerState, LiveLease
from intentcage.kernel import clock, processes

# Looks are counted and not seconds, so that the daemon has its time also after the machine has slept.
_LOOK_SECONDS = 0.25
_LOOKS_UNTIL_STOPPED = 4
_LOOKS_UNTIL_OVER = 240


class OverdueWatch:
    """It takes no lock of the sandbox's: a handler may be waiting with that for the very daemon that hangs."""

    def __init__(self, sandbox: BrokerState, init: int, start_thread: Callable[[Callable[[], None]], object]) -> None:
        self._sandbox = sandbox
        self._init = init
        self._start_thread = start_thread
        self._turn = threading.Lock()
        self._leases: dict[str, LiveLease] = {}
        self._late: dict[str, int] = {}
        self._watching = False

    def add(self, lease: LiveLease) -> None:
        with self._turn:
            self._leases[lease.id] = lease
            if not self._watching:
                self._watching = True
                self._start_thread(self._watch)

    def forget(self, id: str) -> None:
        with self._turn:
            self._leases.pop(id, None)
            self._late.pop(id, None)

    def _overdue(self) -> LiveLease | None:
        now = clock.now()
        for id, lease in self._leases.items():
            gave_something = lease.used or lease.descriptor is not None or lease.rights.reach
            if now > lease.due and gave_something and self._sandbox.commands:
                self._late[id] = self._late.get(id, 0) + 1
                if self._late[id] >= (_LOOKS_UNTIL_STOPPED if id in self._sandbox.leases else _LOOKS_UNTIL_OVER):
                    return lease
        return None

    def _watch(self) -> None:
        while True:
            time.sleep(_LOOK_SECONDS)
            with self._turn:
                if not self._leases:
                    self._watching = False
                    return
                lease = self._overdue()
            if lease:
                break
        # The report goes first if there is room for it, so that the daemon learns why before it sees the death.
        told = threading.Thread(target=self._sandbox.link.send, args=[Overdue(lease.rights.intent)], daemon=True)
        told.start()
        told.join(_LOOK_SECONDS)
        processes.send_signal(self._init)
