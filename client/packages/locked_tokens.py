"""A token in an index's path goes into a sandbox only if one of the project's lock files has it.

It can be read there anyway, and with a stand-in the tool would find that file outdated.
"""

import contextlib
import os
from collections.abc import Iterable

from msgspec.structs import replace

from intentcage.client.packages.found import Found
from intentcage.protocol.path_tokens import stand_in

_LARGEST_LOCK = 64 << 20


def _content(path: str) -> bytes:
    """Through a link, a command could name the very settings that have the token."""
    with contextlib.suppress(OSError):
        if os.path.isfile(path) and not os.path.islink(path):
            with open(path, "rb") as file:
                return file.read(_LARGEST_LOCK)
    return b""


def put_back(found: Found, locks: Iterable[str]) -> None:
    tokens = {token for index in found.indexes for token in index.path_tokens or ()}
    contents = (_content(f"{found.workspace}/{name}") for name in (locks if tokens else ()))
    for token in {token for content in contents for token in tokens if token.encode() in content}:
        both = stand_in(token), token
        found.indexes = [replace(index, url=index.url.replace(*both)) for index in found.indexes]
        found.home_files = {name: text.replace(*both) for name, text in found.home_files.items()}
        found.env = {name: text.replace(*both) for name, text in found.env.items()}
