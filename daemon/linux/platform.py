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
from intentcage.daemon.linux.furnishing import Furnishing
from intentcage.daemon.linux.guests import Guests, hides_host
from intentcage.daemon.linux.keeper_link import KeeperLink
from intentcage.daemon.linux.process.children import Launcher
from intentcage.daemon.linux.process.job_runner import JobRunner
from intentcage.daemon.linux.process.warm import Started
from intentcage.daemon.linux.shared import Shared
from intentcage.daemon.linux.spare import Spares
from intentcage.daemon.linux.tree import ids, lasting_home, layout, plan
from intentcage.daemon.linux.tree.caching import Caches
from intentcage.daemon.linux.tree.host_trees import HostTrees
from intentcage.daemon.network_settings import certificates
from intentcage.daemon.sandbox.remotes import Remotes
from intentcage.daemon.settings import InForce, Settings
from intentcage.daemon.stores.storage import Storage
from intentcage.daemon.stores.systems.system import System
from intentcage.daemon.threads import in_own_thread
from intentcage.kernel import landlock, namespaces
from intentcage.kernel.mounts import empty_namespace
from intentcage.policy.network import PLACEHOLDER
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.messages import CreateSandbox


def _furnish(blank: BlankSandbox, furnishing: Furnishing, steps: list[layout.LayoutStep]) -> None:
    """In a thread of its own."""
    trees = furnishing.trees
    guests = furnishing.guests
    steps = [*guests.before, *plan.host_trees(trees.trees, trees.aliases), *steps, *guests.after]
    if guests.kvm is not None:
        landlock.allow(blank.ruleset, guests.kvm, landlock.WRITE_FILE)
    # The workspace has a Landlock rule of its own because a lease's mount of it hangs in another tree.
    landlock.allow(blank.ruleset, trees.identity.workspace_tree, landlock.READING)
    root = layout.SandboxRoot(blank.root, trees.identity.owner, blank.devices)
    with namespaces.visiting(blank.namespace), contextlib.closing(root):
        root.furnish(steps, [*furnishing.home_contents, furnishing.caches.home_link()])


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
        rules = in_force.rules.intents.values()
        warnings = self._shared.cgroup.check(in_force.rules)
        home_contents = plan.home_contents(request)
        indexes = Indexes(request.indexes or [], in_force.rules.all_tools)
        env = {each.placeholder: PLACEHOLDER for rule in rules for each in rule.reach.credentials if each.placeholder}
        if system.image:
            env = system.image.env | env
        if any(rule.uses_indexes for rule in rules):
            home_contents = indexes.home_contents + home_contents
            env |= indexes.env

        def furnishing_for(trees: HostTrees, held: contextlib.ExitStack) -> tuple[Furnishing, list[layout.LayoutStep]]:
            caches = Caches(held, trees, in_force.rules, request.downloads or ())
            if not request.no_cache and any(rule.cache for rule in rules):
                caches.mount(self.storage.caches, system.digest or "")
            steps, links, variables = caches.furnishing()
            own = caches.mounted
            if request.lasting_home is not None:
                steps.append(lasting_home.mount(held, self.storage.homes, trees, request.lasting_home))
                variables["HOME"] = lasting_home.PATH.decode()
                own = [*own, lasting_home.PATH]
            if request.login_shell is not None:
                steps += plan.login_shell(trees.identity.ids, request.login_shell)
            trees.set_places(replace(trees.places, caches=tuple(own), substitutes=caches.substitutes))
            guests = Guests(held, self.storage.systems, trees, in_force.rules, system)
            reached = Remotes(trees.remotes if any(rule.remotes for rule in rules) else ())
            furnishing = Furnishing(
                trees=trees,
                home_contents=[*home_contents, *trees.home_files, reached.git_settings(), *links],
                caches=caches,
                env=env | variables,
                indexes=indexes,
                index_authorities=certificates((request.index_authorities or "") + trees.authorities),
                remotes=Remotes(trees.remotes),
                guests=guests,
                warnings=trees.warnings + caches.warnings + guests.warnings + warnings,
            )
            return furnishing, steps + plan.java_stores(request.java_stores)

        async with contextlib.AsyncExitStack() as stack:
            held = stack.enter_context(contextlib.ExitStack())
            stack.push_async_callback(in_own_thread, held.close)  # to tidy a stage or a cache takes a while
            for_image = hides_host(system)
            if spare := None if for_image else await self._spares.take(in_force):
                held.push(spare.reservation)
                stack.push_async_callback(spare.blank.aclose)

            def open_trees() -> tuple[Furnishing, list[layout.LayoutStep]]:
                held.enter_context(caller.kept())
                uid = spare.blank.ids.uid if spare else ids.reserve(held)
                shown = () if for_image else plan.system_trees()
                trees = HostTrees(held, caller, uid, in_force, request, own_files, indexes, self.storage, shown)
                made = furnishing_for(trees, held)
                if spare and spare.blank.ids == trees.identity.ids:
                    _furnish(spare.blank, *made)
                return made

            furnishing, steps = await in_own_thread(open_trees)
            trees = furnishing.trees
            if spare and spare.blank.ids == trees.identity.ids:
                blank = spare.blank
            else:
                if spare:
                    await spare.blank.aclose()
                blank = await BlankSandbox.make(self._shared, in_force, trees.identity.ids, for_image=for_image)
                stack.push_async_callback(blank.aclose)
                await in_own_thread(lambda: _furnish(blank, furnishing, steps))
            furnishing = replace(furnishing, env=furnishing.env | blank.env | (request.env or {}))
            keeper = KeeperLink(
                life, self._shared.launcher, self.storage.history, blank, trees, request.name, request.session
            )
            backend = LinuxBackend(life, self._shared, blank, furnishing, keeper, in_force)
            stack.push_async_callback(backend.aclose)
            await backend.send_rules()
            self._spares.renew(in_force, len(trees.identity.groups))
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
