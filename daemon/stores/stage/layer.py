"""Reads an overlay's upper folder: its files, and its marks for what was removed, replaced or renamed.

The daemon copies the bytes of the marks, and a job says what they mean. They are described in
the kernel's Documentation/filesystems/overlayfs.rst.
"""

import contextlib
import os
import stat
from typing import NamedTuple

from intentcage.daemon.caller import Caller
from intentcage.daemon.files.tree import TOP, Tree
from intentcage.daemon.host import host
from intentcage.daemon.jobs import Job, JobKind, Jobs
from intentcage.daemon.stores.stage.store import Header
from intentcage.kernel.overlays import Marks
from intentcage.protocol.errors import IntentcageError

MOST_ENTRIES = 500_000
DEEPEST = 256


class Overgrown(IntentcageError):
    pass


class OverlayEntry(NamedTuple):
    """What a sandbox sees under one name."""

    path: bytes  # in the upper folder or, without `status`, in the workspace, where there may be nothing
    status: os.stat_result | None
    below: bytes | None  # the folder of the workspace whose names show through
    names: "dict[bytes, OverlayEntry | None]"  # None hides the name below

    @classmethod
    def on_host(cls, path: bytes) -> "OverlayEntry":
        return cls(path, None, path, {})

    def child(self, name: bytes) -> "OverlayEntry | None":
        if name in self.names or self.below is None:
            return self.names.get(name)
        return OverlayEntry.on_host(os.path.join(self.below, name))

    def is_hosts(self, path: bytes) -> bool:
        return self.status is None and self.path == path

    def covers(self, path: bytes) -> bool:
        """Whether the stage decides what is at a path beneath this top entry."""
        entry: OverlayEntry | None = self
        here = TOP
        for name in path.split(b"/") if path else ():
            here = os.path.join(here, name)
            entry = entry and entry.child(name)
            if entry and entry.is_hosts(here):
                return False
        return True


def read(upper: Tree, header: Header, jobs: Jobs, caller: Caller) -> OverlayEntry:
    """It reads no file. The stage's spare name at the top is left out."""
    marks: dict[bytes, Marks] = {}
    listings: dict[bytes, dict[bytes, os.stat_result]] = {}
    statuses: dict[bytes, os.stat_result] = {}
    waiting = [TOP]
    count = 0
    while waiting:
        path = waiting.pop()
        found = listings[path] = {}
        with upper.open(path, os.O_DIRECTORY) as fd:
            statuses[path] = os.fstat(fd)
            marks[path] = host().read_marks(fd, header.marks)
            for name in map(os.fsencode, os.listdir(fd)):
                with contextlib.suppress(FileNotFoundError):  # a command has just removed it
                    if os.path.join(path, name) != header.spare:
                        found[name] = os.lstat(name, dir_fd=fd)
        count += len(found)
        if count > MOST_ENTRIES or path.count(b"/") >= DEEPEST:
            raise Overgrown(
                f"a stage holds at most {MOST_ENTRIES} files, in folders at most {DEEPEST} deep. "
                "Remove some in a sandbox on it, or discard it."
            )
        waiting += [os.path.join(path, name) for name, each in found.items() if stat.S_ISDIR(each.st_mode)]
    below: dict[bytes, bytes | None] = {path: path for path in marks}
    if any(map(any, marks.values())):
        below = jobs.run(Job(JobKind.READ_MARKS, caller, (marks,)), [], dict[bytes, bytes | None])

    def entry(path: bytes, status: os.stat_result) -> OverlayEntry | None:
        if stat.S_ISDIR(status.st_mode):
            return folder(path)
        whiteout = stat.S_ISCHR(status.st_mode) and status.st_rdev == 0
        return None if whiteout else OverlayEntry(path, status, None, {})

    def folder(path: bytes) -> OverlayEntry:
        names = {name: entry(os.path.join(path, name), status) for name, status in listings[path].items()}
        return OverlayEntry(path, statuses[path], below[path], names)

    return folder(TOP)
