"""The async client, for asyncio and trio. It has the shape of the blocking one, whose docstrings hold here too."""

import contextlib
import functools
import io
import os
import select
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterable
from typing import Any, Generic, Self, TypeVar, Unpack

import anyio
import anyio.from_thread
import anyio.lowlevel

from intentcage.client import approver, core, history, systems
from intentcage.client.approver import Choice
from intentcage.client.embedded import StrPath
from intentcage.client.files import AsyncFiles, FileCalls, Manner
from intentcage.client.options import MAX_OUTPUT, Approve, Argv, CommandOptions, SandboxOptions
from intentcage.client.stage import AsyncStage, Paths, StageCalls
from intentcage.client.streams import CHUNK, read_some
from intentcage.client.values import Denial, Duration, How, Intent, Result
from intentcage.client.wire import Steps
from intentcage.protocol import messages as m
from intentcage.protocol import oversight as o
from intentcage.protocol.history import Step, Undone
from intentcage.protocol.messages import Attach, CloseSandbox, LeaseEnd, Nothing, Unforeseen
from intentcage.protocol.stage import ListStages, Stages, StageState
from intentcage.protocol.streams import Output
from intentcage.protocol.systems import Image, Images, ListImages, Prepared, Pruned

T = TypeVar("T")
C = TypeVar("C", bound="_Closing")
_SHIELDED_SECONDS = 2.0
AsyncApprove = Callable[[o.Request], Choice | Awaitable[Choice]]


async def _drive(steps: Steps[T], *, shield: bool = True, may_wait: bool = False) -> T:
    """Short calls are shielded: one that was cancelled could leave a command or a lease that nobody knows of.

    One that `may_wait` for a person loses its shield after a while. Cancelling it then withdraws the request.
    """
    with contextlib.closing(steps), anyio.CancelScope(shield=shield) as scope:
        try:
            ready = next(steps)
            while True:
                brief = may_wait and scope.shield
                with anyio.move_on_after(_SHIELDED_SECONDS if brief else ready.seconds) as patience:
                    await (anyio.wait_readable if ready.event == select.POLLIN else anyio.wait_writable)(ready.fd)
                if brief and patience.cancelled_caught:
                    scope.shield = False
                else:
                    ready = steps.send(not patience.cancelled_caught)
        except StopIteration as finished:
            value: T = finished.value
    return value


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

    def __init__(self, make: Callable[[Any], C], steps: Steps[Any], *, may_wait: bool = False) -> None:
        self._make = make
        self._steps = steps
        self._may_wait = may_wait

    async def __aenter__(self) -> C:
        self._made = self._make(await _drive(self._steps, may_wait=self._may_wait))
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


class AsyncLease(core.LeaseFacts, _Closing):
    async def renew(self, ttl: Duration | None = None) -> None:
        await _drive(self._grant.renew(ttl))

    async def revoke(self) -> LeaseEnd | None:
        return await _drive(self._grant.revoke())

    async def undo(self, paths: Paths = None, *, force: bool = False, dry_run: bool = False) -> Undone:
        return await _drive(self._grant.undo(How(paths, force, dry_run)), shield=False)

    async def aclose(self) -> None:
        await self.revoke()


class AsyncCommand:
    def __init__(self, process: core.CommandCore) -> None:
        self._process = process
        self.id = process.id
        self.leases = [AsyncLease(grant) for grant in process.grants]
        self.stdin = Writer(process.stdin)
        self.stdout = Reader(process.stdout)
        self.stderr = Reader(process.stderr)

    async def wait(self, timeout: Duration | None = None) -> Result:
        return (await _drive(self._process.wait(timeout), shield=False)).undone_by(self._undo)

    async def communicate(self, input: bytes | str | None = None, max_output: int = MAX_OUTPUT) -> Result:
        """Cancelling this kills the command."""
        steps = self._process.communicate(input, max_output, (self.stdout.take(), self.stderr.take()))
        return (await _drive(steps, shield=False)).undone_by(self._undo)

    async def _undo(self, how: How) -> Undone:
        return await _drive(self._process.undo(how), shield=False)

    async def kill(self) -> None:
        await self.send_signal(signal.SIGKILL)

    async def send_signal(self, number: int) -> None:
        await _drive(self._process.signal(number))

    async def lease_on_use(self, on: bool) -> Unforeseen:
        return await _drive(self._process.lease_on_use(on))

    async def take_denials(self) -> list[Denial]:
        return await _drive(self._process.take_denials())

    def resize(self, rows: int, columns: int) -> None:
        self._process.resize(rows, columns)


