"""The daemon's side of its channels to the launcher and to the processes that fork from it."""

import contextlib
import os
import pickle
import socket
import subprocess
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import trio

from intentcage.daemon import warm
from intentcage.kernel import processes
from intentcage.kernel.async_channel import AsyncChannel
from intentcage.protocol.errors import IntentcageError


class Gone(IntentcageError):
    """The process at the other end has died or is talking nonsense."""


class Child:
    """A PID 1, a broker or a relay."""

    def __init__(self, link: AsyncChannel, name: str, pid: int, handle: int) -> None:
        self._link, self._name, self.pid, self.handle = link, name, pid, handle

    @contextlib.contextmanager
    def _alive(self) -> Iterator[None]:
        try:
            yield
        except EOFError:
            raise Gone(f"{self._name} has died") from None
        except (msgspec.DecodeError, UnicodeError) as problem:
            raise Gone(f"{self._name} sent a malformed report: {problem}") from None

    async def send(self, order: object, fds: Sequence[int] = ()) -> None:
        with self._alive():
            await self._link.send(pickle.dumps(order), fds)

    async def receive(
        self, decoder: "msgspec.msgpack.Decoder[Any]", *, descriptors: bool = False
    ) -> tuple[Any, list[int]]:
        with self._alive():
            payload, fds = await self._link.receive(descriptors=descriptors)
            return decoder.decode(payload), fds

    async def acknowledged(self) -> None:
        with self._alive():
            await self._link.receive(descriptors=False)

    def kill(self) -> None:
        processes.send_signal(self.handle)

    async def aclose(self) -> None:
        self.kill()
        self._link.close()
        with trio.CancelScope(shield=True):
            await trio.lowlevel.wait_readable(self.handle)
        os.close(self.handle)


class Launcher:
    def __init__(self, started: tuple["subprocess.Popen[bytes]", socket.socket]) -> None:
        self._process, self._link = started[0], AsyncChannel(started[1])
        self._turn = trio.Lock()

    async def fork(self, role: bytes, name: str) -> Child:
        with trio.CancelScope(shield=True):
            async with self._turn:
                try:
                    return await self._fork(role, name)
                except EOFError:
                    self.close()
                    self._process, connection = warm.start()
                    self._link = AsyncChannel(connection)
                    return await self._fork(role, name)
        raise AssertionError("a shielded scope is never cancelled")

    async def _fork(self, role: bytes, name: str) -> Child:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            await self._link.send(role, [theirs.fileno()])
            answer, fds = await self._link.receive(descriptors=True)
            if not fds:
                raise IntentcageError(f"could not start {name} in a new PID namespace: {answer.decode()}")
            return Child(AsyncChannel(socket.socket(fileno=ours.detach())), name, int(answer), fds[0])

    def close(self) -> None:
        self._link.close()
        self._process.kill()
        self._process.wait()
