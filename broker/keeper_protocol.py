"""What a broker and its keeper say to each other. The handlers and the native loop each have a socket of packets.

A request is two bytes, its `Change` and its flags, and then four fields with a NUL between them: the lease, the
command, the path and the other path. Each gets one reply: whether it was kept, the room on the slate that comes with
it, and for a refusal its rule and its reason, with a NUL between them. native/history.c writes and reads the same.
"""

import enum
import struct
from collections.abc import Iterator
from typing import NamedTuple

from intentcage.kernel.files import PATH_MAX

LONGEST = 4 * PATH_MAX
AT_ONCE_MS = 15  # after that the call is held, so that other calls and the ends of leases need not wait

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


class Flag(enum.IntFlag):
    NONE = 0
    WANTS_SLATE = enum.auto()
    MAY_BE_REPEATED = enum.auto()  # the loop gives up on a late reply, and the handlers then ask again


class Keep(NamedTuple):
    lease: str
    command: str
    change: Change
    path: bytes
    other: bytes = b""


class VouchedFor(NamedTuple):
    """Later sandboxes may take these commits for earlier ones."""

    commits: list[bytes]


class NotKept(NamedTuple):
    rule: str
    reason: str


def request(keep: Keep) -> bytes:
    fields = keep.lease.encode(), keep.command.encode(), keep.path, keep.other
    return bytes([keep.change, Flag.NONE]) + b"\0".join(fields)


def vouching(commits: list[bytes]) -> Iterator[bytes]:
    for start in range(0, len(commits), _COMMITS_AT_ONCE):
        yield bytes([_VOUCHING, Flag.NONE]) + b"\0".join(commits[start : start + _COMMITS_AT_ONCE])


def read_request(packet: bytes) -> tuple[Keep | VouchedFor, Flag]:
    """Raises ValueError."""
    kind, flags = packet[:2]
    if kind == _VOUCHING:
        return VouchedFor(packet[2:].split(b"\0")), Flag.NONE
    lease, command, path, other = packet[2:].split(b"\0")
    return Keep(lease.decode(), command.decode(), Change(kind), path, other), Flag(flags)


def reply(refusal: NotKept | None, room: int) -> bytes:
    return (_REPLY.pack(refusal is None, room) + "\0".join(refusal or ()).encode(errors="replace"))[:LONGEST]


def read_reply(packet: bytes) -> NotKept | None:
    rule, _, reason = packet[_REPLY.size :].decode(errors="replace").partition("\0")
    return None if _REPLY.unpack_from(packet)[0] else NotKept(rule, reason)
