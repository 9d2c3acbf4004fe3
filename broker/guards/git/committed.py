"""Forbids with `committed = true`: content from an earlier commit is no secret, and git may restore it."""

import hashlib
import os

from intentcage.broker.call import TrappedCall
from intentcage.broker.guards import files
from intentcage.broker.guards.git.state import git_state
from intentcage.broker.messages import Committed, FindCommitted
from intentcage.policy.leases import Subject
from intentcage.policy.rules import Access, Forbid

_NOTHING = Committed(b"")


def waives(forbid: Forbid) -> bool:
    return forbid.committed


def applies(call: TrappedCall, access: Access, path: bytes, subject: Subject) -> bool:
    """Whether the access is forbidden, and only by forbids with `committed = true`."""
    forbids = call.sandbox.policy.forbidding(access, path, subject, call.made)
    return bool(forbids) and all(map(waives, forbids)) and call.sandbox.policy.places.in_project(path)


def ids_of(content: bytes) -> set[bytes]:
    """The content's blob ids in SHA-1 and SHA-256, both as it is and with CRLF converted to LF (core.autocrlf)."""
    blobs = [b"blob %d\0%s" % (len(text), text) for text in {content, content.replace(b"\r\n", b"\n")}]
    return {hashed(blob).digest() for blob in blobs for hashed in (hashlib.sha1, hashlib.sha256)}


def work_tree_of(call: TrappedCall, path: bytes) -> bytes | None:
    while call.sandbox.policy.places.in_project(path := os.path.dirname(path)):
        if files.status_of(call.command.root, path + b"/.git"):
            return path
    return None


def versions(call: TrappedCall, path: bytes, *, with_text: bool = False) -> Committed:
    """The committed versions of `path`. Raises Hold while the daemon looks them up."""
    sandbox = call.sandbox
    if path not in git_state(sandbox).committed:
        if (tree := work_tree_of(call, path)) is None:
            return _NOTHING
        raise sandbox.holds.asking(
            lambda ticket: FindCommitted(ticket, tree, path, git_state(sandbox).latest_vouched_for(), with_text)
        )
    return git_state(sandbox).committed[path]


def readable(call: TrappedCall, path: bytes, pinned: int) -> bytes | None:
    """The file's content, if it matches the checked-out version or one that git has restored.

    Other versions do not count: a secret that was committed once and then removed may still be in use.
    """
    if not applies(call, Access.READ, path, Subject.FILE):
        return None
    known = {*versions(call, path).checked_out, *git_state(call.sandbox).put_back.get(path, ())}
    content = files.content_of(call.sandbox.own_fds, pinned) if known else None
    return None if content is None or known.isdisjoint(ids_of(content)) else content
