"""Freezes and thaws one sandbox, with the cgroup freezer: a command can neither catch that nor undo it."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import trio

from intentcage.daemon.threads import in_own_thread
from intentcage.protocol.errors import IntentcageError

if TYPE_CHECKING:
    from intentcage.daemon.sandbox.sandbox import Sandbox


class Freezer:
    """Leases and timeouts run on while a sandbox is frozen, and its commands can be killed."""

    def __init__(self, sandbox: "Sandbox") -> None:
        self._sandbox = sandbox
        self._turn = trio.StrictFIFOLock()
        self.frozen = False

    async def freeze(self) -> None:
        """Waits for a command that is starting, so never call it inside `sandbox.working()`."""
        async with self._turn:
            if not self.frozen:
                async with self._sandbox.working():
                    await self._change(self._sandbox.parts.cgroup.freeze, "frozen")
                    self.frozen = True

    async def thaw(self) -> None:
        async with self._turn:
            if self.frozen and not self._sandbox.ending:
                await self._change(self._sandbox.parts.cgroup.thaw, "thawed")
                self.frozen = False

    async def _change(self, change: Callable[[], None], word: str) -> None:
        """A sandbox that could be left half frozen is ended."""

        def between_severings() -> None:
            with self._sandbox.tracing:
                try:
                    change()
                except OSError as problem:
                    raise IntentcageError(f"it could not be {word}: {problem.strerror}") from None

        with self._sandbox.failing_closed():
            await in_own_thread(between_severings)
