"""What lasts of a sandbox on an image: its layer, its labels and the end of its lifetime."""

import os
import time
from collections.abc import Collection
from typing import Any

from intentcage.daemon.caller import Caller
from intentcage.daemon.jobs import Jobs
from intentcage.daemon.linux.tree.image_layer import ImageLayer
from intentcage.daemon.stores.systems import snapshots
from intentcage.daemon.stores.systems.machines import Header
from intentcage.daemon.threads import in_own_thread
from intentcage.protocol.errors import IntentcageError


class LinuxMachine:
    def __init__(self, layer: ImageLayer, jobs: Jobs, caller: Caller) -> None:
        """In a thread of its own."""
        self._layer = layer
        self._machine = layer.machine
        self._jobs = jobs
        self._caller = caller
        self.size_at_start = self._machine.size() if self._machine.lasts else 0

    def begin(self) -> None:
        self._machine.lasts = self._machine.is_named and self._layer.is_on_disk

    def discard(self) -> None:
        self._machine.lasts = False

    def free_space(self) -> int:
        space = os.fstatvfs(self._machine.machines.tree.fd)
        return space.f_bfree * space.f_frsize + space.f_ffree * 4096

    async def size(self) -> int:
        return await in_own_thread(self._machine.size)

    async def _update(self, **changes: Any) -> None:
        try:
            await in_own_thread(lambda: self._machine.update(**changes))
        except OSError as problem:
            raise IntentcageError(f"cannot write the sandbox's state: {problem.strerror}") from None

    async def keep_labels(self, labels: Collection[str]) -> None:
        if self._machine.is_named and sorted(labels) != self._machine.header.labels:
            await self._update(labels=sorted(labels))

    async def end_after(self, seconds: float) -> None:
        await self._update(ends_at=time.time() + seconds)

    async def capture(self, most: int, *, again: bool) -> Header:
        if not self._layer.is_on_disk:
            raise IntentcageError("no snapshot can be taken, since no overlay can be made in the state folder")
        try:
            if again or not self._machine.header.captured:
                await in_own_thread(lambda: snapshots.capture(self._machine, self._jobs, self._caller, most))
        except OSError as problem:
            raise IntentcageError(f"cannot copy the sandbox's files: {problem.strerror}") from None
        return snapshots.of_last_capture(self._machine)
