"""Enforces the limits that no cgroup does, and tells a command in words which limits it met."""

import os
import signal
import weakref

import trio

from intentcage.daemon.leases.lease import Lease
from intentcage.daemon.leases.leases import Leases
from intentcage.daemon.life import Life
from intentcage.daemon.sandbox.backend import Backend
from intentcage.daemon.sandbox.bounds.growth import CacheWatch, LayerWatch
from intentcage.daemon.sandbox.bounds.written import Written
from intentcage.daemon.sandbox.command import Command
from intentcage.daemon.sandbox.commands import Commands
from intentcage.policy.intents import Rights
from intentcage.policy.rules import Floor, Rules
from intentcage.protocol.units import format_duration, format_size

_SHORTEST_SLEEP = 0.02
_BACKGROUND_SLEEP = 1.0


class _Start:
    """The sandbox's counters when a command began, and the highest limits since, each with its key in the rules."""

    def __init__(self, floor: Floor, memory_kills: int, was_full: bool) -> None:
        self.memory_kills = memory_kills
        self.was_full = was_full
        self.memory = floor.limits.memory, "sandbox"
        self.processes = floor.limits.processes, "sandbox"

    def raise_by(self, lease: Lease) -> None:
        if lease.rights.limits.memory > self.memory[0]:
            self.memory = lease.rights.limits.memory, lease.rights.rule
        if lease.rights.limits.processes > self.processes[0]:
            self.processes = lease.rights.limits.processes, lease.rights.rule


class LimitWatch:
    def __init__(self, life: Life, backend: Backend, commands: Commands, leases: Leases, rules: Rules) -> None:
        floor = rules.floor
        self._life = life
        self._backend = backend
        self._commands = commands
        self._leases = leases
        self._floor = floor
        self._starts = weakref.WeakKeyDictionary[Command, _Start]()
        self._written = Written(life, backend.disk, commands, leases, floor.written)
        self.caches = CacheWatch(life, backend, commands, floor)
        self._layer = backend.machine and LayerWatch(life, backend.machine, commands, floor)

    def set_rules(self, rules: Rules) -> None:
        floor = self._floor = rules.floor
        self._written.set_limit(floor.written)
        self.caches.floor = floor
        if self._layer:
            self._layer.floor = floor

    @property
    def memory(self) -> int:
        """The sandbox's limit just now."""
        return max([self._floor.limits.memory, *(lease.rights.limits.memory for lease in self._leases.live.values())])

    def begin(self, command: Command) -> None:
        """Before the command starts."""
        start = _Start(self._floor, self._backend.memory_kills(), self._backend.scratch_is_full())
        self._starts[command] = start
        for lease in self._leases.granting():
            start.raise_by(lease)
        if self._floor.cpu_time:
            command.processes.count_cpu()
            self._life.start_soon(self._watch_cpu, command, self._floor.cpu_time)
        self._written.wake()
        self.caches.wake()
        if self._layer:
            self._layer.require_room()
            self._layer.wake()

    async def afford_writing(self, rights: Rights) -> None:
        """Before a lease is granted. Raises Refusal if it would write, and the sandbox has written all it may."""
        await self._written.admit(rights)

    def granted(self, lease: Lease) -> None:
        for start in self._starts.values():
            start.raise_by(lease)
        self._written.wake()
        self.caches.lasts |= lease.rights.cache

    async def _watch_cpu(self, command: Command, most: float) -> None:
        """Sleeps for as long as all the host's processors would need to use up what is left."""
        while not command.gone and (left := most - command.processes.cpu_seconds()) > 0:
            seconds = max(left / (os.cpu_count() or 1), _SHORTEST_SLEEP)
            if command.finished.is_set():
                await trio.sleep(min(seconds, _BACKGROUND_SLEEP))
            else:
                with trio.move_on_after(seconds):
                    await command.finished.wait()
        if not command.gone:
            words = f"it used up its {format_duration(most)} of CPU time. To allow more, raise sandbox.cpu_time"
            command.limits.append(words)
            await self._commands.stop(command, words)

    async def explain(self, command: Command) -> None:
        """Once its first process has exited and its leases have ended."""
        await self._written.settle(command)
        if self._layer:
            await self._layer.look()
        start = self._starts.pop(command)
        outcome = command.outcome()
        if self._backend.memory_kills() > start.memory_kills:
            command.limits.append(
                f"the sandbox reached its memory limit of {format_size(start.memory[0])}, and the kernel killed a "
                f"process. To allow more, raise {start.memory[1]}.memory"
            )
            if outcome.exit_code == 128 + signal.SIGKILL:
                command.killed = command.killed or command.limits[-1]
        if command.processes.refused_forks():
            command.limits.append(
                f"the sandbox reached its limit of {start.processes[0]} processes and threads, and a new one was "
                f"refused. To allow more, raise {start.processes[1]}.processes"
            )
        if (outcome.exit_code or not start.was_full) and self._backend.scratch_is_full():
            command.limits.append(
                f"the sandbox's disk of {format_size(self._floor.disk)} for /tmp, /var/tmp, /dev/shm and the home "
                "folder is full. Remove files there or, to allow more, raise sandbox.disk"
            )
        if command.timed_out and command.killed:
            command.limits.append(command.killed)
        if outcome.exit_code == 128 + signal.SIGKILL:
            command.killed = command.killed or self._life.ending
