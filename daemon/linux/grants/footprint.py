"""Measures the disk space under a sandbox's write leases. It reads only metadata, and follows no link."""

import contextlib
import errno
import os
import stat
import threading
import time
from collections.abc import Collection, Iterable, Iterator

import trio

from intentcage.daemon.linux.cgroups.interface import CommandGroup
from intentcage.daemon.linux.grants import holders
from intentcage.daemon.linux.grants.attached import Attached
from intentcage.daemon.linux.grants.holdings import Holdings
from intentcage.daemon.linux.tree.trees import Trees
from intentcage.daemon.sandbox.backend import Space
from intentcage.kernel import files, inodes, mounts, processes
from intentcage.policy import neighbours
from intentcage.policy.patterns import is_under, outermost

MOST_PATHS = 4096

_INODE_BYTES = 1024  # so that empty files count too
_DEEPEST = 256
_COARSE_CLOCK = 0.02  # files get their times from a clock that lags by a tick
_FULL = 1 << 16
_UNKNOWN = 1 << 62  # so the fall of the free space decides
_GONE = (FileNotFoundError, NotADirectoryError)


class Footprint:
    """It measures in a thread, since a file system can hang."""

    def __init__(self, host_trees: Trees, holdings: Holdings, tracing: "threading.Lock") -> None:
        self._host_trees = host_trees
        self._holdings = holdings
        self._tracing = tracing
        self._since = time.time() - _COARSE_CLOCK
        self._paths: set[bytes] = set()
        self._probes: set[bytes] = set()  # one path on each file system
        self._unprobed: set[bytes] = set()

    def add(self, paths: Iterable[bytes]) -> None:
        workspace = self._host_trees.places.workspace
        new = set(paths) - self._paths
        self._unprobed |= new
        self._paths |= new
        if len(self._paths) > MOST_PATHS:
            self._paths = {workspace if is_under(p, workspace) else os.path.dirname(p) for p in self._paths}

    @contextlib.contextmanager
    def _nearest(self, path: bytes, *, to_count: bool = False) -> Iterator[tuple[bytes, int]]:
        """Pins the path or, if there is none, the nearest above. The workspace is the one that the sandbox sees."""
        workspace = self._host_trees.places.workspace
        with contextlib.ExitStack() as stack:
            top = workspace
            root = self._host_trees.workspace
            if not is_under(path, workspace):
                top = b"/"
                stack.enter_context(self._host_trees.caller.acting())
                root = os.open("/", os.O_PATH)
                stack.callback(os.close, root)
            fd = root
            while path != top:
                try:
                    stack.callback(os.close, fd := files.pin_beneath(root, path[len(top) :].lstrip(b"/")))
                    break
                except OSError as problem:
                    if problem.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM) or (
                        to_count and problem.errno == errno.EACCES
                    ):
                        raise
                    path = os.path.dirname(path)
            yield path, fd

    async def space(self) -> dict[int, Space]:
        return await trio.to_thread.run_sync(self._space)

    async def count(self) -> int:
        groups = list(self._holdings.groups().values())
        attached = [each for lease in self._holdings.leases.values() if lease.rights.write for each in lease.attached]
        try:
            return await trio.to_thread.run_sync(self._count, groups, attached)
        except PermissionError:  # commands may be able to write where we cannot look
            return _UNKNOWN

    def _space(self) -> dict[int, Space]:
        if new := self._unprobed:
            with self._host_trees.caller.seeing():
                points = [mount.point for mount in mounts.own_mounts()]
            new = new | {point for point in points if any(is_under(point, place) for place in new)}
        found = {}
        probes = set()
        for path in (*self._probes, *new):
            with self._nearest(path) as (_, fd):
                if (device := os.fstat(fd).st_dev) not in found:
                    now = os.fstatvfs(fd)
                    used = (now.f_blocks - now.f_bfree) * now.f_frsize + (now.f_files - now.f_ffree) * _INODE_BYTES
                    found[device] = Space(used, now.f_blocks > 0 and now.f_bavail * now.f_frsize < _FULL)
                    probes.add(path)
        self._probes, self._unprobed = probes, set()
        return found

    def _count(self, groups: list[CommandGroup], attached: list[Attached]) -> int:
        """The blocks, not the lengths, of the leased files that have changed since the sandbox began."""
        with self._tracing:  # looking at a held file pins its mount, which must not happen during a severing
            if _has_hidden_file(groups, attached):
                return _UNKNOWN
            nameless = list(_nameless(groups, {id for each in attached for id in each.mount_ids}))
        total = 0
        seen = set()
        for some in (nameless, *map(self._named, outermost(self._paths))):
            for status in some:
                if status.st_ctime >= self._since and (key := (status.st_dev, status.st_ino)) not in seen:
                    total += status.st_blocks * 512 + _INODE_BYTES
                    if status.st_nlink != 1 or some is nameless or status.st_blocks > 2048:
                        seen.add(key)
        return total

    def _named(self, place: bytes) -> Iterator[os.stat_result]:
        """The place, all beneath it, and its temporary neighbours."""
        if place == self._host_trees.places.workspace:
            yield from _walk(self._host_trees.workspace, b".", _DEEPEST)
            return
        parent, own = os.path.split(place)
        with self._nearest(parent, to_count=True) as (path, folder), contextlib.suppress(*_GONE):
            for name in os.listdir(files.own_path(folder)) if path == parent else ():
                if name == own or neighbours.is_nameless(name) or (own in name and own in neighbours.originals(name)):
                    yield from _walk(folder, name, _DEEPEST)


def _walk(folder: int, name: bytes, depth: int) -> Iterator[os.stat_result]:
    with contextlib.suppress(*_GONE):
        yield (status := os.lstat(name, dir_fd=folder))
        if stat.S_ISDIR(status.st_mode):
            if not depth:
                raise OSError(0, "the folders are nested too deeply to be counted")
            fd = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
            try:
                for inner in os.listdir(fd):
                    yield from _walk(fd, os.fsencode(inner), depth - 1)
            finally:
                os.close(fd)


def _has_hidden_file(groups: list[CommandGroup], attached: list[Attached]) -> bool:
    """A leased file that has been removed, and is still mapped. Only the host's root could learn its size."""
    pids = [pid for group in groups for pid in group.processes()]
    return any(tree.is_mapped_by(pid, removed=True) for pid in pids for tree in attached)


def _nameless(groups: list[CommandGroup], mount_ids: Collection[int]) -> Iterator[os.stat_result]:
    """Leased files that have been removed, and are still open."""
    for group in groups:
        last = 0
        for thread in group.threads():
            if last and processes.share_descriptors(thread, last):
                continue
            last = thread
            for number, _ in holders.descriptors(thread, holders.Grip(mount_ids)):
                with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                    stack.callback(os.close, fd := os.open(f"/proc/{thread}/fd/{number}", os.O_PATH))
                    if inodes.mount_id(fd) in mount_ids and not (status := os.fstat(fd)).st_nlink:
                        yield status
