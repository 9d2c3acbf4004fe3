"""Resolves a path as the command sees it, and pins what it leads to: path_resolution(7)."""

import errno
import os
import re
import stat
from typing import NamedTuple

from intentcage.broker.call import At, TrappedCall
from intentcage.kernel import files, inodes
from intentcage.kernel.files import (
    RESOLVE_BENEATH,
    RESOLVE_IN_ROOT,
    RESOLVE_NO_MAGICLINKS,
    RESOLVE_NO_SYMLINKS,
    RESOLVE_NO_XDEV,
    openat2,
)
from intentcage.kernel.libc import AT_FDCWD, error
from intentcage.policy.patterns import split

PROCESS_FILE = re.compile(rb"/proc/(\d+)(?:/task/\d+)?(?:/(.*))?", re.DOTALL)

_DELETED = b" (deleted)"
_SCOPED = RESOLVE_BENEATH | RESOLVE_IN_ROOT


class Pinned(NamedTuple):
    fd: int
    path: bytes  # absolute and free of links; for a pipe, a socket and the like, not a path at all
    stat: os.stat_result
    deleted: bool


class Entry(NamedTuple):
    """A name in a folder. It may not exist."""

    folder: Pinned
    name: bytes
    spelt: bytes  # with its trailing slashes, which the kernel must see
    path: bytes
    climbed: bool = False  # the command's path began with `..`

    @property
    def ordinary(self) -> bool:
        return self.name not in (b"", b".", b"..")

    def lstat(self) -> os.stat_result | None:
        try:
            return os.stat(self.name, dir_fd=self.folder.fd, follow_symlinks=False)
        except FileNotFoundError:
            return None


def describe(call: TrappedCall, fd: int) -> Pinned:
    """Ask the kernel where a pinned object lies. Nothing that the command spelt enters a decision."""
    status = os.fstat(fd)
    try:
        path = os.readlink(b"%d" % fd, dir_fd=call.sandbox.own_fds)
    except OSError:  # longer than PATH_MAX, which matters only where rules apply
        if status.st_dev not in call.command.private_devices:
            raise
        return Pinned(fd, b"/tmp/...", status, False)
    if path.endswith(_DELETED) and not _lies_at(call, path, status):
        return Pinned(fd, path.removesuffix(_DELETED), status, True)
    return Pinned(fd, path, status, False)


def _lies_at(call: TrappedCall, path: bytes, status: os.stat_result) -> bool:
    try:
        return os.path.samestat(
            status, os.fstat(call.own(files.pin_beneath(call.command.root, path[1:], os.O_NOFOLLOW)))
        )
    except OSError:
        return False


def start_of(call: TrappedCall, folder: int) -> int:
    """Where a relative path starts."""
    if folder not in call.starts:
        if folder == AT_FDCWD:
            call.starts[folder] = call.own(os.open(b"/proc/%d/cwd" % call.thread, os.O_PATH))
        else:
            call.starts[folder] = call.descriptor(folder)
    return call.starts[folder]


def find(call: TrappedCall, at: At, *, follow: bool = True, resolve: int = 0) -> Pinned:
    if not at.path:
        raise error(errno.ENOENT)
    absolute = at.path[0] == 0x2F
    start = call.command.root if absolute and not resolve & _SCOPED else start_of(call, at.folder)
    if not resolve:
        # The kernel can walk most paths in one step. It cannot when one leaves its start or passes /proc/self, which
        # does not exist for us, or another link in /proc, which we may follow where the command may not.
        flags = os.O_PATH if follow else os.O_PATH | os.O_NOFOLLOW
        scope = RESOLVE_IN_ROOT if absolute else RESOLVE_BENEATH
        for links in (RESOLVE_NO_SYMLINKS, RESOLVE_NO_MAGICLINKS):
            try:
                return describe(call, call.own(openat2(start, at.path, flags, scope | links)))
            except OSError as problem:
                if problem.errno in (errno.EXDEV, errno.EAGAIN, errno.EACCES):
                    break
                if problem.errno != errno.ELOOP and links == RESOLVE_NO_SYMLINKS:
                    raise
    return describe(call, _Walk(call, start, resolve).run(at.path, follow))


def entry(call: TrappedCall, at: At, resolve: int = 0) -> Entry:
    if not at.path:
        raise error(errno.ENOENT)
    head, slash, name = at.path.rstrip(b"/").rpartition(b"/")
    head = head + slash if name else b"/"
    folder = find(call, At(at.folder, head or b"."), resolve=resolve)
    if folder.deleted and name not in (b".", b".."):
        raise error(errno.ENOENT)
    return Entry(folder, name, at.path[len(head) :] or b".", folder.path.rstrip(b"/") + b"/" + name, head[:3] == b"../")


def destination(call: TrappedCall, at: At, resolve: int) -> Entry:
    """The entry that creating `at` would make: a dangling link is followed."""
    for _ in range(files.MAX_SYMLINKS):
        found = entry(call, at, resolve)
        if found.spelt != found.name:
            raise error(errno.EISDIR)
        try:
            target = os.readlink(found.name, dir_fd=found.folder.fd)
        except OSError:
            return found
        at = At(at.folder, os.path.join(at.path.removesuffix(found.name), target))
    raise error(errno.ELOOP)


