"""Bounds what a sandbox writes to its caches. They lie on the host's disk, where no cgroup limits that."""

import trio

from intentcage.daemon.life import Life
from intentcage.daemon.sandbox.backend import Backend
from intentcage.daemon.sandbox.commands import Commands
from intentcage.policy.rules import Floor
from intentcage.protocol.units import format_size

_FASTEST = 4 * 2**30  # bytes a second
_SHORTEST_SLEEP = 0.02
_LONGEST_SLEEP = 1.0


class CacheWatch:
    """Until it has had a lease with `cache`, or was offered one, its caches do not last and hold only `disk`."""

    def __init__(self, life: Life, backend: Backend, commands: Commands, floor: Floor) -> None:
        self.floor = floor
        self.lasts = False
        self._life = life
        self._backend = backend
        self._commands = commands
        self._watching = False
        self._free = backend.cache_free_space()
        self._most_used = 0  # what was counted last, and all that the disk has lost since

    def wake(self) -> None:
        """A command is about to begin."""
        if not self._watching:
            self._watching = True
            self._life.start_soon(self._watch)

    async def _watch(self) -> None:
        while True:
            key, most = ("cache", self.floor.cache) if self.lasts else ("disk", self.floor.disk)
            before = self._free
            self._free = self._backend.cache_free_space()
            self._most_used += max(before - self._free, 0)
            if self._most_used > most:
                self._most_used = await self._backend.cache_size()
            if self._most_used > most:
                self.lasts = False
                self._life.end(f"its caches have outgrown {format_size(most)}. To allow more, raise sandbox.{key}")
            await trio.sleep(min(max((most - self._most_used) / _FASTEST, _SHORTEST_SLEEP), _LONGEST_SLEEP))
            if not self._commands.live():
                break
        self._watching = False
