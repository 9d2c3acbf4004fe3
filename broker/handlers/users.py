"""Root's other users. The kernel knows a sandbox under one id, so their ids are only shown, and keep nobody apart.

A process's ids are found through its soft RLIMIT_LOCKS, which Linux has long ignored but hands on at fork and exec. A
file's owner is the attribute that umoci writes when it unpacks an image without root.
"""

import contextlib
import errno
import os
import re
import resource
import socket
import stat
import struct
from typing import NamedTuple

from intentcage.broker import resolve
from intentcage.broker.call import CONTINUE, Answer, At, TrappedCall, as_int
from intentcage.broker.guards import files
from intentcage.broker.state import BrokerState
from intentcage.broker.traps import RLIMIT_LOCKS
from intentcage.kernel import inodes, processes
from intentcage.kernel.files import own_path
from intentcage.kernel.libc import AT_EMPTY_PATH, AT_SYMLINK_NOFOLLOW, error
from intentcage.kernel.network import sockets

USERS, GROUPS = 0, 1
REAL, EFFECTIVE = 0, 1

_MARK = "user.rootlesscontainers"
_NUMBER = rb"([\x80-\xff]{0,4}[\x00-\x7f])"
_MARKED = re.compile(rb"(?:\x08%b)?(?:\x10%b)?" % (_NUMBER, _NUMBER))  # protobuf: a uid and a gid
_NO_ID = 2**32 - 1
_FIRST_LIMIT = 1 << 40  # native/users.c knows it too
_MOST_KINDS = 4096
_MOST_GROUPS = 1024
_NAMED = b"\0intentcage-user-"
_PEER = struct.Struct("iII")

Ids = tuple[int, ...]  # the real, the effective and the saved one
Owner = tuple[int, int]


class Credentials(NamedTuple):
    uids: Ids = (0, 0, 0)
    gids: Ids = (0, 0, 0)
    groups: tuple[int, ...] = (0,)

    @property
    def owner(self) -> Owner:
        return self.uids[EFFECTIVE], self.gids[EFFECTIVE]


_ROOT = Credentials()


class _Known:
    def __init__(self, _: BrokerState) -> None:
        self.all: list[Credentials] = []


def _of(sandbox: BrokerState, process: int) -> Credentials:
    known = sandbox.part(_Known).all
    number = resource.prlimit(process, RLIMIT_LOCKS)[0] - _FIRST_LIMIT
    return known[number] if 0 <= number < len(known) else _ROOT


def _become(call: TrappedCall, wanted: Credentials) -> int:
    known = call.sandbox.part(_Known).all
    if wanted not in known:
        if len(known) >= _MOST_KINDS:
            raise error(errno.EAGAIN)
        known.append(wanted)
    hard = resource.prlimit(call.thread, RLIMIT_LOCKS)[1]
    call.confirm()
    resource.prlimit(call.thread, RLIMIT_LOCKS, (hard if wanted == _ROOT else _FIRST_LIMIT + known.index(wanted), hard))
    return 0


def _ids(call: TrappedCall, kind: int) -> Ids:
    return _of(call.sandbox, call.thread)[kind]


def get_id(call: TrappedCall, kind: int, which: int) -> int:
    return _ids(call, kind)[which]


def get_ids(call: TrappedCall, kind: int, *addresses: int) -> int:
    for id, address in zip(_ids(call, kind), addresses, strict=True):
        call.write(address, struct.pack("I", id))
    return 0


def get_groups(call: TrappedCall, room: int, address: int) -> int:
    groups = _of(call.sandbox, call.thread).groups
    if as_int(room) and as_int(room) < len(groups):
        raise error(errno.EINVAL)
    if as_int(room):
        call.write(address, struct.pack(f"{len(groups)}I", *groups))
    return len(groups)


def set_ids(call: TrappedCall, kind: int, *given: int) -> int:
    """setresuid(2) and setresgid(2)."""
    now = _of(call.sandbox, call.thread)
    wanted = tuple(old if new & _NO_ID == _NO_ID else new & _NO_ID for old, new in zip(now[kind], given, strict=True))
    if now.uids[EFFECTIVE] and not set(wanted) <= set(now[kind]):
        raise error(errno.EPERM)
    return _become(call, now._replace(uids=wanted) if kind == USERS else now._replace(gids=wanted))


def set_id(call: TrappedCall, kind: int, id: int) -> int:
    if id & _NO_ID == _NO_ID:
        raise error(errno.EINVAL)
    others = _NO_ID if _ids(call, USERS)[EFFECTIVE] else id
    return set_ids(call, kind, others, id, others)


