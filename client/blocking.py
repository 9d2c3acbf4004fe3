"""The blocking client. Any thread may use it."""

import contextlib
import io
import os
import select
import signal
from typing import Self, TypeVar, Unpack

from intentcage.client import core
from intentcage.client.core import MAX_OUTPUT, Argv, Options
from intentcage.client.embedded import StrPath
from intentcage.client.values import Duration, Intent, Result
from intentcage.client.wire import Steps
from intentcage.protocol.messages import LeaseEnd

T = TypeVar("T")


def _drive(steps: Steps[T]) -> T:
    with contextlib.closing(steps):
        try:
            ready = next(steps)
            while True:
                events = select.poll()
                events.register(ready.fd, ready.event)
                ready = steps.send(bool(events.poll(None if ready.seconds is None else ready.seconds * 1000)))
        except StopIteration as finished:
            value: T = finished.value
            return value


class Lease(core.LeaseFacts):
    def renew(self, ttl: Duration | None = None) -> None:
        """Last for `ttl` from now. Raises IntentRefused past the rule's max_ttl, and LeaseEnded if it is over."""
        _drive(self._grant.renew(ttl))

    def revoke(self) -> LeaseEnd | None:
        """Returns once the kernel has confirmed that nothing holds what the lease gave."""
        return _drive(self._grant.revoke())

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


class Command:
    def __init__(self, process: core.Process) -> None:
        self._process, self.id = process, process.id
        self.leases = [Lease(grant) for grant in process.grants]
        self.stdin, self.stdout, self.stderr = process.stdin, _reader(process.stdout), _reader(process.stderr)

    def wait(self) -> Result:
        """Until its first process has exited and its leases have ended. Its output stays in `stdout` and `stderr`."""
        return _drive(self._process.wait())

    def communicate(self, input: bytes | str | None = None, max_output: int = MAX_OUTPUT) -> Result:
        """Send `input`, wait, and return the output that has not been read yet."""
        return _drive(self._process.communicate(input, max_output, (_buffered(self.stdout), _buffered(self.stderr))))

    def kill(self) -> None:
        """End its whole process tree."""
        self.send_signal(signal.SIGKILL)

    def send_signal(self, number: int) -> None:
        _drive(self._process.signal(number))

    def resize(self, rows: int, columns: int) -> None:
        self._process.resize(rows, columns)


class Sandbox:
    def __init__(self, box: core.Box) -> None:
        self._box, self.id, self.workspace = box, box.id, box.workspace

    def spawn(self, argv: Argv, **options: Unpack[Options]) -> Command:
        return Command(_drive(self._box.spawn(argv, **options)))

    def run(
        self, argv: Argv, *, input: bytes | str | None = None, max_output: int = MAX_OUTPUT, **options: Unpack[Options]
    ) -> Result:
        """Run a command to its end. Of each output the first `max_output` bytes are kept."""
        return self.spawn(argv, **options).communicate(input, max_output)

    def declare(self, intent: Intent | str, command: Command | None = None) -> Lease:
        """A lease for one running command or, without `command`, for the whole sandbox."""
        return Lease(_drive(self._box.declare(intent, command.id if command else None)))

    def close(self) -> None:
        """End every command and lease in it."""
        _drive(self._box.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Client:
    def __init__(self, daemon: core.Daemon) -> None:
        self._daemon = daemon

    @classmethod
    def connect(cls, path: StrPath | None = None) -> Self:
        """To the daemon at `path`, at INTENTCAGE_SOCKET or at the default socket."""
        return cls(_drive(core.Daemon.connect(path)))

    @classmethod
    def embedded(cls, rules: StrPath | None = None, log: StrPath | None = None) -> Self:
        """With a daemon of its own, which ends with this client."""
        return cls(_drive(core.Daemon.embed(rules, log)))

    def sandbox(self, workspace: StrPath = ".", *, log: StrPath | None = None) -> Sandbox:
        """`log` is a file that gets this sandbox's records, beside the daemon's log."""
        return Sandbox(_drive(self._daemon.sandbox(workspace, log)))

    def close(self) -> None:
        _drive(self._daemon.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
