"""Copies an overlay's upper folder into a layer: "Whiteouts and opaque directories" in the kernel's overlayfs.rst."""

import contextlib
import errno
import os
import stat
import time
from collections.abc import Container

import msgspec

from intentcage.daemon.files import copies
from intentcage.daemon.files.tree import TOP, Tree, is_folder, lineage
from intentcage.daemon.stores.systems.machines import MANIFEST, NEW, UPPER
from intentcage.kernel import openers
from intentcage.kernel.files import own_path
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.units import format_size

OPAQUE = "user.overlay.opaque"
MOST_ENTRIES = 2_000_000
BLOCK = 4096

_HAS_WHITEOUTS = "user.overlay.origin"  # without it, those in a folder that no lower layer has would be listed
_TICK_NS = 11_000_000  # files get their times from a clock that moves at least so often

Entries = dict[bytes, os.stat_result]


class _Seen(msgspec.Struct, array_like=True):
    version: tuple[int, int, int] | None  # None: a mapping may change it and leave its times alone
    is_folder: bool
    is_opaque: bool


def require_room(size: int, room: int, most: int) -> None:
    if size > room:
        raise IntentcageError(
            f"your snapshots and forks would pass {format_size(most)}. Remove some, or raise sandbox.snapshots"
        )


def entries(tree: Tree) -> Entries:
    """Each folder comes before what is in it."""
    found: Entries = {}
    waiting = [TOP]
    while waiting:
        with tree.open(folder := waiting.pop(), os.O_DIRECTORY) as fd:
            for name in map(os.fsencode, os.listdir(fd)):
                with contextlib.suppress(FileNotFoundError):  # the broker was finishing a call
                    found[path := os.path.join(folder, name)] = os.lstat(name, dir_fd=fd)
                    waiting += [path] if is_folder(found[path]) else []
        if len(found) > MOST_ENTRIES:
            raise IntentcageError(f"a snapshot has at most {MOST_ENTRIES} files that differ from its image")
    return found


def is_opaque(tree: Tree, folder: bytes) -> bool:
    with tree.open(folder) as fd, contextlib.suppress(OSError):
        return os.getxattr(own_path(fd), OPAQUE) == b"y"
    return False


def add_whiteout(folder: int, name: bytes) -> None:
    os.mknod(name, stat.S_IFCHR, 0, dir_fd=folder)
    os.setxattr(own_path(folder), _HAS_WHITEOUTS, b"")


def _lay(source: Tree, chosen: Entries, target: Tree, opaque: Container[bytes]) -> None:
    """Over what `target` has."""
    first_names: dict[int, bytes] = {}
    for path, status in chosen.items():
        name = os.path.basename(path)
        there = target.lstat(path)
        if is_folder(status) and is_folder(there) and path not in opaque:
            continue
        if there:
            target.clear(path)
        with target.folder_of(path) as folder, contextlib.suppress(FileNotFoundError), source.open(path) as pinned:
            if stat.S_ISCHR(status.st_mode):
                add_whiteout(folder, name)
            elif first := first_names.get(status.st_ino):
                with target.open(first) as same:
                    os.link(own_path(same), name, dst_dir_fd=folder, follow_symlinks=True)
            else:
                copies.copy(pinned, folder, name)
                os.utime(name, ns=(status.st_atime_ns, status.st_mtime_ns), dir_fd=folder, follow_symlinks=False)
                if stat.S_ISREG(status.st_mode) and status.st_nlink > 1:
                    first_names[status.st_ino] = path
            if is_folder(status) and (there or path in opaque):
                with target.open(path) as made:
                    os.setxattr(own_path(made), OPAQUE, b"y")


def _finish_folders(source: Tree, chosen: Entries, target: Tree) -> None:
    for path, status in chosen.items():
        if is_folder(status):
            with source.open(path) as pinned, target.open(path) as made:
                copies.copy_metadata(pinned, made)
                os.utime(own_path(made), ns=(status.st_atime_ns, status.st_mtime_ns))


