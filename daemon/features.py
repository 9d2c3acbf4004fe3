"""Tries the kernel features that the floor needs, and names the one that is missing."""

import contextlib
import errno
import os
from collections.abc import Callable

from intentcage.kernel import arch, landlock, mounts, namespaces, processes, seccomp
from intentcage.protocol.errors import IntentcageError


def _libseccomp() -> None:
    try:
        import pyseccomp  # noqa: F401
    except (RuntimeError, OSError, AttributeError, ImportError) as problem:
        raise OSError(errno.ENOENT, str(problem)) from None


def _landlock() -> None:
    if landlock.abi() < landlock.ABI_TRUNCATE:
        raise OSError(errno.EOPNOTSUPP, "it cannot restrict truncation")


def _user_namespaces() -> None:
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


_NEW_KERNEL = "Use Linux 6.2 or later."
_PRIVILEGED = "In a container, run it privileged."
_FEATURES: tuple[tuple[str, Callable[[], None], str], ...] = (
    ("libseccomp", _libseccomp, "Install it: apt-get install libseccomp2."),
    ("Landlock", _landlock, "Use Linux 6.2 or later, with landlock in its lsm= list."),
    ("seccomp user notification", seccomp.probe, _NEW_KERNEL),
    ("user namespaces", _user_namespaces, f"Check the sysctl user.max_user_namespaces. {_PRIVILEGED}"),
    ("the mount calls", _mounts, f"{_NEW_KERNEL} {_PRIVILEGED}"),
    ("pidfd_getfd", _descriptors, f"{_NEW_KERNEL} {_PRIVILEGED}"),
)


def require() -> None:
    if not arch.SUPPORTED:
        raise IntentcageError(f"this release runs on {arch.MACHINE} only, and this is {os.uname().machine}")
    if os.geteuid() != 0:
        raise IntentcageError("the daemon needs root. Use sudo, or set INTENTCAGE_SOCKET to a daemon that root runs.")
    for name, attempt, remedy in _FEATURES:
        try:
            attempt()
        except OSError as problem:
            raise IntentcageError(f"cannot use {name}, which the sandbox needs: {problem.strerror}. {remedy}") from None
