"""Ends a sandbox whose lifetime is over."""

import math

import trio

from intentcage.daemon.life import Life
from intentcage.daemon.sandbox.backend import Backend
from intentcage.kernel import clock
from intentcage.protocol.units import format_duration


class Expiry:
    def __init__(self, life: Life, backend: Backend, seconds: float | None) -> None:
        self._life = life
        self._backend = backend
        self._seconds = seconds or math.inf
        self._since = clock.now()
        self._waiting = trio.CancelScope()

    async def renew(self, seconds: float) -> None:
        """From now."""
        if self._backend.machine:
            async with self._life.working():
                await self._backend.machine.end_after(seconds)
        self._seconds, self._since = seconds, clock.now()
        self._waiting.cancel()

    def hold_to(self, most: float) -> None:
        if 0 < most < self._seconds:
            self._seconds = most
            self._waiting.cancel()

    async def run(self) -> None:
        while (left := self._since + self._seconds - clock.now()) > 0:
            with trio.move_on_after(left) as self._waiting:
                await trio.sleep_forever()
        if self._backend.machine:
            self._backend.machine.discard()
        self._life.end(f"its lifetime of {format_duration(round(self._seconds, 1))} is over")
