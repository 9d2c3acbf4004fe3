"""Serves varlink on the daemon's socket. Whatever one connection sends, the others carry on."""

import collections
import contextlib
import math
import os
import select
import socket
from collections.abc import Iterator, Sequence
from typing import Any

import trio

from intentcage.daemon.api import large_calls
from intentcage.daemon.api.methods import Methods
from intentcage.daemon.api.reserve import Reserve
from intentcage.daemon.caller import Caller, explained
from intentcage.daemon.host import Peer, host
from intentcage.daemon.log.log import warn
from intentcage.daemon.supervisor import Supervisor
from intentcage.kernel import channel
from intentcage.protocol import messages
from intentcage.protocol.errors import BadMessage, IntentcageError
from intentcage.protocol.framing import LARGEST_CALL, MOST_DESCRIPTORS, Frames, frame

MESSAGE_SECONDS = 10  # from a message's first byte to its last, and for a reply to be taken
MOST_CONNECTIONS = 4096

_CHUNK = 1 << 16
_BYTES_A_SECOND = 4 * 2**20  # of one user's calls beyond their first chunk.
# Of one user's. A loop that never rests would keep the GIL from the threads that end leases.
_CALLS_A_SECOND = 2500
_CALLS_AT_ONCE = 16


class _Turns:
    """One user's. However many calls and connections it has, the daemon's other work goes on between two calls."""

    def __init__(self) -> None:
        self._calls = trio.StrictFIFOLock()
        self._bytes = trio.StrictFIFOLock()
        self._due = -math.inf

    async def for_call(self) -> None:
        async with self._calls:
            now = trio.current_time()
            self._due = max(self._due, now - _CALLS_AT_ONCE / _CALLS_A_SECOND) + 1 / _CALLS_A_SECOND
            if self._due > now:
                await trio.sleep_until(self._due)

    async def for_bytes(self, count: int) -> None:
        async with self._bytes:
            await trio.sleep(count / _BYTES_A_SECOND)


class _Connection:
    def __init__(
        self, connection: trio.socket.SocketType, service: Methods, nursery: trio.Nursery, turns: _Turns
    ) -> None:
        self._turns = turns
        self._socket = connection
        self._service = service
        self._nursery = nursery
        self._frames = Frames(LARGEST_CALL)
        self.fds: list[int] = []

    async def _receive(self) -> dict[str, Any] | None:
        with trio.move_on_after(MESSAGE_SECONDS if self._frames.partial else math.inf) as patience:
            size = 0
            while (message := self._frames.next_raw()) is None:
                data, control, flags, _ = await self._socket.recvmsg(
                    _CHUNK, channel.CONTROL_BYTES, socket.MSG_CMSG_CLOEXEC
                )
                self.fds += channel.descriptors_in(control, flags)
                if len(self.fds) > MOST_DESCRIPTORS:
                    raise BadMessage(f"a message has at most {MOST_DESCRIPTORS} descriptors")
                if not data:
                    break
                self._frames.feed(data)
                patience.deadline = min(patience.deadline, trio.current_time() + MESSAGE_SECONDS)
                if (size := size + len(data)) > _CHUNK:
                    await self._turns.for_bytes(len(data))
        if message is None and self._frames.partial:
            raise BadMessage("the message broke off before the NUL byte that ends it")
        return None if message is None else await large_calls.parse(message)

    async def _send(self, reply: dict[str, Any], fds: Sequence[int] = (), seconds: float = MESSAGE_SECONDS) -> None:
        rest = memoryview(frame(reply))
        with trio.fail_after(seconds):
            while rest:
                rest = rest[await self._socket.sendmsg([rest], channel.control_for(fds), socket.MSG_NOSIGNAL) :]
                fds = ()

    async def _send_more(self, value: messages.Value) -> None:
        """A follower may be as slow as it likes: what waits for it is bounded."""
        await self._send({**messages.reply_for(value), "continues": True}, seconds=math.inf)

    async def _notice_hangup(self, waiting: trio.CancelScope, watching: trio.CancelScope) -> None:
        """A caller that has only finished sending still wants its reply."""
        if watching.cancel_called:
            return
        hangup = select.poll()
        hangup.register(self._socket, select.POLLHUP)
        try:
            with watching:
                await trio.lowlevel.wait_readable(self._socket)
                while not watching.cancel_called and not hangup.poll(0):
                    await trio.sleep(0.1)
        finally:
            waiting.cancel()  # also when the daemon stops

    @contextlib.contextmanager
    def _until_hangup(self) -> Iterator[None]:
        with trio.CancelScope() as waiting:
            self._nursery.start_soon(self._notice_hangup, waiting, watching := trio.CancelScope())
            try:
                yield
            finally:
                watching.cancel()

    async def _perform(self, call: messages.Envelope, outer: contextlib.ExitStack) -> tuple[dict[str, Any], list[int]]:
        try:
            with trio.CancelScope(shield=True):
                reply, ends = await self._service.answer(call, self.fds, outer, self._until_hangup, self._send_more)
                await self._service.logged()
            return reply, ends
        except IntentcageError as problem:
            reply = problem.reply()
            reply["parameters"]["message"] = explained(str(problem), problem)
            return reply, []
        except OSError as problem:
            return IntentcageError(explained(f"{call.method} failed: {problem}", problem)).reply(), []
        except Exception as problem:
            warn("a call failed", method=call.method, exc_info=problem)
            return IntentcageError(f"{call.method} failed in the daemon: {problem!r}").reply(), []

    async def _answer(self, message: dict[str, Any]) -> None:
        call = messages.open_envelope(message)
        with contextlib.ExitStack() as outer:
            reply, ends = await self._perform(call, outer)
            channel.close_each(self.fds)
            self.fds = []
            if not call.oneway:
                await self._send(reply, ends)

    async def serve(self) -> None:
        with contextlib.suppress(OSError, trio.TooSlowError):  # the caller has gone
            try:
                while (message := await self._receive()) is not None:
                    await self._turns.for_call()
                    await self._answer(message)
            except BadMessage as problem:
                await self._send(problem.reply())


