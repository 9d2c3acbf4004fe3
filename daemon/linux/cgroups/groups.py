"""Limits on memory, CPU and processes, on cgroup v1 and v2. Only cgroups that intentcage made are touched.

A daemon has a cgroup, each sandbox one inside it, and each command one inside that, which lists its processes.

Where processor time is limited, a sandbox's cgroup has two parts: `work` for its commands, and `helpers` for its broker
and its relay. So their time counts against the limit, and yet no number of busy commands can keep them from their turn.
"""

import contextlib
import errno
import os
import time

from intentcage.daemon.linux.cgroups.freezer_v1 import FreezerV1
from intentcage.kernel import cgroups, credentials, processes
from intentcage.kernel.cgroups import CONTROLLERS, ENABLE, ON_DEMAND, CgroupFolder, name_of, remove_tree
from intentcage.kernel.processes import pidfd_open
from intentcage.policy.rules import Limits, Rules
from intentcage.protocol.errors import IntentcageError

_AT_ONCE = 256  # descriptors for processes that are being killed
_PERIOD = 100_000
_FREEZING_SECONDS = 1
_LEAVING_SECONDS = 1
_WORK, _HELPERS = "work", "helpers"


def _door(folder: CgroupFolder, stack: contextlib.ExitStack) -> int:
    fd = os.open(f"{folder.path}/{folder.door}", os.O_WRONLY)
    stack.callback(os.close, fd)
    return fd


class Cgroup:
    """One cgroup in each hierarchy that has a controller of ours."""

    def __init__(self, folders: dict[str, CgroupFolder]) -> None:
        self.folders = folders
        for folder in set(folders.values()):
            os.mkdir(folder.path, 0o755)

    def remove(self) -> None:
        for folder in set(self.folders.values()):
            remove_tree(folder.path)


class DaemonCgroup(Cgroup):
    lacking: str | None = None

    def __init__(self) -> None:
        """Call this before the daemon has a child or a thread."""
        try:
            parents = cgroups.parents()
            self._on_demand = {name: parents.pop(name) for name in ON_DEMAND if name in parents}
            super().__init__({name: parent.inside(name_of(os.getpid())) for name, parent in parents.items()})
            for name, folder in self.folders.items():
                if folder.v2:
                    folder.write(ENABLE, "+" + name)
        except cgroups.Unusable as problem:
            raise IntentcageError(str(problem)) from None
        except OSError as problem:
            raise IntentcageError(f"cannot make a cgroup, so limits cannot be set: {problem}") from None

    def check(self, rules: Rules) -> list[str]:
        return []

    def for_sandbox(self, name: str, uid: int) -> "SandboxCgroup":
        return SandboxCgroup(self, name, uid)

    def on_v1(self, controller: str) -> CgroupFolder:
        """Our cgroup in a hierarchy that few sandboxes need, made when the first one does."""
        if controller not in self._on_demand:
            raise IntentcageError(f"this host has cgroup v1, and no hierarchy with the {controller} controller")
        self.folders[controller] = self._on_demand[controller].inside(name_of(os.getpid()))
        os.makedirs(self.folders[controller].path, 0o755, exist_ok=True)
        return self.folders[controller]


