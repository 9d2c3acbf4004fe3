"""The part of a sandbox that does not depend on its workspace: its cgroup, its PID 1 with the namespaces and the
system's tree, and its broker. It is most of the work, so a daemon keeps one spare."""

import contextlib
import os
import secrets
import select
import socket

import msgspec

from intentcage.broker import allowed, filters
from intentcage.broker.messages import BrokerSetup
from intentcage.daemon.host import Host
from intentcage.daemon.linux.cgroups.groups import SandboxGroup
from intentcage.daemon.linux.cgroups.no_cgroups import NoDaemonGroup, NoSandboxGroup
from intentcage.daemon.linux.process import init
from intentcage.daemon.linux.process.broker_link import BrokerLink
from intentcage.daemon.linux.process.warm import BROKER, INIT
from intentcage.daemon.linux.tree import plan
from intentcage.daemon.linux.tree.ids import Ids
from intentcage.daemon.linux.tree.layout import LayoutStep
from intentcage.kernel import credentials, files, namespaces
from intentcage.protocol.errors import IntentcageError

FROM_INIT = msgspec.msgpack.Decoder(init.FromInit)


def _has_died(handle: int) -> bool:
    death = select.poll()
    death.register(handle, select.POLLIN)
    return bool(death.poll(0))


class BlankSandbox:
    """No command starts in it until `build` has furnished it. It serves one sandbox, and is never used again."""

    def __init__(self, host: Host, ids: Ids) -> None:
        self.id, self.ids, self._host = secrets.token_hex(6), ids, host
        self._stack = contextlib.AsyncExitStack()
        self.env: dict[str, str] = {}
        self.authority_key = b""

    @classmethod
    async def make(cls, host: Host, ids: Ids) -> "BlankSandbox":
        hull = cls(host, ids)
        async with contextlib.AsyncExitStack() as undo:
            undo.push_async_callback(hull.aclose)
            await hull._make()
            undo.pop_all()
        return hull

    def _own(self, fd: int) -> int:
        self._stack.callback(os.close, fd)
        return fd

    def _trust(self) -> list[LayoutStep]:
        outside, certificate = self._host.outside, b""
        if outside.opens_tls:
            from intentcage.relay import authority  # slow to load, and not every daemon needs it

            certificate, self.authority_key = authority.create()
        if not certificate and not outside.extra_authorities:
            return []
        steps, self.env = plan.trust(outside.authorities, outside.extra_authorities, certificate)
        return steps

    async def _make(self) -> None:
        host, stack, (uid, groups), floor = self._host, self._stack, self.ids, self._host.rules.floor
        cgroup = NoSandboxGroup() if isinstance(host.cgroup, NoDaemonGroup) else SandboxGroup(host.cgroup, self.id)
        stack.callback(cgroup.remove)
        cgroup.limit(floor.limits)
        first = await host.launcher.fork(INIT, "the sandbox's PID 1")
        stack.push_async_callback(first.aclose)
        if isinstance(cgroup, NoSandboxGroup):
            cgroup.init = self._own(os.dup(first.handle))
        agent = bool(floor.agent_intents)
        order = init.Build(
            steps=self._trust() + plan.steps(self.ids, cgroup.shown, agent=agent),
            disk=floor.disk,
            uid=uid,
            groups=groups,
            hostname=plan.HOSTNAME,
            agent=agent,
            landlock_guards_sockets=host.landlock_guards_sockets,
            exceptions=filters.exceptions_filter(host.landlock_guards_sockets),
            most_processes=floor.limits.processes if isinstance(cgroup, NoSandboxGroup) else 0,
        )
        await first.send(order)
        child = await host.launcher.fork(BROKER, "the sandbox's broker")
        stack.push_async_callback(child.aclose)
        built, fds = await first.receive(FROM_INIT, descriptors=True)
        if not isinstance(built, init.Built):
            raise IntentcageError(f"cannot build the sandbox: {built.message}")
        self.resolver = stack.enter_context(socket.socket(fileno=fds[0]))
        self.ruleset, self.writable_root, *agent_socket = map(self._own, fds[1:])
        if not credentials.rootless():  # there PID 1 has mapped its one id itself
            namespaces.write_id_maps(first.pid, [(uid, uid, 1)], [(gid, gid, 1) for gid in groups])
        self.root = self._own(os.open(f"/proc/{first.pid}/root", os.O_PATH))
        self.namespace = self._own(os.open(f"/proc/{first.pid}/ns/mnt", os.O_RDONLY))
        if _has_died(first.handle):  # then its pid may be another's, and so may those two
            raise IntentcageError("cannot build the sandbox: its PID 1 has died")
        self.devpts = self._own(files.pin_beneath(self.root, b"dev/pts"))
        self.cgroup, self.init, self.broker = cgroup, first, BrokerLink(child)
        self.devices, self._handles = built.own_devices | {built.scratch_device}, (first.handle, child.handle)
        own_filter = filters.own_filter(allowed.BROKER)
        setup = BrokerSetup(
            groups, uid, built.scratch_device, built.own_devices, host.landlock_guards_sockets, own_filter
        )
        await self.broker.send(setup, [first.handle, *agent_socket])

    def serves(self, host: Host) -> bool:
        """Whether it was made under these very rules, and both of its processes live."""
        return host.outside is self._host.outside and not any(map(_has_died, self._handles))

    async def aclose(self) -> None:
        await self._stack.aclose()
