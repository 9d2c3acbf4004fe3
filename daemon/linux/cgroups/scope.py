"""Asks the user's systemd for a delegated scope: a cgroup in which a plain user may set limits.

It is the call that `systemd-run --user --scope -p Delegate=yes` makes. See org.freedesktop.systemd1(5).
"""

import contextlib
import os
import subprocess
import time

from intentcage.kernel.cgroups import CONTROLLERS
from intentcage.kernel.files import read_small
from intentcage.protocol.words import printable

_SECONDS = 5
_TOP = "/sys/fs/cgroup"
_MANAGER = "org.freedesktop.systemd1 /org/freedesktop/systemd1 org.freedesktop.systemd1.Manager"


def _own_cgroup() -> str:
    return os.fsdecode(read_small("/proc/self/cgroup")).rpartition("0::")[2].strip()


def _is_ours_alone() -> bool:
    members = f"{_TOP}{_own_cgroup()}/cgroup.procs"
    return os.access(members, os.W_OK) and read_small(members).split() == [b"%d" % os.getpid()]


def _not_delegated() -> str | None:
    with contextlib.suppress(OSError):
        given = os.fsdecode(read_small(f"{_TOP}{_own_cgroup()}/cgroup.controllers")).split()
        if lacking := [name for name in CONTROLLERS if name not in given]:
            return f"the user's systemd does not delegate the {' or '.join(lacking)} controller"
    return None


def enter() -> str | None:
    """Move this process into a new scope, which systemd removes once it is empty. Returns what is amiss, if any."""
    if _is_ours_alone():  # as in a user's service with Delegate=yes, which we must not leave
        return _not_delegated()
    runtime = os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.geteuid()}"
    if not os.path.exists(f"{runtime}/bus"):
        return "no systemd runs for this user"
    if not os.path.exists(f"{_TOP}/cgroup.controllers"):
        return "systemd delegates only cgroup v2, and this host has v1"
    unit = f"intentcage-{os.getpid()}-{os.urandom(4).hex()}.scope"
    properties = f"3 PIDs au 1 {os.getpid()} Delegate b true CollectMode s inactive-or-failed"
    command = f"busctl --user call {_MANAGER} StartTransientUnit ssa(sv)a(sa(sv)) {unit} fail {properties} 0"
    env = {"XDG_RUNTIME_DIR": runtime, "PATH": "/usr/bin:/bin:/run/current-system/sw/bin"}
    try:
        done = subprocess.run(command.split(), env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as problem:
        cause = problem.strerror if isinstance(problem, OSError) else f"no answer in {_SECONDS} seconds"
        return f"busctl could not ask the user's systemd for a scope ({cause})"
    if done.returncode:
        return f"the user's systemd gave no scope ({printable(os.fsdecode(done.stderr.strip()[:200]))})"
    deadline = time.monotonic() + _SECONDS
    while os.path.basename(_own_cgroup()) != unit:  # the call only queues a job
        if time.monotonic() > deadline:
            return f"the user's systemd did not start a scope in {_SECONDS} seconds"
        time.sleep(0.002)
    return _not_delegated()
