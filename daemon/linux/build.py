"""Builds one sandbox: takes or makes a hull, and furnishes it with the caller's trees, home and rules."""

import contextlib
import socket
from collections.abc import AsyncIterator
from typing import NamedTuple

from intentcage.broker import filters
from intentcage.broker.messages import SetRules
from intentcage.daemon.caller import Caller
from intentcage.daemon.host import Host
from intentcage.daemon.indexes import Indexes
from intentcage.daemon.linux.blank import BlankSandbox
from intentcage.daemon.linux.cgroups.groups import SandboxGroup
from intentcage.daemon.linux.cgroups.no_cgroups import NoDaemonGroup
from intentcage.daemon.linux.grants.views import Views
from intentcage.daemon.linux.process.broker_link import BrokerLink
from intentcage.daemon.linux.process.children import Child
from intentcage.daemon.linux.spare import Spares
from intentcage.daemon.linux.tree import ids, layout, plan
from intentcage.daemon.linux.tree.host_trees import HostTrees
from intentcage.daemon.network_settings import certificates
from intentcage.daemon.threads import in_own_thread
from intentcage.kernel import landlock, namespaces
from intentcage.policy.decide import decides_reads
from intentcage.policy.network import PLACEHOLDER
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.messages import CreateSandbox


class Parts(NamedTuple):
    id: str
    site: HostTrees
    cgroup: SandboxGroup
    init: Child
    broker: BrokerLink
    views: Views
    devpts: int
    program: bytes
    home_contents: list[tuple[bytes, bytes]]
    env: dict[str, str]
    resolver: socket.socket
    indexes: Indexes
    index_authorities: str
    authority_key: bytes

    @property
    def owner(self) -> tuple[int, int]:
        return self.site.identity.owner


def _furnish(hull: BlankSandbox, site: HostTrees, home_contents: list[tuple[bytes, bytes]]) -> None:
    """In a thread of its own."""
    # The workspace has a Landlock rule of its own because a lease's mount of it hangs in another tree.
    landlock.allow(hull.ruleset, site.identity.workspace_tree, landlock.READING)
    with contextlib.ExitStack() as stack:
        stack.enter_context(namespaces.visiting(hull.namespace))
        try:
            tree = stack.enter_context(
                contextlib.closing(layout.SandboxRoot(hull.root, site.identity.owner, hull.devices))
            )
            tree.furnish(plan.host_trees(site.trees, site.aliases), home_contents)
        except layout.StepFailed as problem:
            raise IntentcageError(f"cannot build the sandbox: {problem}") from None


@contextlib.asynccontextmanager
async def build(
    host: Host, spares: Spares, caller: Caller, request: CreateSandbox, own_files: list[bytes]
) -> AsyncIterator[Parts]:
    floor, rules = host.rules.floor, host.rules.intents.values()
    warnings = [host.cgroup.check(host.rules)] if isinstance(host.cgroup, NoDaemonGroup) else []
    home_contents, indexes = plan.home_contents(request.git_identity), Indexes(request.indexes or [])
    env = {each.placeholder: PLACEHOLDER for rule in rules for each in rule.reach.credentials if each.placeholder}
    if any(rule.uses_indexes for rule in rules):
        home_contents, env = home_contents + indexes.home_contents, env | indexes.env
    async with contextlib.AsyncExitStack() as stack:
        held = stack.enter_context(contextlib.ExitStack())
        if request.stage is not None:  # to unmount an overlay and tidy its stage takes a while
            stack.push_async_callback(in_own_thread, held.close)
        if spare := await spares.take(host):
            held.push(spare.reservation)
            stack.push_async_callback(spare.hull.aclose)
        uid = spare.hull.ids.uid if spare else ids.reserve(held)

        def open_site() -> HostTrees:
            site = HostTrees(held, caller, uid, host.rules, request, own_files, indexes, host.stages)
            if spare and spare.hull.ids == site.identity.ids:
                _furnish(spare.hull, site, home_contents)
            return site

        site = await in_own_thread(open_site)
        site.warnings += warnings
        if spare and spare.hull.ids == site.identity.ids:
            hull = spare.hull
        else:
            if spare:
                await spare.hull.aclose()
            hull = await BlankSandbox.make(host, site.identity.ids)
            stack.push_async_callback(hull.aclose)
            await in_own_thread(lambda: _furnish(hull, site, home_contents))
        compiled = filters.command_filter(decides_reads(host.rules, site.places), floor.without, floor.strict)
        await hull.broker.send(SetRules(host.rules, site.places, compiled.trapped))
        spares.renew(host, len(site.identity.groups))
        yield Parts(
            hull.id,
            site,
            hull.cgroup,
            hull.init,
            hull.broker,
            Views(site, hull.root, hull.writable_root),
            hull.devpts,
            compiled.program,
            home_contents,
            env | hull.env | (request.env or {}),
            hull.resolver,
            indexes,
            certificates(request.index_authorities or ""),
            hull.authority_key,
        )
