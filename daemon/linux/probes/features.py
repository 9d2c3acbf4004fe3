"""Tries the kernel features that the floor needs, and names the one that is missing."""

import contextlib
import errno
import os
import sys
from collections.abc import Callable
from typing import NamedTuple

from intentcage.kernel import arch, calls, files, landlock, mounts, namespaces, processes, seccomp
from intentcage.kernel.privilege import PRIVILEGE
from intentcage.protocol.errors import IntentcageError


def _libseccomp() -> None:
    try:
        import pyseccomp  # noqa: F401
    except (RuntimeError, OSError, AttributeError, ImportError) as problem:
        raise OSError(errno.ENOENT, str(problem)) from None


def _landlock() -> None:
    """Its right to truncate is not needed: the broker performs each call that only that right would stop."""
    if (abi := landlock.abi()) < landlock.ABI_REFER:
        raise OSError(errno.EOPNOTSUPP, f"its ABI is {abi}, and {landlock.ABI_REFER} is the oldest that will do")


def _user_namespaces() -> None:
    if PRIVILEGE.has_other_ids:  # a plain user's daemon is in one by now
        os.close(namespaces.user_namespace([(0, 0, 1)], [(0, 0, 1)]))


def _mounts() -> None:
    tree = mounts.create("tmpfs", 0)
    try:
        mounts.restrict(tree, mounts.RDONLY)
    finally:
        os.close(tree)


def _descriptors() -> None:
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, fd := os.open("/", os.O_PATH))
        os.close(processes.copy_descriptor(os.getpid(), fd))


def sysctl(name: str) -> str | None:
    try:
        return files.read_small("/proc/sys/" + name.replace(".", "/")).decode().strip()
    except OSError:
        return None


def _for_user_namespaces() -> str:
    if not PRIVILEGE.has_other_ids and sysctl("kernel.apparmor_restrict_unprivileged_userns") == "1":
        return (
            "AppArmor restricts them here, as on Ubuntu 23.10 and later. In intentcage's source, have root run "
            f"`scripts/apparmor {sys.prefix}` for a profile, or systemd/install for the service"
        )
    if not PRIVILEGE.has_other_ids and sysctl("kernel.unprivileged_userns_clone") == "0":
        return "Have root run: sysctl kernel.unprivileged_userns_clone=1"
    return f"Check the sysctl user.max_user_namespaces. {CONTAINED}"


class Feature(NamedTuple):
    name: str
    use: str
    attempt: Callable[[], None]
    remedy: str


_NEW_KERNEL = "Use Linux 6.1 or later."
CONTAINED = "A container needs the flags in docs/containers.md."
USER_NAMESPACES = Feature("user namespaces", "take a command's privileges", _user_namespaces, _for_user_namespaces())
MOUNTS = Feature("the mount calls", "build the tree and end leases", _mounts, f"{_NEW_KERNEL} {CONTAINED}")
NEEDED = (
    Feature("libseccomp", "compiles the filters", _libseccomp, "Install it: apt-get install libseccomp2."),
    Feature("Landlock", "denies all writing", _landlock, "Use Linux 6.1 or later, with landlock in its lsm= list."),
    Feature("seccomp user notification", "brings a command's calls to the broker", seccomp.probe, _NEW_KERNEL),
    USER_NAMESPACES,
    MOUNTS,
    Feature("pidfd_getfd", "lets the broker use a command's descriptors", _descriptors, f"{_NEW_KERNEL} {CONTAINED}"),
)


def missing(feature: Feature, problem: OSError) -> IntentcageError:
    return IntentcageError(f"cannot use {feature.name}, which the sandbox needs: {problem.strerror}. {feature.remedy}")


def require() -> None:
    if not calls.SUPPORTED:
        raise IntentcageError(f"this release runs on {arch.MACHINE} only, and this is {os.uname().machine}")
    for feature in NEEDED:
        try:
            feature.attempt()
        except OSError as problem:
            raise missing(feature, problem) from None
