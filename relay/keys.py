"""Asks for secrets that change: the user's own client for a model's keys, and the daemon for those in files."""

import math
import pickle
import re
import socket
from collections.abc import Awaitable, Callable

import h11
import msgspec
import trio
from msgspec.structs import replace

from intentcage.kernel.async_channel import AsyncChannel
from intentcage.policy.hosts import HostPattern
from intentcage.protocol.model_keys import LARGEST_BODY, Answer, KeyGiven, KeyWanted
from intentcage.relay.orders import Secret

Peek = Callable[[int], Awaitable[bytes | None]]  # a request's body, unless it is longer

_NAME = re.compile(r"(?i)(?!(?:host|content-length|transfer-encoding|connection|upgrade)$)[\w!#$%&'*+.^`|~-]{1,256}")
_VALUE = re.compile(r"(?:[!-~](?:[\t -~]{0,32768}[!-~])?)?")
_GONE = KeyGiven(problem="the client that has your keys has gone")
_FRESH_SECONDS = 1  # a daemon that is confined needs a new view of the host for each reading


class NoKey(Exception):
    pass


class Answered(Exception):
    """The user's client has sent the request itself, and this is what the agent gets."""

    def __init__(self, answer: Answer) -> None:
        self.status = answer.status
        self.body = answer.body.encode()


class Keys:
    def __init__(self, fd: int) -> None:
        self._channel = AsyncChannel(socket.socket(fileno=fd))
        self._turn = trio.Lock()
        self._unread = 0  # answers for requests that were given up
        self._renewed: tuple[Secret, ...] = ()
        self._fresh_until = -math.inf

    async def _exchange(self, question: bytes) -> bytes:
        await self._channel.send(question)
        self._unread += 1
        while self._unread:
            await self._channel.wait_readable()
            with trio.CancelScope(shield=True):  # half an answer would spoil all later ones
                payload, _ = await self._channel.receive(descriptors=False)
            self._unread -= 1
        return payload

    async def renewed(self) -> tuple[Secret, ...]:
        """All of the lease's. Only where the daemon is at the other end."""
        async with self._turn:
            if (now := trio.current_time()) >= self._fresh_until:
                self._renewed = pickle.loads(await self._exchange(b""))
                self._fresh_until = now + _FRESH_SECONDS
        return self._renewed

    async def _ask(self, wanted: KeyWanted) -> KeyGiven:
        async with self._turn:
            try:
                return msgspec.json.decode(await self._exchange(msgspec.json.encode(wanted)), type=KeyGiven)
            except (EOFError, msgspec.DecodeError):
                return _GONE

    async def secrets(self, host: HostPattern, request: h11.Request, peek: Peek) -> list[Secret]:
        """Raises NoKey, or Answered."""
        wanted = KeyWanted(str(host), request.target.partition(b"?")[0].decode("latin-1"))
        if (given := await self._ask(wanted)).needs_request:
            if (body := await peek(LARGEST_BODY)) is None:
                raise NoKey(f"a request to renew a login has at most {LARGEST_BODY} bytes")
            headers = {name.decode(): value.decode("latin-1") for name, value in request.headers}
            given = await self._ask(replace(wanted, body=body.decode(errors="replace"), headers=headers))
        if given.answer:
            raise Answered(given.answer)
        if given.problem:
            raise NoKey(given.problem)
        for name, value in given.headers.items():
            if not (name.isascii() and _NAME.fullmatch(name) and _VALUE.fullmatch(value)):
                raise NoKey(f"your key or header {name[:80]!r} is not one line of ASCII, or cannot be set")
        hidden = tuple(each.encode() for each in given.hidden if each)
        return [Secret(host, name.encode(), value.encode(), hidden, True) for name, value in given.headers.items()]

    async def rejected(self, host: HostPattern, path: bytes) -> None:
        await self._ask(KeyWanted(str(host), path.decode("latin-1"), rejected=True))

    def close(self) -> None:
        self._channel.close()
