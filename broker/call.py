"""One trapped call: its arguments, what was opened for it, and the answers that a handler can give."""

import enum
import errno
import os
from collections.abc import Callable
from typing import NamedTuple

from intentcage.broker.keeping import Answers
from intentcage.broker.messages import Offer
from intentcage.broker.records import QueuedVerdict
from intentcage.broker.state import LiveLease, TrappedCommand
from intentcage.kernel import processes
from intentcage.kernel.files import PATH_MAX
from intentcage.kernel.libc import AT_FDCWD, error
from intentcage.policy.hints import Ask


class At(NamedTuple):
    """A path as the command gave it, copied out of its memory."""

    folder: int
    path: bytes


class Continue(enum.Enum):
    """Let the kernel run the call. Only for a call that the floor makes safe whatever its arguments become."""

    CONTINUE = enum.auto()


CONTINUE = Continue.CONTINUE


class Inject(NamedTuple):
    fd: int  # owned by the call
    flags: int
    number: int = 0  # that it must have in the caller, if any


class Blocking(NamedTuple):
    """Work that may wait for another process. It runs in a worker, and raises InterruptedError on a signal."""

    work: Callable[[], int | Inject]
    lease: LiveLease | None = None
    hurry: Callable[[], None] | None = None  # for work that has done its part and must not be repeated: ends the wait


Answer = int | Continue | Inject | Blocking


def as_int(register: int) -> int:
    """The kernel reads an int argument from the low half of its register."""
    return (register & 0x7FFFFFFF) - (register & 0x80000000)


class TrappedCall:
    __slots__ = (
        "_owned",
        "acts",
        "asked",
        "checked",
        "command",
        "id",
        "kept",
        "logged",
        "logged_before",
        "moving",
        "offered",
        "recognised",
        "recorded",
        "sandbox",
        "starts",
        "syscall",
        "thread",
        "truncates",
        "views_changed",
    )

    def __init__(self, command: TrappedCommand, id: int, thread: int, syscall: str) -> None:
        self.command = command
        self.sandbox = command.sandbox
        self.id = id
        self.thread = thread
        self.syscall = syscall
        self.starts: dict[int, int] = {}  # our pins of the folders that its relative paths start from
        self.recorded = False
        self.acts: list[QueuedVerdict] = []  # its allowed writes, until it is known whether they took place
        self.moving: dict[bytes, bytes] = {}  # for a rename: from where each new name gets its file
        self.truncates = False
        self.logged: tuple[tuple[object, ...], ...] = ()
        self.logged_before: tuple[tuple[object, ...], ...] = ()  # when it was held. It is then handled from its start
        self.asked: tuple[Ask, ...] = ()  # the intents for which it was held
        self.offered: tuple[Offer, ...] = ()  # those that it has asked for on use
        self.kept: Answers = {}
        self.checked: dict[tuple[bytes, bytes], bytes] = {}  # what the host is to get, by path and by what was written
        self.recognised: set[bytes] = set()  # the paths at which it has found what a sandbox wrote
        self.views_changed = False
        self._owned: list[int] = []

    @property
    def made(self) -> frozenset[bytes]:
        return self.sandbox.made | self.recognised if self.recognised else self.sandbox.made

    def own(self, fd: int) -> int:
        self._owned.append(fd)
        return fd

    def release(self) -> None:
        self.starts.clear()
        while self._owned:
            os.close(self._owned.pop())

    def confirm(self) -> None:
        """Call this after the last look at the caller and before acting: until then its pid could be another's."""
        self.command.listener.confirm(self.id)

    def really_waits(self) -> None:
        """The bare kernel's call would wait here too, so a signal may interrupt it."""
        if self.sandbox.tracer:
            if self.sandbox.native:
                self.sandbox.native.watch(self.thread, True)
            self.sandbox.tracer.really_waits(self.thread, self.syscall)

    def read(self, address: int, size: int) -> bytes:
        return self.sandbox.memory.read(self.thread, address, size) if size else b""

    def write(self, address: int, data: bytes) -> None:
        self.confirm()
        self.sandbox.memory.write(self.thread, address, data)

    def string(self, address: int, limit: int = PATH_MAX, too_long: int = errno.ENAMETOOLONG) -> bytes:
        return self.sandbox.memory.string(self.thread, address, limit, too_long)

    def at(self, folder: int, address: int) -> At:
        return At(as_int(folder), self.sandbox.memory.string(self.thread, address, PATH_MAX))

    def cwd(self, address: int) -> At:
        return self.at(AT_FDCWD, address)

    def descriptor(self, number: int) -> int:
        """Our own copy of one of the caller's descriptors."""
        if number < 0:
            raise error(errno.EBADF)
        return self.own(self.command.descriptors.copy(self.thread, number))

    def status(self, field: bytes) -> list[bytes]:
        return processes.status_field(processes.status(self.thread), field)

    def umask(self) -> int:
        return int(self.status(b"Umask")[0], 8)

    def adopt_umask(self) -> None:
        """Create as the caller would. Masking the mode ourselves would be wrong under a default ACL."""
        os.umask(self.umask())
