"""Finds one of an image's users, as USER in a Dockerfile names them: NAME or NUMBER, and perhaps :GROUP."""

import os
import re

from intentcage.daemon.linux.tree.image_layer import ImageLayer
from intentcage.daemon.linux.tree.plan import User
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.words import as_bytes, printable

_ID = re.compile(rb"[0-9]{1,9}")
_ROOT = [b"root", b"x", b"0", b"0", b"", b"/root", b"/bin/sh"]


def _entry(layer: ImageLayer, file: bytes, wanted: bytes, numbers: int) -> list[bytes] | None:
    """Its third field is an id, and so are the next ones, up to `numbers`."""
    rows = (line.split(b":") for line in layer.text(file).splitlines() if b"\0" not in line)
    sound = (row for row in rows if len(row) >= 2 + numbers and all(map(_ID.fullmatch, row[2 : 2 + numbers])))
    return next((row for row in (*sound, _ROOT) if wanted in (row[0], row[2])), None)


def find(layer: ImageLayer, spelt: str) -> User:
    name, _, group = as_bytes(spelt).partition(b":")
    user = _entry(layer, b"/etc/passwd", name, 2)
    if user is None and _ID.fullmatch(name):
        user = [name, b"x", name, b"0"]
    named_group = _entry(layer, b"/etc/group", group, 1) if group and not _ID.fullmatch(group) else [b"", b"", group]
    if user is None or named_group is None:
        lacking = f"user {os.fsdecode(name)!r}" if user is None else f"group {os.fsdecode(group)!r}"
        raise IntentcageError(f"the image has no {printable(lacking)}")
    home = user[5] if len(user) > 5 else b""
    return User(os.fsdecode(user[0]), home, inside=(int(user[2]), int(named_group[2] or user[3])))
