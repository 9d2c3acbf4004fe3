"""Holds a sandbox to what it may add to host trees. No cgroup limits that, so it is watched.

Free space is cheap to read but is everyone's. The leased files are the sandbox's but slow to count. So the first says
when to count, and the sandbox is charged the lesser of the two.
"""

import contextlib
import weakref

import trio

from intentcage.daemon.leases.lease import Lease
from intentcage.daemon.leases.leases import Leases
from intentcage.daemon.life import Life
from intentcage.daemon.sandbox.backend import Disk, Space
from intentcage.daemon.sandbox.command import Command
from intentcage.daemon.sandbox.commands import Commands
from intentcage.policy.intents import Refusal, Rights
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.messages import Cause
from intentcage.protocol.units import format_size

_FASTEST = 4 * 2**30  # bytes a second. We look again before a writer of this speed could pass the limit
_SHORTEST_SLEEP = 0.02
_LONGEST_SLEEP = 1.0
_LEAST_UNCOUNTED = 1 / 256  # of the limit. Or, just under it, every byte of another writer's would start a count


class Written:
    def __init__(self, life: Life, disk: Disk, commands: Commands, leases: Leases, most: int) -> None:
        self._life = life
        self._disk = disk
        self._commands = commands
        self._leases = leases
        self._most = most
        self._turn = trio.StrictFIFOLock()
        self._writers = weakref.WeakSet[Command]()
        self._watching = False
        self._space: dict[int, Space] = {}
        self._shrunk = 0  # the free space, while a command could write
        self._added = 0  # at the last count
        self._lost = 0  # of free space since that count, whatever came back

    def set_limit(self, most: int) -> None:
        self._most = most

    def _words(self) -> str:
        return (
            f"the sandbox has written {self._added / 2**20:,.0f}MiB to the host's disk, over its limit of "
            f"{format_size(self._most)}. Remove files from outside it or, to allow more, raise sandbox.written"
        )

    def _able(self) -> list[Command]:
        leases = [lease for lease in self._leases.live.values() if lease.rights.write]
        return [each for each in self._commands.live() if any(lease.covers(each.id) for lease in leases)]

    async def admit(self, rights: Rights) -> None:
        if not rights.write:
            return
        async with self._turn:
            self._disk.add(pattern.prefix for pattern in rights.write)
            await self._look(charge=self._watching, recount=self._added > self._most)
            if self._added > self._most:
                self._stop_writers()
                raise Refusal("sandbox.written", self._words())

    def wake(self) -> None:
        """A command has begun, or a lease has been granted."""
        self._writers.update(able := self._able())
        if able and not self._watching:
            self._watching = True
            self._life.start_soon(self._watch)

    async def _watch(self) -> None:
        """Only while a command lives that can write."""
        while True:
            left = self._most - min(self._shrunk, self._added + self._lost)
            await trio.sleep(min(max(left / _FASTEST, _SHORTEST_SLEEP), _LONGEST_SLEEP))
            await self._check()
            if not self._able():
                break
        self._watching = False

    async def settle(self, command: Command) -> None:
        """A command may have begun and ended between two looks."""
        if command in self._writers:
            await self._check()
            if command.outcome().exit_code and any(space.full for space in self._space.values()):
                command.limits.append("the host's disk under the leased files is full. Free some space there")

    async def _check(self) -> None:
        async with self._turn:
            await self._look(charge=True, recount=False)
            if self._added > self._most:
                self._stop_writers()

    async def _look(self, *, charge: bool, recount: bool) -> None:
        before = self._space
        self._space = await self._disk.space()
        if charge:
            changes = [now.used - before.get(device, now).used for device, now in self._space.items()]
            self._shrunk = max(0, self._shrunk + sum(changes))
            self._lost += sum(change for change in changes if change > 0)
        room = max(self._most - self._added, self._most * _LEAST_UNCOUNTED)
        if not recount and (self._shrunk <= self._most or self._lost <= room):
            return
        try:
            found = await self._disk.count()
        except OSError:  # what cannot be counted is taken to be the sandbox's
            found = self._shrunk
        self._added = min(found, self._shrunk)
        self._lost = 0

    def _stop_writers(self) -> None:
        """A command with a lease of its own is killed. Any other only loses the sandbox's lease."""
        words = self._words()
        leases = [lease for lease in self._leases.granting() if lease.rights.write]
        # One whose first process has exited has lost its leases, and is waiting for us to explain its end.
        for command in {*self._able(), *(each for each in self._writers if each.exited.is_set())}:
            if not command.finished.is_set() and not any("sandbox.written" in said for said in command.limits):
                command.limits.append(words)
            if any(lease.command == command.id for lease in leases):
                self._life.start_soon(self._commands.kill, command, words)
        for lease in leases:
            if lease.command is None:
                self._life.start_soon(self._end, lease)

    async def _end(self, lease: Lease) -> None:
        with contextlib.suppress(IntentcageError):  # it has ended the sandbox
            await self._leases.end(lease, Cause.REVOKED)