def _look(upper: Tree, path: bytes, status: os.stat_result, before: _Seen | None) -> _Seen:
    version = copies.version(status)
    if before and before.version == version:
        return before
    if stat.S_ISREG(status.st_mode):
        with contextlib.suppress(FileNotFoundError), upper.open(path) as pinned:
            if openers.is_open(pinned, to_write=True) is not False:
                return _Seen(None, False, False)
    return _Seen(version, is_folder(status), is_folder(status) and is_opaque(upper, path))


class _Difference:
    """Between an upper folder and what the earlier layers have of it."""

    def __init__(self, upper: Tree, known: dict[bytes, _Seen]) -> None:
        self.all = entries(upper)
        self.seen: dict[bytes, _Seen] = {}
        self.fresh: set[bytes] = set()  # folders of which the earlier layers have nothing
        changed: set[bytes] = set()
        for path, status in self.all.items():
            before = None if os.path.dirname(path) in self.fresh else known.get(path)
            now = self.seen[path] = _look(upper, path, status, before)
            if now.is_folder and not (before and before.is_folder and before.is_opaque >= now.is_opaque):
                self.fresh.add(path)
            if now is not before:
                changed.update(lineage(path))
        self.gone = [path for path in known if path not in self.all and self._goes_on(os.path.dirname(path))]
        changed.update(above for path in self.gone for above in lineage(os.path.dirname(path)))
        self.changed = {path: status for path, status in self.all.items() if path in changed}

    def _goes_on(self, folder: bytes) -> bool:
        return folder == TOP or (is_folder(self.all.get(folder)) and folder not in self.fresh)


def _size(*all: Entries) -> int:
    return sum(max(status.st_blocks * 512, BLOCK) for some in all for status in some.values())


def _capture(machine: Tree, joined: list[Tree], goes_on: bool, room: int, most: int) -> int:
    known: dict[bytes, _Seen] = {}
    if goes_on:
        with open(os.open(MANIFEST, os.O_RDONLY, dir_fd=machine.fd), "rb") as file:
            known = msgspec.msgpack.decode(file.read(), type=dict[bytes, _Seen])
    machine.clear(NEW)
    os.mkdir(NEW, 0o755, dir_fd=machine.fd)
    with machine.open(UPPER) as top, machine.open(NEW) as made:
        upper, target = Tree(top), Tree(made)
        found = _Difference(upper, known)
        earlier = [entries(layer) for layer in joined]
        require_room(size := _size(found.changed, *earlier) + BLOCK * len(found.gone), room, most)
        for layer, every in zip(joined, earlier, strict=True):
            _lay(layer, every, target, {path for path in every if is_folder(every[path]) and is_opaque(layer, path)})
            _finish_folders(layer, every, target)
        _lay(upper, found.changed, target, {path for path in found.fresh if found.seen[path].is_opaque})
        for path in found.gone:
            with target.folder_of(path) as folder:
                add_whiteout(folder, os.path.basename(path))
        _finish_folders(upper, found.changed, target)
    with open(os.open(MANIFEST, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600, dir_fd=machine.fd), "wb") as file:
        file.write(msgspec.msgpack.encode(found.seen))
    latest = max((status.st_ctime_ns for status in found.all.values()), default=0)
    time.sleep(min(max(latest + _TICK_NS - time.time_ns(), 0), _TICK_NS) / 1e9)  # so that each later change shows
    return size


def capture(folder: int, path: bytes, joined: list[bytes], goes_on: bool, room: int, most: int) -> int:
    """Makes the machine's `new`, and returns its size. With `goes_on`, it has only what differs from the last one."""
    users = Tree(folder)
    with contextlib.ExitStack() as stack:
        machine, *layers = (Tree(stack.enter_context(users.open(each))) for each in (path, *joined))
        try:
            return _capture(machine, layers, goes_on, room, most)
        except OSError as problem:
            if problem.errno == errno.ENAMETOOLONG:
                raise IntentcageError("its folders are nested too deeply to be copied") from None
            raise
