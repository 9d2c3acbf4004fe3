"""The daemon's side of its channels to the launchers and to the processes that fork from them."""

import contextlib
import os
import pickle
import socket
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import trio

from intentcage.daemon.linux.process import warm
from intentcage.kernel import processes
from intentcage.kernel.async_channel import AsyncChannel
from intentcage.protocol.errors import IntentcageError


class Gone(IntentcageError):
    """The process at the other end has died or is talking nonsense."""


class Child:
    """A PID 1, a broker, a relay or a job."""

    def __init__(self, link: AsyncChannel, name: str, pid: int, handle: int) -> None:
        self._link = link
        self._name = name
        self.pid = pid
        self.handle = handle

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

    def let_go(self) -> None:
        """Of one that exits by itself."""
        self._link.close()
        os.close(self.handle)

    async def aclose(self) -> None:
        self.kill()
        self._link.close()
        with trio.CancelScope(shield=True):
            await trio.lowlevel.wait_readable(self.handle)
        os.close(self.handle)


class _Process:
    """One launcher. It is started when it is first needed, and again if it has died."""

    def __init__(self, module: str, started: warm.Started | None = None) -> None:
        self._module = module
        self._turn = trio.Lock()
        self._running = (started[0], AsyncChannel(started[1])) if started else None

    async def fork(self, role: bytes, name: str) -> Child:
        with trio.CancelScope(shield=True):
            async with self._turn:
                if self._running:
                    with contextlib.suppress(EOFError):
                        return await _fork(self._running[1], role, name)
                self.close()
                process, connection = warm.start(self._module)
                self._running = process, AsyncChannel(connection)
                try:
                    return await _fork(self._running[1], role, name)
                except EOFError:
                    raise Gone(f"could not start {name}: its launcher has died") from None
        raise AssertionError("a shielded scope is never cancelled")

    def close(self) -> None:
        if self._running:
            (process, link) = self._running
            self._running = None
            link.close()
            process.kill()
            process.wait()


async def _fork(link: AsyncChannel, role: bytes, name: str) -> Child:
    ours, theirs = socket.socketpair()
    with ours, theirs:
        await link.send(role, [theirs.fileno()])
        answer, fds = await link.receive(descriptors=True)
        if not fds:
            where = " in a new PID namespace" if role == warm.INIT else ""
            raise IntentcageError(f"could not start {name}{where}: {answer.decode()}")
        return Child(AsyncChannel(socket.socket(fileno=ours.detach())), name, int(answer), fds[0])


class Launcher:
    def __init__(self, started: warm.Started) -> None:
        self._of_sandboxes = _Process(warm.LAUNCHER, started)
        self._of_relays = _Process(warm.RELAY_LAUNCHER)

    async def fork(self, role: bytes, name: str) -> Child:
        return await (self._of_relays if role == warm.RELAY else self._of_sandboxes).fork(role, name)

    def close(self) -> None:
        self._of_sandboxes.close()
        self._of_relays.close()
