"""The async client, for asyncio and trio. It has the shape of the blocking one, whose docstrings hold here too."""

import contextlib
import io
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Generator
from typing import Any, Generic, Self, TypeVar, Unpack

import anyio
import anyio.from_thread
import anyio.lowlevel

from intentcage.client import core
from intentcage.client.approver import Choice
from intentcage.client.embedded import StrPath
from intentcage.client.files import FileCalls, Manner
from intentcage.client.options import MAX_OUTPUT, Approve, Argv, CommandOptions, ForkOptions, SandboxOptions
from intentcage.client.stage import StageCalls
from intentcage.client.streams import CHUNK, read_some
from intentcage.client.twins import methods
from intentcage.client.twins.awaiting import drive
from intentcage.client.twins.binding import Awaiting
from intentcage.client.values import Intent, Result
from intentcage.client.wire import Shield, Steps
from intentcage.protocol import oversight as o
from intentcage.protocol.messages import Attach

C = TypeVar("C", bound="_Closing")
AsyncApprove = Callable[[o.Request], Choice | Awaitable[Choice]]


def _on_this_loop(approve: AsyncApprove) -> Approve:
    """A plain function runs in the approver's thread, and a coroutine in the caller's event loop."""
    token = anyio.lowlevel.current_token()

    def put(request: o.Request) -> Choice:
        if isinstance(choice := approve(request), Awaitable):

            async def awaited() -> Choice:
                return await choice

            return anyio.from_thread.run(awaited, token=token)
        return choice

    return put


class _Closing:
    async def aclose(self) -> None:
        raise NotImplementedError

    async def close(self) -> None:
        await self.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


class Opening(Generic[C]):
    """Use it with `async with`, or await it and close what it gives."""

    def __init__(self, make: Callable[[Any], C], steps: Steps[Any], shield: Shield = Shield.WHOLE) -> None:
        self._make = make
        self._steps = steps
        self._shield = shield

    async def __aenter__(self) -> C:
        self._made = self._make(await drive(self._steps, self._shield))
        return self._made

    async def __aexit__(self, *_: object) -> None:
        await self._made.aclose()

    def __await__(self) -> Generator[Any, None, C]:
        opened: Awaitable[C] = self.__aenter__()
        return opened.__await__()


class Reader:
    def __init__(self, source: io.FileIO) -> None:
        self._source = source
        self._buffer = bytearray()
        if not source.closed:
            os.set_blocking(source.fileno(), False)

    async def _fill(self) -> bool:
        while not self._source.closed:
            await anyio.wait_readable(self._source.fileno())
            with contextlib.suppress(BlockingIOError):
                self._buffer += (data := read_some(self._source.fileno()))
                return bool(data)
        return False

    def take(self, size: int | None = None) -> bytes:
        """From what has been read ahead."""
        data = bytes(self._buffer[:size])
        del self._buffer[:size]
        return data

    async def read(self, size: int = -1) -> bytes:
        """Up to `size` bytes as soon as there are any or, without it, all up to the end."""
        while (size < 0 or not self._buffer) and await self._fill():
            pass
        return self.take(None if size < 0 else size)

    async def readline(self) -> bytes:
        searched = 0
        while (end := self._buffer.find(b"\n", searched)) < 0:
            searched = len(self._buffer)
            if not await self._fill():
                return self.take()
        return self.take(end + 1)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        if line := await self.readline():
            return line
        raise StopAsyncIteration


class Writer(_Closing):
    def __init__(self, sink: io.FileIO) -> None:
        self._sink = sink
        os.set_blocking(sink.fileno(), False)

    async def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            await anyio.wait_writable(self._sink.fileno())
            rest = rest[self._sink.write(rest[:CHUNK]) or 0 :]

    async def aclose(self) -> None:
        self._sink.close()


class AsyncFiles(methods.FileMethods, Awaiting):
    pass


class AsyncStage(methods.StageMethods, Awaiting):
    pass


class AsyncLease(methods.LeaseMethods, _Closing, Awaiting):
    async def aclose(self) -> None:
        await self.revoke()


class AsyncCommand(methods.CommandMethods, Awaiting):
    def __init__(self, process: core.CommandCore) -> None:
        super().__init__(process)
        self.leases = [AsyncLease(grant) for grant in process.grants]
        self.stdin = Writer(process.stdin)
        self.stdout = Reader(process.stdout)
        self.stderr = Reader(process.stderr)

    def _read_ahead(self) -> tuple[bytes, bytes]:
        return self.stdout.take(), self.stderr.take()


