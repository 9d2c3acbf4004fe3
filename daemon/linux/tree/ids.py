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
from typing import NamedTuple

from intentcage.daemon.caller import Caller
from intentcage.daemon.host import host
from intentcage.kernel import mounts
from intentcage.kernel.files import read_small
from intentcage.monitor.ids import GROUP_IDS, SANDBOX_IDS
from intentcage.monitor.requests import Owner
from intentcage.protocol.errors import IntentcageError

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
    if (locks := host().open_ids()) is None:
        return os.geteuid()  # the only one that there is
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
    return Ids(uid, (os.getegid(),) if uid == os.geteuid() else (uid, *GROUP_IDS[: groups - 1]))


def _is_real(id: int, kind: str) -> bool:
    """Whether we have that id of the host's, and not only its shadow."""
    ranges = (map(int, line.split()) for line in read_small(f"/proc/self/{kind}_map").splitlines())
    return any(inner == outer <= id < inner + count for inner, outer, count in ranges)


class Identity:
    """The ids of one sandbox. They are the same inside its user namespace and on the host."""

    def __init__(self, stack: contextlib.ExitStack, caller: Caller, reserved: int, workspace: int) -> None:
        self._caller = caller
        owner, groups = caller.owner_of(os.fstat(workspace))
        self.uid, self.groups = usual(reserved, len(groups))
        wanted = Owner(owner, groups, reserved)
        self.workspace_tree, found = host().tree(caller.ticket, workspace, wanted, recursive=True)
        stack.callback(os.close, self.workspace_tree)
        mounts.restrict(self.workspace_tree, mounts.RDONLY)
        self.idmapped = found.mapped
        self.mapping = wanted if found.mapped else None  # from the workspace's owner to the sandbox
        if not self.idmapped and owner != self.uid:
            self._run_as_owner(caller.uid or found.uid, groups)
        seen = [(self.uid, gid) for gid in self.groups]
        self.owners = tuple(zip(((owner, gid) for gid in groups), seen, strict=False)) if self.idmapped else ()

    def _run_as_owner(self, owner: int, groups: tuple[int, ...]) -> None:
        if owner == 0:
            raise IntentcageError(
                "the workspace belongs to root and its file system has no idmapped mounts, so the sandbox would "
                "have to run as root. Give the workspace to another user, or move it to ext4, xfs or btrfs."
            )
        if not _is_real(owner, "uid"):
            raise IntentcageError(
                f"the workspace's file system has no idmapped mounts, so the sandbox would have to run as uid {owner}, "
                "which this daemon cannot. Move it to ext4, xfs or btrfs, or have root add that user to "
                "INTENTCAGE_REAL_IDS in the daemon's environment."
            )
        self.groups = tuple(gid for gid in groups if gid and _is_real(gid, "gid")) or (self.uid,)
        self.uid = owner

    @property
    def ids(self) -> Ids:
        return Ids(self.uid, self.groups)

    @property
    def owner(self) -> tuple[int, int]:
        return self.uid, self.groups[0]

    def _tree(self, source: int, owner: Owner | None, attributes: int, *, recursive: bool) -> tuple[int, bool]:
        tree, found = host().tree(self._caller.ticket, source, owner, recursive=recursive)
        try:
            mounts.restrict(tree, attributes)
        except OSError:
            os.close(tree)
            raise
        return tree, found.mapped

    def clone(self, source: int, attributes: int, *, recursive: bool = True) -> tuple[int, bool]:
        """Returns the clone, and whether it shows its owner's files as the sandbox's."""
        owner, groups = self._caller.owner_of(os.fstat(source))
        wanted = Owner(owner, groups, self.uid) if self.idmapped else None
        tree, mapped = self._tree(source, wanted, attributes, recursive=recursive)
        return tree, mapped if self.idmapped else owner == self.uid

    def clone_stored(self, folder: int) -> int:
        """A folder of the state's, with the files of the workspace's owner as the sandbox's. Raises OSError."""
        if not self.mapping:
            return mounts.clone(folder, mounts.HARMLESS)
        tree, mapped = self._tree(folder, self.mapping, 0, recursive=True)
        if not mapped:
            os.close(tree)
            raise OSError(errno.EOPNOTSUPP, "its file system has no idmapped mounts")
        return tree
