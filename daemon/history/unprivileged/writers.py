"""Tells a sandbox's writes to a file from those of other processes.

The kernel does not say who wrote. But a keeper hears of each time that its sandbox opens a file to write, and inotify
tells of each time that anyone closes one. A close too many is another process's.
"""

import contextlib
import enum
import time

from intentcage.daemon.history.unprivileged.states import Identity
from intentcage.kernel import files, openers

_MOST_WATCHES = 512  # the user's editors need theirs
_BELIEVED_SECONDS = 0.5
_OPENS_AND_CLOSES = openers.IN_OPEN | openers.IN_CLOSE_WRITE | openers.IN_CLOSE_NOWRITE


class Wrote(enum.Enum):
    SANDBOX = enum.auto()  # or nobody
    BOTH = enum.auto()  # as far as can be told
    OTHERS = enum.auto()  # it changed only while another process had it open too
    OTHERS_LATER = enum.auto()  # it changed only after the sandbox had closed it


class _Watch:
    def __init__(self, number: int) -> None:
        self.number = number
        self.own = 0  # the sandbox's opens that are not closed yet
        self.awaited = 0  # those of them that have not happened yet
        self.asked_at = 0.0
        self.may_be_repeated = False
        self.others = 0  # any other opens that are not closed yet, also those that only read
        self.forget_writes()

    def forget_writes(self) -> None:
        self.unexplained = 0  # other opens that no reader's close has matched
        self.by_others = False  # another process has had it open for writing
        self.overlapped = False  # and while the sandbox had
        self.written_alone = False  # while no other process had it open. inotify says nothing of a mapping
        self.written_beside = False

    def note(self, mask: int) -> None:
        if mask & openers.IN_OPEN:
            self.others += not self.awaited
            self.unexplained += not self.awaited
            self.awaited = max(self.awaited - 1, 0)
            self.may_be_repeated = False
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
                number = files.add_watch(self.fd, pinned, _OPENS_AND_CLOSES | openers.IN_MODIFY)
                self._watches[identity] = _Watch(number)
                self._by_number[number] = identity
        return self._watches.get(identity)

    def forget(self, identity: Identity) -> None:
        """Unless the sandbox still has it open."""
        if (watch := self._watches.get(identity)) and not watch.own:
            openers.remove_watch(self.fd, watch.number)
            del self._watches[identity], self._by_number[watch.number]

    def forget_all(self) -> None:
        for identity, watch in list(self._watches.items()):
            watch.own = 0
            self.forget(identity)

    def _make_room(self) -> bool:
        """The oldest watch that has nothing to tell."""
        idle = next(
            (identity for identity, x in self._watches.items() if not (x.own or x.by_others or x.unexplained)), None
        )
        if idle:
            self.forget(idle)
        return idle is not None

    def before_opening(self, identity: Identity, pinned: int, *, is_new: bool, may_be_repeated: bool) -> None:
        """The command that made a new file may still have it open. If we are slow, the native loop leaves its call to
        the handlers, which ask again."""
        self.read_events()
        known = self._watches.get(identity)
        if not known and len(self._watches) >= _MOST_WATCHES and not self._make_room():
            return
        if known and known.may_be_repeated:
            known.awaited = max(known.awaited - 1, 0)
            known.own = max(known.own - 1, 0)
        awaited = known.awaited if known else 0
        is_expected = self.is_expected_open(identity)
        is_open = None
        if not known or (known.own and not is_expected):  # or else the count tells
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
        watch.may_be_repeated = may_be_repeated
        watch.asked_at = time.monotonic()

    def read_events(self) -> None:
        for number, mask in openers.events(self.fd) if self.fd >= 0 else ():
            if (identity := self._by_number.get(number)) and mask & openers.IN_IGNORED:
                del self._watches[identity], self._by_number[number]
            elif identity:
                self._watches[identity].note(mask)
                self.just_closed += [identity] if mask & openers.IN_CLOSE_WRITE else []

    def is_expected_open(self, identity: Identity) -> bool:
        """After a while the count is not believed: an open may fail, and inotify joins two like events in a row."""
        watch = self._watches.get(identity)
        return bool(watch and watch.own and time.monotonic() < watch.asked_at + _BELIEVED_SECONDS)

    def is_watched(self, identity: Identity) -> bool:
        return identity in self._watches

    def has_closed(self, identity: Identity) -> bool:
        """Whether each open of the sandbox's is known to have come and gone."""
        return identity in self._watches and not self._watches[identity].own

    def take_verdict(self, identity: Identity, pinned: int) -> Wrote:
        """Who has written since this was last asked."""
        is_open = identity in self._watches and openers.is_open(pinned, to_write=True)
        self.read_events()
        if not (watch := self._watches.get(identity)):
            return Wrote.SANDBOX
        by_others = watch.by_others or (is_open and not watch.own)
        if not by_others and watch.unexplained and watch.written_beside:  # two closes may have come as one event
            by_others = not openers.is_open(pinned, to_write=False)
            self.read_events()
            by_others = by_others and watch.unexplained > 0
        is_theirs = watch.written_beside and not watch.written_alone
        whose = Wrote.BOTH if not is_theirs else Wrote.OTHERS if watch.overlapped else Wrote.OTHERS_LATER
        watch.forget_writes()
        if not is_open:
            watch.own = watch.awaited = 0
        return whose if by_others else Wrote.SANDBOX
