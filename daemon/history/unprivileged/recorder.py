"""Writes one step: the earlier state of each path before it is changed, and at the end what became of it."""

import contextlib
import errno
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from intentcage.broker.messages import Change
from intentcage.daemon.files import copies
from intentcage.daemon.files.tree import closing
from intentcage.daemon.history.unprivileged import journal, slates, states
from intentcage.daemon.history.unprivileged.folder import CannotKeep, HistoryFolder, disk_is_full, hashed
from intentcage.daemon.history.unprivileged.journal import Header
from intentcage.daemon.history.unprivileged.states import SET_ID, SMALL, FileState, Identity, Roots, Survey
from intentcage.daemon.history.unprivileged.steps import KeptContent
from intentcage.kernel.files import PATH_MAX, own_path
from intentcage.policy.history import Skipping
from intentcage.protocol.units import format_size

LIFE_SECONDS = 1.0

_BLOCK = 4096  # what even the shortest journal takes
_SLATE_COST = 8 * slates.ROOM  # in the journal, a short name takes several times what it does on a slate


@contextlib.contextmanager
def keeping() -> Iterator[None]:
    """Whatever goes wrong in here becomes CannotKeep."""
    try:
        yield
    except OSError as problem:
        if problem.errno in (errno.ENOSPC, errno.EDQUOT):
            raise disk_is_full() from None
        cause = f"it cannot be saved ({problem.strerror})"
        raise CannotKeep("history", cause, "add it to history.skip in the rules") from None


