"""Takes steps in asyncio or trio."""

import contextlib
import select
from typing import TypeVar

import anyio

from intentcage.client.wire import Shield, Steps

T = TypeVar("T")

_SHIELDED_SECONDS = 2.0


async def drive(steps: Steps[T], shield: Shield = Shield.WHOLE) -> T:
    with contextlib.closing(steps), anyio.CancelScope(shield=shield is not Shield.NONE) as scope:
        try:
            ready = next(steps)
            while True:
                brief = shield is Shield.AT_FIRST and scope.shield
                with anyio.move_on_after(_SHIELDED_SECONDS if brief else ready.seconds) as patience:
                    await (anyio.wait_readable if ready.event == select.POLLIN else anyio.wait_writable)(ready.fd)
                if brief and patience.cancelled_caught:
                    scope.shield = False
                else:
                    ready = steps.send(not patience.cancelled_caught)
        except StopIteration as finished:
            value: T = finished.value
    return value
