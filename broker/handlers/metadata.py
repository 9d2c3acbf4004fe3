"""The calls that change a file without opening it: its mode, owner, times, size and attributes. And access(W_OK).

None of these is ever continued, not even for /tmp: Landlock does not cover them, and a descriptor's number can come to
mean a file on a lease's writable mount.
"""

import contextlib
import errno
import fcntl
import os
import stat
import struct
from collections.abc import Callable

from intentcage.broker import guarding, permit, resolve
from intentcage.broker.call import CONTINUE, Answer, At, TrappedCall, as_int
from intentcage.broker.guards import left_out, substitutes, written
from intentcage.broker.guards.git import hook_setup, repositories
from intentcage.broker.handlers import users
from intentcage.broker.keeper_protocol import Change
from intentcage.broker.resolve import Pinned
from intentcage.kernel import inodes
from intentcage.kernel.files import own_path
from intentcage.kernel.libc import AT_EACCESS, AT_EMPTY_PATH, AT_FDCWD, AT_SYMLINK_NOFOLLOW, error
from intentcage.policy.decide import FLOOR, FLOOR_DENIES, Decision, leased, longest
from intentcage.policy.leases import Subject
from intentcage.policy.oversight import PRIVATE_MARK
from intentcage.policy.rules import Access
from intentcage.protocol.log.records import Act

_TIMES = struct.Struct("4q")
_HARMLESS_ATTRIBUTES = (b"user.", b"system.posix_acl_access", b"system.posix_acl_default")
_PRIVILEGED_ATTRIBUTES = (b"security.", b"trusted.")
_OUR_ATTRIBUTE = Decision(False, FLOOR, "only intentcage notes what a sandbox wrote")


def by_path(call: TrappedCall, at: At, flags: int = 0) -> Pinned:
    if as_int(flags) & ~(AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH):
        raise error(errno.EINVAL)
    if flags & AT_EMPTY_PATH and not at.path:
        return resolve.describe(call, resolve.start_of(call, at.folder))
    return resolve.find(call, substitutes.existing(call, at), follow=not flags & AT_SYMLINK_NOFOLLOW)


def by_descriptor(call: TrappedCall, number: int) -> Pinned:
    fd = call.descriptor(as_int(number))
    if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_PATH:
        raise error(errno.EBADF)
    return resolve.describe(call, fd)


def _changeable(call: TrappedCall, found: Pinned) -> int:
    if stat.S_ISCHR(found.stat.st_mode) and found.path.startswith(b"/dev/pts/"):
        return found.fd  # the sandbox's own terminal
    # A lease with no uses left may still finish the files that it opened.
    leases = [lease for lease in call.command.live_leases() if not lease.spent or found.path in lease.opened]
    if not permit.is_private(call, found):
        guarding.before_changing(call, found.path, permit.subject_of(found.stat.st_mode), Change.METADATA)
        guarding.recognise(call, found.path, found.fd)
    return permit.changeable(call, found, Change.METADATA, leases)[0]


def chmod(call: TrappedCall, found: Pinned, mode: int) -> int:
    if not stat.S_ISDIR(found.stat.st_mode) and call.sandbox.policy.places.layer.has(found.path):
        mode &= ~permit.SET_ID  # as when the image was unpacked. A package that has such a program still installs
    elif not stat.S_ISDIR(found.stat.st_mode) and not permit.is_private(call, found):
        permit.refuse_set_id(call, found.path, mode)
    if stat.S_ISLNK(found.stat.st_mode):
        raise error(errno.EOPNOTSUPP)
    if repositories.is_a_probe_of_modes(call, found, mode) and not permit.is_private(call, found):
        waived = call.sandbox.policy.is_git_guard
        leave = permit.require_write(call, found.path, Subject.FILE, Change.METADATA, waived=waived)
        os.chmod(own_path(permit.pin_again(call, found, leave)), mode & 0o7777)
    elif mode & 0o7777 != stat.S_IMODE(found.stat.st_mode) or not hook_setup.is_passed_over(call, found.path):
        os.chmod(own_path(_changeable(call, found)), mode & 0o7777)
    return 0


