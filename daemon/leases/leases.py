"""Grants, renews and ends the leases of one sandbox. Nothing else changes a lease."""

import contextlib
import functools
import itertools
import os
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from typing import TypeVar

import msgspec
import trio

from intentcage.broker.messages import Offer
from intentcage.daemon.caller import Waiting
from intentcage.daemon.leases import closing, labels, trial
from intentcage.daemon.leases.admission import Admission
from intentcage.daemon.leases.approvals import NotOnUse, SandboxApprovals, as_allowed
from intentcage.daemon.leases.asking import Admitted, Asking, as_logged
from intentcage.daemon.leases.budget import Budget
from intentcage.daemon.leases.grant import Prepare
from intentcage.daemon.leases.lease import Lease, State
from intentcage.daemon.leases.offers import kept_offers, offers, standing_offers
from intentcage.daemon.life import Life
from intentcage.daemon.log.log import SandboxLog
from intentcage.daemon.threads import in_own_thread
from intentcage.kernel import clock
from intentcage.policy.intents import NO_RULE, Refusal, Rights, RuledOut
from intentcage.policy.mandate import MANDATE
from intentcage.policy.oversight import WAY_OUT
from intentcage.policy.places import Places
from intentcage.policy.rules import Rules
from intentcage.protocol import messages
from intentcage.protocol.errors import IntentcageError, IntentRefused, LeaseEnded
from intentcage.protocol.log import records
from intentcage.protocol.messages import Cause, LeaseEnd
from intentcage.protocol.units import format_duration, parse_duration
from intentcage.protocol.words import printable

T = TypeVar("T")

MOST_LEASES = 256
REMEMBERED_ENDS = 1024


async def _aside_if_large(asking: Asking, work: Callable[[], T]) -> T:
    """Work on very many patterns must not hold up the loop, which ends every sandbox's leases."""
    values = [value for some in (asking.intent.params or {}).values() for value in some]
    return await in_own_thread(work) if len(values) > 64 or sum(map(len, values)) > 4096 else work()


class LeaseHooks(msgspec.Struct, frozen=True):
    """How the rest of a sandbox has its say, and hears of the outcome. The first two raise Refusal."""

    afford_memory: Callable[[int], None]
    afford_writing: Callable[[Rights], Awaitable[None]]
    refused: Callable[[Asking], None]
    granted: Callable[[Lease], None]
    ended: Callable[[Lease, LeaseEnd], None]
    labelled: Callable[[], Awaitable[None]]
    keeps: Callable[[frozenset[str]], Awaitable[None]]  # labels, before anything is read under them


