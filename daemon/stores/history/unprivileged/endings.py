"""Detects when a running step is done with a path: it has changed the file, and has closed it.

Later changes are attributed to someone else, until the step asks about the path again. The broker reports every change
to the keeper, except changes of mode and times, and the removal of a file that the step has just created.
"""

import contextlib
import heapq
import time
from collections.abc import Callable, Iterator

import msgspec

from intentcage.broker.keeper_protocol import Change
from intentcage.daemon.stores.history.unprivileged import states
from intentcage.daemon.stores.history.unprivileged.states import SMALL, FileState, Identity, Roots
from intentcage.daemon.stores.history.unprivileged.writers import Writers, Wrote
from intentcage.kernel import openers

_FIRST_LOOK_SECONDS = 0.004
_LONGEST_WAIT_SECONDS = 1.0
_PATIENCE_SECONDS = 2.0  # how long a busy keeper postpones its checks
_LOOKS_AT_ONCE = 20
_MOST_HELD = 32 << 20
_JOURNALS = b"-journal", b"-wal"


class End(msgspec.Struct, frozen=True, gc=False):
    state: FileState | None
    content: bytes | None = None
    is_past: bool = False  # someone else has changed the file since


class _Use(msgspec.Struct, gc=False):
    asked: FileState | None  # the path's state at the step's last request
    change: Change
    made: bool = False
    shared: bool = False
    end: End | None = None
    due: float = 0.0  # 0: no check is scheduled
    wait: float = _FIRST_LOOK_SECONDS


def _version(state: FileState | None) -> tuple[object, ...] | None:
    return (state.identity, state.changed, state.modified, state.size) if state else None


