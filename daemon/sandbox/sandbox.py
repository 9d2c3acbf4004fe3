"""One sandbox: it owns its rules, its backend, its commands and its leases, and connects them."""

import contextlib
import functools
import os
import re
from collections.abc import AsyncIterator, Awaitable, Callable

import msgspec
import trio

from intentcage.broker import messages as broker
from intentcage.daemon.caller import Caller, Waiting
from intentcage.daemon.jobs import Workplace
from intentcage.daemon.leases import trial
from intentcage.daemon.leases.admission import Admission, for_host_ports, mandate_of
from intentcage.daemon.leases.approval_queue import ApprovalQueue
from intentcage.daemon.leases.approvals import Asker, SandboxApprovals
from intentcage.daemon.leases.asking import Asking
from intentcage.daemon.leases.lease import Lease
from intentcage.daemon.leases.leases import LeaseHooks, Leases
from intentcage.daemon.life import Life
from intentcage.daemon.log.log import Log, LogFile, SandboxLog, warn
from intentcage.daemon.sandbox import declaring, verdicts
from intentcage.daemon.sandbox.alerts import Alerts
from intentcage.daemon.sandbox.backend import Backend, CommandExited, Event, Platform
from intentcage.daemon.sandbox.bounds import idle
from intentcage.daemon.sandbox.bounds.expiry import Expiry
from intentcage.daemon.sandbox.bounds.limits import LimitWatch
from intentcage.daemon.sandbox.command import Command
from intentcage.daemon.sandbox.commands import Commands
from intentcage.daemon.sandbox.freezer import Freezer
from intentcage.daemon.sandbox.interpreters import Interpreters
from intentcage.daemon.sandbox.new_outputs import NewOutputs
from intentcage.daemon.sandbox.questions import Questions
from intentcage.daemon.sandbox.spawner import Spawner
from intentcage.daemon.settings import InForce, OnTrial
from intentcage.daemon.stores.remembered import RememberedAnswers
from intentcage.daemon.stores.systems.machines import Header
from intentcage.daemon.stores.systems.preparing import objection
from intentcage.daemon.stores.systems.system import System
from intentcage.daemon.threads import in_own_thread
from intentcage.kernel import clock
from intentcage.policy.intents import Refusal
from intentcage.policy.mandate import Allowed
from intentcage.policy.oversight import PRIVATE
from intentcage.policy.places import Places
from intentcage.policy.rules import Rules
from intentcage.protocol import messages
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.log import records
from intentcage.protocol.messages import Cause
from intentcage.protocol.redaction import redacted
from intentcage.protocol.units import format_duration
from intentcage.protocol.words import format_intent, printable

_OUTCOMES_SECONDS = 5  # for killed commands to get theirs
_SHOWN_TASK = 8192


class Services(msgspec.Struct, frozen=True):
    """What all sandboxes of a daemon share."""

    platform: Platform
    log: Log
    approvals: ApprovalQueue
    remembered: RememberedAnswers
    over_memory_quota: Callable[[int, Rules, int], str | None]  # why a user may not have so much more
    share_labels: Callable[["Sandbox"], Awaitable[None]]


