"""Gives a command on another machine the pipes that a local one has. Threads carry their bytes in calls."""

import contextlib
import fcntl
import os
import threading

from intentcage.client.wire import Connections, Ready, Steps, drive
from intentcage.protocol import streams
from intentcage.protocol.errors import IntentcageError, StillRunning
from intentcage.protocol.messages import Nothing, Spawn, TerminalSize

_PIECE = 1 << 18
_ROOM = 1 << 20  # of each pipe, so that it holds all that a command can have written without waiting for its reader


class Carrier:
    def __init__(self, connections: Connections, request: Spawn, command: str) -> None:
        self._connections = connections
        self._request = request
        self._command = request.sandbox, command
        reading, self._unsettled = (open(fd, mode, 0) for fd, mode in zip(os.pipe(), ("rb", "wb"), strict=True))  # noqa: SIM115
        self._settled = reading  # it hangs up

    def start(self) -> dict[int, int]:
        """The caller's ends, by the streams' numbers."""
        theirs, ours = {}, {}
        for number in streams.ends_by_number(self._request):
            reading, writing = os.pipe()
            with contextlib.suppress(OSError):
                fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, _ROOM if number else _PIECE)
            theirs[number], ours[number] = (reading, writing) if number else (writing, reading)
        threading.Thread(target=self._carry_input, args=[ours.pop(0)], daemon=True).start()
        threading.Thread(target=self._carry_output, args=[ours], daemon=True).start()
        return theirs

    def settled(self, timeout: float | None) -> Steps[None]:
        """Until the pipes have all that the command wrote before its outcome."""
        if not (yield Ready(self._settled.fileno(), seconds=None if timeout is None else max(timeout, 1))):
            raise StillRunning("the command's output has not all arrived. Read it, or use communicate().")

    def resize(self, size: TerminalSize) -> None:
        if not self._request.terminal:
            raise IntentcageError("the command has no terminal")
        with contextlib.suppress(IntentcageError):  # it has ended
            drive(self._connections.call(streams.Resize(*self._command, size), Nothing))

    def _close(self, number: int) -> None:
        drive(self._connections.call(streams.Close(*self._command, number), Nothing))

    def _carry_input(self, fd: int) -> None:
        with open(fd, "rb", 0) as source, contextlib.suppress(IntentcageError):
            while data := source.read(_PIECE):
                if not drive(self._connections.call(streams.Write(*self._command, data), streams.Written))[0].open:
                    return
            self._close(0)

    def _carry_output(self, fds: dict[int, int]) -> None:
        with self._unsettled, contextlib.ExitStack() as stack, contextlib.suppress(IntentcageError):
            sinks = {number: stack.enter_context(open(fd, "wb", 0)) for number, fd in fds.items()}
            while True:
                output, _ = drive(self._connections.call(streams.Read(*self._command), streams.Output))
                for number, data in ((piece.stream, memoryview(piece.data)) for piece in output.pieces):
                    try:
                        while data and number in sinks:
                            data = data[sinks[number].write(data) :]
                    except BrokenPipeError:
                        del sinks[number]
                        self._close(number)
                if output.ended:
                    return
                if output.settled:
                    self._unsettled.close()
