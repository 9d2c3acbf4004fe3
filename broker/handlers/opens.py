"""The open calls. The broker opens the file and injects the descriptor."""

import errno
import fcntl
import os
import stat

from intentcage.broker import guarding, permit, resolve
from intentcage.broker.call import CONTINUE, Answer, At, Blocking, Inject, TrappedCall
from intentcage.broker.guards import left_out, placeholders, private, served, substitutes
from intentcage.broker.guards.guard import Making, Use
from intentcage.broker.handlers import entries, users
from intentcage.broker.keeper_protocol import Change
from intentcage.broker.messages import DESCRIPTORS
from intentcage.broker.permit import Permit
from intentcage.broker.resolve import Pinned
from intentcage.broker.state import LiveLease
from intentcage.kernel import files, processes
from intentcage.kernel.arch import O_LARGEFILE
from intentcage.kernel.files import O_TMPFILE_BIT, OPEN_HOW
from intentcage.kernel.libc import error
from intentcage.kernel.terminals import PTY_MAJOR
from intentcage.policy.decide import FLOOR, FLOOR_DENIES, Decision, leased
from intentcage.policy.leases import Cover, Subject
from intentcage.policy.rules import Access, Group
from intentcage.protocol.messages import Isolation

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
_KEPT = os.O_ACCMODE | os.O_TRUNC | os.O_APPEND | os.O_NONBLOCK | os.O_SYNC | os.O_DIRECT | os.O_NOATIME | os.O_ASYNC
_CONTROLLING_TERMINAL = os.makedev(5, 0)
_LARGEST_HOW = 4096
# What ps and top read of any process. The rest of /proc/PID is for the command that the process belongs to.
_PUBLIC_PROCESS_FILES = {None, b"cgroup", b"cmdline", b"comm", b"limits", b"stat", b"statm", b"status", b"task"}
_WRITABLE_PROCESS_FILES = {b"clear_refs", b"comm", b"coredump_filter", b"mem", b"oom_adj", b"oom_score_adj"}


def openat2(call: TrappedCall, at: At, address: int, size: int) -> Answer:
    if size > _LARGEST_HOW:
        raise error(errno.E2BIG)
    how = call.read(address, size)
    files.check_open_how(how)
    flags, mode, scope = OPEN_HOW.unpack_from(how)
    if scope & files.RESOLVE_CACHED:
        raise error(errno.EAGAIN)
    if flags & os.O_PATH:
        # An O_PATH descriptor cannot be injected. A folder open for reading does all that one does; for anything else
        # ENOSYS makes callers fall back to openat.
        found = resolve.find(call, at, follow=not flags & os.O_NOFOLLOW, resolve=scope)
        if not stat.S_ISDIR(found.stat.st_mode):
            raise error(errno.ENOTDIR if flags & os.O_DIRECTORY else errno.ENOSYS)
    return open_(call, at, flags & ~os.O_PATH, mode, scope)


def open_(call: TrappedCall, at: At, flags: int, mode: int, scope: int = 0) -> Answer:
    if flags & O_TMPFILE_BIT or (flags & os.O_CREAT and flags & os.O_DIRECTORY):
        kept = os.O_TMPFILE | os.O_CREAT | os.O_ACCMODE
        files.check_open_how(OPEN_HOW.pack(flags & kept, 0, 0))
        if flags & O_TMPFILE_BIT:
            return _nameless(call, at, flags, mode, scope)
    creating = flags & os.O_CREAT
    exclusive = creating and flags & os.O_EXCL
    if creating and at.path.endswith(b"/") and resolve.entry(call, at, scope).ordinary:
        raise error(errno.EISDIR)
    try:
        found = resolve.find(call, at, follow=not (exclusive or flags & os.O_NOFOLLOW), resolve=scope)
    except FileNotFoundError as problem:
        if isinstance(problem, resolve.Missing) and problem.path != at.path:
            call.command.note_absent(problem.path)
        return substitutes.open_(call, at, flags, mode) or _absent(call, at, flags, mode, scope)
    except NotADirectoryError:
        if creating:
            resolve.destination(call, at, scope)  # a link that ends with a slash gives EISDIR
        raise
    if exclusive:
        raise error(errno.EEXIST)
    if call.sandbox.policy.can_substitute(found.path) and (answer := substitutes.open_(call, at, flags, mode)):
        return answer
    return _existing(call, found, flags)


