"""Redirects files under a `discard` forbid, such as Python's bytecode, from the host to the sandbox's cache.

These substitutes are stored beneath `Places.substitutes`. `stat` and directory listings are not trapped, so they do not
show them. native/reads.c implements the same lookup for reads.
"""

import contextlib
import errno
import os
import re
import stat
import time

from intentcage.broker import permit, resolve
from intentcage.broker.call import At, Inject, TrappedCall
from intentcage.broker.guards import private
from intentcage.broker.guards.files import content_of, status_of
from intentcage.kernel import files, processes
from intentcage.kernel.libc import AT_FDCWD, error
from intentcage.policy.leases import Subject
from intentcage.policy.patterns import split
from intentcage.policy.rules import Access

_BYTECODE = re.compile(rb"(.*)/__pycache__/([^/.]*)\.[^/]*", re.DOTALL)
_INSTALLED = re.compile(rb"/(?:site|dist)-packages/")
_KEPT = os.O_ACCMODE | os.O_APPEND | os.O_TRUNC
_CHANGING = os.O_ACCMODE | os.O_CREAT | os.O_TRUNC


def _path_of(call: TrappedCall, at: At) -> bytes | None:
    """The resolved host path, if it can have a substitute. Its parent folder need not exist."""
    if not call.command.sees_substitutes or not call.sandbox.policy.discarded or at.path.endswith(b"/"):
        return None
    try:
        try:
            entry = resolve.entry(call, at)
            path = entry.path
        except FileNotFoundError:
            head, name = os.path.split(at.path)
            if (entry := resolve.entry(call, At(at.folder, head))).name != b"__pycache__":
                return None
            path = entry.path + b"/" + name
    except OSError:  # the handler hits the same error, and returns the kernel's errno
        return None
    return path if call.sandbox.policy.can_substitute(path) and not permit.is_private(call, entry.folder) else None


def _status(call: TrappedCall, path: bytes) -> os.stat_result | None:
    with contextlib.suppress(OSError):
        return status_of(call.command.root, path)
    return None


def _source(call: TrappedCall, path: bytes) -> os.stat_result | None:
    named = _BYTECODE.fullmatch(path)
    return _status(call, b"%s/%s.py" % named.groups()) if named else None


def _is_kept_from_the_host(call: TrappedCall, path: bytes, on_host: os.stat_result | None) -> bool:
    subject = Subject.FILE if on_host else Subject.NEW
    forbids = call.sandbox.policy.forbidding(Access.WRITE, path, subject, call.made)
    if (
        not forbids
        or not all(each.discard and not each.read for each in forbids)
        or (on_host and not stat.S_ISREG(on_host.st_mode))
    ):
        return False
    return not permit.judge(call, Access.WRITE, path, subject).allowed


def _is_an_installers(call: TrappedCall, path: bytes) -> bool:
    """Whether this is bytecode for an installed source file that changed after the caller started.

    pip compiles what it has just unpacked. It tolerates a denial, but not a file that `stat` cannot see.
    """
    if not _INSTALLED.search(path) or not (source := _source(call, path)):
        return False
    started = int(processes.stat_fields(call.thread)[19]) / os.sysconf("SC_CLK_TCK")
    return time.time() - source.st_ctime < time.clock_gettime(time.CLOCK_BOOTTIME) - started - 0.02


def _location(call: TrappedCall, path: bytes) -> bytes:
    """The substitute's path. It includes the source folder's inode number, since a rename can replace that folder."""
    folder, name = os.path.split(path)
    status = _status(call, folder.removesuffix(b"/__pycache__"))
    return b"%s%s/%d/%s" % (call.sandbox.policy.places.substitutes, folder, status.st_ino if status else 0, name)


def _folder(call: TrappedCall, path: bytes) -> int:
    """Opens the substitute's folder, creating it if needed. Follows no symlink, since commands can write the cache."""
    folder = os.path.dirname(_location(call, path))
    names = split(folder)
    for there in range(len(names), 0, -1):
        with contextlib.suppress(FileNotFoundError):
            fd = call.own(files.pin_beneath(call.command.root, b"/".join(names[:there])))
            break
    else:
        raise error(errno.ENOENT)
    if not permit.is_private(call, resolve.describe(call, fd)):
        raise error(errno.EACCES)
    call.confirm()
    os.umask(0o077)
    for name in names[there:]:
        os.mkdir(name, dir_fd=fd)
        fd = call.own(files.pin_beneath(fd, name))
    return fd


