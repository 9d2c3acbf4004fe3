"""Starts the commands of one sandbox, and sees each to its end."""

import contextlib
import itertools
import math
import os
import pickle
import signal
import socket
from collections.abc import Sequence
from typing import TYPE_CHECKING

import trio

from intentcage.broker import messages as orders
from intentcage.daemon.caller import Waiting
from intentcage.daemon.leases.lease import Admitted, Asking, Lease
from intentcage.daemon.linux.cgroups.no_cgroups import command_group
from intentcage.daemon.linux.process import init, streams
from intentcage.daemon.linux.process.children import Gone
from intentcage.daemon.linux.process.start import Launch
from intentcage.daemon.linux.tree import plan
from intentcage.daemon.sandbox.command import Command
from intentcage.kernel import files, processes
from intentcage.protocol import messages
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.log import records
from intentcage.protocol.messages import Cause

if TYPE_CHECKING:
    from intentcage.daemon.sandbox.sandbox import Sandbox

MOST_COMMANDS = 1024
LARGEST_ARGUMENTS = 2**21  # with the environment. The kernel takes no more with the usual stack of 8 MiB
START_SECONDS = 30


class Commands:
    def __init__(self, sandbox: "Sandbox") -> None:
        self._sandbox = sandbox
        self._numbers = itertools.count(1)
        self.all: dict[str, Command] = {}

    def live(self) -> list[Command]:
        return [command for command in self.all.values() if not command.gone]

    def get(self, id: str) -> Command:
        if id not in self.all:
            raise IntentcageError(f"the sandbox has no command {id[:40]!r}. It may have ended.")
        return self.all[id]

    def _launch(self, request: messages.Spawn) -> Launch:
        sandbox = self._sandbox
        site, floor = sandbox.parts.site, sandbox.host.rules.floor
        argv = [plan.os_bytes(word, "an argument") for word in request.argv]
        cwd = os.path.join(site.places.workspace, plan.os_bytes(request.cwd or "", "cwd")).rstrip(b"/") or b"/"
        layers = {"PWD": os.fsdecode(os.path.normpath(cwd))}, sandbox.parts.env, request.env
        env = plan.environment(site.places.workspace, *layers, agent=bool(floor.agent_intents))
        if sum(map(len, [*argv, *env, *env.values()])) > LARGEST_ARGUMENTS:
            raise IntentcageError(f"a command's arguments and environment have at most {LARGEST_ARGUMENTS} bytes")
        return Launch(argv, env, cwd, site.caller.umask, [], None, sandbox.parts.program, floor.capabilities)

    async def spawn(
        self, request: messages.Spawn, fds: Sequence[int], outer: contextlib.ExitStack, waiting: Waiting
    ) -> tuple[messages.Spawned, list[int]]:
        """Returns the outer ends of the command's streams too, which `outer` closes."""
        sandbox, host, launch = self._sandbox, self._sandbox.host, self._launch(request)
        if len(self.live()) >= MOST_COMMANDS:
            raise IntentcageError(f"a sandbox runs at most {MOST_COMMANDS} commands at once")
        name, given = f"c{next(self._numbers)}", iter(fds)
        asked = [Asking.of(intent, given, name) for intent in request.intents or ()]
        granted = await sandbox.leases.admit(asked, waiting, with_command=True)
        async with sandbox.working():
            sandbox.require_running()
            launch = self._launch(request) if sandbox.host is not host else launch
            command = Command(name, command_group(sandbox.parts.cgroup, name), request.argv)
            self.all[name] = command
            command.wants_fresh_home = bool(request.fresh_home)
            command.only_declared, command.holds_calls = bool(request.only_declared), not request.only_declared
            leases: list[Lease] = []
            try:
                sandbox.limits.begin(command)
                ends = await self._start(command, request, launch, granted, leases, outer)
            except Exception:
                await self._strike(command)
                for lease in leases:
                    lease.in_place.set()
                await sandbox.leases.end_all(Cause.COMMAND_ENDED, command)
                command.collected = True
                command.exited.set()
                command.finished.set()
                await self._let_go(command)
                raise
            sandbox.start_soon(self._supervise, command, request.timeout or math.inf)
        return messages.Spawned(name, [lease.message() for lease in leases]), ends

    async def _start(
        self,
        command: Command,
        request: messages.Spawn,
        launch: Launch,
        granted: list[Admitted],
        leases: list[Lease],
        outer: contextlib.ExitStack,
    ) -> list[int]:
        """Fills `leases`. They are granted while the new process gives up its rights, unless it starts with one."""
        sandbox, parts = self._sandbox, self._sandbox.parts

        async def grant() -> None:
            for admitted in granted[len(leases) :]:
                leases.append(await sandbox.leases.grant(admitted))

        if any(admitted.rights.handover for admitted in granted):
            await grant()
        ours, theirs = socket.socketpair()
        with ours, trio.move_on_after(START_SECONDS) as patience:
            with theirs, contextlib.ExitStack() as inner:
                made = streams.make(request, parts.devpts, parts.owner, inner, outer)
                handed = [
                    (lease.rights.handover.number, lease.handed.inner)
                    for lease in leases
                    if lease.rights.handover and lease.handed
                ]
                if len(dict(handed)) < len(handed):
                    raise IntentcageError("two leased descriptors would have one number. Give each its own with to=N.")
                numbered = made.inner | dict(handed)
                terminal = made.terminal if made.terminal not in dict(handed) else None
                file = inner.enter_context(open(os.memfd_create("launch"), "w+b"))
                pickle.dump(launch.with_streams(list(numbered), terminal), file)
                file.seek(0)
                fds = [file.fileno(), theirs.fileno(), *numbered.values(), *command.group.doors(inner)]
                await parts.init.send(init.Start(command.id), fds)
            patience.deadline = math.inf  # a grant has its own patience, and must not be cut short
            await grant()
            patience.relative_deadline = START_SECONDS
            await self._adopt(command, int(await _status(ours, expected=True)), ours)
            for lease in leases:
                lease.in_place.set()
            with trio.CancelScope(shield=True):
                await sandbox.effects.update()
            argv = [records.text(word) for word in launch.argv]
            sandbox.log.write(records.CommandStarted(command.id, command.pid, argv, records.text(launch.cwd)))
            ours.send(b".")
            await _status(ours, expected=False)
            return made.outer
        raise IntentcageError(f"the command did not start within {START_SECONDS} seconds")

    async def _adopt(self, command: Command, listener: int, status: socket.socket) -> None:
        """Take the notify descriptor from the command, which waits for us, and give it to the broker."""
        (command.pid,) = command.group.processes()
        with contextlib.ExitStack() as stack:
            stack.callback(os.close, listener := processes.copy_descriptor(command.pid, listener))
            stack.callback(os.close, root := os.open(f"/proc/{command.pid}/root", os.O_PATH))
            command.namespace = os.open(f"/proc/{command.pid}/ns/mnt", os.O_RDONLY)
            files.write_small(f"/proc/{command.pid}/oom_score_adj", "500")  # the host should lose a command first
            order = orders.AddCommand(command.id, os.fstat(command.namespace).st_ino)
            await self._sandbox.parts.broker.send(order, [listener, root, status.fileno()])

    async def _supervise(self, command: Command, timeout: float) -> None:
        sandbox = self._sandbox
        with trio.move_on_after(timeout):
            await command.exited.wait()
        if not command.exited.is_set():
            command.timed_out = True
            await self.kill(command, f"it ran for longer than its timeout of {timeout:g}s")
        sandbox.host.desk.withdraw(sandbox, command.id)
        flushing = None if command.gone else await sandbox.parts.broker.send(orders.Flush(command.id))
        await sandbox.leases.end_all(Cause.COMMAND_ENDED, command)
        await sandbox.leases.settle()
        if flushing:
            command.floor_calls = max((await sandbox.parts.broker.wait(flushing)).count, command.floor_calls)
        await sandbox.limits.explain(command)
        outcome = command.outcome()
        ended = command.id, outcome.exit_code, command.timed_out, command.killed, command.denied, command.floor_calls
        sandbox.log.write(records.CommandEnded(*ended, command.limits))
        command.finished.set()
        self._forget(command)

    async def _strike(self, command: Command) -> None:
        try:
            command.group.kill()
        except OSError as problem:  # no descriptor is free. The death of PID 1 takes none
            self._sandbox.fail(problem)
        if not command.pid:  # it may not have joined its cgroup yet
            with contextlib.suppress(Gone):
                await self._sandbox.parts.init.send(init.SendSignal(command.id, signal.SIGKILL))

    async def kill(self, command: Command, reason: str | None) -> None:
        """Returns when the whole process tree is dead."""
        if not command.exited.is_set():
            command.killed = command.killed or reason
        await self._strike(command)
        await command.exited.wait()
        while command.group.threads():
            await trio.sleep(0.001)

    async def stop(self, command: Command, reason: str) -> None:
        """Kill it, with the reason in the log even if only its background processes were left."""
        if command.exited.is_set() and command.group.threads():
            self._sandbox.log.write(records.CommandKilled(command.id, reason))
        await self.kill(command, reason)

    async def signal(self, command: Command, number: int) -> None:
        if number == signal.SIGKILL:
            await self.kill(command, "the controller killed it")
        elif self._sandbox.freezer.frozen and number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            await self.kill(command, "it was told to end while its sandbox was frozen")
        else:
            await self._sandbox.parts.init.send(init.SendSignal(command.id, number))

    async def take_denials(self, command: Command) -> list[messages.Denial]:
        if not command.gone:
            await self._sandbox.parts.broker.order(orders.Flush(command.id))
        return command.take_denials()

    async def collect(self, command: Command) -> messages.Outcome:
        await command.finished.wait()
        command.collected = True
        self._forget(command)
        return command.outcome()

    async def on_gone(self, report: orders.CommandGone) -> None:
        if command := self.all.get(report.command):
            command.floor_calls = report.floor_calls
            await self._let_go(command)
            # A process gives up its filter before it leaves its cgroup. What outlasts this goes with the sandbox's.
            for seconds in (0.002, 0.02, 0.2, 2, 20):
                if command.group.removed:
                    break
                await trio.sleep(seconds)
                command.group.remove()

    async def _let_go(self, command: Command) -> None:
        command.gone = True
        await self._sandbox.effects.update()
        self.release(command)
        self._forget(command)

    def release(self, command: Command) -> None:
        command.group.remove()
        if command.namespace >= 0:
            os.close(command.namespace)
            command.namespace = -1

    def _forget(self, command: Command) -> None:
        """An outcome is kept until it has been collected, or until too many are waiting."""
        over = [each for each in self.all.values() if each.gone and each.finished.is_set()]
        for each in {*over[:-MOST_COMMANDS], *([command] if command.collected and command in over else ())}:
            del self.all[each.id]


async def _status(connection: socket.socket, *, expected: bool) -> bytes:
    """What the starting command says next. It hangs up when it runs its program."""
    await trio.lowlevel.wait_readable(connection)
    try:
        said = connection.recv(4096)
    except ConnectionError:
        said = b""
    if said.startswith(b"!") or (expected and not said):
        raise IntentcageError(f"cannot start the command: {said[1:].decode(errors='replace') or 'its process died'}")
    return said
