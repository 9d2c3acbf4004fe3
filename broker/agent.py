"""The sandbox's own socket, on which an agent declares intents for its own command and can do nothing else."""

import contextlib
import socket
import threading
from typing import Any

import msgspec

from intentcage.broker.messages import AgentDeclares, AgentRevokes
from intentcage.broker.state import BrokerState, TrappedCommand
from intentcage.broker.workers import start_thread
from intentcage.kernel import clock
from intentcage.protocol import messages
from intentcage.protocol.errors import INTERFACE, BadMessage, IntentcageError, ServiceError
from intentcage.protocol.framing import Frames, frame
from intentcage.protocol.words import as_bytes, parse_intent

LARGEST_CALL = 1 << 16
MOST_CONNECTIONS = 32
BURST = 40
CALLS_PER_SECOND = 10


class AgentDeclare(messages.Strict, frozen=True):
    intent: messages.Intent | str
    why: str | None = None


class AgentRevoke(messages.Strict, frozen=True):
    lease: str


class AgentSocket:
    def __init__(self, sandbox: BrokerState, listening: int) -> None:
        self._sandbox = sandbox
        self._listening = socket.socket(fileno=listening)
        self._listening.setblocking(False)
        self._slots = threading.Semaphore(MOST_CONNECTIONS)
        self._counting = threading.Lock()
        self._allowance = float(BURST)
        self._counted_at = clock.now()

    def join(self, command: TrappedCommand) -> None:
        """Take the connection that the broker has just made for a command. Nobody else can make one."""
        connection, _ = self._listening.accept()
        if self._slots.acquire(blocking=False):
            start_thread(lambda: self._serve(connection, command.id))
        else:
            connection.close()

    def _serve(self, connection: socket.socket, command: str) -> None:
        leases: set[str] = set()
        frames = Frames(LARGEST_CALL)
        with connection, contextlib.suppress(OSError):
            try:
                while data := connection.recv(LARGEST_CALL):
                    frames.feed(data)
                    while (message := frames.next()) is not None:
                        connection.sendall(frame(self._answer(message, command, leases)))
            except BadMessage as problem:
                connection.sendall(frame(problem.reply()))
        for lease in leases:
            self._revoke(lease)
        self._slots.release()

    def _answer(self, message: dict[str, Any], command: str, leases: set[str]) -> dict[str, Any]:
        try:
            self._count()
            call = messages.open_envelope(message)
            if call.method == f"{INTERFACE}.agent.Declare":
                return self._declare(messages.parameters_as(AgentDeclare, call), command, leases)
            if call.method != f"{INTERFACE}.agent.Revoke":
                raise ServiceError("MethodNotFound", "this socket has only Declare and Revoke", method=call.method)
            lease = messages.parameters_as(AgentRevoke, call).lease
            if lease not in leases:
                raise IntentcageError("that lease was not declared on this connection")
            leases.remove(lease)
            self._revoke(lease)
            return {"parameters": {}}
        except IntentcageError as problem:
            return problem.reply()

    def _count(self) -> None:
        with self._counting:
            now = clock.now()
            self._allowance = min(BURST, self._allowance + (now - self._counted_at) * CALLS_PER_SECOND)
            self._counted_at = now
            if self._allowance < 1:
                raise IntentcageError(f"too many requests: an agent may make {CALLS_PER_SECOND} a second. Slow down.")
            self._allowance -= 1

    def _declare(self, request: AgentDeclare, command: str, leases: set[str]) -> dict[str, Any]:
        intent = parse_intent(request.intent) if isinstance(request.intent, str) else request.intent
        params = {as_bytes(key): list(map(as_bytes, values)) for key, values in (intent.params or {}).items()}
        name = as_bytes(intent.name)
        why = as_bytes(intent.why or request.why or "")
        reply = self._sandbox.link.ask(lambda ticket: AgentDeclares(ticket, command, name, params, why))
        if reply.lease is None:
            return reply.error or {}
        leases.add(reply.lease.id)
        return {"parameters": {"lease": msgspec.to_builtins(reply.lease)}}

    def _revoke(self, lease: str) -> None:
        self._sandbox.link.ask(lambda ticket: AgentRevokes(ticket, lease))