async def serve(supervisor: Supervisor, listening: socket.socket) -> None:
    """Until cancelled. Then every sandbox ends in good order."""
    connections = collections.Counter[int]()
    turns = collections.defaultdict[int, _Turns](_Turns)
    slots = trio.Semaphore(MOST_CONNECTIONS)

    async def attend(accepted: trio.socket.SocketType, peer: Peer, ticket: int) -> None:
        with accepted, contextlib.ExitStack() as stack:
            stack.callback(slots.release)
            stack.callback(host().release, ticket)
            stack.callback(accepted.shutdown, socket.SHUT_RDWR)  # a monitor has it open too
            caller = Caller.of(peer, ticket)
            if supervisor.settings.socket is None and caller.uid != os.geteuid():
                return
            if connections[caller.uid] >= MOST_CONNECTIONS // 2:  # so that one user cannot shut the others out
                return
            connections[caller.uid] += 1
            stack.callback(connections.subtract, [caller.uid])
            service = Methods(supervisor, nursery, caller)
            connection = _Connection(accepted, service, nursery, turns[caller.uid])
            reason = "the daemon stopped"
            try:
                await connection.serve()
                reason = "its controller hung up"
            finally:
                channel.close_each(connection.fds)
                with trio.CancelScope(shield=True):
                    await service.aclose(reason)

    async def accept() -> None:
        await slots.acquire()
        await trio.lowlevel.wait_readable(listener)  # accept(2) gives EMFILE even when nobody is calling
        try:
            accepted, ticket, peer = await trio.to_thread.run_sync(host().accept, listening)
        except (BlockingIOError, ConnectionAbortedError, PermissionError):  # it has gone, or is none of our callers
            slots.release()
        except OSError as problem:  # out of descriptors or memory
            slots.release()
            warn("cannot accept a connection", cause=problem.strerror)
            await reserve.turn_away(listener, problem)
        else:
            nursery.start_soon(attend, trio.socket.from_stdlib_socket(accepted), peer, ticket)

    listener = trio.socket.from_stdlib_socket(listening)
    reserve = Reserve()
    async with trio.open_nursery() as nursery:
        try:
            while True:
                await accept()
        finally:
            supervisor.sandboxes.close("the daemon stopped")