def _reopen(call: TrappedCall, fd: int, flags: int) -> Inject:
    opened = os.open(b"%d" % fd, flags & _KEPT | os.O_NOCTTY | O_LARGEFILE, dir_fd=call.sandbox.own_fds)
    return Inject(call.own(opened), flags)


def _existing(call: TrappedCall, found: Pinned, flags: int) -> Answer:
    kind = stat.S_IFMT(found.stat.st_mode)
    if kind == stat.S_IFDIR:
        if flags & (_WRITING | os.O_CREAT):
            raise error(errno.EISDIR)
        return _reopen(call, found.fd, flags)  # always the floor's: `..` from a lease's mount leads out of the tree
    if flags & os.O_DIRECTORY:
        raise error(errno.ENOTDIR)
    if kind == stat.S_IFLNK:
        raise error(errno.ELOOP)
    if kind == stat.S_IFSOCK and not _handed(call, found):
        return _reopen(call, found.fd, flags)  # it always fails, and the kernel knows with what
    if kind == stat.S_IFCHR:
        return _device(call, found, flags)
    if found.stat.st_dev == call.command.proc_device:
        return _process_file(call, found, flags)
    if (found.path.startswith((DESCRIPTORS, b"socket:", b"pipe:"))) and (lease := _handed(call, found)):
        return _descriptor(call, lease, flags)

    fd = found.fd
    leave = None
    if flags & _WRITING or kind == stat.S_IFIFO:  # reading a FIFO changes it, and reaches whoever writes it
        call.truncates = bool(flags & os.O_TRUNC)
        if not permit.is_private(call, found) and (instead := _before_writing(call, found, flags)):
            return instead
        fd, leave = permit.changeable(call, found, Change.WRITE if kind == stat.S_IFREG else None)
        if leave:
            private.before_writing(call, leave.lease, found.path, fd)
    elif not permit.is_private(call, found) and found.stat.st_dev not in call.sandbox.setup.own_devices:
        if isinstance(readable := _readable(call, found), bytes):
            placeholders.note_served(call, readable)
            return served.copy(call, found, readable, flags)
        fd, leave = readable
    if kind == stat.S_IFIFO and found.path.startswith(b"/") and not flags & (os.O_NONBLOCK | os.O_RDWR):
        if leave:
            leave.lease.charge(found.path)
        path = files.own_path(fd)
        kept = flags & _KEPT
        return Blocking(lambda: Inject(call.own(files.open_once(path, kept)), flags), leave.lease if leave else None)
    answer = _reopen(call, fd, flags)
    if leave:
        leave.lease.charge(found.path)
    return answer


def _before_writing(call: TrappedCall, found: Pinned, flags: int) -> Inject | None:
    permit.refuse_set_id(call, found.path, found.stat.st_mode)
    if flags & os.O_ACCMODE != os.O_WRONLY and not flags & os.O_TRUNC:
        private.before_reading(call, found.path, found.fd)
    return guarding.first(guard.before_writing(call, found, flags) for guard in guarding.of(call, found.path))


