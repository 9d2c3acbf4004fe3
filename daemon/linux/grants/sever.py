"""Takes a lease's files away from the processes that still hold them, until the kernel confirms.

Each step is harder on the commands than the one before, and is taken only if the seal still fails.
"""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping

from intentcage.daemon.linux.cgroups.interface import CommandGroup, SandboxGroup
from intentcage.daemon.linux.grants import holders
from intentcage.daemon.linux.grants.holders import Grip
from intentcage.daemon.linux.tree.layout import ENDED
from intentcage.kernel import processes
from intentcage.kernel.libc import AT_FDCWD
from intentcage.kernel.ptrace import Tracee
from intentcage.protocol.messages import Fate, Holder
from intentcage.protocol.words import lossless

_AT_ONCE = 0.005  # how long a thread takes to stop, unless it waits for the broker or for a child
_VFORK = 0.1  # how long a child runs on, so that the parent that waits for it can stop
_PATIENCE = 1.0
_SETTLING = 0.05  # the kernel lets go of a closed file a moment later, and of a dead process's files later still
_DYING = 5.0

_MAPPED = "it had mapped a leased file"
_PARKED = "a leased descriptor was parked in a Unix socket, and its socket had descriptors waiting"
_DEBUGGED = "the sandbox was frozen, and a debugger kept this process from being held still"


class _Traced(threading.local):
    """A tracee that never stopped cannot be let go, so a later severing in the same thread inherits it."""

    def __init__(self) -> None:
        self.tracees: dict[int, Tracee] = {}


_TRACED = _Traced()


class _Process:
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

    def holds(self, grip: Grip) -> bool:
        return any(holders.descriptors(thread, grip) for thread in self.tables()) or any(
            holders.works_in(thread, grip) for thread in self.threads
        )


