"""What a relay's tasks share: its leases, and its line to the broker."""

import contextlib
import itertools
from collections.abc import Callable, Iterator

import msgspec
import trio

from intentcage.kernel.async_channel import AsyncChannel
from intentcage.kernel.channel import close_each
from intentcage.protocol import relay
from intentcage.protocol.relay import Origin, RelayAnswer
from intentcage.protocol.words import lossless
from intentcage.relay.keys import Keys
from intentcage.relay.orders import OpenLease, Secret
from intentcage.relay.pipes import Meter
from intentcage.relay.tls import Contexts, NameReader
from intentcage.relay.upstream import Upstream

_LONGEST_TARGET = 2048
_LAST_WORD_SECONDS = 2


class TrafficRefused(Exception):
    """A lease does not allow what was sent. `detail` is added to the target in the log."""

    def __init__(self, reason: str, detail: bytes = b"") -> None:
        self.reason = reason
        self.detail = detail


def first(group: BaseException) -> BaseException:
    return first(group.exceptions[0]) if isinstance(group, BaseExceptionGroup) else group


class RelayedLease:
    def __init__(self, order: OpenLease, nursery: trio.Nursery, keys: Keys | None) -> None:
        self.keys = keys
        self.id = order.lease
        self.reach = order.reach
        self.secrets = order.secrets
        self.nursery = nursery
        self.closed = trio.Event()
        self._sent = 0
        self._borrowers: set[trio.CancelScope] = set()

    @contextlib.contextmanager
    def lasting(self) -> Iterator[None]:
        """For a request that this lease allows, which may be on a connection of another's."""
        with trio.CancelScope() as scope:
            self._borrowers.add(scope)
            try:
                yield
            finally:
                self._borrowers.remove(scope)
        if scope.cancelled_caught:
            raise ConnectionResetError

    async def stop(self) -> None:
        for scope in (*self._borrowers, self.nursery.cancel_scope):
            scope.cancel()
        await self.closed.wait()
        while self._borrowers:
            await trio.lowlevel.checkpoint()

    def spend(self, size: int) -> None:
        """Count bytes that are about to leave the sandbox."""
        self._sent += size
        if self.reach.max_sent is not None and self._sent > self.reach.max_sent:
            raise TrafficRefused(f"the lease lets {self.reach.max_sent} bytes be sent, and this would pass that")


class Context:
    def __init__(self, broker: AsyncChannel, upstream: Upstream, contexts: Contexts) -> None:
        self.broker = broker
        self.upstream = upstream
        self.contexts = contexts
        self.names = NameReader()
        self.leases: dict[str, RelayedLease] = {}
        self._tickets = itertools.count()
        self._waiting: dict[int, tuple[trio.Event, list[tuple[RelayAnswer, list[int]]]]] = {}

    async def ask(self, question: Callable[[int], relay.RelayQuestion]) -> tuple[RelayAnswer, list[int]]:
        ticket = next(self._tickets)
        answered, answers = self._waiting[ticket] = trio.Event(), list[tuple[RelayAnswer, list[int]]]()
        try:
            await self.broker.send(msgspec.msgpack.encode(question(ticket)))
            await answered.wait()
        finally:
            del self._waiting[ticket]
        return answers[0]

    def deliver(self, answer: RelayAnswer, fds: list[int]) -> None:
        if answer.ticket not in self._waiting:
            close_each(fds)
            return
        answered, answers = self._waiting[answer.ticket]
        answers.append((answer, fds))
        answered.set()

    async def tell(
        self, origin: Origin, lease: RelayedLease, step: str, target: bytes, reason: str, *, allowed: bool = False
    ) -> None:
        """Returns when the verdict is recorded, so that no program learns of it before the log."""
        shown = lossless(target[:_LONGEST_TARGET])
        await self.ask(lambda ticket: relay.Tell(ticket, origin, lease.id, step, shown, allowed, reason[:500]))


class Passage:
    """One connection of a command's, under one lease."""

    def __init__(
        self, context: Context, lease: RelayedLease, origin: Origin, host: str, port: int, target: str, meter: Meter
    ) -> None:
        self.context = context
        self.lease = lease
        self.origin = origin
        self.host = host
        self.port = port
        self.meter = meter
        self._target = target.encode()
        self._began = trio.current_time()
        self.requests = lease.reach.requests_for(host, port)
        self.model = next((each for each in lease.reach.models if each.covers(host, port)), None)

    @property
    def secrets(self) -> list[Secret]:
        return [secret for secret in self.lease.secrets if secret.host.covers(self.host, self.port)]

    async def renew_secrets(self) -> None:
        if self.lease.keys and not self.lease.reach.models and any(secret.is_from_file for secret in self.secrets):
            self.lease.secrets = await self.lease.keys.renewed()

    async def tell(self, step: str, reason: str, detail: bytes = b"", *, allowed: bool = False) -> None:
        await self.context.tell(self.origin, self.lease, step, self._target + detail, reason, allowed=allowed)

    async def tell_of_end(self) -> None:
        """Also when the lease is ending, which waits for this."""
        carried = self.meter.sent, self.meter.received, trio.current_time() - self._began
        target = lossless(self._target[:_LONGEST_TARGET])
        with trio.CancelScope(shield=True, deadline=trio.current_time() + _LAST_WORD_SECONDS):
            await self.context.ask(lambda ticket: relay.Carried(ticket, self.origin, self.lease.id, target, *carried))
