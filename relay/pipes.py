"""Moves bytes between sockets. Nothing is read until the other side has taken what came before."""

import contextlib
import fcntl
import os
import socket
import struct
from collections.abc import Callable

import trio

CHUNK = 1 << 16
LARGE_CHUNK = 3 << 17

_SPLICED = 1 << 20
_SPLICE = os.SPLICE_F_MOVE | os.SPLICE_F_NONBLOCK


class Meter:
    def __init__(self) -> None:
        self.sent = 0
        self.received = 0


class Plain(trio.abc.HalfCloseableStream):
    """A socket as a stream. Its owner closes it."""

    def __init__(self, connection: socket.socket, unread: bytes = b"", meter: Meter | None = None) -> None:
        connection.setblocking(False)
        self.socket = connection
        self.unread = unread
        self.meter = meter or Meter()

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        if self.unread:
            data = self.unread[:max_bytes]
            self.unread = self.unread[max_bytes or len(self.unread) :]
            return data
        while True:
            await trio.lowlevel.wait_readable(self.socket)
            with contextlib.suppress(BlockingIOError):
                data = self.socket.recv(max_bytes or LARGE_CHUNK)
                self.meter.received += len(data)
                return data

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            await trio.lowlevel.checkpoint_if_cancelled()
            try:
                rest = rest[(sent := self.socket.send(rest, socket.MSG_NOSIGNAL)) :]
                self.meter.sent += sent
            except BlockingIOError:
                await trio.lowlevel.wait_writable(self.socket)

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.wait_writable(self.socket)

    async def send_eof(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)

    async def aclose(self) -> None:
        await self.send_eof()


def reset_on_close(connection: socket.socket, reset: bool) -> None:
    """A stream that was cut off must not look as if it had ended, and what waits in it must not be sent."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", reset, 0))


async def splice(
    source: Plain, sink: Plain, size: int | None = None, spend: Callable[[int], None] | None = None
) -> None:
    """Pass on `size` bytes, or all, inside the kernel."""
    reading, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    try:
        with contextlib.suppress(OSError):  # the user's share of large pipes is used up
            fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, _SPLICED)
        while size != 0:
            await trio.lowlevel.wait_readable(source.socket)
            try:
                held = os.splice(source.socket.fileno(), writing, min(size or _SPLICED, _SPLICED), flags=_SPLICE)
            except BlockingIOError:
                continue
            if not held:
                if size:
                    raise ConnectionResetError
                return
            size = size and size - held
            source.meter.received += held
            if spend:
                spend(held)
            while held:
                try:
                    held -= (sent := os.splice(reading, sink.socket.fileno(), held, flags=_SPLICE))
                    sink.meter.sent += sent
                except BlockingIOError:
                    await trio.lowlevel.wait_writable(sink.socket)
    finally:
        os.close(reading)
        os.close(writing)


async def copy(
    source: trio.abc.Stream,
    sink: trio.abc.Stream,
    spend: Callable[[int], None] | None = None,
    watch: Callable[[bytes], bool] | None = None,
) -> None:
    """Until the source ends. `watch` sees each piece first, for as long as it returns True."""
    while data := await source.receive_some(CHUNK):
        if watch and not watch(bytes(data)):
            watch = None
        if spend:
            spend(len(data))
        await sink.send_all(data)
        if (
            len(data) == CHUNK
            and not watch
            and isinstance(source, Plain)
            and isinstance(sink, Plain)
            and not source.unread
        ):
            await splice(source, sink, None, spend)
            break
    await (sink.send_eof() if isinstance(sink, Plain) else sink.aclose())


async def join(
    inside: trio.abc.Stream,
    outside: trio.abc.Stream,
    spend: Callable[[int], None],
    watch: Callable[[bytes], bool] | None = None,
) -> None:
    async with trio.open_nursery() as nursery:
        nursery.start_soon(copy, outside, inside)
        await copy(inside, outside, spend, watch)
