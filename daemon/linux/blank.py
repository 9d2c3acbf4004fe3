"""The part of a sandbox that does not depend on its workspace: its cgroup, its PID 1 with the namespaces and the
system's tree, and its broker. It is most of the work, so a daemon keeps one spare."""

import contextlib
import os
import secrets
import socket
from typing import NamedTuple

import msgspec

from intentcage.broker import allowed, filters
from intentcage.broker.messages import BrokerSetup
from intentcage.daemon.linux.process import init
from intentcage.daemon.linux.process.broker_link import BrokerLink
from intentcage.daemon.linux.process.warm import BROKER, INIT
from intentcage.daemon.linux.shared import Shared
from intentcage.daemon.linux.tree import plan
from intentcage.daemon.linux.tree.ids import Ids
from intentcage.daemon.linux.tree.layout import LayoutStep
from intentcage.daemon.settings import InForce
from intentcage.kernel import files, landlock, processes
from intentcage.kernel.privilege import PRIVILEGE
from intentcage.protocol.errors import IntentcageError

FROM_INIT = msgspec.msgpack.Decoder(init.FromInit)


class Shape(NamedTuple):
    """What else of a sandbox is fixed before it is furnished."""

    for_image: bool = False  # it has none of the host's system
    inside: tuple[int, int] | None = None  # its ids show as those of one of the image's users
    passes_modes: bool = False  # as root does. It is for a machine alone, whose files are all its own


class BlankSandbox:
    """No command starts in it until `build` has furnished it. It serves one sandbox, and is never used again."""

    def __init__(self, in_force: InForce, ids: Ids, shape: Shape) -> None:
        self.id = secrets.token_hex(6)
        self.ids = ids
        self.shape = shape
        self.limits = in_force.rules.floor.limits
        self.env: dict[str, str] = {}
        self.authority_key = b""
        self._in_force = in_force
        self._stack = contextlib.AsyncExitStack()

    @classmethod
    async def make(cls, shared: Shared, in_force: InForce, ids: Ids, shape: Shape) -> "BlankSandbox":
        blank = cls(in_force, ids, shape)
        async with contextlib.AsyncExitStack() as undo:
            undo.push_async_callback(blank.aclose)
            await blank._make(shared)
            undo.pop_all()
        return blank

    def _own(self, fd: int) -> int:
        self._stack.callback(os.close, fd)
        return fd

    def _trust(self) -> list[LayoutStep]:
        network = self._in_force.network
        certificate = b""
        if network.opens_tls:
            from intentcage.relay import authority  # slow to load, and not every daemon needs it

            certificate, self.authority_key = authority.create()
        if not certificate and not network.extra_authorities:
            return []
        steps, self.env = plan.trust(network.authorities, network.extra_authorities, certificate)
        return steps

    async def _make(self, shared: Shared) -> None:
        stack = self._stack
        uid, groups = self.ids
        floor = self._in_force.rules.floor
        cgroup = shared.cgroup.for_sandbox(self.id, uid)
        stack.callback(cgroup.remove)
        cgroup.limit(floor.limits)
        first = await shared.launcher.fork(INIT, "the sandbox's PID 1")
        stack.push_async_callback(first.aclose)
        cgroup.belongs_to(first.handle)
        agent = bool(floor.agent_intents)
        order = init.Build(
            steps=self._trust() + plan.steps(self.ids, cgroup.shown, agent=agent, for_image=self.shape.for_image),
            disk=floor.disk,
            uid=uid,
            groups=groups,
            inside=self.shape.inside,
            hostname=plan.HOSTNAME,
            agent=agent,
            landlock_guards_sockets=shared.landlock_guards_sockets,
            exceptions=filters.exceptions_filter(shared.landlock_guards_sockets),
            most_processes=cgroup.process_rlimit(floor.limits),
        )
        await first.send(order)
        with contextlib.ExitStack() as lent:
            child = await shared.launcher.fork(BROKER, "the sandbox's broker", cgroup.helpers_door(lent))
        stack.push_async_callback(child.aclose)
        await first.until_it_speaks()
        built, fds = await first.receive(FROM_INIT, descriptors=True)
        if not isinstance(built, init.Built):
            raise IntentcageError(built.message)
        self.resolver = stack.enter_context(socket.socket(fileno=fds[0]))
        self.ruleset, self.writable_root, *agent_socket = map(self._own, fds[1:])
        if not self.shape.inside:
            PRIVILEGE.map_sandbox(first.pid, uid, groups)
        self.root = self._own(os.open(f"/proc/{first.pid}/root", os.O_PATH))
        self.namespace = self._own(os.open(f"/proc/{first.pid}/ns/mnt", os.O_RDONLY))
        if processes.has_died(first.handle):  # then its pid may be another's, and so may those two
            raise IntentcageError("cannot build the sandbox: its PID 1 has died")
        self.devpts = self._own(files.pin_beneath(self.root, b"dev/pts"))
        self.cgroup = cgroup
        self.init = first
        self.broker = BrokerLink(child)
        self.devices = built.own_devices | {built.scratch_device}
        self._handles = first.handle, child.handle
        own_filter = filters.own_filter(allowed.BROKER)
        devices = built.scratch_device, built.own_devices
        setup = BrokerSetup(
            groups, uid, *devices, shared.landlock_guards_sockets, own_filter, shared.processors, *self.shape[1:]
        )
        await self.broker.send(setup, [first.handle, *agent_socket])

    def take_root(self, tree: int) -> None:
        """Its processes have moved there."""
        self.root = self._own(os.dup(tree))
        landlock.allow(self.ruleset, tree, landlock.READING)

    def serves(self, in_force: InForce) -> bool:
        """Whether it was made under these very rules, and both of its processes live."""
        return in_force.network is self._in_force.network and not any(map(processes.has_died, self._handles))

    async def aclose(self) -> None:
        await self._stack.aclose()
