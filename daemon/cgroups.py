"""Limits on memory, CPU and processes, on cgroup v1 and v2. Only cgroups that intentcage made are touched.

A daemon has a cgroup, each sandbox one inside it, and each command one inside that, which lists its processes.
"""

import contextlib
import errno
import os
import re
from typing import NamedTuple

from intentcage.kernel import mounts, processes
from intentcage.kernel.files import read_small, write_small
from intentcage.policy.rules import Limits
from intentcage.protocol.errors import IntentcageError

CONTROLLERS = ("memory", "cpu", "pids")

_PERIOD = 100_000
_ENABLE = "cgroup.subtree_control"


class Place(NamedTuple):
    path: str
    v2: bool

    def inside(self, name: str) -> "Place":
        return Place(f"{self.path}/{name}", self.v2)

    def words(self, name: str) -> list[str]:
        with open(f"{self.path}/{name}") as file:
            return file.read().split()

    def write(self, name: str, value: object, *, optional: bool = False) -> None:
        with contextlib.suppress(*[FileNotFoundError] * optional):
            write_small(f"{self.path}/{name}", str(value))


def _own_places() -> dict[str, tuple[Place, str]]:
    """For each controller: our own cgroup, and where its hierarchy is mounted."""
    with open("/proc/self/mountinfo", "rb") as file:
        mounted = mounts.parse_mountinfo(file.read())
    own = {
        name: line.split(":", 2)[2]
        for line in os.fsdecode(read_small("/proc/self/cgroup")).splitlines()
        for name in line.split(":")[1].split(",")
    }
    found = {}
    for controller in CONTROLLERS:
        v2 = controller not in own
        for mount in mounted:
            if mount.kind == b"cgroup2" if v2 else mount.kind == b"cgroup" and controller.encode() in mount.options:
                point, rest = (
                    os.fsdecode(mount.point),
                    os.path.relpath(own.get("" if v2 else controller, "/"), os.fsdecode(mount.root)),
                )
                if not rest.startswith(".."):
                    found[controller] = Place(os.path.normpath(f"{point}/{rest}"), v2), point
        if controller not in found:
            raise IntentcageError(
                f"no cgroup hierarchy with the {controller} controller is mounted, so limits cannot be set"
            )
    return found


def _parent_on_v2(own: Place, top: str, controllers: list[str]) -> Place:
    """On v2 only a cgroup with no processes hands controllers on."""
    if own.words("cgroup.procs") == [str(os.getpid())] and set(controllers) <= set(own.words("cgroup.controllers")):
        os.makedirs(own.inside("daemon").path, exist_ok=True)  # we were given this one to ourselves
        own.inside("daemon").write("cgroup.procs", 0)
        own.write(_ENABLE, " ".join("+" + name for name in controllers))
    while not set(controllers) <= set(own.words(_ENABLE)):
        if own.path == top:
            wanted = " ".join("+" + name for name in controllers)
            raise IntentcageError(
                f"no cgroup above ours hands on its controllers. Run: echo {wanted} > {top}/{_ENABLE}"
            )
        own = Place(os.path.dirname(own.path), True)
    return own


def _remove_tree(path: str) -> None:
    for folder, _, _ in os.walk(path, topdown=False):
        os.rmdir(folder)


def _name_of(pid: int) -> str:
    """The start time tells a daemon from a later process with its pid."""
    return f"intentcage-{os.stat('/proc/self/ns/pid').st_ino}-{pid}-{int(processes.stat_fields(pid)[19])}"


def _sweep(parent: Place) -> None:
    """Remove what a daemon that was killed has left."""
    for name in os.listdir(parent.path):
        if match := re.fullmatch(rf"intentcage-{os.stat('/proc/self/ns/pid').st_ino}-(\d+)-\d+", name):
            with contextlib.suppress(OSError):
                if name == _name_of(int(match[1])):
                    continue
            with contextlib.suppress(OSError):  # another daemon is sweeping too
                _remove_tree(parent.inside(name).path)


class Cgroup:
    """One cgroup in each hierarchy that has a controller of ours."""

    def __init__(self, places: dict[str, Place]) -> None:
        self.places = places
        for place in set(places.values()):
            os.mkdir(place.path, 0o755)

    def remove(self) -> None:
        for place in set(self.places.values()):
            _remove_tree(place.path)