def is_own_process(call: TrappedCall, pid: bytes) -> bool:
    """Whether a pid of the sandbox belongs to the calling command, which alone has its mount namespace."""
    try:
        return os.stat(b"proc/%s/ns/mnt" % pid, dir_fd=call.command.root).st_ino == call.command.mount_namespace
    except OSError:
        return False


class OtherCommand(Exception):
    """The path leads through a link in /proc that belongs to a process of another command."""

    def __init__(self, path: bytes) -> None:
        self.path = path


class Missing(FileNotFoundError):
    """`path` is where the symbolic links and `..` on the way have led."""

    def __init__(self, path: bytes) -> None:
        super().__init__(errno.ENOENT, os.strerror(errno.ENOENT))
        self.path = path


class _Walk:
    """One name at a time, with the flags of openat2(2)."""

    def __init__(self, call: TrappedCall, start: int, resolve: int) -> None:
        self._call = call
        self._resolve = resolve
        self._root = start if resolve & _SCOPED else call.command.root
        self._here = start
        self._owned = -1
        self._mount = inodes.mount_id(start) if resolve & RESOLVE_NO_XDEV else None

    def run(self, path: bytes, follow: bool) -> int:
        try:
            self._walk(path, follow)
            return self._call.own(os.dup(self._here))
        finally:
            self._move(-1)

    def _move(self, fd: int) -> None:
        if self._owned >= 0:
            os.close(self._owned)
        self._here = self._owned = fd
        if fd >= 0 and self._mount is not None and inodes.mount_id(fd) != self._mount:
            raise error(errno.EXDEV)

    def _names(self, path: bytes) -> list[bytes]:
        """The names to come, last first. An empty one stands for a trailing slash."""
        if path.startswith(b"/"):
            if self._resolve & RESOLVE_BENEATH:
                raise error(errno.EXDEV)
            self._move(os.dup(self._root))
        return ([b""] if path.endswith(b"/") else []) + split(path)[::-1]

    def _at_root(self) -> bool:
        same = os.path.samestat(os.fstat(self._here), os.fstat(self._root))
        return same and inodes.mount_id(self._here) == inodes.mount_id(self._root)

    def _walk(self, path: bytes, follow: bool) -> None:
        names = self._names(path)
        links = 0
        while names:
            name = names.pop()
            here = os.fstat(self._here)
            if not stat.S_ISDIR(here.st_mode):
                raise error(errno.ENOTDIR)
            if not name:
                continue
            if name == b".." and self._at_root():
                if self._resolve & RESOLVE_BENEATH:
                    raise error(errno.EXDEV)
                continue
            in_proc = here.st_dev == self._call.command.proc_device
            if in_proc and self._own_descriptor(name, names, follow):
                continue
            try:
                target = self._link(name, in_proc) if names or follow else None
                if target is None:
                    self._move(os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=self._here))
                    continue
            except FileNotFoundError:
                folder = describe(self._call, self._here).path
                raise Missing(os.path.normpath(os.path.join(folder, name, *reversed(names)))) from None
            links += 1
            if links > files.MAX_SYMLINKS or self._resolve & RESOLVE_NO_SYMLINKS:
                raise error(errno.ELOOP)
            names += self._names(target)

    def _process(self) -> re.Match[bytes] | None:
        return PROCESS_FILE.fullmatch(describe(self._call, self._here).path)

    def _own_descriptor(self, name: bytes, names: list[bytes], follow: bool) -> bool:
        """Go through the caller's own /proc/PID/fd/N, a folder that is closed to us if the caller is not dumpable."""
        if name != b"fd" or self._resolve or not names or not names[-1].isdigit() or not (follow or names[1:]):
            return False
        process = self._process()
        if not process or os.access(name, os.X_OK, dir_fd=self._here) or process[1] != self._call.status(b"NStgid")[-1]:
            return False
        try:
            self._move(os.dup(self._call.descriptor(min(int(names.pop()), 2**31 - 1))))
        except OSError:
            raise error(errno.ENOENT) from None
        return True

    def _link(self, name: bytes, in_proc: bool) -> bytes | None:
        """What a link says, or None if it is none. A magic link is followed here, and then says nothing."""
        process = self._process() if in_proc else None
        if in_proc and not process and name in (b"self", b"thread-self"):
            group = self._call.status(b"NStgid")[-1]
            return group if name == b"self" else b"%s/task/%s" % (group, self._call.status(b"NSpid")[-1])
        if not stat.S_ISLNK(os.stat(name, dir_fd=self._here, follow_symlinks=False).st_mode):
            return None
        if not process:
            return os.readlink(name, dir_fd=self._here)
        if self._resolve:
            raise error(errno.ELOOP if self._resolve & (RESOLVE_NO_MAGICLINKS | RESOLVE_NO_SYMLINKS) else errno.EXDEV)
        if not is_own_process(self._call, process[1]):
            raise OtherCommand(process[0] + b"/" + name)
        self._move(os.open(name, os.O_PATH, dir_fd=self._here))
        return b""