class AsyncShell(_Closing):
    def __init__(self, box: core.SandboxCore, name: str) -> None:
        self._box = box
        self.name = name

    async def spawn(self, script: str, **options: Unpack[CommandOptions]) -> AsyncCommand:
        return AsyncCommand(await _drive(self._box.spawn(["bash", "-c", script], options, self.name), may_wait=True))

    async def run(
        self,
        script: str,
        *,
        input: bytes | str | None = None,
        max_output: int = MAX_OUTPUT,
        **options: Unpack[CommandOptions],
    ) -> Result:
        return await (await self.spawn(script, **options)).communicate(input, max_output)

    async def cwd(self, start: str | None = None) -> str:
        return await _drive(self._box.shell_folder(self.name, start))

    async def aclose(self) -> None:
        await _drive(self._box.end_shell(self.name))


class AsyncSandbox(_Closing):
    def __init__(self, box: core.SandboxCore) -> None:
        self._box = box
        self.id = box.id
        self.workspace = box.workspace
        self.name = box.name
        self.warnings = box.warnings
        self.isolation = box.isolation
        self.image = box.image
        """The digest of its image, if it has one."""
        self.stage = AsyncStage(box.stage, _drive) if box.stage else None
        self.files = AsyncFiles(FileCalls(box, Manner()), functools.partial(_drive, may_wait=True))

    def shell(self, name: str | None = None) -> AsyncShell:
        return AsyncShell(self._box, name or os.urandom(8).hex())

    async def detached(self) -> list[str]:
        return await _drive(self._box.detached())

    async def send_signal(self, command: str, number: int) -> None:
        await _drive(self._box.signal(command, number))

    async def output(self, command: str, *, since: int = 0, wait: bool = False) -> Output:
        return await _drive(self._box.output(command, since, wait), shield=False)

    async def spawn(self, argv: Argv, **options: Unpack[CommandOptions]) -> AsyncCommand:
        return AsyncCommand(await _drive(self._box.spawn(argv, options), may_wait=True))

    async def run(
        self,
        argv: Argv,
        *,
        input: bytes | str | None = None,
        max_output: int = MAX_OUTPUT,
        **options: Unpack[CommandOptions],
    ) -> Result:
        return await (await self.spawn(argv, **options)).communicate(input, max_output)

    def declare(self, intent: Intent | str, command: AsyncCommand | None = None) -> Opening[AsyncLease]:
        return Opening(AsyncLease, self._box.declare(intent, command.id if command else None), may_wait=True)

    async def changes(self, paths: Paths = None) -> list[Step]:
        return await _drive(history.changes(self._box.connections, self._box.selector(), paths), shield=False)

    async def undo(self, paths: Paths = None, *, force: bool = False, dry_run: bool = False) -> Undone:
        return await _drive(self._box.undo(self._box.selector(), How(paths, force, dry_run)), shield=False)

    async def redo(self, *, force: bool = False, dry_run: bool = False) -> Undone:
        return await _drive(
            history.redo(self._box.connections, self.workspace, How(None, force, dry_run)), shield=False
        )

    async def label(self, *labels: str, why: str | None = None) -> None:
        await _drive(self._box.label(labels, why))

    async def aclose(self) -> None:
        await _drive(self._box.close())


