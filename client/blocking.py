"""The blocking client. Any thread may use it."""

import contextlib
import io
import os
from collections.abc import Iterator
from typing import Self, Unpack

from intentcage.client import core
from intentcage.client.embedded import StrPath
from intentcage.client.files import FileCalls, Manner
from intentcage.client.options import MAX_OUTPUT, Approve, Argv, CommandOptions, ForkOptions, SandboxOptions
from intentcage.client.stage import StageCalls
from intentcage.client.twins import methods
from intentcage.client.twins.binding import Blocking
from intentcage.client.values import Intent, Result
from intentcage.client.wire import drive
from intentcage.protocol import oversight as o
from intentcage.protocol.messages import Attach


class Stage(methods.StageMethods, Blocking):
    """It can be used while its sandbox lives, and afterwards. Paths start at the workspace, and None means all."""


class Files(methods.FileMethods, Blocking):
    """Paths are the sandbox's, and relative ones start at the workspace. Failures are the usual kinds of OSError.

    A change gets `edit` for that one path, unless it is given `intents`.
    """


class Lease(methods.LeaseMethods, Blocking):
    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.revoke()


def _reader(source: io.FileIO) -> io.BufferedReader:
    return io.BufferedReader(io.BytesIO() if source.closed else source)


def _buffered(reader: io.BufferedReader) -> bytes:
    if reader.closed or not isinstance(reader.raw, io.FileIO):
        return b""
    os.set_blocking(reader.fileno(), False)
    return reader.read(len(reader.peek())) or b""


class Command(methods.CommandMethods, Blocking):
    def __init__(self, process: core.CommandCore) -> None:
        super().__init__(process)
        self.leases = [Lease(grant) for grant in process.grants]
        self.stdin = process.stdin
        self.stdout = _reader(process.stdout)
        self.stderr = _reader(process.stderr)

    def _read_ahead(self) -> tuple[bytes, bytes]:
        return _buffered(self.stdout), _buffered(self.stderr)


class Shell(methods.ShellMethods, Blocking):
    """Keeps its folder, variables and functions. Each script is a command of its own, with its own leases."""

    def spawn(self, script: str, **options: Unpack[CommandOptions]) -> Command:
        return Command(drive(self._box.spawn(["bash", "-c", script], options, self.name)))

    def run(
        self,
        script: str,
        *,
        input: bytes | str | None = None,
        max_output: int = MAX_OUTPUT,
        **options: Unpack[CommandOptions],
    ) -> Result:
        return self.spawn(script, **options).communicate(input, max_output)

    def close(self) -> None:
        drive(self._box.end_shell(self.name))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Interpreter(methods.InterpreterMethods, Blocking):
    """Jupyter's kernel for Python. It keeps its variables and open files, and each cell has its own leases."""


class Sandbox(methods.SandboxMethods, Blocking):
    def __init__(self, box: core.SandboxCore) -> None:
        super().__init__(box)
        self.stage = Stage(box.stage) if box.stage else None
        self.files = Files(FileCalls(box, Manner()))

    def shell(self, name: str | None = None) -> Shell:
        """With a name, it is the same shell for every client of this sandbox."""
        return Shell(self._box, name or os.urandom(8).hex())

    def spawn(self, argv: Argv, **options: Unpack[CommandOptions]) -> Command:
        return Command(drive(self._box.spawn(argv, options)))

    def run(
        self,
        argv: Argv,
        *,
        input: bytes | str | None = None,
        max_output: int = MAX_OUTPUT,
        **options: Unpack[CommandOptions],
    ) -> Result:
        """Run a command to its end. Of each output the first `max_output` bytes are kept."""
        return self.spawn(argv, **options).communicate(input, max_output)

    def interpreter(self, name: str = "python") -> Interpreter:
        """The same one for every client of this sandbox. Its first cell starts it, on the sandbox's `python3`."""
        return Interpreter(self._box, name)

    def fork(self, *, approve: Approve | None = None, **options: Unpack[ForkOptions]) -> "Sandbox":
        """A new machine with this one's files, labels and settings, and none of its processes."""
        return Sandbox(drive(self._box.fork(approve, options)))

    def declare(self, intent: Intent | str, command: Command | None = None) -> Lease:
        """A lease for one running command or, without `command`, for the whole sandbox."""
        return Lease(drive(self._box.declare(intent, command.id if command else None)))

    def close(self) -> None:
        """End every command and lease in it or, if it has a name, only detach."""
        drive(self._box.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Client(methods.ClientMethods, Blocking):
    @classmethod
    def connect(cls, path: StrPath | None = None) -> Self:
        """To the daemon at `path`, at INTENTCAGE_SOCKET or at the default socket. `ssh://user@host` is one too."""
        return cls(drive(core.ClientCore.connect(path)))

    @classmethod
    def embedded(cls, rules: StrPath | None = None, log: StrPath | None = None) -> Self:
        """With a daemon of its own, which ends with this client."""
        return cls(drive(core.ClientCore.embed(rules, log)))

    @classmethod
    def found(cls, rules: StrPath | None = None, log: StrPath | None = None) -> Self:
        """Connected to the daemon that is set up. With `rules`, or where none is, embedded: only then is `log` used."""
        return cls(drive(core.ClientCore.found(rules, log)))

    def sandbox(
        self, workspace: StrPath | None = None, *, approve: Approve | None = None, **options: Unpack[SandboxOptions]
    ) -> Sandbox:
        """`workspace` is a folder of the host's: by default this one, and none with `workdir` or `snapshot`.

        `approve` is called with each of the sandbox's requests for approval, in a thread of its own.
        """
        return Sandbox(drive(self._daemon.sandbox(workspace, approve, options)))

    def attach(self, name: str, *, approve: Approve | None = None) -> Sandbox:
        return Sandbox(drive(self._daemon.open(Attach(name), approve)))

    def stage(self, name: str | None = None, *, workspace: StrPath = ".") -> Stage:
        """The stage of this name or, without one, the workspace's."""
        return Stage(drive(StageCalls.find(self._daemon.connections, name, workspace)))

    def follow(self, sandbox: str | None = None) -> Iterator[o.Followed]:
        """The log's records as they are written. The first batch is empty, and none is missed after it."""
        with contextlib.closing(self._daemon.connections.take()) as connection:
            drive(connection.subscribe(o.Follow(sandbox)))
            while True:
                yield drive(connection.reply(o.Followed))[0]

    def close(self) -> None:
        drive(self._daemon.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
