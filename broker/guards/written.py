"""Forbids with `except_made`: a file with a secret's name holds no secret while its content is what a sandbox wrote.

If both the host and a command had a file open, nothing tells who wrote what. So a command writes to a draft, a memfd
whose content is known to be its own. The broker copies that to the host's file and records its digest. A command never
gets a descriptor or a hard link to the host's inode.
"""

import contextlib
import errno
import fcntl
import functools
import hashlib
import os
import stat
import time

import msgspec

from intentcage.broker import permit
from intentcage.broker.call import Inject, TrappedCall
from intentcage.broker.guards import files, private
from intentcage.broker.guards.guard import Guard, Making
from intentcage.broker.keeper_protocol import Change
from intentcage.broker.permit import Permit
from intentcage.broker.records import QueuedVerdict
from intentcage.broker.resolve import Entry, Pinned
from intentcage.broker.state import BrokerState, LiveLease
from intentcage.broker.workers import start_thread
from intentcage.kernel.files import own_path, pin_beneath
from intentcage.kernel.inodes import memfd_create, seal
from intentcage.kernel.libc import error
from intentcage.policy.decide import FLOOR, Decision, decide
from intentcage.policy.leases import Subject
from intentcage.policy.oversight import PRIVATE
from intentcage.policy.rules import Access

MARK = "user.intentcage.written"  # an xattr with the digest, for later sandboxes
LARGEST = 64 << 20

_MOST_OPEN = 128
_MOST_REMEMBERED = 100_000
_FOLDER = b"folder"  # stored instead of a digest for a folder
_KEPT_FLAGS = os.O_ACCMODE | os.O_APPEND | os.O_TRUNC | os.O_NONBLOCK
_FIRST_PAUSE = 0.001
_LONGEST_PAUSE = 0.1


Inode = tuple[int, int]


class Writing(msgspec.Struct):
    """A file with a secret's name whose draft commands have open. `denial` holds its path."""

    draft: int  # open only for reading
    real: int
    leases: list[LiveLease]
    denial: QueuedVerdict
    digest: bytes  # of the content last written to the host's file
    seen: os.stat_result  # the draft's status at that time
    mode: int  # the mode that we gave the draft, to detect a command's chmod


class _Written:
    def __init__(self, _: BrokerState) -> None:
        self.digests: dict[Inode, bytes] = {}  # of the files with a secret's name that this sandbox wrote
        self.writing: dict[Inode, Writing] = {}
        self.has_watcher = False


def _being_written(sandbox: BrokerState) -> dict[Inode, Writing]:
    return sandbox.part(_Written).writing


def _inode(status: os.stat_result) -> Inode:
    return status.st_dev, status.st_ino


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


def _remember(sandbox: BrokerState, fd: int, digest: bytes) -> None:
    """Records the digest. A `private` sandbox sets no xattr: anyone can read that, and the content may be secret."""
    digests = sandbox.part(_Written).digests
    digests[_inode(os.fstat(fd))] = digest
    if len(digests) > _MOST_REMEMBERED:
        del digests[next(iter(digests))]
    if PRIVATE not in sandbox.labels:
        with contextlib.suppress(OSError):  # then only this sandbox knows
            files.set_attribute(fd, MARK, digest)


def recognise(call: TrappedCall, path: bytes, pinned: int | None = None) -> bytes | None:
    """The file's content, if a sandbox wrote it.

    The forbids are then waived for this call, which must not hand out a descriptor of the real file.
    """
    sandbox = call.sandbox
    if not sandbox.policy.goes_by_content(path):
        return None
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        if pinned is None:
            stack.callback(os.close, pinned := pin_beneath(call.command.root, path[1:], os.O_NOFOLLOW))
        status = os.fstat(pinned)
        if _inode(status) in _being_written(sandbox):
            _update(sandbox, _inode(status), last=False)
        digest = sandbox.part(_Written).digests.get(_inode(status))
        content = b"" if stat.S_ISDIR(status.st_mode) else None
        if content is None and (digest or MARK in os.listxattr(own_path(pinned))):
            content = files.content_of(sandbox.own_fds, pinned, LARGEST)
        if content is not None:
            found = _FOLDER if stat.S_ISDIR(status.st_mode) else _digest(content)
            if found == digest or found == os.getxattr(own_path(pinned), MARK):
                call.recognised.add(path)
                return content
    return None


def note_folder(call: TrappedCall, path: bytes, leave: Permit) -> None:
    """Records a folder that was just created under a secret's name. Each file in it is judged separately."""
    if call.sandbox.policy.goes_by_content(path):
        with contextlib.suppress(OSError):
            _remember(call.sandbox, call.own(leave.tree.pin(path, os.O_NOFOLLOW | os.O_DIRECTORY)), _FOLDER)


