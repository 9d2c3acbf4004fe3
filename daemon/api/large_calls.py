"""Parses a large call while leases go on ending. A thread alone would not do: json's C code keeps the GIL."""

import itertools
import json
import json.scanner
from typing import Any

from intentcage.daemon.threads import in_own_thread
from intentcage.protocol import framing
from intentcage.protocol.errors import BadMessage

MOST_CONTAINERS = 100_000  # lists and objects. Python's collector would stop every thread to walk them

_AT_ONCE = 1 << 16


def _loads_in_python(text: str) -> object:
    decoder: Any = json.JSONDecoder()
    containers = itertools.count()

    def counting(parse: Any) -> Any:
        def parse_one(*arguments: Any) -> Any:
            if next(containers) > MOST_CONTAINERS:
                raise BadMessage(f"a call has at most {MOST_CONTAINERS} lists and objects")
            return parse(*arguments)

        return parse_one

    decoder.parse_array = counting(decoder.parse_array)
    decoder.parse_object = counting(decoder.parse_object)
    decoder.scan_once = json.scanner.py_make_scanner(decoder)  # type: ignore[attr-defined]
    return decoder.decode(text)


async def parse(raw: bytes) -> dict[str, Any]:
    if len(raw) <= _AT_ONCE:
        return framing.parse(raw)
    return await in_own_thread(lambda: framing.parse(raw, _loads_in_python))
