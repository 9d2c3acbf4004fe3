"""Enforces the limits that no cgroup does, and tells a command in words which limits it met."""

import os
import signal
import weakref
from typing import TYPE_CHECKING

import trio

from intentcage.daemon.leases.lease import Lease
from intentcage.daemon.sandbox.command import Command
from intentcage.daemon.sandbox.written import Written
from intentcage.policy.rules import Floor
from intentcage.policy.units import format_duration, format_size

if TYPE_CHECKING:
    from intentcage.daemon.sandbox.sandbox import Sandbox

_SHORTEST_SLEEP = 0.02
_BACKGROUND_SLEEP = 1.0
_FULL = 1 << 16  # a large write is refused while a few pages are still free


class _Start:
    """The sandbox's counters when a command began, and the highest limits since, each with its key in the rules."""

    def __init__(self, floor: Floor, memory_kills: int, was_full: bool) -> None:
        self.memory_kills, self.was_full = memory_kills, was_full
        self.memory, self.processes = (floor.limits.memory, "sandbox"), (floor.limits.processes, "sandbox")

    def raise_by(self, lease: Lease) -> None:
        if lease.rights.limits.memory > self.memory[0]:
            self.memory = lease.rights.limits.memory, lease.rights.rule
        if lease.rights.limits.processes > self.processes[0]:
            self.processes = lease.rights.limits.processes, lease.rights.rule


class LimitWatch:
    def __init__(self, sandbox: "Sandbox") -> None:
        self._sandbox, self._cgroup = sandbox, sandbox.parts.cgroup
        self._starts = weakref.WeakKeyDictionary[Command, _Start]()
        self._written = Written(sandbox)

    @property
    def _floor(self) -> Floor:
        return self._sandbox.host.rules.floor

    def begin(self, command: Command) -> None:
        """Before the command joins its cgroups."""
        start = self._starts[command] = _Start(self._floor, self._cgroup.memory_kills(), self._tmpfs_is_full())
        for lease in self._sandbox.leases.granting():
            start.raise_by(lease)
        if self._floor.cpu_time:
            command.group.count_cpu()
            self._sandbox.start_soon(self._watch_cpu, command, self._floor.cpu_time)
        self._written.wake()

    async def admit(self, lease: Lease) -> None:
        """Before the lease is granted. Raises Refusal if it would write, and the sandbox has written all it may."""
        await self._written.admit(lease)

    def granted(self, lease: Lease) -> None:
        for start in self._starts.values():
            start.raise_by(lease)
        self._written.wake()

    async def _watch_cpu(self, command: Command, most: float) -> None:
        """Sleeps for as long as all the host's processors would need to use up what is left."""
        while not command.gone and (left := most - command.group.cpu_seconds()) > 0:
            seconds = max(left / (os.cpu_count() or 1), _SHORTEST_SLEEP)
            if command.finished.is_set():
                await trio.sleep(min(seconds, _BACKGROUND_SLEEP))
            else:
                with trio.move_on_after(seconds):
                    await command.finished.wait()
        if not command.gone:
            words = f"it used up its {format_duration(most)} of CPU time. To allow more, raise sandbox.cpu_time"
            command.limits.append(words)
            await self._sandbox.commands.stop(command, words)

    def _tmpfs_is_full(self) -> bool:
        try:
            space = os.statvfs(f"/proc/{self._sandbox.parts.init.pid}/root/dev/shm")
        except OSError:  # the sandbox is ending
            return False
        return space.f_bavail * space.f_frsize < _FULL or not space.f_favail

    async def explain(self, command: Command) -> None:
        """Once its first process has exited and its leases have ended."""
        await self._written.settle(command)
        start, outcome = self._starts.pop(command), command.outcome()
        if self._cgroup.memory_kills() > start.memory_kills:
            command.limits.append(
                f"the sandbox reached its memory limit of {format_size(start.memory[0])}, and the kernel killed a "
                f"process. To allow more, raise {start.memory[1]}.memory"
            )
            if outcome.exit_code == 128 + signal.SIGKILL:
                command.killed = command.killed or command.limits[-1]
        if command.group.refused_forks():
            command.limits.append(
                f"the sandbox reached its limit of {start.processes[0]} processes and threads, and a new one was "
                f"refused. To allow more, raise {start.processes[1]}.processes"
            )
        if (outcome.exit_code or not start.was_full) and self._tmpfs_is_full():
            command.limits.append(
                f"the sandbox's disk of {format_size(self._floor.disk)} for /tmp, /var/tmp, /dev/shm and the home "
                "folder is full. Remove files there or, to allow more, raise sandbox.disk"
            )
        if command.timed_out and command.killed:
            command.limits.append(command.killed)
        if outcome.exit_code == 128 + signal.SIGKILL:
            command.killed = command.killed or self._sandbox.ending
