"""One sandbox's life in the daemon. It is a nursery: whatever fails in it ends the sandbox, and nothing else."""

import contextlib
import os
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any

import trio

from intentcage.broker import messages as reports
from intentcage.daemon.caller import Caller
from intentcage.daemon.host import Host
from intentcage.daemon.leases.admission import Admission
from intentcage.daemon.leases.budget import Budget
from intentcage.daemon.leases.labels import Labels
from intentcage.daemon.leases.leases import Leases
from intentcage.daemon.linux.blank import FROM_INIT
from intentcage.daemon.linux.build import Parts, build
from intentcage.daemon.linux.grants.effects import Effects
from intentcage.daemon.linux.grants.network import Network
from intentcage.daemon.linux.process import init
from intentcage.daemon.linux.spare import Spares
from intentcage.daemon.linux.tree import plan
from intentcage.daemon.log.log import LogFile, SandboxLog, warn
from intentcage.daemon.sandbox.alerts import Alerts
from intentcage.daemon.sandbox.commands import Commands
from intentcage.daemon.sandbox.freezer import Freezer
from intentcage.daemon.sandbox.limits import LimitWatch
from intentcage.daemon.sandbox.questions import Questions
from intentcage.daemon.sandbox.registry import Lasting
from intentcage.kernel import clock
from intentcage.protocol import messages
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.log import records
from intentcage.protocol.messages import Cause


class Sandbox:
    def __init__(
        self, host: Host, parts: Parts, log: SandboxLog, nursery: trio.Nursery, lasting: Lasting | None
    ) -> None:
        self.host, self.id, self.parts, self.log, self._nursery = host, parts.id, parts, log, nursery
        self.lasting, self.name = lasting, lasting.name if lasting else None
        self.caller, self.workspace = parts.site.caller, os.fsdecode(parts.site.places.workspace)
        self.started_at = clock.now()
        self._lock = trio.StrictFIFOLock()
        self.tracing = threading.Lock()  # a thread has one tracer at a time
        self.ending: str | None = None
        self.ended = trio.Event()
        self.commands, self.leases, self.effects = Commands(self), Leases(self), Effects(self)
        self.admission, self.budget = Admission(self), Budget(self)
        self.labels, self.alerts = Labels(self), Alerts(self)
        self.network, self.freezer, self._questions = Network(self), Freezer(self), Questions(self)
        self.limits = LimitWatch(self)
        self._frozen_for: str | None = None
        self.owner_may_thaw = True
        self._told_to_end = trio.Event()
        self._over = False

    @property
    def memory_limit(self) -> int:
        return max([self.host.rules.floor.limits.memory, *(x.rights.limits.memory for x in self.leases.live.values())])

    def start_soon(self, task: Callable[..., Awaitable[object]], *arguments: object) -> None:
        async def guarded() -> None:
            try:
                await task(*arguments)
            except Exception as problem:
                self.fail(problem)

        if not self._over:
            self._nursery.start_soon(guarded)

    def fail(self, problem: Exception) -> None:
        """Fail closed: the death of PID 1 takes every process of the sandbox with it."""
        self.parts.init.kill()
        self.end(str(problem) if isinstance(problem, IntentcageError) else f"the daemon failed: {problem!r}")
        if not isinstance(problem, IntentcageError):
            warn("a sandbox failed", sandbox=self.id, exc_info=problem)

    def end(self, reason: str) -> None:
        self.ending = self.ending or reason
        self._told_to_end.set()
        self.host.desk.withdraw(self)

    async def freeze(self, reason: str, by_owner: bool = False) -> None:
        self._frozen_for, self.owner_may_thaw = reason, self.owner_may_thaw and by_owner
        await self.freezer.freeze()

    async def thaw(self) -> None:
        self._frozen_for, self.owner_may_thaw = None, True
        await self.freezer.thaw()

    def require_running(self) -> None:
        if self.ending:
            raise IntentcageError(f"the sandbox has ended: {self.ending}")
        if self._frozen_for:
            raise IntentcageError(f"the sandbox is frozen: {self._frozen_for}. To go on: intentcage thaw {self.id}")

    @contextlib.asynccontextmanager
    async def working(self) -> AsyncIterator[None]:
        """For starting a command or granting a lease: one at a time, and none in a sandbox that is ending."""
        async with self._lock:
            if self.ending:
                raise IntentcageError(f"the sandbox has ended: {self.ending}")
            yield

    @contextlib.contextmanager
    def failing_closed(self) -> Iterator[None]:
        """For work that takes rights away. If it goes wrong, the sandbox ends."""
        try:
            yield
        except Exception as problem:
            self.fail(problem)
            raise IntentcageError(f"the sandbox has ended: {self.ending}") from None

    async def _listen_to_init(self) -> None:
        try:
            while True:
                report, _ = await self.parts.init.receive(FROM_INIT)
                if isinstance(report, init.Exited) and (command := self.commands.all.get(report.command)):
                    command.status = report.status
                    command.exited.set()
        except IntentcageError as problem:
            self.fail(problem)
            for command in self.commands.all.values():
                command.exited.set()

    def _on_report(self, report: reports.Report) -> None:
        if isinstance(report, reports.Verdicts):
            self._on_verdicts(report.verdicts)
        elif isinstance(report, reports.CommandGone):
            self.start_soon(self.commands.on_gone, report)
        elif isinstance(report, reports.Sought):
            self.alerts.sought(report.path)
        elif isinstance(report, reports.Ask):
            self._questions.take(report)

    def _on_verdicts(self, verdicts: list[reports.Verdict]) -> None:
        self.log.write_all((verdict.time, self._record(verdict)) for verdict in verdicts)
        for verdict in verdicts:
            if verdict.denial is None:
                if lease := self.leases.live.get(verdict.lease or ""):
                    lease.usage.add(verdict.access, verdict.target)
                continue
            if command := self.commands.all.get(verdict.command):
                command.add_denial(verdict, verdict.denial)
            if not verdict.denial.minor:
                self.alerts.denied(verdict)

    def _record(self, verdict: reports.Verdict) -> records.Call:
        lease = self.leases.live.get(verdict.lease or "")
        return records.Call(
            command=verdict.command,
            pid=verdict.pid,
            syscall=verdict.syscall,
            access=verdict.access,
            target=records.text(verdict.target),
            verdict="deny" if verdict.denial else "allow",
            reason=verdict.reason,
            rule=verdict.rule,
            lease=verdict.lease,
            intent=lease.rights.intent if lease else None,
            why=lease.why if lease else None,
        )

    async def _live(self) -> None:
        self.start_soon(self._listen_to_init)
        self.start_soon(self.parts.broker.listen, self._on_report)
        self.start_soon(self.network.await_first_lookup)
        if self.lasting:
            self.start_soon(self.lasting.expire, self)
        await self._told_to_end.wait()
        try:
            running = list(self.commands.all.values())
            for command in running:
                command.group.kill()
            for command in running:
                await self.commands.kill(command, self.ending)
            async with self._lock:
                await self.leases.end_all(Cause.SANDBOX_ENDED)
            with trio.move_on_after(5):
                for command in running:
                    await command.finished.wait()
            await self.parts.broker.order(reports.Flush(""))
        except Exception as problem:
            self.fail(problem)
        self._over = True
        self._nursery.cancel_scope.cancel()

    def _release(self) -> None:
        for lease in self.leases.live.values():
            with contextlib.suppress(OSError):
                lease.held.close()
        for command in self.commands.all.values():
            self.commands.release(command)
            command.killed = command.killed if command.finished.is_set() else self.ending
            command.finished.set()
        for lease in self.leases.live.values():
            lease.stopped = True
            lease.over.set()


