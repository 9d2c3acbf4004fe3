"""Writes a step's journal and the side files with its contents, reserving room in the history first."""

import contextlib
import os
from collections.abc import Iterator

from intentcage.daemon.files import copies
from intentcage.daemon.stores.history.unprivileged import journal
from intentcage.daemon.stores.history.unprivileged.folder import CannotKeep, HistoryFolder
from intentcage.daemon.stores.history.unprivileged.states import SET_ID, FileState
from intentcage.daemon.stores.history.unprivileged.worth import Worth
from intentcage.kernel.files import closing, own_path
from intentcage.protocol.units import format_size

_BLOCK = 4096  # the disk space of even the shortest journal
_MOST_INLINE = 1 << 18  # limit on evictable contents in a journal, where they cannot be evicted

Place = tuple[int, int] | None


class StepFiles:
    def __init__(self, folder: HistoryFolder, name: str, header: journal.Header) -> None:
        self._folder = folder
        self._name = name
        self._is_undo = bool(header.undoes)
        self.is_complete = False
        self._size = 0
        self._taken = 0
        self._inline = 0
        self._names: list[str] = []  # the side files, numbered from 1
        self._packs: dict[Worth, tuple[int, int]] = {}  # number and descriptor of each side file of small contents
        self._refused: set[Worth] = set()
        self._has_thinned = False
        self._unwritten: list[bytes] = []  # buffered entries, which are never refused and so can wait
        self.take(_BLOCK)
        self._fd = folder.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        try:
            self.append(header)
            self.began = os.fstat(self._fd).st_mtime_ns  # from the coarse clock that file timestamps use
        except BaseException:
            os.close(self._fd)
            folder.remove(name)
            raise

    def _take(self, size: int, worth: Worth, *, on_disk: bool = True) -> None:
        self._folder.take(size, worth, on_disk=on_disk, own=self._name)
        self._taken += size

    def take(self, size: int) -> None:
        """Reserves room for journal entries. An undo may exceed the limit, or a full history could not be undone."""
        try:
            self._take(size, Worth.ORIGINAL)
        except CannotKeep:
            if not self._is_undo:
                raise

    def append(self, record: journal.Header | journal.Record, *, reserving: int = 1) -> None:
        entry = journal.entry(record)
        self.take(reserving * len(entry))
        self.flush(entry)

    def append_later(self, record: journal.Record) -> None:
        self._unwritten.append(journal.entry(record))

    def flush(self, entry: bytes = b"") -> None:
        entries = b"".join([*self._unwritten, entry])
        try:
            copies.write_at(self._fd, entries, self._size)
        except OSError:
            os.ftruncate(self._fd, self._size)
            raise
        self._size += len(entries)
        self._unwritten.clear()

    def append_with(self, record: journal.Record, content: bytes) -> int:
        """Appends a record with a content for which `store_small` has reserved room. Returns the content's offset."""
        entry = journal.entry(record, content)
        self.take(len(entry) - len(content))
        self.flush(entry)
        return self._size - len(content)

    def name_of(self, number: int) -> str:
        return self._names[number - 1] if number else self._name

    def _new_number(self, worth: Worth) -> int:
        self._names.append(f"{self._name}.{len(self._names) + 1}{worth.value}")
        return len(self._names)

    @contextlib.contextmanager
    def _if_there_is_room(self, worth: Worth) -> Iterator[None]:
        """Ignores a failure to save build output or the session's own version: no change is denied for those."""
        if worth in (Worth.OWN, Worth.EARLIER) and not self._has_thinned:
            self._has_thinned = True
            self._folder.thin()
        try:
            yield
        except (CannotKeep, OSError):
            if not (worth.is_own or worth.is_output):
                raise

    def has_inline_room(self, size: int) -> bool:
        return self._inline + size <= _MOST_INLINE

    def store_small(self, content: bytes, worth: Worth) -> tuple[int, Place]:
        """Returns the side file's number and the content's place. With 0, the caller must put it in the journal."""
        if worth is Worth.ORIGINAL or self.has_inline_room(len(content)):
            try:
                self._take(len(content), worth)
                self._inline += 0 if worth is Worth.ORIGINAL else max(len(content), _BLOCK)
                return 0, None
            except CannotKeep:
                if not (worth.is_own or worth.is_output):
                    raise
        with self._if_there_is_room(worth):
            if worth not in self._refused:
                self._refused.add(worth)  # remember a refusal: a rescan for each file would be too slow
                self._take(len(content), worth)
                self._refused.remove(worth)
                return self._pack(content, worth)
        return self._new_number(worth), (0, len(content))

    def _pack(self, content: bytes, worth: Worth) -> tuple[int, Place]:
        if worth not in self._packs:
            number = self._new_number(worth)
            self._packs[worth] = number, self._folder.open(self.name_of(number), os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        number, fd = self._packs[worth]
        copies.write_at(fd, content, offset := os.fstat(fd).st_size)
        return number, (offset, len(content))

    def store_large(self, pinned: int, state: FileState, worth: Worth, *, going: bool) -> tuple[int, bool]:
        """Returns the side file's number, and whether that is a hard link to the original instead of a copy."""
        name = self.name_of(number := self._new_number(worth))
        space = min(os.fstat(pinned).st_blocks * 512, state.size)
        if space > self._folder.rules.largest:
            if worth.is_own:
                return number, False
            raise CannotKeep(
                "history.largest",
                f"it is larger than {format_size(self._folder.rules.largest)}",
                "raise history.largest in the rules, or add it to history.skip",
            )
        may_link = going and state.links == 1 and not state.mode & SET_ID
        with self._if_there_is_room(worth):
            self._take(space, worth, on_disk=not (may_link and state.identity[0] == os.fstat(self._folder.fd).st_dev))
            if may_link:
                with contextlib.suppress(OSError):  # link(2) fails across mounts, or for another user's file
                    os.link(own_path(pinned), name, dst_dir_fd=self._folder.fd, follow_symlinks=True)
                    return number, True
            try:
                made = self._folder.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
                with closing(made) as target, copies.reading(pinned) as source:
                    copies.copy_content(source, target)
            except OSError:
                self._folder.remove(name)
                raise
        return number, False

    def remove_unwritten(self, number: int) -> None:
        with contextlib.suppress(OSError):
            self.flush(journal.entry(journal.Unwritten(number)))
            self._folder.remove(self.name_of(number))

    def show_life(self) -> None:
        """Touches the journal. After a crash, its mtime says until when changes may have been this step's."""
        os.utime(self._fd)

    def close(self, last: journal.Finished | None) -> None:
        """If `last` is None, deletes the step."""
        for _, fd in self._packs.values():
            os.close(fd)
        with closing(self._fd), contextlib.suppress(OSError):
            if last:
                self.flush(journal.entry(last))
            else:
                for name in (self._name, *self._names):
                    self._folder.remove(name)
                self._folder.give_back(self._taken)
            self.is_complete = True
