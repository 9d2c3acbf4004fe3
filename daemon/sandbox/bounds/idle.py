"""A sandbox with a name outlasts its clients, until it has been idle for too long."""

import re
from collections.abc import Callable

import trio

from intentcage.kernel import clock
from intentcage.protocol.errors import IntentcageError

IDLE_SECONDS = 3600.0

_NAME = re.compile(r"(?![0-9a-f]{12}$)\w[\w.-]{0,127}", re.ASCII)


def is_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def check_name(name: str) -> None:
    if not is_name(name):
        raise IntentcageError(
            f"{name[:140]!r} cannot name a sandbox. Use up to 128 letters, digits, `_`, `.` and `-`, "
            "and not 12 hexadecimal digits, which is an id."
        )


class IdleTimer:
    def __init__(self, seconds: float | None) -> None:
        self.seconds = seconds or IDLE_SECONDS
        self._clients = 0
        self._touched = clock.now()

    def touch(self) -> None:
        self._touched = max(self._touched, clock.now())

    def attach(self) -> None:
        self._clients += 1

    def detach(self) -> None:
        self._clients -= 1
        self._touched = clock.now()

    async def run_out(self, has_work: Callable[[], bool]) -> None:
        step = max(self.seconds / 4, 0.05)
        while True:
            now = clock.now()
            if self._clients or has_work():
                self._touched = now + step  # it may stay busy until we next look
            elif now >= self._touched + self.seconds:
                return
            await trio.sleep(min(step, self._touched + self.seconds - now))
