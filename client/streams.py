"""A command's standard streams: reading them as files, and feeding and gathering them without blocking."""

import contextlib
import errno
import fcntl
import io
import os
import select
import struct
import termios
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from intentcage.client.wire import Ready, Steps

T = TypeVar("T")

CHUNK = 1 << 16

Tap = Callable[[bytes], object]


def read_some(fd: int, size: int = CHUNK) -> bytes:
    """A terminal gives EIO where a pipe gives its end."""
    try:
        return os.read(fd, size)
    except OSError as problem:
        if problem.errno != errno.EIO:
            raise
        return b""


class OutputSource(io.FileIO):
    """An output of a command."""

    def readinto(self, buffer: Any) -> int:
        try:
            data = read_some(self.fileno(), len(buffer))
        except BlockingIOError:
            return None  # type: ignore[return-value]  # as RawIOBase has it
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: read_some(self.fileno()), b""))


class Kept:
    """The start of one output. The rest is read and dropped, so that the command never waits for us."""

    def __init__(self, source: io.FileIO, limit: int, already: bytes = b"", tap: Tap | None = None) -> None:
        self.source = source
        self._limit = limit
        self._tap = tap
        self.data = bytearray()
        self.truncated = False
        self._keep(already)
        if not source.closed:
            os.set_blocking(source.fileno(), False)

    def _keep(self, data: bytes) -> None:
        if self._tap:
            self._tap(data)
        room = self._limit - len(self.data)
        self.data += data[:room]
        self.truncated |= len(data) > room

    def take(self, size: int = CHUNK) -> int:
        """Returns how many bytes there were. At the output's end the source is closed."""
        try:
            data = read_some(self.source.fileno(), size)
        except BlockingIOError:
            return 0
        self._keep(data)
        if not data:
            self.source.close()
        return len(data)

    def finish(self) -> None:
        """Take what was written before the command ended. A background process may write on, and must not fail."""
        if self.source.closed:
            return
        left = struct.unpack("i", fcntl.ioctl(self.source, termios.FIONREAD, bytes(4)))[0] + CHUNK
        while left > 0 and (taken := self.take()):
            left -= taken
        if not self.source.closed:
            threading.Thread(target=_discard, args=(os.dup(self.source.fileno()),), daemon=True).start()
            self.source.close()


def _discard(fd: int) -> None:
    os.set_blocking(fd, True)
    while read_some(fd):
        pass
    os.close(fd)


def _feed(sink: io.FileIO, rest: memoryview) -> memoryview:
    try:
        return rest[os.write(sink.fileno(), rest[:CHUNK]) :]
    except BlockingIOError:
        return rest
    except OSError:  # the command does not read its input
        return rest[:0]


def exchange(waiting: Steps[T], sink: io.FileIO, data: bytes, outputs: list[Kept]) -> Steps[T]:
    """Feed the input and gather the outputs, for as long as `waiting` takes."""
    rest = memoryview(data if not sink.closed else b"")
    with select.epoll() as events, contextlib.closing(waiting):
        reading = {kept.source.fileno(): kept for kept in outputs if not kept.source.closed}
        for fd in reading:
            events.register(fd, select.POLLIN)
        if rest:
            os.set_blocking(sink.fileno(), False)
            events.register(sink, select.POLLOUT)
        else:
            sink.close()
        try:
            awaited = next(waiting)
            events.register(awaited.fd, awaited.event)
            while True:
                yield Ready(events.fileno())
                for fd, _ in events.poll(0):
                    if fd == awaited.fd:
                        events.unregister(fd)
                        awaited = waiting.send(True)
                        events.register(awaited.fd, awaited.event)
                    elif fd in reading:
                        events.unregister(fd)  # before it may be closed: epoll keeps what another copy holds open
                        reading[fd].take()
                        if not reading[fd].source.closed:
                            events.register(fd, select.POLLIN)
                    elif not (rest := _feed(sink, rest)):
                        events.unregister(fd)
                        sink.close()
        except StopIteration as finished:
            value: T = finished.value
    sink.close()
    for kept in outputs:
        kept.finish()
    return value
