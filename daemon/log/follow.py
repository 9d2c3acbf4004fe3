"""Keeps the newest records for one follower of the log, who may be slow."""

import collections
from collections.abc import Callable
from typing import Any

import msgspec
import trio

from intentcage.protocol.oversight import Followed

BUFFER_BYTES = 4 << 20
REPLY_BYTES = 128 << 10  # decoding a reply holds up the daemon

_DECODER = msgspec.json.Decoder(dict[str, Any])


class Follower:
    def __init__(self, wanted: Callable[[str | None, int], bool]) -> None:
        self.wanted = wanted
        self.missed = 0
        self._batches: collections.deque[tuple[list[bytes], int]] = collections.deque()
        self._size = self._told = 0
        self._waiting = trio.lowlevel.ParkingLot()

    def add(self, lines: list[bytes], size: int) -> None:
        """The oldest give way, so what a reply says was dropped came just before its records."""
        self._size += size
        while self._batches and self._size > BUFFER_BYTES:
            self.missed += len(self._take())
        self._batches.append((lines, size))
        self._waiting.unpark_all()

    def _take(self) -> list[bytes]:
        lines, size = self._batches.popleft()
        self._size -= size
        return lines

    async def next(self) -> Followed:
        """Waits for at least one record. If it is cancelled, none is lost."""
        await trio.lowlevel.checkpoint()
        while not self._batches:
            await self._waiting.park()
        lines = []
        enough = self._size - REPLY_BYTES
        while self._batches and self._size > enough:
            lines += self._take()
        dropped = self.missed - self._told
        self._told = self.missed
        return Followed(list(map(_DECODER.decode, lines)), dropped)
