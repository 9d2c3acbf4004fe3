"""Stands between an MCP client and a wrapped server, and gives each tool call leases that end with it."""

import contextlib
from typing import Any

import msgspec
import trio

from intentcage.adapters import wording
from intentcage.adapters.intents import BadRequest
from intentcage.adapters.mcp import framing, results
from intentcage.adapters.mcp.allowance import Allowance, HeldIntent, Right, Tool
from intentcage.adapters.mcp.framing import Id, Message, Say
from intentcage.adapters.mcp.wrapped import AwaitedReply, Wrapped
from intentcage.client import AsyncClient, AsyncLease, IntentcageError, IntentRefused, Result

MOST_CALLS = 64
MOST_PAGES = 100
MOST_UNFINISHED = 64
GOODBYE_SECONDS = 2

# From the revision of 2026-07-28 on, each request carries these in place of a greeting.
_ENVELOPE = [f"io.modelcontextprotocol/{key}" for key in ("protocolVersion", "clientInfo", "clientCapabilities")]
_RESTARTED = "the server was restarted for this call, so it has forgotten whatever it kept in memory."


class _Call(msgspec.Struct, frozen=True):
    name: str
    arguments: dict[str, object] | None = None
    meta: dict[str, object] | None = msgspec.field(name="_meta", default=None)


class _Page(msgspec.Struct, frozen=True, rename="camel"):
    tools: list[Tool]
    next_cursor: str | None = None


