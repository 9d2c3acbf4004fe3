"""Builds each sandbox: takes or makes a blank one, and furnishes it with the caller's trees, home and rules."""

import contextlib
import os
from collections.abc import AsyncIterator

import trio
from msgspec.structs import replace

from intentcage.broker import native
from intentcage.daemon.caller import Caller
from intentcage.daemon.indexes import Indexes
from intentcage.daemon.life import Life
from intentcage.daemon.linux.backend import LinuxBackend
from intentcage.daemon.linux.blank import BlankSandbox
from intentcage.daemon.linux.cgroups.interface import DaemonGroup
from intentcage.daemon.linux.furnishing import Furnishing, furnishing_for, furnishing_of_machine
from intentcage.daemon.linux.guests import hides_host
from intentcage.daemon.linux.keeper_link import KeeperLink
from intentcage.daemon.linux.process.children import Launcher
from intentcage.daemon.linux.process.job_runner import JobRunner
from intentcage.daemon.linux.process.warm import Started
from intentcage.daemon.linux.shared import Shared
from intentcage.daemon.linux.spare import Spares
from intentcage.daemon.linux.tree import ids, plan
from intentcage.daemon.linux.tree.host_trees import HostTrees
from intentcage.daemon.linux.tree.machine_trees import MachineTrees
from intentcage.daemon.settings import InForce, Settings
from intentcage.daemon.stores.storage import Storage
from intentcage.daemon.stores.systems.system import System
from intentcage.daemon.threads import in_own_thread
from intentcage.kernel import landlock
from intentcage.kernel.mounts import empty_namespace
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.messages import CreateSandbox


class Linux:
    def __init__(self, shared: Shared, spares: Spares, storage: Storage) -> None:
        self._shared = shared
        self._spares = spares
        self.storage = storage

    @contextlib.asynccontextmanager
    async def build(
        self,
        life: Life,
        in_force: InForce,
        caller: Caller,
        request: CreateSandbox,
        system: System,
        own_files: list[bytes],
    ) -> AsyncIterator[LinuxBackend]:
        plan.environment(b"", request.env, agent=False)  # a bad variable is refused before any work is done
        warnings = self._shared.cgroup.check(in_force.rules)
        indexes = Indexes(request.indexes or [], in_force.rules.all_tools)

        async with contextlib.AsyncExitStack() as stack:
            held = stack.enter_context(contextlib.ExitStack())
            stack.push_async_callback(in_own_thread, held.close)  # to tidy a stage or a cache takes a while
            if spare := await self._spares.take(in_force):
                held.push(spare.reservation)
                stack.push_async_callback(spare.blank.aclose)

            def open_trees() -> Furnishing:
                held.enter_context(caller.kept())
                uid = spare.blank.ids.uid if spare else ids.reserve(held)
                common = held, caller, uid, in_force, request, own_files, indexes, self.storage
                if request.workspace is None:
                    whole = MachineTrees(*common, system)
                    made = furnishing_of_machine(self.storage, in_force.rules, request, system, whole, indexes)
                else:
                    trees = HostTrees(*common, () if hides_host(system) else plan.system_trees())
                    made = furnishing_for(held, self.storage, in_force.rules, request, system, trees, indexes)
                if spare and made.fits(spare.blank):
                    made.put_into(spare.blank)
                return made

            furnishing = await in_own_thread(open_trees)
            trees = furnishing.trees
            if spare and furnishing.fits(spare.blank):
                blank = spare.blank
                if blank.limits != in_force.rules.floor.limits:
                    await in_own_thread(lambda: blank.cgroup.limit(in_force.rules.floor.limits))
            else:
                if spare:
                    await spare.blank.aclose()
                blank = await BlankSandbox.make(self._shared, in_force, trees.identity.ids, furnishing.shape)
                stack.push_async_callback(blank.aclose)
                await in_own_thread(lambda: furnishing.put_into(blank))
            env = furnishing.env | blank.env | (request.env or {})
            furnishing = replace(furnishing, env=env, steps=[], warnings=furnishing.warnings + warnings)
            keeper = KeeperLink(life, self._shared.launcher, blank, trees, request.name, request.session)
            backend = LinuxBackend(life, self._shared, blank, furnishing, keeper, in_force)
            stack.push_async_callback(backend.aclose)
            await backend.send_rules()
            self._spares.renew(in_force, len(trees.identity.groups), furnishing.shape)
            yield backend


@contextlib.asynccontextmanager
async def open_platform(started: Started, cgroup: DaemonGroup, settings: Settings) -> AsyncIterator[Linux]:
    environ = settings.environ
    embedded = settings.socket is None
    try:
        empty = await in_own_thread(empty_namespace)
    except OSError as problem:
        raise IntentcageError(f"cannot make a mount namespace with a root of its own: {problem.strerror}") from None
    with contextlib.closing(Launcher(started)) as launcher:
        guards_sockets = landlock.abi() >= landlock.ABI_RESOLVE_UNIX
        processors = tuple(sorted(os.sched_getaffinity(0))) if native.is_wanted(environ) else ()
        shared = Shared(launcher, cgroup, empty, guards_sockets, processors)
        if not embedded:
            launcher.expect_relays()
        async with trio.open_nursery() as nursery:
            yield Linux(
                shared,
                Spares(nursery, shared, settings.spares, unspared=1 if embedded else 0),
                Storage(environ, JobRunner(launcher)),
            )
            nursery.cancel_scope.cancel()
