"""One file of the decision log. It holds one chain, whoever else appends to it and however it is rotated."""

import contextlib
import errno
import fcntl
import hashlib
import os
import stat
import time

from intentcage.daemon.caller import Caller
from intentcage.daemon.host import Host, host
from intentcage.daemon.log import archive
from intentcage.daemon.state import open_private
from intentcage.kernel.files import own_path
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.log import chain

LOCK_SECONDS = 1.0
LOCK_SHARE = 0.05
LARGEST_OWN = 32 << 20  # of a log that nobody else rotates

_MOST_INTERRUPTIONS = 64
_TAILS = 1 << 12, 1 << 20  # the second is for a file that ends in a long torn line


def _head_of(fd: int, size: int) -> chain.Head | None:
    for length in _TAILS:
        if head := chain.head_in(os.pread(fd, length, max(0, size - length))):
            return head
    return None


class _Patience:
    """Whoever can read a log can hold its lock, and every record waits. So waiting has a budget."""

    def __init__(self) -> None:
        self._left = LOCK_SECONDS
        self._at = time.monotonic()

    def remains(self) -> bool:
        now = time.monotonic()
        self._left = min(LOCK_SECONDS, self._left + (now - self._at) * LOCK_SHARE)
        self._at = now
        return self._left > 0

    def spend(self, seconds: float) -> None:
        self._left -= seconds

    def pause(self) -> bool:
        if not self.remains():
            return False
        time.sleep(0.0005)
        self.spend(time.monotonic() - self._at)
        return True