class Endings:
    def __init__(self, roots: Roots, writers: Writers, wants_digest: Callable[[Identity], bool]) -> None:
        self._roots = roots
        self._writers = writers
        self._wants_digest = wants_digest
        self._uses: dict[bytes, _Use] = {}
        self._paths: dict[Identity, bytes] = {}  # of the files that were opened to write, or have an end
        self._looks: list[tuple[float, bytes]] = []
        self._held = 0

    def _plan(self, path: bytes, use: _Use, wait: float) -> None:
        if (due := time.monotonic() + wait) < use.due or not use.due:
            use.due = due
            heapq.heappush(self._looks, (due, path))

    def _resume(self, path: bytes, use: _Use) -> None:
        self._held -= len(use.end.content or b"") if use.end else 0
        use.end = None
        use.wait = _FIRST_LOOK_SECONDS
        self._plan(path, use, use.wait)

    def asked(self, path: bytes, change: Change, state: FileState | None) -> None:
        """Records that the step is about to change `path`, which is now in `state`."""
        if b"/.git/objects/" in path:  # git objects are numerous and immutable
            return
        use = self._uses.setdefault(path, _Use(state, change))
        use.asked = state
        use.change = change
        use.made = change is Change.MAKE or (use.made and change is Change.METADATA)
        self._resume(path, use)
        if state and change is Change.WRITE:
            other = self._paths.get(state.identity, path)
            if other != path and state.links > 1 and other in self._uses:
                self._resume(other, self._uses[other])
            self._paths[state.identity] = path

    def hurry(self, identity: Identity) -> None:
        """Checks the file at once, since it has just been closed."""
        if (path := self._paths.get(identity)) and (use := self._uses.get(path)) and not use.end:
            use.wait = _FIRST_LOOK_SECONDS / 8
            self._plan(path, use, 0)

    @property
    def next_look(self) -> float | None:
        return self._looks[0][0] if self._looks else None

    def look(self, *, busy: bool) -> Iterator[bytes]:
        """Checks a few of the paths that are due. Yields those that the step is now done with."""
        until = time.monotonic() - (_PATIENCE_SECONDS if busy else 0)
        for _ in range(_LOOKS_AT_ONCE):
            if not self._looks or self._looks[0][0] > until:
                return
            due, path = heapq.heappop(self._looks)
            if (use := self._uses.get(path)) and use.due == due:
                use.due = 0.0
                with contextlib.suppress(OSError), self._roots.pinned(path) as pinned:
                    self._look_at(path, use, pinned)
                if use.end:
                    yield path

    def _has_acted(self, use: _Use, state: FileState | None) -> bool:
        """Whether the announced change has happened: the broker performs it some time after its request."""
        if not state or not use.asked or state.identity != use.asked.identity:
            return state != use.asked
        if use.change is Change.WRITE and self._writers.has_closed(state.identity):
            return True
        return use.change in (Change.WRITE, Change.METADATA) and _version(state) != _version(use.asked)

    def _look_at(self, path: bytes, use: _Use, pinned: int | None) -> None:
        state = None if pinned is None else states.state_at(path, pinned)
        if state and (state.is_folder or state.links > 1):  # it can change through another path
            return
        is_done = self._has_acted(use, state)
        if is_done and (pinned is None or not state or not state.is_regular):
            use.end = End(state)
        elif is_done and state and pinned is not None:
            self._end_file(path, use, state, pinned)
        if not use.end and (is_done or use.wait < _LONGEST_WAIT_SECONDS):
            use.wait = min(2 * use.wait, _LONGEST_WAIT_SECONDS)
            self._plan(path, use, use.wait)

    def _end_file(self, path: bytes, use: _Use, state: FileState, pinned: int) -> None:
        if self._writers.is_expected_open(state.identity) or openers.is_open(pinned, to_write=True) is not False:
            return
        content = None
        if state.size <= SMALL and self._wants_digest(state.identity):
            content = states.read_small(pinned, state.size)
            state = msgspec.structs.replace(state, digest=states.digest_of(content))
        if not states.is_still(state, pinned):
            return
        self._judge_writes(path, use, self._writers.take_verdict(state.identity, pinned))
        if use.end:
            return
        if content is not None and (b"\0" in content or self._held + len(content) > _MOST_HELD):
            content = None
        self._held += len(content or b"")
        use.end = End(state, content)
        self._paths[state.identity] = path
        if state.size > SMALL:  # a large file has no digest that would reveal a later write
            self._writers.watch(state.identity, pinned)
        else:
            self._writers.forget(state.identity)

    def _judge_writes(self, path: bytes, use: _Use, verdict: Wrote) -> None:
        """If the step only held the file open while another process wrote to it, the step has not changed it."""
        has_journal = any(path + ending in self._uses for ending in _JOURNALS)
        if verdict is Wrote.OTHERS_LATER or (verdict is Wrote.OTHERS and not has_journal):
            use.end = End(use.asked, is_past=True)
        elif verdict is not Wrote.SANDBOX:
            use.shared = True

    def _verdict(self, path: bytes, now: FileState) -> Wrote:
        if not self._writers.is_watched(now.identity):
            return Wrote.SANDBOX
        with self._roots.open(path) as pinned:
            return self._writers.take_verdict(now.identity, pinned)

    def overtaken(self, path: bytes, now: FileState | None) -> End | None:
        """How the step left the path, if someone else has changed it since."""
        use = self._uses.get(path)
        if not use or not use.end or _version(left := use.end.state) == _version(now):
            return None
        if use.end.is_past:
            return use.end
        if not left or not now:
            return None if use.made and not now else use.end
        if (left.identity, left.size) != (now.identity, now.size):
            return use.end
        if left.digest:
            now = now if now.digest else self._roots.state(path, digest=True)
            return None if now and now.digest == left.digest else use.end
        if self._verdict(path, now) is Wrote.SANDBOX:
            return None
        use.end = msgspec.structs.replace(use.end, is_past=True)  # `take_verdict` answers only once
        return use.end

    def close(self, path: bytes, now: FileState | None) -> tuple[End | None, bool]:
        """Stops tracking the path. Returns `overtaken`'s result, and whether another process wrote concurrently."""
        if not (use := self._uses.get(path)):
            return None, False
        if not use.end and now:
            self._judge_writes(path, use, self._verdict(path, now))
        end = self.overtaken(path, now)
        self._held -= len(use.end.content or b"") if use.end else 0
        del self._uses[path]
        return end, use.shared

    def finish(self) -> None:
        for identity in self._paths:
            self._writers.forget(identity)
