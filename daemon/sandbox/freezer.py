"""Freezes and thaws one sandbox. A command can neither catch that nor undo it."""

import contextlib
from collections.abc import AsyncIterator, Callable

import trio

from intentcage.daemon.life import Life
from intentcage.daemon.sandbox.backend import Backend


class Freezer:
    """Leases and timeouts run on while a sandbox is frozen, and its commands can be killed.

    A sandbox that could be left half frozen is ended.
    """

    def __init__(self, life: Life, backend: Backend) -> None:
        self._life = life
        self._backend = backend
        self._turn = trio.StrictFIFOLock()
        self.frozen = False
        self.owner_may_thaw = True

    async def freeze(self, reason: str, by_owner: bool = False) -> None:
        """Waits for a command that is starting, so never call it inside `life.working()`."""
        self._life.frozen_for = reason
        self.owner_may_thaw = self.owner_may_thaw and by_owner
        async with self._turn:
            if not self.frozen:
                async with self._life.working():
                    with self._life.failing_closed():
                        await self._backend.freeze()
                    self.frozen = True

    @contextlib.asynccontextmanager
    async def pausing(self, has_processes: Callable[[], bool]) -> AsyncIterator[None]:
        """Meanwhile no command runs or starts. None of them notices."""
        async with self._turn, self._life.working():
            if self.frozen or not has_processes():
                yield
                return
            with self._life.failing_closed():
                await self._backend.freeze()
            try:
                yield
            finally:
                with trio.CancelScope(shield=True), self._life.failing_closed():
                    await self._backend.thaw()

    async def thaw(self) -> None:
        self._life.frozen_for = None
        self.owner_may_thaw = True
        async with self._turn:
            if self.frozen and not self._life.ending:
                with self._life.failing_closed():
                    await self._backend.thaw()
                self.frozen = False
