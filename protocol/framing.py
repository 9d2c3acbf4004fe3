"""varlink's framing: JSON objects, each ended by a NUL byte."""

import json
from collections.abc import Callable
from typing import Any

from intentcage.protocol.errors import BadMessage

DEFAULT_SOCKET = "/run/intentcage/daemon.sock"
LARGEST_CALL = 8 * 2**20
LARGEST_REPLY = 256 * 2**20
MOST_DESCRIPTORS = 64


def frame(message: dict[str, Any]) -> bytes:
    # The standard library's json carries lone surrogates, which stand for bytes that are not UTF-8. msgspec's does not.
    return json.dumps(message, separators=(",", ":")).encode() + b"\0"


class Frames:
    """Takes bytes as they arrive, and gives whole messages."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._buffer = bytearray()
        self._searched = 0

    @property
    def partial(self) -> bool:
        return bool(self._buffer)

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def next(self) -> dict[str, Any] | None:
        raw = self.next_raw()
        return None if raw is None else parse(raw)

    def next_raw(self) -> bytes | None:
        end = self._buffer.find(0, self._searched)
        if (len(self._buffer) if end < 0 else end) > self._limit:
            raise BadMessage(f"a message has at most {self._limit} bytes")
        if end < 0:
            self._searched = len(self._buffer)
            return None
        raw = bytes(self._buffer[:end])
        del self._buffer[: end + 1]
        self._searched = 0
        return raw


def parse(raw: bytes, loads: Callable[[str], object] = json.loads) -> dict[str, Any]:
    try:
        message = loads(raw.decode())
    except RecursionError:
        raise BadMessage("the message is nested too deeply") from None
    except ValueError as problem:
        raise BadMessage(f"the message is not JSON in UTF-8: {problem}") from None
    if not isinstance(message, dict):
        raise BadMessage("the message is not a JSON object")
    return message
