"""One sandbox's network: its relay, which starts with the first lease or look-up, and its leases there."""

import contextlib
import errno
import os
import socket
from typing import TYPE_CHECKING

import trio

from intentcage.broker import allowed, filters
from intentcage.broker import messages as broker
from intentcage.daemon.leases.lease import Lease
from intentcage.daemon.linux.grants.lease_trees import pin_on_host
from intentcage.daemon.linux.process import warm
from intentcage.daemon.linux.process.children import Child, Gone
from intentcage.daemon.linux.tree import ids
from intentcage.daemon.log.log import warn
from intentcage.daemon.threads import in_own_thread
from intentcage.kernel import files, namespaces
from intentcage.policy.intents import Refusal
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.relay import STAND_INS
from intentcage.relay import orders

if TYPE_CHECKING:
    from intentcage.daemon.sandbox.sandbox import Sandbox

START_SECONDS = 60
STOP_SECONDS = 5


def _add_stand_ins(init: int) -> None:
    """Make the stand-in addresses local ones of the sandbox's loopback. pyroute2 runs a loop, so it needs a thread."""
    from pyroute2 import IPRoute, NetlinkError

    namespaces.setns(init, namespaces.CLONE_NEWNET)
    with IPRoute() as route:
        (loopback,) = route.link_lookup(ifname="lo")
        route.addr("add", index=loopback, address=str(STAND_INS[0][1]), prefixlen=STAND_INS[0].prefixlen)
        with contextlib.suppress(NetlinkError):  # this kernel has no IPv6
            route.addr("add", index=loopback, address=str(STAND_INS[1][1]), prefixlen=128)
            route.route("add", dst=str(STAND_INS[1]), oif=loopback, type="local", table=255, family=socket.AF_INET6)
            files.write_small("/proc/sys/net/ipv6/ip_nonlocal_bind", "1")  # for IPv6 a route is not enough to bind


class Network:
    def __init__(self, sandbox: "Sandbox") -> None:
        self._sandbox, self._parts = sandbox, sandbox.parts
        self._turn = trio.StrictFIFOLock()
        self._held = contextlib.ExitStack()
        self._relay: Child | None = None
        self._started = False
        self._listening = trio.CancelScope()

    async def await_first_lookup(self) -> None:
        with self._listening:
            await trio.lowlevel.wait_readable(self._parts.resolver)
            async with self._turn:
                await self._start()

    async def _start(self) -> None:
        if self._started:
            return
        self._started = True
        self._listening.cancel()
        host, parts = self._sandbox.host, self._parts
        with trio.CancelScope(shield=True, deadline=trio.current_time() + START_SECONDS) as patience, parts.resolver:
            try:
                self._relay = await host.launcher.fork(warm.RELAY, "the sandbox's relay")
            except IntentcageError as problem:
                warn("a relay did not start, so its network is closed", sandbox=self._sandbox.id, cause=str(problem))
                return
            setup = orders.RelaySetup(
                uid=ids.reserve(self._held),
                own_filter=filters.own_filter(allowed.RELAY),
                dns=host.rules.network.dns,
                proxies=host.outside.proxies,
                trusted=host.outside.authorities,
                trusted_for_indexes=parts.index_authorities,
                authority=parts.authority_key,
            )
            one, other = socket.socketpair()
            with one, other, contextlib.suppress(Gone):  # the first order will find that out
                await self._relay.send(setup, [one.fileno(), parts.resolver.fileno()])
                await in_own_thread(lambda: _add_stand_ins(parts.init.handle))
                await parts.broker.order(broker.SetRelay(), [other.fileno()])
                await self._relay.acknowledged()
        if patience.cancelled_caught:
            await self.aclose()

    async def _order(self, order: object, fds: list[int], seconds: float) -> bool:
        """A relay that does not answer is killed, which closes the network and every connection."""
        with trio.CancelScope(shield=True):
            async with self._turn:
                await self._start()
                if self._relay is None:
                    return False
                with trio.move_on_after(seconds), contextlib.suppress(Gone):
                    await self._relay.send(order, fds)
                    await self._relay.acknowledged()
                    return True
                warn("a relay has died or hangs, so its sandbox's network is closed", sandbox=self._sandbox.id)
                await self.aclose()
        return False

    async def add(self, lease: Lease) -> None:
        reach, listening = lease.rights.reach, list[socket.socket]()
        secrets = [self._sandbox.host.outside.secrets[credential] for credential in reach.credentials]
        secrets += [secret for secret in self._parts.indexes.secrets if secret.host in reach.indexes]
        with contextlib.ExitStack() as stack:
            for outer, inner in reach.publish:
                try:
                    listening.append(stack.enter_context(socket.create_server(("127.0.0.1", outer))))
                except OSError as problem:
                    raise Refusal(
                        lease.rights.rule,
                        f"cannot publish on the host's port {outer}: {os.strerror(problem.errno or 0)}",
                    ) from None
                lease.published[str(inner)] = listening[-1].getsockname()[1]
            if not await self._order(
                orders.OpenLease(lease.id, reach, tuple(secrets)), [each.fileno() for each in listening], START_SECONDS
            ):
                raise Refusal(lease.rights.rule, "the sandbox's relay has died, so its network is closed")

    async def stop(self, lease: Lease) -> None:
        if self._started:
            await self._order(orders.CloseLease(lease.id), [], STOP_SECONDS)

    async def connect_socket(self, ask: broker.ConnectSocket) -> None:
        """The host's server sees the caller as its peer."""
        lease, caller = self._sandbox.leases.live.get(ask.lease), self._parts.site.caller

        def connect() -> None:
            # A command may have put a link there, so none is followed but the system's own /var/run.
            path = os.path.realpath(b"/var/run") + ask.path[8:] if ask.path.startswith(b"/var/run/") else ask.path
            if path in self._parts.site.places.own_files:
                raise PermissionError(errno.EACCES, "")
            pin = pin_on_host(caller, path)
            try:
                with caller.acting(ids.RELAY_ID):
                    connection.connect(files.own_path(pin))
            finally:
                os.close(pin)

        with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as connection:
            try:
                if lease is None or lease.stopped or ask.path not in lease.rights.reach.sockets:
                    raise PermissionError(errno.EACCES, "")
                await in_own_thread(connect)
            except OSError as problem:
                await self._parts.broker.send(broker.Reply(ask.ticket, errno=problem.errno or errno.EINVAL))
            else:
                await self._parts.broker.send(broker.Reply(ask.ticket), [connection.fileno()])

    async def aclose(self) -> None:
        self._started, relay, self._relay = True, self._relay, None
        if relay:
            await relay.aclose()
        self._held.close()
