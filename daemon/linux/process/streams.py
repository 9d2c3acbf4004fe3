"""Makes a command's standard streams. They belong to the sandbox's user, so that /dev/stderr can be opened."""

import contextlib
import os
from typing import NamedTuple

from intentcage.kernel import terminals
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.messages import Spawn


class Streams(NamedTuple):
    inner: dict[int, int]  # by number in the command
    outer: list[int]  # in the order of Spawn's reply
    terminal: int | None


def make(
    request: Spawn, devpts: int, owner: tuple[int, int], inner: contextlib.ExitStack, outer: contextlib.ExitStack
) -> Streams:
    streams = Streams({}, [], None)

    def add(ours: int, theirs: int, numbers: list[int]) -> None:
        outer.callback(os.close, ours)
        inner.callback(os.close, theirs)
        os.fchown(theirs, *owner)
        streams.outer.append(ours)
        streams.inner.update(dict.fromkeys(numbers, theirs))

    groups = [[0], [1, 2]] if request.merge_output else [[0], [1], [2]]
    if request.terminal:
        groups = [[number] for number in sorted(set(request.piped or ()))]
        on_terminal = [number for number in range(3) if [number] not in groups]
        if not on_terminal:
            raise IntentcageError("a command with a terminal needs at least one standard stream on it")
        add(*terminals.open_pair(devpts, request.terminal.rows, request.terminal.columns), on_terminal)
        streams = streams._replace(terminal=on_terminal[0])
    for numbers in groups:
        reading, writing = os.pipe()
        add(*((writing, reading) if numbers == [0] else (reading, writing)), numbers)
    return streams
