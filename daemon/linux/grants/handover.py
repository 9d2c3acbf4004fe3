"""Leases one of the controller's descriptors. The command never gets that descriptor itself.

A file is opened again through a mount of the lease's own. Anything else is relayed through a pipe or socket of ours.
"""

import contextlib
import fcntl
import os
import select
import socket
import stat
import struct
import termios
import threading

from intentcage.broker.messages import DESCRIPTORS
from intentcage.daemon.caller import Caller
from intentcage.daemon.host import host
from intentcage.daemon.linux.grants.attached import Attached
from intentcage.daemon.linux.tree.trees import Trees
from intentcage.kernel import files, inodes, mounts
from intentcage.kernel.network import sockets
from intentcage.monitor.ids import ACTING_ID
from intentcage.policy.intents import Handover, Refusal, Rights
from intentcage.policy.rules import Access

_MODES = {os.O_RDONLY: {Access.READ}, os.O_WRONLY: {Access.WRITE}, os.O_RDWR: {Access.READ, Access.WRITE}}
_CHUNK = 1 << 16
_LAST_BYTES_SECONDS = 1.0


def _is_same(path: bytes, status: os.stat_result) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samestat(os.stat(path), status)
    return False


def _directions(fd: int, host_trees: Trees, rights: Rights, handover: Handover) -> set[Access]:
    flags = fcntl.fcntl(fd, fcntl.F_GETFL)
    status = os.fstat(fd)
    kind = stat.S_IFMT(status.st_mode)
    network = kind == stat.S_IFSOCK and sockets.domain(fd) in (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6)
    if flags & os.O_PATH or not (network or kind in (stat.S_IFREG, stat.S_IFIFO, stat.S_IFCHR)):
        raise Refusal(rights.rule, "fd must be an open file, pipe, terminal, or Unix or internet socket")
    own_files = host_trees.places.own_files
    with host_trees.caller.acting():
        if os.readlink(files.own_path(fd)) in own_files or any(_is_same(path, status) for path in own_files):
            raise Refusal("forbid.intentcage", "fd is one of intentcage's own files")
    possible = _MODES.get(flags & os.O_ACCMODE, set())
    wanted = set(handover.asked or handover.allowed & possible)
    if not wanted or not wanted <= possible:
        raise Refusal(rights.rule, f"fd is not open to {' and '.join(sorted(wanted or handover.allowed))}")
    return wanted


class Handed:
    """Made, stopped and finished in threads of their own. `inner` is what commands get."""

    def __init__(
        self, stack: contextlib.ExitStack, fd: int, host_trees: Trees, rights: Rights, name: str, empty: int
    ) -> None:
        assert rights.handover is not None
        self.directions = _directions(fd, host_trees, rights, rights.handover)
        self.path = DESCRIPTORS + b"/" + name.encode()
        self.attached: list[Attached] = []
        self.streams: list[tuple[int, int]] = []
        self._stack = stack
        self._pumps: list[_Pump] = []
        self._theirs = self._own(os.dup(fd))
        self._inner = contextlib.ExitStack()
        stack.push(self._inner)
        self.inner = self._reopen(host_trees.caller, empty)
        if self.inner < 0:
            self.inner = self._relay(host_trees)

    def _own(self, fd: int) -> int:
        self._stack.callback(os.close, fd)
        return fd

    def _reopen(self, caller: Caller, empty: int) -> int:
        if not stat.S_ISREG(os.fstat(self._theirs).st_mode):
            return -1
        mode = next(mode for mode, directions in _MODES.items() if directions == self.directions)
        attributes = mounts.NOSUID | mounts.NODEV | mounts.NOEXEC | (0 if mode else mounts.RDONLY)
        # It may be a memfd or in another mount namespace, or the caller may have been given it and unable to open it.
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            stack.callback(os.close, tree := host().tree_of_given(caller.ticket, self._theirs))
            mounts.restrict(tree, attributes)
            attached = Attached.alone(tree, self.path, empty)
            self._own(attached.namespace)
            inner = host().reopen(caller.ticket, tree, mode | fcntl.fcntl(self._theirs, fcntl.F_GETFL) & os.O_APPEND)
            self._inner.callback(os.close, inner)
            os.lseek(inner, os.lseek(self._theirs, 0, os.SEEK_CUR), os.SEEK_SET)
            self._inner.callback(lambda: os.lseek(self._theirs, os.lseek(inner, 0, os.SEEK_CUR), os.SEEK_SET))
            self.attached.append(attached)
            return inner
        return -1

    def _relay(self, host_trees: Trees) -> int:
        if len(self.directions) == 2:
            inner, outer = (end.detach() for end in socket.socketpair())
        else:
            inner, outer = os.pipe()[:: 1 if Access.READ in self.directions else -1]
            os.fchown(inner, *host_trees.identity.owner)
        self._own(inner)
        self.streams.append((inodes.mount_id(inner), os.fstat(inner).st_ino))
        os.set_blocking(outer, False)
        try:
            if Access.READ in self.directions:
                self._pumps.append(_Pump(host_trees.caller, os.dup(self._theirs), os.dup(outer), unread=inner))
            if Access.WRITE in self.directions:
                self._pumps.append(_Pump(host_trees.caller, os.dup(outer), os.dup(self._theirs), unread=None))
        finally:
            os.close(outer)
            self._stack.callback(self.finish)
        return inner

    def stop(self) -> None:
        """Let go of our own copy of a file, and feed the command no more."""
        self._inner.close()
        for pump in self._pumps:
            if pump.unread is not None:
                pump.finish()

    def finish(self) -> None:
        while self._pumps:
            self._pumps.pop().finish()


