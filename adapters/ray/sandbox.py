"""A sandbox on a node, with its commands and leases, in the shape of the blocking client's."""

import contextlib
import io
import os
import signal
import threading
from collections.abc import Callable
from typing import Any, Self, Unpack

from msgspec.structs import replace

from intentcage.adapters.ray.link import NodeLink, NodeLost
from intentcage.adapters.ray.node import PIECE, Granted, Node
from intentcage.adapters.ray.workspace import Workspace
from intentcage.client import Intent, IntentcageError, LeaseEnd, LeaseEnded, Result
from intentcage.client.core import MAX_OUTPUT, Argv, CommandOptions, SandboxOptions
from intentcage.client.values import Duration

_BUFFER = 1 << 16


def _portable(intent: Intent | str) -> Intent:
    intent = Intent.parse(intent) if isinstance(intent, str) else intent
    if "fd" in intent.params:  # on the node, that number is one of the actor's own descriptors
        raise IntentcageError("a descriptor cannot cross machines. Use input=, or a file in the workspace.")
    return intent


class RemoteLease:
    def __init__(self, box: "RemoteSandbox", granted: Granted) -> None:
        self._box = box
        self.path = None
        self.id, self.intent, self.ttl, self.published = granted

    def renew(self, ttl: Duration | None = None) -> None:
        if self._box.ended:
            raise LeaseEnded("the lease has ended with its sandbox")
        self.ttl = self._box.link.call(Node.renew, self._box.key, self.id, ttl)

    def revoke(self) -> LeaseEnd | None:
        """Returns once the node's kernel has confirmed."""
        return None if self._box.ended else self._box.link.call(Node.revoke, self._box.key, self.id)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.revoke()


class _Stream(io.RawIOBase):
    def __init__(self, box: "RemoteSandbox", command: str, name: str) -> None:
        self._box = box
        self._command = command
        self._name = name
        self.finished = False

    def _ask(self, method: str, *arguments: object) -> Any:
        return self._box.link.call(Node.stream, self._box.key, self._command, self._name, method, *arguments)

    def readable(self) -> bool:
        return self._name != "stdin"

    def writable(self) -> bool:
        return self._name == "stdin"

    def readinto(self, buffer: Any) -> int:
        data = b"" if self.finished else self._ask("read1", min(len(buffer), PIECE))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self.read(_BUFFER), b""))

    def write(self, data: Any) -> int:
        return int(self._ask("write", bytes(data)))

    def close(self) -> None:
        if not self.closed and not self.finished and not self._box.ended:
            with contextlib.suppress(IntentcageError):
                self._ask("close")
        super().close()

    def __del__(self) -> None:
        """No call to a node from the garbage collector. The stream there is closed with its sandbox."""


class RemoteCommand:
    def __init__(self, box: "RemoteSandbox", id: str, leases: list[Granted]) -> None:
        self._box = box
        self.id = id
        self.leases = [RemoteLease(box, lease) for lease in leases]
        self._streams = [_Stream(box, id, name) for name in ("stdin", "stdout", "stderr")]
        self.stdin = self._streams[0]
        self.stdout, self.stderr = (_Reader(stream, _BUFFER) for stream in self._streams[1:])

    def _ask(self, method: str, *arguments: object) -> Any:
        return self._box.link.call(Node.command, self._box.key, self.id, method, *arguments)

    def wait(self) -> Result:
        """Until its first process has exited and its leases have ended. Its output stays in `stdout` and `stderr`."""
        result: Result = self._ask("wait")
        self._box.link.gather()
        return result

    def communicate(self, input: bytes | str | None = None, max_output: int = MAX_OUTPUT) -> Result:
        """Send `input`, wait, and return the output that has not been read yet."""
        for stream in self._streams:
            stream.finished = True
        out, err = (b"" if reader.closed else reader.read() for reader in (self.stdout, self.stderr))
        try:
            result: Result = self._ask("communicate", input, max_output)
        except BaseException:
            with contextlib.suppress(IntentcageError):
                self.kill()
            raise
        self._box.link.gather()
        out = out + result.stdout
        err = err + result.stderr
        return replace(
            result,
            stdout=out[:max_output],
            stderr=err[:max_output],
            stdout_truncated=result.stdout_truncated or len(out) > max_output,
            stderr_truncated=result.stderr_truncated or len(err) > max_output,
        )

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)

    def send_signal(self, number: int) -> None:
        if not self._box.ended:
            self._ask("send_signal", number)

    def resize(self, rows: int, columns: int) -> None:
        self._ask("resize", rows, columns)


