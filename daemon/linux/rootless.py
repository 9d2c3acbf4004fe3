"""Without root: moves the daemon into namespaces of its own, where it may do what root does for it elsewhere.

The user keeps their id there, and the daemon, brokers, relays and commands all share it. So what keeps these apart is
not ids but user namespaces, since a process cannot trace one in a namespace above or beside its own:

    the user's programs > daemon, launcher > a broker > its sandbox's commands
                                           > a relay
"""

import contextlib
import errno
import os
import signal
from collections.abc import Callable, Iterator
from typing import NoReturn

from intentcage.daemon.linux.cgroups import scope
from intentcage.daemon.linux.cgroups.groups import DaemonCgroup
from intentcage.daemon.linux.cgroups.interface import DaemonGroup
from intentcage.daemon.linux.cgroups.no_cgroups import NoDaemonGroup
from intentcage.kernel import capability_sets, credentials, mounts, namespaces
from intentcage.kernel.privilege import PRIVILEGE
from intentcage.kernel.processes import pidfd_open
from intentcage.protocol.errors import IntentcageError

_PASSED_ON = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}


def find_cgroup(stack: contextlib.ExitStack) -> DaemonGroup:
    """Root must have one. A plain user takes a scope from their systemd, or a cgroup that is theirs, or none."""
    refused = None if PRIVILEGE.has_other_ids else scope.enter()
    cgroup: DaemonGroup
    try:
        cgroup = DaemonCgroup()
    except IntentcageError as problem:
        if PRIVILEGE.has_other_ids:
            raise
        cgroup = NoDaemonGroup(refused or str(problem))
    stack.callback(cgroup.remove)
    return cgroup


def enter_namespaces() -> None:
    """The PID namespace lets us mount /proc, and keeps the user's other processes from our children's signals."""
    namespaces.enter_own_user_namespace()
    namespaces.unshare(namespaces.CLONE_NEWNS | namespaces.CLONE_NEWPID)
    capability_sets.pass_capabilities_on()


@contextlib.contextmanager
def in_a_child(afterwards: Callable[[], object] = lambda: None) -> Iterator[None]:
    """From here on we are a child that dies with its parent, also if the block changes our ids."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*_PASSED_ON, signal.SIGCHLD})
    parent = pidfd_open(os.getpid())
    if child := os.fork():
        _stand_for(child, afterwards)
    yield
    credentials.die_with_parent(parent)
    os.close(parent)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def become_first_process() -> None:
    """Of that PID namespace. It is a new process that returns."""
    with in_a_child():
        pass
    try:
        with contextlib.ExitStack() as stack:
            stack.callback(os.close, proc := mounts.create("proc", mounts.NOSUID | mounts.NODEV | mounts.NOEXEC))
            stack.callback(os.close, point := os.open("/proc", os.O_PATH))
            mounts.attach(proc, point)
    except OSError as problem:
        message = f"cannot mount a /proc without root: {problem.strerror}."
        if problem.errno == errno.EPERM:
            message += " The kernel allows that only where no part of /proc is covered, as it is in most containers."
        raise IntentcageError(message) from None


def _stand_for(child: int, afterwards: Callable[[], object]) -> NoReturn:
    """To whoever started us we are the daemon: it gets our signals, and we end as it does."""
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        if (number := signal.sigwait({*_PASSED_ON, signal.SIGCHLD})) != signal.SIGCHLD:
            os.kill(child, number)
    afterwards()
    code = os.waitstatus_to_exitcode(ended[1])
    os._exit(code if code >= 0 else 128 - code)
