"""Lends the terminal to a question, and gives it back to the agent as it was."""

import contextlib
import os
import re
import time
from collections.abc import Iterator

from intentcage.cli.terminal import streams
from intentcage.client import Command

_MODE = re.compile(rb"\x1b\[\?([\d;]{1,64})([hl])")
_OTHER_SCREEN = frozenset({b"47", b"1047", b"1049"})
# The mouse, the focus and pasting would type into the answer, and a frame that is held back would hide the question.
_IN_THE_WAY = frozenset({b"1000", b"1002", b"1003", b"1004", b"2004", b"2026", b"2031"})
_CURSOR = b"25"
_CLEAR = b"\x1b[0m\x1b[H\x1b[2J"
_PLAIN_KEYS, _EARLIER_KEYS = b"\x1b[>0u", b"\x1b[<u"  # kitty's keyboard protocol


class Screen:
    def __init__(self) -> None:
        self.agent: Command | None = None
        self._on = {_CURSOR}
        self._tail = b""

    def see(self, data: bytes) -> None:
        """Each piece of the agent's output."""
        for numbers, state in _MODE.findall(data := self._tail + data):
            named = set(numbers.split(b";")) & {_CURSOR, *_OTHER_SCREEN, *_IN_THE_WAY}
            self._on = self._on | named if state == b"h" else self._on - named
        self._tail = data[-80:]

    @contextlib.contextmanager
    def lent(self, terminal: int) -> Iterator[None]:
        """The question stands on the other screen. If the agent is there already, it is made to draw anew."""
        taken = bool(self._on & _OTHER_SCREEN)
        modes = sorted(self._on & _IN_THE_WAY)
        off, on = (b"".join(b"\x1b[?%b%b" % (mode, state) for mode in modes) for state in (b"l", b"h"))
        os.write(terminal, b"\x18" + off + (b"" if taken else b"\x1b[?1049h") + _CLEAR + _PLAIN_KEYS)
        try:
            yield
        finally:
            cursor = b"" if _CURSOR in self._on else b"\x1b[?25l"
            os.write(terminal, _EARLIER_KEYS + (_CLEAR if taken else b"\x1b[?1049l") + on + cursor)
            if taken and self.agent:
                rows, columns = streams.terminal_size()
                self.agent.resize(rows, columns - 1)
                time.sleep(0.2)
                self.agent.resize(rows, columns)
