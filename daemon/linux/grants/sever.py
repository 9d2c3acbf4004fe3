"""Takes leases' files away from the processes that still hold them, until the kernel confirms.

Each step is harder on the commands than the one before, and is taken only if a seal still fails. All leases that end
together share each step.
"""

import contextlib
import os
import time
from collections.abc import Callable, Collection, Iterator

from intentcage.daemon.linux.grants import holders
from intentcage.daemon.linux.grants.attached import Attached
from intentcage.daemon.linux.grants.holders import Grip
from intentcage.daemon.linux.grants.tracing import Covers, FoundProcess, Stopper
from intentcage.daemon.linux.tree.layout import ENDED
from intentcage.kernel.libc import AT_FDCWD
from intentcage.kernel.ptrace import Tracee
from intentcage.protocol.messages import Fate, Holder

_AT_ONCE = 0.005  # how long a thread takes to stop, unless it waits for the broker or for a child
_VFORK = 0.1  # how long a child runs on, so that the parent that waits for it can stop
_PATIENCE = 1.0
_SETTLING = 0.05  # the kernel lets go of a closed file a moment later, and of a dead process's files later still
_DYING = 5.0

_MAPPED = "it had mapped a leased file"
_PARKED = "a leased descriptor was parked in a Unix socket, and its socket had descriptors waiting"
_DEBUGGED = "the sandbox was frozen, and a debugger kept this process from being held still"


class Claim:
    """The mounts and pipes of one lease or one view, which nobody may go on holding."""

    def __init__(self, covers: Covers, attached: list[Attached], streams: Collection[tuple[int, int]] = ()) -> None:
        self.covers = covers  # the commands that it was given to
        self.attached = attached
        self.streams = streams
        self.found: dict[int, Holder] = {}

    def seal(self) -> bool:
        return all([each.seal() for each in self.attached])  # noqa: C419


def grip_of(claims: Collection[Claim]) -> Grip:
    """It must be made anew after each seal: the id of a mount that is gone can be another's at once."""
    attached = [each for claim in claims for each in claim.attached]
    streams = {stream for claim in claims for stream in claim.streams}
    return Grip({id for each in attached for id in each.mount_ids}, streams, attached)


def holds(process: FoundProcess, grip: Grip) -> bool:
    return any(holders.descriptors(thread, grip) for thread in process.tables()) or any(
        holders.works_in(thread, grip) for thread in process.threads
    )