class _Reader(io.BufferedReader):
    def __del__(self) -> None:
        """As for the stream beneath it."""


class RemoteSandbox:
    def __init__(
        self,
        link: NodeLink,
        home: Workspace,
        packed: bytes,
        allowed: SandboxOptions,
        closed: "Callable[[RemoteSandbox], None]",
    ) -> None:
        self.link = link
        self._home = home
        self._closed = closed
        self.node = link.name
        self.home = os.fsdecode(home.path)
        self.withheld = {os.fsdecode(path): why for path, why in sorted(home.withheld.items())}
        """What stayed at home, and why."""
        self.ended = self._gone = False
        self._moving = threading.RLock()
        self.key = link.call(Node.begin, os.path.basename(home.path), home.max_bytes)
        try:
            for start in range(0, len(packed), PIECE):
                link.call(Node.put, self.key, packed[start : start + PIECE])
            self.id, self.workspace, self.warnings = link.call(Node.open, self.key, allowed)
        except IntentcageError:
            link.call(Node.forget, self.key)
            raise

    def spawn(self, argv: Argv, **options: Unpack[CommandOptions]) -> RemoteCommand:
        if options.get("taps"):
            raise IntentcageError("taps cannot cross machines. Use spawn, and read the command's stdout.")
        intents = options.get("intents") or ()
        options["intents"] = [_portable(each) for each in ([intents] if isinstance(intents, Intent | str) else intents)]
        options["env"], options["piped"] = dict(options.get("env") or {}), list(options.get("piped", ()))
        if (cwd := options.get("cwd")) and (os.fsdecode(cwd) + "/").startswith(self.home + "/"):
            options["cwd"] = os.path.relpath(cwd, self.home)
        words = argv if isinstance(argv, str | bytes) else [os.fsdecode(word) for word in argv]
        return RemoteCommand(self, *self.link.call(Node.spawn, self.key, words, options))

    def run(
        self,
        argv: Argv,
        *,
        input: bytes | str | None = None,
        max_output: int = MAX_OUTPUT,
        **options: Unpack[CommandOptions],
    ) -> Result:
        """Run a command to its end. Its changes stay on the node until `bring_back` or `close`."""
        command = self.spawn(argv, **options)
        result = command.communicate(input, max_output)
        with contextlib.suppress(IntentcageError):  # the result is true, whatever has become of the node since
            self.link.call(Node.drop, self.key, command.id)
        return result

    def declare(self, intent: Intent | str, command: RemoteCommand | None = None) -> RemoteLease:
        if command and command._box is not self:
            raise IntentcageError("the command belongs to another sandbox")
        return RemoteLease(
            self, self.link.call(Node.declare, self.key, _portable(intent), command.id if command else None)
        )

    def label(self, *labels: str, why: str | None = None) -> None:
        self.link.call(Node.label, self.key, labels, why)

    def bring_back(self) -> list[str]:
        """Apply the node's changes at home, and return their paths. Raises ChangesRefused for those that are left."""
        with self._moving:
            self.link.call(Node.pack, self.key, self._home.agreed, self._home.excluded)
            return self._home.take(b"".join(iter(lambda: self.link.call(Node.take, self.key), b"")))

    def close(self, *, bring_back: bool = True) -> None:
        """End every command and lease, and bring the changes back. If that fails, it can be called again."""
        with self._moving:
            if self._gone:
                return
            try:
                self.ended = True
                self.link.call(Node.end, self.key)
                self.link.gather()
                if bring_back:
                    self.bring_back()
                with contextlib.suppress(NodeLost):
                    self.link.call(Node.forget, self.key)
                self._gone = True
            except NodeLost:
                self._gone = True
                if bring_back:
                    raise
            finally:
                self._closed(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, problem: BaseException | None, _: object) -> None:
        self.close(bring_back=not (isinstance(problem, NodeLost) and problem.node == self.node))
