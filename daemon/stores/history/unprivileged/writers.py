"""Distinguishes a sandbox's writes to a file from those of other processes.

inotify(7) does not say who wrote. But the keeper hears of each open for writing by its sandbox, and gets IN_CLOSE_WRITE
for anyone's close. Any extra close is another process's.
"""

import collections
import contextlib
import enum
import time

from intentcage.daemon.stores.history.unprivileged.states import Identity
from intentcage.kernel import inodes, openers

_MOST_WATCHES = 512  # leave inotify watches for the user's editors
_MOST_CALLS = 64
_BELIEVED_SECONDS = 0.5
_OPENS_AND_CLOSES = openers.IN_OPEN | openers.IN_CLOSE_WRITE | openers.IN_CLOSE_NOWRITE


class Wrote(enum.Enum):
    SANDBOX = enum.auto()  # or nobody
    BOTH = enum.auto()  # also when the writer is uncertain
    OTHERS = enum.auto()  # it changed only while another process had it open too
    OTHERS_LATER = enum.auto()  # it changed only after the sandbox had closed it


class _Watch:
    def __init__(self, number: int) -> None:
        self.number = number
        self.own = 0  # the sandbox's opens that are not closed yet
        self.awaited = 0  # the part of `own` that was announced, and has had no IN_OPEN yet
        self.asked_at = 0.0
        self.calls = collections.deque[int](maxlen=_MOST_CALLS)  # the latest that were announced
        self.others = 0  # other processes' opens that are not closed yet, readers included
        self.forget_writes()

    def forget_writes(self) -> None:
        self.unexplained = 0  # other opens that no reader's close has matched
        self.by_others = False  # another process has had it open for writing
        self.overlapped = False  # it did so while the sandbox had it open
        self.written_alone = False  # modified while no other process had it open. inotify misses mmap writes
        self.written_beside = False

    def note(self, mask: int) -> None:
        if mask & openers.IN_OPEN:
            self.others += not self.awaited
            self.unexplained += not self.awaited
            self.awaited = max(self.awaited - 1, 0)
        elif mask & openers.IN_MODIFY:
            self.written_alone |= not self.others
            self.written_beside |= bool(self.others)
        elif mask & openers.IN_CLOSE_WRITE:
            self.overlapped |= bool(self.own and self.others)
            self.by_others |= not self.own
            self.own = max(self.own - 1, 0)
            self.others = max(self.others - 1, 0)
        else:
            self.others = max(self.others - 1, 0)
            self.unexplained = max(self.unexplained - 1, 0)


class Writers:
    """Without inotify, or past its limits, all writes count as the sandbox's."""

    def __init__(self) -> None:
        self.fd = -1
        self._watches: dict[Identity, _Watch] = {}
        self._by_number: dict[int, Identity] = {}
        self.just_closed: list[Identity] = []

    def watch(self, identity: Identity, pinned: int) -> _Watch | None:
        if identity not in self._watches and len(self._watches) < _MOST_WATCHES:
            with contextlib.suppress(OSError):
                if self.fd < 0:
                    self.fd = openers.inotify()
                number = inodes.add_watch(self.fd, pinned, _OPENS_AND_CLOSES | openers.IN_MODIFY)
                self._watches[identity] = _Watch(number)
                self._by_number[number] = identity
        return self._watches.get(identity)

    def forget(self, identity: Identity) -> None:
        """Removes the watch, unless the sandbox still has the file open."""
        if (watch := self._watches.get(identity)) and not watch.own:
            openers.remove_watch(self.fd, watch.number)
            del self._watches[identity], self._by_number[watch.number]

    def forget_all(self) -> None:
        for identity, watch in list(self._watches.items()):
            watch.own = 0
            self.forget(identity)

    def _make_room(self) -> bool:
        """Removes the oldest watch that has nothing to report. Returns whether there was one."""
        idle = next(
            (identity for identity, x in self._watches.items() if not (x.own or x.by_others or x.unexplained)), None
        )
        if idle:
            self.forget(idle)
        return idle is not None

    def before_opening(self, identity: Identity, pinned: int, *, is_new: bool, call: int) -> None:
        """Counts an open for writing that the sandbox is about to do.

        With `is_new`, the command that created the file may still have it open. The same `call` may be announced
        twice: if our reply is slow, the native loop leaves it to the handlers, which ask again.
        """
        self.read_events()
        known = self._watches.get(identity)
        if not known and len(self._watches) >= _MOST_WATCHES and not self._make_room():
            return
        if known and known.own and call in known.calls:
            known.asked_at = time.monotonic()
            return
        awaited = known.awaited if known else 0
        is_expected = self.is_expected_open(identity)
        is_open = None
        if not known or (known.own and not is_expected):  # otherwise the count is reliable
            is_open = openers.is_open(pinned, to_write=True)
            self.read_events()
        if not (watch := self.watch(identity, pinned)):
            return
        if is_new and not known:
            watch.written_alone = True
        if is_open is False:
            watch.own = watch.others = awaited = 0
        elif is_open and is_new and not known:
            watch.own = 1
        elif is_open and not known:
            watch.by_others = True
        watch.own += 1
        watch.awaited = awaited + 1
        watch.calls.append(call)
        watch.asked_at = time.monotonic()

    def note_held(self, identity: Identity, pinned: int) -> None:
        """The sandbox has it open for writing already."""
        self.read_events()
        if watch := self.watch(identity, pinned):
            watch.own = max(watch.own, 1)

    def read_events(self) -> None:
        for number, mask in openers.events(self.fd) if self.fd >= 0 else ():
            if (identity := self._by_number.get(number)) and mask & openers.IN_IGNORED:
                del self._watches[identity], self._by_number[number]
            elif identity:
                self._watches[identity].note(mask)
                self.just_closed += [identity] if mask & openers.IN_CLOSE_WRITE else []

    def is_expected_open(self, identity: Identity) -> bool:
        """The count is trusted only briefly: an open may fail, and inotify coalesces identical consecutive events."""
        watch = self._watches.get(identity)
        return bool(watch and watch.own and time.monotonic() < watch.asked_at + _BELIEVED_SECONDS)

    def is_watched(self, identity: Identity) -> bool:
        return identity in self._watches

    def has_closed(self, identity: Identity) -> bool:
        """Whether all of the sandbox's announced opens are known to have happened and been closed."""
        return identity in self._watches and not self._watches[identity].own

    def take_verdict(self, identity: Identity, pinned: int) -> Wrote:
        """Who has written to the file since the last call."""
        is_open = identity in self._watches and openers.is_open(pinned, to_write=True)
        self.read_events()
        if not (watch := self._watches.get(identity)):
            return Wrote.SANDBOX
        by_others = watch.by_others or (is_open and not watch.own)
        if not by_others and watch.unexplained and watch.written_beside:  # inotify may have coalesced two closes
            by_others = not openers.is_open(pinned, to_write=False)
            self.read_events()
            by_others = by_others and watch.unexplained > 0
        is_theirs = watch.written_beside and not watch.written_alone
        whose = Wrote.BOTH if not is_theirs else Wrote.OTHERS if watch.overlapped else Wrote.OTHERS_LATER
        watch.forget_writes()
        if not is_open:
            watch.own = watch.awaited = 0
        return whose if by_others else Wrote.SANDBOX
