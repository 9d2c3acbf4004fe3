"""Keeps blank sandboxes ready for the next ones, for a while after each."""

import contextlib
from typing import NamedTuple

import trio

from intentcage.daemon.linux.blank import BlankSandbox, Shape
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
    def __init__(self, nursery: trio.Nursery, shared: Shared, wanted: int, *, unspared: int) -> None:
        """The first `unspared` sandboxes leave none behind: many an embedded daemon makes only one."""
        self._nursery = nursery
        self._shared = shared
        self._wanted = wanted
        self._unspared = unspared
        self._ready: dict[Spare, trio.CancelScope] = {}  # each with what keeps it
        self._turn = trio.StrictFIFOLock()
        self._filling = trio.CancelScope()

    async def take(self, in_force: InForce) -> Spare | None:
        """With none ready it waits for one that is being made, since that one is further on than a new one would be."""
        async with contextlib.nullcontext() if self._ready else self._turn:
            self._filling.cancel()
            for spare, keeping in list(self._ready.items()):
                keeping.cancel()
                if spare.blank.serves(in_force):
                    del self._ready[spare]
                    return spare
        return None

    def renew(self, in_force: InForce, groups: int, shape: Shape) -> None:
        """The next sandbox will likely have the same rules and shape, and as many groups."""
        self._unspared -= 1
        if self._unspared < 0:
            self._filling.cancel()
            self._filling = trio.CancelScope()
            self._nursery.start_soon(self._fill, self._filling, in_force, groups, shape)

    async def _fill(self, filling: trio.CancelScope, in_force: InForce, groups: int, shape: Shape) -> None:
        with filling:
            await trio.sleep(_AFTER_SECONDS)
            while True:
                async with self._turn:
                    if len(self._ready) >= self._wanted or not (
                        spare := await _make(self._shared, in_force, groups, shape)
                    ):
                        break
                    self._ready[spare] = trio.CancelScope()
                    self._nursery.start_soon(self._keep, spare)
            if self._ready:
                await self._shared.launcher.fork_ahead()

    async def _keep(self, spare: Spare) -> None:
        try:
            with self._ready.get(spare) or trio.CancelScope(deadline=0):
                await trio.sleep(KEPT_SECONDS)
        finally:
            if self._ready.pop(spare, None):
                with trio.CancelScope(shield=True), contextlib.suppress(OSError), spare.reservation:
                    await spare.blank.aclose()


async def _make(shared: Shared, in_force: InForce, groups: int, shape: Shape) -> Spare | None:
    """If this fails, the next sandbox makes its own, and says why that fails."""
    with trio.CancelScope(shield=True), contextlib.suppress(Exception), contextlib.ExitStack() as stack:
        blank = await BlankSandbox.make(shared, in_force, ids.usual(ids.reserve(stack), groups), shape)
        return Spare(stack.pop_all(), blank)
    return None
