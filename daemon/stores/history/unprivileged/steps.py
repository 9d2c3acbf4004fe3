"""Reads steps back from their journals, and combines several into their net changes."""

import collections
import contextlib
import os
from collections.abc import Container, Iterable, Iterator

import msgspec
from msgspec.structs import replace

from intentcage.daemon.stores.history.unprivileged import journal, slates, states
from intentcage.daemon.stores.history.unprivileged.folder import HistoryFolder
from intentcage.daemon.stores.history.unprivileged.states import FileState, Identity, Roots
from intentcage.kernel.files import closing
from intentcage.policy.patterns import is_under
from intentcage.protocol.messages import Effect

_LAST_BREATH_NS = 2_000_000_000  # a keeper touches its journal each second, and its sandbox dies with it


class Span(msgspec.Struct, gc=False):
    """One path, from a step's first change until the step was done with it, or another step took over."""

    path: bytes
    time: int
    before: FileState | None
    after: FileState | None = None
    closed: bool = False
    same: bool = False
    foreign: bool = False  # someone else has changed the path too
    shared: bool = False  # they did so concurrently, so the two changes cannot be separated


class KeptContent(msgspec.Struct, frozen=True):
    record: journal.Content
    name: str  # the journal or side file that holds the bytes
    place: tuple[int, int] | None  # offset and length, or None for the whole file
    may_be_void: bool = False  # if true, a missing side file means that the content was never overwritten


class KeptOutcome(msgspec.Struct, frozen=True):
    name: str
    place: tuple[int, int]


class Relocation(msgspec.Struct, frozen=True):
    """Maps a step's paths to today's, after a folder has been renamed."""

    old: bytes = b""
    new: bytes = b""

    def __call__(self, path: bytes) -> bytes:
        return self.new + path[len(self.old) :] if self.old != self.new and is_under(path, self.old) else path


class Move(msgspec.Struct):
    """The net update of one ref over several records."""

    old: bytes | None
    new: bytes | None
    ended: int
    foreign: bool = False  # someone else has updated the ref in between


def joined_moves(records: Iterable[journal.Pointed]) -> dict[bytes, Move]:
    """Combines one repository's records. Two of them overlap in time if a step changes two files for one ref."""
    found: dict[bytes, Move] = {}
    for record in sorted(records, key=lambda each: each.began):
        for name, (old, new) in record.moves.items():
            move = found.setdefault(name, Move(old, old, 0))
            move.foreign |= record.began >= move.ended and old != move.new
            if record.ended >= move.ended:
                move.new, move.ended = new, record.ended
    return found


