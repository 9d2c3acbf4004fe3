"""Records one step: each path's state before it is changed, and its final state."""

import contextlib
import errno
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from intentcage.broker.keeper_protocol import Change
from intentcage.daemon.stores.history.unprivileged import journal, slates, states
from intentcage.daemon.stores.history.unprivileged.endings import Endings
from intentcage.daemon.stores.history.unprivileged.folder import CannotKeep, HistoryFolder, disk_is_full, hashed
from intentcage.daemon.stores.history.unprivileged.journal import Header
from intentcage.daemon.stores.history.unprivileged.pointers import Pointers
from intentcage.daemon.stores.history.unprivileged.states import SET_ID, SMALL, FileState, Identity, Roots, Survey
from intentcage.daemon.stores.history.unprivileged.step_files import StepFiles
from intentcage.daemon.stores.history.unprivileged.steps import KeptContent
from intentcage.daemon.stores.history.unprivileged.tracked import Kinds
from intentcage.daemon.stores.history.unprivileged.worth import Origins, Worth
from intentcage.daemon.stores.history.unprivileged.writers import Writers
from intentcage.kernel.files import PATH_MAX
from intentcage.protocol.redaction import REDACTED

LIFE_SECONDS = 1.0

# The first small files that a step renames are saved too: a checkout on the host may rewrite or remove them.
_MOST_MOVED = 8 << 20
_SMALLEST_MOVED = 8 << 10
_SLATE_COST = 8 * slates.ROOM  # a short path takes several times more space in the journal than on a slate


@contextlib.contextmanager
def keeping() -> Iterator[None]:
    """Converts any OSError in the block to CannotKeep."""
    try:
        yield
    except OSError as problem:
        if problem.errno in (errno.ENOSPC, errno.EDQUOT):
            raise disk_is_full() from None
        cause = f"it cannot be saved ({problem.strerror})"
        raise CannotKeep("history", cause, "add it to history.skip in the rules") from None


