"""A relay's life: it confines itself, then serves its broker and obeys the daemon until either hangs up."""

import contextlib
import os
import pickle
import socket
from collections.abc import Awaitable, Callable

import dns.asyncbackend
import dns.rdata
import dns.update
import msgspec
import trio

from intentcage.kernel import capability_sets, credentials, mounts, seccomp
from intentcage.kernel.async_channel import AsyncChannel
from intentcage.kernel.channel import Channel, close_each
from intentcage.kernel.privilege import PRIVILEGE
from intentcage.protocol import relay
from intentcage.relay import authority, connections, graphql, orders, stub
from intentcage.relay.context import Context, RelayedLease
from intentcage.relay.keys import Keys
from intentcage.relay.tls import Contexts
from intentcage.relay.upstream import Upstream

MOST_CONNECTIONS = 2048

_DECODER = msgspec.msgpack.Decoder(relay.FromBroker)


class _Relay:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._connections = 0

    def _start(
        self, lease: RelayedLease | None, fds: list[int], task: Callable[..., Awaitable[None]], *arguments: object
    ) -> None:
        """Closing the sockets refuses the connection."""
        if lease is None or self._connections >= MOST_CONNECTIONS:
            close_each(fds)
            return

        async def run() -> None:
            with contextlib.ExitStack() as stack:
                sockets = [stack.enter_context(socket.socket(fileno=fd)) for fd in fds]
                try:
                    await task(self._context, lease, *arguments, *sockets)
                except Exception as problem:  # it ends this connection alone. Its text could hold a secret
                    os.write(2, f"intentcage: a relayed connection failed: {type(problem).__name__}\n".encode())
                finally:
                    self._connections -= 1

        self._connections += 1
        lease.nursery.start_soon(run)

    async def serve_broker(self) -> None:
        while True:
            payload, fds = await self._context.broker.receive(descriptors=True)
            message = _DECODER.decode(payload)
            if isinstance(message, relay.RelayAnswer):
                self._context.deliver(message, fds)
            elif isinstance(message, relay.Join):
                self._start(self._context.leases.get(message.lease), fds, connections.join, message)
            else:
                lease = self._context.leases.get(message.lease)
                self._start(lease, fds, connections.splice, message.origin, message.path, message.service)

    async def _dial(self, context: Context, lease: RelayedLease, port: int, visitor: socket.socket) -> None:
        _, fds = await context.ask(lambda ticket: relay.Dial(ticket, lease.id, port))
        if fds:
            with socket.socket(fileno=fds[0]) as inside:
                await connections.splice(context, lease, relay.Origin("", 0), f"localhost:{port}", "", inside, visitor)

    async def _hold(self, order: orders.OpenLease, fds: list[int], task_status: trio.TaskStatus[None]) -> None:
        keys = Keys(fds[0]) if fds else None
        async with trio.open_nursery() as nursery:
            lease = self._context.leases[order.lease] = RelayedLease(order, nursery, keys)
            task_status.started()
            await trio.sleep_forever()
        if keys:
            keys.close()
        lease.closed.set()

    async def obey(self, daemon: AsyncChannel, nursery: trio.Nursery) -> None:
        while True:
            await daemon.send(b"")
            payload, fds = await daemon.receive(descriptors=True)
            order = pickle.loads(payload)
            if isinstance(order, orders.OpenLease):
                await nursery.start(self._hold, order, fds)
            elif isinstance(order, orders.Visit):
                self._start(self._context.leases.get(order.lease), fds, self._dial, order.port)
            elif lease := self._context.leases.pop(order.lease, None):
                await lease.stop()


def load_what_is_lazy() -> None:
    """For the launcher: once confined, a relay can import nothing."""
    dns.rdata.load_all_types()  # type: ignore[no-untyped-call]
    dns.asyncbackend.get_backend("trio")
    authority.issue(authority.create()[1], "example.com")
    trio.run(trio.lowlevel.checkpoint)


def main(daemon: Channel) -> None:
    credentials.set_name(b"intentcage-rela")
    payload, (broker, resolver) = daemon.receive()
    setup: orders.RelaySetup = pickle.loads(payload)
    upstream = Upstream(setup)
    if setup.reads_graphql:
        graphql.parser()
    mounts.enter_empty_root()
    PRIVILEGE.become_relay(setup.uid)
    capability_sets.drop_capabilities()
    seccomp.load(setup.own_filter)

    async def serve() -> None:
        context = Context(AsyncChannel(socket.socket(fileno=broker)), upstream, Contexts(setup))
        running = _Relay(context)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(stub.serve, context, resolver)
            nursery.start_soon(running.serve_broker)
            await running.obey(AsyncChannel(daemon.socket), nursery)

    try:
        trio.run(serve)
    except* (EOFError, ConnectionError):
        os._exit(0)
