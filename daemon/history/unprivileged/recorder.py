"""Writes one step: the earlier state of each path before it is changed, and at the end what became of it."""

import contextlib
import errno
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from intentcage.broker.keeper_protocol import Change
from intentcage.daemon.history.unprivileged import journal, slates, states
from intentcage.daemon.history.unprivileged.endings import Endings
from intentcage.daemon.history.unprivileged.folder import CannotKeep, HistoryFolder, disk_is_full, hashed
from intentcage.daemon.history.unprivileged.journal import Header
from intentcage.daemon.history.unprivileged.pointers import Pointers
from intentcage.daemon.history.unprivileged.states import SET_ID, SMALL, FileState, Identity, Roots, Survey
from intentcage.daemon.history.unprivileged.step_files import StepFiles
from intentcage.daemon.history.unprivileged.steps import KeptContent
from intentcage.daemon.history.unprivileged.tracked import Kinds
from intentcage.daemon.history.unprivileged.worth import Origins, Worth
from intentcage.daemon.history.unprivileged.writers import Writers
from intentcage.kernel.files import PATH_MAX
from intentcage.protocol.redaction import REDACTED

LIFE_SECONDS = 1.0

# The first small files that a step moves are kept too: a checkout on the host may write them anew, or remove them.
_MOST_MOVED = 8 << 20
_SMALLEST_MOVED = 8 << 10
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
    """A content is kept once for each file, whatever its names, and only when it may be lost."""

    def __init__(
        self, folder: HistoryFolder, header: Header, roots: Roots, kinds: Kinds, origins: Origins, writers: Writers
    ) -> None:
        self.name = f"{time.time_ns()}-{hashed(header.workspace)}-{header.sandbox}"
        self.open_paths: dict[bytes, FileState | None] = {}
        self.changed = False  # as far as paths were closed
        self.on_content: Callable[[KeptContent], None] = lambda _: None
        self.before_opening: Callable[[FileState, int], None] = lambda *_: None
        self.kinds = kinds
        self.origins = origins
        self.endings = Endings(roots, writers, self._wants_digest)
        self._folder = folder
        self._roots = roots
        self._pointers = Pointers()
        self._earlier: dict[Identity, FileState] = {}  # the files that were there before, as we first saw them
        self._kept: dict[Identity, journal.Content] = {}
        self._linked: set[Identity] = set()  # those that were kept by a second name
        self._skipped: set[bytes] = set()
        self._needed = False  # to undo other steps, even if this one has changed no path
        # A command with a token on its line may write that to a file, and the history is to have no copy of it.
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
        """Its descriptor, and the room on it. All that is on it must have been noted. Raises CannotKeep or OSError."""
        if self._slate_end - self._slate_read < 2 * PATH_MAX:
            self._files.take(_SLATE_COST)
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
            self._files.flush(journal.entry(journal.Slate(self._roots.paths, self._slate_read)))

    def _open_path(self, path: bytes, state: FileState | None) -> None:
        if path in self.open_paths and self.endings.overtaken(path, state):
            self.hand_over(path)
        if path not in self.open_paths:
            # Also for what it becomes, which must not be refused.
            self._files.append(journal.Was(path, time.time_ns(), state), reserving=2)
            self.open_paths[path] = state
            if state:
                self._earlier.setdefault(state.identity, state)
        self._pointers.before(path)

    def note(self, path: bytes, change: Change, *, may_be_lost: bool = False) -> None:
        """MOVE stands for the old name of one file, and SWAP for a new name. Raises CannotKeep or OSError."""
        with self._roots.pinned(path) as fd:
            state = None if fd is None else states.state_at(path, fd)
            self._open_path(path, state)
            if state and state.is_regular and state.links > 1 and state.identity not in self._earlier:
                if state.identity[2] <= self._files.began:  # it is older than this step, so another one linked it here
                    self._earlier[state.identity] = state
                    self._needed = True
            if fd is not None and state and state.is_regular and state.identity in self._earlier:
                # A set-id bit is only ever put back on content from the history.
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
        """A tracked file in a skipped folder is kept if it can be. The rules let it be changed in any case."""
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
        """What a move carries along, as tails of `path`. A folder that is skipped in both places is not entered."""
        state = self._roots.state(path)
        waiting = [(path, bool(state and state.is_folder))]
        while waiting:
            here, is_folder = waiting.pop()
            tail = here[len(path) :]
            yield tail
            if is_folder and not (self.kinds.skipped_top(here) and self.kinds.skipped_top(new + tail)):
                waiting += [(inner, folder) for inner, _, folder in self._roots.listing(here)]

    def _keep(self, path: bytes, pinned: int, state: FileState, *, going: bool) -> None:
        if state.identity in self._linked:  # its removal failed, and it must not change under its second name
            self._drop_content(state.identity)
        if state.identity in self._kept:
            return
        now = time.time_ns()
        if (earlier := self._earlier[state.identity]).size == state.size:  # it may have been given another time since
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
        """A file that was only moved is not read."""
        return file not in self._earlier or file in self._kept

    def _survey(self) -> "contextlib.closing[Survey]":
        return contextlib.closing(Survey(self._roots, self._wants_digest))

    def _is_same(self, before: FileState | None, after: FileState | None) -> bool:
        content = self._kept.get(before.identity) if before else None
        if before and content and (content.size, content.modified) == (before.size, before.modified):
            before = replace(before, digest=content.digest)
            if after and not content.digest and before.identity not in self._linked and before.changed != after.changed:
                return False  # it may have been written, and given its old time again
        return not states.is_change(before, after)

    def _keep_outcome(self, path: bytes, before: FileState | None, after: FileState, content: bytes | None) -> None:
        """A changed text, for a merge. A few new ones too, so that their diff needs no later step."""
        if not self._keeps_outcomes or not after.digest or not (before or self._files.has_inline_room(after.size)):
            return
        if (b"/.git/" in path and not path.endswith(b"/config")) or self.kinds.is_output(path):
            return
        with contextlib.suppress(CannotKeep, OSError):
            if content is None or states.digest_of(content) != after.digest:
                content = self._roots.read_whole(path, SMALL)
            if b"\0" not in content and states.digest_of(content) == after.digest:
                number, place = self._files.store_small(content, Worth.OWN)
                record = journal.Outcome(after.digest, number, Worth.OWN, place)
                if number:
                    self._files.append_later(record)
                else:
                    self._files.append_with(record, content)

    def _has_new_log(self, path: bytes) -> bool:
        """SQLite may leave a transaction in its log alone. The database without it is then the earlier state."""
        log = self._roots.state(path + b"-wal") if len(os.path.basename(path)) < 250 else None
        return bool(log and log.size and log.modified >= self.began)

    def _close(self, path: bytes, survey: Survey, *, gone: bool = False) -> FileState | None:
        """Returns the state in which the step left the path. Its records may be unwritten yet."""
        before = self.open_paths.pop(path)
        self._note_pointers(path)
        try:
            after = None if gone else survey.state(path)
            end, shared = self.endings.close(path, after)
            after = end.state if end else after
            same = self._is_same(before, after)
            if after and after.identity in self._linked:  # the file itself still has it
                self._drop_content(after.identity)
                after = after if end else survey.state(path)  # losing its second name has changed its state
            if same and after and after.links == 1 and after.size > SMALL and not self._has_new_log(path):
                if after.changed == self._earlier.get(after.identity, after).changed:
                    self._drop_content(after.identity)  # it was never written
        except OSError:  # then it is as if we had died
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
        """Whether the step has written it, and has not just moved it here from where the history does not look."""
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
        """Someone else has changed this path, or is about to. With `gone`, another step has made it anew."""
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
    """For an apply, an undo or a redo, whose name is the second of `argv`. Raises CannotKeep."""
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
