"""Serves checked content from a memfd, so that the reader never sees what the host writes to the file later."""

import os
import re
import stat

from intentcage.broker.call import CONTINUE, Answer, Inject, TrappedCall, as_int
from intentcage.broker.guards import files
from intentcage.broker.resolve import Pinned
from intentcage.broker.traps import COPY_NUMBER
from intentcage.kernel.files import own_path, read_small
from intentcage.kernel.inodes import raw_status

# GNU coreutils skip a file whose descriptor has a different inode than its path. So they get the copy as descriptor
# COPY_NUMBER, on which `fstat` is trapped. Other programs get the lowest free descriptor, as open(2) promises.
_COMPARING = (b"cp\n", b"install\n", b"mv\n")
_MOST_REMEMBERED = 256


def _takes_the_trapped_number(call: TrappedCall) -> bool:
    process = b"/proc/%d/" % call.thread
    if read_small(process + b"comm") not in _COMPARING or os.path.lexists(process + b"fd/%d" % COPY_NUMBER):
        return False
    limit = re.search(rb"Max open files +(\d+)", read_small(process + b"limits"))
    return limit is not None and int(limit[1]) > COPY_NUMBER


def copy(call: TrappedCall, found: Pinned, content: bytes, flags: int) -> Inject:
    """A read-only memfd with `content`, and with the original file's mode and times."""
    ours = call.own(files.in_memory(content))
    theirs = call.own(os.open(b"%d" % ours, flags & os.O_NONBLOCK, dir_fd=call.sandbox.own_fds))
    files.copy_times(found.stat, ours)
    os.chmod(own_path(ours), found.stat.st_mode & 0o777 | stat.S_IRUSR)
    if not _takes_the_trapped_number(call):
        return Inject(theirs, flags)
    copied = call.command.copied
    copied.pop(call.thread, None)
    copied[call.thread] = os.fstat(ours).st_ino, raw_status(found.fd, call.sandbox.setup.inside)
    if len(copied) > _MOST_REMEMBERED:
        del copied[next(iter(copied))]
    return Inject(theirs, flags, COPY_NUMBER)


def status(call: TrappedCall, number: int, address: int, path: int = 0) -> Answer:
    """Answers fstat(2) on a served copy with the original's status, which `stat` of the path reveals anyway."""
    inode, original = call.command.copied.get(call.thread, (None, b""))
    if inode is None or (path and call.string(path)) or os.fstat(call.descriptor(as_int(number))).st_ino != inode:
        return CONTINUE
    call.write(address, original)
    return 0