class Sandbox:
    def __init__(
        self,
        services: Services,
        life: Life,
        backend: Backend,
        log: SandboxLog,
        rules: Rules,
        caller: Caller,
        request: messages.CreateSandbox,
        mandate: tuple[Allowed, ...],
        on_trial: Rules | None,
    ) -> None:
        self.id = backend.description.id
        self.name = request.name
        self.session = request.session
        self.request = request
        self.life = life
        self.backend = backend
        self.log = log
        self.rules = rules
        self.caller = caller
        self.mandate = mandate
        self.task = redacted((request.task or "")[:_SHOWN_TASK])
        self.workspace = os.fsdecode(backend.places.workspace)
        self.started_at = clock.now()
        self.idle = None if request.name is None else idle.IdleTimer(request.idle)
        self.ended = trio.Event()
        self._over_memory_quota = services.over_memory_quota

        admission = self._admission(backend.places)
        asker = Asker(caller.uid, self.workspace, self.task, self.session)
        approvals = SandboxApprovals(services.approvals, services.remembered, life, log, asker, admission)
        hooks = LeaseHooks(
            afford_memory=self._afford_memory,
            afford_writing=lambda rights: self.limits.afford_writing(rights),
            refused=lambda asking: self._alerts.refused(asking),
            granted=self._on_grant,
            ended=self._on_lease_end,
            labelled=lambda: services.share_labels(self),
            keeps=self._keep_labels,
        )
        self.commands = Commands(life, log)
        self.leases = Leases(life, log, admission, approvals, backend.prepare, hooks, on_trial)
        self.leases.standing = list(for_host_ports(rules, backend.places, request.host_ports or ()))
        self.limits: LimitWatch = LimitWatch(life, backend, self.commands, self.leases, rules)
        self.limits.caches.lasts = request.lasting_home is not None
        self._outputs = NewOutputs(rules.history, backend.places)
        self.freezer = Freezer(life, backend)
        self.expiry = Expiry(life, backend, request.lifetime)
        self._captured_after: int | None = None  # so many commands, all of which had ended
        self.spawner = Spawner(life, log, backend, self.commands, self.leases, approvals, self.limits)
        self.interpreters = Interpreters(life, log, backend, self.commands, self.leases, self.spawner)
        self._alerts: Alerts = Alerts(life, log, backend, self.leases, self.freezer, services.approvals, rules)
        self._questions = Questions(life, backend, self.commands, self.leases)

    def _admission(self, places: Places) -> Admission:
        return Admission(self.rules, places, bool(self.backend.description.stage), self.mandate)

    async def declare(self, asking: Asking, waiting: Waiting) -> messages.Lease:
        return await declaring.declare(self.life, self.commands, self.leases, asking, waiting)

    async def share_labels_of(self, other: "Sandbox") -> None:
        if labels := other.leases.labels:
            with contextlib.suppress(IntentcageError):  # this one has ended
                await self.leases.take_labels(labels, f"the sandbox {other.id} of the same session has it")

    async def _keep_labels(self, labels: frozenset[str]) -> None:
        if self.backend.machine:
            with self.life.failing_closed():
                await self.backend.machine.keep_labels(labels)

    async def capture(self) -> Header:
        """Its files and labels at one moment, for a snapshot or a fork."""
        machine, system = self.backend.machine, self.backend.description.system
        if not machine:
            raise IntentcageError("a snapshot has what a sandbox has changed in its image, and this one has no image")
        if system.kit:
            raise IntentcageError(f"snapshot cannot be used with the isolation {system.isolation}")
        async with self.freezer.pausing(lambda: bool(self.commands.live())):
            again = self._captured_after != self.commands.started
            is_idle, self._captured_after = not self.commands.live(), None
            files = await machine.capture(self.rules.floor.snapshots, again=again)
            self._captured_after = self.commands.started if is_idle else None
            return msgspec.structs.replace(files, labels=sorted(self.leases.labels))

    @contextlib.asynccontextmanager
    async def workplace(self) -> AsyncIterator[Workplace]:
        """For a job in a machine, which must not end meanwhile."""
        async with self.life.working():
            self._captured_after = None
            yield self.backend.workplace

    def discard(self, reason: str) -> None:
        """Ends it, with its files."""
        if self.backend.machine:
            self.backend.machine.discard()
        self.life.end(reason)

    async def take_denials(self, command: Command) -> list[messages.Denial]:
        if not command.gone:
            await self.backend.flush(command.id)
        return command.take_denials()

    async def set_rules(self, in_force: InForce, places: Places) -> None:
        """For what begins from now on. `reload` holds what is running to them."""
        self.rules = in_force.rules
        self._outputs = NewOutputs(self.rules.history, places)
        self.leases.set_rules(self._admission(places))
        self.limits.set_rules(self.rules)
        self.expiry.hold_to(self.rules.floor.lifetime)
        self._alerts.set_rules(self.rules)
        await self.backend.set_rules(in_force, places)

    def _afford_memory(self, wanted: int) -> None:
        more = wanted - self.limits.memory
        if more > 0 and (reason := self._over_memory_quota(self.caller.uid, self.rules, more)):
            raise Refusal("quota.memory", reason)

    def _on_grant(self, lease: Lease) -> None:
        self.commands.on_grant(lease)
        self.limits.granted(lease)
        self._alerts.granted(lease)

    def _on_lease_end(self, lease: Lease, end: messages.LeaseEnd) -> None:
        self.commands.on_lease_end(lease, end)
        self.life.start_soon(self._alerts.ended, lease)

    def _on_event(self, event: Event) -> None:
        match event:
            case broker.Verdicts():
                verdicts.take(event.verdicts, self.log, self.commands, self.leases, self._alerts, self._outputs)
            case broker.Carried():
                verdicts.take_connection(event, self.log, self.leases)
            case broker.Differs():
                verdicts.take_difference(event, self.log)
            case CommandExited():
                self.commands.on_exit(event)
            case broker.CommandGone() if command := self.commands.all.get(event.command):
                command.count_calls(event.floor_calls, event.slow_calls)
                command.missed = event.missed
                self.life.start_soon(self.commands.let_go, command)
            case broker.Overdue():
                intent = printable(event.intent[:80])
                self.life.fail(
                    IntentcageError(f"the daemon hung, and did not end the lease for {intent} on time"), foremost=True
                )
            case broker.Sought():
                self._alerts.sought(event.path)
            case broker.Ask():
                self._questions.take(event)

    async def _end_when_idle(self, timer: idle.IdleTimer) -> None:
        await timer.run_out(lambda: any(each.has_work for each in self.commands.live()))
        is_machine = self.backend.places.layer.is_whole  # then its work is nowhere else
        (self.life.end if is_machine else self.discard)(f"it was idle for {format_duration(timer.seconds)}")

    async def live(self, started: Callable[[], None]) -> None:
        """Until it is told to end. Then its commands are killed, and its leases ended, in good order."""
        try:
            async with self.life.running(self.id, self.backend.kill):
                self.backend.start(self._on_event)
                if self.idle:
                    self.life.start_soon(self._end_when_idle, self.idle)
                self.life.start_soon(self.expiry.run)
                if (start := self.backend.description.system.start) and start.labels:
                    await self.leases.take_labels(frozenset(start.labels), "it came with the sandbox's files")
                if self.backend.machine:
                    self.backend.machine.begin()
                started()
                await self.life.told_to_end()
                try:
                    await self._wind_up()
                except Exception as problem:
                    self.life.fail(problem)
        finally:
            self.commands.abandon_all()
            self.spawner.carriers.close()
            self.interpreters.close()
            self.leases.abandon_all()

    async def _wind_up(self) -> None:
        running = list(self.commands.all.values())
        for command in running:
            await self.commands.strike(command, self.life.ending)
        for command in running:
            await self.commands.kill(command, self.life.ending)
        async with self.life.working(while_ending=True):
            await self.leases.end_all(Cause.SANDBOX_ENDED)
        with trio.move_on_after(_OUTCOMES_SECONDS):
            for command in running:
                await command.finished.wait()
        await self.backend.flush()
        if self.limits.caches.lasts and PRIVATE not in self.leases.labels:  # no label goes with a cache's files
            self.backend.keep_caches()