class Recorder:
    """A content is kept once for each file, whatever its names, and only when it is about to be lost. So a move
    copies nothing."""

    def __init__(self, folder: HistoryFolder, header: Header, roots: Roots) -> None:
        self.name = f"{time.time_ns()}-{hashed(header.workspace)}-{header.sandbox}"
        self.open_paths: dict[bytes, FileState | None] = {}
        self.changed = False  # as far as paths were closed
        self.on_content: Callable[[KeptContent], None] = lambda _: None
        self._folder = folder
        self._roots = roots
        self._earlier: dict[Identity, FileState] = {}  # the files that were there before, as we first saw them
        self._kept: dict[Identity, journal.Content] = {}
        self._linked: set[Identity] = set()  # those that were kept by a second name
        self._needed = False  # to undo other steps, even if this one has changed no path
        self._files = 0
        self._size = 0
        self._slate = -1
        self._slate_read = 0
        self._slate_end = 0
        self._unwritten: list[bytes] = []  # entries that are never refused, and so can wait
        self._taken = _BLOCK
        folder.take(_BLOCK)
        self._fd = folder.open(self.name, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        try:
            self.append(header)
            self._began = os.fstat(self._fd).st_mtime_ns  # by the clock that files get their times from
        except BaseException:
            os.close(self._fd)
            folder.remove(self.name)
            raise

    def _take(self, size: int) -> None:
        self._folder.take(size)
        self._taken += size

    def append(self, record: Header | journal.Record, content: bytes = b"", *, counted: bool = True) -> None:
        entry = journal.entry(record, content)
        if counted:
            self._take(len(entry))
        self._write(entry)

    def _write(self, entry: bytes) -> None:
        entries = b"".join([*self._unwritten, entry])
        try:
            copies.write_at(self._fd, entries, self._size)
        except OSError:
            os.ftruncate(self._fd, self._size)
            raise
        self._size += len(entries)
        self._unwritten.clear()

    def slate(self) -> tuple[int, int]:
        """Its descriptor, and the room on it. All that is on it must have been noted. Raises CannotKeep or OSError."""
        if self._slate_end - self._slate_read < 2 * PATH_MAX:
            self._take(_SLATE_COST)
            self._slate_end = self._slate_read + slates.ROOM
        if self._slate < 0:
            self.append(journal.Slate(self._roots.paths, 0))
            self._slate = self._folder.open(self.name + slates.ENDING, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_APPEND)
        os.ftruncate(self._slate, self._slate_read)  # a full disk may have torn its last entry
        return self._slate, self._slate_end - self._slate_read

    @property
    def has_slate(self) -> bool:
        return self._slate >= 0

    def new_on_slate(self) -> list[slates.NewName]:
        if self._slate < 0:
            return []
        found, self._slate_read = slates.read(self._slate, self._slate_read, self._roots.paths)
        return found

    def note_new(self, names: list[slates.NewName]) -> None:
        """What the slate has is never refused. If the journal cannot take it, the slate stays."""
        for moment, path in names:
            if path not in self.open_paths:
                self.open_paths[path] = None
                self._unwritten.append(journal.entry(journal.Was(path, moment, None)))

    def show_slate_read(self) -> None:
        with contextlib.suppress(OSError):
            self._write(journal.entry(journal.Slate(self._roots.paths, self._slate_read)))

    def _open_path(self, path: bytes, state: FileState | None) -> None:
        if path not in self.open_paths:
            entry = journal.entry(journal.Was(path, time.time_ns(), state))
            self._take(2 * len(entry))  # also for what it becomes, which must not be refused
            self._write(entry)
            self.open_paths[path] = state
            if state:
                self._earlier.setdefault(state.identity, state)

    def note(self, path: bytes, change: Change) -> None:
        """Raises CannotKeep or OSError."""
        if change is Change.MAKE and path in self.open_paths:
            return
        with self._roots.pinned(path) as fd:
            state = None if fd is None else states.state_at(path, fd)
            self._open_path(path, state)
            if state and state.is_regular and state.links > 1 and state.identity not in self._earlier:
                if state.identity[2] <= self._began:  # it is older than this step, so another one linked it here
                    self._earlier[state.identity] = state
                    self._needed = True
            if fd is not None and state and state.is_regular and state.identity in self._earlier:
                # A set-id bit is only ever put back on content from the history.
                if change in (Change.WRITE, Change.REMOVE) or state.mode & SET_ID:
                    self._keep(fd, state, going=change is Change.REMOVE)

    def beneath(self, path: bytes, skipping: Skipping, new: bytes) -> Iterator[bytes]:
        """What a move carries along, as tails of `path`. A folder that is skipped in both places is not entered."""
        state = self._roots.state(path)
        waiting = [(path, bool(state and state.is_folder))]
        while waiting:
            here, is_folder = waiting.pop()
            tail = here[len(path) :]
            yield tail
            if is_folder and not (skipping.top_of(here) and skipping.top_of(new + tail)):
                waiting += [(inner, folder) for inner, _, folder in self._roots.listing(here)]

    def _keep(self, pinned: int, state: FileState, *, going: bool) -> None:
        if state.identity in self._linked:  # its removal failed, and it must not change under its second name
            self._drop_content(state.identity)
        if state.identity in self._kept:
            return
        now = time.time_ns()
        if (earlier := self._earlier[state.identity]).size == state.size:  # it may have been given another time since
            state = replace(state, modified=earlier.modified)
        if state.size <= SMALL and len(content := states.read_small(pinned, state.size)) <= SMALL:
            record = journal.Content(state.identity, state.size, state.modified, states.digest_of(content), now, 0)
            self.append(record, content)
            self.on_content(KeptContent(record, self.name, self._size - len(content), len(content)))
        else:
            self._files += 1
            record = journal.Content(state.identity, state.size, state.modified, b"", now, self._files)
            self._keep_large(pinned, state, going=going)
            self.append(record)
            self.on_content(KeptContent(record, f"{self.name}.{record.file}", 0, 0))
        self._kept[state.identity] = record

    def _keep_large(self, pinned: int, state: FileState, *, going: bool) -> None:
        name = f"{self.name}.{self._files}"
        space = min(os.fstat(pinned).st_blocks * 512, state.size)
        if space > self._folder.rules.largest:
            raise CannotKeep(
                "history.largest",
                f"it is larger than {format_size(self._folder.rules.largest)}",
                "raise history.largest in the rules, or add it to history.skip",
            )
        may_link = going and state.links == 1 and not state.mode & SET_ID
        self._folder.take(space, on_disk=not (may_link and state.identity[0] == os.fstat(self._folder.fd).st_dev))
        self._taken += space
        if may_link:
            with contextlib.suppress(OSError):  # it is on another mount, or another user's
                os.link(own_path(pinned), name, dst_dir_fd=self._folder.fd, follow_symlinks=True)
                self._linked.add(state.identity)
                return
        try:
            made = self._folder.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
            with closing(made) as target, copies.reading(pinned) as source:
                copies.copy_content(source, target)
        except OSError:
            self._folder.remove(name)
            raise

    def _drop_content(self, identity: Identity) -> None:
        self._linked.discard(identity)
        if (content := self._kept.pop(identity, None)) and content.file:
            self._folder.remove(f"{self.name}.{content.file}")

    def _survey(self) -> "contextlib.closing[Survey]":
        """A file that was only moved is not read."""
        return contextlib.closing(Survey(self._roots, lambda file: file not in self._earlier or file in self._kept))

    def _is_same(self, before: FileState | None, after: FileState | None) -> bool:
        content = self._kept.get(before.identity) if before else None
        if before and content and (content.size, content.modified) == (before.size, before.modified):
            before = replace(before, digest=content.digest)
            if after and content.file and before.identity not in self._linked and before.changed != after.changed:
                return False  # it may have been written, and given its old time again
        return not states.is_change(before, after)

    def _close(self, path: bytes, present: Callable[[bytes], FileState | None]) -> FileState | None:
        """It leaves its record in `_unwritten`."""
        before = self.open_paths.pop(path)
        try:
            after = present(path)
            same = self._is_same(before, after)
            if after and after.identity in self._linked:  # the file itself still has it
                self._drop_content(after.identity)
                after = present(path)  # losing its second name has changed its state
        except OSError:  # then it is as if we had died
            self.changed = True
            return None
        self._unwritten.append(journal.entry(journal.Became(path, after, same)))
        self.changed |= not same
        if before and after and after.is_regular and (before.changed, before.links) != (after.changed, after.links):
            self._needed |= after.links > 1 or after.size > SMALL
        if same and after and after.links == 1 and after.size > SMALL:
            if after.changed == self._earlier.get(after.identity, after).changed:
                self._drop_content(after.identity)  # it was never written
        return after

    def hand_over(self, path: bytes, *, gone: bool = False) -> None:
        """Another step is about to change this path, or has found that it was `gone`, and made it again."""
        with self._survey() as survey:
            after = self._close(path, (lambda _: None) if gone else survey.state)
        if after:
            self._earlier.pop(after.identity, None)
            self._kept.pop(after.identity, None)
        with contextlib.suppress(OSError):
            self._write(b"")

    def show_life(self) -> None:
        """If we die, the journal's time says until when changes can have been this step's."""
        os.utime(self._fd)

    @contextlib.contextmanager
    def showing_life(self) -> Iterator[None]:
        """For work that goes on without a word to the journal."""
        done = threading.Event()

        def beat() -> None:
            while not done.wait(LIFE_SECONDS):
                with contextlib.suppress(OSError):
                    self.show_life()

        thread = threading.Thread(target=beat, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def finish(self, *, whole: bool = True, worth_keeping: bool = False) -> list[bytes]:
        """Returns the paths that are new. A step that has changed nothing is dropped."""
        with self._survey() as survey:
            new = [path for path, was in list(self.open_paths.items()) if self._close(path, survey.state) and not was]
        if self._slate >= 0:
            os.close(self._slate)
        with closing(self._fd), contextlib.suppress(OSError):
            if self.changed or self._needed or worth_keeping:
                self.append(journal.Finished(whole), counted=False)
            else:
                for name in (self.name, *(f"{self.name}.{number + 1}" for number in range(self._files))):
                    self._folder.remove(name)
                self._folder.give_back(self._taken)
            if self._slate >= 0:
                self._folder.remove(self.name + slates.ENDING)
        return new


@contextlib.contextmanager
def own_step(
    folder: HistoryFolder,
    roots: Roots,
    workspace: bytes,
    argv: list[str],
    undoes: list[str],
    session: str | None = None,
) -> Iterator[Recorder]:
    """For an apply or an undo, whose name is the second of `argv`. Raises CannotKeep."""
    header = journal.Header(
        format=journal.FORMAT,
        workspace=workspace,
        sandbox=secrets.token_hex(6),
        session=session,
        command=argv[1],
        intent=argv[1],
        argv=argv,
        undoes=undoes,
    )
    with contextlib.ExitStack() as stack:
        with keeping():
            stack.enter_context(folder.living(header.sandbox))
            recorder = Recorder(folder, header, roots)
        yield recorder
