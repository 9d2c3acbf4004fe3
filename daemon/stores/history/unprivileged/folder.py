"""One user's history folder, and its size and age limits. Any number of keepers and jobs may share it.

TIME-WORKSPACE-SANDBOX     a step's journal. TIME is in nanoseconds, and WORKSPACE is a hash of its path
TIME-WORKSPACE-SANDBOX.N   one large saved content of that step, or many small ones. A suffix after N is their `Worth`
TIME-WORKSPACE-SANDBOX.new the step's slate, until the step is finished
SANDBOX.live               locked with flock(2) while that sandbox, apply or undo runs
used                       the bytes in use or reserved. It may be too high until the next recount
dropped                    the headers of recently evicted steps, so that an undo can say which are missing
left                       which large files steps have written
undoing                    locked by an undo. Meanwhile nothing else evicts a step
"""

import contextlib
import fcntl
import functools
import hashlib
import math
import os
import re
import time
from collections.abc import Collection, Iterator

from intentcage.daemon.stores.history.unprivileged import journal, room
from intentcage.daemon.stores.history.unprivileged.room import Stored
from intentcage.daemon.stores.history.unprivileged.worth import Worth
from intentcage.kernel.files import closing
from intentcage.policy.history import HistoryRules
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.units import format_size

_STEP = re.compile(r"\d{19}-[0-9a-f]{16}-[0-9a-f]{12}")
_OF_A_STEP = re.compile(rf"({_STEP.pattern})(?:\.new|\.\d+({'|'.join(each.value for each in Worth)}))?")
_MOST_DROPPED = 1 << 20  # bytes in `dropped` before it is rotated to `dropped.1`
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
        self.spared: Collection[str] = ()  # the files that our undo needs
        self._promised = 0

    def open(self, name: str, flags: int = os.O_RDONLY) -> int:
        return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=self.fd)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(name, dir_fd=self.fd)

    def _names(self) -> list[str]:
        """Lists through a new descriptor: btrfs lists only the entries that existed when the folder was opened."""
        with closing(os.open(".", os.O_DIRECTORY, dir_fd=self.fd)) as fd:
            return sorted(os.listdir(fd))

    def steps(self) -> list[str]:
        """Oldest first."""
        return list(filter(_STEP.fullmatch, self._names()))

    def header_of(self, step: str) -> journal.Header | None:
        if _STEP.fullmatch(step):
            with contextlib.suppress(FileNotFoundError), closing(self.open(step)) as fd:  # it has just been dropped
                return journal.read_header(fd, step)
        return None

    def dropped(self) -> dict[str, journal.Header]:
        found: dict[str, journal.Header] = {}
        for name in ("dropped.1", "dropped"):
            with contextlib.suppress(FileNotFoundError), closing(self.open(name)) as fd:
                found.update(journal.read_dropped(fd))
        return found

    @contextlib.contextmanager
    def locked(self, name: str) -> Iterator[int]:
        while True:
            with closing(self.open(name, os.O_RDWR | os.O_CREAT)) as fd:
                fcntl.flock(fd, fcntl.LOCK_EX)
                if os.fstat(fd).st_nlink:  # else the lock file was unlinked as stale while we waited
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
        """Holds the sandbox's `.live` lock, which protects its steps from eviction."""
        with self.locked(f"{sandbox}.live"):
            try:
                yield
            finally:
                with contextlib.suppress(OSError):
                    self.remove(f"{sandbox}.live")
                    self.give_back(0)

    def take(self, size: int, worth: Worth = Worth.ORIGINAL, *, on_disk: bool = True, own: str = "") -> None:
        """Reserves `size` bytes for the step `own`. Raises CannotKeep if evicting lesser content cannot make room."""
        needed = size if on_disk else 0
        if size > self._promised:
            with self.locked("used") as counter:
                used = self._read(counter) - self._promised
                if used + size > self.rules.size or not self._disk_has(needed):
                    used = self._make_room(size, needed, worth, own)
                self._promised = max(size, min(_PROMISED_AT_ONCE, (self.rules.size - used) // 8))
                self._write(counter, used + self._promised)
        self._promised -= size

    def thin(self) -> None:
        """Evicts sessions' intermediate versions, oldest first, until they fit their share of the history."""
        with self.locked("used") as counter:
            if self._read(counter) > self.rules.size * room.OWN_SHARE:
                files = room.between(self._droppable(self._files()))
                excess = sum(each.size for each in files) - self.rules.size * room.OWN_SHARE
                for each in files:
                    if excess > 0:
                        self.remove(each.name)
                        excess -= each.size
                        self._write(counter, self._read(counter) - each.size)

    def give_back(self, size: int) -> None:
        """Releases `size` freed bytes, and the rest of our reservation."""
        with self.locked("used") as counter:
            self._write(counter, self._read(counter) - size - self._promised)
            self._promised = 0

    def _read(self, counter: int) -> int:
        raw = os.pread(counter, 8, 0)
        return int.from_bytes(raw, "little") if len(raw) == 8 else sum(each.size for each in self._files())

    @staticmethod
    def _write(counter: int, used: int) -> None:
        os.pwrite(counter, max(used, 0).to_bytes(8, "little"), 0)

    def _free(self) -> float:
        disk = os.fstatvfs(self.fd)
        return disk.f_bavail * disk.f_frsize if disk.f_blocks else math.inf

    def _disk_has(self, size: int) -> bool:
        return self._free() >= _with_margin(size)

    def _files(self, names: list[str] | None = None) -> list[Stored]:
        """Oldest first. A journal comes before its contents."""
        is_live = functools.cache(self.is_live)
        found = []
        for match in filter(None, map(_OF_A_STEP.fullmatch, self._names() if names is None else names)):
            with contextlib.suppress(FileNotFoundError):
                size = os.lstat(match[0], dir_fd=self.fd).st_blocks * 512
                found.append(Stored(match[0], match[1], Worth(match[2] or ""), size, is_live(sandbox_of(match[1]))))
        return found

    def _droppable(self, files: list[Stored]) -> list[Stored]:
        if not self.spared and self._is_locked("undoing"):
            return []
        # Protect the steps that we are undoing like a live sandbox's.
        return [x._replace(is_live=x.is_live or x.step in self.spared) for x in files if x.name not in self.spared]

    def _drop(self, file: Stored) -> None:
        if file.name == file.step:
            with contextlib.suppress(OSError, IntentcageError):
                if header := self.header_of(file.step):
                    self._note_dropped(journal.dropped_entry(file.step, header))
            self.remove(f"{sandbox_of(file.step)}.live")
        self.remove(file.name)

    def _note_dropped(self, entry: bytes) -> None:
        with closing(self.open("dropped", os.O_WRONLY | os.O_CREAT | os.O_APPEND)) as fd:
            size = os.fstat(fd).st_size
            if os.write(fd, entry) < len(entry):
                os.ftruncate(fd, size)
            elif size > _MOST_DROPPED:
                os.rename("dropped", "dropped.1", src_dir_fd=self.fd, dst_dir_fd=self.fd)

    def _make_room(self, size: int, on_disk: int, worth: Worth, own: str) -> int:
        """Evicts files, and returns the bytes in use afterwards. Evicts nothing if `size` would not fit anyway."""
        files = self._files()
        is_full = size + sum(x.size for x in files if x.worth is Worth.OWN) > self.rules.size * room.OWN_SHARE
        others = self._droppable([each for each in files if each.step != own])
        droppable = room.to_drop(others, worth, has_its_share=is_full)
        used = sum(each.size for each in files)
        spare = sum(each.size for each in droppable)
        if used - spare + size > self.rules.size:
            cause = f"with what running sandboxes have kept, that would take more than {format_size(self.rules.size)}"
            raise CannotKeep("history.size", cause, "raise history.size in the rules, or add it to history.skip")
        if not self._disk_has(max(on_disk - spare, 0)):
            raise disk_is_full()
        free = self._free()  # btrfs counts a removed file's blocks as free only some time later
        gone = set()
        for each in droppable:
            # Free a little extra, so that a full history is not rescanned for every change.
            wanted = self.rules.size * (0.95 if each.worth.is_own or each.name == each.step else 1)
            if each.step not in gone and used + size <= wanted and free >= _with_margin(on_disk):
                break
            self._drop(each)
            gone.add(each.name)
            used -= each.size
            free += each.size
        return used

    def drop_expired(self) -> None:
        oldest = time.time_ns() - int(self.rules.keep * 1e9)
        names = [name for name in self._names() if _STEP.match(name) and started(name) < oldest]
        recent = set()
        for each in self._droppable(self._files(names)) if names else ():
            with contextlib.suppress(FileNotFoundError):
                if each.name == each.step and os.lstat(each.name, dir_fd=self.fd).st_mtime_ns >= oldest:
                    recent.add(each.step)
                if each.step not in recent and not each.is_live:
                    self._drop(each)
                    self.give_back(each.size)


def _with_margin(size: int) -> int:
    return size + min(size, _LEFT_FREE)


def disk_is_full() -> CannotKeep:
    remedy = "free some space there, or add it to history.skip in the rules"
    return CannotKeep("history", "the disk that holds the history is full", remedy)