class Severing:
    """Runs in a thread of its own, which has the turn to trace. `on_sealed` hears of each claim that is confirmed."""

    def __init__(self, stopper: Stopper, claims: Collection[Claim], on_sealed: Callable[[Claim], None]) -> None:
        self._stopper = stopper
        self._tracing = stopper.tracing
        self._claims = list(claims)
        self._on_sealed = on_sealed
        self._frozen = False

    def _covers(self, command: str) -> bool:
        return any(claim.covers(command) for claim in self._claims)

    def _seal(self) -> bool:
        for claim in list(self._claims):
            self._stopper.meanwhile()
            if claim.seal():
                self._claims.remove(claim)
                self._on_sealed(claim)
        return not self._claims

    @contextlib.contextmanager
    def _thawed(self) -> Iterator[None]:
        """A frozen thread can make no call for us. So it is thawed, but first told to stop before its own code."""
        cgroup = self._tracing.cgroup
        self._frozen = cgroup.frozen
        if self._frozen:
            self._seize_everyone()
            cgroup.thaw()
            self._stopper.wait(self._tracing.processes(), _AT_ONCE)
        try:
            yield
        finally:
            if self._frozen:
                self._stopper.wait(self._tracing.processes(), 0)
                cgroup.freeze()

    def _seize_everyone(self) -> None:
        def loose(process: FoundProcess) -> bool:
            return any(thread not in self._stopper.tracees for thread in process.threads)

        deadline = time.monotonic() + _PATIENCE  # the thread of the severing before this one may still be ending
        while any(map(loose, self._stop(None, 0))) and time.monotonic() < deadline:
            time.sleep(0.005)
        self._kill(loose, _DEBUGGED)

    def _maps(self) -> Callable[[FoundProcess], bool]:
        grip = grip_of(self._claims)
        return lambda process: holders.maps(process.threads[0], grip)

    @staticmethod
    def _parks(process: FoundProcess) -> bool:
        return any(map(holders.has_descriptors_under_way, process.tables()))

    def sever_holders(self) -> None:
        """One pass over those who hold something now. The others run on undisturbed."""
        with self._thawed():
            self._pass(lambda _: True)

    def cut_off(self, *, parked: bool) -> None:
        """All that can be done while the broker still has the mounts open, and so the seal cannot tell."""
        with self._thawed():
            self._pass(None if parked else lambda _: True)
            self._kill(self._maps(), _MAPPED)
            if parked:
                self._kill(self._parks, _PARKED)

    def run(self) -> bool:
        """Returns whether the kernel has confirmed every claim."""
        if self._seal():
            return True
        with self._thawed():
            # The holders in the leases' own commands, then any others. One can outrun those passes, but not the third.
            for among in (self._covers, lambda _: True, None):
                self._pass(among)
                if self._seal():
                    return True
            # From here on every process is stopped, so waiting lets no byte through.
            steps: list[tuple[Callable[[FoundProcess], bool], str]] = [
                (self._maps(), _MAPPED),
                (self._parks, _PARKED),
                (lambda p: self._covers(p.command), "a leased file was held in a way that could not be found"),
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

    def _holders(self, among: Covers, grip: Grip) -> dict[int, str]:
        """Each is seized as soon as it is found."""
        found = {}
        for process in self._tracing.processes(among):
            self._stopper.meanwhile()
            if holds(process, grip):
                self._stopper.seize(process.threads)
                found[process.pid] = process.command
        return found

    def _pass(self, among: Covers | None) -> None:
        """Over the holders among these commands or, with None, over every process, which then stays stopped."""
        stopper = self._stopper
        grip = grip_of(self._claims)
        chosen = None if among is None else self._holders(among, grip)
        late = self._sever_stopped(self._stop(chosen, _AT_ONCE), grip) if chosen != {} else []
        if not late:
            return
        self._tracing.interrupt(frozenset(t for process in late for t in process.threads if not stopper.has_stopped(t)))
        if not stopper.wait(late, _AT_ONCE) and not self._frozen:
            parents = {process.pid for process in late}
            children = [p for p in self._tracing.processes() if p.parent in parents and p.pid not in parents]
            stopper.release([thread for child in children for thread in child.threads])
            stopper.wait(late, _VFORK)
        self._stop(chosen, _AT_ONCE)
        deadline = time.monotonic() + _PATIENCE
        while True:  # a child that was made meanwhile gets its time to stop too
            stopper.wait(late, deadline - time.monotonic())
            late = self._sever_stopped(self._stop(chosen, _AT_ONCE), grip)
            stopping = {t for p in late for t in p.threads if t in stopper.tracees and not stopper.has_stopped(t)}
            if not stopping or time.monotonic() >= deadline:
                break
            self._tracing.interrupt(frozenset(stopping))
        stuck = {process.pid for process in late}
        if grip.mount_ids:  # a pipe of ours dies with its outer end
            self._kill(lambda process: process.pid in stuck, "it held a leased file and could not be stopped")

    def _stop(self, chosen: dict[int, str] | None, seconds: float) -> list[FoundProcess]:
        """Tell these processes to stop, and any thread or process that they made meanwhile."""
        commands = None if chosen is None else set(chosen.values())
        tried: set[int] = set()
        while True:
            found = self._tracing.processes(lambda command: commands is None or command in commands)
            found = [process for process in found if chosen is None or process.pid in chosen]
            new = [t for process in found for t in process.threads if t not in self._stopper.tracees and t not in tried]
            tried.update(new)
            self._stopper.seize(new)
            self._stopper.wait(found, seconds)
            if not new:
                return found

    def _sever_stopped(self, some: list[FoundProcess], grip: Grip) -> list[FoundProcess]:
        """Returns the holders that have not stopped."""
        late = []
        for process in some:
            self._stopper.meanwhile()
            if not holds(process, grip):
                continue
            if not all(map(self._stopper.has_stopped, process.threads)):
                late.append(process)
                continue
            held = self._held_by(process)
            try:
                tables = process.tables()
                for thread in process.threads:
                    descriptors = holders.descriptors(thread, grip) if thread in tables else []
                    _sever(self._stopper.tracees[thread], descriptors, grip)
                _note(held, process, Fate.SEVERED, "its descriptor was replaced with a dead one")
            except OSError as problem:
                self._kill_each([process], f"its descriptor could not be replaced ({problem.strerror})")
        return late

    def _held_by(self, process: FoundProcess) -> list[Claim]:
        """The claims that it is seen to hold. If none is, those of its command or else all must answer for it."""
        if len(self._claims) == 1:
            return self._claims
        held = {each for thread in process.tables() for each in holders.held_by(thread)}
        mounts = {mount for mount, _ in held}
        seen = [
            claim
            for claim in self._claims
            if not held.isdisjoint(claim.streams) or any(not mounts.isdisjoint(x.mount_ids) for x in claim.attached)
        ]
        return seen or [claim for claim in self._claims if claim.covers(process.command)] or self._claims

    def _kill(self, guilty: Callable[[FoundProcess], bool], reason: str) -> bool:
        some = []
        for process in self._tracing.processes():
            self._stopper.meanwhile()
            if guilty(process):
                some.append(process)
        self._kill_each(some, reason)
        return bool(some)

    def _kill_each(self, some: list[FoundProcess], reason: str) -> None:
        for process in some:
            _note(self._held_by(process), process, Fate.KILLED, reason)
            process.group.kill(process.pid)
        deadline = time.monotonic() + _DYING
        pids = {process.pid for process in some}
        while pids and pids & {p.pid for p in self._tracing.processes()} and time.monotonic() < deadline:
            self._stopper.meanwhile()
            time.sleep(0.0005)


def _note(claims: list[Claim], process: FoundProcess, fate: Fate, reason: str) -> None:
    for claim in claims:
        claim.found[process.pid] = Holder(process.command, process.pid, process.program, fate, reason)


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
