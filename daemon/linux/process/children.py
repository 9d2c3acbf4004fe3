"""The daemon's side of its channels to the launchers and to the processes that fork from them."""

import contextlib
import os
import pickle
import socket
import subprocess
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any

import msgspec
import trio

from intentcage.daemon.linux.process import warm
from intentcage.kernel import processes
from intentcage.kernel.async_channel import AsyncChannel
from intentcage.protocol.errors import IntentcageError

PATIENCE_SECONDS = 30

_LOOK_SECONDS = 1
_STOPPED_LOOKS = 3  # whoever stops one of our processes for longer than that has not just paused it


class Gone(IntentcageError):
    """The process at the other end has died or is talking nonsense."""


async def _lateness(wait: Callable[[], Awaitable[object]], pid: int, seconds: float) -> str | None:
    """Waits for what one of our processes owes us. If that does not come, returns what is wrong with the process."""
    stopped = 0
    for _ in range(round(seconds / _LOOK_SECONDS)):
        with trio.move_on_after(_LOOK_SECONDS):
            await wait()
            return None
        stopped = stopped + 1 if processes.is_stopped(pid) else 0
        if stopped == _STOPPED_LOOKS:
            return "was stopped, and so has been killed"
    return f"did not answer for {seconds:g} seconds, and so has been killed"


class Child:
    """A PID 1, a broker, a relay, a keeper, a tracer or a job. No wait for one is without a bound."""

    def __init__(self, link: AsyncChannel, name: str, pid: int, handle: int) -> None:
        self.pid = pid
        self.handle = handle
        self._link = link
        self.name = name
        self._fate = "has died"

    @contextlib.contextmanager
    def _alive(self) -> Iterator[None]:
        try:
            yield
        except EOFError:
            raise Gone(f"{self.name} {self._fate}") from None
        except (msgspec.DecodeError, UnicodeError) as problem:
            raise Gone(f"{self.name} sent a malformed report: {problem}") from None

    async def send(self, order: object, fds: Sequence[int] = ()) -> None:
        with self._alive():
            await self._link.send(pickle.dumps(order), fds, self._until_writable)

    async def _until_writable(self, wait: Callable[[], Awaitable[object]]) -> None:
        await self._patiently(wait, PATIENCE_SECONDS)

    async def _patiently(self, wait: Callable[[], Awaitable[object]], seconds: float) -> None:
        """`wait` must also return when the process dies."""
        if fate := await _lateness(wait, self.pid, seconds):
            self._fate = fate
            self.kill()
            await wait()

    async def wait_for(self, event: trio.Event, seconds: float = PATIENCE_SECONDS) -> None:
        """For an event that is set when the process answers, or when it dies."""
        if not event.is_set():
            await self._patiently(event.wait, seconds)

    async def until_it_speaks(self, seconds: float = PATIENCE_SECONDS) -> None:
        await self._patiently(self._link.wait_readable, seconds)

    async def hang_up(self, seconds: float) -> None:
        """For one that has work to finish before it exits."""
        self._link.close()
        with trio.CancelScope(shield=True):
            await self._patiently(lambda: trio.lowlevel.wait_readable(self.handle), seconds)
        os.close(self.handle)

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

    def start(self) -> tuple["subprocess.Popen[bytes]", AsyncChannel]:
        if self._running is None:
            process, connection = warm.start(self._module)
            self._running = process, AsyncChannel(connection)
        return self._running

    async def fork(self, role: bytes, name: str, doors: Sequence[int]) -> Child:
        with trio.CancelScope(shield=True):
            async with self._turn:
                if self._running:
                    with contextlib.suppress(EOFError):
                        return await _fork(*self._running, role, name, doors)
                self.close()
                try:
                    return await _fork(*self.start(), role, name, doors)
                except EOFError:
                    raise Gone(f"could not start {name}: its launcher has died, or does not answer") from None
        raise AssertionError("a shielded scope is never cancelled")

    def close(self) -> None:
        if self._running:
            (process, link) = self._running
            self._running = None
            link.close()
            process.kill()
            process.wait()


async def _fork(
    launcher: "subprocess.Popen[bytes]", link: AsyncChannel, role: bytes, name: str, doors: Sequence[int]
) -> Child:
    ours, theirs = socket.socketpair()
    with ours, theirs:
        await link.send(role, [theirs.fileno(), *doors])
        if await _lateness(link.wait_readable, launcher.pid, PATIENCE_SECONDS):
            raise EOFError
        answer, fds = await link.receive(descriptors=True)
        if not fds:
            where = " in a new PID namespace" if role == warm.INIT else ""
            raise IntentcageError(f"could not start {name}{where}: {answer.decode()}")
        return Child(AsyncChannel(socket.socket(fileno=ours.detach())), name, int(answer), fds[0])


class Launcher:
    def __init__(self, started: warm.Started) -> None:
        self._of_sandboxes = _Process(warm.LAUNCHER, started)
        self._of_relays = _Process(warm.RELAY_LAUNCHER)
        self._ahead: dict[bytes, Child] = {}

    async def fork(self, role: bytes, name: str, doors: Sequence[int] = ()) -> Child:
        """The child joins the cgroups of `doors`."""
        if child := self._ahead.pop(role, None):
            if not processes.has_died(child.handle):
                child.name = name
                return child
            child.let_go()
        return await (self._of_relays if role == warm.RELAY else self._of_sandboxes).fork(role, name, doors)

    async def fork_ahead(self) -> None:
        """The processes that the next sandbox will need. They know nothing until they are told their work."""
        with contextlib.suppress(IntentcageError, OSError):
            for role in (warm.JOB, warm.TRACER, warm.KEEPER):
                await trio.lowlevel.checkpoint()
                if role not in self._ahead:
                    child = await self._of_sandboxes.fork(role, "", ())
                    if self._ahead.setdefault(role, child) is not child:
                        child.let_go()

    def expect_relays(self) -> None:
        """Their launcher takes half a second to load, which the first network lease would wait for."""
        self._of_relays.start()

    def close(self) -> None:
        while self._ahead:
            self._ahead.popitem()[1].let_go()
        self._of_sandboxes.close()
        self._of_relays.close()
