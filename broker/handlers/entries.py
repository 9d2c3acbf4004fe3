"""Reaching the folder of a name that is to be made or removed, and keeping track of what was made."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterable
from typing import NamedTuple

from intentcage.broker import guarding
from intentcage.broker.call import TrappedCall
from intentcage.broker.guards import written
from intentcage.broker.guards.guard import Use
from intentcage.broker.keeper_protocol import Change
from intentcage.broker.permit import Permit, is_private_entry, require_write
from intentcage.broker.resolve import Entry
from intentcage.broker.state import BrokerState, LiveLease
from intentcage.kernel import inodes
from intentcage.kernel.libc import error
from intentcage.policy.leases import Cover, Subject
from intentcage.policy.patterns import is_under
from intentcage.policy.rules import Access

_DESCRIPTORS_SEARCHED = 64
_KEPT_BLOCKS = 2048  # of 512 bytes
_KEPT_FILES = 32


class WritableFolder(NamedTuple):
    folder: int
    permit: Permit | None  # None in the private tmpfs


def is_scaffold(call: TrappedCall, entry: Entry) -> bool:
    """Whether the entry's folder is the sandbox's own, so that a host name in it shows only as a mount."""
    device = entry.folder.stat.st_dev
    return device in call.command.private_devices or device in call.sandbox.setup.own_devices


def reach(
    call: TrappedCall,
    entry: Entry,
    subject: Subject,
    leases: Iterable[LiveLease] | None = None,
    *,
    for_socket: bool = False,
    link_target: bytes | None = None,
) -> WritableFolder:
    if is_private_entry(call, entry, subject):
        call.confirm()
        return WritableFolder(entry.folder.fd, None)
    change = Change.MAKE if Subject.NEW in subject else Change.REMOVE
    guarding.before_changing(call, entry.path, subject, change)
    waived = None
    if change is Change.REMOVE or Subject.FOLDER in subject or link_target:
        guards = guarding.of(call, entry.path, Use.REMOVE if change is Change.REMOVE else Use.CHANGE)
        waived = guarding.first(guard.waiver(call, entry.path, subject, link_target) for guard in guards)
    permit = require_write(call, entry.path, subject, change, leases, waived)
    if change is Change.MAKE:
        guarding.before_naming(call, entry.path, permit)
    if entry.path == permit.tree.root:
        raise error(errno.EEXIST if Subject.NEW in subject else errno.EBUSY)
    call.views_changed |= is_scaffold(call, entry)
    return WritableFolder(call.own(permit.tree.pin(entry.folder.path, for_socket=for_socket)), permit)


def refuse_mount_point(call: TrappedCall, entry: Entry, subject: Subject, *, moving: bool = False) -> None:
    """We are in another mount namespace than the command, so the kernel would let us remove its mount points."""
    private = is_private_entry(call, entry, subject)
    places = call.sandbox.policy.places
    if private:
        held = (places.workspace, places.inner_home, *places.trees, *places.caches, *call.sandbox.mount_points)
        if entry.path in held or (moving and any(is_under(place, entry.path) for place in held)):
            raise error(errno.EBUSY)
    elif moving and any(is_under(place, entry.path) for place in (*places.workspaces, *places.layer.beneath)):
        raise error(errno.EBUSY)  # the forbids go by the paths of what is mounted in there
    # A leased name outside the floor is a mount only in the command's view, which the daemon then renews. A folder
    # that was moved would still show through the old one.
    in_view = not private and is_scaffold(call, entry) and not (moving and Subject.FOLDER in subject)
    with contextlib.suppress(FileNotFoundError):
        if not in_view and inodes.is_mount_root(entry.folder.fd, entry.name):
            raise error(errno.EBUSY)


def _is_open_in_caller(call: TrappedCall, status: os.stat_result) -> bool:
    with contextlib.suppress(OSError):
        folder = call.own(os.open(b"/proc/%d/fd" % call.thread, os.O_DIRECTORY))
        for link in os.listdir(folder)[:_DESCRIPTORS_SEARCHED] + (["../cwd"] if stat.S_ISDIR(status.st_mode) else []):
            try:
                if os.path.samestat(os.stat(link, dir_fd=folder), status):
                    return True
            except OSError:
                continue
    return False


def keep_if_open(call: TrappedCall, entry: Entry, status: os.stat_result, permit: Permit | None) -> None:
    """Once its name is gone, a file that is open only for reading could not be reached through the lease's mount.

    A pin holds its space until the lease ends, so there are few, and only of small files.
    """
    kept = permit.lease.removed if permit else {}
    key = status.st_dev, status.st_ino
    if permit and key not in kept and status.st_blocks <= _KEPT_BLOCKS and _is_open_in_caller(call, status):
        kept[key] = permit.tree.pin(entry.path, os.O_NOFOLLOW), permit.tree
        if len(kept) > _KEPT_FILES:
            os.close(kept.pop(next(iter(kept)))[0])


def note_made(call: TrappedCall, path: bytes, permit: Permit | None, renamed_from: bytes | None = None) -> None:
    if permit is None:
        return
    if permit.cover is Cover.NEIGHBOUR:
        permit.lease.neighbours[path] = renamed_from
    elif permit.cover is Cover.PARENT:
        permit.lease.parents.add(path)
    call.sandbox.note_made(path)
    written.note_folder(call, path, permit)


def note_gone(sandbox: BrokerState, path: bytes) -> None:
    for lease in sandbox.leases.values():
        lease.neighbours.pop(path, None)
        lease.parents.discard(path)
    if path in sandbox.made:
        sandbox.made -= {path}


def left_behind(lease: LiveLease) -> list[bytes]:
    """The temporary neighbours that are still there when their lease ends. None is ever removed.

    A name cannot tell scratch from a backup, a file's only copy, or the journal of a database that the host has open.
    """
    left = []
    for path, renamed_from in lease.neighbours.items():
        head, _, name = path.rpartition(b"/")
        if tree := lease.tree_for(path, writing=True):
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:  # the host has moved or removed it
                with contextlib.suppress(PermissionError):  # its folder was closed, so it is taken to be there
                    stack.callback(os.close, folder := tree.pin(head))
                    os.lstat(name, dir_fd=folder)
                    if renamed_from and _move_back(folder, name, os.path.basename(renamed_from)):
                        continue
                left.append(path)
    return left


def _move_back(folder: int, name: bytes, original: bytes) -> bool:
    """An editor has set the leased file aside. If it has not written the new one, the old one gets its name again."""
    try:
        inodes.renameat2(folder, name, folder, original, inodes.RENAME_NOREPLACE)
    except OSError:
        return False
    return True


def finishing(call: TrappedCall, path: bytes) -> list[LiveLease]:
    """The leases for moving or removing `path`. One with no uses left may still finish with its own neighbour."""
    return [lease for lease in call.command.live_leases() if not lease.spent or path in lease.neighbours]


def original_of(old: Entry, new: Entry, permit: Permit) -> bytes | None:
    """The leased file that a rename sets aside under a temporary name, if that is what it does."""
    beside = old.folder.path == new.folder.path
    return old.path if beside and permit.lease.names(Access.WRITE, old.path) else None
