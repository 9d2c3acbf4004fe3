"""Propagates the label `private` by an xattr, from a sandbox that has read a secret to later readers of its files."""

import errno
import os
import stat

from intentcage.broker import permit
from intentcage.broker.call import TrappedCall
from intentcage.broker.guards import files
from intentcage.broker.messages import ReadsPrivate
from intentcage.broker.state import BrokerState, LeaseTree, LiveLease
from intentcage.kernel.files import own_path
from intentcage.policy.oversight import PRIVATE, PRIVATE_MARK
from intentcage.policy.patterns import is_under
from intentcage.policy.rules import Access
from intentcage.protocol.words import shown

_MOST_REMEMBERED = 100_000


def is_marked(file: int | bytes) -> bool:
    try:
        return PRIVATE_MARK in os.listxattr(file)
    except OSError as problem:
        if problem.errno == errno.EOPNOTSUPP:
            return False
        raise


def before_reading(call: TrappedCall, path: bytes, pinned: int) -> None:
    """For a marked file, raises Hold until the sandbox has the label and the leases that it excludes have ended."""
    sandbox = call.sandbox
    if PRIVATE not in sandbox.labels and is_marked(own_path(pinned)):
        raise sandbox.holds.asking(lambda ticket: ReadsPrivate(ticket, path))
    if unmarked := next((lease.unmarked for lease in sandbox.leases.values() if lease.unmarked), None):
        if sandbox.policy.forbidding(Access.READ, path, made=call.made) or is_marked(own_path(pinned)):
            permit.refuse(call, Access.READ, path, f"it is a secret that could be written on, and {unmarked}")


def mark(pinned: int) -> None:
    if stat.S_ISREG(os.fstat(pinned).st_mode):
        files.set_attribute(pinned, PRIVATE_MARK, b"")


def note_written(lease: LiveLease, path: bytes) -> None:
    lease.written[path] = None
    if len(lease.written) > _MOST_REMEMBERED:
        del lease.written[next(iter(lease.written))]


def before_writing(call: TrappedCall, lease: LiveLease, path: bytes, pinned: int) -> None:
    if PRIVATE not in call.sandbox.labels:
        note_written(lease, path)
        return
    try:
        mark(pinned)
    except OSError as problem:
        reason = f"the sandbox has read a secret, and this file cannot be marked so ({problem.strerror})"
        permit.refuse(call, Access.WRITE, path, reason)


def mark_path(sandbox: BrokerState, tree: LeaseTree, path: bytes) -> None:
    if PRIVATE in sandbox.labels:
        pinned = tree.pin(path, os.O_NOFOLLOW)
        try:
            mark(pinned)
        finally:
            os.close(pinned)


def moved(sandbox: BrokerState, old: bytes, new: bytes, *, folder: bool) -> None:
    for lease in sandbox.leases.values():
        for path in [path for path in lease.written if is_under(path, old)] if folder else [old]:
            if path in lease.written:
                lease.written[new + path[len(old) :]] = None


def add_labels(sandbox: BrokerState, labels: frozenset[str]) -> None:
    """Also marks all files that live leases have written, since a shell opens `> out` before the secret is read."""
    sandbox.labels |= labels
    for lease in sandbox.leases.values() if PRIVATE in labels else ():
        while lease.written:
            path, _ = lease.written.popitem()
            for each in sandbox.leases.values():
                if tree := each.tree_for(path, writing=True):
                    try:
                        mark_path(sandbox, tree, path)
                    except OSError as problem:
                        if problem.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                            lease.unmarked = f"{shown(path)} cannot get the label private ({problem.strerror})"
                    break
