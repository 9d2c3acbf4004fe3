"""Turns records into lines of JSON, and hands them to the log's files, its followers and the journal."""

import collections
import contextlib
import datetime
import os
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator

import msgspec
import trio

from intentcage.daemon.log.counts import Counts
from intentcage.daemon.log.file import LogFile
from intentcage.daemon.log.fold import FloodFolding, Timed
from intentcage.daemon.log.follow import Follower
from intentcage.daemon.log.journal import Journal
from intentcage.daemon.log.ledger import Ledger, Whose
from intentcage.protocol.log import chain
from intentcage.protocol.log.records import VERSION, Record
from intentcage.protocol.log.words import inert

__all__ = ["Log", "LogFile", "SandboxLog", "warn"]

FOLD_SECONDS = 1.0

_LOCK_LOOK_SECONDS = 0.001
_encode = msgspec.json.Encoder().encode


def warn(event: str, **fields: object) -> None:
    """The daemon's own log. structlog is loaded only now: most embedded daemons never need it."""
    import sys

    try:
        import structlog
    except (OSError, ImportError):  # no descriptor is free, and our caller has a sandbox to end
        with contextlib.suppress(OSError):
            print(f"event={event!r}", *(f"{key}={value!r}" for key, value in fields.items()), file=sys.stderr)
        return

    renderer = structlog.processors.LogfmtRenderer(key_order=["timestamp", "event"])
    steps = [structlog.processors.TimeStamper(fmt="iso"), structlog.processors.format_exc_info, renderer]
    with contextlib.suppress(OSError):
        structlog.wrap_logger(structlog.PrintLogger(sys.stderr), processors=steps).warning(event, **fields)  # type: ignore[arg-type]


def _bodies(of: Whose, records: list[Timed]) -> list[bytes]:
    """Each lacks its end, which differs from chain to chain."""
    whose = _encode({"sandbox": of.sandbox, "uid": of.uid} | ({"session": of.session} if of.session else {}))[1:-1]
    bodies = []
    for moment, record in records:
        when = _encode(datetime.datetime.fromtimestamp(moment, datetime.UTC))
        bodies.append(inert(b'{"v":%d,"time":%b,%b,%b' % (VERSION, when, whose, _encode(record)[1:-1])))
    return bodies


class Log:
    """Only for the thread that runs trio."""

    def __init__(self, file: LogFile | None, journal: Journal | None = None, ledger: Ledger | None = None) -> None:
        self.file = file
        self._ledger = ledger
        self.counts = Counts()
        self.followers: set[Follower] = set()
        self._journal = journal or (Journal() if Journal.is_ours(os.environ) else None)
        self._head = chain.START  # of the stream, where there is no file
        self._lost = {"file": 0, "sandbox_file": 0, "follower": 0}
        self._nursery: trio.Nursery | None = None
        self._backlog = collections.deque[tuple[LogFile | None, Callable[[], object]]]()
        self._drained = trio.Event()

    @contextlib.asynccontextmanager
    async def waiting_aside(self) -> AsyncIterator[None]:
        """Inside this, a record whose file is locked by another program waits in memory, and the loop goes on."""
        async with trio.open_nursery() as self._nursery:
            try:
                yield
            finally:
                self._nursery.cancel_scope.cancel()
                self._nursery = None
                while self._backlog:
                    self._backlog.popleft()[1]()

    def _locked_file(self, own: LogFile | None) -> LogFile | None:
        if own and own.must_wait():
            return own
        if self.file and self.file.must_wait():
            if own:
                own.unlock()
            return self.file
        return None

    async def _until_free(self, own: LogFile | None) -> None:
        while file := self._locked_file(own):
            began = time.monotonic()
            await trio.sleep(_LOCK_LOOK_SECONDS)
            file.waited(time.monotonic() - began)

    async def _drain(self) -> None:
        while self._backlog:
            await self._until_free(self._backlog[0][0])
            self._backlog.popleft()[1]()
            if len(self._backlog) % 64 == 63:
                await trio.lowlevel.checkpoint()
        self._drained.set()

    def defer(self, own: LogFile | None, write: Callable[[], object]) -> bool:
        """Returns False if `write` can be called now, without a wait and in its turn."""
        if self._nursery is None or not (self._backlog or self._locked_file(own)):
            return False
        if not self._backlog:
            self._drained = trio.Event()
            self._nursery.start_soon(self._drain)
        self._backlog.append((own, write))
        return True

    async def drained(self) -> None:
        """Until all that was written so far is in the files."""
        if self._backlog:
            await self._drained.wait()

    async def ready(self, own: LogFile | None) -> None:
        """The next record goes straight to the files, if no await comes before it."""
        while self._backlog or self._locked_file(own):
            await self.drained()
            await self._until_free(own)

    def write(self, record: Record, uid: int) -> OSError | None:
        """A record that belongs to no sandbox."""
        return SandboxLog(self, None, uid, None).write(record)

    @contextlib.contextmanager
    def follow(self, wanted: Callable[[str | None, int], bool]) -> Iterator[Follower]:
        """From now on. `wanted` is asked with a record's sandbox and uid."""
        self.followers.add(follower := Follower(wanted))
        try:
            yield follower
        finally:
            self.followers.remove(follower)
            self._lost["follower"] += follower.missed

    def end_what_a_crash_left(self) -> None:
        for whose, records in self._ledger.left_by_the_dead() if self._ledger else ():
            if self.deliver(whose, records, None):
                return  # the next daemon tries again

    def reopen(self) -> None:
        try:
            if self.file:
                self.file.reopen()
        except OSError as problem:
            warn("cannot open the decision log again", cause=problem.strerror)

    def lost(self) -> dict[str, int]:
        followers = self._lost["follower"] + sum(follower.missed for follower in self.followers)
        return {**self._lost, "follower": followers, "journal": self._journal.missed if self._journal else 0}

    def heard(self, sandbox: str | None, uid: int) -> bool:
        return bool(self.file or self._journal) or any(each.wanted(sandbox, uid) for each in self.followers)

    def deliver(self, whose: Whose, records: list[Timed], own: LogFile | None) -> OSError | None:
        sandbox, uid, _ = whose
        records = self._ledger.completed(whose, records) if self._ledger else records
        bodies = _bodies(whose, records)
        failure = None
        if self.file:
            lines, failure = self.file.append(bodies)
            if failure:
                self._lost["file"] += len(bodies)
            elif self._ledger:
                self._ledger.note(whose, records)
        elif self.heard(sandbox, uid):
            lines, self._head = chain.extend(self._head, bodies)
        else:
            lines = []
        size = sum(map(len, lines))
        for follower in self.followers:
            if follower.wanted(sandbox, uid):
                follower.add(lines, size)
        if self._journal:
            self._journal.send(sandbox, records, lines)
        if own and (own_failure := own.append(bodies)[1]):
            self._lost["sandbox_file"] += len(bodies)
            return own_failure
        return failure


