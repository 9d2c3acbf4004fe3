"""What live leases change besides the broker's answers: the sandbox's limits, commands' views and their homes."""

import functools
import os
from typing import TYPE_CHECKING

import trio

from intentcage.broker import messages as orders
from intentcage.daemon.leases.lease import Lease
from intentcage.daemon.linux.grants.ending import Ending
from intentcage.daemon.linux.tree import layout
from intentcage.daemon.sandbox.command import Command
from intentcage.daemon.threads import in_own_thread
from intentcage.policy.rules import Limits

if TYPE_CHECKING:
    from intentcage.daemon.sandbox.sandbox import Sandbox


class Effects:
    def __init__(self, sandbox: "Sandbox") -> None:
        self._sandbox, self._parts = sandbox, sandbox.parts
        self._turn = trio.StrictFIFOLock()
        self._limits = sandbox.host.rules.floor.limits
        self._places: frozenset[bytes] = frozenset()

    async def update(self, ending: Ending | None = None) -> None:
        """Bring all three into line with the leases and commands as they are now. Any failure ends the sandbox."""
        ending = ending or Ending(self._sandbox)
        with self._sandbox.failing_closed():
            async with self._turn:
                leases = self._sandbox.leases.granting()
                commands = [command for command in self._sandbox.commands.live() if command.namespace >= 0]
                await self._set_limits(leases, ending)
                await self._show_views([lease for lease in leases if lease.outside], commands, ending)
                for command in commands:
                    leased = any(lease.rights.fresh_home and lease.covers(command.id) for lease in leases)
                    await self._set_home(command, fresh=leased or command.wants_fresh_home)

    async def refresh(self, ask: orders.RefreshViews) -> None:
        """A broker can have nothing shown but a name beside one that a lease has."""
        for lease in self._sandbox.leases.granting():
            folders = {os.path.dirname(path) for path in lease.outside}
            named = ask.neighbours.get(lease.id, ())
            lease.neighbours = {p for p in named if os.path.dirname(p) in folders and p == os.path.normpath(p)}
        await self.update()

    async def _set_limits(self, leases: list[Lease], ending: Ending) -> None:
        floor = self._sandbox.host.rules.floor.limits
        limits = functools.reduce(Limits.raised, (lease.rights.limits for lease in leases), floor)
        if limits != self._limits:
            await in_own_thread(lambda: ending.limit(limits))
            self._limits = limits

    async def _show_views(self, leases: list[Lease], commands: list[Command], ending: Ending) -> None:
        views = self._parts.views
        if not leases and views.idle:
            return
        wanted = {
            command.namespace: {p for x in leases if x.covers(command.id) for p in x.outside | x.neighbours}
            for command in commands
        }
        await self._hold(views.paths().union(*wanted.values()))
        await in_own_thread(lambda: views.reconcile(wanted, ending.withdraw))
        await self._hold(views.paths().union(*wanted.values()))

    async def _hold(self, places: frozenset[bytes]) -> None:
        if places != self._places:
            self._places = places
            await self._parts.broker.order(orders.HoldPlaces(places))

    async def _set_home(self, command: Command, *, fresh: bool) -> None:
        if fresh == command.has_fresh_home:
            return
        command.has_fresh_home = fresh
        if fresh:
            size, contents = self._sandbox.host.rules.floor.disk, self._parts.home_contents
            device = await in_own_thread(
                lambda: layout.cover_home(command.namespace, size, contents, self._parts.owner)
            )
            await self._parts.broker.order(orders.SetHome(command.id, device))
        else:
            await self._parts.broker.order(orders.SetHome(command.id, None))  # first: the number will be another's
            await in_own_thread(lambda: layout.uncover_home(command.namespace))
