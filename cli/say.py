"""One line for the person at the terminal."""

import contextlib
import os

from intentcage.protocol.words import printable


def say(message: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"intentcage: {printable(message)}\n".encode())
