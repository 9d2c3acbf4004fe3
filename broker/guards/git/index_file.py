"""Checks and translates git's index between sandbox and host. New entries are checked like a commit's files.

The index caches each file's uid and gid: gitformat-index(5). If they differ from what `stat` shows, git rereads every
file. So the sandbox's git gets the index with the sandbox's ids, and the host gets it with the real ones.
"""

import contextlib
import errno
import os
import re
import stat

from intentcage.broker import permit
from intentcage.broker.call import TrappedCall
from intentcage.broker.guards import files
from intentcage.broker.guards.git import branches, repositories
from intentcage.broker.guards.git.state import git_state
from intentcage.broker.messages import BroughtFile
from intentcage.broker.resolve import Entry, Pinned
from intentcage.broker.state import LeaseTree
from intentcage.kernel.files import own_path
from intentcage.kernel.libc import error
from intentcage.policy.decide import FLOOR, Decision
from intentcage.policy.git import config, index, whole_index
from intentcage.policy.git.references import Watched
from intentcage.policy.leases import Subject
from intentcage.policy.rules import Access

_ROUNDABOUT = re.compile(rb"(?:^|/)\.{0,2}/|(?:^|/)\.{0,2}\Z")


def check_checkout(call: TrappedCall, new: Entry) -> None:
    """Refuses the new index of a git process that was denied a write, so that git fails.

    git skips a file that it could not write, and reports success. A later commit would then revert that file, and
    `stash pop` would drop it.
    """
    if (
        new.name == b"index"
        and call.thread in call.command.stumbled
        and repositories.is_git_folder(call, new.folder.path)
    ):
        denial = Decision(False, FLOOR, "git could not write all files, so it must not go on as if it had")
        permit.record(call, Access.WRITE, new.path, denial, minor=True)
        raise error(errno.EACCES)


def _id_size(call: TrappedCall, file: Watched) -> int:
    """The object id length, taken from the config as git does. A crafted index could parse with either length."""
    common = next(folder for folder, tree in call.sandbox.policy.places.work_trees if tree == file.tree)
    return config.id_size(files.text_at(call, common + b"/config"))


def check_shared(call: TrappedCall, file: Watched, text: bytes) -> None:
    """Raises ValueError unless a split index's shared file is named for its checksum, which makes it immutable."""
    size = _id_size(call, file)
    if file.name != b"sharedindex." + whole_index.digest(text[:-size], size).hex().encode():
        raise ValueError


def checked(call: TrappedCall, file: Watched, subject: Subject, old_text: bytes, text: bytes) -> bytes:
    """Checks a new index, and returns the bytes to write to the host. Raises ValueError if it cannot be parsed."""
    sandbox = call.sandbox
    size = _id_size(call, file)

    def shared(id: bytes) -> bytes:
        return files.text_at(call, b"%s/sharedindex.%s" % (file.folder, id.hex().encode()))

    new = whole_index.parse(text, size)
    last = git_state(sandbox).last_index
    try:
        old = last.parsed if last and last.text == old_text else whole_index.parse(old_text, size)
        is_same = old.entries == new.entries and old.extensions.get(b"link") == new.extensions.get(b"link")
        before = set() if is_same else whole_index.all_entries(old, shared)
    except ValueError:
        old, is_same, before = None, False, set()
    after = set() if is_same else whole_index.all_entries(new, shared)
    brought = []
    folders = []
    for mode, id, path in map(new.split, sorted(after - before)):
        if _ROUNDABOUT.search(path.removesuffix(b"/") if stat.S_ISDIR(mode) else path):
            raise ValueError
        if stat.S_ISDIR(mode):
            folders.append((path.removesuffix(b"/"), id.hex().encode()))
        elif mode:
            brought.append(BroughtFile(path, id, stat.S_ISLNK(mode)))
    branches.check_files(call, file.tree, brought)
    if folders:
        name = b"folders " + whole_index.digest(repr((file.tree, folders)).encode(), 32)
        branches.check_brought(call, file.folder + b"/" + file.name, subject, file.tree, name, folders)
    owners = {shown: real for real, shown in sandbox.policy.places.owners}
    passed = git_state(sandbox).last_index = whole_index.for_the_host(text, new, old, before ^ after, owners)
    return passed.text


def with_our_owners(call: TrappedCall, found: Pinned) -> bytes | None:
    """The index with the sandbox's ids.

    The copy must keep the index's mtime, since git trusts only entries that are older ("racy git").
    """
    policy = call.sandbox.policy
    if not policy.is_git_index(found.path) or not files.is_git(call):
        return None
    if (real := files.content_of(call.sandbox.own_fds, found.fd, index.LARGEST)) is None:
        return None
    last = git_state(call.sandbox).last_index
    return last.shown if last and last.text == real else index.with_owners(real, dict(policy.places.owners))


def before_renaming(call: TrappedCall, old: Entry, new: Entry, tree: LeaseTree) -> None:
    """Restores the real ids in the new index of an unchecked repository. On failure, the host's git rereads files."""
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
            files.copy_times(status, pinned)