class SandboxCgroup(Cgroup):
    def __init__(self, daemon: DaemonCgroup, name: str, uid: int) -> None:
        self.uid = uid
        self._whole = whole = daemon.folders["cpu"].inside(name)
        os.mkdir(whole.path, 0o755)
        folders = {controller: self._for_work(daemon.folders[controller].inside(name)) for controller in CONTROLLERS}
        if whole.v2:
            try:
                whole.write(ENABLE, " ".join("+" + each for each, folder in folders.items() if folder.v2))
            except OSError:
                os.rmdir(whole.path)
                raise
        os.mkdir(whole.inside(_HELPERS).path, 0o755)
        super().__init__(folders)
        self._daemon = daemon
        self._name = name
        self._memory = 2**63
        self._quota = 0
        self._freezer: FreezerV1 | None = None
        self._accounts: CgroupFolder | None = None
        self.frozen = False

    def _for_work(self, folder: CgroupFolder) -> CgroupFolder:
        return folder.inside(_WORK) if folder == self._whole else folder

    def helpers_door(self, stack: contextlib.ExitStack) -> list[int]:
        return [_door(self._whole.inside(_HELPERS), stack)]

    def for_command(self, name: str) -> "CommandCgroup":
        return CommandCgroup(self, name)

    def belongs_to(self, init: int) -> None:
        """A cgroup can end its processes without their PID 1."""

    def process_rlimit(self, limits: Limits) -> int:
        return 0

    def remove(self) -> None:
        if self._freezer:
            self._freezer.remove()
        if self._accounts and self._accounts not in self.folders.values():  # cpuacct is often mounted with cpu
            remove_tree(self._accounts.path)
        super().remove()
        helpers = self._whole.inside(_HELPERS).path
        deadline = time.monotonic() + _LEAVING_SECONDS
        while os.path.exists(helpers) and time.monotonic() < deadline:
            try:
                os.rmdir(helpers)
            except OSError:  # one that we failed to get a handle on ends by itself
                time.sleep(0.002)
        remove_tree(self._whole.path)

    def _accounts_on_v1(self) -> CgroupFolder:
        self._accounts = self._accounts or self._for_work(self._daemon.on_v1("cpuacct").inside(self._name))
        return self._accounts

    def freeze(self) -> None:
        """When this returns no code of a command runs. A thread that waits in the kernel freezes on its way out."""
        pids = self.folders["pids"]
        if pids.v2:
            pids.write("cgroup.freeze", 1)
        else:
            self._freezer = self._freezer or FreezerV1(self._daemon.on_v1("freezer").inside(self._name), pids, self.uid)
            self._freezer.freeze()
        self.frozen = True
        deadline = time.monotonic() + _FREEZING_SECONDS
        while time.monotonic() < deadline:
            if self._freezer.is_complete() if self._freezer else pids.figure("cgroup.events", "frozen"):
                break
            time.sleep(0.002)

    def thaw(self) -> None:
        if self._freezer:
            self._freezer.thaw()
        elif self.frozen:
            self.folders["pids"].write("cgroup.freeze", 0)
        self.frozen = False

    def _let_die(self, killed: set[int]) -> None:
        if self._freezer:
            self._freezer.let_go(killed)

    def memory(self) -> int:
        """Bytes in use, with the page cache and the private tmpfs."""
        memory = self.folders["memory"]
        return int(memory.words("memory.current" if memory.v2 else "memory.usage_in_bytes")[0])

    @property
    def shown(self) -> dict[bytes, bytes]:
        if all(folder.v2 for folder in self.folders.values()):
            return {b"/sys/fs/cgroup": os.fsencode(self.folders["pids"].path)}
        return {
            os.fsencode(f"/sys/fs/cgroup/{name}"): os.fsencode(folder.path) for name, folder in self.folders.items()
        }

    def limit(self, limits: Limits) -> bool:
        memory, cpu, pids = (self.folders[name] for name in CONTROLLERS)
        quota = int(limits.cpus * _PERIOD)
        pids.write("pids.max", limits.processes)
        # Commands see the limit of `work`. On v1 that may never be the higher one.
        for folder in (cpu, self._whole) if quota < self._quota else (self._whole, cpu):
            if cpu.v2:
                folder.write("cpu.max", f"{quota} {_PERIOD}")
            else:
                self._limit_cpu_on_v1(folder, quota)
        self._quota = quota
        if memory.v2:
            memory.write("memory.swap.max", 0, optional=True)
            # Lowering memory.max below the use would have the kernel kill until it sees room, often more than it must.
            if (excess := self.memory() - limits.memory) > 0:
                with contextlib.suppress(BlockingIOError):  # not so much can be reclaimed
                    memory.write("memory.reclaim", excess)
                if self.memory() > limits.memory:
                    return False
            memory.write("memory.max", limits.memory)
            return True
        names = ["memory.limit_in_bytes", "memory.memsw.limit_in_bytes"]  # the first may never exceed the second
        try:
            for name in names if limits.memory < self._memory else reversed(names):
                memory.write(name, limits.memory, optional="memsw" in name)
        except OSError as problem:
            if problem.errno != errno.EBUSY:
                raise
            return False
        self._memory = limits.memory
        return True

    @staticmethod
    def _limit_cpu_on_v1(cpu: CgroupFolder, quota: int) -> None:
        try:
            cpu.write("cpu.cfs_quota_us", quota)
        except OSError as problem:
            if problem.errno != errno.EINVAL:
                raise
            cpu.write("cpu.cfs_quota_us", -1)  # v1 refuses more than a cgroup above has, and that one then limits us

    def memory_kills(self) -> int:
        memory = self.folders["memory"]
        return memory.figure("memory.events" if memory.v2 else "memory.oom_control", "oom_kill")


