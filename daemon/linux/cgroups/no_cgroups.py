"""Keeps track of a sandbox's processes for a plain user who has no cgroup.

A command's processes are known by its mount namespace, which none of them can leave. The daemon's /proc lists only its
own descendants, so the search is short.
"""

import contextlib
import errno
import itertools
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator

from intentcage.kernel import credentials, files, processes
from intentcage.kernel.processes import pidfd_open
from intentcage.policy.rules import Limits, Rules
from intentcage.protocol.errors import IntentcageError

_CHASE_SECONDS = 2
_FEWEST_PASSES = 100  # so that a busy machine alone ends no sandbox
_GONE, _UNKNOWN, _NOBODY = -1, -2, -3  # in place of a mount's id
_EXITED = (errno.ENOENT, errno.ESRCH, errno.EINVAL)


class NoDaemonGroup:
    def __init__(self, reason: str) -> None:
        self.lacking: str | None = reason

    def for_sandbox(self, name: str, uid: int) -> "NoSandboxGroup":
        return NoSandboxGroup()

    def remove(self) -> None:
        """Nothing was made."""

    def check(self, rules: Rules) -> list[str]:
        floor = rules.floor
        asked = [f"sandbox.{key}" for key in ("memory", "cpus") if key in floor.stated]
        if floor.cpu_time:
            asked.append("sandbox.cpu_time")
        asked += [
            f"{rule.rule}.{key}"
            for rule in rules.intents.values()
            for key in Limits.__struct_fields__
            if getattr(rule.limits, key)
        ]
        if asked:
            raise IntentcageError(
                f"the rules set {', '.join(asked)}, and such a limit needs a cgroup: {self.lacking}. "
                "Take it out of the rules, use root's daemon, or see intentcage doctor."
            )
        return [f"memory and CPU are not limited: {self.lacking}. See intentcage doctor."]


class NoSandboxGroup:
    """The number of processes is limited all the same, by RLIMIT_NPROC, which counts within a user namespace."""

    def __init__(self) -> None:
        self.frozen = False
        self.commands: set[NoCommandGroup] = set()
        self.init = -1  # a pidfd of the sandbox's PID 1
        self._stopped: set[int] = set()

    def for_command(self, name: str) -> "NoCommandGroup":
        return NoCommandGroup(self)

    def helpers_door(self, stack: contextlib.ExitStack) -> list[int]:
        return []

    def belongs_to(self, init: int) -> None:
        self.init = os.dup(init)

    def process_rlimit(self, limits: Limits) -> int:
        return limits.processes

    def remove(self) -> None:
        for command in list(self.commands):
            command.remove()
        if self.init >= 0:
            os.close(self.init)
            self.init = -1

    def freeze(self) -> None:
        """With SIGSTOP, which a process can undo with a timer that it has set before."""
        for command in list(self.commands):
            self._stopped |= command.signal(signal.SIGSTOP)
        self.frozen = True
        deadline = time.monotonic() + 1
        while time.monotonic() < deadline and any(map(_runs, self._stopped)):
            time.sleep(0.002)

    def thaw(self) -> None:
        for command in list(self.commands):
            for pid in self._stopped.intersection(command.processes()):
                command.signal_one(pid, signal.SIGCONT)
        self._stopped = set()
        self.frozen = False

    def memory(self) -> int:
        """The sum of resident sets, so shared pages count once for each process."""
        pages = 0
        for pid in [pid for command in list(self.commands) for pid in command.processes()]:
            with contextlib.suppress(OSError):
                pages += int(files.read_small(f"/proc/{pid}/statm").split()[1])
        return pages * os.sysconf("SC_PAGE_SIZE")

    @property
    def shown(self) -> dict[bytes, bytes]:
        return {}

    def limit(self, limits: Limits) -> bool:
        return True

    def memory_kills(self) -> int:
        return 0


def _runs(pid: int) -> bool:
    try:
        return processes.stat_fields(pid)[0] in (b"R", b"S")
    except OSError:
        return False


def _threads(pid: int) -> list[int]:
    try:
        return list(map(int, os.listdir(f"/proc/{pid}/task")))
    except (FileNotFoundError, ProcessLookupError):
        return []


def _first_mount(thread: int) -> int | None:
    """It stands for the namespace. Unlike the link in ns/, it shows for a program that we may run but not read."""
    try:
        return int(files.read_small(f"/proc/{thread}/mountinfo", limit=16).partition(b" ")[0] or _GONE)
    except OSError as problem:
        if problem.errno not in _EXITED:  # with no descriptor free we must not take a process for dead
            raise
        return None