class DaemonGroup(Cgroup):
    def __init__(self) -> None:
        """Call this before the daemon has a child or a thread."""
        try:
            own = _own_places()
            on_v2 = [name for name, (place, _) in own.items() if place.v2]
            parents = {name: place for name, (place, _) in own.items()}
            if on_v2:
                parents |= dict.fromkeys(on_v2, _parent_on_v2(*own[on_v2[0]], on_v2))
            for parent in set(parents.values()):
                _sweep(parent)
            super().__init__({name: parent.inside(_name_of(os.getpid())) for name, parent in parents.items()})
            for name in on_v2:
                self.places[name].write(_ENABLE, "+" + name)
        except OSError as problem:
            raise IntentcageError(f"cannot make a cgroup, so limits cannot be set: {problem}") from None


class SandboxGroup(Cgroup):
    def __init__(self, daemon: DaemonGroup, name: str) -> None:
        super().__init__({controller: place.inside(name) for controller, place in daemon.places.items()})
        self._memory = 2**63

    @property
    def shown(self) -> dict[bytes, bytes]:
        """Where the sandbox sees its own limits, as runtimes expect them."""
        unified = all(place.v2 for place in self.places.values())
        return {
            os.fsencode("/sys/fs/cgroup" + f"/{n}" * (not unified)): os.fsencode(p.path) for n, p in self.places.items()
        }

    def limit(self, limits: Limits) -> bool:
        """Returns False, with the old limit on memory still in force, if the sandbox uses more than the new one."""
        memory, cpu, pids = (self.places[name] for name in CONTROLLERS)
        quota = int(limits.cpus * _PERIOD)
        pids.write("pids.max", limits.processes)
        if cpu.v2:
            cpu.write("cpu.max", f"{quota} {_PERIOD}")
        else:
            self._limit_cpu_on_v1(cpu, quota)
        if memory.v2:
            memory.write("memory.swap.max", 0, optional=True)
            # Lowering memory.max below the use would have the kernel kill until it sees room, often more than it must.
            if (excess := int(memory.words("memory.current")[0]) - limits.memory) > 0:
                with contextlib.suppress(BlockingIOError):  # not so much can be reclaimed
                    memory.write("memory.reclaim", excess)
                if int(memory.words("memory.current")[0]) > limits.memory:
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
    def _limit_cpu_on_v1(cpu: Place, quota: int) -> None:
        try:
            cpu.write("cpu.cfs_quota_us", quota)
        except OSError as problem:
            if problem.errno != errno.EINVAL:
                raise
            cpu.write("cpu.cfs_quota_us", -1)  # v1 refuses more than a cgroup above has, and that one then limits us

    def memory_kills(self) -> int:
        memory = self.places["memory"]
        words = memory.words("memory.events" if memory.v2 else "memory.oom_control")
        return int(words[words.index("oom_kill") + 1])


class CommandGroup:
    def __init__(self, sandbox: SandboxGroup, name: str) -> None:
        pids = sandbox.places["pids"]
        self._place = pids.inside(name)
        self._others = set(sandbox.places.values()) - {pids}
        os.mkdir(self._place.path, 0o755)

    def doors(self, stack: contextlib.ExitStack) -> list[int]:
        """Descriptors to which a process writes 0 to join. On v1, `tasks` spares the kernel a global lock."""
        fds = []
        for place in (self._place, *self._others):
            fds.append(os.open(f"{place.path}/{'cgroup.procs' if place.v2 else 'tasks'}", os.O_WRONLY))
            stack.callback(os.close, fds[-1])
        return fds

    def _listed(self, name: str) -> list[int]:
        try:
            return [int(word) for word in self._place.words(name)]
        except OSError as problem:
            if problem.errno not in (errno.ENOENT, errno.ENODEV):  # it was empty, and has been removed
                raise
            return []

    def processes(self) -> list[int]:
        return self._listed("cgroup.procs")

    def threads(self) -> list[int]:
        return self._listed("cgroup.threads" if self._place.v2 else "tasks")

    def kill(self, only: int | None = None) -> None:
        """Kill every process, or one. A pid is pinned, and then seen to be in this cgroup still."""
        if only is None:
            self._place.write(*(("cgroup.kill", 1) if self._place.v2 else ("pids.max", 0)), optional=True)
        killed: set[int] = set()
        while pids := [pid for pid in self.processes() if pid not in killed and only in (None, pid)][:256]:
            killed.update(pids)
            with contextlib.ExitStack() as stack:
                handles = {}
                for pid in pids:
                    with contextlib.suppress(ProcessLookupError):
                        handles[pid] = os.pidfd_open(pid)
                        stack.callback(os.close, handles[pid])
                for pid in handles.keys() & self.processes():
                    processes.send_signal(handles[pid])

    def remove(self) -> None:
        with contextlib.suppress(OSError):  # its last process is still leaving, so it goes with the sandbox's cgroup
            os.rmdir(self._place.path)