class Wrapper:
    """A lease belongs to the server's whole process. So calls take turns, and one that was given up on, and may
    still be running, must be gone before another brings rights that it did not have."""

    def __init__(self, cage: AsyncClient, server: Wrapped, allowance: Allowance, isolate: bool, say: Say) -> None:
        self._cage = cage
        self._server = server
        self._allowance = allowance
        self._isolate = isolate
        self._say = say
        self._client = framing.Standard()
        self._turn = trio.StrictFIFOLock()
        self._calls: dict[Id, trio.CancelScope] = {}
        self._unfinished: dict[object, frozenset[tuple[str, Right]]] = {}
        """The rights of each call that may still be running. Under None, what all finished calls had in common."""
        self._listed = False

    async def run(self) -> Result | None:
        """Until one side ends. The result is the server's, if it has exited."""
        async with trio.open_nursery() as nursery:
            await self._server.start(nursery, self._from_server)
            nursery.start_soon(self._listen, nursery)
            await self._server.ended.wait()
            async with self._turn:  # the calls that wait get their answers first
                nursery.cancel_scope.cancel()
        if self._server.failure:
            raise self._server.failure
        return self._server.result

    async def _listen(self, nursery: trio.Nursery) -> None:
        async for message in self._client.requests():
            try:
                self._from_client(message, nursery)
            except IntentcageError as problem:
                if message.method is None or message.key is None:
                    self._say(f"dropped a message from the client: {problem}")
                else:
                    code = framing.INVALID_PARAMS if isinstance(problem, BadRequest) else framing.INTERNAL_ERROR
                    await self._client.send(framing.error(message.key, code, str(problem)))
        for scope in self._calls.values():
            scope.cancel()
        async with self._turn:
            self._server.hang_up()
        await trio.sleep(GOODBYE_SECONDS)
        nursery.cancel_scope.cancel()

    def _from_client(self, message: Message, nursery: trio.Nursery) -> None:
        id = message.key if message.method is not None else None
        if id is not None and (id in self._calls or self._server.is_open(id)):
            raise BadRequest("a request with this id is still open")
        if message.method == "tools/call":
            if id is None:
                raise BadRequest("a tool call needs an id")
            if len(self._calls) >= MOST_CALLS:
                raise IntentcageError(f"at most {MOST_CALLS} tool calls can wait for their turn")
            call = results.read(message.params, _Call)
            self._calls[id] = trio.CancelScope()
            nursery.start_soon(self._take_turn, id, message, call)
            return
        if message.method == framing.CANCELLED and (cancelled := framing.cancelled(message)) is not None:
            if cancelled in self._calls:
                self._calls[cancelled].cancel()  # its task tells the server, if that has the call at all
                return
            self._server.forget(cancelled)
        answered = self._on_list if message.method == "tools/list" else self._client.send
        self._server.send(message, None if id is None else answered)

    async def _from_server(self, message: Message) -> None:
        if message.method == "notifications/tools/list_changed":
            self._listed = False
        await self._client.send(message)

    async def _on_list(self, reply: Message) -> None:
        """The client sees no annotation that is not enforced."""
        try:
            if reply.result:
                self._allowance.learn(results.read(reply.result, _Page).tools)
                reply = results.with_room_for_notes(reply)
        except BadRequest as problem:
            reply = framing.error(reply.key, framing.INTERNAL_ERROR, f"the server's list of tools: {problem}")
        await self._client.send(reply)

    async def _list(self, call: _Call) -> None:
        """A client need not ask for the list before it calls a tool."""
        meta = {key: value for key, value in (call.meta or {}).items() if key in _ENVELOPE}
        params: dict[str, Any] = {"_meta": meta} if meta else {}
        self._listed = True  # before the answer, which a notice of a change may overtake
        try:
            for _ in range(MOST_PAGES):
                reply = await self._server.ask("tools/list", params)
                if reply.error:
                    raise BadRequest(
                        f"the server did not list its tools: {bytes(reply.error)[:300].decode(errors='ignore')}"
                    )
                self._allowance.learn((page := results.read(reply.result, _Page)).tools)
                if not page.next_cursor:
                    break
                params["cursor"] = page.next_cursor
        except BaseException:
            self._listed = False
            raise
        for name in self._allowance.unmatched():
            self._say(f"--tool names {name}, which the server does not list")

    async def _take_turn(self, id: Id, message: Message, call: _Call) -> None:
        scope = self._calls[id]
        with scope:
            async with self._turn:
                try:
                    reply = await self._perform(id, message, call)
                except (BadRequest, IntentRefused) as problem:
                    reply = results.failure(id, wording.not_run(problem, self._server.secrets).notes)
                except IntentcageError as problem:
                    reply = results.failure(id, wording.note(str(problem), self._server.secrets))
                if not scope.cancel_called:
                    del self._calls[id]  # the client may use the id again as soon as it has the answer
                    await self._client.send(reply)
                    return
        self._calls.pop(id, None)

    async def _perform(self, id: Id, message: Message, call: _Call) -> Message:
        server = self._server
        allowance = self._allowance
        rules = await self._cage.rules()
        notes: list[str] = []
        leases: list[AsyncLease] = []
        reply = None
        try:
            with trio.move_on_after(allowance.timeout):
                if not (self._listed and allowance.knows(call.name)):
                    await self._list(call)
                grant = allowance.grant(call.name, call.arguments or {}, rules)
                if self._must_restart(grant):
                    await server.restart()
                    self._unfinished.clear()
                    notes.append(wording.note(_RESTARTED, server.secrets))
                for denial in await server.command.take_denials():
                    if not denial.minor:
                        self._say(f"outside any tool call: {denial.hint}")
                for intent in grant.intents:
                    leases.append(await server.box.declare(intent, server.command))
                reply = await self._forward(id, message, grant)
        finally:
            ends = [await lease.revoke() for lease in leases]
        if reply is None:
            late = f"the tool did not answer within {allowance.timeout:g}s. Its leases have ended."
            reply = results.failure(id, wording.note(late, server.secrets))
        if not server.ended.is_set():
            denials = await server.command.take_denials()
            advise = allowance.advice(call.name, rules)
            ran = Result(
                results.failed(reply), b"", b"", False, False, None, False, None, denials, 0, [*filter(None, ends)]
            )
            notes.append(wording.notes(ran, server.box.workspace, advise, server.secrets))
        return results.with_notes(reply, "\n".join(filter(None, notes)))

    def _must_restart(self, grant: HeldIntent) -> bool:
        wider = any(not grant.rights <= rights for rights in self._unfinished.values())
        return wider or len(self._unfinished) > MOST_UNFINISHED

    async def _forward(self, id: Id, message: Message, grant: HeldIntent) -> Message:
        await trio.lowlevel.checkpoint()  # it may have been cancelled while a person was asked
        self._server.send(message, reply := AwaitedReply())
        self._unfinished[turn := object()] = grant.rights
        if self._isolate:
            self._unfinished[None] = grant.rights  # within what was there, or the server would have been restarted
        try:
            answer = await reply.wait()
        except trio.Cancelled:
            # It stays unfinished whatever comes later: an SDK may answer this while the tool's thread runs on.
            self._server.forget(id)
            with contextlib.suppress(IntentcageError):
                self._server.send(framing.cancellation(id))
            raise
        del self._unfinished[turn]
        return answer
