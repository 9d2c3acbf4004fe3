"""Asks the person at the terminal for an approval.

A command shares that terminal, and can make it type: terminals answer escape sequences. So the command's streams are
paused, what was typed before is thrown away, and only a whole line that is one of the words counts.
"""

import contextlib
import os
import select
import termios
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

from intentcage.client import Client, IntentcageError, Request, describe
from intentcage.protocol.oversight import Scope

_QUESTION = "Allow it? Type once, always (in this sandbox), {}no or never: "
_ON_USE = "A program opens a file that may hold a secret. What it reads, it can show to the model.\n"
# Ends a sequence that was left open, and undoes hidden text, margins, other character sets and reports of the mouse.
_PLAIN = b"\x18\x1b\\\x0f\x1b(B\x1b[0m\x1b[?7h\x1b[?25h\x1b7\x1b[r\x1b8"
_QUIET_SECONDS = 0.2
_LOOK_SECONDS = 0.25

Lent = Callable[[int], contextlib.AbstractContextManager[None]]
"""Goes around a question, and is given the terminal."""


class _Word(NamedTuple):
    meaning: str
    allow: bool
    scope: Scope
    placeholders: bool = False


def _words(request: Request) -> dict[str, _Word]:
    """Each `intentcage run` has a new sandbox, so for a secret that a program opens, to last is for the workspace."""
    lasting = Scope.WORKSPACE if request.is_on_use else Scope.SANDBOX
    words = {
        "workspace": _Word("the real values, from now on in this workspace", True, Scope.WORKSPACE),
        "always": _Word("the real values, in this sandbox", True, Scope.SANDBOX),
        "once": _Word("the real values, for this command", True, Scope.ONCE),
        "placeholders": _Word("its names with made-up values, from now on in this workspace", False, lasting, True),
        "no": _Word("nothing, in this sandbox", False, Scope.SANDBOX if request.is_on_use else Scope.ONCE),
        "never": _Word("nothing, from now on in this workspace", False, lasting),
    }
    lacking = {"workspace": not request.outside_mandate, "placeholders": not request.instead}
    return {word: each for word, each in words.items() if not lacking.get(word)}


class Prompt:
    def __init__(self, cage: Client, terminal: int, paused: Sequence[threading.Lock], lent: Lent | None) -> None:
        self._lent = lent
        self._cage = cage
        self._terminal = terminal
        self._paused = paused
        self._usual = termios.tcgetattr(terminal)
        self._usual[3] |= termios.ICANON | termios.ECHO
        self.asking = threading.Lock()

    @classmethod
    def at_terminal(
        cls, cage: Client, paused: Sequence[threading.Lock] = (), lent: Lent | None = None
    ) -> "Prompt | None":
        """Only for a job in the foreground that shows its errors on a terminal."""
        with contextlib.suppress(OSError):
            if os.tcgetpgrp(2) == os.getpgrp():
                return cls(cage, os.open("/dev/tty", os.O_RDWR), paused, lent)
        return None

    def _show(self, text: str) -> None:
        data = text.encode()
        while data:
            data = data[os.write(self._terminal, data) :]

    def _typed(self, seconds: float) -> bytes | None:
        return os.read(self._terminal, 4096) if select.select([self._terminal], [], [], seconds)[0] else None

    def _waits(self, request: Request) -> bool:
        return any(each.id == request.id for each in self._cage.requests())

    def ask(self, request: Request) -> None:
        with contextlib.suppress(IntentcageError, OSError, termios.error), contextlib.ExitStack() as stack:
            for lock in (self.asking, *self._paused):
                stack.enter_context(lock)
            stack.callback(termios.tcsetattr, self._terminal, termios.TCSADRAIN, termios.tcgetattr(self._terminal))
            termios.tcsetattr(self._terminal, termios.TCSADRAIN, self._usual)
            if self._lent and request.may_answer:
                stack.enter_context(self._lent(self._terminal))
            os.write(self._terminal, _PLAIN if self._paused else b"")
            self._show(f"\nintentcage needs an approval.\n{describe(request)}\n")
            if not request.may_answer:
                self._show(f"Waiting up to {request.seconds:.0f}s for someone whom the rules let answer.\n")
                return
            while self._typed(_QUIET_SECONDS):
                pass
            termios.tcflush(self._terminal, termios.TCIFLUSH)
            self._hear(request)

    def _hear(self, request: Request) -> None:
        question = _QUESTION.format("workspace (always here), " if request.outside_mandate else "")
        words = _words(request)
        if request.is_on_use:
            self._show(f"\n{_ON_USE}" + "".join(f"  {word:<14}{each.meaning}\n" for word, each in words.items()))
            question = "Allow it? Type one of these words: "
        self._show(question)
        while self._waits(request):
            if (line := self._typed(_LOOK_SECONDS)) is None:
                continue
            word = line.decode(errors="replace").strip().lower() if line else "no"
            if chosen := words.get(word):
                self._cage.answer(
                    request.id,
                    chosen.allow,
                    once=chosen.scope is Scope.ONCE,
                    for_sandbox=chosen.scope is Scope.SANDBOX,
                    for_workspace=chosen.scope is Scope.WORKSPACE,
                    placeholders=chosen.placeholders,
                )
                if request.is_on_use and chosen.scope is Scope.WORKSPACE:
                    embedded = " --embedded" * self._cage.is_embedded
                    self._show(f"To take it back: intentcage approvals forget {request.id}{embedded}\n")
                return
            self._show(question)
        self._show("\nIt is no longer waiting.\n")
