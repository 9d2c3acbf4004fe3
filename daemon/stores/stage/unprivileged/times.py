"""Chooses the time of each applied file, so that `make` on the host rebuilds whatever is out of date.

A staged file keeps its time: then an output that was stale in the stage, or whose source the host has edited since,
is stale on the host too. But a source must be newer than what the host has meanwhile built from its old content.
"""

import contextlib
import os
import stat
import time

from intentcage.daemon.files import copies
from intentcage.daemon.files.tree import Tree
from intentcage.daemon.stores.stage.unprivileged.changes import StagedChange
from intentcage.daemon.stores.stage.unprivileged.guards import HostChanges, git_folder


def _is_binary(upper: Tree, path: bytes) -> bool:
    with contextlib.suppress(OSError), upper.open(path) as pinned, copies.reading(pinned) as fd:
        return b"\0" in os.read(fd, 8000)
    return False


def times_for(changes: list[StagedChange], host: HostChanges, upper: Tree) -> dict[bytes, int]:
    """What the host has changed may be built from a file that was no newer than it, when the staged work began."""
    later = [
        (host.now[path].modified, host.then[path].modified if path in host.then else float("inf"))
        for path in host.paths
        if path in host.now and not git_folder(path)
    ]
    last = max((now for now, _ in later), default=0)
    newest_then = max((then for _, then in later), default=0)
    oldest_then = min((then for _, then in later), default=0)
    files = [
        (change.staged.st_mtime_ns, change.path)
        for change in changes
        if change.staged and stat.S_ISREG(change.staged.st_mode)
    ]
    times = {}
    now = time.time_ns()
    for staged, path in sorted(files):
        then = host.then.get(path)
        may_be_source = then is not None and staged / 1e9 <= last and then.modified <= newest_then
        may_be_output = then is not None and oldest_then < then.modified
        fresh = may_be_source and not git_folder(path) and not (may_be_output and _is_binary(upper, path))
        times[path] = (now := now + 1000) if fresh else staged
    return times
