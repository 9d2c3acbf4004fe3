"""The broker's side of its channel to the tracer."""

import contextlib
import threading

import msgspec

from intentcage.broker.tracer.messages import FromBroker, ReallyWaits
from intentcage.kernel.channel import Channel


class TracerLink:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._turn = threading.Lock()
        self._waiting: set[int] = set()

    def tell(self, message: FromBroker) -> None:
        """Returns when the tracer has acted on it. If that has died, the daemon ends the sandbox."""
        with self._turn, contextlib.suppress(EOFError, ConnectionError):
            self._channel.send(msgspec.msgpack.encode(message))
            self._channel.receive()

    def really_waits(self, thread: int, syscall: str) -> None:
        self._waiting.add(thread)
        self.tell(ReallyWaits(thread, syscall))

    def received(self, thread: int) -> None:
        if thread in self._waiting:
            self._waiting.discard(thread)
            self.tell(ReallyWaits(thread, None))
