"""A lease's ports on the host's loopback. Every user of the machine can connect there, so each is asked who it is."""

import contextlib
import os
import socket
from collections.abc import Awaitable, Callable

import trio

from intentcage.daemon.life import Life
from intentcage.kernel.network import socket_owners
from intentcage.policy.intents import Refusal, Rights

_PAUSE_SECONDS = 0.05

Welcome = Callable[[socket.socket, int], Awaitable[None]]
"""Is given a visitor and the sandbox's port. It must not read from the visitor."""


class PublishedPorts:
    def __init__(self, rights: Rights, *, must_know_visitors: bool) -> None:
        self._listening: list[tuple[socket.socket, int]] = []
        self.outer: dict[str, int] = {}  # by the sandbox's port
        with contextlib.ExitStack() as undo:
            undo.callback(self.close)
            for outer, inner in rights.reach.publish:
                try:
                    listening = socket.create_server(("127.0.0.1", outer))
                except OSError as problem:
                    reason = f"cannot publish on the host's port {outer}: {os.strerror(problem.errno or 0)}"
                    raise Refusal(rights.rule, reason) from None
                listening.setblocking(False)
                self._listening.append((listening, inner))
                self.outer[str(inner)] = listening.getsockname()[1]
                try:
                    if must_know_visitors:
                        socket_owners.require(listening)
                except OSError:
                    raise Refusal(
                        rights.rule,
                        "this kernel does not tell who connects to a port. Load its module tcp_diag, or set "
                        "publish_to_everyone under [network]",
                    ) from None
            undo.pop_all()

    def serve(self, life: Life, welcome: Welcome) -> None:
        for listening, inner in self._listening:
            life.start_soon(self._accept, listening, inner, welcome)

    @staticmethod
    async def _accept(listening: socket.socket, inner: int, welcome: Welcome) -> None:
        with contextlib.suppress(trio.ClosedResourceError):
            while listening.fileno() >= 0:
                await trio.lowlevel.wait_readable(listening)
                try:
                    visitor = listening.accept()[0]
                except OSError:  # such as for lack of descriptors, which would otherwise keep us busy
                    await trio.sleep(_PAUSE_SECONDS)
                    continue
                with visitor:
                    await welcome(visitor, inner)

    def close(self) -> None:
        while self._listening:
            listening = self._listening.pop()[0]
            trio.lowlevel.notify_closing(listening)
            listening.close()
