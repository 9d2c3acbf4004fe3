"""What the benchmarks share: an environment, a stopwatch, figures in words, Markdown tables, and the hardware."""

import contextlib
import os
import platform
import re
import time
from pathlib import Path

from tests.support import BIN, SYSTEM_PATH, scratch

ENVIRONMENT = {"PATH": f"{BIN}:{SYSTEM_PATH}", "LANG": "C.UTF-8"}


def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def show(seconds):
    for unit, size in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if abs(seconds) >= size:
            return f"{seconds / size:.{2 if abs(seconds) < 10 * size else 1}f} {unit}"
    return f"{seconds * 1e9:.0f} ns"


def times(ratio):
    return f"{ratio:.{2 if ratio < 10 else 1 if ratio < 100 else 0}f}"


def percentile(values, share):
    return sorted(values)[len(values) * share // 100]


def table(head, rows):
    for cells in [head, ["---"] * len(head), *rows]:
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
    print()


def hardware():
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    cgroup = 2 if os.path.exists("/sys/fs/cgroup/cgroup.controllers") else 1
    return (
        f"{len(os.sched_getaffinity(0))} cores of {named[1] if named else platform.machine()}, "
        f"{memory / 2**30:.0f} GiB, Linux {platform.release()}, cgroup v{cgroup}, Python {platform.python_version()}"
    )


@contextlib.contextmanager
def scratch_as_users_do(parent=None, **variables):
    """With an empty home in it, and none of our caller's variables: PYTHONDONTWRITEBYTECODE, for one, hides a cost."""
    variables |= {name: os.environ[name] for name in ("INTENTCAGE_LOOP", "XDG_RUNTIME_DIR") if name in os.environ}
    with scratch(parent) as top:
        (top / "home").mkdir()
        os.environ.clear()
        os.environ.update(ENVIRONMENT | {"HOME": f"{top}/home", "INTENTCAGE_STATE": f"{top}/state"} | variables)
        yield top
