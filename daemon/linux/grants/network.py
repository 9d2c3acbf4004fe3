"""One sandbox's network: its relay, which starts with the first lease or look-up, and its leases there."""

import contextlib
import errno
import functools
import os
import pickle
import socket
from typing import ClassVar

import trio

from intentcage.broker import allowed, filters
from intentcage.broker import messages as broker
from intentcage.daemon.caller import Caller
from intentcage.daemon.host import host
from intentcage.daemon.life import Life
from intentcage.daemon.linux.blank import BlankSandbox
from intentcage.daemon.linux.furnishing import Furnishing
from intentcage.daemon.linux.grants.published import PublishedPorts
from intentcage.daemon.linux.process import warm
from intentcage.daemon.linux.process.children import Child, Gone, Launcher
from intentcage.daemon.linux.tree import ids
from intentcage.daemon.log.log import warn
from intentcage.daemon.network_settings import proxies
from intentcage.daemon.settings import InForce
from intentcage.daemon.threads import in_own_thread
from intentcage.kernel import files, namespaces
from intentcage.kernel.async_channel import AsyncChannel
from intentcage.kernel.network import socket_owners
from intentcage.policy.intents import Refusal, Rights
from intentcage.policy.network import Reach
from intentcage.protocol.errands import Errand
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.relay import VIRTUAL_NETWORKS
from intentcage.protocol.words import os_bytes
from intentcage.relay import orders

START_SECONDS = 60
STOP_SECONDS = 5


def _add_virtual_addresses(init: int) -> None:
    """Make the virtual addresses local ones of the sandbox's loopback. pyroute2 runs a loop, so it needs a thread."""
    from pyroute2 import IPRoute, NetlinkError

    namespaces.setns(init, namespaces.CLONE_NEWNET)
    with IPRoute() as route:
        (loopback,) = route.link_lookup(ifname="lo")
        route.addr("add", index=loopback, address=str(VIRTUAL_NETWORKS[0][1]), prefixlen=VIRTUAL_NETWORKS[0].prefixlen)
        with contextlib.suppress(NetlinkError):  # this kernel has no IPv6
            route.addr("add", index=loopback, address=str(VIRTUAL_NETWORKS[1][1]), prefixlen=128)
            route.route(
                "add", dst=str(VIRTUAL_NETWORKS[1]), oif=loopback, type="local", table=255, family=socket.AF_INET6
            )
            files.write_small("/proc/sys/net/ipv6/ip_nonlocal_bind", "1")  # for IPv6 a route is not enough to bind