def set_two_ids(call: TrappedCall, kind: int, real: int, effective: int) -> int:
    """setreuid(2) and setregid(2)."""
    now = _ids(call, kind)
    real, effective = real & _NO_ID, effective & _NO_ID
    is_saved = real != _NO_ID or effective not in (_NO_ID, now[REAL])
    saved = _NO_ID if not is_saved else now[EFFECTIVE] if effective == _NO_ID else effective
    return set_ids(call, kind, real, effective, saved)


def set_groups(call: TrappedCall, count: int, address: int) -> int:
    now = _of(call.sandbox, call.thread)
    if now.uids[EFFECTIVE]:
        raise error(errno.EPERM)
    if not 0 <= as_int(count) <= _MOST_GROUPS:
        raise error(errno.EINVAL)
    groups = struct.unpack(f"{as_int(count)}I", call.read(address, 4 * as_int(count)))
    return _become(call, now._replace(groups=tuple(sorted(groups))))


def before_connecting(call: TrappedCall, fd: int) -> None:
    """The kernel would name the broker as the peer, so the socket gets a name that tells of its process."""
    if call.sandbox.setup.has_users and _of(call.sandbox, call.thread) != _ROOT:
        with contextlib.suppress(OSError):  # it has a name already
            sockets.bind(fd, sockets.unix_address(_NAMED + b"%d-%d" % (call.thread, os.fstat(fd).st_ino)))


def _peer_process(fd: int) -> int:
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, os.dup(fd)) as connection:
        name = connection.getpeername()
    named = isinstance(name, bytes) and re.match(re.escape(_NAMED) + rb"(\d{1,7})-", name)
    return int(named[1]) if named else sockets.peer_process(fd)


def peer(call: TrappedCall, number: int, level: int, option: int, address: int, size_at: int) -> Answer:
    """SO_PEERCRED, by which PostgreSQL and others tell who connects."""
    if (as_int(level), as_int(option)) != (socket.SOL_SOCKET, socket.SO_PEERCRED):
        return CONTINUE
    with contextlib.suppress(OSError):  # the kernel says what is wrong, or that the peer was root
        process = _peer_process(call.descriptor(as_int(number)))
        if process and (theirs := _of(call.sandbox, process)) != _ROOT:
            inside = int(processes.status_field(processes.status(process), b"NStgid")[-1])
            told = _PEER.pack(inside, *theirs.owner)[: max(struct.unpack("i", call.read(size_at, 4))[0], 0)]
            call.write(address, told)
            call.write(size_at, struct.pack("i", len(told)))
            return 0
    return CONTINUE


def _from_varint(raw: bytes | None) -> int:
    number = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(raw or b""))
    return number if number < _NO_ID else 0


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def owner_of(pinned: int) -> Owner:
    with contextlib.suppress(OSError):
        if found := _MARKED.fullmatch(os.getxattr(own_path(pinned), _MARK)):
            return _from_varint(found[1]), _from_varint(found[2])
    return 0, 0


def can_be_owned(call: TrappedCall, found: resolve.Pinned) -> bool:
    """The host's files stay the caller's. The kernel allows the attribute only on files and folders."""
    is_ours = call.sandbox.policy.places.layer.has(found.path) or found.stat.st_dev in call.command.private_devices
    return is_ours and stat.S_IFMT(found.stat.st_mode) in (stat.S_IFREG, stat.S_IFDIR)


def set_owner(pinned: int, owner: Owner) -> None:
    try:
        files.set_attribute(pinned, _MARK, b"\x08%b\x10%b" % tuple(_varint(id or _NO_ID) for id in owner))
    except OSError as problem:
        if problem.errno != errno.EOPNOTSUPP:  # a tmpfs, before Linux 6.6
            raise


def note_made(call: TrappedCall, folder: int, name: bytes) -> None:
    """A new file or folder belongs to the user that its maker has become."""
    if call.sandbox.setup.has_users and (owner := _of(call.sandbox, call.thread).owner) != (0, 0):
        made = resolve.describe(call, call.own(os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)))
        if can_be_owned(call, made):
            set_owner(made.fd, owner)


def status(call: TrappedCall, at: At, flags: int, address: int, mask: int | None = None) -> Answer:
    """stat(2) and its kin or, with a `mask`, statx(2). The kernel answers for root's files, and says what is wrong."""
    try:
        if flags & AT_EMPTY_PATH and not at.path:
            fd = resolve.start_of(call, at.folder)
        else:
            fd = resolve.find(call, at, follow=not flags & AT_SYMLINK_NOFOLLOW).fd
    except (OSError, resolve.OtherCommand):
        return CONTINUE
    if (owner := owner_of(fd)) == (0, 0):
        return CONTINUE
    call.write(address, inodes.raw_status(fd, owner) if mask is None else inodes.raw_statx(fd, mask, owner))
    return 0
