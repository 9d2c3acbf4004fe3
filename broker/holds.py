"""Calls that wait for the daemon or the keeper before they are decided. They take no thread, and hold up no other call.

A handler is held at its verdict, before it has done anything. When the reply comes, it runs again from the start. To
the caller it is a slow disk: only a fatal signal wakes it.
"""

import errno
from collections.abc import Callable

from intentcage.broker.messages import Ask, Reply
from intentcage.kernel.libc import error

MOST_HELD = 256


class Hold(Exception):
    """With a question for the daemon, or with the ticket of one that the keeper has been asked."""

    def __init__(self, question: Callable[[int], Ask] | int) -> None:
        self.question = question


class Holds:
    """All methods are called with the sandbox's lock."""

    def __init__(self) -> None:
        # By ticket: the calling thread, and what to do with the reply. None stands for an interruption.
        self._held: dict[int, tuple[int, Callable[[Reply | None], None]] | None] = {}

    @property
    def full(self) -> bool:
        return len(self._held) >= MOST_HELD

    def asking(self, question: Callable[[int], Ask]) -> Exception:
        """What a handler raises to have the daemon asked."""
        return error(errno.EAGAIN) if self.full else Hold(question)

    def threads(self) -> list[int]:
        return [held[0] for held in self._held.values() if held]

    def add(self, ticket: int, thread: int, resume: Callable[[Reply | None], None]) -> None:
        self._held[ticket] = thread, resume

    def deliver(self, reply: Reply) -> bool:
        """Returns whether the reply was for a held call."""
        if reply.ticket not in self._held:
            return False
        if held := self._held.pop(reply.ticket):
            held[1](reply)
        return True

    def interrupt(self, threads: frozenset[int]) -> None:
        for ticket, held in self._held.items():
            if held and held[0] in threads:
                self._held[ticket] = None  # its question is still open, and counts
                held[1](None)