def chmod_at(call: TrappedCall, at: At, mode: int, flags: int = 0) -> int:
    return 0 if left_out.passes(call, at) else chmod(call, by_path(call, at, flags), mode)


def chown(call: TrappedCall, found: Pinned, uid: int, gid: int) -> int:
    uid, gid = (-1 if as_int(value) == -1 else value & 0xFFFFFFFF for value in (uid, gid))
    setup = call.sandbox.setup
    if setup.has_users:
        old = users.owner_of(found.fd)
        if (new := (old[0] if uid < 0 else uid, old[1] if gid < 0 else gid)) != old and users.can_be_owned(call, found):
            users.set_owner(_changeable(call, found), new)
        return 0
    if setup.inside:
        if uid not in (-1, setup.inside[0]) or gid not in (-1, setup.inside[1]):
            raise error(errno.EPERM)
        uid, gid = -1, (-1 if gid < 0 else setup.groups[0])
    try:
        os.chown(own_path(_changeable(call, found)), uid, gid)
    except OSError as problem:  # EOVERFLOW: the mount does not map that id, which programs do not expect
        raise error(errno.EPERM) if problem.errno == errno.EOVERFLOW else problem from None
    return 0


def truncate(call: TrappedCall, at: At, length: int) -> int:
    if length >> 63:
        raise error(errno.EINVAL)
    found = resolve.find(call, at)
    if not stat.S_ISREG(found.stat.st_mode):
        raise error(errno.EISDIR if stat.S_ISDIR(found.stat.st_mode) else errno.EINVAL)
    call.truncates = True
    if not permit.is_private(call, found):
        guarding.before_changing(call, found.path, Subject.FILE, Change.WRITE)
        if (own := written.to_change(call, found)) is not None:
            os.ftruncate(written.open_to_write(call, found, own, os.O_WRONLY).fd, length)
            guarding.recognise(call, found.path, found.fd)  # which gives the host's file that length
            return 0
    os.truncate(own_path(permit.changeable(call, found, Change.WRITE)[0]), length)
    return 0


def _set_times(call: TrappedCall, folder: int, path: int, times: bytes | None, flags: int) -> int:
    if path or as_int(folder) == AT_FDCWD:
        found = by_path(call, call.at(folder, path), flags)
    elif as_int(flags):
        raise error(errno.EINVAL)
    else:
        found = by_descriptor(call, folder)
    if times is None and stat.S_ISCHR(found.stat.st_mode) and found.path == b"/dev/null":
        return 0  # `touch /dev/null` works for anyone, and the node is the host's
    inodes.set_times(_changeable(call, found), times)
    return 0


def utimensat(call: TrappedCall, folder: int, path: int, address: int, flags: int) -> int:
    times = call.read(address, _TIMES.size) if address else None
    if times and _TIMES.unpack(times)[1::2] == (inodes.UTIME_OMIT, inodes.UTIME_OMIT):
        return 0
    return _set_times(call, folder, path, times, flags)


def utimes(call: TrappedCall, folder: int, path: int, address: int) -> int:
    times = None
    if address:
        read, read_fraction, changed, changed_fraction = _TIMES.unpack(call.read(address, _TIMES.size))
        if not (0 <= read_fraction < 1_000_000 and 0 <= changed_fraction < 1_000_000):
            raise error(errno.EINVAL)
        times = _TIMES.pack(read, read_fraction * 1000, changed, changed_fraction * 1000)
    return _set_times(call, folder, path, times, 0)


def utime(call: TrappedCall, path: int, address: int) -> int:
    times = None
    if address:
        read, changed = struct.unpack("2q", call.read(address, 16))
        times = _TIMES.pack(read, 0, changed, 0)
    return _set_times(call, AT_FDCWD, path, times, 0)


