"""Recognises a container, and names each of its settings that keeps sandboxes from working."""

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

from intentcage.kernel import filtered, mounts, processes
from intentcage.kernel.cgroups import Unusable, own_folder
from intentcage.kernel.files import read_small
from intentcage.kernel.privilege import PRIVILEGE
from intentcage.protocol.errors import IntentcageError

# What container/seccomp.json allows beyond Docker's default.
ADDED_CALLS = (
    *("unshare", "setns", "sethostname", "fsopen", "fsconfig", "fsmount", "open_tree", "move_mount"),
    *("mount_setattr", "pivot_root", "umount2", "pidfd_getfd", "kcmp"),
)
_USUAL_CALLS = "chroot", "ptrace", "process_vm_readv"  # the default has these, on conditions
_FIRST_PID_NAMESPACE = 0xEFFFFFFC
_MARKS = {"/run/.containerenv": "Podman", "/.dockerenv": "Docker"}
_ALWAYS_EMPTY = b"/proc/sys/fs/binfmt_misc", b"/proc/fs/nfsd"  # a mount there covers nothing
_MOST_NAMED = 3


class Obstacle(NamedTuple):
    name: str
    says: str
    flag: str
    certain: bool = True  # or else it only may be why something fails


def is_inside() -> bool:
    """Only until we have a PID namespace of our own."""
    try:
        return os.stat("/proc/self/ns/pid").st_ino != _FIRST_PID_NAMESPACE
    except OSError:
        return False


def engine() -> str | None:
    return next((name for mark, name in _MARKS.items() if os.path.exists(mark)), None)


def _calls() -> Iterator[Obstacle]:
    if processes.status_field(read_small("/proc/self/status"), b"Seccomp") != [b"0"]:
        if lacking := filtered.refused((*ADDED_CALLS, *_USUAL_CALLS)):
            says = f"its seccomp profile lacks {', '.join(lacking)}"
            flag = "--security-opt seccomp=container/seccomp.json"
            yield Obstacle("container's seccomp", says, flag, certain=lacking != ["kcmp"])  # some kernels have none


def _masks() -> Iterator[Obstacle]:
    with open("/proc/self/mountinfo", "rb") as file:
        mounted = mounts.parse_mountinfo(file.read())
    if any((mount.kind, mount.root) == (b"proc", b"/") and mount.point != b"/proc" for mount in mounted):
        return  # one whole /proc anywhere is enough for the kernel, and LXC mounts one for that
    points = {mount.point for mount in mounted}
    covered = sorted(os.fsdecode(each) for each in points if each.startswith(b"/proc/") and each not in _ALWAYS_EMPTY)
    if covered and not PRIVILEGE.has_other_ids:
        more = f" and {len(covered) - _MOST_NAMED} more" if covered[_MOST_NAMED:] else ""
        says = f"it masks {', '.join(covered[:_MOST_NAMED])}{more}, so the kernel refuses a new /proc"
        flag = "unmask=ALL" if engine() == "Podman" else "systempaths=unconfined"
        yield Obstacle("container's /proc", says, f"--security-opt {flag}")


def for_label(label: str) -> Iterator[Obstacle]:
    """`label` is a process's, as /proc/PID/attr/current has it."""
    if label.endswith(" (enforce)"):
        says = f"the AppArmor profile {label.removesuffix(' (enforce)')} confines it, and the usual ones deny mounts"
        yield Obstacle("container's AppArmor", says, "--security-opt apparmor=unconfined", certain=False)
    elif ":container_t:" in label:
        says = "it has the SELinux type container_t, whose policy may deny mounts"
        yield Obstacle("container's SELinux", says, "--security-opt label=disable", certain=False)


def _label() -> str:
    for path in ("/proc/self/attr/apparmor/current", "/proc/self/attr/current"):
        with contextlib.suppress(OSError):
            return os.fsdecode(read_small(path)).strip("\0\n")
    return ""


def _capability() -> Iterator[Obstacle]:
    with contextlib.suppress(OSError, Unusable):
        if PRIVILEGE.has_other_ids and os.statvfs(own_folder("memory")[0].path).f_flag & os.ST_RDONLY:
            says = "with CAP_SYS_ADMIN the daemon gets a monitor, and that cannot do with read-only cgroups"
            yield Obstacle("container's cgroups", says, "no --cap-add SYS_ADMIN")


def obstacles() -> list[Obstacle]:
    """For a process with one thread. Outside a container there are none."""
    return [*_calls(), *_masks(), *_capability(), *for_label(_label())] if is_inside() else []


def remedy(found: list[Obstacle]) -> str:
    flags = " ".join(each.flag for each in found).replace(" no --", " and no --")
    whose = " (that file is in intentcage's repository)" if "seccomp.json" in flags else ""
    return f"Start the container with {flags}{whose}."


@contextlib.contextmanager
def explaining() -> Iterator[None]:
    """Around a daemon's start. It names all that is amiss at once, since each try takes a new container."""
    found = obstacles()
    says = f"{'; '.join(each.says for each in found)}. {remedy(found)}"
    if any(each.certain for each in found):
        raise IntentcageError(f"no sandbox can be made in this container: {says}")
    try:
        yield
    except IntentcageError as problem:
        if found:
            raise IntentcageError(f"{problem} This container may be why: {says}") from None
        raise
