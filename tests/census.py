"""Counts what a daemon and its sandboxes hold: processes, memory, descriptors, threads, mounts and cgroups."""

import collections
import contextlib
import os
import re
import time
from pathlib import Path
from typing import NamedTuple

from tests.support import alive, ok


class Held(NamedTuple):
    processes: int
    descriptors: int
    threads: int
    mounts: int


def _field(pid, name, file="status"):
    return re.search(rf"(?m)^{name}:\s+(\S+)", Path(f"/proc/{pid}/{file}").read_text(errors="replace"))[1]


def _each(read, pids):
    """Processes may end while they are looked at."""
    found = {}
    for pid in pids:
        with contextlib.suppress(OSError, TypeError):
            found[pid] = read(pid)
    return found


def family(pid):
    """A process and its live descendants. Not from /proc/PID/task, where threads come and go."""
    below, found = collections.defaultdict(list), [pid]
    for child, parent in _each(lambda each: _field(each, "PPid"), filter(str.isdigit, os.listdir("/proc"))).items():
        below[int(parent)].append(int(child))
    for each in found:
        found += below[each]
    return sorted(filter(alive, found))


def names(pids):
    return _each(lambda pid: _field(pid, "Name"), pids)


def owners(pids):
    return _each(lambda pid: int(_field(pid, "Uid")), pids)


def megabytes(pids, *kinds):
    """Of the given lines of smaps_rollup: by default, the proportional set size."""
    sizes = _each(lambda pid: sum(int(_field(pid, kind, "smaps_rollup")) for kind in kinds or ["Pss"]), pids)
    return sum(sizes.values()) * 1024 / 1e6


def held(pids, counts=bool):
    """The mounts whose line `counts` takes are counted once for each process that sees them."""

    def count(pid):
        listed = [len(os.listdir(f"/proc/{pid}/{folder}")) for folder in ("fd", "task")]
        return 1, *listed, sum(map(counts, Path(f"/proc/{pid}/mountinfo").read_text().splitlines()))

    return Held(*map(sum, zip((0, 0, 0, 0), *_each(count, pids).values(), strict=True)))


def cgroups(daemon):
    ours = re.compile(rf"/intentcage-\d+-{daemon}-\d+(/|$)")
    return sum(bool(ours.search(folder)) for folder, _, _ in os.walk("/sys/fs/cgroup"))


def host_id(daemon, box):
    """The id that a sandbox's processes have on the host, learnt by running one `cat` in it."""
    command = box.spawn(["cat"])
    command.stdin.write(b"\n")
    command.stdout.readline()
    (owner,) = owners(pid for pid, name in names(family(daemon)).items() if name == "cat").values()
    ok(command.communicate())
    return owner


def owned_by(daemon, *ids):
    return [pid for pid, owner in owners(family(daemon)).items() if owner in ids]


def at_rest(count, seconds=0.2):
    """What `count` gives once it has stopped changing: a daemon tidies up, and warms a spare, after it has answered."""
    last = count()
    for _ in range(50):
        time.sleep(seconds)
        if last == (last := count()):
            break
    return last
