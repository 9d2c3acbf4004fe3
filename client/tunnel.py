"""Many connections to a daemon over one stream of bytes, such as ssh's. Each end of the stream has a `Tunnel`."""

import contextlib
import itertools
import queue
import socket
import struct
import threading
from collections.abc import Callable

from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.framing import frame

_HEAD = struct.Struct("<II")  # a connection's number, and how many bytes follow. With none, it has closed
_OPENED = 2**32 - 1
_PIECE = 1 << 18
_MOST_WAITING = 4096  # pieces, for one connection whose reader has stopped. Then it is closed


class Tunnel:
    """The near end calls `dial`. The far end is given `connect`, which it calls once for each of those."""

    def __init__(self, send: Callable[[bytes], object], connect: Callable[[], socket.socket] | None = None) -> None:
        self._send_raw = send
        self._connect = connect
        self._sending = threading.Lock()
        self._numbers = itertools.count()
        self._open: dict[int, tuple[socket.socket, queue.SimpleQueue[bytes]]] = {}
        self._arrived = bytearray()
        self._closed = False

    def dial(self) -> socket.socket:
        theirs, ours = socket.socketpair()
        number = next(self._numbers)
        self._carry(number, ours, announce=True)
        if self._closed:
            self._drop(number)
        return theirs

    def feed(self, data: bytes) -> None:
        """What has come from the other end. It never waits for a connection's reader."""
        self._arrived += data
        while len(self._arrived) >= _HEAD.size:
            number, size = _HEAD.unpack_from(self._arrived)
            if _PIECE < size < _OPENED:
                raise IntentcageError("the other end of the tunnel does not speak our protocol")
            end = _HEAD.size + (0 if size == _OPENED else size)
            if len(self._arrived) < end:
                return
            piece = bytes(self._arrived[_HEAD.size : end])
            del self._arrived[:end]
            if size == _OPENED:
                self._accept(number)
            elif found := self._open.get(number):
                found[1].put(piece)
                if found[1].qsize() > _MOST_WAITING:
                    self._drop(number)

    def close(self) -> None:
        self._closed = True
        for number in list(self._open):
            self._drop(number)

    def _send(self, number: int, data: bytes, size: int | None = None) -> None:
        with self._sending:
            self._send_raw(_HEAD.pack(number, len(data) if size is None else size) + data)

    def _accept(self, number: int) -> None:
        try:
            if self._connect:
                self._carry(number, self._connect(), announce=False)
        except IntentcageError as problem:
            self._send(number, frame(problem.reply()))
            self._send(number, b"")

    def _drop(self, number: int) -> None:
        if found := self._open.pop(number, None):
            with contextlib.suppress(OSError):
                found[0].shutdown(socket.SHUT_RDWR)
            found[1].put(b"")

    def _carry(self, number: int, connection: socket.socket, *, announce: bool) -> None:
        waiting = queue.SimpleQueue[bytes]()
        self._open[number] = connection, waiting

        def outwards() -> None:
            with contextlib.suppress(OSError, IntentcageError):
                if announce:
                    self._send(number, b"", _OPENED)
                with contextlib.suppress(OSError):
                    while data := connection.recv(_PIECE):
                        self._send(number, data)
                self._send(number, b"")
            self._drop(number)

        def inwards() -> None:
            with connection:
                with contextlib.suppress(OSError):
                    while data := waiting.get():
                        connection.sendall(data, socket.MSG_NOSIGNAL)
                self._drop(number)
                reader.join()

        (reader := threading.Thread(target=outwards, daemon=True)).start()
        threading.Thread(target=inwards, daemon=True).start()
