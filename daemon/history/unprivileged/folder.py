"""One user's folder of the history, and the bounds on it. Any number of keepers and jobs may share it.

TIME-WORKSPACE-SANDBOX     a step's journal. TIME is in nanoseconds, and WORKSPACE is a hash of its path
TIME-WORKSPACE-SANDBOX.N   a large content of that step's
TIME-WORKSPACE-SANDBOX.new its slate, until it is finished
SANDBOX.live               locked for as long as that sandbox, apply or undo lives
used                       the bytes that are taken or promised. It may say too much, until the next count
undoing                    locked by an undo. Meanwhile nothing else drops a step
"""

import collections
import contextlib
import fcntl
import hashlib
import os
import re
import time
from collections.abc import Collection, Iterator

from intentcage.daemon.files.tree import closing
from intentcage.policy.history import HistoryRules
from intentcage.protocol.units import format_size

_STEP = re.compile(r"\d{19}-[0-9a-f]{16}-[0-9a-f]{12}")
_PROMISED_AT_ONCE = 1 << 18
_LEFT_FREE = 64 << 20  # a large copy leaves this much of the disk to the work itself


class CannotKeep(Exception):
    def __init__(self, rule: str, cause: str, remedy: str) -> None:
        super().__init__(f"it cannot be kept in the history, since {cause}. To allow it, {remedy}")
        self.rule = rule


def hashed(workspace: bytes) -> str:
    return hashlib.sha256(workspace).hexdigest()[:16]


def started(step: str) -> int:
    return int(step.split("-")[0])


def workspace_of(step: str) -> str:
    return step.split("-")[1]


def sandbox_of(step: str) -> str:
    return step.split("-")[2]


class HistoryFolder:
    def __init__(self, fd: int, rules: HistoryRules) -> None:
        self.fd = fd
        self.rules = rules
        self.spared: Collection[str] = ()  # the steps that we are undoing
        self._promised = 0

    def open(self, name: str, flags: int = os.O_RDONLY) -> int:
        return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=self.fd)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(name, dir_fd=self.fd)

    def steps(self) -> list[str]:
        """Oldest first."""
        return sorted(filter(_STEP.fullmatch, os.listdir(self.fd)))

    @contextlib.contextmanager
    def locked(self, name: str) -> Iterator[int]:
        while True:
            with closing(self.open(name, os.O_RDWR | os.O_CREAT)) as fd:
                fcntl.flock(fd, fcntl.LOCK_EX)
                if os.fstat(fd).st_nlink:  # or else it was dropped as a dead one's while we waited
                    yield fd
                    return

    def _is_locked(self, name: str) -> bool:
        try:
            with closing(self.open(name)) as fd:
                fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except FileNotFoundError:
            return False
        except BlockingIOError:
            return True
        return False

    def is_live(self, sandbox: str) -> bool:
        return self._is_locked(f"{sandbox}.live")

    @contextlib.contextmanager
    def living(self, sandbox: str) -> Iterator[None]:
        """No step of this sandbox is dropped meanwhile."""
        with self.locked(f"{sandbox}.live"):
            try:
                yield
            finally:
                with contextlib.suppress(OSError):
                    self.remove(f"{sandbox}.live")
                    self.give_back(0)

    def take(self, size: int, *, on_disk: bool = True) -> None:
        """Before so many bytes are kept. Raises CannotKeep if dropping old steps cannot make room."""
        needed = size if on_disk else 0
        if size > self._promised:
            with self.locked("used") as counter:
                used = self._read(counter) - self._promised
                if used + size > self.rules.size or not self._disk_has(needed):
                    used = self._make_room(size, needed)
                self._promised = max(size, min(_PROMISED_AT_ONCE, (self.rules.size - used) // 8))
                self._write(counter, used + self._promised)
        self._promised -= size

    def give_back(self, size: int) -> None:
        """Bytes that were taken and are free again, and what was promised to us."""
        with self.locked("used") as counter:
            self._write(counter, self._read(counter) - size - self._promised)
            self._promised = 0

    def _read(self, counter: int) -> int:
        raw = os.pread(counter, 8, 0)
        return int.from_bytes(raw, "little") if len(raw) == 8 else sum(self._sizes().values())

    @staticmethod
    def _write(counter: int, used: int) -> None:
        os.pwrite(counter, max(used, 0).to_bytes(8, "little"), 0)

    def _disk_has(self, size: int) -> bool:
        disk = os.fstatvfs(self.fd)
        return not disk.f_blocks or disk.f_bavail * disk.f_frsize >= size + min(size, _LEFT_FREE)

    def _files(self) -> dict[str, list[str]]:
        """By step, oldest first. A journal comes before its contents."""
        found = collections.defaultdict(list)
        for name in sorted(os.listdir(self.fd)):
            if _STEP.fullmatch(step := name.partition(".")[0]):
                found[step].append(name)
        return found

    def _size(self, names: list[str]) -> int:
        total = 0
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                total += os.lstat(name, dir_fd=self.fd).st_blocks * 512
        return total

    def _sizes(self) -> dict[str, int]:
        return {step: self._size(names) for step, names in self._files().items()}

    def _may_drop(self, step: str) -> bool:
        if self.is_live(sandbox_of(step)) or step in self.spared:
            return False
        return bool(self.spared) or not self._is_locked("undoing")

    def _drop(self, step: str, names: list[str]) -> None:
        for name in (*names, f"{sandbox_of(step)}.live"):
            self.remove(name)

    def _make_room(self, size: int, on_disk: int) -> int:
        """Returns what is used afterwards. Nothing is dropped for a change that would not fit in any case."""
        files = self._files()
        sizes = {step: self._size(names) for step, names in files.items()}
        droppable = list(filter(self._may_drop, files))
        used = sum(sizes.values())
        spare = sum(sizes[step] for step in droppable)
        if used - spare + size > self.rules.size:
            cause = f"with what running sandboxes have kept, that would take more than {format_size(self.rules.size)}"
            raise CannotKeep("history.size", cause, "raise history.size in the rules, or add it to history.skip")
        if not self._disk_has(max(on_disk - spare, 0)):
            raise disk_is_full()
        for step in droppable:
            # A little more than is needed, so that a full history is not counted again for every change.
            if used + size <= self.rules.size * 0.95 and self._disk_has(on_disk):
                break
            self._drop(step, files[step])
            used -= sizes[step]
        return used

    def drop_expired(self) -> None:
        oldest = time.time_ns() - int(self.rules.keep * 1e9)
        for step, names in self._files().items():
            if started(step) >= oldest:
                break
            with contextlib.suppress(FileNotFoundError):
                if os.lstat(names[0], dir_fd=self.fd).st_mtime_ns < oldest and self._may_drop(step):
                    size = self._size(names)
                    self._drop(step, names)
                    self.give_back(size)


def disk_is_full() -> CannotKeep:
    remedy = "free some space there, or add it to history.skip in the rules"
    return CannotKeep("history", "the disk that holds the history is full", remedy)