def _readable(call: TrappedCall, found: Pinned) -> tuple[int, Permit | None] | bytes:
    """The file, or the content that a guard has checked."""
    if found.deleted and not found.stat.st_nlink and permit.holding(call, found):
        return permit.changeable(call, found, None)
    guards = guarding.of(call, found.path, Use.READ)
    checked = guarding.recognise(call, found.path, found.fd)
    if permit.judge(call, Access.READ, found.path, Subject.FILE).allowed:
        private.before_reading(call, found.path, found.fd)
    elif (shown := guarding.first(guard.read_forbidden(call, found) for guard in guards)) is not None:
        return shown
    leave = permit.require(call, Access.READ, found.path, Subject.FILE)
    places = call.sandbox.policy.places
    if leave is None and found.path.startswith(places.workspaces):
        call.command.last_read = found.path
    for folder in (folder for file, folder in places.linked if file == found.path):
        call.command.note_missed(folder)
    if leave is None and checked is None:
        checked = guarding.first(guard.read_allowed(call, found) for guard in guards)
    if checked is not None:
        return checked
    if leave is None:
        return found.fd, None
    if found.deleted:
        raise error(errno.ENOENT)
    return permit.pin_again(call, found, leave), leave


def _absent(call: TrappedCall, at: At, flags: int, mode: int, scope: int) -> Answer:
    folder, _, name = at.path.rpartition(b"/")
    if folder == DESCRIPTORS:
        for lease in call.command.granting():
            if lease.descriptor is not None and lease.id.encode() == name:
                return _descriptor(call, lease, flags)
    try:
        if not flags & os.O_CREAT:
            raise error(errno.ENOENT)
        if answer := left_out.sink(call, at, flags):
            return answer
        entry = resolve.destination(call, at, scope)
    except FileNotFoundError:
        _note_hidden(call, at, flags)
        raise
    return _create(call, entry, flags, mode)


def _note_hidden(call: TrappedCall, at: At, flags: int) -> None:
    """A tree outside the floor is absent until it is leased. Say so in the log, without looking whether it exists."""
    sandbox = call.sandbox
    if at.path.startswith(b"/"):
        path = os.path.normpath(b"/" + at.path.lstrip(b"/"))
        access = Access.WRITE if flags & (_WRITING | os.O_CREAT) else Access.READ
        if sandbox.policy.could_lease(access, path) and not permit.judge(call, access, path, Subject.FILE).allowed:
            permit.record_denial(call, access, path, Subject.FILE, FLOOR_DENIES)
        call.command.note_absent(path)


def _create(call: TrappedCall, entry: resolve.Entry, flags: int, mode: int) -> Answer:
    if entry.folder.stat.st_dev == call.command.proc_device:
        raise error(errno.ENOENT)
    making = Making()
    if not permit.is_private_entry(call, entry, Subject.NEW):
        permit.refuse_set_id(call, entry.path, mode)
        guards = guarding.of(call, entry.path)
        answer = guarding.first(guard.before_making(call, entry, flags, mode) for guard in guards)
        if isinstance(answer, Inject):
            return answer
        making = answer or making
    call.adopt_umask()
    folder, leave = entries.reach(call, entry, Subject.NEW, making.leases)
    kept = os.O_RDWR if making.instead else flags & _KEPT
    try:
        fd = call.own(os.open(entry.name, kept | os.O_CREAT | os.O_EXCL, mode & 0o7777, dir_fd=folder))
    except FileExistsError:
        if flags & os.O_EXCL or (leave and leave.cover is not Cover.NAMED):
            raise
        # Another sandbox or the host has just made it.
        pinned = call.own(files.pin_beneath(folder if call.views_changed else entry.folder.fd, entry.name))
        if not stat.S_ISREG(os.fstat(pinned).st_mode):
            raise
        permit.record_acts(call, done=False)
        return _existing(call, resolve.describe(call, pinned), flags)
    users.note_made(call, folder, entry.name)
    entries.note_made(call, entry.path, leave)
    if leave:
        leave.lease.charge(entry.path)
        private.before_writing(call, leave.lease, entry.path, fd)
        if making.instead:
            return making.instead(fd, leave.lease)
        if not flags & os.O_ACCMODE and mode & stat.S_IRUSR and not call.views_changed:
            # A lock file that is only read must not be cut off with the lease that made it.
            found = resolve.describe(call, call.own(files.pin_beneath(entry.folder.fd, entry.name)))
            if permit.judge(call, Access.READ, found.path, Subject.FILE, ()).allowed:
                return _reopen(call, found.fd, flags & ~os.O_TRUNC)
    return Inject(fd, flags)