def _leases_for_secrets(call: TrappedCall, path: bytes, subject: Subject) -> list[LiveLease]:
    """The leases that lift the forbids. What is written under them counts as a secret, and needs no draft."""
    policy = call.sandbox.policy
    forbids = policy.forbidding(Access.READ, path)
    granting = call.command.granting()
    return [each for each in granting if decide(policy, Access.WRITE, path, [each], subject, (), forbids).allowed]


def to_change(call: TrappedCall, found: Pinned) -> bytes | None:
    """As `recognise`, for a file whose content is about to change."""
    if not call.sandbox.policy.goes_by_content(found.path) or _leases_for_secrets(call, found.path, Subject.FILE):
        return None
    return recognise(call, found.path, found.fd)


def _check_room(call: TrappedCall, path: bytes) -> None:
    if len(_being_written(call.sandbox)) >= _MOST_OPEN:
        reason = f"at most {_MOST_OPEN} files with a secret's name are open for writing at once"
        permit.refuse(call, Access.WRITE, path, reason, errno.ENFILE)


def _draft(call: TrappedCall, path: bytes, real: int, content: bytes, lease: LiveLease, flags: int) -> Inject:
    """Opens a draft for the host's file `real`, an O_RDWR descriptor that currently holds `content`."""
    sandbox = call.sandbox
    status = os.fstat(real)
    if writing := _being_written(sandbox).get(_inode(status)):
        ours = writing.draft
        os.chmod(own_path(ours), 0o600)
    else:
        with open(ours := call.own(memfd_create(b"draft", sealable=True)), "wb", closefd=False) as file:
            file.write(content)
        files.copy_times(status, ours)
    before = os.fstat(ours)
    theirs = call.own(os.open(b"%d" % ours, flags & _KEPT_FLAGS, dir_fd=sandbox.own_fds))
    if not writing:
        denial = QueuedVerdict(0.0, call.command.id, call.thread, call.syscall, Access.WRITE, path, _denial(""))
        readable = os.open(b"%d" % ours, os.O_RDONLY, dir_fd=sandbox.own_fds)
        writing = Writing(readable, os.dup(real), [], denial, _digest(content), before, 0)
        _being_written(sandbox)[_inode(status)] = writing
        _remember(sandbox, real, writing.digest)
    os.chmod(own_path(ours), status.st_mode & 0o777)
    writing.mode = status.st_mode & 0o777
    if lease not in writing.leases:
        writing.leases.append(lease)
    sandbox.await_drafts(_settle)
    if not sandbox.part(_Written).has_watcher:
        sandbox.part(_Written).has_watcher = True
        start_thread(functools.partial(_watch, sandbox))
    return Inject(theirs, flags)


def open_to_write(call: TrappedCall, found: Pinned, content: bytes, flags: int) -> Inject:
    """Opens a draft for a recognised file, whose current content is `content`."""
    _check_room(call, found.path)
    pinned, leave = permit.changeable(call, found, Change.WRITE)
    assert leave
    if not os.path.samestat(os.fstat(pinned), found.stat):
        raise error(errno.ESTALE)
    private.before_writing(call, leave.lease, found.path, pinned)
    real = call.own(os.open(b"%d" % pinned, os.O_RDWR, dir_fd=call.sandbox.own_fds))
    answer = _draft(call, found.path, real, content, leave.lease, flags)
    leave.lease.charge(found.path)
    return answer


def _denial(reason: str) -> Decision:
    return Decision(False, FLOOR, reason)


def _is_closed(fd: int) -> bool:
    """F_SETLEASE refuses a read lease while anyone has the file open or mapped for writing: fcntl(2)."""
    try:
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError:
        return False
    fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    return True


def _read(fd: int) -> bytes:
    if (size := os.fstat(fd).st_size) > LARGEST:
        raise OSError(errno.EFBIG, f"such a file has at most {LARGEST >> 20} MiB")
    return os.pread(fd, size, 0)


def _publish(sandbox: BrokerState, writing: Writing) -> None:
    """Copies the draft's content, times and mode to the host's file. Raises OSError."""
    status = os.fstat(writing.draft)
    content = _read(writing.draft)
    digest = _digest(content)
    if digest != writing.digest:
        if _digest(before := _read(writing.real)) != writing.digest:
            raise OSError(errno.ESTALE, "another program has changed it meanwhile")
        # A file that only grows is appended to, so that nothing is lost which the host adds at this very moment.
        grows = content.startswith(before)
        fcntl.fcntl(writing.real, fcntl.F_SETFL, os.O_APPEND if grows else 0)
        done = len(before) if grows else 0
        while done < len(content):
            done += os.pwrite(writing.real, content[done:], done)
        if not grows:
            os.ftruncate(writing.real, len(content))
        writing.digest = digest
        _remember(sandbox, writing.real, digest)
    if status.st_mtime_ns != writing.seen.st_mtime_ns:
        files.copy_times(status, writing.real)
    if status.st_mode & 0o777 != writing.mode:
        writing.mode = status.st_mode & 0o777
        os.chmod(own_path(writing.real), writing.mode)
    writing.seen = status


