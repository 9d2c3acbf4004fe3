"""Grants, renews and ends the leases of one sandbox."""

import contextlib
import functools
import itertools
from typing import TYPE_CHECKING

import trio

from intentcage.broker import messages as orders
from intentcage.daemon import records
from intentcage.daemon.command import Command
from intentcage.daemon.ending import Ending
from intentcage.daemon.handover import Handed
from intentcage.daemon.lease import Asking, Lease
from intentcage.daemon.lease_trees import LeaseTrees
from intentcage.daemon.threads import in_own_thread
from intentcage.kernel import clock
from intentcage.policy import intents
from intentcage.policy.intents import Refusal, Rights
from intentcage.policy.units import format_duration, parse_duration
from intentcage.protocol import messages
from intentcage.protocol.errors import IntentcageError, IntentRefused, LeaseEnded
from intentcage.protocol.messages import Cause
from intentcage.protocol.words import printable

if TYPE_CHECKING:
    from intentcage.daemon.sandbox import Sandbox

MOST_LEASES = 256
REMEMBERED_ENDS = 1024

_LOOK_AGAIN_SECONDS = 0.1
_BROKER_SECONDS = 0.02
_REPLY_SECONDS = 0.002


class Leases:
    def __init__(self, sandbox: "Sandbox") -> None:
        self._sandbox = sandbox
        self._numbers = itertools.count(1)
        self.live: dict[str, Lease] = {}
        self.ended: dict[str, messages.LeaseEnd] = {}

    def refuse(self, asking: Asking, refusal: Refusal) -> IntentRefused:
        reason, name = printable(refusal.reason[:1000]), printable(asking.intent.name[:80])
        self._sandbox.log.write(records.IntentRefused(*asking.logged(refusal.rule), reason))
        by = "" if refusal.rule == intents.NO_RULE else f" by {refusal.rule}"
        return IntentRefused(name, refusal.rule, f"the intent {name} was refused{by}: {reason}")

    def rights_for(self, asking: Asking, *, with_command: bool) -> Rights:
        intent, rules, places = asking.intent, self._sandbox.host.rules, self._sandbox.parts.site.places
        try:
            if asking.by == "agent" and intent.name not in rules.floor.agent_intents:
                allowed = ", ".join(sorted(rules.floor.agent_intents))
                raise Refusal("sandbox.agent_intents", f"an agent may declare only these for itself: {allowed}")
            rights = intents.grant(
                rules, places, intent.name, intent.params or {}, intent.why or "", with_command=with_command
            )
            if rights.handover and asking.descriptor is None:
                raise Refusal(rights.rule, "only the controller can hand over a descriptor")
        except Refusal as refusal:
            raise self.refuse(asking, refusal) from None
        return rights

    async def declare(self, asking: Asking) -> Lease:
        rights = self.rights_for(asking, with_command=False)
        async with self._sandbox.working():
            command = self._sandbox.commands.get(asking.command) if asking.command else None
            # An agent's background process may still ask. Its lease ends with its connection.
            if command and (command.gone or (command.exited.is_set() and asking.by != "agent")):
                raise IntentcageError(f"the command {command.id} has ended, so it can be given no lease")
            lease = await self.grant(asking, rights)
            lease.in_place.set()
            if lease.has_effects:
                await self._sandbox.effects.update()
            if command and command.exited.is_set() and asking.by != "agent":
                await self.end(lease, Cause.COMMAND_ENDED)
            return lease

    async def grant(self, asking: Asking, rights: Rights) -> Lease:
        """Needs `sandbox.working()`. The lease cannot end until its `in_place` is set."""
        sandbox, site, empty = self._sandbox, self._sandbox.parts.site, self._sandbox.host.empty_namespace
        if len(self.live) >= MOST_LEASES:
            raise self.refuse(asking, Refusal(rights.rule, f"a sandbox has at most {MOST_LEASES} leases at once"))
        lease = Lease(f"l{next(self._numbers)}", asking, rights, site.places)

        def prepare() -> LeaseTrees:
            if asking.descriptor is not None:
                lease.handed = Handed(lease.held, asking.descriptor, site, rights, lease.id, empty)
            return LeaseTrees(lease.held, lent, site, rights, empty)

        with contextlib.ExitStack() as lent, contextlib.ExitStack() as undo:
            undo.push(lease.held)
            try:
                trees = await in_own_thread(prepare)
                if rights.reach:
                    await sandbox.network.add(lease)
                if failure := sandbox.log.write(lease.granted()):
                    await sandbox.network.stop(lease)
                    raise Refusal(
                        rights.rule, f"the log cannot be written ({failure.strerror}), so no lease is granted"
                    )
            except Refusal as refusal:
                raise self.refuse(asking, refusal) from None
            undo.pop_all()
            lease.attached = trees.attached + (lease.handed.attached if lease.handed else [])
            lease.granted_at = clock.now()
            lease.run_until(lease.granted_at + rights.ttl)
            self.live[lease.id] = lease
            sandbox.start_soon(self._watch, lease)
            if lease.outside:
                sandbox.start_soon(self._look_again, lease)
            order = orders.AddLease(lease.id, rights, lease.deadline, lease.command, tuple(trees.trees))
            await sandbox.parts.broker.order(order, [*trees.fds, *([lease.handed.inner] if lease.handed else [])])
        return lease

    def granting(self) -> list[Lease]:
        return [lease for lease in self.live.values() if not lease.stopped]

    async def _watch(self, lease: Lease) -> None:
        with lease.watching:
            while clock.now() < lease.deadline:
                await trio.lowlevel.wait_readable(lease.timer)
        await self.end(lease, Cause.DEADLINE)

    async def _look_again(self, lease: Lease) -> None:
        """The host may make or replace a leased path outside the floor."""
        while not lease.stopped:
            await trio.sleep(_LOOK_AGAIN_SECONDS)
            await self._sandbox.effects.update()

    async def renew(self, id: str, ttl: str | None) -> messages.Lease:
        lease, now = self.live.get(id), clock.now()
        if lease is None or lease.stopped or now >= lease.deadline:
            raise LeaseEnded(f"the lease {printable(id[:40])} has ended. Declare its intent again.")
        rights, most = lease.rights, lease.granted_at + lease.rights.max_ttl - now
        try:
            seconds = min(rights.ttl, most) if ttl is None else parse_duration(ttl)
            if seconds > most:
                limit = format_duration(rights.max_ttl)
                raise ValueError(f"renewing for {seconds:g}s would pass its max_ttl of {limit}; {most:.1f}s are left")
            if failure := self._sandbox.log.write(records.LeaseRenewed(id, rights.intent, seconds)):
                raise ValueError(f"the log cannot be written ({failure.strerror}), so no lease is renewed")
        except ValueError as problem:
            raise self.refuse(lease.asking, Refusal(rights.rule, str(problem))) from None
        lease.run_until(now + seconds)
        await self._sandbox.parts.broker.order(orders.RenewLease(id, lease.deadline))
        return lease.message()

    async def revoke(self, id: str) -> messages.LeaseEnd | None:
        if id in self.live:
            await self.end(self.live[id], Cause.REVOKED)
        return self.ended.get(id)

    async def end_all(self, cause: Cause, command: Command | None = None) -> None:
        async def end(lease: Lease) -> None:
            with contextlib.suppress(IntentcageError):  # it has ended the sandbox
                await self.end(lease, Cause.SANDBOX_ENDED if self._sandbox.ending else cause)

        async with trio.open_nursery() as nursery:
            for lease in self.live.values():
                if command is None or lease.command == command.id:
                    nursery.start_soon(end, lease)

    async def end(self, lease: Lease, cause: Cause) -> None:
        """Returns, and logs, only when the kernel has confirmed. It waits for no start and for no other lease."""
        await lease.in_place.wait()
        if not lease.stopped:
            lease.stopped = True
            lease.watching.cancel()
            try:
                with self._sandbox.failing_closed():
                    await self._end(lease, Cause.DEADLINE if clock.now() >= lease.deadline else cause)
            finally:
                lease.over.set()
        await lease.over.wait()
        if lease.id in self.live:
            raise IntentcageError(f"the sandbox has ended: {self._sandbox.ending}")

    async def _end(self, lease: Lease, cause: Cause) -> None:
        sandbox, broker, ending = self._sandbox, self._sandbox.parts.broker, Ending(self._sandbox, lease)
        ticket = await broker.send(orders.StopLease(lease.id))
        closed = trio.Event()

        async def close_connections() -> None:
            await sandbox.network.stop(lease)
            closed.set()

        if lease.rights.reach:
            sandbox.start_soon(close_connections)
        # The seal must wait for a broker that is busy, but holders must not gain by that.
        for seconds, parked in ((_BROKER_SECONDS, False), (_BROKER_SECONDS * 10, True)):
            with trio.move_on_after(seconds):
                await ticket.wait()
            if ticket.answered.is_set():
                break
            await in_own_thread(functools.partial(ending.cut_off, parked=parked))
        stopped = await broker.wait(ticket)
        flushed = await broker.send(orders.Flush("")) if stopped.records_pending else None
        await in_own_thread(ending.seal)
        if lease.has_effects:
            await sandbox.effects.update(ending)
        if lease.rights.reach:
            await closed.wait()
        if flushed:
            await broker.wait(flushed)

        end = messages.LeaseEnd(lease.id, lease.rights.intent, cause, ending.holders)
        removed = [records.text(path) for path in stopped.removed]
        sandbox.log.write(
            records.LeaseEnded(lease.id, end.intent, lease.command, cause, stopped.count, end.holders, removed)
        )
        del self.live[lease.id]
        self.ended[lease.id] = end
        if len(self.ended) > REMEMBERED_ENDS:
            del self.ended[next(iter(self.ended))]
        for command in sandbox.commands.all.values():
            held = [holder for holder in end.holders if holder.command == command.id]
            for holder in held:
                command.add_holder(holder, end.intent)
            if not command.finished.is_set() and (held or lease.covers(command.id)):
                command.add_lease_end(end)
        sandbox.start_soon(_free, lease)

    async def settle(self) -> None:
        """Wait for the ends that are under way, so that an outcome can tell of them."""
        for lease in [lease for lease in self.live.values() if lease.stopped]:
            await lease.over.wait()


async def _free(lease: Lease) -> None:
    """Freeing a namespace takes a while, and whoever waits for the lease's end need not wait for that."""
    try:
        await trio.sleep(_REPLY_SECONDS)
    finally:
        await in_own_thread(lease.held.close)
