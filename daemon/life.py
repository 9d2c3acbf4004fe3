"""Whether a sandbox is running, frozen or ending, and the tasks that end with it."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator

import trio

from intentcage.daemon.log.log import warn
from intentcage.protocol.errors import IntentcageError


class Life:
    """All parts of one sandbox share it. Whatever fails in one of its tasks ends that sandbox, and nothing else."""

    def __init__(self) -> None:
        self.id = ""
        self.ending: str | None = None  # the reason
        self.frozen_for: str | None = None  # the reason
        self._told_to_end = trio.Event()
        self._on_end: list[Callable[[], None]] = []
        self._lock = trio.StrictFIFOLock()
        self._nursery: trio.Nursery | None = None
        self._kill: Callable[[], None] = lambda: None

    @contextlib.asynccontextmanager
    async def running(self, id: str, kill: Callable[[], None]) -> AsyncIterator[None]:
        """Tasks can be started inside this, and are cancelled at its end. `kill` ends every process at once."""
        self.id = id
        self._kill = kill
        async with trio.open_nursery() as self._nursery:
            try:
                yield
            finally:
                self._nursery.cancel_scope.cancel()
                self._nursery = None

    def start_soon(self, task: Callable[..., Awaitable[object]], *arguments: object) -> None:
        async def guarded() -> None:
            try:
                await task(*arguments)
            except Exception as problem:
                self.fail(problem)

        if self._nursery:
            self._nursery.start_soon(guarded)

    def on_end(self, callback: Callable[[], None]) -> None:
        self._on_end.append(callback)

    def end(self, reason: str) -> None:
        self.ending = self.ending or reason
        self._told_to_end.set()
        for callback in self._on_end:
            callback()

    def fail(self, problem: Exception, *, foremost: bool = False) -> None:
        """Fail closed: no process is left to use what could not be taken back. `foremost` explains earlier failures."""
        if foremost:
            self.ending = None
        self._kill()
        if isinstance(problem, IntentcageError):
            self.end(str(problem))
        else:
            self.end(f"the daemon failed: {problem!r}")
            warn("a sandbox failed", sandbox=self.id, exc_info=problem)

    async def told_to_end(self) -> None:
        await self._told_to_end.wait()

    def ended_error(self) -> IntentcageError:
        return IntentcageError(f"the sandbox has ended: {self.ending}")

    def require_running(self) -> None:
        if self.ending:
            raise self.ended_error()
        if self.frozen_for:
            raise IntentcageError(f"the sandbox is frozen: {self.frozen_for}. To go on: intentcage thaw {self.id}")

    @contextlib.asynccontextmanager
    async def working(self, *, while_ending: bool = False) -> AsyncIterator[None]:
        """For starting a command or granting a lease: one at a time, and none in a sandbox that is ending."""
        async with self._lock:
            if self.ending and not while_ending:
                raise self.ended_error()
            yield

    @contextlib.contextmanager
    def failing_closed(self) -> Iterator[None]:
        """For work that takes rights away. If it goes wrong, the sandbox ends."""
        try:
            yield
        except Exception as problem:
            self.fail(problem)
            raise self.ended_error() from None
