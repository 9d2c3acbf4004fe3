"""Keeps one blank sandbox ready for the next sandbox, for a while after each."""

import contextlib
from typing import NamedTuple

import trio

from intentcage.daemon.linux.blank import BlankSandbox
from intentcage.daemon.linux.shared import Shared
from intentcage.daemon.linux.tree import ids
from intentcage.daemon.settings import InForce

# Its mounts of the system's folders were copied when it was made, so it must not grow old.
KEPT_SECONDS = 60.0

_AFTER_SECONDS = 0.02  # the new sandbox's first command needs the processors more


class Spare(NamedTuple):
    reservation: contextlib.ExitStack  # of its host id
    blank: BlankSandbox


class Spares:
    def __init__(self, nursery: trio.Nursery, shared: Shared, *, unspared: int) -> None:
        """The first `unspared` sandboxes leave none behind: many an embedded daemon makes only one."""
        self._nursery = nursery
        self._shared = shared
        self._unspared = unspared
        self._spare: Spare | None = None
        self._turn = trio.StrictFIFOLock()
        self._keeping = trio.CancelScope()

    async def take(self, in_force: InForce) -> Spare | None:
        """It waits for one that is being made, since that one is further on than a new one would be."""
        async with self._turn:
            self._keeping.cancel()
            if self._spare and self._spare.blank.serves(in_force):
                spare = self._spare
                self._spare = None
                return spare
        return None

    def renew(self, in_force: InForce, groups: int) -> None:
        """The next sandbox will likely have the same rules, and as many groups."""
        self._unspared -= 1
        if self._unspared < 0:
            self._keeping.cancel()
            self._keeping = trio.CancelScope()
            self._nursery.start_soon(self._keep, self._keeping, in_force, groups)

    async def _keep(self, keeping: trio.CancelScope, in_force: InForce, groups: int) -> None:
        spare = None
        try:
            with keeping:
                await trio.sleep(_AFTER_SECONDS)
                async with self._turn:
                    if spare := await _make(self._shared, in_force, groups):
                        self._spare = spare
                await trio.sleep(KEPT_SECONDS)
        finally:
            if spare and spare is self._spare:
                self._spare = None
                with trio.CancelScope(shield=True), contextlib.suppress(OSError), spare.reservation:
                    await spare.blank.aclose()


async def _make(shared: Shared, in_force: InForce, groups: int) -> Spare | None:
    """If this fails, the next sandbox makes its own, and says why that fails."""
    with trio.CancelScope(shield=True), contextlib.suppress(Exception), contextlib.ExitStack() as stack:
        blank = await BlankSandbox.make(shared, in_force, ids.usual(ids.reserve(stack), groups))
        return Spare(stack.pop_all(), blank)
    return None
