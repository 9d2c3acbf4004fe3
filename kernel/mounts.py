"""The descriptor-based mount calls: open_tree(2), fsmount(2), move_mount(2) and mount_setattr(2)."""

import os
import re
import struct
from typing import NamedTuple

from intentcage.kernel.files import closing
from intentcage.kernel.libc import AT_EMPTY_PATH, AT_RECURSIVE, checked, libc, syscall
from intentcage.kernel.namespaces import CLONE_FS, CLONE_NEWNS, unshare

RDONLY = 0x1
NOSUID = 0x2
NODEV = 0x4
NOEXEC = 0x8
HARMLESS = NOSUID | NODEV

SPARE_PROC = b"/run/intentcage/proc"  # in a daemon that cannot mount a /proc itself

_IDMAP = 0x100000
_MS_PRIVATE = 1 << 18
_MS_SLAVE = 1 << 19
_OPEN_TREE_CLONE = 1
_MOVE_MOUNT_BOTH_EMPTY_PATH = 0x4 | 0x40
_FSCONFIG_SET_FLAG, _FSCONFIG_SET_STRING, _FSCONFIG_CMD_CREATE = 0, 1, 6
_MNT_DETACH = 2
_UMOUNT_NOFOLLOW = 8


class Mount(NamedTuple):
    id: int
    parent: int
    root: bytes
    point: bytes
    kind: bytes
    options: list[bytes]


def clone(source: int, attributes: int, *, recursive: bool = True, following: bool = False) -> int:
    """A detached copy of the tree at `source`. Unmounting it never reaches the original.

    With `following`, what is mounted and unmounted in a shared original reaches the copy.
    """
    flags = _OPEN_TREE_CLONE | os.O_CLOEXEC | AT_EMPTY_PATH | (AT_RECURSIVE if recursive else 0)
    tree = syscall("open_tree", source, b"", flags)
    try:
        _setattr(tree, attributes, _MS_SLAVE if following else _MS_PRIVATE, 0, True)
    except OSError:
        os.close(tree)
        raise
    return tree


def _setattr(tree: int, attributes: int, propagation: int, user_namespace: int, recursive: bool) -> None:
    packed = struct.pack("QQQQ", attributes, 0, propagation, user_namespace)
    syscall("mount_setattr", tree, b"", AT_EMPTY_PATH | (AT_RECURSIVE if recursive else 0), packed, len(packed))


def restrict(tree: int, attributes: int, *, recursive: bool = True) -> None:
    _setattr(tree, attributes, _MS_PRIVATE, 0, recursive)


def idmap(tree: int, user_namespace: int) -> None:
    """Map a detached tree's ids. Where a mount inside it cannot be mapped, only the top one is."""
    try:
        _setattr(tree, _IDMAP, 0, user_namespace, True)
    except OSError:
        _setattr(tree, _IDMAP, 0, user_namespace, False)


def create(kind: str, attributes: int, **options: str | int | None) -> int:
    """A new, detached file system. An option of None is a flag."""
    context = syscall("fsopen", kind.encode(), 1)
    try:
        for key, value in {"source": kind, **options}.items():
            if value is None:
                syscall("fsconfig", context, _FSCONFIG_SET_FLAG, key.encode(), None, 0)
            else:
                syscall("fsconfig", context, _FSCONFIG_SET_STRING, key.encode(), str(value).encode(), 0)
        syscall("fsconfig", context, _FSCONFIG_CMD_CREATE, None, None, 0)
        return syscall("fsmount", context, 1, attributes)
    finally:
        os.close(context)


def attach(tree: int, point: int) -> None:
    syscall("move_mount", tree, b"", point, b"", _MOVE_MOUNT_BOTH_EMPTY_PATH)


def unmount(path: bytes, *, lazy: bool = False) -> None:
    """Unless lazy, this gives EBUSY while anything at all holds the mount."""
    if not path.strip(b"/"):
        # The kernel takes an unmount of the caller's root as a request to make the whole file system read-only.
        raise ValueError("the root is never unmounted")
    checked(libc.umount2(path, _UMOUNT_NOFOLLOW | (_MNT_DETACH if lazy else 0)))


def cover_root(tree: int) -> None:
    """In a mount namespace of the caller's own, put a detached tree on top of the root, and go there."""
    root = os.open("/", os.O_PATH)
    try:
        restrict(root, 0)
        attach(tree, root)
    finally:
        os.close(root)
    os.fchdir(tree)


def pivot_here() -> None:
    """Make the working folder the root, and drop every other mount. See NOTES in pivot_root(2)."""
    syscall("pivot_root", b".", b".")
    unmount(b".", lazy=True)
    os.chdir("/")


def proc_for_helpers() -> int:
    """It shows only the processes that its reader may trace."""
    return create("proc", HARMLESS | NOEXEC, subset="pid", hidepid="ptraceable")


def enter_empty_root() -> None:
    """The caller's whole tree becomes a small tmpfs, with a /proc of the processes that it may trace."""
    unshare(CLONE_NEWNS)
    try:
        proc = proc_for_helpers()
    except PermissionError:  # the PID namespace is the host's
        with closing(os.open(SPARE_PROC, os.O_PATH)) as spare:
            proc = clone(spare, 0)
    root = create("tmpfs", NOSUID | NODEV | NOEXEC, size="64k", mode="1777")
    cover_root(root)
    os.mkdir("proc")
    point = os.open("proc", os.O_PATH)
    attach(proc, point)
    for fd in (proc, root, point):
        os.close(fd)
    pivot_here()


def parse_mountinfo(text: bytes) -> list[Mount]:
    def unescape(field: bytes) -> bytes:
        return re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), field)

    found = []
    for line in text.split(b"\n")[:-1]:
        fields = line.split(b" ")
        kind = fields[fields.index(b"-", 6) + 1]
        root = unescape(fields[3])
        point = unescape(fields[4])
        found.append(Mount(int(fields[0]), int(fields[1]), root, point, kind, fields[-1].split(b",")))
    return found


def own_mounts() -> list[Mount]:
    with open("/proc/thread-self/mountinfo", "rb") as table:
        return parse_mountinfo(table.read())


def cover_with_tmpfs() -> int:
    """Move this thread to a new mount namespace, with an empty tmpfs over its root. Returns that tmpfs."""
    unshare(CLONE_NEWNS)
    root = create("tmpfs", NOSUID | NODEV | NOEXEC, mode="755")
    cover_root(root)
    return root


def empty_namespace() -> int:
    """It is cheap to copy. The calling thread stays in it."""
    unshare(CLONE_FS)
    proc = os.open("/proc/thread-self", os.O_PATH)
    try:
        os.close(cover_with_tmpfs())
        pivot_here()
        return os.open("ns/mnt", os.O_RDONLY, dir_fd=proc)
    finally:
        os.close(proc)


def attach_at(tree: int, path: str) -> None:
    os.mkdir(path)
    with closing(os.open(path, os.O_PATH)) as point:
        attach(tree, point)
