"""Gives each sandbox a host id of its own, and maps the owner of a host tree to it."""

import contextlib
import errno
import fcntl
import functools
import grp
import itertools
import os
import pwd
import struct
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from intentcage.daemon.caller import MOST_GROUPS, Caller
from intentcage.kernel import mounts, namespaces
from intentcage.kernel.namespaces import IdRange
from intentcage.kernel.privilege import PRIVILEGE, SHOWN_AS_ROOT
from intentcage.protocol.errors import IntentcageError

# Above 16 bits, below the first range that useradd hands out, and small enough for a tar header.
SANDBOX_IDS = range(70_000, 100_000)
# These stand for an owner's other groups. They own nothing on the host, so all sandboxes can share them.
GROUP_IDS = range(69_900, 69_900 + MOST_GROUPS - 1)
LOCKS = "/run/intentcage/ids.lock"

_ID_END = 2**32 - 1
_next = itertools.cycle(SANDBOX_IDS)


@functools.cache
def _delegated() -> list[range]:
    found = []
    for name in ("/etc/subuid", "/etc/subgid"):
        with contextlib.suppress(OSError, ValueError), open(name) as file:
            for _, first, count in (line.split(":") for line in file if line.count(":") == 2):
                found.append(range(int(first), int(first) + int(count)))
    return found


def _belongs_to_someone(id: int) -> bool:
    for lookup in (pwd.getpwuid, grp.getgrgid):
        with contextlib.suppress(KeyError):
            return bool(lookup(id))
    return any(id in taken for taken in _delegated())


def reserve(stack: contextlib.ExitStack) -> int:
    """An id is ours while we lock its byte of one file, which all daemons on the host share."""
    if not PRIVILEGE.has_other_ids:
        return os.geteuid()  # the only one that there is
    os.makedirs(os.path.dirname(LOCKS), 0o755, exist_ok=True)
    locks = os.open(LOCKS, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    stack.callback(os.close, locks)
    for id in itertools.islice(_next, len(SANDBOX_IDS)):
        with contextlib.suppress(BlockingIOError):
            fcntl.fcntl(locks, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, id, 1, 0))
            if not _belongs_to_someone(id):
                return id
    raise IntentcageError(f"no host id from {SANDBOX_IDS[0]} to {SANDBOX_IDS[-1]} is free for a sandbox")


class Ids(NamedTuple):
    uid: int
    groups: tuple[int, ...]  # the first is the primary one


def usual(uid: int, groups: int) -> Ids:
    """For a reserved id, and an owner with that many groups."""
    return Ids(uid, (uid, *GROUP_IDS[: groups - 1]) if PRIVILEGE.has_other_ids else (os.getegid(),))


def with_the_rest(pairs: Mapping[int, int]) -> Iterator[IdRange]:
    """These pairs, and every other id as itself: a file with an id that is left out cannot be written."""
    yield from ((disk, seen, 1) for disk, seen in pairs.items())
    start = 0
    for taken in [*sorted({*pairs, *pairs.values()}), _ID_END]:
        if start < taken:
            yield start, start, taken - start
        start = taken + 1


def map_for_the_system(stack: contextlib.ExitStack) -> list[int]:
    """The user namespace with which the system's trees are mapped, if we can make one."""
    if not PRIVILEGE.has_other_ids:
        return []
    ranges = list(with_the_rest({0: SHOWN_AS_ROOT}))
    stack.callback(os.close, namespace := namespaces.user_namespace(ranges, ranges))
    return [namespace]


class Identity:
    """The ids of one sandbox. They are the same inside its user namespace and on the host."""

    def __init__(self, stack: contextlib.ExitStack, caller: Caller, reserved: int, workspace: int) -> None:
        self._stack = stack
        self._caller = caller
        self._maps: dict[tuple[int, tuple[int, ...]], int] = {}
        owner, groups = caller.owner_of(os.fstat(workspace))
        self.uid, self.groups = usual(reserved, len(groups))
        self.idmapped = PRIVILEGE.has_other_ids
        self.workspace_tree = mounts.clone(workspace, mounts.NOSUID | mounts.NODEV | mounts.RDONLY)
        stack.callback(os.close, self.workspace_tree)
        if not self.map(self.workspace_tree, workspace):
            if owner == 0:
                raise IntentcageError(
                    "the workspace belongs to root and its file system has no idmapped mounts, so the sandbox would "
                    "have to run as root. Give the workspace to another user, or move it to ext4, xfs or btrfs."
                )
            self.uid, self.groups, self.idmapped = owner, tuple(gid for gid in groups if gid) or (self.uid,), False
        seen = [(self.uid, gid) for gid in self.groups]
        self.owners = tuple(zip(((owner, gid) for gid in groups), seen, strict=False)) if self.idmapped else ()

    @property
    def ids(self) -> Ids:
        return Ids(self.uid, self.groups)

    @property
    def owner(self) -> tuple[int, int]:
        return self.uid, self.groups[0]

    def map(self, tree: int, source: int) -> bool:
        """Make a clone of `source` show its owner's files as the sandbox's. Returns whether that holds."""
        owner, groups = key = self._caller.owner_of(os.fstat(source))
        if not self.idmapped:
            return owner == self.uid
        if key not in self._maps:
            users = {0: SHOWN_AS_ROOT, owner: self.uid}
            seen = {0: SHOWN_AS_ROOT} | dict(zip(groups, (self.uid, *GROUP_IDS), strict=False))
            self._maps[key] = namespaces.user_namespace(with_the_rest(users), with_the_rest(seen))
            self._stack.callback(os.close, self._maps[key])
        try:
            mounts.idmap(tree, self._maps[key])
        except OSError as problem:
            if problem.errno not in (errno.EINVAL, errno.EPERM):  # the file system cannot, or is mapped already
                raise
            return False
        return True

    def clone(self, source: int, attributes: int, *, recursive: bool = True) -> tuple[int, bool]:
        tree = mounts.clone(source, attributes, recursive=recursive)
        try:
            return tree, self.map(tree, source)
        except OSError:
            os.close(tree)
            raise
