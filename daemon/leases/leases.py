"""Grants, renews and ends the leases of one sandbox."""

import contextlib
import functools
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import trio

from intentcage.broker import messages as orders
from intentcage.daemon.caller import Waiting
from intentcage.daemon.leases.lease import Admitted, Asking, By, Lease, as_logged
from intentcage.daemon.linux.grants.ending import Ending
from intentcage.daemon.linux.grants.handover import Handed
from intentcage.daemon.linux.grants.lease_trees import LeaseTrees
from intentcage.daemon.sandbox.command import Command
from intentcage.daemon.threads import in_own_thread
from intentcage.kernel import clock
from intentcage.policy import intents
from intentcage.policy.intents import Refusal
from intentcage.policy.oversight import WAY_OUT
from intentcage.policy.units import format_duration, parse_duration
from intentcage.protocol import messages
from intentcage.protocol.errors import IntentcageError, IntentRefused, LeaseEnded
from intentcage.protocol.log import records
from intentcage.protocol.messages import Cause
from intentcage.protocol.words import printable

if TYPE_CHECKING:
    from intentcage.daemon.sandbox.sandbox import Sandbox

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

    @contextlib.contextmanager
    def _refusing(self, asking: Asking) -> Iterator[None]:
        try:
            yield
        except Refusal as refusal:
            reason, name = printable(refusal.reason[:1000]), printable(asking.intent.name[:80])
            self._sandbox.log.write(records.IntentRefused(*asking.logged(refusal.rule), reason))
            self._sandbox.alerts.refused(asking)
            by = "" if refusal.rule == intents.NO_RULE else f" by {refusal.rule}"
            raise IntentRefused(name, refusal.rule, f"the intent {name} was refused{by}: {reason}") from refusal

    async def admit(self, asked: Sequence[Asking], waiting: Waiting, *, with_command: bool) -> list[Admitted]:
        """Nobody is asked to approve one intent of a command if the rules refuse another."""
        admission, checked, admitted = self._sandbox.admission, [], []
        for asking in asked:
            with self._refusing(asking):
                checked.append(admission.check(asking, with_command=with_command))
                self._sandbox.budget.afford(0, leases=len(checked))
        for each in checked:
            with self._refusing(each.asking):
                admitted.append(await admission.approve(each, waiting))
        return admitted

    def _command_for(self, asking: Asking) -> Command | None:
        command = self._sandbox.commands.get(asking.command) if asking.command else None
        # An agent's background process may still ask. Its lease ends with its connection.
        if command and (command.gone or (command.exited.is_set() and asking.by is not By.AGENT)):
            raise IntentcageError(f"the command {command.id} has ended, so it can be given no lease")
        return command

    async def declare(self, asking: Asking, waiting: Waiting = contextlib.nullcontext) -> Lease:
        self._command_for(asking)
        (admitted,) = await self.admit([asking], waiting, with_command=False)
        async with self._sandbox.working():
            self._sandbox.require_running()
            command = self._command_for(asking)
            lease = await self.grant(admitted)
            lease.in_place.set()
            if lease.has_effects:
                await self._sandbox.effects.update()
            if command and command.exited.is_set() and asking.by is not By.AGENT:
                await self.end(lease, Cause.COMMAND_ENDED)
            return lease

    async def grant(self, admitted: Admitted) -> Lease:
        """Needs `sandbox.working()`. The lease cannot end until its `in_place` is set."""
        sandbox, site, empty = self._sandbox, self._sandbox.parts.site, self._sandbox.host.empty_namespace
        asking, rights = admitted.asking, admitted.rights
        lease = Lease(f"l{next(self._numbers)}", admitted, site.places)

        def prepare() -> LeaseTrees:
            if asking.descriptor is not None:
                lease.handed = Handed(lease.held, asking.descriptor, site, rights, lease.id, empty)
            return LeaseTrees(lease.held, lent, site, rights, empty)

        with contextlib.ExitStack() as lent, contextlib.ExitStack() as undo:
            undo.push(lease.held)
            with self._refusing(asking):
                if len(self.live) >= MOST_LEASES:
                    raise Refusal(rights.rule, f"a sandbox has at most {MOST_LEASES} leases at once")
                trees = await in_own_thread(prepare)
                await sandbox.limits.admit(lease)
                if rights.handover or rights.reach.publish:  # no trapped call comes before their use
                    for other in self.live.values():
                        if not other.in_place.is_set():  # of this same start: its end would wait for us
                            sandbox.admission.require_approved(other.admitted, rights.labels - {WAY_OUT})
                    await sandbox.labels.on_use(lease)
                if rights.reach:
                    await sandbox.network.add(lease)
                try:
                    sandbox.admission.confirm(admitted)
                    if failure := sandbox.log.write(lease.granted()):
                        reason = f"the log cannot be written ({failure.strerror}), so no lease is granted"
                        raise Refusal(rights.rule, reason)
                except Refusal:
                    await sandbox.network.stop(lease)
                    raise
            undo.pop_all()
            lease.attached = trees.attached + (lease.handed.attached if lease.handed else [])
            lease.granted_at = clock.now()
            lease.run_until(lease.granted_at + rights.ttl)
            self.live[lease.id] = lease
            sandbox.start_soon(self._watch, lease)
            sandbox.limits.granted(lease)
            sandbox.budget.granted()
            sandbox.alerts.granted(lease)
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
        with self._refusing(lease.asking):
            try:
                seconds = min(rights.ttl, most) if ttl is None else parse_duration(ttl)
            except ValueError as problem:
                raise Refusal(rights.rule, str(problem)) from None
            if seconds > most:
                limit = format_duration(rights.max_ttl)
                reason = f"renewing for {seconds:g}s would pass its max_ttl of {limit}; {most:.1f}s are left"
                raise Refusal(rights.rule, reason)
            self._sandbox.budget.afford(0 if ttl is None else seconds)
            if failure := self._sandbox.log.write(records.LeaseRenewed(id, rights.intent, seconds)):
                raise Refusal(rights.rule, f"the log cannot be written ({failure.strerror}), so no lease is renewed")
        await self.run_until(lease, now + seconds)
        return lease.message()

    async def run_until(self, lease: Lease, deadline: float) -> None:
        lease.run_until(deadline)
        await self._sandbox.parts.broker.order(orders.RenewLease(lease.id, deadline))

    async def revoke(self, id: str) -> messages.LeaseEnd | None:
        if id in self.live:
            await self.end(self.live[id], Cause.REVOKED)
        return self.ended.get(id)

    async def end_all(self, cause: Cause, command: Command | None = None, reason: str | None = None) -> None:
        chosen = [lease for lease in self.live.values() if command is None or lease.command == command.id]
        await self.end_each(dict.fromkeys(chosen, reason), cause)

    async def end_each(self, reasons: Mapping[Lease, str | None], cause: Cause) -> None:
        async def end(lease: Lease) -> None:
            with contextlib.suppress(IntentcageError):  # it has ended the sandbox
                await self.end(lease, Cause.SANDBOX_ENDED if self._sandbox.ending else cause, reasons[lease])

        if len(reasons) == 1:
            await end(*reasons)
        elif reasons:
            async with trio.open_nursery() as nursery:
                for lease in reasons:
                    nursery.start_soon(end, lease)

    async def end(self, lease: Lease, cause: Cause, reason: str | None = None) -> None:
        """Returns, and logs, only when the kernel has confirmed. It waits for no start and for no other lease."""
        await lease.in_place.wait()
        if not lease.stopped:
            lease.stopped = True
            lease.watching.cancel()
            self._sandbox.budget.stopped(lease)
            if clock.now() >= lease.deadline:
                cause, reason = Cause.DEADLINE, None
            try:
                with self._sandbox.failing_closed():
                    await self._end(lease, cause, reason)
            finally:
                lease.over.set()
        await lease.over.wait()
        if lease.id in self.live:
            raise IntentcageError(f"the sandbox has ended: {self._sandbox.ending}")

    async def _end(self, lease: Lease, cause: Cause, reason: str | None) -> None:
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

        left = [os.fsdecode(sandbox.parts.site.places.shown(path)) for path in stopped.left_behind]
        end = messages.LeaseEnd(lease.id, lease.rights.intent, cause, ending.holders, reason, left)
        used, unused = lease.usage.split(as_logged(lease.listing))
        told = (
            stopped.count,
            end.holders,
            list[str](),
            used,
            unused,
            reason,
            list(map(records.text, stopped.left_behind)),
        )
        sandbox.log.write(records.LeaseEnded(lease.id, end.intent, lease.command, cause, *told))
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
        sandbox.start_soon(sandbox.alerts.ended, lease)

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