class AsyncClient(_Closing):
    def __init__(self, daemon: core.ClientCore) -> None:
        self._daemon = daemon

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
        self, workspace: StrPath = ".", *, approve: AsyncApprove | None = None, **options: Unpack[SandboxOptions]
    ) -> Opening[AsyncSandbox]:
        return Opening(AsyncSandbox, self._daemon.sandbox(workspace, approve and _on_this_loop(approve), options))

    def attach(self, name: str, *, approve: AsyncApprove | None = None) -> Opening[AsyncSandbox]:
        return Opening(AsyncSandbox, self._daemon.open(Attach(name), approve and _on_this_loop(approve)))

    async def stages(self) -> list[StageState]:
        return (await _drive(self._daemon.call(ListStages(), Stages))).stages

    async def stage(self, name: str | None = None, *, workspace: StrPath = ".") -> AsyncStage:
        return AsyncStage(await _drive(StageCalls.find(self._daemon.connections, name, workspace)), _drive)

    async def changes(self, paths: Paths = None, **selection: Unpack[history.Selection]) -> list[Step]:
        return await _drive(
            history.changes(self._daemon.connections, history.selector(self._daemon.connections, selection), paths),
            shield=False,
        )

    async def diff(self, step: Step, *, raw: bool = False) -> str:
        return await _drive(history.diff(self._daemon.connections, step, raw), shield=False)

    async def undo(
        self, paths: Paths = None, *, force: bool = False, dry_run: bool = False, **selection: Unpack[history.Selection]
    ) -> Undone:
        return await _drive(
            history.undo(
                self._daemon.connections,
                history.selector(self._daemon.connections, selection),
                How(paths, force, dry_run),
            ),
            shield=False,
        )

    async def redo(self, *, workspace: StrPath = ".", force: bool = False, dry_run: bool = False) -> Undone:
        return await _drive(history.redo(self._daemon.connections, workspace, How(None, force, dry_run)), shield=False)

    async def clear_cache(self, workspace: StrPath | None = ".") -> m.Cleared:
        return await _drive(self._daemon.clear_cache(workspace))

    async def prepare(
        self,
        *,
        image: str | None = None,
        isolation: str | None = None,
        refresh: bool = False,
        progress: systems.OnProgress | None = None,
    ) -> Prepared:
        """Fetch and build now what `sandbox` otherwise would. With `refresh` a registry is asked what a tag names."""
        return await _drive(systems.prepare(self._daemon.connections, image, isolation, refresh, progress))

    async def images(self) -> list[Image]:
        return (await _drive(self._daemon.call(ListImages(), Images))).images

    async def prune_images(self, names: Iterable[str] | None = None) -> Pruned:
        """Remove those of these references or digests or, with None, all. One that a sandbox uses stays."""
        return await _drive(systems.prune(self._daemon.connections, names))

    async def sandboxes(self) -> list[o.SandboxState]:
        return (await _drive(self._daemon.call(o.List(), o.Listed))).sandboxes

    async def revoke(self, sandbox: str, lease: str | None = None) -> list[LeaseEnd]:
        return await _drive(self._daemon.revoke(sandbox, lease))

    async def freeze(self, sandbox: str) -> None:
        await _drive(self._daemon.call(o.Freeze(sandbox), Nothing))

    async def thaw(self, sandbox: str) -> None:
        await _drive(self._daemon.call(o.Thaw(sandbox), Nothing))

    async def kill(self, sandbox: str) -> None:
        await _drive(self._daemon.call(CloseSandbox(sandbox), Nothing))

    async def requests(self, sandbox: str | None = None, *, known: list[str] | None = None) -> list[o.Request]:
        return (await _drive(self._daemon.call(o.ListRequests(sandbox, known), o.Requests), shield=False)).requests

    async def answer(
        self,
        request: str,
        allow: bool,
        *,
        for_sandbox: bool = False,
        for_workspace: bool = False,
        placeholders: bool = False,
        once: bool = False,
    ) -> None:
        scope = approver.scope(for_sandbox, for_workspace, once)
        await _drive(self._daemon.call(o.Answer(request, allow, scope, placeholders or None), Nothing))

    async def remembered(self) -> list[o.RememberedAnswer]:
        """The answers that were given for a workspace."""
        return (await _drive(self._daemon.call(o.ListRemembered(), o.Remembered))).answers

    async def forget(self, answer: str) -> None:
        await _drive(self._daemon.call(o.Forget(answer), Nothing))

    async def rules(self) -> o.RulesInForce:
        return await _drive(self._daemon.call(o.GetRules(), o.RulesInForce))

    async def stored_rules(self, digest: str) -> o.StoredRules:
        """Those behind a digest in the log."""
        return await _drive(self._daemon.call(o.GetStoredRules(digest), o.StoredRules))

    async def log(self, *, sign: bool = False) -> o.DaemonLog:
        """Where the daemon's log is, and its key. With `sign`, an operator gets a checkpoint of all that it has."""
        return await _drive(self._daemon.call(o.GetLog(sign), o.DaemonLog))

    async def reload(self) -> o.Reloaded:
        return await _drive(self._daemon.call(o.Reload(), o.Reloaded))

    async def metrics(self) -> str:
        return (await _drive(self._daemon.call(o.GetMetrics(), o.Metrics))).text

    async def follow(self, sandbox: str | None = None) -> AsyncIterator[o.Followed]:
        with contextlib.closing(self._daemon.connections.take()) as connection:
            await _drive(connection.subscribe(o.Follow(sandbox)))
            while True:
                yield (await _drive(connection.reply(o.Followed), shield=False))[0]

    async def aclose(self) -> None:
        await _drive(self._daemon.close())