class Recorder:
    """Saves a content once per inode, however many hard links it has, and only when it could be lost."""

    def __init__(
        self, folder: HistoryFolder, header: Header, roots: Roots, kinds: Kinds, origins: Origins, writers: Writers
    ) -> None:
        self.name = f"{time.time_ns()}-{hashed(header.workspace)}-{header.sandbox}"
        self.open_paths: dict[bytes, FileState | None] = {}
        self.changed = False  # counts only the paths that are closed
        self.on_content: Callable[[KeptContent], None] = lambda _: None
        self.before_opening: Callable[[FileState, int], None] = lambda *_: None
        self.kinds = kinds
        self.origins = origins
        self.endings = Endings(roots, writers, self._wants_digest)
        self._folder = folder
        self.roots = roots
        self._pointers = Pointers()
        self._earlier: dict[Identity, FileState] = {}  # pre-existing files, in the state that we first saw
        self._kept: dict[Identity, journal.Content] = {}
        self._linked: set[Identity] = set()  # the files that were saved as a hard link, not a copy
        self._skipped: set[bytes] = set()
        self._needed = False  # undoing other steps needs this one, even if it changed no path
        # A command with a token in its arguments may write it to a file, and the history must not get a copy.
        self._keeps_outcomes = not any(REDACTED in word for word in header.argv)
        self._room_for_moved = _MOST_MOVED
        self._slate = -1
        self._slate_read = 0
        self._slate_end = 0
        self._files = StepFiles(folder, self.name, header)

    def append(self, record: journal.Record) -> None:
        self._files.append(record)

    def note_skipped(self, top: bytes) -> None:
        if top not in self._skipped:
            self.append(journal.Skipped(top))
            self._skipped.add(top)

    def slate(self) -> tuple[int, int]:
        """The slate's descriptor and its free bytes. Raises CannotKeep or OSError.

        Every entry already on the slate must have been recorded.
        """
        if self._slate_end - self._slate_read < 2 * PATH_MAX:
            self._files.take(_SLATE_COST)
            self._slate_end = self._slate_read + slates.ROOM
        if self._slate < 0:
            self.append(journal.Slate(self.roots.paths, 0))
            self._slate = self._folder.open(self.name + slates.ENDING, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_APPEND)
        os.ftruncate(self._slate, self._slate_read)  # a full disk may have torn its last entry
        return self._slate, self._slate_end - self._slate_read

    @property
    def has_slate(self) -> bool:
        return self._slate >= 0

    def new_on_slate(self) -> list[slates.NewName]:
        if self._slate < 0:
            return []
        found, self._slate_read = slates.read(self._slate, self._slate_read, self.roots.paths)
        return found

    def note_new(self, names: list[slates.NewName]) -> None:
        """Records paths from the slate, and never refuses one. If the journal cannot be written, the slate is kept."""
        for moment, path in names:
            if top := self.kinds.skipped_top(path):
                with contextlib.suppress(CannotKeep, OSError):
                    self.note_skipped(top)
                continue
            if path not in self.open_paths:
                self.open_paths[path] = None
                self._files.append_later(journal.Was(path, moment, None))
            self._pointers.before(path, was_absent=True)
            self.endings.asked(path, Change.MAKE, None)

    def show_slate_read(self) -> None:
        with contextlib.suppress(OSError):
            self._files.flush(journal.entry(journal.Slate(self.roots.paths, self._slate_read)))

    def _open_path(self, path: bytes, state: FileState | None) -> None:
        if path in self.open_paths and self.endings.overtaken(path, state):
            self.hand_over(path)
        if path not in self.open_paths:
            # Also reserve room for the `Became` record, which must never be refused.
            self._files.append(journal.Was(path, time.time_ns(), state), reserving=2)
            self.open_paths[path] = state
            if state:
                self._earlier.setdefault(state.identity, state)
        self._pointers.before(path)

    def note(self, path: bytes, change: Change, *, may_be_lost: bool = False) -> None:
        """Saves what `change` would destroy. Raises CannotKeep or OSError.

        Here MOVE means the source of one file's rename, and SWAP its destination.
        """
        with self.roots.pinned(path) as fd:
            state = None if fd is None else states.state_at(path, fd)
            self._open_path(path, state)
            if state and state.is_regular and state.links > 1 and state.identity not in self._earlier:
                if state.identity[2] <= self._files.began:  # born before this step, so another step linked it here
                    self._earlier[state.identity] = state
                    self._needed = True
            if fd is not None and state and state.is_regular and state.identity in self._earlier:
                # An undo restores a set-id bit only on content from the history.
                if change in (Change.WRITE, Change.REMOVE) or state.mode & SET_ID or may_be_lost:
                    self._keep(path, fd, state, going=change is Change.REMOVE)
                elif change is Change.MOVE and state.size <= min(SMALL, self._room_for_moved):
                    self._room_for_moved -= max(state.size, _SMALLEST_MOVED)
                    with contextlib.suppress(CannotKeep, OSError):
                        self._keep(path, fd, state, going=False)
            self.endings.asked(path, change, state)
            if fd is not None and state and state.is_regular and change is Change.WRITE:
                self.before_opening(state, fd)

    def note_unless_skipped(self, path: bytes, change: Change, *, may_be_lost: bool = False) -> None:
        """Like `note`, but best effort for a tracked file in a skipped folder: the rules allow changing it anyway."""
        try:
            self.note(path, change, may_be_lost=may_be_lost)
        except CannotKeep:
            if not self.kinds.is_named_to_skip(path):
                raise
            self.open_paths.pop(path, None)
            self._files.append_later(journal.Became(path, None, True))
            self.note_skipped(path)

    @property
    def began(self) -> int:
        return self._files.began

    def beneath(self, path: bytes, new: bytes) -> Iterator[bytes]:
        """All that a rename moves, as suffixes of `path`. Does not enter a folder that is skipped at both ends."""
        state = self.roots.state(path)
        waiting = [(path, bool(state and state.is_folder))]
        while waiting:
            here, is_folder = waiting.pop()
            tail = here[len(path) :]
            yield tail
            if is_folder and not (self.kinds.skipped_top(here) and self.kinds.skipped_top(new + tail)):
                waiting += [(inner, folder) for inner, _, folder in self.roots.listing(here)]

    def _keep(self, path: bytes, pinned: int, state: FileState, *, going: bool) -> None:
        if state.identity in self._linked:  # the unlink failed, and a write would also change our hard link
            self._drop_content(state.identity)
        if state.identity in self._kept:
            return
        now = time.time_ns()
        if (earlier := self._earlier[state.identity]).size == state.size:  # its mtime may have been changed since
            state = replace(state, modified=earlier.modified)
        worth = self.origins.worth_of(state)
        worth = worth.as_output if self.kinds.is_output(path) else worth
        version = state.identity, state.size, state.modified
        if state.size <= SMALL and len(content := states.read_small(pinned, state.size)) <= SMALL:
            worth = Worth.ORIGINAL if worth is Worth.EARLIER else worth
            number, place = self._files.store_small(content, worth)
            record = journal.Content(*version, states.digest_of(content), now, number, worth, place)
            inline = b"" if number else content
            place = place or (self._files.append_with(record, inline), len(inline))
        else:
            number, is_linked = self._files.store_large(pinned, state, worth, going=going)
            self._linked.update([state.identity] if is_linked else [])
            record = journal.Content(*version, b"", now, number, worth)
            place = None
        if number:
            self.append(record)
        name = self._files.name_of(number)
        self.on_content(KeptContent(record, name, place, may_be_void=state.identity in self._linked))
        self._kept[state.identity] = record

    def _drop_content(self, identity: Identity) -> None:
        self._linked.discard(identity)
        if (content := self._kept.pop(identity, None)) and not content.digest:
            self._files.remove_unwritten(content.file)

    def _wants_digest(self, file: Identity) -> bool:
        """False for a file that was only renamed, which is never read."""
        return file not in self._earlier or file in self._kept

    def _survey(self) -> "contextlib.closing[Survey]":
        return contextlib.closing(Survey(self.roots, self._wants_digest))

    def _is_same(self, before: FileState | None, after: FileState | None) -> bool:
        content = self._kept.get(before.identity) if before else None
        if before and content and (content.size, content.modified) == (before.size, before.modified):
            before = replace(before, digest=content.digest)
            if after and not content.digest and before.identity not in self._linked and before.changed != after.changed:
                return False  # it may have been written, and its mtime reset
        return not states.is_change(before, after)

    def _keep_outcome(self, path: bytes, before: FileState | None, after: FileState, content: bytes | None) -> None:
        """Saves a changed text as a merge base. Also saves a few new files, so that their diff needs no later step."""
        if not self._keeps_outcomes or not after.digest or not (before or self._files.has_inline_room(after.size)):
            return
        if (b"/.git/" in path and not path.endswith(b"/config")) or self.kinds.is_output(path):
            return
        with contextlib.suppress(CannotKeep, OSError):
            if content is None or states.digest_of(content) != after.digest:
                content = self.roots.read_whole(path, SMALL)
            if b"\0" not in content and states.digest_of(content) == after.digest:
                number, place = self._files.store_small(content, Worth.OWN)
                record = journal.Outcome(after.digest, number, Worth.OWN, place)
                if number:
                    self._files.append_later(record)
                else:
                    self._files.append_with(record, content)

    def _has_new_log(self, path: bytes) -> bool:
        """Whether the step wrote to the database's WAL.

        SQLite may leave a transaction in the WAL only. The unchanged database file is then the earlier state.
        """
        log = self.roots.state(path + b"-wal") if len(os.path.basename(path)) < 250 else None
        return bool(log and log.size and log.modified >= self.began)

    def _close(self, path: bytes, survey: Survey, *, gone: bool = False) -> FileState | None:
        """Returns the state in which the step left the path. The journal records may still be buffered."""
        before = self.open_paths.pop(path)
        self._note_pointers(path)
        try:
            after = None if gone else survey.state(path)
            end, shared = self.endings.close(path, after)
            after = end.state if end else after
            same = self._is_same(before, after)
            if after and after.identity in self._linked:  # the file was not unlinked after all
                self._drop_content(after.identity)
                after = after if end else survey.state(path)  # removing our hard link changed its ctime and link count
            if same and after and after.links == 1 and after.size > SMALL and not self._has_new_log(path):
                if after.changed == self._earlier.get(after.identity, after).changed:
                    self._drop_content(after.identity)  # it was never written
        except OSError:  # leave the span open, as a crash would
            self.changed = True
            return None
        self._files.append_later(journal.Became(path, after, same))
        self.changed |= not same
        if shared:
            self._files.append_later(journal.Shared(path))
        elif after and after.is_regular and not same and self._is_written(before, after):
            self.origins.written(after)
            self._keep_outcome(path, before, after, end.content if end else survey.last_read)
        if before and after and after.is_regular and (before.changed, before.links) != (after.changed, after.links):
            self._needed |= after.links > 1 or after.size > SMALL
        return after

    def _is_written(self, before: FileState | None, after: FileState) -> bool:
        """Whether the step wrote the file, rather than renamed it here from a place that the history does not cover."""
        if after.identity in self._kept:
            return not before or not states.same_content(before, after)
        return after.identity not in self._earlier and after.changed >= after.identity[2] >= self.began

    def _note_pointers(self, path: bytes) -> None:
        for record in self._pointers.after(path):
            self._files.append_later(record)
            self.changed |= bool(record.moves)

    def look_for_ends(self, *, busy: bool) -> None:
        for path in self.endings.look(busy=busy):
            self._note_pointers(path)

    def hand_over(self, path: bytes, *, gone: bool = False) -> None:
        """Closes a path that someone else has changed, or is about to. `gone` means another step has recreated it."""
        with self._survey() as survey:
            after = self._close(path, survey, gone=gone)
        if after:
            self._earlier.pop(after.identity, None)
            self._kept.pop(after.identity, None)
        with contextlib.suppress(OSError):
            self._files.flush()

    def show_life(self) -> None:
        self._files.show_life()

    @contextlib.contextmanager
    def showing_life(self) -> Iterator[None]:
        """Updates the journal's mtime from a thread, during long work that writes no records."""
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
        """Returns the paths that the step created. A step that changed nothing is deleted."""
        with self._survey() as survey:
            new = [path for path, was in list(self.open_paths.items()) if self._close(path, survey) and not was]
        self.endings.finish()
        if not self._pointers.failed:
            self._files.append_later(journal.AllPointed())
        stays = self.changed or self._needed or self._skipped or worth_keeping
        self._files.close(journal.Finished(whole) if stays else None)
        if self._slate >= 0:
            os.close(self._slate)
            if self._files.is_complete:
                self._folder.remove(self.name + slates.ENDING)
        return new


@contextlib.contextmanager
def own_step(
    folder: HistoryFolder,
    roots: Roots,
    workspace: bytes,
    argv: list[str],
    *,
    session: str | None = None,
    undoes: list[str] | None = None,
    paths: list[bytes] | None = None,
) -> Iterator[Recorder]:
    """Records an apply, an undo or a redo as a step. `argv[1]` says which. Raises CannotKeep."""
    header = journal.Header(
        format=journal.FORMAT,
        workspace=workspace,
        sandbox=secrets.token_hex(6),
        session=session,
        command=argv[1],
        intent=argv[1],
        argv=argv,
        undoes=undoes or [],
        paths=paths,
        identity=states.identity_at(workspace),
    )
    with contextlib.ExitStack() as stack:
        with keeping():
            stack.enter_context(folder.living(header.sandbox))
            origins = Origins(folder.fd, session or header.sandbox)
            recorder = Recorder(folder, header, roots, Kinds(folder.rules, workspace), origins, Writers())
        yield recorder