class AsyncShell(methods.ShellMethods, _Closing, Awaiting):
    async def spawn(self, script: str, **options: Unpack[CommandOptions]) -> AsyncCommand:
        return AsyncCommand(await drive(self._box.spawn(["bash", "-c", script], options, self.name), Shield.AT_FIRST))

    async def run(
        self,
        script: str,
        *,
        input: bytes | str | None = None,
        max_output: int = MAX_OUTPUT,
        **options: Unpack[CommandOptions],
    ) -> Result:
        return await (await self.spawn(script, **options)).communicate(input, max_output)

    async def aclose(self) -> None:
        await drive(self._box.end_shell(self.name))


class AsyncInterpreter(methods.InterpreterMethods, Awaiting):
    pass


class AsyncSandbox(methods.SandboxMethods, _Closing, Awaiting):
    def __init__(self, box: core.SandboxCore) -> None:
        super().__init__(box)
        self.stage = AsyncStage(box.stage) if box.stage else None
        self.files = AsyncFiles(FileCalls(box, Manner()))

    def shell(self, name: str | None = None) -> AsyncShell:
        return AsyncShell(self._box, name or os.urandom(8).hex())

    async def spawn(self, argv: Argv, **options: Unpack[CommandOptions]) -> AsyncCommand:
        return AsyncCommand(await drive(self._box.spawn(argv, options), Shield.AT_FIRST))

    async def run(
        self,
        argv: Argv,
        *,
        input: bytes | str | None = None,
        max_output: int = MAX_OUTPUT,
        **options: Unpack[CommandOptions],
    ) -> Result:
        return await (await self.spawn(argv, **options)).communicate(input, max_output)

    def interpreter(self, name: str = "python") -> AsyncInterpreter:
        return AsyncInterpreter(self._box, name)

    def fork(self, *, approve: AsyncApprove | None = None, **options: Unpack[ForkOptions]) -> "Opening[AsyncSandbox]":
        return Opening(AsyncSandbox, self._box.fork(approve and _on_this_loop(approve), options))

    def declare(self, intent: Intent | str, command: AsyncCommand | None = None) -> Opening[AsyncLease]:
        return Opening(AsyncLease, self._box.declare(intent, command.id if command else None), Shield.AT_FIRST)

    async def aclose(self) -> None:
        await drive(self._box.close())


class AsyncClient(methods.ClientMethods, _Closing, Awaiting):
    @classmethod
    def connect(cls, path: StrPath | None = None) -> Opening[Self]:
        return Opening(cls, core.ClientCore.connect(path))

    @classmethod
    def embedded(cls, rules: StrPath | None = None, log: StrPath | None = None) -> Opening[Self]:
        return Opening(cls, core.ClientCore.embed(rules, log))

    @classmethod
    def found(cls, rules: StrPath | None = None, log: StrPath | None = None) -> Opening[Self]:
        return Opening(cls, core.ClientCore.found(rules, log))

    def sandbox(
        self,
        workspace: StrPath | None = None,
        *,
        approve: AsyncApprove | None = None,
        **options: Unpack[SandboxOptions],
    ) -> Opening[AsyncSandbox]:
        return Opening(AsyncSandbox, self._daemon.sandbox(workspace, approve and _on_this_loop(approve), options))

    def attach(self, name: str, *, approve: AsyncApprove | None = None) -> Opening[AsyncSandbox]:
        return Opening(AsyncSandbox, self._daemon.open(Attach(name), approve and _on_this_loop(approve)))

    async def stage(self, name: str | None = None, *, workspace: StrPath = ".") -> AsyncStage:
        return AsyncStage(await drive(StageCalls.find(self._daemon.connections, name, workspace)))

    async def follow(self, sandbox: str | None = None) -> AsyncIterator[o.Followed]:
        with contextlib.closing(self._daemon.connections.take()) as connection:
            await drive(connection.subscribe(o.Follow(sandbox)))
            while True:
                yield (await drive(connection.reply(o.Followed), Shield.NONE))[0]

    async def aclose(self) -> None:
        await drive(self._daemon.close())