class Network:
    # By the relay's id. A caller's other sandboxes reach a published port through their relays.
    _callers_of_relays: ClassVar[dict[int, int]] = {}

    def __init__(
        self, life: Life, launcher: Launcher, blank: BlankSandbox, furnishing: Furnishing, in_force: InForce
    ) -> None:
        self._life = life
        self._published: dict[str, PublishedPorts] = {}  # by lease
        self._has_turned_away = False
        self._launcher = launcher
        self._blank = blank
        self._furnishing = furnishing
        self._in_force = in_force
        self._turn = trio.StrictFIFOLock()
        self._held = contextlib.ExitStack()
        self._relay: Child | None = None
        self._started = False
        self._listening = trio.CancelScope()

    def set_rules(self, in_force: InForce) -> None:
        self._in_force = in_force

    async def await_first_lookup(self) -> None:
        with self._listening:
            await trio.lowlevel.wait_readable(self._blank.resolver)
            async with self._turn:
                await self._start()

    async def _start(self) -> None:
        if self._started:
            return
        self._started = True
        self._listening.cancel()
        blank = self._blank
        with trio.CancelScope(shield=True, deadline=trio.current_time() + START_SECONDS) as patience, blank.resolver:
            try:
                with contextlib.ExitStack() as lent:
                    door = blank.cgroup.helpers_door(lent)
                    self._relay = await self._launcher.fork(warm.RELAY, "the sandbox's relay", door)
            except (IntentcageError, OSError) as problem:
                warn("a relay did not start, so its network is closed", sandbox=self._blank.id, cause=str(problem))
                return
            setup = orders.RelaySetup(
                uid=ids.reserve(self._held),
                own_filter=filters.own_filter(allowed.RELAY),
                dns=self._in_force.rules.network.dns,
                proxies=self._proxies(),
                trusted=self._in_force.network.authorities,
                trusted_for_indexes=self._furnishing.index_authorities,
                authority=blank.authority_key,
                reads_graphql=self._may_read_graphql(),
            )
            if setup.uid != os.geteuid():
                self._callers_of_relays[setup.uid] = self._furnishing.trees.caller.uid
                self._held.callback(self._callers_of_relays.pop, setup.uid)
            one, other = socket.socketpair()
            with one, other, contextlib.suppress(Gone):  # the first order will find that out
                await self._relay.send(setup, [one.fileno(), blank.resolver.fileno()])
                await in_own_thread(lambda: _add_virtual_addresses(blank.init.handle))
                await blank.broker.order(broker.SetRelay(), [other.fileno()])
                await self._relay.acknowledged()
        if patience.cancelled_caught:
            await self.aclose()

    def _proxies(self) -> orders.Proxies:
        agent = self._furnishing.agent
        if agent and agent.proxies and not self._in_force.rules.network.proxy:
            return proxies(None, agent.proxies)
        return self._in_force.network.proxies

    def _may_read_graphql(self) -> bool:
        rules = self._in_force.rules.intents.values()
        return bool(self._furnishing.remotes.forges) or any(x.graphql for rule in rules for x in rule.reach.requests)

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
                warn("a relay has died or hangs, so its sandbox's network is closed", sandbox=self._blank.id)
                await self.aclose()
        return False

    async def open(self, lease: str, rights: Rights) -> dict[str, int]:
        """Returns the host's port for each published one."""
        reach = rights.reach
        settings = self._in_force.network
        logins = [secret for secret in self._furnishing.indexes.secrets if secret.host in reach.indexes]
        logins += await self._furnishing.remotes.secrets(rights)

        def secrets() -> tuple[orders.Secret, ...]:
            return *(settings.secrets[credential] for credential in reach.credentials), *logins

        async def renew(connection: socket.socket) -> None:
            """Until the relay hangs up, with the lease's end. What it sends is not read."""
            with contextlib.closing(AsyncChannel(connection)) as channel, contextlib.suppress(EOFError):
                while await channel.receive(descriptors=False):
                    for cause in await in_own_thread(lambda: settings.read_again(reach.credentials)):
                        warn("a credential keeps its last value", cause=cause)
                    await channel.send(pickle.dumps(secrets()))

        ports = PublishedPorts(rights, must_know_visitors=not self._in_force.rules.network.publish_to_everyone)
        self._published[lease] = ports
        with contextlib.ExitStack() as undo, contextlib.ExitStack() as lent:
            undo.callback(ports.close)
            fds = [lent.enter_context(await self._to_keys(rights.rule)).fileno()] if reach.models else []
            if not fds and any(credential.file for credential in reach.credentials):
                ours, theirs = socket.socketpair()
                fds = [lent.enter_context(theirs).fileno()]
                self._life.start_soon(renew, ours)
            if not await self._order(orders.OpenLease(lease, reach, secrets()), fds, START_SECONDS):
                raise Refusal(rights.rule, "the sandbox's relay has died, so its network is closed")
            undo.pop_all()
        ports.serve(self._life, functools.partial(self._welcome, lease))
        return ports.outer

    async def _to_keys(self, rule: str) -> socket.socket:
        """We only make the connection, as the caller. The keys go past us."""
        assert self._furnishing.agent
        path = os_bytes(self._furnishing.agent.keys, "the socket of the agent's keys")
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        try:
            await in_own_thread(lambda: host().connect(self._furnishing.trees.caller.ticket, connection, path))
        except OSError as problem:
            connection.close()
            raise Refusal(rule, f"the client that has the agent's keys cannot be reached: {problem.strerror}") from None
        return connection

    def _is_welcome(self, visitor: socket.socket) -> bool:
        if self._in_force.rules.network.publish_to_everyone:
            return True
        try:
            uid = socket_owners.of_peer(visitor)
        except OSError:
            return False
        caller = self._furnishing.trees.caller.uid
        if self._callers_of_relays.get(uid, uid) == caller or (Caller.standing_in and uid == 0):
            return True
        if not self._has_turned_away:
            self._has_turned_away = True
            warn("a published port turned another user away: see publish_to_everyone", sandbox=self._blank.id, uid=uid)
        return False

    async def _welcome(self, lease: str, visitor: socket.socket, port: int) -> None:
        if self._is_welcome(visitor):
            await self._order(orders.Visit(lease, port), [visitor.fileno()], START_SECONDS)

    async def close(self, lease: str) -> None:
        if ports := self._published.pop(lease, None):
            ports.close()
        if self._started:
            await self._order(orders.CloseLease(lease), [], STOP_SECONDS)

    async def _start_errand(self, ask: broker.ConnectSocket, errand: Errand) -> None:
        if (stream := await self._furnishing.remotes.errands.start(errand)) is None:
            await self._blank.broker.send(broker.Reply(ask.ticket, errno=errno.ECONNREFUSED))
            return
        with stream:
            await self._blank.broker.send(broker.Reply(ask.ticket), [stream.fileno()])

    async def connect_socket(self, ask: broker.ConnectSocket, leased: Reach) -> None:
        """The host's server sees the caller as its peer."""
        caller = self._furnishing.trees.caller
        errand = broker.errand_at(self._furnishing.trees.places, ask.path)
        if errand and errand in leased.errands:
            await self._start_errand(ask, errand)
            return

        def connect() -> None:
            # A command may have put a link there, so none is followed but the system's own /var/run.
            path = os.path.realpath(b"/var/run") + ask.path[8:] if ask.path.startswith(b"/var/run/") else ask.path
            if path in self._furnishing.trees.places.own_files:
                raise PermissionError(errno.EACCES, "")
            host().connect(caller.ticket, connection, path)

        with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as connection:
            try:
                if ask.path not in leased.sockets:
                    raise PermissionError(errno.EACCES, "")
                await in_own_thread(connect)
            except OSError as problem:
                await self._blank.broker.send(broker.Reply(ask.ticket, errno=problem.errno or errno.EINVAL))
            else:
                await self._blank.broker.send(broker.Reply(ask.ticket), [connection.fileno()])

    async def aclose(self) -> None:
        self._started = True
        while self._published:
            self._published.popitem()[1].close()
        relay = self._relay
        self._relay = None
        if relay:
            await relay.aclose()
        self._held.close()
