"""Keeps one descriptor back, so that a daemon with no other can still tell a caller why it is not served."""

import contextlib
import os

import trio

from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.framing import frame

_CALL_SECONDS = 0.5


class Reserve:
    def __init__(self) -> None:
        self._fd: int | None = os.eventfd(0)

    async def turn_away(self, listener: trio.socket.SocketType, problem: OSError) -> None:
        """Or the caller would wait in the queue, perhaps for the very descriptors that its own sandbox holds."""
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None
        with trio.move_on_after(_CALL_SECONDS):
            try:
                with (await listener.accept())[0] as accepted:
                    await accepted.recv(1 << 16)  # a caller that cannot send its call reads no reply
                    refusal = IntentcageError(f"the daemon cannot take a connection: {problem.strerror}")
                    await accepted.send(frame(refusal.reply()))
            except OSError:
                await trio.sleep_forever()
        with contextlib.suppress(OSError):
            self._fd = os.eventfd(0)
