"""What live leases change besides the broker's answers: the sandbox's limits, commands' views and their homes."""

import contextlib
import functools
import os
import time
from collections.abc import Collection

import trio

from intentcage.broker import messages as orders
from intentcage.daemon.life import Life
from intentcage.daemon.linux.blank import BlankSandbox
from intentcage.daemon.linux.furnishing import Furnishing
from intentcage.daemon.linux.grants.attached import Attached
from intentcage.daemon.linux.grants.ending import Unconfirmed
from intentcage.daemon.linux.grants.holdings import CommandHolding, Holdings, LeaseHolding
from intentcage.daemon.linux.grants.sever import Claim, Severing
from intentcage.daemon.linux.grants.tracing import Stopper, Tracing
from intentcage.daemon.linux.grants.views import Views
from intentcage.daemon.threads import in_own_thread
from intentcage.kernel import files
from intentcage.policy.patterns import is_under
from intentcage.policy.rules import Floor, Limits
from intentcage.protocol.messages import Fate, Holder
from intentcage.protocol.words import lossless

Found = dict[int, Holder]
"""Gets the processes that had to be severed or killed."""


def _needs_fresh_home(command: CommandHolding, leases: list[LeaseHolding]) -> bool:
    return command.wants_fresh_home or any(lease.rights.fresh_home and lease.covers(command.id) for lease in leases)


class Effects:
    def __init__(
        self,
        life: Life,
        blank: BlankSandbox,
        furnishing: Furnishing,
        holdings: Holdings,
        tracing: Tracing,
        floor: Floor,
    ) -> None:
        self._life = life
        self._broker = blank.broker
        self._furnishing = furnishing
        self._holdings = holdings
        self._tracing = tracing
        self._floor = floor
        self._views = Views(furnishing.trees, furnishing.home, blank.root, blank.writable_root)
        self._base = blank.namespace
        self._turn = trio.StrictFIFOLock()
        self._limits = floor.limits
        self._unclaimed: Found = {}
        self._mount_points: frozenset[bytes] = frozenset()

    def set_rules(self, floor: Floor) -> None:
        self._floor = floor

    async def update(self, found: Found | None = None) -> None:
        """Bring all three into line with the leases and commands as they are now. Any failure ends the sandbox."""
        with self._life.failing_closed():
            async with self._turn:
                if found is not None:
                    found |= self._unclaimed
                    self._unclaimed = {}
                else:  # this update may come first, and do the work of a lease's end
                    found = self._unclaimed if any(each.revoking for each in self._holdings.leases.values()) else {}
                leases = self._holdings.granting()
                commands = [each for each in self._holdings.commands.values() if each.namespace >= 0 and not each.gone]
                await self._set_limits(leases, found)
                showing = [lease for lease in leases if lease.outside]
                has_home = bool(self._furnishing.home.path)  # a machine's may be its workspace
                if changing := [x for x in commands if has_home and x.has_fresh_home != _needs_fresh_home(x, leases)]:
                    # A view in a home that is covered could never be unmounted.
                    await self._show_views(showing, commands, found, homeless=changing)
                for command in changing:
                    await self._change_home(command)
                await self._show_views(showing, commands, found)

    async def refresh(self, ask: orders.RefreshViews) -> None:
        """A broker can have nothing shown but a name beside one that a lease has."""
        for lease in self._holdings.granting():
            folders = {os.path.dirname(path) for path in lease.outside}
            named = ask.neighbours.get(lease.id, ())
            lease.neighbours = {p for p in named if os.path.dirname(p) in folders and p == os.path.normpath(p)}
        await self.update()

    async def _set_limits(self, leases: list[LeaseHolding], found: Found) -> None:
        limits = functools.reduce(Limits.raised, (lease.rights.limits for lease in leases), self._floor.limits)
        if limits != self._limits:
            await in_own_thread(lambda: self._limit(limits, found))
            self._limits = limits

    def _limit(self, limits: Limits, found: Found) -> None:
        """Kill the largest process, until the rest fits."""
        while not self._tracing.cgroup.limit(limits):
            sizes = []
            groups = self._tracing.commands()
            for command, group in groups.items():
                for pid in group.processes():
                    with contextlib.suppress(OSError):
                        pages = files.read_small(f"/proc/{pid}/statm").split()[1]
                        name = files.read_small(f"/proc/{pid}/comm")
                        sizes.append((int(pages), pid, command, lossless(name[:-1])))
            if not sizes:
                raise Unconfirmed(
                    "its private tmpfs holds more than the memory limit that came back with a lease's end"
                )
            _, pid, command, program = max(sizes)
            found[pid] = Holder(command, pid, program, Fate.KILLED, "the sandbox was over its memory limit")
            groups[command].kill(pid)
            while pid in groups[command].processes():
                time.sleep(0.001)

    def _reconcile(self, wanted: dict[int, set[bytes]], found: Found) -> None:
        with contextlib.ExitStack() as stack:
            stoppers: list[Stopper] = []  # made when it is first needed, which mostly is never

            def withdraw(view: Attached) -> None:
                if view.seal():
                    return
                if not stoppers:
                    stack.enter_context(self._tracing.turn)
                    stoppers.append(Stopper(self._tracing, stack, lambda: None))
                claim = Claim(lambda _: True, [view])
                try:
                    if not Severing(stoppers[0], [claim], lambda _: None).run():
                        raise Unconfirmed
                finally:
                    stoppers[0].release(stoppers[0].tracees)
                    found.update(claim.found)

            self._views.reconcile(wanted, withdraw)

    async def _show_views(
        self,
        leases: list[LeaseHolding],
        commands: list[CommandHolding],
        found: Found,
        homeless: Collection[CommandHolding] = (),
    ) -> None:
        views = self._views
        if not leases and views.idle:
            return
        wanted = {
            command.namespace: {p for x in leases if x.covers(command.id) for p in x.outside | x.neighbours}
            for command in commands
        }
        home = self._furnishing.home.path
        for command in homeless:
            wanted[command.namespace] = {path for path in wanted[command.namespace] if not is_under(path, home)}
        await self._hold(views.paths().union(*wanted.values()))
        await in_own_thread(lambda: self._reconcile(wanted, found))
        await self._hold(views.paths().union(*wanted.values()))

    async def _hold(self, paths: frozenset[bytes]) -> None:
        if paths != self._mount_points:
            self._mount_points = paths
            await self._broker.order(orders.SetMountPoints(paths))

    async def _change_home(self, command: CommandHolding) -> None:
        home = self._furnishing.home
        command.has_fresh_home = not command.has_fresh_home
        device = None
        if command.has_fresh_home:
            contents = self._furnishing.home_contents
            device = await in_own_thread(lambda: home.cover(command.namespace, self._base, self._floor.disk, contents))
        else:
            await in_own_thread(lambda: home.uncover(command.namespace, self._base))
        await self._broker.order(orders.SetHome(command.id, device))