def _change_attribute(
    call: TrappedCall, locate: Callable[[], Pinned], address: int, change: Callable[[bytes, bytes], None]
) -> int:
    name = call.string(address, inodes.XATTR_NAME_MAX + 1, errno.ERANGE)
    with contextlib.suppress(FileNotFoundError):
        change(b"", name)  # the kernel says what it has against the arguments, if it checks them before the path
    found = locate()
    if name.startswith(_PRIVILEGED_ATTRIBUTES):
        permit.refuse(call, Access.WRITE, found.path, "no security.* or trusted.* attribute is changed", errno.EPERM)
    if name == written.MARK.encode() and not permit.is_private(call, found):
        permit.record(call, Access.WRITE, found.path, _OUR_ATTRIBUTE, minor=True)
        raise error(errno.EPERM)
    fd = _changeable(call, found)
    if name and not name.startswith(_HARMLESS_ATTRIBUTES):
        inodes.check_access(fd, os.W_OK)
        raise error(errno.EOPNOTSUPP)
    change(own_path(fd), name)
    return 0


def setxattr(call: TrappedCall, locate: Callable[[], Pinned], name: int, value: int, size: int, flags: int) -> int:
    if size > inodes.XATTR_SIZE_MAX:
        raise error(errno.E2BIG)
    content = call.read(value, size)
    return _change_attribute(call, locate, name, lambda path, key: os.setxattr(path, key, content, as_int(flags)))


def removexattr(call: TrappedCall, locate: Callable[[], Pinned], name: int) -> int:
    def remove(path: bytes, key: bytes) -> None:
        if path and key == PRIVATE_MARK.encode():
            raise error(errno.EPERM)
        os.removexattr(path, key)

    return _change_attribute(call, locate, name, remove)


def add_watch(call: TrappedCall, number: int, at: At, mask: int) -> int:
    """A watch holds no mount, so no lease could take it back."""
    inotify = call.descriptor(as_int(number))
    found = resolve.find(call, at, follow=not mask & inodes.IN_DONT_FOLLOW)
    own = found.stat.st_dev in (call.command.proc_device, *call.sandbox.setup.own_devices) or found.path.startswith(
        b"/dev/"
    )
    if not (own or permit.is_private(call, found) or call.sandbox.policy.in_floor(found.path)):
        permit.refuse(call, Access.READ, found.path, "a tree that is only leased cannot be watched")
    call.confirm()
    return inodes.add_watch(inotify, found.fd, mask)


def access(call: TrappedCall, at: At, mode: int, flags: int) -> Answer:
    """The floor's mounts would say EROFS of every host file, leased or not."""
    if as_int(mode) & ~(os.R_OK | os.W_OK | os.X_OK):
        raise error(errno.EINVAL)
    found = by_path(call, at, flags & ~AT_EACCESS)
    kind = found.stat.st_mode
    if permit.is_private(call, found) or stat.S_ISCHR(kind) or found.stat.st_dev == call.command.proc_device:
        return CONTINUE  # it only asks
    if found.deleted:
        inodes.check_access(permit.changeable(call, found, None)[0], as_int(mode))
        return 0
    subject = permit.subject_of(kind)
    guarding.recognise(call, found.path, found.fd)
    decision = permit.judge(call, Access.WRITE, found.path, subject)
    if decision is FLOOR_DENIES and stat.S_ISDIR(kind):
        # Tools ask this of the folder before they write the one file in it that they have a lease for.
        beside = longest(lease for lease in call.command.granting() if lease.has_files_in(found.path))
        decision = leased(beside) if beside else decision
    lease = call.sandbox.leases[decision.lease.id] if decision.lease else None
    tree = lease.tree_for(found.path, writing=True) if lease else None
    if tree is None:
        if lease is None:
            permit.lease_on_use(call, Access.WRITE, found.path, subject)
        permit.record_denial(call, Access.WRITE, found.path, subject, FLOOR_DENIES if lease else decision, minor=True)
        raise error(errno.EACCES)
    permit.record(call, Access.WRITE, found.path, decision, minor=True, effect=Act.NOTHING)
    inodes.check_access(call.own(tree.pin(found.path, os.O_NOFOLLOW)), as_int(mode))
    return 0
