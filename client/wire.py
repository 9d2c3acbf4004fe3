"""Calls on the daemon's socket, as steps that never block. The blocking and the async client each drive them."""

import array
import contextlib
import enum
import os
import select
import socket
import struct
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import msgspec

from intentcage.protocol import messages
from intentcage.protocol.errors import IntentcageError, raise_if_error
from intentcage.protocol.framing import LARGEST_CALL, LARGEST_REPLY, MOST_DESCRIPTORS, Frames, frame

T = TypeVar("T")

ANSWER_SECONDS = 10.0
_IDLE_CONNECTIONS = 8


class Ready(NamedTuple):
    """What a step waits for. With `seconds`, the driver goes on after that long in any case, and says so."""

    fd: int
    event: int = select.POLLIN
    seconds: float | None = None


Steps = Generator[Ready, bool, T]


class Shield(enum.Enum):
    """How an async call is kept from being cancelled, which could leave a command or a lease that nobody knows of."""

    WHOLE = enum.auto()
    AT_FIRST = enum.auto()  # it may wait for a person. Cancelling it then withdraws the request
    NONE = enum.auto()


def drive(steps: Steps[T]) -> T:
    """Take the steps in this thread, blocking."""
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


class Far(NamedTuple):
    """Where a client stands on the daemon's machine, if that is another."""

    cwd: str
    environ: dict[str, str]


class Route(Protocol):
    """A way to a daemon. One that is `far` carries no descriptors."""

    name: str
    far: Far | None

    def dial(self) -> socket.socket: ...

    def gone(self) -> IntentcageError:
        """For a connection that has broken off."""

    def close(self) -> None: ...


class LocalRoute:
    far: Far | None = None

    def __init__(self, address: str) -> None:
        self.address = address
        self.name = "the embedded daemon" if address.startswith("\0") else f"the daemon at {address}"

    def dial(self) -> socket.socket:
        dialled = socket.socket(socket.AF_UNIX)
        try:
            dialled.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", int(ANSWER_SECONDS), 0))
            dialled.connect(self.address)
        except OSError as problem:
            dialled.close()
            raise IntentcageError(f"{self.name} does not answer: {self._cause(problem)}") from None
        return dialled

    def _cause(self, problem: OSError) -> str:
        import grp
        import pwd

        with contextlib.suppress(OSError, KeyError, ValueError):
            if isinstance(problem, PermissionError):
                group = grp.getgrgid(os.stat(self.address).st_gid)
                user = pwd.getpwuid(os.geteuid())
                if group.gr_gid and group.gr_gid not in (os.getegid(), *os.getgroups()):
                    if group.gr_gid in os.getgrouplist(user.pw_name, user.pw_gid):
                        return f"you have joined its group {group.gr_name} since you logged in. Log in again."
                    joining = f"usermod -aG {group.gr_name} {user.pw_name}"
                    return f"you are not in its group. Have root run `{joining}`, and log in again."
        return str(problem.strerror or problem)

    def gone(self) -> IntentcageError:
        return IntentcageError(f"{self.name} has gone")

    def close(self) -> None:
        pass


class Connection:
    def __init__(self, route: Route) -> None:
        self._socket = route.dial()
        self._socket.setblocking(False)
        self._frames = Frames(LARGEST_REPLY)
        self._route = route

    def send(self, message: dict[str, Any], fds: Sequence[int] = ()) -> Steps[None]:
        rest = memoryview(frame(message))
        if len(rest) > LARGEST_CALL or len(fds) > MOST_DESCRIPTORS:
            raise IntentcageError(f"a call has at most {LARGEST_CALL} bytes and {MOST_DESCRIPTORS} descriptors")
        if fds and self._route.far:
            raise IntentcageError("a descriptor cannot cross machines. Use input=, or a file in the workspace.")
        control = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
        while rest:
            try:
                rest = rest[self._socket.sendmsg([rest], control, socket.MSG_NOSIGNAL) :]
                control = []
            except BlockingIOError:
                yield Ready(self._socket.fileno(), select.POLLOUT)
            except OSError:
                raise self._route.gone() from None

    def receive(self, seconds: float | None = None) -> Steps[tuple[dict[str, Any], list[int]]]:
        fds: list[int] = []
        while (reply := self._frames.next()) is None:
            if not (yield Ready(self._socket.fileno(), seconds=seconds)):
                raise IntentcageError(f"{self._route.name} does not answer")
            data = b""
            with contextlib.suppress(ConnectionError):
                data, more, _, _ = socket.recv_fds(self._socket, 1 << 16, MOST_DESCRIPTORS)
                for fd in more:
                    os.set_inheritable(fd, False)
                fds += more
            if not data:
                raise self._route.gone()
            self._frames.feed(data)
        return reply, fds

    def call(self, request: messages.Strict, kind: type[T], fds: Sequence[int] = ()) -> Steps[tuple[T, list[int]]]:
        yield from self.send(messages.call_for(request), fds)
        return (yield from self.reply(kind))

    def subscribe(self, request: messages.Strict) -> Steps[None]:
        """For a call with many replies."""
        return self.send({**messages.call_for(request), "more": True})

    def reply(self, kind: type[T]) -> Steps[tuple[T, list[int]]]:
        reply, received = yield from self.receive()
        raise_if_error(reply)
        return msgspec.convert(reply.get("parameters") or {}, kind), received

    def hang_up(self) -> None:
        """From any thread. The one that uses the connection then finds that the daemon has gone."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()


class Connections:
    """varlink answers one call at a time, so calls that overlap each have a connection."""

    def __init__(self, route: Route) -> None:
        self.route = route
        self._idle: list[Connection] = []
        self._closed = False

    def take(self) -> Connection:
        if self._closed:
            raise IntentcageError("the client is closed")
        try:
            return self._idle.pop()
        except IndexError:
            return Connection(self.route)

    def absolute(self, path: "str | os.PathLike[str]", *, real: bool = True) -> str:
        """A workspace as the daemon's machine has it."""
        named = os.fsdecode(path)
        if "\0" in named:
            raise IntentcageError("the workspace has a NUL byte")
        if self.route.far:
            return os.path.normpath(os.path.join(self.route.far.cwd, named))
        try:
            return os.path.realpath(named) if real else named if os.path.isabs(named) else f"{os.getcwd()}/{named}"
        except FileNotFoundError:
            raise IntentcageError("cannot use the workspace: the current folder has been removed") from None

    def greet(self) -> Steps[None]:
        connection = self.take()
        with contextlib.ExitStack() as undo:
            undo.callback(connection.close)
            yield from connection.send(messages.call_for(messages.Ping()))
            raise_if_error((yield from connection.receive(ANSWER_SECONDS))[0])
            undo.pop_all()
        self._idle.append(connection)

    def call(self, request: messages.Strict, kind: type[T], fds: Sequence[int] = ()) -> Steps[tuple[T, list[int]]]:
        connection = self.take()
        with contextlib.ExitStack() as undo:
            undo.callback(connection.close)  # a call that was cut short leaves its reply behind
            answer = yield from connection.call(request, kind, fds)
            if len(self._idle) < _IDLE_CONNECTIONS and not self._closed:
                self._idle.append(connection)
                undo.pop_all()
        return answer

    def tell(self, request: messages.Strict) -> None:
        """A small call with no reply, for when there is no time to wait."""
        with contextlib.suppress(IntentcageError), contextlib.closing(self.take()) as connection:
            next(connection.send({**messages.call_for(request), "oneway": True}), None)

    def close(self) -> None:
        self._closed = True
        while self._idle:
            self._idle.pop().close()
        self.route.close()