class CommandCgroup:
    def __init__(self, sandbox: SandboxCgroup, name: str) -> None:
        pids = sandbox.folders["pids"]
        self._sandbox = sandbox
        self._folder = pids.inside(name)
        self._others = set(sandbox.folders.values()) - {pids}
        self._account = self._folder
        # v1 counts a refused fork where it was tried, and v2 where the limit is.
        self._counts_forks = pids if pids.v2 else self._folder
        self._refused_before = pids.figure("pids.events", "max") if pids.v2 else 0
        self._refused: int | None = None
        os.mkdir(self._folder.path, 0o755)

    def count_cpu(self) -> None:
        if not self._folder.v2:
            accounts = self._sandbox._accounts_on_v1()
            self._account = accounts.inside(os.path.basename(self._folder.path))
            os.makedirs(self._account.path, 0o755, exist_ok=True)
            self._others = (self._others - {accounts} | {self._account}) - {self._folder}

    def cpu_seconds(self) -> float:
        if self._account.v2:
            return self._account.figure("cpu.stat", "usage_usec") / 1e6
        return int(self._account.words("cpuacct.usage")[0]) / 1e9

    def refused_forks(self) -> int:
        """Up to the first time that this is asked, which `kill` and `remove` do: both spoil the count on v1."""
        if self._refused is None:
            self._refused = 0
            with contextlib.suppress(OSError):  # no descriptor is free, and a kill must not fail for that
                self._refused = self._counts_forks.figure("pids.events", "max") - self._refused_before
        return self._refused

    def doors(self, stack: contextlib.ExitStack) -> list[int]:
        with contextlib.nullcontext() if self._folder.v2 else credentials.passing_for(self._sandbox.uid):
            return [_door(folder, stack) for folder in (self._folder, *self._others)]

    def _listed(self, name: str) -> list[int]:
        return [int(word) for word in self._folder.members(name)]

    def processes(self) -> list[int]:
        return self._listed("cgroup.procs")

    def threads(self) -> list[int]:
        return self._listed("cgroup.threads" if self._folder.v2 else "tasks")

    def kill(self, only: int | None = None) -> None:
        """Kill every process, or one. A failure must end the sandbox, so nothing is left frozen after it."""
        try:
            self._kill(only)
        except OSError:
            if self._sandbox._freezer:
                self._sandbox._freezer.abandon()
            raise

    def _kill(self, only: int | None) -> None:
        if only is None:
            self.refused_forks()
            if self._folder.v2:
                self._folder.write("cgroup.kill", 1, optional=True)
        killed: set[int] = set()
        while left := [pid for pid in self.processes() if pid not in killed and only in (None, pid)]:
            pids = processes.parents_first(left)
            for start in range(0, len(pids), _AT_ONCE):
                self._kill_each(pids[start : start + _AT_ONCE])
            killed.update(pids)
            if only is None and not self._folder.v2:  # not before: a shell that cannot fork exits by itself
                self._folder.write("pids.max", 0, optional=True)

    def _kill_each(self, pids: list[int]) -> None:
        """A pid is pinned, and then seen to be in this cgroup still."""
        with contextlib.ExitStack() as stack:
            handles = {}
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    handles[pid] = pidfd_open(pid)
                    stack.callback(os.close, handles[pid])
            ours = handles.keys() & self.processes()
            for pid in filter(ours.__contains__, pids):
                processes.send_signal(handles[pid])
        self._sandbox._let_die(ours)

    def remove(self) -> None:
        self.refused_forks()
        for folder in {self._folder, self._account}:
            with contextlib.suppress(OSError):  # its last process is still leaving
                os.rmdir(folder.path)

    @property
    def removed(self) -> bool:
        return not any(os.path.exists(folder.path) for folder in (self._folder, self._account))
