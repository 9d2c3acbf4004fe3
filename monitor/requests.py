"""All that the daemon can ask of root. The monitor takes each request for one from a daemon that was taken over.

A request is one packet of MessagePack, with the descriptors that its class names. `ticket` stands for a caller. It
holds while that caller's connection is open, or while the daemon keeps it for a call or a sandbox.
"""

from typing import Annotated, ClassVar

import msgspec
from msgspec import Meta

LARGEST = 1 << 17  # of a packet
MOST_GROUPS = 65  # of a caller's, that an id map has room for
NOBODY = 65_534
CALLER = -1  # in place of a receiver's user
STORES = tuple(b"audit caches history homes listings log remembered stages systems".split())  # in the state folder

Number = Annotated[int, Meta(ge=0, lt=2**31 - 1)]
Path = Annotated[bytes, Meta(min_length=1, max_length=4095)]


class Message(msgspec.Struct, frozen=True, tag=True, forbid_unknown_fields=True):
    descriptors: ClassVar[int] = 0


class Owner(Message, frozen=True):
    """Whose files a tree shows as the sandbox's. Any caller but root can name only their own user and groups."""

    uid: Number
    groups: Annotated[tuple[Number, ...], Meta(min_length=1, max_length=MOST_GROUPS)]
    sandbox: Number  # it must be one of the ids for sandboxes


class Receiver(Message, frozen=True):
    user: Annotated[int, Meta(ge=CALLER, lt=2**32 - 1)]
    program: Annotated[tuple[bytes, ...], Meta(min_length=1)]


# The daemon's own files.


class Confine(Message, frozen=True):
    """Names the daemon's own files, once, and before any caller is accepted: until then only root has spoken to it."""

    state: Path
    log: Path | None
    settings: tuple[Path, ...]  # rules and secrets, which it may read
    receivers: tuple[Receiver, ...]


class OwnView(Message, frozen=True):
    """Gives a mount namespace with the host's files, the state folder, and the settings as they are now."""


class OpenLog(Message, frozen=True):
    """Gives the log, or with `rotated` the one before it, to read."""

    create: bool = False
    rotated: bool = False


class OpenIds(Message, frozen=True):
    """Gives the file in which all daemons lock the ids of their sandboxes."""


class ReadMarks(Message, frozen=True):
    """Gives what an overlay has noted on a folder: where it was renamed from, and whether it is opaque."""

    descriptors: ClassVar[int] = 1


# Callers.


class Accept(Message, frozen=True):
    """Gives the next connection, with a ticket. The kernel says whose it is."""

    keep: bool = False  # as with `Keep`, so that a call is finished although its caller hangs up


class Keep(Message, frozen=True):
    """For a sandbox, which may outlive its connection."""

    ticket: Number


class Release(Message, frozen=True):
    """Undoes one `Keep`. It alone has no answer."""

    ticket: Number


class View(Message, frozen=True):
    """Gives a mount namespace with the host's files, in which the daemon can take on this caller's rights."""

    ticket: Number


class Tree(Message, frozen=True):
    """Gives a detached mount of a path that the caller can use, or of one in the state folder. No link is followed."""

    ticket: Number
    path: Path
    owner: Owner | None  # None: the ids stay as they are
    recursive: bool


class Overlay(Message, frozen=True):
    """Gives a stage, which lies in the state folder, as a detached overlay on a workspace that the caller can use."""

    ticket: Number
    workspace: Path
    stage: Path
    owner: Owner | None  # None: the ids are those of the caller's view
    renames: bool


class Reopen(Message, frozen=True):
    """Opens a regular file again, with the caller's rights."""

    descriptors: ClassVar[int] = 1
    ticket: Number
    flags: Number  # only the access mode and O_APPEND count


class Connect(Message, frozen=True):
    """Connects a Unix socket as the caller, so that the server sees who it is. No link is followed."""

    descriptors: ClassVar[int] = 1
    ticket: Number
    path: Path


class Notify(Message, frozen=True):
    """Gives a socket to the one job that the monitor starts: the notifier, as nobody or for a listed receiver."""

    receiver: Receiver
    ticket: Number  # only if its user is CALLER


AboutItself = Confine | OwnView | OpenLog | OpenIds | ReadMarks
AboutCallers = Accept | Keep | Release | View | Tree | Overlay | Reopen | Connect | Notify
Request = AboutItself | AboutCallers

_DECODER = msgspec.msgpack.Decoder(Request)


class Refused(Exception):
    """The request is one that no sound daemon makes, or its caller has gone."""


def parse(packet: bytes, descriptors: int) -> Request:
    if len(packet) > LARGEST:
        raise Refused(f"a request has at most {LARGEST} bytes")
    try:
        request: Request = _DECODER.decode(packet)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as problem:
        raise Refused(f"a malformed request: {str(problem)[:200]}") from None
    if descriptors != request.descriptors:
        raise Refused(f"{type(request).__name__} takes {request.descriptors} descriptors, and not {descriptors}")
    return request


class Answer(msgspec.Struct, frozen=True, omit_defaults=True):
    """It comes with at most one descriptor."""

    errno: int = 0
    refusal: str = ""
    ticket: int = 0
    peer: tuple[int, int, int, tuple[int, ...]] | None = None  # pid, uid, gid and groups
    confined: bool = False  # whether the daemon has lost root's rights to files
    mapped: bool = False  # whether the tree's file system could be idmapped
    uid: int = 0  # of the tree's top, on the host
    marks: tuple[bytes, bytes] = (b"", b"")