class SandboxLog:
    """One sandbox's records go to the daemon's log, and to the caller's if it gave one."""

    def __init__(
        self, log: Log, sandbox: str | None, uid: int, own: LogFile | None, session: str | None = None
    ) -> None:
        self._log = log
        self._whose = Whose(sandbox, uid, session)
        self._sandbox = sandbox
        self._uid = uid
        self._own = None if own and log.file and own.is_same(log.file) else own
        self._folder = FloodFolding()
        self._clock: trio.CancelScope | None = None
        self._failing = False
        self.on_failure: Callable[[OSError], None] = lambda _: None

    async def ready(self) -> None:
        await self._log.ready(self._own)

    async def drained(self) -> None:
        await self._log.drained()

    def write_all(self, records: Iterable[Timed]) -> OSError | None:
        every = list(records)
        self._log.counts.add(every)
        if not self._own and not self._log.heard(self._sandbox, self._uid):
            return None
        failure = self._deliver(self._folder.fold(every))
        if self._folder.busy and not self._clock:
            self._clock = trio.CancelScope()
            trio.lowlevel.spawn_system_task(self._write_counts, self._clock)
        return failure

    def write(self, record: Record) -> OSError | None:
        return self.write_all([(time.time(), record)])

    def _deliver(self, records: list[Timed]) -> OSError | None:
        if not records or self._log.defer(self._own, lambda: self._deliver_now(records)):
            return None
        return self._deliver_now(records)

    def _deliver_now(self, records: list[Timed]) -> OSError | None:
        failure = self._log.deliver(self._whose, records, self._own)
        if failure and not self._failing:
            warn("cannot write the decision log", sandbox=self._sandbox, cause=failure.strerror)
        self._failing = failure is not None
        if failure:
            self.on_failure(failure)
        return failure

    async def _write_counts(self, clock: trio.CancelScope) -> None:
        """A system task, since a sandbox's records begin before its nursery and outlast it. `close` ends it."""
        try:
            with clock:
                while self._folder.busy:
                    await trio.sleep(FOLD_SECONDS)
                    self._deliver(self._folder.end_period())
        except Exception as problem:  # trio would end the whole daemon
            warn("cannot write the count of a flood", sandbox=self._sandbox, exc_info=problem)
        finally:
            self._clock = None

    def close(self) -> None:
        """Before the caller's file is closed."""
        self._deliver(self._folder.counts())
        if self._clock:
            self._clock.cancel()
