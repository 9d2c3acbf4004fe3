"""Shows git its index with the sandbox's ids, and gives the host one with the owner's.

The index notes each file's owner. With another owner than the sandbox shows, git would read every file again.
"""

import contextlib
import os

from intentcage.broker.call import TrappedCall
from intentcage.broker.guards import files
from intentcage.broker.resolve import Entry, Pinned
from intentcage.broker.state import LeaseTree
from intentcage.kernel.files import own_path
from intentcage.policy.git import index


def _keep_time(fd: int, status: os.stat_result) -> None:
    """git trusts only the entries that are older than the index."""
    os.utime(own_path(fd), ns=(status.st_atime_ns, status.st_mtime_ns))


def stand_in(call: TrappedCall, found: Pinned) -> int | None:
    policy = call.sandbox.policy
    if not policy.is_git_index(found.path) or not files.is_git(call):
        return None
    if (real := files.content_of(call.sandbox.own_fds, found.fd, index.LARGEST)) is None:
        return None
    fd = call.own(files.stand_in(index.with_owners(real, dict(policy.places.owners))))
    _keep_time(fd, found.stat)
    return fd


def before_renaming(call: TrappedCall, old: Entry, new: Entry, tree: LeaseTree) -> None:
    """If this fails, the host's git only has to read the files again."""
    policy = call.sandbox.policy
    if not policy.is_git_index(new.path) or old.path != new.path + b".lock":
        return
    with contextlib.suppress(OSError):
        pinned = call.own(tree.pin(old.path, os.O_NOFOLLOW))
        status = os.fstat(pinned)
        written = files.content_of(call.sandbox.own_fds, pinned, index.LARGEST)
        if written and status.st_nlink == 1 and files.is_git(call):
            owners = {shown: real for real, shown in policy.places.owners}
            with open(own_path(pinned), "r+b") as file:
                file.write(index.with_owners(written, owners))
            _keep_time(pinned, status)