def _namespace_of(pid: int) -> int:
    """A process whose first thread has exited shows its namespace only through another."""
    if (found := _first_mount(pid)) is not None:
        return found
    for thread in reversed(_threads(pid)):
        if (found := _first_mount(thread)) is not None:
            return found
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return _UNKNOWN if int(processes.status_field(processes.status(pid), b"Threads")[0]) > 1 else _GONE
    return _GONE


class NoCommandGroup:
    def __init__(self, sandbox: NoSandboxGroup) -> None:
        self._owner = sandbox
        self._turn = threading.Lock()  # the threads that end leases ask too
        self._door: socket.socket | None = None
        self._namespace, self._mark = -1, _NOBODY  # we hold it open, so that the id is no other mount's
        sandbox.commands.add(self)

    def count_cpu(self) -> None:
        raise IntentcageError("the rules set sandbox.cpu_time, and such a limit needs a cgroup")

    def cpu_seconds(self) -> float:
        raise IntentcageError("a command's CPU time cannot be counted without a cgroup")

    def refused_forks(self) -> int:
        return 0  # RLIMIT_NPROC keeps no count

    def doors(self, stack: contextlib.ExitStack) -> list[int]:
        """The kernel tells us who writes to it."""
        door, theirs = socket.socketpair()
        door.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self._door = door
        return [stack.enter_context(theirs).fileno()]

    def _joined(self) -> bool:
        with self._turn:
            if self._door and (pid := credentials.sender(self._door)):
                door = self._door
                self._door = None
                with door, contextlib.suppress(FileNotFoundError, PermissionError):  # it has died already
                    self._namespace = os.open(f"/proc/{pid}/ns/mnt", os.O_RDONLY)
                    self._mark = _first_mount(pid) or _NOBODY
        return self._mark >= 0

    def _search(self, *, until_none_is_new: bool) -> Iterator[int]:
        """Each process once, newest first.

        One that forks and exits can slip through a listing, so we list until twice nothing has vanished under our eyes.
        If that never happens the sandbox is ended, which the kernel does to all of its processes at once.
        """
        seen: set[int] = set()
        quiet = 0
        passes = 0
        deadline = time.monotonic() + _CHASE_SECONDS
        while self._joined() and quiet < 2:
            quiet = quiet + 1
            passes = passes + 1
            for pid in [int(name) for name in reversed(os.listdir("/proc")) if name.isdigit()]:
                if pid not in seen:
                    if (namespace := _namespace_of(pid)) != _UNKNOWN:
                        seen.add(pid)
                    if namespace in (_GONE, _UNKNOWN) or (namespace == self._mark and until_none_is_new):
                        quiet = 0
                    if namespace == self._mark:
                        yield pid
            if not quiet and passes > _FEWEST_PASSES and time.monotonic() > deadline:
                processes.send_signal(self._owner.init)
                return

    def processes(self) -> list[int]:
        return list(self._search(until_none_is_new=False))

    def threads(self) -> list[int]:
        return [thread for pid in self.processes() for thread in _threads(pid)]

    def signal_one(self, pid: int, number: int) -> None:
        """The pid is pinned, and then seen to be this command's still."""
        with contextlib.suppress(ProcessLookupError), contextlib.ExitStack() as stack:
            stack.callback(os.close, handle := pidfd_open(pid))
            if _namespace_of(pid) == self._mark:
                processes.send_signal(handle, number)

    def signal(self, number: int) -> set[int]:
        found = set()
        listed = [int(name) for name in os.listdir("/proc") if name.isdigit()] if self._joined() else []
        known = processes.parents_first(pid for pid in listed if _namespace_of(pid) == self._mark)
        for pid in itertools.chain(known, self._search(until_none_is_new=True)):
            self.signal_one(pid, number)
            found.add(pid)
        return found

    def kill(self, only: int | None = None) -> None:
        if only is None:
            self.signal(signal.SIGKILL)
        elif self._joined():
            self.signal_one(only, signal.SIGKILL)

    def remove(self) -> None:
        self._owner.commands.discard(self)
        with self._turn:
            self._mark = _NOBODY
            if self._door:
                self._door.close()
            if self._namespace >= 0:
                os.close(self._namespace)
            self._door = None
            self._namespace = -1

    @property
    def removed(self) -> bool:
        return self not in self._owner.commands
