"""Length-prefixed messages with descriptors, between our own processes: SCM_RIGHTS in unix(7)."""

import array
import errno
import os
import socket
import struct
import threading
from collections.abc import Sequence

from intentcage.kernel.libc import error

MOST_DESCRIPTORS = 253
HEADER = struct.Struct("I")
CONTROL_BYTES = socket.CMSG_SPACE(4 * MOST_DESCRIPTORS)

Control = list[tuple[int, int, bytes]]


def control_for(fds: Sequence[int]) -> Control:
    return [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds).tobytes())] if fds else []


def descriptors_in(control: Control, flags: int) -> list[int]:
    """The descriptors of one recvmsg. If the kernel had to drop some, the rest are closed and EMFILE is raised."""
    fds = [fd for _, kind, data in control if kind == socket.SCM_RIGHTS for fd in array.array("i", data)]
    if flags & socket.MSG_CTRUNC:
        close_each(fds)
        raise error(errno.EMFILE)
    return fds


def close_each(fds: Sequence[int]) -> None:
    for fd in fds:
        os.close(fd)


class Channel:
    """A blocking channel. Any thread may send; one may receive."""

    def __init__(self, fd: int) -> None:
        self.socket = socket.socket(fileno=fd)
        self._sending = threading.Lock()

    def send(self, payload: bytes, fds: Sequence[int] = ()) -> None:
        frame = HEADER.pack(len(payload)) + payload
        with self._sending:
            sent = self.socket.sendmsg([frame], control_for(fds))
            if sent < len(frame):
                self.socket.sendall(frame[sent:])

    def receive(self) -> tuple[bytes, list[int]]:
        header, control, flags, _ = self.socket.recvmsg(HEADER.size, CONTROL_BYTES, socket.MSG_CMSG_CLOEXEC)
        fds = descriptors_in(control, flags)
        if len(header) < HEADER.size:
            raise EOFError
        (size,) = HEADER.unpack(header)
        payload = b""
        while len(payload) < size:
            piece = self.socket.recv(size - len(payload))
            if not piece:
                raise EOFError
            payload += piece
        return payload, fds
