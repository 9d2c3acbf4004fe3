"""Reads an overlay's upper folder: its files, and its marks for what was removed, replaced or renamed.

The marks are described in the kernel's Documentation/filesystems/overlayfs.rst.
"""

import errno
import os
import stat
from typing import NamedTuple

from intentcage.daemon.stage.tree import TOP, Tree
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


def _mark(folder: int, name: str) -> bytes:
    try:
        return os.getxattr(folder, name)
    except OSError as problem:
        if problem.errno != errno.ENODATA:
            raise
        return b""


def read(upper: Tree, marks: str, spare: bytes) -> OverlayEntry:
    """`marks` is the namespace of the overlay's attributes. The name `spare` at the top is left out."""
    count = 0

    def folder(path: bytes, above: bytes | None, depth: int) -> OverlayEntry:
        nonlocal count
        with upper.open(path, os.O_DIRECTORY) as fd:
            status, found = os.fstat(fd), {}
            old = _mark(fd, f"{marks}.overlay.redirect") or os.path.basename(path)
            below = old[1:] if old.startswith(b"/") else None if above is None else os.path.join(above, old)
            below = None if _mark(fd, f"{marks}.overlay.opaque") == b"y" else below
            for name in map(os.fsencode, os.listdir(fd)):
                try:
                    found[name] = os.lstat(name, dir_fd=fd)
                except FileNotFoundError:  # a command has just removed it
                    continue
        count += len(found)
        if count > MOST_ENTRIES or depth > DEEPEST:
            raise Overgrown(
                f"a stage holds at most {MOST_ENTRIES} files, in folders at most {DEEPEST} deep. "
                "Remove some in a sandbox on it, or discard it."
            )
        names: dict[bytes, OverlayEntry | None] = {}
        for name, each in found.items():
            if (inner := os.path.join(path, name)) == spare:
                continue
            if stat.S_ISDIR(each.st_mode):
                names[name] = folder(inner, below, depth + 1)
            else:
                whiteout = stat.S_ISCHR(each.st_mode) and each.st_rdev == 0
                names[name] = None if whiteout else OverlayEntry(inner, each, None, {})
        return OverlayEntry(path, status, below, names)

    return folder(TOP, TOP, 0)
