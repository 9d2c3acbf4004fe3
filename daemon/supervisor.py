"""What one daemon has: its sandboxes, its requests for approval, and the rules in force."""

import os

import trio

from intentcage.daemon import reload
from intentcage.daemon.caller import Caller
from intentcage.daemon.host import Host
from intentcage.daemon.leases.approvals import ApprovalQueue
from intentcage.daemon.linux.cgroups.groups import DaemonGroup
from intentcage.daemon.linux.process.children import Launcher
from intentcage.daemon.log.log import Log
from intentcage.daemon.sandbox.registry import Registry
from intentcage.daemon.sandbox.sandbox import Sandbox
from intentcage.daemon.settings import Configuration, Settings
from intentcage.daemon.stage.store import Store
from intentcage.daemon.threads import in_own_thread
from intentcage.kernel import landlock
from intentcage.policy.oversight import Person
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.log import records
from intentcage.protocol.oversight import Reloaded


class Supervisor:
    def __init__(
        self, settings: Settings, loaded: Configuration, log: Log, launcher: Launcher, cgroup: DaemonGroup, empty: int
    ) -> None:
        self.settings, self._loaded, self.log = settings, loaded, log
        self.sandboxes, self.desk = Registry(), ApprovalQueue(reachable=settings.socket is not None)
        self.stages = Store(settings.environ)
        self._shared = log, launcher, cgroup, empty
        self._guards_sockets = landlock.abi() >= landlock.ABI_RESOLVE_UNIX
        self._reloading = trio.StrictFIFOLock()

    def person(self, caller: Caller) -> Person:
        gids = frozenset((caller.gid, *caller.groups))
        return Person(caller.uid, gids, caller.uid == os.geteuid() or self.settings.operators in gids)

    def host_for(self, caller: Caller) -> Host:
        book, outsides, own_files = self._loaded
        try:
            rules = book.for_caller(self.person(caller))
        except ValueError as problem:
            raise IntentcageError(f"the rules do not say which of them are yours: {problem}") from None
        outside = outsides[rules.digest]
        return Host(
            rules, outside, *self._shared, own_files, self._guards_sockets, self.sandboxes, self.desk, self.stages
        )

    async def bring_up_to_date(self, sandbox: Sandbox) -> int:
        """Returns how many leases ended. A sandbox that cannot be held to the rules in force ends."""
        try:
            with sandbox.failing_closed():
                return await reload.apply(sandbox, self.host_for(sandbox.caller))
        except IntentcageError:
            return 0

    async def reload(self, uid: int) -> Reloaded:
        """All is read and checked before anything changes. It returns when every sandbox is under the new rules."""
        async with self._reloading:
            self.log.reopen()
            try:
                self._loaded = await in_own_thread(self.settings.load)
            except IntentcageError as problem:
                self.log.write(records.RulesReloaded(self._loaded.book.default.digest, records.text(str(problem))), uid)
                raise IntentcageError(f"the old rules stay in force: {problem}") from None
            digest, running, ended = self._loaded.book.default.digest, self.sandboxes.running(), list[int]()
            self.log.write(records.RulesReloaded(digest, None), uid)

            async def update(sandbox: Sandbox) -> None:
                ended.append(await self.bring_up_to_date(sandbox))
                if sandbox.ending:
                    await sandbox.ended.wait()

            async with trio.open_nursery() as nursery:
                for sandbox in running:
                    nursery.start_soon(update, sandbox)
            return Reloaded(digest, sum(ended), sum(bool(sandbox.ending) for sandbox in running))
