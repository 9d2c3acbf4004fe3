"""What one daemon has: its sandboxes, its requests for approval, and the rules in force."""

import contextlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TYPE_CHECKING

import trio

from intentcage.daemon import reload
from intentcage.daemon.caller import Caller
from intentcage.daemon.leases.approval_queue import ApprovalQueue
from intentcage.daemon.log import stored_rules
from intentcage.daemon.log.log import Log, warn
from intentcage.daemon.log.session_labels import SessionLabels
from intentcage.daemon.notifying import Notifier
from intentcage.daemon.sandbox.backend import Platform
from intentcage.daemon.sandbox.bounds import choices
from intentcage.daemon.sandbox.registry import Registry
from intentcage.daemon.sandbox.sandbox import Sandbox, Services, run_sandbox
from intentcage.daemon.settings import Configuration, InForce, OnTrial, Settings
from intentcage.daemon.stores.storage import Storage
from intentcage.daemon.stores.systems.system import System
from intentcage.daemon.threads import in_own_thread
from intentcage.policy.oversight import Person
from intentcage.policy.rules import Floor
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.log import records
from intentcage.protocol.messages import CreateSandbox
from intentcage.protocol.oversight import Reloaded

if TYPE_CHECKING:
    from intentcage.daemon.log.checkpoints import Checkpoints


class Supervisor:
    def __init__(
        self, settings: Settings, loaded: Configuration, log: Log, platform: Platform, storage: Storage
    ) -> None:
        self.settings = settings
        self.log = log
        self.storage = storage
        self.sandboxes = Registry(SessionLabels(settings.environ))
        self.checkpoints: Checkpoints | None = None
        self._notifier = Notifier(storage.jobs, log, settings.environ, lambda: self._loaded.signing)
        self.approvals = ApprovalQueue(
            reachable=settings.socket is not None, operators=settings.operators, tell=self._notifier.request
        )
        self._loaded = loaded
        registry = self.sandboxes
        self._services = Services(
            platform, log, self.approvals, storage.remembered, registry.over_memory, registry.share_labels
        )
        self._reloading = trio.StrictFIFOLock()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Around all sandboxes, so that the last checkpoint covers their ends."""
        self._store_rules()
        is_embedded = self.settings.socket is None
        async with self._notifier.running(lingers=not is_embedded), trio.open_nursery() as nursery:
            self.checkpoints = checkpoints = None if is_embedded else self._checkpoints()
            if checkpoints:
                nursery.start_soon(checkpoints.run)
            yield
            nursery.cancel_scope.cancel()
            with trio.CancelScope(shield=True):
                await (checkpoints.sign() if checkpoints else trio.lowlevel.checkpoint())

    def _checkpoints(self) -> "Checkpoints | None":
        from intentcage.daemon.log.checkpoints import Checkpoints  # an embedded daemon starts faster without it

        def tell(checkpoint: records.Checkpoint) -> None:
            self._notifier.checkpoint(self._loaded.rulebook.default, checkpoint)

        try:
            return Checkpoints(self.log, self.log.file, self.settings.environ, tell) if self.log.file else None
        except (OSError, ValueError) as problem:
            warn("the log is not signed, since its key in the state folder cannot be used", cause=str(problem))
            return None

    def _store_rules(self) -> None:
        try:
            stored_rules.keep(self._loaded.all, self.settings.environ)
        except OSError as problem:
            if self.settings.socket:  # an embedded daemon's history says so, at the first change
                warn("cannot store the rules in the state folder", cause=problem.strerror)

    def person(self, caller: Caller) -> Person:
        gids = frozenset((caller.gid, *caller.groups))
        return Person(caller.uid, gids, caller.uid == os.geteuid() or self.settings.operators in gids)

    def in_force(self, caller: Caller) -> InForce:
        return self._loaded.for_caller(self.person(caller))

    async def create(
        self,
        nursery: trio.Nursery,
        caller: Caller,
        request: CreateSandbox,
        log_fd: int | None,
        prepare: Callable[[Floor], Awaitable[System]],
    ) -> Sandbox:
        """The rules may change while it is built, so `bring_up_to_date` must follow."""
        tried = await in_own_thread(lambda: OnTrial.given(given)) if (given := request.trial) else None
        in_force = self.in_force(caller)
        choices.require_allowed(in_force.rules.floor, request)
        in_force = in_force._replace(trial=tried or in_force.trial).for_request(request)

        async def build() -> Sandbox:
            system = await prepare(in_force.rules.floor)
            sandbox: Sandbox = await nursery.start(
                run_sandbox,
                self._services,
                in_force,
                caller,
                choices.completed(in_force.rules, request, system),
                system,
                log_fd,
            )
            return sandbox

        made = await self.sandboxes.add(caller.uid, request.name, in_force.rules, build)
        for other in self.sandboxes.of_its_session(made):
            await made.share_labels_of(other)
        await self.sandboxes.share_labels(made)
        return made

    async def bring_up_to_date(self, sandbox: Sandbox) -> int:
        """Returns how many leases ended. A sandbox that cannot be held to the rules in force ends."""
        try:
            with sandbox.life.failing_closed():
                return await reload.apply(sandbox, self.in_force(sandbox.caller).for_request(sandbox.request))
        except IntentcageError:
            return 0

    async def reload(self, uid: int) -> Reloaded:
        """All is read and checked before anything changes. It returns when every sandbox is under the new rules."""
        async with self._reloading:
            self.log.reopen()
            try:
                self._loaded = await in_own_thread(lambda: self.settings.load_again(self._loaded))
            except IntentcageError as problem:
                self.log.write(records.RulesReloaded(self._digest, records.text(str(problem))), uid)
                raise IntentcageError(f"the old rules stay in force: {problem}") from None
            await in_own_thread(self._store_rules)
            self.log.write(records.RulesReloaded(self._digest, None), uid)
            running = self.sandboxes.running()
            ended: list[int] = []

            async def update(sandbox: Sandbox) -> None:
                ended.append(await self.bring_up_to_date(sandbox))
                if sandbox.life.ending:
                    await sandbox.ended.wait()

            async with trio.open_nursery() as nursery:
                for sandbox in running:
                    nursery.start_soon(update, sandbox)
            return Reloaded(self._digest, sum(ended), sum(bool(sandbox.life.ending) for sandbox in running))

    @property
    def _digest(self) -> str:
        return self._loaded.rulebook.default.digest
