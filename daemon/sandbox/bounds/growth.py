"""Bounds what a sandbox writes to its caches and its image. They lie on disk, where no cgroup limits that."""

import trio

from intentcage.daemon.life import Life
from intentcage.daemon.sandbox.backend import Backend, Machine
from intentcage.daemon.sandbox.commands import Commands
from intentcage.policy.rules import Floor
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.units import format_size

_FASTEST = 4 * 2**30  # bytes a second
_SHORTEST_SLEEP = 0.02
_LONGEST_SLEEP = 1.0


class _Watch:
    """Files are counted only once the disk has lost so much that they could be past the limit."""

    def __init__(self, life: Life, commands: Commands, floor: Floor, used: int) -> None:
        self.floor = floor
        self._life = life
        self._commands = commands
        self._watching = False
        self._turn = trio.StrictFIFOLock()
        self._free = self._free_space()
        self._most_used = used  # what was counted last, and all that the disk has lost since

    @property
    def _most(self) -> int:
        raise NotImplementedError

    def _free_space(self) -> int:
        raise NotImplementedError

    async def _count(self) -> int:
        """Acts on what it finds."""
        raise NotImplementedError

    def wake(self) -> None:
        """A command is about to begin."""
        if not self._watching:
            self._watching = True
            self._life.start_soon(self._watch)

    async def look(self) -> None:
        async with self._turn:
            before, self._free = self._free, self._free_space()
            self._most_used += max(before - self._free, 0)
            if self._most_used > self._most:
                self._most_used = await self._count()

    async def _watch(self) -> None:
        while True:
            await self.look()
            await trio.sleep(min(max((self._most - self._most_used) / _FASTEST, _SHORTEST_SLEEP), _LONGEST_SLEEP))
            if not self._commands.live():
                break
        self._watching = False


class CacheWatch(_Watch):
    """Until it has had a lease with `cache`, or was offered one, its caches do not last and hold only `disk`."""

    def __init__(self, life: Life, backend: Backend, commands: Commands, floor: Floor) -> None:
        self.lasts = False
        self._backend = backend
        super().__init__(life, commands, floor, 0)

    @property
    def _most(self) -> int:
        return self.floor.cache if self.lasts else self.floor.disk

    def _free_space(self) -> int:
        return self._backend.cache_free_space()

    async def _count(self) -> int:
        if (size := await self._backend.cache_size()) > self._most:
            key = "cache" if self.lasts else "disk"
            self._life.end(f"its caches have outgrown {format_size(self._most)}. To allow more, raise sandbox.{key}")
            self.lasts = False
        return size


class LayerWatch(_Watch):
    """A machine's files are nowhere else, so it is never ended for them. Commands that only remove files still run."""

    def __init__(self, life: Life, machine: Machine, commands: Commands, floor: Floor) -> None:
        self._machine = machine
        self._counted = machine.size_at_start
        super().__init__(life, commands, floor, self._counted)

    @property
    def _most(self) -> int:
        return self.floor.layer

    def _free_space(self) -> int:
        return self._machine.free_space()

    def _words(self) -> str:
        taken = f"the sandbox's changes to its image take {self._counted / 2**20:,.0f}MiB"
        return (
            f"{taken}, over its limit of {format_size(self._most)}. Remove files or, to allow more, raise sandbox.layer"
        )

    async def _count(self) -> int:
        before, self._counted = self._counted, await self._machine.size()
        if self._counted > max(self._most, before):
            for command in self._commands.all.values():
                if not command.finished.is_set() and not any("sandbox.layer" in said for said in command.limits):
                    command.limits.append(self._words())
            for command in self._commands.live():
                self._life.start_soon(self._commands.stop, command, self._words())
        return self._counted

    def require_room(self) -> None:
        """Many short commands could each add a little before they are seen."""
        if self._counted > 2 * self._most + _FASTEST * _SHORTEST_SLEEP * 4:
            raise IntentcageError(self._words().replace("Remove files or, to", "To"))
