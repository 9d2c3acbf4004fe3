"""Mounts whose end the kernel can confirm: a lease's own clones, and the views that commands get of leased trees."""

import contextlib
import os
import stat
from collections.abc import Iterator
from typing import BinaryIO

from intentcage.daemon.linux.tree.layout import make_way
from intentcage.kernel import inodes, mounts, namespaces
from intentcage.kernel.channel import close_each
from intentcage.kernel.mounts import cover_with_tmpfs

_REMOVED = b" (deleted)"
_OVER_THE_ROOT = b"/.."  # unlike `/`, it leads into what is mounted there


@contextlib.contextmanager
def _inside(namespace: int, root: int | None = None) -> Iterator[int]:
    """Gives this thread's folder in the host's /proc, which has no name in there."""
    proc = os.open("/proc/thread-self", os.O_PATH)
    try:
        with namespaces.visiting(namespace):
            if root is not None:
                os.fchdir(root)
                os.chroot(".")
            yield proc
    finally:
        os.close(proc)


def _mounted(proc: int) -> list[mounts.Mount]:
    with open(os.open("mountinfo", os.O_RDONLY, dir_fd=proc), "rb", buffering=0) as file:
        return mounts.parse_mountinfo(file.read())


class Attached:
    """A tree in some mount namespace. All methods run in a thread of their own."""

    def __init__(self, namespace: int, path: bytes, tree: int, proc: int) -> None:
        self.namespace = namespace
        self.path = path
        self._beneath: int | None = None  # for a machine's whole tree, the root that it covers
        self.mount_ids = {inodes.mount_id(tree)}
        mounted = _mounted(proc)
        while more := {mount.id for mount in mounted if mount.parent in self.mount_ids} - self.mount_ids:
            self.mount_ids |= more

    @classmethod
    def alone(cls, tree: int, path: bytes, empty: int) -> "Attached":
        """In a new namespace, until `close`. There it has `path`, so /proc/PID/fd reads as that."""
        with _inside(empty) as proc, contextlib.ExitStack() as stack:
            stack.callback(os.close, root := cover_with_tmpfs())
            os.chroot(".")
            stack.callback(os.close, point := make_way(root, path, folder=stat.S_ISDIR(os.fstat(tree).st_mode)))
            mounts.attach(tree, point)
            attached = cls(-1, path, tree, proc)  # first, so that its failure leaks no namespace
            attached.namespace = os.open("ns/mnt", os.O_RDONLY, dir_fd=proc)
            attached._beneath = os.dup(root) if path == b"/" else None
            return attached

    def close(self) -> None:
        """For one that is `alone`."""
        close_each([fd for fd in (self._beneath, self.namespace) if fd is not None])

    @classmethod
    def within(cls, tree: int, path: bytes, namespace: int, owner: tuple[int, int]) -> "Attached":
        """In a fresh home, the mount point is made here."""
        with _inside(namespace) as proc, contextlib.ExitStack() as stack:
            stack.callback(os.close, root := os.open("/", os.O_PATH))
            is_folder = stat.S_ISDIR(os.fstat(tree).st_mode)
            stack.callback(os.close, point := make_way(root, path, folder=is_folder, owner=owner))
            mounts.attach(tree, point)
            return cls(namespace, path, tree, proc)

    def seal(self) -> bool:
        """Unmount it. The kernel agrees only if no descriptor, mapping, message or working folder holds any of it."""
        with _inside(self.namespace, self._beneath) as proc:
            while self.mount_ids:
                left = [mount for mount in _mounted(proc) if mount.id in self.mount_ids]
                self.mount_ids = {mount.id for mount in left}
                parents = {mount.parent for mount in left}
                for mount in left:
                    with contextlib.suppress(OSError):  # it is busy, or another of them covers it
                        point = _OVER_THE_ROOT if mount.point == b"/" else mount.point
                        if mount.id not in parents and _mount_at(point) == mount.id:
                            mounts.unmount(point)
                            self.mount_ids.remove(mount.id)
                if left and len(self.mount_ids) == len(left):
                    return False
        return True

    def is_mapped_by(self, thread: int, *, removed: bool = False) -> bool:
        """/proc/PID/maps names no mount, but its paths start at the reader's root if they lie beneath that.

        So we read it from outside and from a root in this tree. Only the paths of files in this tree differ.
        With `removed`, only files that have lost their name count.
        """
        with contextlib.suppress(OSError), open(f"/proc/{thread}/maps", "rb", buffering=0) as file:
            outside = _mapped_paths(file.read())
            if not (outside := {key: path for key, path in outside.items() if not removed or path.endswith(_REMOVED)}):
                return False
            if self._beneath is not None:
                return bool(self.mount_ids) and self._whole_is_mapped(file, outside)
            with _inside(self.namespace) as proc:
                points = [mount.point for mount in _mounted(proc) if mount.id in self.mount_ids]
                if not points:
                    return False
                top = min(points, key=len)
                os.chroot(root := top if os.path.isdir(top) else os.path.dirname(top))
                file.seek(0)
                inside = _mapped_paths(file.read())
            root, top = (path.replace(b"\n", rb"\012") for path in (root, top))
            return any(path.startswith(top) and path == root + inside.get(key, b"?") for key, path in outside.items())
        return False

    def _whole_is_mapped(self, file: BinaryIO, outside: dict[tuple[bytes, bytes], bytes]) -> bool:
        """From this tree's root all paths read the same, so each of its top folders is tried."""
        for top in {path.split(b"/")[1] for path in outside.values() if path.startswith(b"/")}:
            with contextlib.suppress(FileNotFoundError), _inside(self.namespace, self._beneath):
                if stat.S_ISREG(os.lstat(inner := _OVER_THE_ROOT + b"/" + top).st_mode):
                    return True  # it cannot be told through which mount a file in the root was opened
                os.chroot(inner)
                file.seek(0)
                if any(outside.get(key) == b"/" + top + path for key, path in _mapped_paths(file.read()).items()):
                    return True
        return False

    def drop_if_dead(self) -> bool:
        """Unmount it whoever holds it, if it leads nowhere: it is one file, or a folder that has been removed."""
        with _inside(self.namespace):
            status = os.lstat(self.path)
            if (stat.S_ISDIR(status.st_mode) and status.st_nlink) or _mount_at(self.path) not in self.mount_ids:
                return False
            mounts.unmount(self.path, lazy=True)
        self.mount_ids = set()
        return True


def _mapped_paths(maps: bytes) -> dict[tuple[bytes, bytes], bytes]:
    """By address and inode."""
    lines = (line.split(None, 5) for line in maps.split(b"\n"))
    return {(fields[0], fields[4]): fields[5] for fields in lines if fields[5:]}


def _mount_at(path: bytes) -> int:
    fd = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    try:
        return inodes.mount_id(fd)
    finally:
        os.close(fd)
