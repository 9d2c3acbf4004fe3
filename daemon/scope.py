"""Asks the user's systemd for a delegated scope: a cgroup in which a plain user may set limits.

It is the call that `systemd-run --user --scope -p Delegate=yes` makes. See org.freedesktop.systemd1(5).
"""

import os
import subprocess
import time

from intentcage.kernel.files import read_small
from intentcage.protocol.words import printable

_SECONDS = 5
_MANAGER = "org.freedesktop.systemd1 /org/freedesktop/systemd1 org.freedesktop.systemd1.Manager"


def _own_cgroup() -> str:
    return os.fsdecode(read_small("/proc/self/cgroup")).rpartition("0::")[2].strip()


def enter() -> str | None:
    """Move this process into a new scope, which systemd removes when it is empty. Returns why not, if it cannot."""
    runtime = os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.geteuid()}"
    if not os.path.exists(f"{runtime}/bus"):
        return "no systemd runs for this user"
    if not os.path.exists("/sys/fs/cgroup/cgroup.controllers"):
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
    return None