def _seal(sandbox: BrokerState, writing: Writing) -> None:
    """Further writes to the draft fail."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:  # the host's file is safe either way
        stack.callback(os.chmod, own_path(writing.draft), stat.S_IMODE(os.fstat(writing.draft).st_mode))
        os.chmod(own_path(writing.draft), 0o600)
        stack.callback(os.close, fd := os.open(b"%d" % writing.draft, os.O_WRONLY, dir_fd=sandbox.own_fds))
        seal(fd)


def _update(sandbox: BrokerState, inode: Inode, *, last: bool) -> None:
    """Publishes the draft. The last time it is sealed first, so that no write succeeds and is then lost."""
    writing = _being_written(sandbox)[inode]
    if last:
        _seal(sandbox, writing)
    try:
        _publish(sandbox, writing)
    except OSError as problem:
        reason = f"it has a secret's name, and what was written to it was not kept ({problem.strerror})"
        sandbox.recorder.add(writing.denial._replace(time=time.time(), decision=_denial(reason)))
        _seal(sandbox, writing)
        last = True
    if last:
        del _being_written(sandbox)[inode]
        os.close(writing.draft)
        os.close(writing.real)


def _settle(sandbox: BrokerState, ending: LiveLease | None = None, _gone: str | None = None) -> bool:
    """Publishes the drafts that are closed, or whose lease is ending. Needs `sandbox.lock`."""
    for inode, writing in list(_being_written(sandbox).items()):
        if ending in writing.leases or _is_closed(writing.draft):
            _update(sandbox, inode, last=True)
    return bool(_being_written(sandbox))


def _watch(sandbox: BrokerState) -> None:
    """Polls the drafts: write and close are not trapped, and the host must get the content even if no call follows."""
    pause = _FIRST_PAUSE
    while True:
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
        with sandbox.lock:
            sandbox.settle()
            for inode, writing in list(_being_written(sandbox).items()):
                status = os.fstat(writing.draft)
                changed = (status.st_size, status.st_mtime_ns) != (writing.seen.st_size, writing.seen.st_mtime_ns)
                if changed and pause == _LONGEST_PAUSE and not files.LARGEST < status.st_size <= LARGEST:
                    _update(sandbox, inode, last=False)
            if not _being_written(sandbox):
                sandbox.part(_Written).has_watcher = False
                return


def crosses(call: TrappedCall, old: bytes | None, new: bytes) -> bool:
    """Whether a rename or link would give a file a secret's name, or take it away. `old` is None if it is unlinked."""
    policy = call.sandbox.policy
    return (old is not None and policy.goes_by_content(old)) != policy.goes_by_content(new)


def content_to_move(call: TrappedCall, path: bytes, pinned: int) -> bytes:
    """The content of a file that `crosses`. Raises EXDEV if there is none to copy, so that `mv` copies it itself."""
    if call.sandbox.policy.goes_by_content(path):
        content = recognise(call, path, pinned)
    else:
        content = files.content_of(call.sandbox.own_fds, pinned, LARGEST)
    if content is None:
        raise error(errno.EXDEV)
    return content


def put_copy(call: TrappedCall, pinned: int, content: bytes, path: bytes, leave: Permit, flags: int) -> None:
    """Replaces a rename or link that `crosses` with a copy, so that no command keeps access to the new inode."""
    sandbox = call.sandbox
    status = os.fstat(pinned)
    is_private = PRIVATE in sandbox.labels or private.is_marked(own_path(pinned))
    is_own = sandbox.policy.goes_by_content(path) and not _leases_for_secrets(call, path, Subject.NEW)

    def finish(fd: int) -> None:
        if is_private:
            private.mark(fd)
        if is_own:
            _remember(sandbox, fd, _digest(content))
        files.copy_times(status, fd)

    files.put(leave.tree, path, content, status.st_mode, finish, flags)


class WrittenSecrets(Guard):
    def recognise(self, call: TrappedCall, path: bytes, pinned: int | None) -> bytes | None:
        return recognise(call, path, pinned)

    def before_writing(self, call: TrappedCall, found: Pinned, flags: int) -> Inject | None:
        content = to_change(call, found)
        return None if content is None else open_to_write(call, found, content, flags)

    def before_making(self, call: TrappedCall, entry: Entry, flags: int, mode: int) -> Making | None:
        if not call.sandbox.policy.goes_by_content(entry.path):
            return None
        if leases := _leases_for_secrets(call, entry.path, Subject.NEW):
            return Making(leases)
        _check_room(call, entry.path)
        return Making(instead=lambda fd, lease: _draft(call, entry.path, fd, b"", lease, flags))
