"""What the workspace held when the staged work began. Changes on both sides are measured from there."""

import collections
import contextlib
import functools
import os
import stat
from collections.abc import Callable

import msgspec

from intentcage.daemon.files.tree import TOP, Tree
from intentcage.protocol.errors import IntentcageError

MOST_FILES = 1_000_000


class Seen(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """It is stored, so its fields keep their order."""

    mode: int
    inode: int
    size: int
    modified: float
    changed: int | None  # None for a file with several names, whose ctime moves when another of them is replaced
    copy_modified: float  # the mtime of a staged file that was equal to it

    @classmethod
    def of(cls, status: os.stat_result, copy: os.stat_result | None = None) -> "Seen":
        changed = status.st_ctime_ns if status.st_nlink == 1 else None
        return cls(status.st_mode, status.st_ino, status.st_size, status.st_mtime, changed, (copy or status).st_mtime)


def still_is(seen: Seen | None, status: os.stat_result | None) -> bool:
    if seen is None or status is None:
        return seen is None and status is None
    if stat.S_ISDIR(seen.mode):  # what is in it is judged name by name
        return seen.mode == status.st_mode
    now = status.st_mode, status.st_ino, status.st_size, status.st_mtime
    return (seen.mode, seen.inode, seen.size, seen.modified) == now and seen.changed in (None, status.st_ctime_ns)


class Baseline:
    def __init__(self, files: dict[bytes, Seen]) -> None:
        self.files = files
        self.unsaved = False

    @classmethod
    def decode(cls, raw: bytes) -> "Baseline":
        return cls(msgspec.msgpack.decode(raw, type=dict[bytes, Seen]))

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self.files)

    @functools.cached_property
    def names(self) -> dict[bytes, set[bytes]]:
        """By folder."""
        found = collections.defaultdict(set)
        for path in self.files.keys() - {TOP}:
            folder, _, name = path.rpartition(b"/")
            found[folder].add(name)
        return found

    def agree(self, path: bytes, host: os.stat_result | None, staged: os.stat_result | None) -> None:
        """Both sides have the same at this path, so later changes are measured from that."""
        seen = Seen.of(host, staged) if host else None
        self.unsaved |= seen != self.files.pop(path, None)
        if seen:
            self.files[path] = seen

    def renewed(self, workspace: Tree, covered: Callable[[bytes], bool]) -> "Baseline":
        """For a new sandbox, which sees the host as it is now wherever the stage does not cover it."""
        now = scan(workspace).files
        differing = [path for path in now.keys() | self.files.keys() if now.get(path) != self.files.get(path)]
        for path in filter(covered, differing):
            now.pop(path, None)
            if path in self.files:
                now[path] = self.files[path]
        return Baseline(now)


def scan(workspace: Tree) -> Baseline:
    """What cannot be listed is left out, so a staged change in there counts as a conflict."""
    files = {TOP: Seen.of(os.fstat(workspace.fd))}
    waiting = [TOP]
    while waiting:
        folder = waiting.pop()
        prefix = folder + b"/" if folder else TOP
        with contextlib.suppress(OSError), workspace.open(folder, os.O_DIRECTORY) as fd:
            for name in map(os.fsencode, os.listdir(fd)):
                try:
                    status = os.lstat(name, dir_fd=fd)
                except FileNotFoundError:
                    continue
                files[prefix + name] = Seen.of(status)
                if stat.S_ISDIR(status.st_mode):
                    waiting.append(prefix + name)
        if len(files) > MOST_FILES:
            raise IntentcageError(f"a workspace that is staged has at most {MOST_FILES} files. Choose a smaller one.")
    return Baseline(files)