class LogFile:
    def __init__(self, fd: int, caller: Caller | None = None) -> None:
        """Takes over `fd`. A caller's file is written with the caller's rights, and so within its quota."""
        self._fd = fd
        self._caller = caller
        self._opener = Host()
        self._reader: int | None = None  # also bears the lock; None for a pipe, or a file that may not be read
        self._name: str | None = None  # where rotation puts the next file
        self._head = chain.START
        self.own_head: chain.Head | None = None  # the last record that we wrote
        self.interrupted: list[chain.Head] = []  # ours after which the file was found with another end
        self._size = -1  # as we left it: any other means that the head must be read again
        self._torn = False
        self._bounded = False
        self._patience = _Patience()
        # Another user could make any number of logs, each with patience of its own.
        self._may_wait = caller is None or caller.uid == os.geteuid()

    @classmethod
    def open(cls, path: str, opener: Host | None = None) -> "LogFile":
        opener = opener or host()
        try:
            log = cls(opener.open_log(path))
            log._opener = opener
            if stat.S_ISREG((status := os.fstat(log._fd)).st_mode):
                log._reader, log._name = log._fd, os.fsdecode(log.path)
                if not status.st_size:
                    log._go_on_from(f"{log._name}.1")
        except OSError as problem:
            raise IntentcageError(f"cannot open the log {path}: {problem.strerror}") from None
        return log

    @classmethod
    def bounded(cls, path: str) -> "LogFile | None":
        """One in the state folder. Where that cannot be had, the history says so at the first change."""
        with contextlib.suppress(OSError, IntentcageError):
            os.close(open_private(os.fsencode(os.path.dirname(path))))
            log = cls.open(path, Host())
            log._bounded = True
            return log
        return None

    @classmethod
    def given(cls, fd: int, caller: Caller) -> "LogFile":
        """A caller's file. Anything else could stall the daemon, or take its writes as commands."""
        status = os.fstat(fd)
        writable = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE
        if (
            not stat.S_ISREG(status.st_mode)
            or not writable
            or os.readlink(own_path(fd)).startswith((b"/proc/", b"/sys/"))
        ):
            raise IntentcageError("a sandbox's log must be a regular file that is open for writing")
        log = cls(os.dup(fd), caller)
        try:
            with contextlib.suppress(PermissionError):
                log._reader = caller.reopen(fd, os.O_RDONLY | os.O_NONBLOCK)
        except OSError:
            log.close()
            raise
        return log

    def _go_on_from(self, rotated: str) -> None:
        """For a log that was rotated while no daemon ran."""
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            stack.callback(os.close, fd := self._opener.open_rotated_log(rotated))
            self._head = _head_of(fd, os.fstat(fd).st_size) or self._head

    @property
    def path(self) -> bytes:
        return os.readlink(own_path(self._fd))

    @property
    def name(self) -> str | None:
        """None for a pipe."""
        return self._name

    @property
    def identity(self) -> str:
        """The same after a rotation."""
        return hashlib.sha256(os.fsencode(self._name or "")).hexdigest()[:24]

    def is_same(self, other: "LogFile") -> bool:
        return os.path.sameopenfile(self._fd, other._fd)

    def _lock(self, fd: int) -> None:
        """In the end it goes on without the lock: at worst the chain forks, and that is better than a lost record."""
        while True:
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as problem:
                if problem.errno == errno.EAGAIN and self._may_wait and self._patience.pause():
                    continue
            return

    def must_wait(self) -> bool:
        """Whether `append` would wait for the lock. If not, we may have that now, until `append` or `unlock`."""
        if self._reader is None or not self._may_wait:
            return False
        try:
            fcntl.flock(self._reader, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as problem:
            return problem.errno == errno.EAGAIN and self._patience.remains()
        return False

    def waited(self, seconds: float) -> None:
        self._patience.spend(seconds)

    def _catch_up(self, fd: int) -> os.stat_result:
        """Take the lock, and learn what others have appended."""
        self._lock(fd)
        status = os.fstat(fd)
        if status.st_size != self._size:
            self._size = size = status.st_size
            self._torn = size > 0 and os.pread(fd, 1, size - 1) != b"\n"
            if found := _head_of(fd, size):
                ours = self.own_head
                if ours and found.hash != ours.hash and len(self.interrupted) < _MOST_INTERRUPTIONS:
                    self.interrupted += [ours] if ours not in self.interrupted[-1:] else []
                self._head = chain.Head(max(found.seq, self._head.seq), found.hash)
        return status

    def unlock(self) -> None:
        if self._reader is not None:
            with contextlib.suppress(OSError):  # the file system has no locks
                fcntl.flock(self._reader, fcntl.LOCK_UN)

    def _has_moved_on(self, name: str, status: os.stat_result) -> bool:
        """To the file that has our name now. While that is free, logrotate is about to make one, and would trip."""
        if os.fsdecode(self.path) == name:
            return False
        try:
            self._switch(name, create=not status.st_nlink)
        except FileNotFoundError:
            if not status.st_nlink:
                raise
            return False
        return True

    def _switch(self, name: str, *, create: bool = True) -> None:
        fd = self._opener.open_log(name, again=True, create=create)
        self.unlock()
        os.close(self._fd)
        self._fd = self._reader = fd
        self._size = -1

    def _rotate(self, name: str) -> None:
        """The name is never free, so the other writers find the new file when they get the old one's lock."""
        archive.put_aside(f"{name}.1", name)
        os.close(os.open(f"{name}.new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600))
        os.link(name, f"{name}.1")
        os.replace(f"{name}.new", name)
        self._switch(name)
        self._catch_up(self._fd)

    def reopen(self) -> None:
        if self._name:
            try:
                self._catch_up(self._fd)
                self._switch(self._name)
            finally:
                self.unlock()

    def _write(self, data: bytes) -> None:
        while data:
            with self._caller.with_ids() if self._caller else contextlib.nullcontext():
                written = os.write(self._fd, data)
            self._size += written
            self._torn = data[written - 1] != 0x0A
            data = data[written:]

    def append(self, bodies: list[bytes]) -> tuple[list[bytes], OSError | None]:
        """The lines, and why they are not all in the file.

        After a failure the next record begins on a line of its own, and links to the last whole one. The numbers of
        the lost records stay unused, so that `verify` can tell of them.
        """
        lines: list[bytes] = []
        try:
            if self._reader is not None:
                status = self._catch_up(self._reader)
                if self._name and self._has_moved_on(self._name, status):
                    status = self._catch_up(self._fd)
                if self._name and self._bounded and status.st_size > LARGEST_OWN:
                    self._rotate(self._name)
            lines, head = chain.extend(self._head, bodies)
            self._write((b"\n" if self._torn else b"") + b"".join(lines))
            self._head = self.own_head = head
            return lines, None
        except OSError as problem:
            lines = lines or chain.extend(self._head, bodies)[0]
            self._head = self._head._replace(seq=self._head.seq + len(bodies))
            self._size = -1
            return lines, problem
        finally:
            self.unlock()

    def close(self) -> None:
        if self._reader is not None and self._reader != self._fd:
            os.close(self._reader)
        os.close(self._fd)
