"""JSON-RPC messages, one a line, with a limit on their size. What a message carries is kept as the bytes it came in."""

import os
import re
import select
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Literal

import msgspec
import trio

LONGEST_MESSAGE = 16 * 2**20
CHUNK = 1 << 16
INVALID_REQUEST = -32600
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
CANCELLED = "notifications/cancelled"

Id = int | str
Say = Callable[[str], None]

_NOTHING = msgspec.Raw()
_EDGE = 256
# The SDKs put the id among the first keys, or last.
_ID = rb'"id"\s*:\s*(-?[1-9]\d{0,17}|0|"[\w.:-]*")'
_ID_FIRST = re.compile(rb'\s*\{(?:\s*"\w+"\s*:\s*"[^"\\]*"\s*,)*\s*' + _ID)
_ID_LAST = re.compile(_ID + rb"\s*\}\s*$")
_SURROGATE = re.compile(rb"(?i)(\\\\|\\ud[89ab]..\\ud[c-f]..)|\\ud[89a-f]..")


class Message(msgspec.Struct, frozen=True, omit_defaults=True):
    jsonrpc: Literal["2.0"]
    id: Id | msgspec.UnsetType | None = msgspec.UNSET
    method: str | None = None
    params: msgspec.Raw = _NOTHING
    result: msgspec.Raw = _NOTHING
    error: msgspec.Raw = _NOTHING

    def __post_init__(self) -> None:
        if (self.method is not None) + bool(self.result) + bool(self.error) != 1:
            raise ValueError("it needs exactly one of method, result and error")

    @property
    def key(self) -> Id | None:
        """None for a notification."""
        return None if self.id is msgspec.UNSET else self.id

    def line(self) -> bytes:
        """Written anew, so that no doubled key and no carriage return makes the reader see another message than we."""
        return msgspec.json.encode(self).replace(b"\r", b" ") + b"\n"


class Unreadable(msgspec.Struct, frozen=True):
    id: Id | None
    cause: str
    is_request: bool

    @classmethod
    def of(cls, head: bytes, tail: bytes, cause: str) -> "Unreadable":
        found = _ID_FIRST.match(head) or _ID_LAST.search(tail)
        return cls(msgspec.json.decode(found[1]) if found else None, cause, b'"method"' in head)


def raw(value: object) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(value))


def error(id: Id | None, code: int, text: str) -> Message:
    return Message("2.0", id, error=raw({"code": code, "message": f"intentcage: {text}"}))


class _Cancelled(msgspec.Struct, frozen=True, rename="camel"):
    request_id: Id


def cancellation(id: Id) -> Message:
    return Message("2.0", method=CANCELLED, params=raw(_Cancelled(id)))


def cancelled(message: Message) -> Id | None:
    try:
        return msgspec.json.decode(message.params, type=_Cancelled).request_id
    except (msgspec.DecodeError, RecursionError):
        return None


def _parse(line: bytes) -> Message | Unreadable:
    try:
        line.decode()  # msgspec does not look into what it keeps raw
        if b"\\ud" in line or b"\\uD" in line:
            # JavaScript writes half of a pair where it cut a string short, and msgspec would refuse it.
            line = _SURROGATE.sub(lambda match: match[1] or rb"\ufffd", line)
        return msgspec.json.decode(line, type=Message)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as problem:
        return Unreadable.of(line[:_EDGE], line[-_EDGE:], f"is not one JSON-RPC message ({str(problem)[:200]})")


async def messages(read: Callable[[int], Awaitable[bytes]]) -> AsyncIterator[Message | Unreadable]:
    """Of a line that is too long, only the two ends are kept."""
    line = bytearray()
    head = b""
    while data := await read(CHUNK):
        for number, piece in enumerate(data.split(b"\n")):
            if number:
                if head:
                    yield Unreadable.of(head, bytes(line), f"has more than {LONGEST_MESSAGE} bytes")
                elif line.strip():
                    yield _parse(bytes(line))
                line = bytearray()
                head = b""
            line += piece
            if head or len(line) > LONGEST_MESSAGE:
                head = head or bytes(line[:_EDGE])
                line = line[-_EDGE:]


def _read(size: int) -> bytes:
    select.select([0], [], [])  # the client may have left the stream non-blocking
    try:
        return os.read(0, size)
    except ConnectionError:
        return b""


def _write(data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        select.select([], [1], [])
        rest = rest[os.write(1, rest[:CHUNK]) :]


class Standard:
    """Our own standard input and output. Threads serve them, since they may be files or terminals."""

    def __init__(self) -> None:
        self._writing = trio.StrictFIFOLock()

    async def read(self, size: int) -> bytes:
        return await trio.to_thread.run_sync(_read, size, abandon_on_cancel=True)

    async def write(self, data: bytes) -> None:
        async with self._writing:
            await trio.to_thread.run_sync(_write, data, abandon_on_cancel=True)

    async def send(self, message: Message) -> None:
        await self.write(message.line())

    async def requests(self) -> AsyncIterator[Message]:
        """All that the client sends. What cannot be read is answered here."""
        async for message in messages(self.read):
            if isinstance(message, Message):
                yield message
            else:
                await self.send(error(message.id, INVALID_REQUEST, f"the message {message.cause}"))
