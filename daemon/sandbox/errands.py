"""Hands a sandbox's errands to a client that has offered to run them. The daemon never sees a key."""

import contextlib
import socket

import trio

from intentcage.protocol.errands import LARGEST_ANSWER, Errand
from intentcage.protocol.errors import IntentcageError

_TAKING_SECONDS = 10
_ANSWER_SECONDS = 15


class Errands:
    def __init__(self, *, expected: bool = False) -> None:
        self.expected = expected  # whether a client should offer
        self.runners: set[object] = set()  # the connections that have
        self._send, self._receive = trio.open_memory_channel[tuple[Errand, socket.socket]](0)

    def close(self) -> None:
        self._send.close()

    async def take(self) -> tuple[Errand, socket.socket]:
        try:
            return await self._receive.receive()
        except trio.EndOfChannel:
            raise IntentcageError("the sandbox has ended") from None

    async def start(self, errand: Errand) -> socket.socket | None:
        """Our end of its stream, or None if no client is there."""
        with contextlib.ExitStack() as undo:
            ours, theirs = map(undo.enter_context, socket.socketpair())
            if self.runners:
                with trio.move_on_after(_TAKING_SECONDS), contextlib.suppress(trio.ClosedResourceError):
                    await self._send.send((errand, theirs))
                    undo.pop_all()
                    return ours
        return None

    async def answer_to(self, errand: Errand) -> str | None:
        """For one that has only an answer."""
        if (ours := await self.start(errand)) is None:
            return None
        answer = b""
        stream = trio.socket.from_stdlib_socket(ours)
        with stream, trio.move_on_after(_ANSWER_SECONDS), contextlib.suppress(OSError):
            while len(answer) <= LARGEST_ANSWER and (piece := await stream.recv(LARGEST_ANSWER)):
                answer += piece
            return answer.decode("latin-1")
        return ""