def _pin(call: TrappedCall, path: bytes) -> resolve.Pinned | None:
    with contextlib.suppress(OSError):
        substitute = _location(call, path)
        found = resolve.describe(call, call.own(files.pin_beneath(call.command.root, substitute[1:], os.O_NOFOLLOW)))
        if stat.S_ISREG(found.stat.st_mode) and permit.is_private(call, found):
            return found
    return None


def _current(call: TrappedCall, path: bytes, on_host: os.stat_result | None) -> resolve.Pinned | None:
    """The substitute, unless the source or the host's file has changed since it was written.

    It must expire by itself: listings do not show it, so no clean-up would remove it.
    """
    found = _pin(call, path)
    changes = [each.st_ctime_ns for each in (on_host, _source(call, path)) if each]
    return found if found and found.stat.st_mtime_ns >= max(changes, default=0) else None


def _plain_content(call: TrappedCall, path: bytes) -> bytes | None:
    """None for a file that is too large, or whose label a substitute would not carry."""
    pinned = call.own(files.pin_beneath(call.command.root, path[1:], os.O_NOFOLLOW))
    return None if private.is_marked(files.own_path(pinned)) else content_of(call.sandbox.own_fds, pinned)


def _create(call: TrappedCall, path: bytes, content: bytes, flags: int, mode: int) -> int:
    folder = _folder(call, path)
    name = os.path.basename(path)
    with contextlib.suppress(FileNotFoundError):
        os.unlink(name, dir_fd=folder)
    fd = call.own(os.open(name, flags & _KEPT | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder))
    if content:
        with open(files.own_path(fd), "wb") as file:
            file.write(content)
    os.chmod(files.own_path(fd), mode & 0o777)
    return fd


def open_(call: TrappedCall, at: At, flags: int, mode: int) -> Inject | None:
    if flags & os.O_DIRECTORY or not (path := _path_of(call, at)):
        return None
    on_host = _status(call, path)
    exclusive = flags & os.O_CREAT and flags & os.O_EXCL
    if (exclusive and on_host) or not _is_kept_from_the_host(call, path, on_host):
        return None
    # cp makes its copy of bytecode with O_EXCL, since stat has shown it none.
    if not (exclusive and _BYTECODE.fullmatch(path)) and (found := _current(call, path, on_host)):
        if exclusive:
            raise error(errno.EEXIST)
        call.confirm()
        return Inject(call.own(os.open(b"%d" % found.fd, flags & _KEPT, dir_fd=call.sandbox.own_fds)), flags)
    if not flags & (_CHANGING if on_host else os.O_CREAT) or _is_an_installers(call, path):
        return None
    if (start := b"" if flags & os.O_TRUNC or not on_host else _plain_content(call, path)) is None:
        return None
    return Inject(_create(call, path, start, flags, on_host.st_mode if on_host else mode & ~call.umask()), flags)


def existing(call: TrappedCall, at: At) -> At:
    """Redirects a call that changes or removes a file to its substitute, if the host has no such file."""
    if (path := _path_of(call, at)) and not _status(call, path) and (found := _pin(call, path)):
        return At(AT_FDCWD, found.path)
    return at


def destination(call: TrappedCall, at: At) -> At:
    """Redirects a rename's destination to its substitute, if a `discard` forbid keeps it from the host."""
    if (path := _path_of(call, at)) and _is_kept_from_the_host(call, path, _status(call, path)):
        _folder(call, path)
        return At(AT_FDCWD, _location(call, path))
    return at


def content_to_keep(call: TrappedCall, old: resolve.Entry, new: resolve.Entry) -> bytes | None:
    """For a rename of a host's file, such as a temporary one: its content, if the new name is to have a substitute."""
    if not call.command.sees_substitutes or not call.sandbox.policy.can_substitute(new.path):
        return None
    if call.sandbox.policy.forbidding(Access.WRITE, old.path) or not _is_kept_from_the_host(
        call, new.path, new.lstat()
    ):
        return None
    return _plain_content(call, old.path)


def keep(call: TrappedCall, path: bytes, content: bytes, mode: int) -> None:
    _create(call, path, content, os.O_WRONLY, mode)


def needs_no_folder(call: TrappedCall, entry: resolve.Entry) -> bool:
    """Whether to fake an unleased mkdir of `__pycache__`. Python writes no bytecode if that mkdir fails."""
    return (
        entry.name == b"__pycache__"
        and call.command.sees_substitutes
        and call.sandbox.policy.can_substitute(entry.path + b"/a.pyc")
        and not permit.is_private(call, entry.folder)
        and not permit.judge(call, Access.WRITE, entry.path, Subject.NEW | Subject.FOLDER).allowed
    )
