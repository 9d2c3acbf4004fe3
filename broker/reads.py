"""A short way through the commonest trapped call: an openat that reads a regular file which the floor allows.

It decides by the same pinned path as `opens` does, in fewer steps of Python. All that is unusual is left to `opens`.
"""

import errno
import os
import stat

from intentcage.broker.messages import RUN
from intentcage.broker.state import Command
from intentcage.kernel.arch import O_LARGEFILE
from intentcage.kernel.files import (
    PATH_MAX,
    RESOLVE_BENEATH,
    RESOLVE_IN_ROOT,
    RESOLVE_NO_MAGICLINKS,
    RESOLVE_NO_SYMLINKS,
    try_openat2,
)
from intentcage.kernel.libc import AT_FDCWD

_UNUSUAL = 0xFFFFFFFF & ~(os.O_CLOEXEC | os.O_NOCTTY | os.O_NONBLOCK | os.O_NOFOLLOW | O_LARGEFILE)
_CWD = AT_FDCWD & 0xFFFFFFFF


def answered(command: Command, notification: tuple[int, ...]) -> bool:
    """Needs the sandbox's lock. If this returns False, it has done nothing."""
    call, thread, _, folder, address, flags = notification[:6]
    if flags & _UNUSUAL:
        return False
    sandbox, start, pin, opened = command.sandbox, -1, -1, -1
    try:
        path = sandbox.memory.string(thread, address, PATH_MAX)
        pinning = os.O_PATH | flags & os.O_NOFOLLOW
        if path[:1] == b"/":
            base, scope = command.root, RESOLVE_IN_ROOT
            if path.startswith(command.linked_to_usr):
                path = b"/usr" + path
        else:
            link = b"cwd" if folder & 0xFFFFFFFF == _CWD else b"fd/%d" % (folder & 0xFFFFFFFF)
            base = start = os.open(b"/proc/%d/%s" % (thread, link), os.O_PATH)
            scope = RESOLVE_BENEATH
        pin = try_openat2(base, path, pinning, scope | RESOLVE_NO_SYMLINKS)
        if pin == -errno.ENOENT and not sandbox.may_lease_outside and not path.startswith(RUN):
            command.listener.answer(call, error=errno.ENOENT)
            if start < 0:
                sandbox.note_absent(path)
            return True
        if pin == -errno.ELOOP:
            pin = try_openat2(base, path, pinning, scope | RESOLVE_NO_MAGICLINKS)
        if pin < 0:
            return False
        name, status = b"%d" % pin, os.fstat(pin)
        if not stat.S_ISREG(status.st_mode) or status.st_dev == command.proc_device:
            return False
        if status.st_dev not in command.private_devices:
            path = os.readlink(name, dir_fd=sandbox.own_fds)
            if path.endswith(b" (deleted)") or not sandbox.policy.floor_reads(path):
                return False
            if path.startswith(sandbox.policy.places.workspace):
                command.last_read = path
        opened = os.open(name, flags & os.O_NONBLOCK, dir_fd=sandbox.own_fds)
        command.listener.inject(call, opened, flags, answer=True)  # this fails if the pid was no longer the caller's
        return True
    except OSError:
        return False
    finally:
        for fd in (start, pin, opened):
            if fd >= 0:
                os.close(fd)