class StoredStep:
    def __init__(self, folder: HistoryFolder, name: str, header: journal.Header, moved: Relocation) -> None:
        self.name = name
        self.header = replace(header, workspace=moved(header.workspace))
        self.spans: list[Span] = []
        self.contents: list[KeptContent] = []
        self.outcomes: dict[bytes, KeptOutcome] = {}
        self.reborn: dict[Identity, Identity] = {}
        self.retimed: list[journal.Retimed] = []
        self.pointed: list[journal.Pointed] = []
        self.has_all_pointed = False
        self.skipped: list[bytes] = []
        self.stayed = journal.Stayed([], False)
        self.finished = False
        self.whole = False
        self._moved = moved
        live = folder.is_live(header.sandbox)
        with contextlib.ExitStack() as stack:
            slate = None
            with contextlib.suppress(FileNotFoundError):  # open the slate first: finishing the journal unlinks it
                slate = stack.enter_context(closing(folder.open(name + slates.ENDING)))
            fd = stack.enter_context(closing(folder.open(name)))
            self._read(fd, slate)
            self.last_life = os.fstat(fd).st_mtime_ns + (0 if self.finished else _LAST_BREATH_NS)
        self.running = live and not self.finished
        for span in self.spans if moved.old != moved.new else ():
            span.path = moved(span.path)

    @property
    def has_changed(self) -> bool:
        """Whether the step changed anything worth reporting."""
        changes = (span for span in self.spans if not span.same and not states.is_rewrite(span.before, span.after))
        return bool(
            self.skipped or any(x.old != x.new for x in joined_moves(self.pointed).values()) or next(changes, None)
        )

    def _file_of(self, record: journal.Content | journal.Outcome) -> str:
        return f"{self.name}.{record.file}{record.worth.value}" if record.file else self.name

    def _read_slate(self, fd: int, place: journal.Slate, latest: dict[bytes, Span]) -> None:
        for time, path in slates.read(fd, place.offset, place.roots)[0]:
            if path not in latest or (latest[path].closed and latest[path].time < time):
                latest[path] = Span(path, time, None)
                self.spans.append(latest[path])

    def _read(self, fd: int, slate: int | None) -> None:
        latest: dict[bytes, Span] = {}
        place = None
        unwritten = set()
        for record, offset, length in journal.read_records(fd, self.name):
            match record:
                case journal.Was():
                    latest[record.path] = Span(record.path, record.time, record.state)
                    self.spans.append(latest[record.path])
                case journal.Became() if span := latest.get(record.path):
                    span.after = record.state
                    span.same = record.same
                    span.closed = True
                case journal.Content():
                    at = record.place if record.file else (offset, length)
                    self.contents.append(KeptContent(record, self._file_of(record), at, self.header.format < 3))
                case journal.Outcome():
                    self.outcomes[record.digest] = KeptOutcome(self._file_of(record), record.place or (offset, length))
                case journal.Unwritten():
                    unwritten.add(record.file)
                case journal.Shared() if span := latest.get(record.path):
                    span.shared = span.foreign = True
                case journal.Pointed():
                    self.pointed.append(replace(record, common=self._moved(record.common)))
                case journal.AllPointed():
                    self.has_all_pointed = True
                case journal.Retimed():
                    self.retimed.append(record)
                case journal.Stayed():
                    self.stayed = replace(record, paths=list(map(self._moved, record.paths)))
                case journal.Reborn():
                    self.reborn[record.new] = record.old
                case journal.Skipped():
                    self.skipped.append(self._moved(record.path))
                case journal.Finished():
                    self.finished = True
                    self.whole = record.whole
                case journal.Slate():
                    place = record
        if place and slate is not None and not self.finished:
            self._read_slate(slate, place, latest)
        self.contents = [each for each in self.contents if each.record.file not in unwritten]
        digests = collections.defaultdict[tuple[Identity, int, int], list[journal.Content]](list)
        for each in self.contents:
            digests[each.record.identity, each.record.size, each.record.modified].append(each.record)
        for span in self.spans:
            if span.before and (kept := digests.get((span.before.identity, span.before.size, span.before.modified))):
                first = next((each for each in kept if each.time >= span.time), kept[-1])
                span.before = replace(span.before, digest=first.digest)

    def settled(self, roots: Roots) -> list[Span]:
        """The step's spans. A span that the journal leaves open is closed with the path's current state."""
        for span in self.spans:
            if not span.closed:
                try:
                    span.after = roots.state(span.path, digest=True)
                except OSError:
                    span.after = span.before
                span.closed = True
                span.same = not states.is_change(span.before, span.after)
                late = span.after and not span.after.is_folder and span.after.changed > self.last_life
                span.foreign = span.shared = bool(late) and not self.running
        return self.spans


