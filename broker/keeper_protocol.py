"""What a broker and its keeper say to each other. The handlers and the native loop each have a socket of packets.

A request has the trapped call's id, its `Change`, whether a slate is wanted, and then four fields with a NUL between
them: the lease, the command, the path and the other path. Each gets one reply: whether it was kept, the room on the
slate that comes with it, and for a refusal its rule and its reason. native/history.c writes and reads the same.
"""

import enum
import struct
from collections.abc import Iterator
from typing import NamedTuple

from intentcage.kernel.files import PATH_MAX

LONGEST = 4 * PATH_MAX
AT_ONCE_MS = 15  # after that the call is held, so that other calls and the ends of leases need not wait

_REQUEST = struct.Struct("=QB?")
_REPLY = struct.Struct("=II")
_VOUCHING = 0  # in the place of a change. Commits follow, and it gets no reply
_COMMITS_AT_ONCE = 200


class Change(enum.IntEnum):
    """What is about to happen to a path. The keeper must have what that would destroy."""

    MAKE = enum.auto()  # nothing is there yet
    METADATA = enum.auto()
    REMOVE = enum.auto()
    WRITE = enum.auto()
    MOVE = enum.auto()  # with all that is in it, onto whatever is at the other path
    SWAP = enum.auto()
    SKIPPED = enum.auto()  # the rules leave it out of the history


class Keep(NamedTuple):
    lease: str
    command: str
    change: Change
    path: bytes
    other: bytes = b""
    call: int = 0  # the id of the seccomp notification


class VouchedFor(NamedTuple):
    """Later sandboxes may take these commits for earlier ones."""

    commits: list[bytes]


class NotKept(NamedTuple):
    rule: str
    reason: str


def request(keep: Keep) -> bytes:
    fields = keep.lease.encode(), keep.command.encode(), keep.path, keep.other
    return _REQUEST.pack(keep.call, keep.change, False) + b"\0".join(fields)


def vouching(commits: list[bytes]) -> Iterator[bytes]:
    for start in range(0, len(commits), _COMMITS_AT_ONCE):
        yield _REQUEST.pack(0, _VOUCHING, False) + b"\0".join(commits[start : start + _COMMITS_AT_ONCE])


def read_request(packet: bytes) -> tuple[Keep | VouchedFor, bool]:
    """With whether a slate is wanted."""
    call, kind, wants_slate = _REQUEST.unpack_from(packet)
    fields = packet[_REQUEST.size :].split(b"\0")
    if kind == _VOUCHING:
        return VouchedFor(fields), False
    lease, command, path, other = fields
    return Keep(lease.decode(), command.decode(), Change(kind), path, other, call), wants_slate


def reply(refusal: NotKept | None, room: int) -> bytes:
    return (_REPLY.pack(refusal is None, room) + "\0".join(refusal or ()).encode(errors="replace"))[:LONGEST]


def read_reply(packet: bytes) -> NotKept | None:
    rule, _, reason = packet[_REPLY.size :].decode(errors="replace").partition("\0")
    return None if _REPLY.unpack_from(packet)[0] else NotKept(rule, reason)
