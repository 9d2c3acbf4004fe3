"""Holds the outer ends of commands' streams, for controllers that take their bytes in calls, or later."""

import collections
import contextlib
import fcntl
import os
import struct
import termios
from collections.abc import Awaitable, Callable

import trio

from intentcage.daemon.life import Life
from intentcage.daemon.sandbox.command import Command
from intentcage.protocol import streams
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.messages import Spawn, TerminalSize

KEPT_BYTES = 1 << 20  # of a detached command's output
MOST_DETACHED = 32
MOST_CARRIED = 256

_CHUNK = 1 << 16
_MOST_PIECES = 4096
_PAUSE_SECONDS = 0.01  # between two reads of a detached command's output, so that a flood costs the daemon little


async def _first_of(*waits: Callable[[], Awaitable[object]]) -> None:
    async def run(wait: Callable[[], Awaitable[object]]) -> None:
        with contextlib.suppress(trio.ClosedResourceError, trio.BusyResourceError):
            await wait()
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        for wait in waits:
            nursery.start_soon(run, wait)


class Carried:
    def __init__(self, command: Command, request: Spawn, ends: list[int]) -> None:
        self.command = command
        self.detached = bool(request.detached)
        self._fds: dict[int, int] = {}
        self._on_terminal = set()
        try:
            for number, place in streams.ends_by_number(request).items():
                self._fds[number] = os.dup(ends[place])
                os.set_blocking(self._fds[number], False)
                self._on_terminal |= {number} if request.terminal and not place else set()
        except OSError:
            self.close_all()
            raise
        self._pieces = collections.deque[streams.Piece]()
        self._first = 0  # where those begin in all of the output
        self._next = 0
        self._owed: dict[int, int] | None = None  # by stream: the most that it can have written before its outcome
        self._news = trio.Event()
        self._reading = trio.Lock()
        self._writing = trio.StrictFIFOLock()

    @property
    def _outputs(self) -> dict[int, int]:
        return {number: fd for number, fd in self._fds.items() if number}

    @property
    def _settled(self) -> bool:
        return self._owed is not None and not any(self._owed.get(number, 0) > 0 for number in self._outputs)

    @property
    def ended(self) -> bool:
        return self._settled and not self._outputs

    def _close(self, number: int) -> None:
        if (fd := self._fds.pop(number, None)) is not None:
            trio.lowlevel.notify_closing(fd)
            os.close(fd)

    def close(self, number: int) -> None:
        if number not in self._on_terminal:
            self._close(number)

    def close_all(self) -> None:
        for number in list(self._fds):
            self._close(number)

    def finish(self) -> None:
        """When the sandbox has ended. What lies in the pipes can still be read."""
        for _ in range(KEPT_BYTES // _CHUNK):
            self._pull()
        self.close_all()
        self._news.set()

    def _pull(self) -> None:
        if self._owed is None and self.command.finished.is_set():
            waiting = {n: fcntl.ioctl(fd, termios.FIONREAD, bytes(4)) for n, fd in self._outputs.items()}
            self._owed = {number: struct.unpack("i", raw)[0] + _CHUNK for number, raw in waiting.items()}
        for number, fd in self._outputs.items():
            try:
                data = os.read(fd, _CHUNK)
            except BlockingIOError:
                data = None
            except OSError:  # a terminal's end
                data = b""
            if self._owed is not None:
                self._owed[number] = self._owed[number] - len(data) if data else 0
            if data:
                self._pieces.append(streams.Piece(number, data))
                self._next += len(data)
            elif data is not None:
                self._close(number)

    async def _until_there_is_more(self) -> None:
        waits = [lambda fd=fd: trio.lowlevel.wait_readable(fd) for fd in self._outputs.values()]
        await _first_of(*waits, *([] if self._settled else [self.command.finished.wait]))

    async def gather(self) -> None:
        """For a detached command, which must never wait for a reader."""
        while not self.ended:
            await self._until_there_is_more()
            self._pull()
            while self._next - self._first > KEPT_BYTES or len(self._pieces) > _MOST_PIECES:
                self._first += len(self._pieces.popleft().data)
            self._news.set()
            self._news = trio.Event()
            await trio.sleep(_PAUSE_SECONDS)
        self.close_all()

    async def read(self, since: int, at_once: bool) -> streams.Output:
        if self.detached:
            if not at_once and since >= self._next and not self.ended:
                await self._news.wait()
            return self._kept_from(since)
        async with self._reading:
            if not at_once and not self.ended:
                await self._until_there_is_more()
            self._pull()
            pieces = list(self._pieces)
            self._pieces.clear()
            return streams.Output(pieces, self._next, 0, self._settled, self.ended)

    def _kept_from(self, since: int) -> streams.Output:
        pieces = []
        at = self._first
        for piece in self._pieces:
            if at + len(piece.data) > since:
                pieces.append(streams.Piece(piece.stream, piece.data[max(since - at, 0) :]))
            at += len(piece.data)
        skipped = max(self._first - since, 0)
        return streams.Output(pieces, self._next, skipped, self._settled, self.ended, self.command.outcome())

    async def write(self, data: bytes) -> bool:
        rest = memoryview(data)
        async with self._writing:
            while rest and 0 in self._fds:
                try:
                    await trio.lowlevel.wait_writable(self._fds[0])
                    with contextlib.suppress(BlockingIOError):
                        rest = rest[os.write(self._fds[0], rest[:_CHUNK]) :]
                except (OSError, KeyError, trio.ClosedResourceError):
                    self._close(0)
        return 0 in self._fds

    def resize(self, size: TerminalSize) -> None:
        if not self._on_terminal:
            raise IntentcageError("the command has no terminal")
        for number in self._on_terminal & self._fds.keys():
            termios.tcsetwinsize(self._fds[number], (size.rows, size.columns))


class Carriers:
    """One sandbox's. Past a limit, the oldest command that has its outcome makes room."""

    def __init__(self, life: Life) -> None:
        self._life = life
        self._all: dict[str, Carried] = {}

    def make_room(self, request: Spawn) -> None:
        kind, most = ("detached", MOST_DETACHED) if request.detached else ("carried", MOST_CARRIED)
        alike = [each for each in self._all.values() if each.detached == bool(request.detached)]
        if len(alike) >= most:
            if not (over := next((each for each in alike if each.command.finished.is_set()), None)):
                raise IntentcageError(f"a sandbox runs at most {most} {kind} commands at once")
            self.forget(over)

    def add(self, command: Command, request: Spawn, ends: list[int]) -> None:
        carried = self._all[command.id] = Carried(command, request, ends)
        if carried.detached:
            carried.close(0)
            self._life.start_soon(carried.gather)

    def find(self, id: str) -> Carried | None:
        return self._all.get(id)

    def get(self, id: str) -> Carried:
        if id not in self._all:
            raise IntentcageError(f"the sandbox keeps no streams of a command {id[:40]!r}")
        return self._all[id]

    def detached(self) -> list[str]:
        return [id for id, each in self._all.items() if each.detached]

    def forget(self, carried: Carried) -> None:
        carried.close_all()
        self._all.pop(carried.command.id, None)

    def close(self) -> None:
        for carried in self._all.values():
            carried.finish()
