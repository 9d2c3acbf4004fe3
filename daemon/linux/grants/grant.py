"""One lease's rights in the kernel, from the cloning of its mounts to the confirmation that they are gone."""

import contextlib
import os

import msgspec
import trio

from intentcage.broker import messages as orders
from intentcage.daemon.leases.asking import Admitted
from intentcage.daemon.leases.grant import TakenBack
from intentcage.daemon.life import Life
from intentcage.daemon.linux.grants.effects import Effects
from intentcage.daemon.linux.grants.ending import Ender
from intentcage.daemon.linux.grants.handover import Handed
from intentcage.daemon.linux.grants.holdings import Holdings, LeaseHolding
from intentcage.daemon.linux.grants.lease_trees import LeaseTrees
from intentcage.daemon.linux.grants.network import Network
from intentcage.daemon.linux.keeper_link import KeeperLink
from intentcage.daemon.linux.process.broker_link import BrokerLink
from intentcage.daemon.linux.tree.trees import Trees
from intentcage.daemon.threads import in_own_thread
from intentcage.kernel import clock
from intentcage.policy.rules import Limits

_LOOK_AGAIN_SECONDS = 0.1
_REPLY_SECONDS = 0.002


class GrantContext(msgspec.Struct, frozen=True):
    """What all grants of one sandbox work with."""

    life: Life
    trees: Trees
    empty_namespace: int
    broker: BrokerLink
    holdings: Holdings
    ender: Ender
    effects: Effects
    network: Network
    keeper: KeeperLink


class LinuxGrant:
    def __init__(self, context: GrantContext, held: LeaseHolding, admitted: Admitted) -> None:
        """In a thread of its own."""
        descriptor = admitted.asking.descriptor
        self._tried = admitted.tried
        self._for_file = admitted.asking.for_file
        self._context = context
        self._held = held
        self._lent = contextlib.ExitStack()  # what is needed only until the broker has it
        self._network_is_open = False
        self.published: dict[str, int] = {}
        with contextlib.ExitStack() as undo:
            undo.push(self._lent)
            undo.push(held.descriptors)
            self._timer = clock.timer()
            held.descriptors.callback(os.close, self._timer)
            trees = context.trees
            empty = context.empty_namespace
            if descriptor is not None:
                held.handed = Handed(held.descriptors, descriptor, trees, held.rights, held.id, empty)
            self._trees = LeaseTrees(held.descriptors, self._lent, trees, held.rights, empty)
            held.attached = self._trees.attached + (held.handed.attached if held.handed else [])
            undo.pop_all()

    @classmethod
    async def prepare(cls, id: str, admitted: Admitted, context: GrantContext) -> "LinuxGrant":
        rights = admitted.rights
        outside = context.trees.places.outside_floor(rights.read + rights.write)
        held = LeaseHolding(id, rights, admitted.asking.command, outside)
        return await in_own_thread(lambda: cls(context, held, admitted))

    @property
    def descriptor_path(self) -> bytes | None:
        return self._held.handed.path if self._held.handed else None

    @property
    def directions(self) -> list[str]:
        return sorted(self._held.handed.directions) if self._held.handed else []

    @property
    def _has_effects(self) -> bool:
        return bool(self._held.outside) or self._held.rights.fresh_home or self._held.rights.limits != Limits()

    async def open_network(self) -> None:
        if self._held.rights.reach:
            self.published = await self._context.network.open(self._held.id, self._held.rights)
            self._network_is_open = True

    async def discard(self) -> None:
        with self._lent, self._held.descriptors:
            if self._network_is_open:
                await self._context.network.close(self._held.id)

    async def activate(self, deadline: float) -> None:
        held = self._held
        with self._lent:
            clock.set_timer(self._timer, deadline)
            self._context.holdings.leases[held.id] = held
            if held.outside:
                self._context.life.start_soon(self._look_again)
            await self._context.keeper.watch(
                held.id, held.rights, held.command, self._trees.writable, alone=self._for_file
            )
            order = orders.AddLease(held.id, held.rights, deadline, held.command, tuple(self._trees.trees), self._tried)
            await self._context.broker.order(order, [*self._trees.fds, *([held.handed.inner] if held.handed else [])])

    async def show(self) -> None:
        if self._has_effects:
            await self._context.effects.update()

    async def _look_again(self) -> None:
        """The host may make or replace a leased path outside the floor."""
        while not self._held.revoking:
            await trio.sleep(_LOOK_AGAIN_SECONDS)
            await self._context.effects.update()

    async def renew(self, deadline: float) -> None:
        clock.set_timer(self._timer, deadline)
        await self._context.broker.order(orders.RenewLease(self._held.id, deadline))

    async def timer(self) -> None:
        await trio.lowlevel.wait_readable(self._timer)

    async def is_held(self) -> bool:
        return await in_own_thread(lambda: self._context.ender.is_held(self._held))

    async def retire(self, uses: int | None) -> int | None:
        done = await self._context.broker.order(orders.RetireLease(self._held.id, uses))
        return done.count if done.count >= 0 else None

    async def revoke(self) -> TakenBack:
        context = self._context
        held = self._held
        broker = self._context.broker
        held.revoking = True
        ending = context.ender.begin(held)
        closed = trio.Event()

        async def close_connections() -> None:
            await context.network.close(held.id)
            closed.set()

        if self._network_is_open:
            context.life.start_soon(close_connections)
        try:
            if not ending.holders_stopped.is_set():
                await ending.holders_stopped.wait()
            stopped = await broker.order(orders.StopLease(held.id))
        finally:
            ending.broker_has_let_go.set()
        flushed = await broker.send(orders.Flush("")) if stopped.records_pending else None
        await ending.sealed.wait()
        if ending.problem:
            raise ending.problem
        if held.handed:
            await in_own_thread(held.handed.finish)
        if self._has_effects:
            await context.effects.update(ending.found)
        if self._network_is_open:
            await closed.wait()
            flushed = await broker.send(orders.Flush(""))  # for the ends of its connections
        if flushed:
            await broker.wait(flushed)
        await broker.send(orders.ForgetLease(held.id))
        locks = await context.keeper.finish_lease(held.id)
        del context.holdings.leases[held.id]
        context.life.start_soon(self._free)
        return TakenBack(stopped.count, list(ending.found.values()), list(dict.fromkeys(stopped.left_behind + locks)))

    async def _free(self) -> None:
        """Freeing a namespace takes a while, and whoever waits for the lease's end need not wait for that."""
        try:
            await trio.sleep(_REPLY_SECONDS)
        finally:
            await in_own_thread(self._held.descriptors.close)
