"""Finds and stops one sandbox's processes, for a thread that severs."""

import contextlib
import threading
import time
from collections.abc import Callable, Collection, Iterable

import trio

from intentcage.broker.messages import Interrupt
from intentcage.daemon.life import Life
from intentcage.daemon.linux.cgroups.interface import CommandGroup, SandboxGroup
from intentcage.daemon.linux.grants.holdings import Holdings
from intentcage.daemon.linux.process.broker_link import BrokerLink
from intentcage.daemon.linux.tracer_link import TracerProcess
from intentcage.kernel import processes
from intentcage.kernel.ptrace import Tracee
from intentcage.protocol.words import lossless

_SLICE_SECONDS = 0.005

Covers = Callable[[str], bool]
"""Takes a command's id."""


class FoundProcess:
    def __init__(self, pid: int, command: str, group: CommandGroup, status: bytes) -> None:
        self.pid = pid
        self.command = command
        self.group = group
        self.program = lossless(status.partition(b"\n")[0].partition(b"\t")[2])
        self.parent = int(processes.status_field(status, b"PPid")[0])
        self.threads: list[int] = []

    def tables(self) -> list[int]:
        """One thread for each table of descriptors."""
        found: list[int] = []
        for thread in self.threads:
            if not any(processes.share_descriptors(thread, other) for other in found):
                found.append(thread)
        return found


class Tracing:
    """One for the sandbox. Any thread may use it, while it has the `turn`."""

    def __init__(
        self, life: Life, cgroup: SandboxGroup, broker: BrokerLink, tracer: TracerProcess, holdings: Holdings
    ) -> None:
        self.cgroup = cgroup
        self.commands = holdings.groups
        self.turn = threading.Lock()  # a thread has one tracer at a time
        self._life = life
        self._broker = broker
        self.tracer = tracer
        self._token = trio.lowlevel.current_trio_token()

    def interrupt(self, threads: frozenset[int]) -> None:
        self._token.run_sync_soon(self._life.start_soon, self._broker.send, Interrupt(threads))

    def threads(self, covers: Covers) -> list[int]:
        return [thread for command, group in self.commands().items() if covers(command) for thread in group.threads()]

    def processes(self, covers: Covers = lambda _: True) -> list[FoundProcess]:
        found: dict[int, FoundProcess] = {}
        for command, group in self.commands().items():
            for thread in group.threads() if covers(command) else ():
                with contextlib.suppress(OSError):
                    status = processes.status(thread)
                    if processes.status_field(status, b"State")[0] not in (b"Z", b"X"):
                        pid = int(processes.status_field(status, b"Tgid")[0])
                        found.setdefault(pid, FoundProcess(pid, command, group, status)).threads.append(thread)
        return list(found.values())


class Stopper:
    """The threads that one of ours has told to stop. One that never stops is let go only when that thread ends.

    `meanwhile` is called between any two slow steps.
    """

    def __init__(self, tracing: Tracing, stack: contextlib.ExitStack, meanwhile: Callable[[], None]) -> None:
        self.tracing = tracing
        self.tracees: dict[int, Tracee] = {}
        self.meanwhile = meanwhile
        self._stack = stack
        self._has_way = False

    def seize(self, threads: Iterable[int]) -> None:
        """From here on they run no code of their own, though they may not have stopped yet."""
        for thread in threads:
            if thread not in self.tracees:
                if not self._has_way:
                    self._has_way = True
                    self._stack.enter_context(self.tracing.tracer.letting_go())
                with contextlib.suppress(OSError):  # it has gone, or a debugger in the sandbox has it
                    self.tracees[thread] = Tracee(thread)

    def has_stopped(self, thread: int) -> bool:
        return thread in self.tracees and self.tracees[thread].stopped

    def wait(self, some: list[FoundProcess], seconds: float) -> bool:
        """Returns whether all that were seized of them have stopped."""
        deadline = time.monotonic() + seconds
        all_stopped = True
        for thread in [thread for process in some for thread in process.threads if thread in self.tracees]:
            try:
                while not self.tracees[thread].wait(min(deadline, time.monotonic() + _SLICE_SECONDS)):
                    self.meanwhile()
                    if time.monotonic() >= deadline:
                        all_stopped = False
                        break
            except OSError:
                del self.tracees[thread]
        return all_stopped

    def release(self, threads: Collection[int]) -> None:
        for thread in list(threads):
            with contextlib.suppress(OSError, KeyError):  # it was killed
                if self.tracees[thread].wait(0):
                    self.tracees.pop(thread).release()
