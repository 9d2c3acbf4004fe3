"""Someone else's MCP server as a command in a sandbox: its streams, its open requests, and its restart."""

import contextlib
import functools
import itertools
import os
from collections.abc import Awaitable, Callable

import trio
from msgspec.structs import replace

from intentcage.adapters import output
from intentcage.adapters.mcp import framing
from intentcage.adapters.mcp.framing import Id, Message, Say, Unreadable
from intentcage.client import AsyncCommand, AsyncSandbox, IntentcageError, Result

MOST_OPEN = 1024
MOST_QUEUED = 4096
LARGEST_BACKLOG = 4 * framing.LONGEST_MESSAGE

Handler = Callable[[Message], Awaitable[None]]


class AwaitedReply:
    """A handler that one task waits on."""

    def __init__(self) -> None:
        self._put, self._get = trio.open_memory_channel[Message](1)

    async def __call__(self, message: Message) -> None:
        self._put.send_nowait(message)

    async def wait(self) -> Message:
        return await self._get.receive()


class Wrapped:
    command: AsyncCommand

    def __init__(self, box: AsyncSandbox, argv: list[str], env: dict[str, str], say: Say) -> None:
        self.box = box
        self._argv = argv
        self._env = env
        self._say = say
        self.secrets = output.Secrets([*output.secrets_in(os.environ), *output.secrets_in(env)])
        self._open: dict[Id, Handler] = {}
        self._questions: dict[Id, Id] = {}  # the server's own ids, by those that the client sees
        self._own_ids = (f"intentcage-{os.urandom(4).hex()}-{number}" for number in itertools.count())
        self._greeting: Message | None = None
        self._backlog = 0
        self._put, self._get = trio.open_memory_channel[bytes](MOST_QUEUED)
        self._scope = trio.CancelScope()
        self._stopped = trio.Event()
        self.ended = trio.Event()
        """It has ended, and not by a restart. All that it said has been handled."""
        self.result: Result | None = None
        self.failure: IntentcageError | None = None

    async def start(self, nursery: trio.Nursery, unasked: Handler) -> None:
        """`unasked` gets the server's own requests and notifications."""
        self._nursery = nursery
        self._unasked = unasked
        self.command = await self.box.spawn(self._argv, env=self._env, only_declared=True)
        self._scope, self._stopped = trio.CancelScope(), trio.Event()
        nursery.start_soon(self._attend)

    def is_open(self, id: Id) -> bool:
        return id in self._open

    def send(self, message: Message, answered: Handler | None = None) -> None:
        """It never waits, so a server that does not read cannot keep a lease from ending."""
        if message.method is None:
            if message.key not in self._questions:
                raise IntentcageError("it answers no open question of the server that runs now")
            message = replace(message, id=self._questions.pop(message.key))
        line = message.line()
        if self._backlog + len(line) > LARGEST_BACKLOG or (answered and len(self._open) >= MOST_OPEN):
            raise IntentcageError("the server is not keeping up with its messages")
        try:
            self._put.send_nowait(line)
        except (trio.WouldBlock, trio.ClosedResourceError):
            raise IntentcageError("the server is not reading its messages") from None
        self._backlog += len(line)
        if answered and message.key is not None:
            greets = message.method == "initialize"
            self._open[message.key] = functools.partial(self._greeted, message, answered) if greets else answered

    async def _greeted(self, greeting: Message, answered: Handler, reply: Message) -> None:
        if reply.result:  # a client whose greeting is refused may go on in a revision that has none
            self._greeting = greeting
        await answered(reply)

    def forget(self, id: Id) -> None:
        self._open.pop(id, None)

    async def ask(self, method: str, params: object) -> Message:
        id = next(self._own_ids)
        reply = AwaitedReply()
        self.send(Message("2.0", id, method, framing.raw(params)), reply)
        try:
            return await reply.wait()
        finally:
            self.forget(id)

    def hang_up(self) -> None:
        self._put.close()

    async def restart(self) -> None:
        """The new process is greeted as the client greeted the old one."""
        id = next(self._own_ids)
        reply = AwaitedReply()
        with trio.CancelScope(shield=True):
            self._scope.cancel()
            await self._stopped.wait()
            self._nursery.start_soon(self._fail, self._open, "the server was restarted before it answered")
            self._nursery.start_soon(self._withdraw, list(self._questions))
            self._open, self._questions = {}, {}
            self._backlog = 0
            self._put, self._get = trio.open_memory_channel[bytes](MOST_QUEUED)
            if greeting := self._greeting:  # first in line, whatever the client sends while the process starts
                self.send(Message("2.0", id, "initialize", greeting.params), reply)
            try:
                await self.command.kill()
                await self.command.communicate(max_output=0)  # closes its streams, and lets the daemon forget it
                await self.start(self._nursery, self._unasked)
            except IntentcageError as problem:
                self.failure = IntentcageError(f"cannot restart the server: {problem}")
                self.hang_up()
                self.ended.set()
                raise self.failure from None
        if greeting:
            try:
                await reply.wait()
            finally:
                self.forget(id)
                self.send(Message("2.0", method="notifications/initialized"))

    async def _fail(self, requests: dict[Id, Handler], cause: str) -> None:
        for id, answered in requests.items():
            await answered(framing.error(id, framing.INTERNAL_ERROR, cause))

    async def _withdraw(self, questions: list[Id]) -> None:
        for id in questions:
            await self._unasked(framing.cancellation(id))

    async def _pass_on(self, message: Message) -> None:
        """A new process counts its ids from the start, so a late yes to the old one must not fit them."""
        if message.key is not None:
            if len(self._questions) >= MOST_OPEN:
                self._questions.pop(next(iter(self._questions)))
            self._questions[id := next(self._own_ids)] = message.key
            message = replace(message, id=id)
        elif message.method == framing.CANCELLED:
            theirs = framing.cancelled(message)
            if ours := [id for id, each in self._questions.items() if each == theirs]:
                del self._questions[ours[-1]]
                message = framing.cancellation(ours[-1])
        await self._unasked(message)

    async def _attend(self) -> None:
        with self._scope:
            async with trio.open_nursery() as outputs:
                outputs.start_soon(self._listen)
                outputs.start_soon(self._pass_errors_on)
                async with trio.open_nursery() as feeding:
                    feeding.start_soon(self._feed)
                    self.result = await self.command.wait()
                    feeding.cancel_scope.cancel()
                await self.command.kill()  # a process that it left behind would hold the streams open
            self.hang_up()
            lost = self._open
            self._open = {}
            await self._fail(lost, "the server ended before it answered")
            self.ended.set()
        self._stopped.set()

    async def _feed(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            async for line in self._get:
                await self.command.stdin.write(line)
                self._backlog -= len(line)
            await self.command.stdin.aclose()

    async def _listen(self) -> None:
        async for message in framing.messages(self.command.stdout.read):
            if isinstance(message, Unreadable):
                self._say(cause := f"a line from the server {message.cause}")
                if message.is_request:  # its id is the server's own, and answers nothing of the client's
                    continue
                message = framing.error(message.id, framing.INTERNAL_ERROR, cause)
            if message.method is not None:
                handler: Handler | None = self._pass_on
            else:
                # Only an exact id passes. A client may take "7" for 7, and so get a result while its lease lives.
                handler = None if message.key is None else self._open.pop(message.key, None)
            if handler:
                with trio.CancelScope(shield=True):  # a restart must not cut a message to the client in two
                    await handler(message)

    async def _pass_errors_on(self) -> None:
        """By lines, so that no secret is split, and with nothing that could drive a terminal."""
        held = b""
        while (data := await self.command.stderr.read(framing.CHUNK)) or held:
            held += data
            end = len(held) if not data or len(held) > 4 * framing.CHUNK else held.rfind(b"\n") + 1
            text = output.clean(held[:end], 2 * end, self.secrets)
            held = held[end:]
            with contextlib.suppress(OSError):
                await trio.to_thread.run_sync(os.write, 2, text.encode(), abandon_on_cancel=True)