def _waiting_bytes(fd: int) -> int:
    return int(struct.unpack("i", fcntl.ioctl(fd, termios.FIONREAD, bytes(4)))[0])


class _Pump:
    """Copies one way, with the caller's rights. It owns both descriptors.

    The controller's descriptor may be a blocking one, and that flag is not ours to change. So each write is one that
    poll(2) has promised room for.
    """

    def __init__(self, caller: Caller, source: int, sink: int, unread: int | None) -> None:
        self._source = source
        self._sink = sink
        self.unread = unread
        self._stop = os.eventfd(0)
        self._given_up = False
        self._thread = threading.Thread(target=self._run, args=(caller,), daemon=True)
        self._thread.start()

    def _ready(self, fd: int, event: int, *, stopping: bool = False) -> bool:
        events = select.poll()
        events.register(fd, event)
        if not stopping:
            events.register(self._stop, select.POLLIN)
        found = dict(events.poll(_LAST_BYTES_SECONDS * 1000 if stopping else None))
        return fd in found and self._stop not in found and not self._given_up

    def _deliver(self, data: bytes, *, stopping: bool = False) -> bytes:
        step = _CHUNK if stat.S_ISREG(os.fstat(self._sink).st_mode) else select.PIPE_BUF
        while data and self._ready(self._sink, select.POLLOUT, stopping=stopping):
            with contextlib.suppress(BlockingIOError):
                data = data[os.write(self._sink, data[:step]) :]
        return data

    def _copy(self) -> None:
        left = b""
        while not left and self._ready(self._source, select.POLLIN):
            with contextlib.suppress(BlockingIOError):
                if not (data := os.read(self._source, _CHUNK)):
                    if stat.S_ISSOCK(os.fstat(self._sink).st_mode) and stat.S_ISSOCK(os.fstat(self._source).st_mode):
                        with socket.socket(fileno=os.dup(self._sink)) as sink:
                            sink.shutdown(socket.SHUT_WR)
                    return
                left = self._deliver(data)
        if self.unread is None:  # what the command wrote in time is still owed
            waiting = _waiting_bytes(self._source)
            self._deliver(left + (os.read(self._source, waiting) if waiting else b""), stopping=True)

    def _run(self, caller: Caller) -> None:
        try:
            with contextlib.suppress(OSError), caller.with_ids(ACTING_ID):  # the other side has closed
                self._copy()
        finally:
            os.close(self._source)
            os.close(self._sink)

    def finish(self) -> None:
        if self._given_up:
            return
        os.eventfd_write(self._stop, 1)
        self._thread.join(_LAST_BYTES_SECONDS)
        self._given_up = True
        self._thread.join(_LAST_BYTES_SECONDS / 10)
        if not self._thread.is_alive():
            os.close(self._stop)
        if self.unread is not None:  # what the command has not read by now, it never will
            os.set_blocking(self.unread, False)
            with contextlib.suppress(BlockingIOError):
                while _waiting_bytes(self.unread) and os.read(self.unread, _CHUNK):
                    pass
