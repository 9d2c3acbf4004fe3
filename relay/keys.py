"""Asks for secrets that change: the user's own client for a model's keys, and the daemon for those in files."""

import math
import pickle
import re
import socket

import msgspec
import trio

from intentcage.kernel.async_channel import AsyncChannel
from intentcage.policy.hosts import HostPattern
from intentcage.protocol.model_keys import KeyGiven, KeyWanted
from intentcage.relay.orders import Secret

_NAME = re.compile(r"(?i)(?!(?:host|content-length|transfer-encoding|connection|upgrade)$)[\w!#$%&'*+.^`|~-]{1,256}")
_VALUE = re.compile(r"(?:[!-~](?:[\t -~]{0,32768}[!-~])?)?")
_GONE = KeyGiven(problem="the client that has your keys has gone")
_FRESH_SECONDS = 1  # a daemon that is confined needs a new view of the host for each reading


class NoKey(Exception):
    pass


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

    async def secrets(self, host: HostPattern, path: bytes) -> list[Secret]:
        given = await self._ask(KeyWanted(str(host), path.decode("latin-1")))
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
