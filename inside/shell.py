"""The `$SHELL` of an agent. It runs nothing itself, and hands its arguments and streams to the desk outside.

It is also the agent's hook. The file is put into the agent's sandbox, so it uses the standard library only.
"""

import contextlib
import json
import os
import signal
import socket
import struct
import sys
import termios
import threading
import tty
from collections.abc import Iterator
from typing import BinaryIO

HOOK = "intentcage-agent-hook"
FAILED = 125
BLOCKED = 2  # after a hook with any other status, the agent goes ahead with its call
LARGEST_PIECE = 32 * 2**20

# What a piece is. The first from here is a REQUEST, and the last from the desk is an END. Both are JSON.
INPUT, OUTPUT, ERRORS, REQUEST, SIGNAL, SIZE, END, TAKEN = range(8)
AHEAD = 4  # pieces of input that are not TAKEN yet. So no signal, and no hang-up, ever waits behind input

_HEAD = struct.Struct("<BI")


class Line:
    """One connection between this and the desk. Any thread may send."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._sending = threading.RLock()

    def send(self, kind: int, data: bytes) -> None:
        with self._sending:
            self._connection.sendall(_HEAD.pack(kind, len(data)) + data, socket.MSG_NOSIGNAL)

    def pieces(self) -> Iterator[tuple[int, bytes]]:
        source: BinaryIO
        with contextlib.suppress(OSError), self._connection.makefile("rb") as source:
            while len(head := source.read(_HEAD.size)) == _HEAD.size:
                kind, size = _HEAD.unpack(head)
                if size > LARGEST_PIECE or len(data := source.read(size)) < size:
                    return
                yield kind, data


def _pass_on(line: Line, room: threading.Semaphore, is_terminal: bool) -> None:
    def copy_input() -> None:
        with contextlib.suppress(OSError):
            with contextlib.suppress(OSError):
                while room.acquire() and (data := os.read(0, 1 << 16)):
                    line.send(INPUT, data)
            line.send(INPUT, b"")

    def tell_signals() -> None:
        with contextlib.suppress(OSError):
            while number := signal.sigwait(heard):
                size = number == signal.SIGWINCH and termios.tcgetwinsize(0)
                line.send(SIZE if size else SIGNAL, json.dumps(size or number).encode())

    heard = {signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, *([signal.SIGWINCH] if is_terminal else [])}
    signal.pthread_sigmask(signal.SIG_BLOCK, heard)
    for task in (copy_input, tell_signals):
        threading.Thread(target=task, daemon=True).start()


def _converse(line: Line, stack: contextlib.ExitStack, event: object) -> int:
    words = sys.argv[1:]
    if event is not None:
        request: dict[str, object] = {"event": event}
    else:
        is_terminal = os.isatty(0) and os.isatty(1)
        request = {"words": words, "cwd": os.getcwd(), "env": dict(os.environ), "merged": os.path.sameopenfile(1, 2)}
        if is_terminal:
            request["size"] = termios.tcgetwinsize(0)
            stack.callback(termios.tcsetattr, 0, termios.TCSADRAIN, termios.tcgetattr(0))
            tty.setraw(0, termios.TCSADRAIN)
    line.send(REQUEST, json.dumps(request).encode())
    room = threading.Semaphore(AHEAD)
    if "words" in request:
        _pass_on(line, room, "size" in request)
    for kind, data in line.pieces():
        if kind == TAKEN:
            room.release()
        if kind == END:
            status, files = json.loads(data)
            for path, text in files.items():
                with open(path, "wb") as file:
                    file.write(os.fsencode(text))
            return int(status)
        while data:
            data = data[os.write(kind, data) :]
    raise ConnectionError(0, "it has hung up")


def main(desk: str) -> None:
    event = None
    try:
        if sys.argv[-1] == HOOK:
            event = json.load(sys.stdin.buffer) or {}
        with contextlib.ExitStack() as stack:
            connection = socket.socket(socket.AF_UNIX)
            connection.connect(desk)
            status = _converse(Line(connection), stack, event)
    except (OSError, ValueError) as problem:
        os.write(2, f"intentcage: the tools' sandbox cannot be reached: {problem}\n".encode())
        status = FAILED
    before_a_call = isinstance(event, dict) and event.get("hook_event_name") == "PreToolUse"
    os._exit(BLOCKED if status and before_a_call else status)