class LinkedFile:
    """An inode that steps saw under several hard links. A change through one link shows under all."""

    def __init__(self, identity: Identity, visits: dict[StoredStep, list[Span]]) -> None:

        def first_met(visit: tuple[StoredStep, list[Span]]) -> int:
            """A step may have recorded a path long before it renamed the file to that path."""
            having = [span for span in visit[1] if span.before and span.before.identity == identity]
            return min(span.time for span in having or visit[1])

        self.foreign = False  # someone else has changed the file between two steps
        self._last: list[FileState] = []
        self._unseen_until = 0  # the end of a step that unlinked the file, and so recorded no final state
        until = 0
        for step, spans in sorted(visits.items(), key=first_met):
            met = next((span.before for span in spans if span.before and span.before.identity == identity), None)
            if until and met and met.changed > until and not self.was_left_as(met):
                self.foreign = True
            self.foreign |= any(span.foreign for span in spans)
            until = max(until, step.last_life)
            left = [span.after for span in spans if span.after and span.after.identity == identity]
            if not left:
                self._unseen_until = max(self._unseen_until, step.last_life)
            latest = max((state.changed for state in self._last + left), default=0)
            self._last = [state for state in self._last + left if state.changed == latest]

    def was_left_as(self, state: FileState) -> bool:
        return state.changed <= self._unseen_until or any(states.looks_alike(last, state) for last in self._last)


def linked_files(steps: list[StoredStep]) -> dict[Identity, LinkedFile]:
    """The inodes that appear under several paths. The steps must be `settled`."""
    met = [(span, step, state) for step in steps for span in step.spans for state in (span.before, span.after) if state]
    visits: dict[Identity, dict[StoredStep, list[Span]]] = {
        state.identity: {} for _, _, state in met if state.links > 1 and not state.is_folder
    }
    for span, step, state in sorted((each for each in met if each[2].identity in visits), key=lambda x: x[0].time):
        visits[state.identity].setdefault(step, []).append(span)
    return {
        identity: LinkedFile(identity, each)
        for identity, each in visits.items()
        if len({span.path for spans in each.values() for span in spans}) > 1
    }


def joined(spans: Iterable[Span], followed: Container[Identity] = ()) -> dict[bytes, Span]:
    """For each path: its state before the first span that changed it, and after the last.

    `followed` holds the inodes for which it is known that nobody else changed them in between.
    """
    found: dict[bytes, Span] = {}
    for span in sorted(spans, key=lambda span: (span.same, span.time)):
        if not (earlier := found.get(span.path)):
            found[span.path] = replace(span)
        elif not span.same:
            left, met = earlier.after, span.before
            known = left and met and left.identity == met.identity and met.identity in followed
            earlier.foreign |= span.foreign or not (known or states.looks_alike(left, met))
            earlier.shared |= span.shared
            earlier.after = span.after
            earlier.same = not states.is_change(earlier.before, earlier.after)
        elif (left := earlier.after) and (met := span.before) and span.after and span.time > earlier.time:
            if (left.identity, left.changed) == (met.identity, met.changed):
                earlier.after = replace(left, changed=span.after.changed)
    return found


def together(spans: Iterable[Span]) -> dict[bytes, Span]:
    """The joined spans of the paths that ended up changed."""
    return {path: span for path, span in joined(spans).items() if not span.same}


def effects(spans: dict[bytes, Span]) -> Iterator[tuple[Span, Effect, Span | None]]:
    """The changes in path order, each with the span of its rename source, if any. A renamed folder is one change."""
    gone = {span.before.identity: span for span in spans.values() if span.before and not span.after}
    moved: dict[bytes, Span] = {}
    for path, span in spans.items():
        if span.after and not span.before and (source := gone.get(span.after.identity)):
            if states.looks_alike(source.before, span.after):
                moved[path] = gone.pop(span.after.identity)
    sources = {source.path for source in moved.values()}
    for path in sorted(spans, key=lambda path: path.split(b"/")):
        span = spans[path]
        if source := moved.get(path):
            folder, name = os.path.split(path)
            if folder not in moved or source.path != os.path.join(moved[folder].path, name):
                yield span, Effect.MOVED, source
        elif path not in sources and not states.is_rewrite(span.before, span.after):
            yield span, Effect.MADE if not span.before else Effect.CHANGED if span.after else Effect.REMOVED, None
