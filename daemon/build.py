"""Builds one sandbox: its cgroup, its PID 1 with the tree and the namespaces, and its broker."""

import contextlib
import os
import socket
from collections.abc import AsyncIterator
from typing import NamedTuple

import msgspec

from intentcage.broker import allowed, filters
from intentcage.broker.messages import Setup
from intentcage.daemon import init, plan
from intentcage.daemon.broker_link import BrokerLink
from intentcage.daemon.caller import Caller
from intentcage.daemon.cgroups import SandboxGroup
from intentcage.daemon.children import Child
from intentcage.daemon.host import Host
from intentcage.daemon.indexes import Indexes
from intentcage.daemon.layout import Step
from intentcage.daemon.no_cgroups import NoDaemonGroup, NoSandboxGroup
from intentcage.daemon.outside import certificates
from intentcage.daemon.site import Site
from intentcage.daemon.threads import in_own_thread
from intentcage.daemon.views import Views
from intentcage.daemon.warm import BROKER, INIT
from intentcage.kernel import credentials, files, namespaces
from intentcage.policy.decide import decides_reads
from intentcage.policy.network import PLACEHOLDER
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.messages import CreateSandbox

FROM_INIT = msgspec.msgpack.Decoder(init.FromInit)


class Parts(NamedTuple):
    site: Site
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
    warnings: list[str]  # for the caller

    @property
    def owner(self) -> tuple[int, int]:
        return self.site.identity.owner


@contextlib.asynccontextmanager
async def build(
    host: Host, name: str, caller: Caller, request: CreateSandbox, own_files: list[bytes]
) -> AsyncIterator[Parts]:
    floor = host.rules.floor
    warnings = [host.cgroup.check(host.rules)] if isinstance(host.cgroup, NoDaemonGroup) else []
    home_contents, indexes = plan.home_contents(request.git_identity), Indexes(request.indexes or [])
    rules = host.rules.intents.values()
    env = {each.placeholder: PLACEHOLDER for rule in rules for each in rule.reach.credentials if each.placeholder}
    if any(rule.uses_indexes for rule in rules):
        home_contents, env = home_contents + indexes.home_contents, env | indexes.env
    certificate, key, trust = b"", b"", list[Step]()
    if host.outside.opens_tls:
        from intentcage.relay import authority  # slow to load, and not every daemon needs it

        certificate, key = authority.create()
    if certificate or host.outside.extra_authorities:
        trust, variables = plan.trust(host.outside.authorities, host.outside.extra_authorities, certificate)
        env |= variables
    async with contextlib.AsyncExitStack() as stack:
        held = stack.enter_context(contextlib.ExitStack())
        if request.stage is not None:  # to unmount an overlay and tidy its stage takes a while
            stack.push_async_callback(in_own_thread, held.close)

        def own(fd: int) -> int:
            held.callback(os.close, fd)
            return fd

        site = await in_own_thread(lambda: Site(held, caller, host.rules, request, own_files, indexes, host.stages))
        identity = site.identity
        site.warnings += warnings
        cgroup = NoSandboxGroup() if isinstance(host.cgroup, NoDaemonGroup) else SandboxGroup(host.cgroup, name)
        stack.callback(cgroup.remove)
        cgroup.limit(floor.limits)
        first = await stack.enter_async_context(
            contextlib.aclosing(await host.launcher.fork(INIT, "the sandbox's PID 1"))
        )
        if isinstance(cgroup, NoSandboxGroup):
            cgroup.init = own(os.dup(first.handle))
        agent = bool(floor.agent_intents)
        order = init.Build(
            steps=trust + plan.steps(identity, list(site.trees), site.aliases, cgroup.shown, agent=agent),
            disk=floor.disk,
            uid=identity.uid,
            groups=identity.groups,
            hostname=plan.HOSTNAME,
            workspace=site.places.workspace,
            home_contents=home_contents,
            agent=agent,
            landlock_guards_sockets=host.landlock_guards_sockets,
            exceptions=filters.exceptions_filter(host.landlock_guards_sockets),
            most_processes=floor.limits.processes if isinstance(cgroup, NoSandboxGroup) else 0,
        )
        await first.send(order, list(site.trees.values()))
        child = await stack.enter_async_context(
            contextlib.aclosing(await host.launcher.fork(BROKER, "the sandbox's broker"))
        )
        compiled = filters.command_filter(decides_reads(host.rules, site.places), floor.without, floor.strict)
        built, fds = await first.receive(FROM_INIT, descriptors=True)
        if not isinstance(built, init.Built):
            raise IntentcageError(f"cannot build the sandbox: {built.message}")
        resolver = held.enter_context(socket.socket(fileno=fds[0]))
        writable_root, *agent_socket = map(own, fds[1:])
        if not credentials.rootless():  # there PID 1 has mapped its one id itself
            namespaces.write_id_maps(first.pid, [(identity.uid, identity.uid, 1)], [(g, g, 1) for g in identity.groups])
        root = own(os.open(f"/proc/{first.pid}/root", os.O_PATH))
        setup = Setup(
            rules=host.rules,
            places=site.places,
            groups=identity.groups,
            uid=identity.uid,
            scratch_device=built.scratch_device,
            own_devices=built.own_devices,
            landlock_guards_sockets=host.landlock_guards_sockets,
            own_filter=filters.own_filter(allowed.BROKER),
            trapped=compiled.trapped,
        )
        broker = BrokerLink(child)
        await broker.send(setup, [first.handle, *agent_socket])
        views, devpts = Views(site, root, writable_root), own(files.pin_beneath(root, b"dev/pts"))
        yield Parts(
            site,
            cgroup,
            first,
            broker,
            views,
            devpts,
            compiled.program,
            home_contents,
            env | (request.env or {}),
            resolver,
            indexes,
            certificates(request.index_authorities or ""),
            key,
            warnings,
        )
