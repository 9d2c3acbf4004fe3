"""A short way through the commonest trapped call: an openat that reads a regular file which the floor allows.

It decides by the same real path as `opens` does, in fewer steps of Python. All that is unusual is left to `opens`.
"""

import errno
import os
import re
import stat

from intentcage.broker.call import as_int
from intentcage.broker.guards import private
from intentcage.broker.messages import RUN
from intentcage.broker.state import BrokerState, TrappedCommand
from intentcage.kernel.arch import O_LARGEFILE
from intentcage.kernel.files import (
    OPENAT2_REGULAR,
    PATH_MAX,
    RESOLVE_BENEATH,
    RESOLVE_IN_ROOT,
    RESOLVE_NO_MAGICLINKS,
    RESOLVE_NO_SYMLINKS,
    try_openat2,
)
from intentcage.kernel.libc import AT_FDCWD

_UNUSUAL = 0xFFFFFFFF & ~(os.O_CLOEXEC | os.O_NOCTTY | os.O_NONBLOCK | os.O_NOFOLLOW | O_LARGEFILE)
_KEPT = os.O_NONBLOCK | os.O_NOFOLLOW
_ROUNDABOUT = re.compile(rb"/\.{0,2}/").search


def _open_regular(sandbox: BrokerState, base: int, path: bytes, flags: int, scope: int) -> int:
    """For kernels with no OPENAT2_REGULAR. As `try_openat2`."""
    pin = try_openat2(base, path, os.O_PATH | flags & os.O_NOFOLLOW, scope)
    if pin < 0:
        return pin
    try:
        if not stat.S_ISREG(os.fstat(pin).st_mode):
            return -errno.EINVAL
        return os.open(b"%d" % pin, flags & os.O_NONBLOCK, dir_fd=sandbox.own_fds)
    finally:
        os.close(pin)


def _real_path(command: TrappedCommand, fd: int) -> bytes | None:
    """Where the floor lets it be read: its path, or nothing for a file of the sandbox's own."""
    sandbox = command.sandbox
    device = os.fstat(fd).st_dev
    if device in command.private_devices:
        return b""
    path = os.readlink(b"%d" % fd, dir_fd=sandbox.own_fds)
    if sandbox.policy.places.is_in_cache(path):
        return b""
    known = device != command.proc_device and not path.endswith(b" (deleted)")
    return path if known and sandbox.policy.floor_reads(path) else None


def answered(command: TrappedCommand, notification: tuple[int, ...]) -> bool:
    """Needs the sandbox's lock. If this returns False, the command has seen nothing."""
    call, thread, _, folder, address, flags, _, _, _ = notification
    if flags & _UNUSUAL:
        return False
    sandbox = command.sandbox
    start = -1
    opened = -1
    try:
        path = sandbox.memory.string(thread, address, PATH_MAX)
        if path[:1] == b"/":
            base = command.root
            scope = RESOLVE_IN_ROOT
            if path.startswith(command.linked_to_usr):
                path = b"/usr" + path
        else:
            if (folder := as_int(folder)) == AT_FDCWD:
                start = os.open(b"/proc/%d/cwd" % thread, os.O_PATH)
            else:
                start = command.descriptors.copy(thread, folder)
            base = start
            scope = RESOLVE_BENEATH
        for links in (RESOLVE_NO_SYMLINKS, RESOLVE_NO_MAGICLINKS):
            if sandbox.opens_only_regular:
                opened = try_openat2(base, path, flags & _KEPT | OPENAT2_REGULAR, scope | links)
            else:
                opened = _open_regular(sandbox, base, path, flags, scope | links)
            if opened != -errno.ELOOP:
                break
        plain = links == RESOLVE_NO_SYMLINKS
        if opened < 0:
            if opened != -errno.ENOENT or not plain or sandbox.may_lease_outside or path.startswith(RUN):
                return False
            above = os.readlink(b"%d" % start, dir_fd=sandbox.own_fds) if start >= 0 else b"/"
            if sandbox.policy.can_substitute(os.path.normpath(os.path.join(above, path))):
                return False
            command.listener.answer(call, 0, errno.ENOENT)
            if start < 0 and not sandbox.policy.floor_reads(path):
                command.note_absent(path)
            return True
        # An absolute path that the kernel walked with no link, `.` or `..` in it is the real one.
        if not (plain and start < 0 and not _ROUNDABOUT(path) and sandbox.policy.floor_reads(path)):
            if (real := _real_path(command, opened)) is None:
                return False
            path = real
        places = sandbox.policy.places
        if path.startswith((places.top, *places.git)):
            if private.is_marked(opened) or sandbox.policy.can_substitute(path):
                return False
            command.last_read = path
        command.listener.inject(call, opened, flags, answer=True)  # this fails if the pid was no longer the caller's
        return True
    except OSError:
        return False
    finally:
        if opened >= 0:
            os.close(opened)
        if start >= 0:
            os.close(start)