async def run_sandbox(
    host: Host, spares: Spares, caller: Caller, request: messages.CreateSandbox, log_fd: int | None, task_status: Any
) -> None:
    """Until the sandbox ends. `task_status` gets the Sandbox once it is built."""
    sandbox = None
    plan.environment(b"", request.env, agent=False)
    lasting = None if request.name is None else Lasting(request.name, request.idle)
    with contextlib.ExitStack() as stack, trio.CancelScope(shield=True):
        own_log = stack.enter_context(contextlib.closing(LogFile.given(log_fd, caller))) if log_fd is not None else None
        try:
            async with build(
                host, spares, caller, request, host.own_files + ([own_log.path] if own_log else [])
            ) as parts:
                site, identity = parts.site, parts.site.identity
                log = SandboxLog(host.log, parts.id, caller.uid, own_log)
                workspace, trees = records.text(site.places.workspace), list(map(records.text, site.places.trees))
                log.write(
                    records.SandboxStarted(
                        workspace,
                        host.rules.digest,
                        identity.uid,
                        identity.idmapped,
                        trees,
                        site.warnings,
                        request.name,
                        records.text(site.places.home),
                        site.stage,
                    )
                )
                async with contextlib.AsyncExitStack() as after, trio.open_nursery() as nursery:
                    sandbox = Sandbox(host, parts, log, nursery, lasting)
                    after.callback(sandbox._release)
                    after.push_async_callback(sandbox.network.aclose)
                    task_status.started(sandbox)
                    await sandbox._live()
        except Exception as problem:
            if sandbox is None:
                raise
            warn("a sandbox could not be cleared away", sandbox=sandbox.id, exc_info=problem)
        assert sandbox is not None
        log.write(records.SandboxEnded(records.text(sandbox.ending or "")))
        log.close()
        sandbox.ended.set()