class Leases:
    def __init__(
        self,
        life: Life,
        log: SandboxLog,
        admission: Admission,
        approvals: SandboxApprovals,
        prepare: Prepare,
        hooks: LeaseHooks,
        on_trial: Rules | None = None,
    ) -> None:
        self._on_trial = on_trial
        self.tried: dict[str, trial.TriedLease] = {}  # for as long as `live` or `ended` has it
        self._life = life
        self._log = log
        self._admission = admission
        self._approvals = approvals
        self._prepare = prepare
        self._hooks = hooks
        self._numbers = itertools.count(1)
        self._budget = Budget()
        self._watching_budget = trio.CancelScope()
        self.live: dict[str, Lease] = {}  # until the end is confirmed
        self.ended: dict[str, LeaseEnd] = {}
        self.labels: frozenset[str] = frozenset()
        self.standing: list[messages.Intent] = []  # of the mandate, those that every command gets on use
        log.on_failure = self._end_unlogged

    def _end_unlogged(self, failure: OSError) -> None:
        """What a lease does must be in the log."""
        if leases := self.granting():
            reason = f"the log cannot be written ({failure.strerror})"
            self._life.start_soon(self.end_each, dict.fromkeys(leases, reason), Cause.REVOKED)

    def granting(self) -> list[Lease]:
        return [lease for lease in self.live.values() if lease.granting]

    @contextlib.contextmanager
    def _refusing(self, asking: Asking) -> Iterator[None]:
        try:
            yield
        except NotOnUse as refusal:  # the log gets the call's denial
            raise IntentcageError(refusal.reason) from refusal
        except Refusal as refusal:
            reason = printable(refusal.reason[:1000])
            name = printable(asking.intent.name[:80])
            at = self._admission.rules.place_of(refusal.rule)
            told = reason, at and records.text(at), isinstance(refusal, RuledOut)
            self._log.write(records.IntentRefused(*asking.logged(refusal.rule), *told))
            self._hooks.refused(asking)
            by = "" if refusal.rule in (NO_RULE, MANDATE) else f" by {refusal.rule}"
            where = f" ({printable(at)})" if at else ""
            raise IntentRefused(name, refusal.rule, f"the intent {name} was refused{by}: {reason}{where}") from refusal

    def _afford(self, *, seconds: float = 0, leases: int = 0) -> None:
        self._budget.afford(self._admission.rules.oversight.budget, clock.now(), seconds=seconds, leases=leases)

    def _afford_lease(self, admitted: Admitted, *, leases: int = 1) -> None:
        asked_for_time = "ttl" in (admitted.asking.intent.params or {})
        self._afford(seconds=admitted.rights.ttl if asked_for_time else 0, leases=leases)
        self._hooks.afford_memory(admitted.rights.limits.memory)

    async def admit(self, asked: Sequence[Asking], waiting: Waiting, *, with_command: bool) -> list[Admitted]:
        """It may wait for a person, so the caller holds no lock. Nobody is asked if the rules refuse one of them."""
        checked: list[Admitted] = []
        for asking in asked:
            tried = await self._try(asking, with_command)
            with self._refusing(asking):
                check = functools.partial(self._admission.check, asking, self.labels, with_command=with_command)
                checked.append(msgspec.structs.replace(await _aside_if_large(asking, check), tried=tried))
                self._afford_lease(checked[-1], leases=len(checked))
        # One lease's first use could end another of the same command, so a person who is there is asked beforehand.
        coming = self._labels_to_ask_about(checked) if self._approvals.somebody_listens else frozenset()
        admitted = {}
        for number, each in sorted(enumerate(checked), key=lambda pair: pair[1].in_mandate):
            with self._refusing(each.asking):
                kept = self.labels | coming if WAY_OUT in each.rights.labels else self.labels
                admitted[number] = await self._approvals.obtain(each, kept, waiting)
        return [admitted[number] for number in sorted(admitted)]

    async def _try(self, asking: Asking, with_command: bool) -> Rights | None:
        """In a thread, since a caller may have chosen those rules."""
        if self._on_trial is None:
            return None
        compare = functools.partial(trial.compare, self._admission, self._on_trial, asking, self.labels, with_command)
        rights, difference = await in_own_thread(compare)
        if difference:
            self._log.write(difference)
        return rights

    def _labels_to_ask_about(self, checked: list[Admitted]) -> frozenset[str]:
        """What these leases will bring, unless a combination that never asks would refuse one of them for that."""
        coming = labels.kept_after_using(each.rights for each in checked)
        with contextlib.suppress(Refusal):
            for each in checked:
                self._admission.questions(each, self.labels | coming)
            return coming
        return frozenset()

    @property
    def rules(self) -> Rules:
        return self._admission.rules

    @property
    def places(self) -> Places:
        return self._admission.places

    async def offers(self, *, inferred: bool) -> tuple[Offer, ...]:
        """What a command can get on use."""
        kept = [as_allowed(each) for each in self._approvals.placeholders.values()]
        if not inferred:
            ports = (as_allowed(each) for each in self.standing if self.rules.leases_on_use(each.name))
            always = standing_offers(self.rules, self.places)
            return *kept_offers(self.rules, kept), *(Offer.of(*each) for each in ports), *always
        standing = await in_own_thread(self._approvals.standing_answers)
        kept += [as_allowed(each.instead) for each in standing if each.instead]
        allowed = [as_allowed(each.intent) for each in standing if each.allowed]
        return offers(self.rules, self.places, [*self._admission.mandate, *allowed], kept)

    def needs_user(self, intent: messages.Intent) -> bool:
        return self._admission.needs_user(intent)

    async def grant(self, admitted: Admitted) -> Lease:
        """Needs `life.working()`. The lease cannot end before `put_in_place`."""
        id = f"l{next(self._numbers)}"
        with self._refusing(admitted.asking):
            if len(self.live) >= MOST_LEASES:
                raise Refusal(admitted.rights.rule, f"a sandbox has at most {MOST_LEASES} leases at once")
            grant = await self._prepare(id, admitted)
            lease = await _aside_if_large(admitted.asking, lambda: Lease(id, admitted, grant))
            try:
                await self._make_ready(lease)
            except BaseException:
                await lease.grant.discard()
                raise
        lease.start(clock.now())
        self.live[id] = lease
        self._budget.granted(id, lease.granted_at)
        self._watch_budget()
        self._life.start_soon(self._end_at_deadline, lease)
        if admitted.asking.for_file:
            self._life.start_soon(self._end_when_closed, lease)
        if self._holds_for_the_sandbox(lease):
            self._approvals.keep_placeholders(lease.asking.intent)
        self._hooks.granted(lease)
        await lease.grant.activate(lease.deadline)
        return lease

    @staticmethod
    def _holds_for_the_sandbox(lease: Lease) -> bool:
        rights = lease.rights
        is_bounded = rights.uses is not None or "ttl" in (lease.asking.intent.params or {})
        return bool(rights.placeholders) and not rights.on_use and not is_bounded

    async def _make_ready(self, lease: Lease) -> None:
        """It ends with the last checks and the record, so the lease must be live before the next await."""
        rights = lease.rights
        await self._hooks.afford_writing(rights)
        if rights.handover or rights.reach.publish:  # no trapped call comes before their use
            coming = self.labels | labels.kept_after_using([rights])
            for other in self.live.values():
                if other.state is State.STARTING:  # of this same start: its end would wait for us
                    self._admission.require_approved(other.admitted, coming)
            await self.note_use(lease)
        await lease.grant.open_network()
        record = await _aside_if_large(lease.asking, lease.record_of_grant)
        at = self.rules.place_of(rights.rule)
        record = msgspec.structs.replace(record, rule_at=at and records.text(at))
        await self._log.ready()
        self._admission.confirm(lease.admitted, self.labels)
        self._afford_lease(lease.admitted)
        if failure := self._log.write(record):
            raise Refusal(rights.rule, f"the log cannot be written ({failure.strerror}), so no lease is granted")
        if self._on_trial and lease.admitted.tried:
            self.tried[lease.id] = trial.TriedLease(lease.asking, rights, lease.admitted.tried, self._on_trial)

    def put_in_place(self, leases: Collection[Lease]) -> None:
        for lease in leases:
            lease.put_in_place()

    async def renew(self, id: str, ttl: str | None) -> messages.Lease:
        lease = self.live.get(id)
        now = clock.now()
        if lease is None or not lease.granting or now >= lease.deadline:
            raise LeaseEnded(f"the lease {printable(id[:40])} has ended. Declare its intent again.")
        rights = lease.rights
        most = lease.granted_at + rights.max_ttl - now
        with self._refusing(lease.asking):
            try:
                seconds = min(rights.ttl, most) if ttl is None else parse_duration(ttl)
            except ValueError as problem:
                raise Refusal(rights.rule, str(problem)) from None
            if seconds > most:
                limit = format_duration(rights.max_ttl)
                reason = f"renewing for {seconds:g}s would pass its max_ttl of {limit}; {most:.1f}s are left"
                raise Refusal(rights.rule, reason)
            self._afford(seconds=0 if ttl is None else seconds)
            if failure := self._log.write(records.LeaseRenewed(id, rights.intent, seconds)):
                raise Refusal(rights.rule, f"the log cannot be written ({failure.strerror}), so no lease is renewed")
        lease.renew(now + seconds)
        if tried := self.tried.get(id):
            tried.renew(now - lease.granted_at)
        await lease.grant.renew(lease.deadline)
        return lease.message(clock.now())

    async def note_use(self, lease: Lease) -> None:
        await self._keep_labels(labels.kept_after_using([lease.rights]), lease.id, lease.why)
        await self._hooks.labelled()

    async def add_labels(self, named: Collection[str], why: str) -> None:
        await self.take_labels(labels.named(named), why)
        await self._hooks.labelled()

    async def take_labels(self, kept: frozenset[str], why: str) -> None:
        await self._keep_labels(kept, None, records.text(why))

    async def _keep_labels(self, kept: frozenset[str], lease: str | None, why: str) -> None:
        """Returns only when the leases that they rule out have ended, also those whose end was under way."""
        if new := kept - self.labels:
            self.labels |= new
            self._log.write(records.LabelAdded(sorted(new), lease, why))
        await self._hooks.keeps(self.labels)
        for each in list(self.live.values()):
            if labels.ruling_out(self._admission, each.admitted, self.labels):
                covered = await self._approvals.covering(each.rights)  # by a yes that came after its grant
                each.admitted = msgspec.structs.replace(each.admitted, approved=each.admitted.approved.union(covered))
        reasons = {each: labels.ruling_out(self._admission, each.admitted, self.labels) for each in self.live.values()}
        ruled_out = {each: reason for each, reason in reasons.items() if reason}
        await self.end_each(ruled_out, Cause.LABELS)
        if ruled_out and self._life.ending:  # their end may have failed
            raise self._life.ended_error()

    def set_rules(self, admission: Admission) -> None:
        """For what is asked from now on. `regrant_all` holds the live leases to them."""
        self._admission = admission
        self._approvals.set_rules(admission)

    async def regrant_all(self) -> int:
        """Ends what the rules would not grant, and cuts what they would grant for less long. Returns how many ended."""
        refused = {}
        for lease in self.granting():
            try:
                max_ttl = self._admission.regrant(lease.admitted, self.labels).max_ttl
            except Refusal as refusal:
                refused[lease] = f"{refusal.rule}: {refusal.reason}"
                continue
            if lease.granting and max_ttl < lease.rights.max_ttl:
                lease.shorten(max_ttl)
                await lease.grant.renew(lease.deadline)
        await self.end_each(refused, Cause.RULES_CHANGED)
        self._watch_budget()
        return len(refused)

    def _watch_budget(self) -> None:
        self._watching_budget.cancel()
        if self._admission.rules.oversight.budget.time:
            self._watching_budget = trio.CancelScope()
            self._life.start_soon(self._end_when_spent, self._watching_budget)

    async def _end_when_spent(self, watching: trio.CancelScope) -> None:
        with watching:
            while seconds := self._budget.lasts(self._admission.rules.oversight.budget, clock.now()):
                await trio.sleep(seconds)
            if seconds is None:
                return
        if not watching.cancel_called:
            await self.end_all(Cause.BUDGET, reason="budget.time: the sandbox's leased time is spent")

    async def _end_at_deadline(self, lease: Lease) -> None:
        with lease.while_granting:
            while clock.now() < lease.deadline:
                await lease.grant.timer()
        await self.end(lease, Cause.DEADLINE)

    async def _end_when_closed(self, lease: Lease) -> None:
        if await closing.until_closed(lease):
            await self.end(lease, Cause.CLOSED)

    async def revoke(self, id: str) -> LeaseEnd | None:
        if id in self.live:
            await self.end(self.live[id], Cause.REVOKED)
        return self.ended.get(id)

    async def end_all(self, cause: Cause, command: str | None = None, reason: str | None = None) -> None:
        chosen = [lease for lease in self.live.values() if command is None or lease.command == command]
        await self.end_each(dict.fromkeys(chosen, reason), cause)

    async def end_each(self, reasons: Mapping[Lease, str | None], cause: Cause) -> None:
        async def end(lease: Lease) -> None:
            with contextlib.suppress(IntentcageError):  # it has ended the sandbox
                await self.end(lease, Cause.SANDBOX_ENDED if self._life.ending else cause, reasons[lease])

        if len(reasons) == 1:
            await end(*reasons)
        elif reasons:
            async with trio.open_nursery() as nursery:
                for lease in reasons:
                    nursery.start_soon(end, lease)

    async def end(self, lease: Lease, cause: Cause, reason: str | None = None) -> None:
        """Returns, and logs, only when the kernel has confirmed. It waits for no start and for no other lease."""
        await lease.past(State.STARTING)
        if lease.state is State.LIVE:
            lease.stop()
            if lease.rights.placeholders and lease.command is None and cause is Cause.REVOKED:
                self._approvals.drop_placeholders(lease.asking.intent)
            self._budget.stopped(lease.id, clock.now())
            if clock.now() >= lease.deadline:
                cause = Cause.DEADLINE
                reason = None
            try:
                with self._life.failing_closed():
                    await self._take_back(lease, cause, reason)
            finally:
                lease.abandon()
        await lease.past(State.ENDING)
        if lease.state is State.ABANDONED:
            raise self._life.ended_error()

    async def _take_back(self, lease: Lease, cause: Cause, reason: str | None) -> None:
        age = min(clock.now(), lease.deadline) - lease.granted_at
        revoked = await lease.grant.revoke()
        if (tried := self.tried.get(lease.id)) and (difference := tried.end(age, revoked.uses)):
            self._log.write(difference)
        used, unused = lease.usage.split(as_logged(lease.listing))
        self._log.write(
            records.LeaseEnded(
                lease=lease.id,
                intent=lease.rights.intent,
                command=lease.command,
                cause=cause,
                uses=revoked.uses,
                holders=revoked.holders,
                removed=[],
                used=used,
                unused=unused,
                reason=reason,
                left_behind=list(map(records.text, revoked.left_behind)),
            )
        )
        lease.finish()
        del self.live[lease.id]
        left_behind = [os.fsdecode(self._admission.places.shown(path)) for path in revoked.left_behind]
        end = LeaseEnd(lease.id, lease.rights.intent, cause, revoked.holders, reason, left_behind)
        self.ended[lease.id] = end
        if len(self.ended) > REMEMBERED_ENDS:
            del self.ended[oldest := next(iter(self.ended))]
            self.tried.pop(oldest, None)
        self._hooks.ended(lease, end)

    async def settle(self) -> None:
        """Wait for the ends that are under way, so that an outcome can tell of them."""
        for lease in [lease for lease in self.live.values() if lease.state is State.ENDING]:
            await lease.past(State.ENDING)

    def abandon_all(self) -> None:
        """When the sandbox has gone."""
        for lease in self.live.values():
            lease.abandon()
