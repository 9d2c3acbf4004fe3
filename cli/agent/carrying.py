"""Carries a command's streams and signals between its sandbox and the shell that stands in for it in the agent's."""

import contextlib
import io
import os
import queue
import select
import threading
from collections.abc import Iterator

from intentcage.client import Command, IntentcageError, Result
from intentcage.client.streams import CHUNK, read_some
from intentcage.inside import shell
from intentcage.inside.shell import Line

Pieces = Iterator[shell.Piece]

_MOST_LATE = 1 << 21


def to_its_end(command: Command, line: Line, pieces: Pieces) -> Result:
    over = threading.Event()
    threading.Thread(target=_heed, args=(command, line, pieces, over), daemon=True).start()
    with open(os.eventfd(0), "r+b", 0) as ended:
        (copying := threading.Thread(target=_copy, args=(command, line, ended.fileno()), daemon=True)).start()
        try:
            return command.wait()
        finally:
            over.set()
            os.eventfd_write(ended.fileno(), 1)
            copying.join()


def _feed(command: Command, line: Line, waiting: queue.Queue[bytes]) -> None:
    with contextlib.closing(command.stdin):  # which may be closed already
        while data := waiting.get():
            with contextlib.suppress(OSError, ValueError):  # it reads no more, and so is sent no more
                while data:
                    data = data[command.stdin.write(data) :]
                line.send(shell.TAKEN, b"")


def _heed(command: Command, line: Line, pieces: Pieces, over: threading.Event) -> None:
    """If the agent's end goes before the command's, the command goes too."""
    waiting = queue.Queue[bytes]()
    threading.Thread(target=_feed, args=(command, line, waiting), daemon=True).start()
    for kind, data in pieces:
        with contextlib.suppress(ValueError, TypeError, OSError, IntentcageError):
            if kind == shell.SIGNAL:
                command.send_signal(int(data))
            elif kind == shell.SIZE:
                command.resize(*map(int, data.split()))
            elif waiting.qsize() <= shell.AHEAD:
                waiting.put(data)
    if not over.is_set():
        with contextlib.suppress(IntentcageError):
            command.kill()
    waiting.put(b"")


def _copy(command: Command, line: Line, ended: int) -> None:
    """Once the command has ended, only what is there already. What a background process writes later is dropped."""
    sources = {1: command.stdout, 2: command.stderr}
    kinds = {}
    for kind, source in sources.items():
        with contextlib.suppress(OSError):  # it is merged with the other
            kinds[source.fileno()] = kind
    late = 0
    events = select.poll()
    for fd in (ended, *kinds):
        events.register(fd, select.POLLIN)
    while kinds and late < _MOST_LATE and (ready := dict(events.poll())).keys() != {ended}:
        for fd in ready.keys() & kinds:
            if data := read_some(fd):
                late += len(data) if ended in ready else 0
                with contextlib.suppress(OSError):
                    line.send(kinds[fd], data)
            else:
                events.unregister(fd)
                sources[kinds.pop(fd)].close()
    for kind in kinds.values():
        threading.Thread(target=_drop, args=[sources[kind]], daemon=True).start()


def _drop(source: io.BufferedReader) -> None:
    with source:
        while source.read1(CHUNK):
            pass