def _record_of_start(sandbox: Sandbox) -> records.SandboxStarted:
    backend = sandbox.backend
    mandate = [
        messages.Intent(name, {key: list(some) for key, some in params.items()}) for name, params in sandbox.mandate
    ]
    system = backend.description.system
    return records.SandboxStarted(
        workspace=records.text(backend.places.workspace),
        rules=sandbox.rules.digest,
        host_id=backend.description.host_id,
        idmapped=backend.description.idmapped,
        trees=list(map(records.text, backend.places.trees)),
        warnings=backend.description.warnings,
        name=sandbox.name,
        home=records.text(backend.places.home),
        stage=backend.description.stage,
        task=records.text(sandbox.task),
        mandate=[records.text(format_intent(intent)) for intent in mandate],
        isolation=system.isolation,
        accelerator=system.kit.accelerator if system.kit else None,
        image=system.reference,
        image_digest=system.digest,
        added=[records.text(each.spelt) for each in backend.places.beside],
        user=sandbox.request.user and records.text(sandbox.request.user),
        machine=backend.places.layer.is_whole,
        start=system.origin,
    )


def _begin_trial(log: SandboxLog, rules: Rules, tried: OnTrial, system: System) -> None:
    log.write(records.TrialStarted(records.text(tried.file), tried.digest, list(trial.untried(rules, tried.rules))))
    if reason := objection(tried.rules.floor, system):
        target = system.reference or system.isolation
        log.write(records.TrialDiffers(None, "sandbox", target, "grant", "refuse", "sandbox", reason))


async def mandate_for(rules: Rules, places: Places, request: messages.CreateSandbox) -> tuple[Allowed, ...]:
    given = [*(request.mandate or ()), *for_host_ports(rules, places, request.host_ports or ())]
    if not given and not request.task:
        return ()
    return await in_own_thread(lambda: mandate_of(rules, places, given, request.task or ""))


async def run_sandbox(
    services: Services,
    in_force: InForce,
    caller: Caller,
    request: messages.CreateSandbox,
    system: System,
    log_fd: int | None,
    task_status: trio.TaskStatus[Sandbox],
) -> None:
    """Until the sandbox ends. `task_status` gets the Sandbox once it is built."""
    if request.name is not None:
        idle.check_name(request.name)
    if request.session is not None and not re.fullmatch(r"\w[\w.-]*", request.session, re.ASCII):
        raise IntentcageError("a session's name has up to 128 letters, digits, `_`, `.` and `-`")
    life = Life()
    sandbox = None
    with contextlib.ExitStack() as stack, trio.CancelScope(shield=True):
        own_log = None
        if log_fd is not None:
            own_log = stack.enter_context(
                contextlib.closing(await in_own_thread(lambda: LogFile.given(log_fd, caller)))
            )
        own_files = [*in_force.own_files, own_log.path] if own_log else in_force.own_files
        try:
            async with services.platform.build(life, in_force, caller, request, system, own_files) as backend:
                mandate = await mandate_for(in_force.rules, backend.places, request)
                log = SandboxLog(services.log, backend.description.id, caller.uid, own_log, request.session)
                tried = in_force.trial.rules if in_force.trial else None
                sandbox = Sandbox(services, life, backend, log, in_force.rules, caller, request, mandate, tried)
                log.write(_record_of_start(sandbox))
                if in_force.trial:
                    _begin_trial(log, in_force.rules, in_force.trial, system)
                await sandbox.live(functools.partial(task_status.started, sandbox))
        except Exception as problem:
            if sandbox is None:
                raise
            warn("a sandbox could not be cleared away", sandbox=sandbox.id, exc_info=problem)
        assert sandbox is not None
        log.write(records.SandboxEnded(records.text(life.ending or "")))
        log.close()
        await log.drained()
        sandbox.ended.set()
