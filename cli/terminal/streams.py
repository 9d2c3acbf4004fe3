"""Joins a command's streams to ours. The command never gets our own descriptors, least of all our terminal."""

import contextlib
import errno
import io
import os
import select
import signal
import termios
import threading
import time
import tty
from collections.abc import Callable, Iterator

from intentcage.client import Command
from intentcage.client.streams import Tap, read_some

_MOST_BUFFERED = 1 << 21  # more than any pipe holds
_LAST_WORDS_SECONDS = 0.1  # for what a program writes just before it stops, and for a stop to reach every thread

TURNS = [threading.Lock() for _ in range(3)]
"""One for each standard stream. Whoever holds them all has the terminal alone."""


def wants_terminal() -> bool:
    try:
        return os.isatty(1) and os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False


def terminal_size() -> tuple[int, int]:
    return termios.tcgetwinsize(1)


def _wait_for(fd: int, event: int) -> None:
    events = select.poll()
    events.register(fd, event)
    events.poll()


def _write(fd: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(fd, data) :]
        except BlockingIOError:  # another program has made our stream non-blocking
            _wait_for(fd, select.POLLOUT)


def _read_input() -> bytes:
    while True:
        try:
            _wait_for(0, select.POLLIN)
            with TURNS[0]:
                if select.select([0], [], [], 0)[0]:
                    return os.read(0, 1 << 16)
        except BlockingIOError:
            continue
        except OSError as problem:
            if problem.errno != errno.EIO or not os.isatty(0):
                return b""
            time.sleep(0.2)  # we are a background job, and the terminal is another's for now


def _copy_input(sink: io.FileIO) -> None:
    with sink, contextlib.suppress(OSError):
        while data := _read_input():
            _write(sink.fileno(), data)


class ForwardedOutput(threading.Thread):
    """If ours is closed, so is the command's, which then gets SIGPIPE as it would have."""

    def __init__(self, source: io.BufferedReader, target: int, tap: Tap | None = None) -> None:
        super().__init__(daemon=True)
        self._tap = tap
        self._source = source
        self._target_fd = target
        self.lost: OSError | None = None
        self._ended = os.eventfd(0)

    def _pieces(self, source: int) -> Iterator[bytes]:
        """Once the command has ended, only what is there already: a background process may write for ever."""
        left = _MOST_BUFFERED
        while left > 0 and source in (ready := select.select([source, self._ended], [], [])[0]):
            if not (data := read_some(source)):
                return
            if self._ended in ready:
                left -= len(data)
            yield data

    def finish(self) -> None:
        os.eventfd_write(self._ended, 1)
        self.join()

    def run(self) -> None:
        try:
            with self._source:
                for data in self._pieces(self._source.fileno()):
                    with TURNS[self._target_fd]:
                        _write(self._target_fd, data)
                        if self._tap:
                            self._tap(data)
        except OSError as problem:
            self.lost = None if isinstance(problem, BrokenPipeError) else problem


def join(command: Command, *, separate_errors: bool, shown: Tap) -> list[ForwardedOutput]:
    signal.signal(signal.SIGTTIN, signal.SIG_IGN)
    threading.Thread(target=_copy_input, args=(command.stdin,), daemon=True).start()
    outputs = [ForwardedOutput(command.stdout, 1, shown)]
    outputs += [ForwardedOutput(command.stderr, 2)] if separate_errors else []
    for output in outputs:
        output.start()
    return outputs


@contextlib.contextmanager
def raw_terminal(command: Command) -> Iterator[Callable[[], None]]:
    """Every key goes to the command's own terminal, which gives Ctrl-C and Ctrl-Z their meaning.

    Yields a function that stops our own job, and returns once the user's shell has continued it.
    """

    def suspend() -> None:
        time.sleep(_LAST_WORDS_SECONDS)
        with TURNS[0], TURNS[1], contextlib.suppress(termios.error):
            termios.tcsetattr(0, termios.TCSADRAIN, before)
            os.killpg(0, signal.SIGTSTP)  # the others of the job too, or its shell would wait on
            time.sleep(_LAST_WORDS_SECONDS)
            tty.setraw(0, termios.TCSADRAIN)
        command.resize(*terminal_size())

    with TURNS[0]:
        before = termios.tcgetattr(0)
        tty.setraw(0, termios.TCSADRAIN)
    signal.signal(signal.SIGWINCH, lambda *_: command.resize(*terminal_size()))
    try:
        yield suspend
    finally:
        with contextlib.suppress(termios.error):  # it has hung up
            termios.tcsetattr(0, termios.TCSADRAIN, before)
