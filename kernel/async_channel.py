"""The channel of `channel`, for trio. Both ways raise EOFError once the other end has gone."""

import contextlib
import socket
from collections.abc import Awaitable, Callable, Sequence

import trio

from intentcage.kernel.channel import CONTROL_BYTES, HEADER, Control, close_each, control_for, descriptors_in

LARGEST_MESSAGE = 1 << 25

Wait = Callable[[], Awaitable[object]]


class AsyncChannel:
    """It works on the bare socket: each turn of trio's loop costs more than the message does."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._socket = connection
        self._sending = trio.Lock()

    async def send(
        self, payload: bytes, fds: Sequence[int] = (), bound: Callable[[Wait], Awaitable[object]] = lambda wait: wait()
    ) -> None:
        """If the other end takes nothing, the wait for room goes through `bound`."""
        rest = memoryview(HEADER.pack(len(payload)) + payload)
        control = control_for(fds)
        try:
            self._sending.acquire_nowait()
        except trio.WouldBlock:
            await self._sending.acquire()
        try:
            while rest:
                try:
                    rest = rest[self._socket.sendmsg([rest], control, socket.MSG_NOSIGNAL) :]
                    control = []
                except BlockingIOError:
                    with trio.CancelScope(shield=True):  # half a message would spoil all later ones
                        await bound(lambda: trio.lowlevel.wait_writable(self._socket))
        except (OSError, trio.ClosedResourceError):
            raise EOFError from None
        finally:
            self._sending.release()

    async def wait_readable(self) -> None:
        if self._socket.fileno() >= 0:
            await trio.lowlevel.wait_readable(self._socket)

    async def receive(self, *, descriptors: bool) -> tuple[bytes, list[int]]:
        """EMFILE loses one message, and leaves the channel fit for the next."""
        if self._socket.fileno() < 0:
            raise EOFError
        control: Control = []
        try:
            await trio.lowlevel.wait_readable(self._socket)
            room = CONTROL_BYTES if descriptors else 0
            header, control, flags, _ = self._socket.recvmsg(HEADER.size, room, socket.MSG_CMSG_CLOEXEC)
            if flags & socket.MSG_CTRUNC and not descriptors:
                raise EOFError
            if len(header) < HEADER.size or (size := HEADER.unpack(header)[0]) > LARGEST_MESSAGE:
                raise EOFError
            payload = bytearray()
            while len(payload) < size:
                try:
                    piece = self._socket.recv(size - len(payload))
                except BlockingIOError:
                    await trio.lowlevel.wait_readable(self._socket)
                    continue
                if not piece:
                    raise EOFError
                payload += piece
        except BaseException as problem:
            close_each(descriptors_in(control, 0))
            if isinstance(problem, OSError | trio.ClosedResourceError):
                raise EOFError from None
            raise
        return bytes(payload), descriptors_in(control, flags)

    def close(self) -> None:
        with contextlib.suppress(OSError), self._socket:
            if self._socket.fileno() >= 0:
                trio.lowlevel.notify_closing(self._socket)
