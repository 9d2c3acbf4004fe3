"""The socket at which an agent's shells, hooks and MCP servers are served. Only its own process has a lease on it."""

import contextlib
import itertools
import json
import os
import socket
import threading
from collections.abc import Callable

import msgspec

from intentcage.cli.agent.carrying import Pieces
from intentcage.cli.agent.file_tools import Event, FileTools
from intentcage.cli.agent.servers import Servers
from intentcage.cli.agent.tools import ShellRequest, ToolCommands
from intentcage.client import IntentcageError
from intentcage.inside import shell
from intentcage.inside.shell import Line
from intentcage.protocol.words import printable

MOST_AT_ONCE = 256

_PARTING_SECONDS = 5


class Desk:
    def __init__(self, path: str) -> None:
        self._prefix = os.path.join(os.path.dirname(path), "kit", "bin", shell.APART)
        self._listening = socket.socket(socket.AF_UNIX)
        self._listening.bind(path)
        self._listening.listen(MOST_AT_ONCE)
        self._slots = threading.Semaphore(MOST_AT_ONCE)

    def open(self, commands: ToolCommands, files: FileTools, servers: Servers, suspend: Callable[[], None]) -> None:
        self._servers = servers
        self._suspend = suspend
        self._commands = commands
        self._files = files
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        with self._listening, contextlib.suppress(OSError):
            self._listening.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while self._slots.acquire():
                threading.Thread(target=self._attend, args=[self._listening.accept()[0]], daemon=True).start()

    def _attend(self, connection: socket.socket) -> None:
        line = Line(connection)
        with connection, contextlib.suppress(OSError):
            try:
                end = self._serve(line, iter(line.receive, None))
            except (IntentcageError, ValueError, TypeError, RecursionError) as problem:
                line.send(shell.ERRORS, f"intentcage: {printable(str(problem))}\n".encode())
                end = shell.FAILED, {}
            finally:
                self._slots.release()
            status, files = end
            line.send(shell.END, b"\0".join(map(os.fsencode, [str(status), *itertools.chain(*files.items())])))
            connection.shutdown(socket.SHUT_WR)
            # To close while its input still comes would reset the connection, and lose the answer on its way.
            connection.settimeout(_PARTING_SECONDS)
            while connection.recv(1 << 16):
                pass

    def _serve(self, line: Line, pieces: Pieces) -> tuple[int, dict[str, str]]:
        kind, data = next(pieces, (shell.COMMAND, b""))
        if kind == shell.STOPPED:
            self._suspend()
            return 0, {}
        if kind != shell.EVENT:
            asked = ShellRequest.read(data, self._prefix)
            if server := self._servers.named_by(asked):
                return self._servers.serve(server, line, pieces), {}
            return self._commands.serve(asked, line, pieces)
        event = msgspec.convert(json.loads(data), Event)
        if answer := self._files.answer(event):
            reply = {"hookSpecificOutput": {"hookEventName": event.hook_event_name, **answer}}
            line.send(shell.OUTPUT, json.dumps(reply).encode())
        return 0, {}