class Severing:
    """Runs in a thread of its own, whose end lets go of any thread that is still traced."""

    def __init__(
        self,
        commands: Callable[[], Mapping[str, CommandGroup]],
        grip: Callable[[], Grip],
        seal: Callable[[], bool],
        interrupt: Callable[[frozenset[int]], None],
        found: dict[int, Holder],
        turn: "threading.Lock",
        group: SandboxGroup,
    ) -> None:
        self._commands = commands
        self._grip = grip
        self._seal = seal
        self._interrupt = interrupt
        self._tracees = _TRACED.tracees
        self._found = found
        self._turn = turn
        self._group = group
        self._frozen = False

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        """A frozen thread can make no call for us. So it is thawed, but first told to stop before its own code."""
        with self._turn:
            self._frozen = self._group.frozen
            if self._frozen:
                self._seize_everyone()
                self._group.thaw()
                self._wait(self._processes(), _AT_ONCE)
            try:
                yield
            finally:
                if self._frozen:
                    self._wait(self._processes(), 0)
                    self._group.freeze()
                self._release(self._tracees)

    def _seize_everyone(self) -> None:
        def loose(process: _Process) -> bool:
            return any(thread not in self._tracees for thread in process.threads)

        deadline = time.monotonic() + _PATIENCE  # the thread of the severing before this one may still be ending
        while any(map(loose, self._stop(None, 0))) and time.monotonic() < deadline:
            time.sleep(0.005)
        self._kill(loose, _DEBUGGED)

    def _maps(self, process: _Process) -> bool:
        return holders.maps(process.threads[0], self._grip())

    @staticmethod
    def _parks(process: _Process) -> bool:
        return any(map(holders.has_descriptors_under_way, process.tables()))

    def sever_holders(self) -> None:
        """One pass over those who hold something now. The others run on undisturbed."""
        with self._tracing():
            self._pass(everyone=False)

    def cut_off(self, *, parked: bool) -> None:
        """All that can be done while the broker still has the mounts open, and so the seal cannot tell."""
        with self._tracing():
            self._pass(everyone=parked)
            self._kill(self._maps, _MAPPED)
            if parked:
                self._kill(self._parks, _PARKED)

    def run(self, covers: Callable[[str], bool]) -> bool:
        """Returns whether the kernel has confirmed. `covers` tells the commands that the lease granted to."""
        if self._seal():
            return True
        with self._tracing():
            for everyone in (False, True):  # a holder can outrun the first pass, but not the second
                self._pass(everyone)
                if self._seal():
                    return True
            # From here on every process is stopped, so waiting lets no byte through.
            steps: list[tuple[Callable[[_Process], bool], str]] = [
                (self._maps, _MAPPED),
                (self._parks, _PARKED),
                (lambda p: covers(p.command), "a leased file was held in a way that could not be found"),
                (lambda p: True, "a leased file was still held when the commands that had the lease were dead"),
            ]
            for number, (guilty, reason) in enumerate(steps):
                if number and self._settled(_SETTLING * number):
                    return True
                if self._kill(guilty, reason) and self._seal():
                    return True
            return self._settled(_DYING)

    def _settled(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not self._seal():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.002)
        return True

    def _processes(self) -> list[_Process]:
        found: dict[int, _Process] = {}
        for command, group in self._commands().items():
            for thread in group.threads():
                with contextlib.suppress(OSError):
                    status = processes.status(thread)
                    if processes.status_field(status, b"State")[0] not in (b"Z", b"X"):
                        pid = int(processes.status_field(status, b"Tgid")[0])
                        found.setdefault(pid, _Process(pid, command, group, status)).threads.append(thread)
        return list(found.values())

    def _pass(self, everyone: bool) -> None:
        grip = self._grip()
        chosen = None if everyone else {process.pid for process in self._processes() if process.holds(grip)}
        late = self._sever_stopped(self._stop(chosen, _AT_ONCE), grip) if everyone or chosen else []
        if not late:
            return
        self._interrupt(frozenset(t for process in late for t in process.threads if not self._stopped(t)))
        if not self._wait(late, _AT_ONCE) and not self._frozen:
            parents = {process.pid for process in late}
            self._release(
                [t for p in self._processes() if p.parent in parents and p.pid not in parents for t in p.threads]
            )
            self._wait(late, _VFORK)
        self._stop(chosen, _AT_ONCE)
        self._wait(late, _PATIENCE)
        stuck = {process.pid for process in self._sever_stopped(self._stop(chosen, _AT_ONCE), grip)}
        if grip.mount_ids:  # a pipe of ours dies with its outer end
            self._kill(lambda process: process.pid in stuck, "it held a leased file and could not be stopped")

    def _stopped(self, thread: int) -> bool:
        return thread in self._tracees and self._tracees[thread].stopped

    def _stop(self, chosen: Collection[int] | None, seconds: float) -> list[_Process]:
        """Tell these processes to stop, and any thread or process that they made meanwhile."""
        tried: set[int] = set()
        while True:
            found = [process for process in self._processes() if chosen is None or process.pid in chosen]
            new = [t for process in found for t in process.threads if t not in self._tracees and t not in tried]
            if not new:
                return found
            tried.update(new)
            for thread in new:
                with contextlib.suppress(OSError):  # it has gone, or a debugger in the sandbox has it
                    self._tracees[thread] = Tracee(thread)
            self._wait(found, seconds)

    def _wait(self, some: list[_Process], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        all_stopped = True
        for thread in [thread for process in some for thread in process.threads if thread in self._tracees]:
            try:
                all_stopped &= self._tracees[thread].wait(deadline)
            except OSError:
                del self._tracees[thread]
        return all_stopped

    def _release(self, threads: Collection[int]) -> None:
        for thread in [thread for thread in threads if self._stopped(thread)]:
            with contextlib.suppress(OSError):  # it was killed
                self._tracees.pop(thread).release()

    def _sever_stopped(self, some: list[_Process], grip: Grip) -> list[_Process]:
        """Returns the holders that have not stopped."""
        late = []
        for process in some:
            if not process.holds(grip):
                continue
            if not all(map(self._stopped, process.threads)):
                late.append(process)
                continue
            try:
                tables = process.tables()
                for thread in process.threads:
                    _sever(self._tracees[thread], holders.descriptors(thread, grip) if thread in tables else [], grip)
                self._note(process, Fate.SEVERED, "its descriptor was replaced with a dead one")
            except OSError as problem:
                self._kill(
                    functools.partial(_is, process), f"its descriptor could not be replaced ({problem.strerror})"
                )
        return late

    def _note(self, process: _Process, fate: Fate, reason: str) -> None:
        self._found[process.pid] = Holder(process.command, process.pid, process.program, fate, reason)

    def _kill(self, guilty: Callable[[_Process], bool], reason: str) -> bool:
        some = list(filter(guilty, self._processes()))
        for process in some:
            self._note(process, Fate.KILLED, reason)
            process.group.kill(process.pid)
        deadline = time.monotonic() + _DYING
        while {p.pid for p in some} & {p.pid for p in self._processes()} and time.monotonic() < deadline:
            time.sleep(0.0005)
        return bool(some)


def _is(one: _Process, other: _Process) -> bool:
    return one.pid == other.pid


def _sever(tracee: Tracee, descriptors: list[tuple[int, int]], grip: Grip) -> None:
    """Each descriptor becomes an O_PATH one, which gives EBADF, so that its number is not handed out again.

    It is of an empty folder, since a write to one that was opened again through /proc must fail too.
    """
    moves = holders.works_in(tracee.thread, grip)
    if not descriptors and not moves:
        return
    with tracee.borrowed(ENDED) as text:
        for number, flags in descriptors:
            tracee.call("close", number)  # first, since its table may be full
            dead = tracee.call("openat", AT_FDCWD, text, os.O_PATH | flags & os.O_CLOEXEC)
            if dead >= 0 and dead != number:
                tracee.call("dup3", dead, number, flags & os.O_CLOEXEC)
                tracee.call("close", dead)
        if moves:
            tracee.call("chdir", text)
    if holders.descriptors(tracee.thread, grip):
        raise OSError(0, "a filter of its own refused")
