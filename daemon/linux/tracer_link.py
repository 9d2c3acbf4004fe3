"""The daemon's side of a sandbox's tracer, which starts with the first command."""

import contextlib
import itertools
import select
import socket
import time
from collections.abc import Iterator

import trio

from intentcage.broker import allowed, filters
from intentcage.broker.messages import SetTracer
from intentcage.broker.tracer.messages import SetTraps, TracerSetup
from intentcage.daemon.life import Life
from intentcage.daemon.linux.blank import BlankSandbox
from intentcage.daemon.linux.process import warm
from intentcage.daemon.linux.process.children import Child, Launcher
from intentcage.kernel import following
from intentcage.kernel.channel import HEADER

_LETTING_GO_SECONDS = 2.0


class TracerProcess:
    def __init__(self, life: Life, launcher: Launcher, blank: BlankSandbox) -> None:
        self._life = life
        self._launcher = launcher
        self._blank = blank
        self._traps = SetTraps({}, {})
        self._child: Child | None = None
        self._severing: socket.socket | None = None
        self._numbers = itertools.count()

    async def set_filter(self, compiled: filters.Filter) -> None:
        self._traps = SetTraps(compiled.trapped, compiled.tests)
        if self._child:
            await self._child.send(self._traps)

    async def start(self) -> None:
        """Before the broker hears of a command."""
        if self._child or not following.is_needed_and_possible():
            return
        blank = self._blank
        with self._life.failing_closed(), contextlib.ExitStack() as stack:
            child = self._child = await self._launcher.fork(warm.TRACER, "the sandbox's tracer")
            self._life.start_soon(child.acknowledged)  # it never speaks, so this raises when it dies
            one, other = map(stack.enter_context, socket.socketpair())
            self._severing, theirs = socket.socketpair()
            stack.enter_context(theirs)
            setup = TracerSetup(*blank.ids, filters.own_filter(allowed.TRACER))
            await child.send(setup, [blank.init.handle, one.fileno(), theirs.fileno()])
            await child.send(self._traps)
            await blank.broker.send(SetTracer(), [other.fileno()])

    async def wait_for(self, exited: trio.Event) -> None:
        """A process's parent hears of its end only after the tracer has."""
        if self._child:
            await self._child.wait_for(exited)

    def _tell(self, message: bytes) -> None:
        if self._severing:
            self._severing.send(HEADER.pack(len(message)) + message, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    def _has_let_go(self, severing: socket.socket) -> bool:
        number = b"%08d" % next(self._numbers)
        deadline = time.monotonic() + _LETTING_GO_SECONDS
        self._tell(number)
        answer = select.poll()
        answer.register(severing, select.POLLIN)
        while answer.poll(max(deadline - time.monotonic(), 0) * 1000):
            if not (said := severing.recv(4096)) or said.endswith(number):
                return True
        return False

    @contextlib.contextmanager
    def letting_go(self) -> Iterator[None]:
        """For the thread that severs: a thread has one tracer at a time. One that does not let go is killed."""
        with contextlib.suppress(OSError):
            if self._child and self._severing and not self._has_let_go(self._severing):
                self._child.kill()
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                self._tell(b"")

    def kill(self) -> None:
        if self._child:
            self._child.kill()

    async def aclose(self) -> None:
        if self._child:
            await self._child.aclose()
        if self._severing:
            self._severing.close()
