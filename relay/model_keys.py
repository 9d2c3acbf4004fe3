"""Gets the user's keys for a model from the user's own client, anew for each request, since a login is renewed."""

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


class NoKey(Exception):
    pass


class ModelKeys:
    def __init__(self, fd: int) -> None:
        self._channel = AsyncChannel(socket.socket(fileno=fd))
        self._turn = trio.Lock()
        self._unread = 0  # answers for requests that were given up

    async def _ask(self, wanted: KeyWanted) -> KeyGiven:
        async with self._turn:
            try:
                await self._channel.send(msgspec.json.encode(wanted))
                self._unread += 1
                while self._unread:
                    await self._channel.wait_readable()
                    with trio.CancelScope(shield=True):  # half an answer would spoil all later ones
                        payload, _ = await self._channel.receive(descriptors=False)
                    self._unread -= 1
                return msgspec.json.decode(payload, type=KeyGiven)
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
