"""Another process's memory, descriptors and status: process_vm_readv(2), pidfd_getfd(2) and proc(5)."""

import contextlib
import ctypes
import errno
import os
import select
import signal
from collections.abc import Iterable

from intentcage.kernel.calls import NUMBERS
from intentcage.kernel.files import read_small
from intentcage.kernel.libc import checked, error, libc, syscall

_PIDFD_THREAD = os.O_EXCL
_PIDFD_GETFD = NUMBERS["pidfd_getfd"]
_KCMP_VM = 1
_KCMP_FILES = 2
_PAGE = os.sysconf("SC_PAGE_SIZE")
_USUAL_STRING = 256
_ONE = ctypes.c_ulong(1)
_ZERO = ctypes.c_ulong(0)


class Memory:
    """Copies from and to other processes through one reused buffer, so it serves one thread at a time."""

    def __init__(self, size: int) -> None:
        self._buffer = ctypes.create_string_buffer(size)
        self._view = memoryview(self._buffer).cast("B")
        self._local = (ctypes.c_size_t * 2)(ctypes.addressof(self._buffer), size)
        self._remote = (ctypes.c_size_t * 2)()

    def read(self, pid: int, address: int, size: int) -> bytes:
        self._remote[0] = address
        self._remote[1] = size
        if checked(libc.process_vm_readv(pid, self._local, _ONE, self._remote, _ONE, _ZERO)) != size:
            raise error(errno.EFAULT)
        return self._view[:size].tobytes()

    def write(self, pid: int, address: int, data: bytes) -> None:
        self._view[: len(data)] = data
        self._remote[0] = address
        self._remote[1] = len(data)
        if checked(libc.process_vm_writev(pid, self._local, _ONE, self._remote, _ONE, _ZERO)) != len(data):
            raise error(errno.EFAULT)

    def string(self, pid: int, address: int, limit: int, too_long: int = errno.ENAMETOOLONG) -> bytes:
        """A C string of fewer than `limit` bytes. No read crosses a page: the next one may be unmapped."""
        text, end, _ = self.read(pid, address, min(_USUAL_STRING, _PAGE - address % _PAGE)).partition(b"\0")
        if end and len(text) < limit:
            return text
        while len(text) < limit:
            start = address + len(text)
            piece, end, _ = self.read(pid, start, min(_PAGE - start % _PAGE, limit - len(text))).partition(b"\0")
            text += piece
            if end:
                return text
        raise error(too_long)


def status_field(status: bytes, name: bytes) -> list[bytes]:
    """The words of one line of /proc/PID/status or fdinfo. The kernel escapes newlines in a process's name."""
    start = status.find(b"\n" + name + b":")
    if start < 0:
        raise error(errno.ESRCH)
    return status[start + len(name) + 2 : status.find(b"\n", start + 1)].split()


def status(thread: int) -> bytes:
    return read_small(b"/proc/%d/status" % thread)


def stat_fields(thread: int) -> list[bytes]:
    """The fields of /proc/PID/stat from the state (the third) onwards."""
    return read_small(b"/proc/%d/stat" % thread).rpartition(b") ")[2].split()


def pidfd_open(pid: int, flags: int = 0) -> int:
    """conda's Pythons, built for an old libc, have neither this nor pidfd_send_signal."""
    try:
        return syscall("pidfd_open", pid, flags)
    except OSError as problem:
        # The number is in use, but not by a process: that is being reaped, or a thread has got its number.
        if not flags and problem.errno in (errno.EINVAL, errno.ENOENT):
            raise error(errno.ESRCH) from None
        raise


def copy_descriptor(thread: int, fd: int) -> int:
    try:
        handle = pidfd_open(thread, _PIDFD_THREAD)
    except OSError as problem:
        if problem.errno != errno.EINVAL:
            raise
        handle = pidfd_open(int(status_field(status(thread), b"Tgid")[0]))  # before Linux 6.9
    try:
        return checked(libc.syscall(_PIDFD_GETFD, handle, fd, 0))  # all three are ints to the kernel too
    finally:
        os.close(handle)


class DescriptorCopier:
    """As `copy_descriptor`, but it keeps the last thread's pidfd, which costs more to make than the copy.

    A pidfd never comes to mean a later thread of the same number. It serves one thread at a time.
    """

    def __init__(self) -> None:
        self._thread = 0
        self._handle = -1

    def copy(self, thread: int, fd: int) -> int:
        if thread == self._thread and (copied := libc.syscall(_PIDFD_GETFD, self._handle, fd, 0)) >= 0:
            return int(copied)
        self.close()
        try:
            self._thread, self._handle = thread, pidfd_open(thread, _PIDFD_THREAD)
        except OSError:  # before Linux 6.9 there is one only for the whole process, which may outlive the thread
            return copy_descriptor(thread, fd)
        return checked(libc.syscall(_PIDFD_GETFD, self._handle, fd, 0))

    def close(self) -> None:
        if self._thread:
            os.close(self._handle)
        self._thread = 0
        self._handle = -1


def _share(one: int, other: int, what: int) -> bool:
    try:
        return syscall("kcmp", one, other, what, 0, 0) == 0
    except OSError:
        return False


def share_descriptors(one: int, other: int) -> bool:
    """Whether two threads are known to have one table of descriptors: kcmp(2)."""
    return _share(one, other, _KCMP_FILES)


def borrows_parents_memory(pid: int) -> bool:
    """As a child of vfork(2) does until it runs its program. Its parent cannot be stopped meanwhile."""
    try:
        return _share(pid, int(stat_fields(pid)[1]), _KCMP_VM)
    except OSError:
        return False


def send_signal(handle: int, number: int = signal.SIGKILL) -> None:
    """Signal the process behind a pidfd, unless it has gone."""
    with contextlib.suppress(ProcessLookupError):
        syscall("pidfd_send_signal", handle, int(number), None, 0)


def parents_first(pids: Iterable[int]) -> list[int]:
    """The order for signals. A shell that sees its child die goes on to its next step, or exits by itself."""
    parents = dict.fromkeys(pids, 0)
    children: dict[int, list[int]] = {}
    for pid in parents:
        with contextlib.suppress(OSError, IndexError):  # it has gone, or no descriptor is free
            parents[pid] = int(stat_fields(pid)[1])
        children.setdefault(parents[pid], []).append(pid)
    order = [pid for pid, parent in parents.items() if parent not in parents]
    for pid in order:
        order += children.get(pid, ())
    return list(dict.fromkeys([*order, *parents]))  # reused pids can make a circle


def has_died(handle: int) -> bool:
    death = select.poll()
    death.register(handle, select.POLLIN)
    return bool(death.poll(0))


def signals(status: bytes, field: bytes) -> int:
    """One of the sets of signals in /proc/PID/status. Signal N is bit N - 1."""
    return int(status_field(status, field)[0], 16)


def pid_behind(handle: int) -> int:
    return int(status_field(read_small(f"/proc/self/fdinfo/{handle}"), b"Pid")[0])


def is_stopped(thread: int) -> bool:
    try:
        return stat_fields(thread)[0] in (b"T", b"t")
    except OSError:
        return False