def _nameless(call: TrappedCall, at: At, flags: int, mode: int, scope: int) -> Answer:
    found = resolve.find(call, at, follow=not flags & os.O_NOFOLLOW, resolve=scope)
    if not stat.S_ISDIR(found.stat.st_mode):
        raise error(errno.ENOTDIR)
    if not permit.is_private(call, found):
        permit.refuse_set_id(call, found.path, mode)
    call.adopt_umask()
    folder, leave = permit.changeable(call, found, None)
    fd = call.own(os.open(".", flags & (_KEPT | os.O_EXCL) | os.O_TMPFILE, mode & 0o7777, dir_fd=folder))
    if leave:
        leave.lease.charge(found.path)
    return Inject(fd, flags)


def _device(call: TrappedCall, found: Pinned, flags: int) -> Answer:
    """Every mount but the sandbox's /dev is nodev, so the kernel refuses any other device."""
    if flags & os.O_ACCMODE in (os.O_WRONLY, os.O_RDWR) and call.syscall != "openat2":
        # Who opens a terminal matters, so the command does. These flags are in a register, and Landlock lets it open
        # nothing for writing but those few devices, whatever the path has become.
        return CONTINUE
    if found.stat.st_rdev != _CONTROLLING_TERMINAL:
        return _reopen(call, found.fd, flags)
    terminal = int(processes.stat_fields(call.thread)[4])
    if os.major(terminal) != PTY_MAJOR:
        raise error(errno.ENXIO)
    return _reopen(call, call.own(files.pin_beneath(call.command.root, b"dev/pts/%d" % os.minor(terminal))), flags)


def _process_file(call: TrappedCall, found: Pinned, flags: int) -> Answer:
    """The kernel would check our rights over the process, not the command's, so we check the command's."""
    process = resolve.PROCESS_FILE.fullmatch(found.path)
    writing = flags & _WRITING
    if process and call.sandbox.policy.places.isolation is not Isolation.NAMESPACE:
        # qemu and wasmtime open what a guest names, and their own memory is there.
        permit.record(call, Access.READ, found.path, Decision(False, FLOOR, "it lies outside the guest"), minor=True)
        raise error(errno.EACCES)
    if writing and not (process and process[2] in _WRITABLE_PROCESS_FILES):
        permit.refuse(call, Access.WRITE, found.path, "/proc is read-only")
    if process and (writing or process[2] not in _PUBLIC_PROCESS_FILES):
        if not resolve.is_own_process(call, process[1]):
            raise resolve.OtherCommand(found.path)
        if process[2] == b"mem" and Group.TRACING in call.sandbox.floor.without:
            permit.require_right(call, Access.CALL, b"tracing", lambda rights: Group.TRACING in rights.calls)
    return _reopen(call, found.fd, flags)


def _handed(call: TrappedCall, found: Pinned) -> LiveLease | None:
    for lease in call.command.live_leases():
        if lease.descriptor is not None and os.path.samestat(os.fstat(lease.descriptor), found.stat):
            return lease
    return None


def _descriptor(call: TrappedCall, lease: LiveLease, flags: int) -> Answer:
    """Opening a leased descriptor duplicates it, so that it gives no more than it was handed over with."""
    assert lease.descriptor is not None
    target = DESCRIPTORS + b"/" + lease.id.encode()
    access = Access.WRITE if flags & os.O_ACCMODE else Access.READ
    if fcntl.fcntl(lease.descriptor, fcntl.F_GETFL) & os.O_ACCMODE not in (os.O_RDWR, flags & os.O_ACCMODE):
        permit.refuse(call, access, target, "the descriptor was not leased for that")
    if lease.spent:
        permit.refuse(call, access, target, "the lease that covers it has no uses left")
    permit.record(call, access, target, leased(lease))
    lease.charge(target)
    return Inject(lease.descriptor, flags)
