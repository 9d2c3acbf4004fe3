"""Finds our place in the host's cgroup hierarchies, v1 or v2, and sweeps away what a killed daemon left there."""

import contextlib
import errno
import os
import re
import signal
import time
from typing import NamedTuple

from intentcage.kernel import mounts
from intentcage.kernel.files import read_small, write_small

CONTROLLERS = ("memory", "cpu", "pids")
ON_DEMAND = ("freezer", "cpuacct")  # what every v2 cgroup can do takes these hierarchies on v1
ENABLE = "cgroup.subtree_control"

_DYING_SECONDS = 2


class Unusable(Exception):
    pass


class CgroupFolder(NamedTuple):
    path: str
    v2: bool

    def inside(self, name: str) -> "CgroupFolder":
        return CgroupFolder(f"{self.path}/{name}", self.v2)

    @property
    def door(self) -> str:
        """The file to which a process writes 0 to join. On v1, `tasks` spares the kernel a global lock."""
        return "cgroup.procs" if self.v2 else "tasks"

    def words(self, name: str) -> list[str]:
        with open(f"{self.path}/{name}") as file:
            return file.read().split()

    def members(self, name: str) -> list[str]:
        try:
            return self.words(name)
        except OSError as problem:
            if problem.errno not in (errno.ENOENT, errno.ENODEV):  # it was empty, and has been removed
                raise
            return []

    def figure(self, name: str, key: str) -> int:
        words = self.words(name)
        return int(words[words.index(key) + 1])

    def write(self, name: str, value: object, *, optional: bool = False) -> None:
        with contextlib.suppress(*([FileNotFoundError] if optional else [])):
            write_small(f"{self.path}/{name}", str(value))


def own_folder(controller: str) -> tuple[CgroupFolder, str]:
    """Our own cgroup for a controller, and where its hierarchy is mounted."""
    own = {
        name: line.split(":", 2)[2]
        for line in os.fsdecode(read_small("/proc/self/cgroup")).splitlines()
        for name in line.split(":")[1].split(",")
    }
    v2 = controller not in own
    for mount in reversed(mounts.own_mounts()):
        if mount.kind == b"cgroup2" if v2 else mount.kind == b"cgroup" and controller.encode() in mount.options:
            point = os.fsdecode(mount.point)
            rest = os.path.relpath(own.get("" if v2 else controller, "/"), os.fsdecode(mount.root))
            if not rest.startswith(".."):
                return CgroupFolder(os.path.normpath(f"{point}/{rest}"), v2), point
    raise Unusable(f"no cgroup hierarchy with the {controller} controller is mounted, so limits cannot be set")


def _parent_on_v2(own: CgroupFolder, top: str, controllers: list[str]) -> CgroupFolder:
    """On v2 only a cgroup with no processes hands controllers on."""
    if own.words("cgroup.procs") == [str(os.getpid())] and set(controllers) <= set(own.words("cgroup.controllers")):
        os.makedirs(own.inside("daemon").path, exist_ok=True)  # we were given this one to ourselves
        own.inside("daemon").write("cgroup.procs", 0)
        own.write(ENABLE, " ".join("+" + name for name in controllers))
    while not set(controllers) <= set(own.words(ENABLE)):
        if own.path == top:
            wanted = " ".join("+" + name for name in controllers)
            raise Unusable(f"no cgroup above ours hands on its controllers. Run: echo {wanted} > {top}/{ENABLE}")
        own = CgroupFolder(os.path.dirname(own.path), True)
    return own


def parents() -> dict[str, CgroupFolder]:
    """Where our cgroups go, for each controller. Call this before we have a child or a thread."""
    own = {name: own_folder(name) for name in CONTROLLERS}
    found = {name: folder for name, (folder, _) in own.items()}
    if on_v2 := [name for name, folder in found.items() if folder.v2]:
        found |= dict.fromkeys(on_v2, _parent_on_v2(*own[on_v2[0]], on_v2))
    for name in ON_DEMAND:
        with contextlib.suppress(Unusable):
            if not (folder := own_folder(name)[0]).v2:
                found[name] = folder
    for parent in dict.fromkeys(reversed(found.values())):  # what is frozen holds the others
        _sweep(parent)
    return found


def delegate(folder: CgroupFolder, uid: int, gid: int) -> None:
    """Make a cgroup in which that user can make others, and move processes. Its own limits stay root's."""
    os.mkdir(folder.path, 0o755)
    for name in (".", "cgroup.procs", *(("cgroup.threads", ENABLE) if folder.v2 else ("tasks",))):
        os.chown(f"{folder.path}/{name}", uid, gid)


def remove_tree(path: str) -> None:
    try:
        os.rmdir(path)  # first, since listing takes a descriptor and there may be none
    except OSError as problem:
        if problem.errno not in (errno.EBUSY, errno.ENOENT):
            raise
        for folder, _, _ in os.walk(path, topdown=False):
            os.rmdir(folder)


def kill_frozen(cgroup: CgroupFolder) -> None:
    """For a v1 freezer cgroup, where a killed process dies only once it is thawed. Until then its pid stays its own."""
    if cgroup.words("freezer.state") != ["THAWED"]:
        for pid in cgroup.words("cgroup.procs"):
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
        cgroup.write("freezer.state", "THAWED")


def _status(pid: int) -> list[bytes]:
    return read_small(b"/proc/%d/stat" % pid).rpartition(b") ")[2].split()


def name_of(pid: int) -> str:
    """The start time tells a daemon from a later process with its pid."""
    return f"intentcage-{os.stat('/proc/self/ns/pid').st_ino}-{pid}-{int(_status(pid)[19])}"


def _sweep(parent: CgroupFolder) -> None:
    """Remove what a daemon that was killed has left. Its last processes may still be dying."""
    for name in os.listdir(parent.path):
        if match := re.fullmatch(rf"intentcage-{os.stat('/proc/self/ns/pid').st_ino}-(\d+)-\d+", name):
            with contextlib.suppress(OSError):
                if name == name_of(int(match[1])) and _status(int(match[1]))[0] != b"Z":
                    continue
            clear(parent.inside(name))


def clear(left: CgroupFolder) -> None:
    deadline = time.monotonic() + _DYING_SECONDS
    while os.path.exists(left.path) and time.monotonic() < deadline:
        try:
            for folder, _, names in os.walk(left.path):
                if "freezer.state" in names:
                    kill_frozen(CgroupFolder(folder, False))
            remove_tree(left.path)
        except OSError as problem:
            if problem.errno not in (errno.EBUSY, errno.ENOENT, errno.ENODEV):  # the last two: another daemon sweeps
                return
            time.sleep(0.01)
