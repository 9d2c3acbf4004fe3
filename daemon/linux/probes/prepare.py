"""What a daemon does before it has a thread or a child: it finds its cgroup, and tries the kernel's features."""

import contextlib
import os

from intentcage.daemon.caller import Caller, umask_of
from intentcage.daemon.linux import rootless
from intentcage.daemon.linux.cgroups.interface import DaemonGroup
from intentcage.daemon.linux.probes import container, features
from intentcage.kernel.network import socket_owners
from intentcage.kernel.privilege import PRIVILEGE


def enter_own_namespaces() -> None:
    try:
        rootless.enter_namespaces()
    except OSError as problem:
        raise features.missing(features.USER_NAMESPACES, problem) from None
    rootless.become_first_process()


def prepare(stack: contextlib.ExitStack) -> DaemonGroup:
    """Without root, it is a new process that returns."""
    with container.explaining():
        if PRIVILEGE.has_other_ids:
            features.require()
            return rootless.find_cgroup(stack)
        with contextlib.suppress(OSError):  # a lease that needs it is refused
            socket_owners.use(socket_owners.open_channel())
        Caller.usual_umask = umask_of(os.getpid())  # from inside we see no caller's process
        cgroup = rootless.find_cgroup(stack)
        enter_own_namespaces()
        features.require()
        return cgroup
