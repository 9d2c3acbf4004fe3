"""Frames between a runner and its guest, with a command's streams among them. The runner trusts none of the guest's."""

import _queue
import _thread
import contextlib
import os
import select
import struct
from collections.abc import Callable, Iterator

READY, START, DATA, TAKEN, BROKEN, SIGNAL, RESIZE, DNS, FILE, EXIT = range(10)

CHUNK = 1 << 16
LARGEST_FILE = 1 << 22
WINDOW = 4  # chunks of one stream on their way, so that one which nobody reads holds up no other

_HEADER = struct.Struct("<BHI")


def spawn(function: Callable[..., object], *arguments: object) -> None:
    _thread.start_new_thread(function, arguments)


def write_all(fd: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(fd, rest) :]
        except BlockingIOError:
            select.select([], [fd], [])


class Link:
    def __init__(self, fd: int, largest: int) -> None:
        self._fd = fd
        self._largest = largest
        self._sending = _thread.allocate_lock()
        self._credit: dict[int, _queue.SimpleQueue[bool]] = {}
        self._arriving: dict[int, _queue.SimpleQueue[bytes]] = {}
        self._finished = _queue.SimpleQueue[int]()

    def send(self, kind: int, channel: int = 0, data: bytes = b"") -> None:
        with self._sending, contextlib.suppress(ConnectionError):  # whoever reads the frames finds that out
            write_all(self._fd, _HEADER.pack(kind, channel, len(data)) + data)

    def _read(self, size: int) -> bytes:
        parts = []
        while size:
            parts.append(os.read(self._fd, min(size, CHUNK)))
            if not parts[-1]:
                raise EOFError
            size -= len(parts[-1])
        return b"".join(parts)

    def frames(self) -> Iterator[tuple[int, int, bytes]]:
        """Those that are not a stream's, until the other end has gone or talks nonsense."""
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                kind, channel, size = _HEADER.unpack(self._read(_HEADER.size))
                if size > (CHUNK if kind == DATA else self._largest):
                    return
                data = self._read(size)
                if kind not in (DATA, TAKEN, BROKEN):
                    yield kind, channel, data
                elif kind == DATA and channel in self._arriving and self._arriving[channel].qsize() <= WINDOW:
                    self._arriving[channel].put(data)
                elif kind != DATA and channel in self._credit and self._credit[channel].qsize() <= WINDOW:
                    self._credit[channel].put(kind == TAKEN)
                else:
                    return

    def carry_from(self, channel: int, fd: int, *, awaited: bool = False) -> None:
        """It closes `fd` at its end, or when nobody reads at the other end."""
        credit = self._credit[channel] = _queue.SimpleQueue()
        for _ in range(WINDOW):
            credit.put(True)

        def carry() -> None:
            with contextlib.suppress(OSError):  # a terminal ends with EIO
                while credit.get() and (data := os.read(fd, CHUNK)):
                    self.send(DATA, channel, data)
            os.close(fd)
            self.send(DATA, channel)
            if awaited:
                self._finished.put(channel)

        spawn(carry)

    def carry_to(self, channel: int, fd: int, *, awaited: bool = False) -> None:
        arriving = self._arriving[channel] = _queue.SimpleQueue()

        def carry() -> None:
            try:
                while data := arriving.get():
                    write_all(fd, data)
                    self.send(TAKEN, channel)
            except OSError:
                self.send(BROKEN, channel)
            os.close(fd)
            if awaited:
                self._finished.put(channel)

        spawn(carry)

    def wait_for(self, count: int) -> None:
        """Until so many of the streams that are `awaited` have ended."""
        for _ in range(count):
            self._finished.get()

    def break_off(self) -> None:
        for arriving in self._arriving.values():
            arriving.put(b"")
