"""Has the keeper save a path's state before a handler changes it."""

import collections
import contextlib
import select
import socket
from collections.abc import Callable
from contextlib import AbstractContextManager

from intentcage.broker import keeper_protocol
from intentcage.broker.holds import Hold, Holds
from intentcage.broker.keeper_protocol import Change, Keep, NotKept
from intentcage.broker.messages import Reply
from intentcage.policy.history import Skipping

_MOST_REMEMBERED = 100_000
_GONE = NotKept("history", "it cannot be kept in the history, since the sandbox's keeper has died")

Answers = dict[Keep, NotKept | None]


class Keeping:
    """All methods are called with the sandbox's lock."""

    def __init__(
        self,
        keeper: socket.socket,
        lock: AbstractContextManager[object],
        holds: Holds,
        start: Callable[[Callable[[], None]], object],
        forget_natively: Callable[..., None],
    ) -> None:
        """The native loop remembers what was kept too. Whichever of us changes a path has the other forget it."""
        self._forget_natively = forget_natively
        self._keeper = keeper
        self._lock = lock
        self._holds = holds
        self._start_thread = start
        self._owed = collections.deque[tuple[int, Keep, Answers]]()
        self._tickets = 0
        self._listening = False
        self._kept: dict[bytes, tuple[str, str]] = {}  # whose change of a path was last kept
        self._skipped: dict[Keep, bool] = {}  # false for a skipped folder with files that git tracks

    def keep(self, request: Keep, skipping: Skipping, answers: Answers) -> NotKept | None:
        """Raises Hold if the keeper takes a while. The call's `answers` have the outcome when it is handled again."""
        tops = [skipping.top_of(path) for path in (request.path, request.other) if path]
        if all(tops) and all(self._is_left_out(request, top, answers) for top in tops if top):
            return None
        self._forget_natively(request.path)
        self._forget_natively(request.other)
        owner = request.lease, request.command
        if request.change is Change.METADATA and self._kept.get(request.path) == owner:
            return None
        if refusal := self._answer(request, answers):
            return refusal
        if len(self._kept) >= _MOST_REMEMBERED:
            self._kept.clear()
        if request.other:
            self._kept.pop(request.path, None)
            self._kept.pop(request.other, None)
        else:
            self._kept[request.path] = owner
        return None

    def _answer(self, request: Keep, answers: Answers) -> NotKept | None:
        if request not in answers:
            self._ask(request, answers)
        return answers[request]

    def _is_left_out(self, request: Keep, top: bytes, answers: Answers) -> bool:
        """The history says once in which skipped folder something was changed."""
        question = Keep(request.lease, request.command, Change.SKIPPED, top)
        if len(self._skipped) >= _MOST_REMEMBERED:
            self._skipped.clear()
        if question not in self._skipped:
            self._skipped[question] = self._answer(question, answers) is None
        return self._skipped[question]

    def forget(self, path: bytes | None = None) -> None:
        """When another file has come to lie at a path or, without one, at any number of them."""
        if path is None:
            self._kept.clear()
            self._forget_natively()
        else:
            self.has_changed(path)
            self._forget_natively(path)

    def has_changed(self, path: bytes) -> None:
        self._kept.pop(path, None)

    def vouch_for(self, commits: list[bytes]) -> None:
        for packet in keeper_protocol.vouching(commits):
            self._send(packet)

    def _send(self, packet: bytes) -> None:
        with contextlib.suppress(ConnectionError):  # the answer says so
            self._keeper.send(packet)

    def _has_answer(self, milliseconds: int | None) -> bool:
        events = select.poll()
        events.register(self._keeper, select.POLLIN)
        return bool(events.poll(milliseconds))

    def _receive(self) -> NotKept | None:
        with contextlib.suppress(ConnectionError):
            if packet := self._keeper.recv(keeper_protocol.LONGEST):
                return keeper_protocol.read_reply(packet)
        return _GONE

    def _ask(self, request: Keep, answers: Answers) -> None:
        self._send(keeper_protocol.request(request))
        if not self._listening and self._has_answer(keeper_protocol.AT_ONCE_MS):
            answers[request] = self._receive()
            return
        self._tickets -= 1  # the daemon's are not negative
        self._owed.append((self._tickets, request, answers))
        if not self._listening:
            self._listening = True
            self._start_thread(self._listen)
        raise Hold(self._tickets)

    def _listen(self) -> None:
        while True:
            self._has_answer(None)
            with self._lock:
                ticket, request, answers = self._owed.popleft()
                answers[request] = self._receive()
                self._holds.deliver(Reply(ticket))
                if not self._owed:
                    self._listening = False
                    return
