"""No branch, tag or push gets a commit with a guarded file that the command could not have written.

git can commit content that was never in the work tree. The host would run it after a checkout, and CI after a push.
"""

import contextlib
import errno
import functools
import os
from collections.abc import Iterator

from intentcage.broker import permit
from intentcage.broker.call import TrappedCall
from intentcage.broker.guards import committed, files, repositories
from intentcage.broker.messages import Brought, BroughtFile, Change, FindBrought
from intentcage.broker.resolve import Entry
from intentcage.broker.state import BrokerState
from intentcage.kernel.libc import error
from intentcage.policy.decide import FLOOR, Decision, Policy
from intentcage.policy.git import references
from intentcage.policy.leases import Subject
from intentcage.policy.rules import Access, Forbid
from intentcage.protocol.words import shown

_LARGEST_PACKED = 64 << 20
_UNREADABLE = "git cannot read all that this commit brings, so it cannot be checked"


def are_named_in(call: TrappedCall, entry: Entry) -> bool:
    policy = call.sandbox.policy
    return bool(policy.git_guard and references.watched(policy.places, entry.path))


def check_checkout(call: TrappedCall, new: Entry) -> None:
    """git passes over a file that it could not write, and reports success. A later commit would then revert that file,
    and `stash pop` would drop it. So its new index is refused, and git fails."""
    if (
        new.name == b"index"
        and call.thread in call.command.stumbled
        and repositories.is_git_folder(call, new.folder.path)
    ):
        denial = Decision(False, FLOOR, "git could not write all files, so it must not go on as if it had")
        permit.record(call, Access.WRITE, new.path, denial, minor=True)
        raise error(errno.EACCES)


def _text(call: TrappedCall, path: bytes) -> bytes:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return files.content_at(call, path, _LARGEST_PACKED) or b""
    return b""


def replace(call: TrappedCall, old: Entry, new: Entry) -> None:
    """git writes the new text under another name, and renames that."""
    subject = Subject.FILE if new.lstat() else Subject.NEW
    repositories.check_change(call, old.path, Subject.FILE, Change.REMOVE)
    if not permit.judge(call, Access.WRITE, new.path, subject).allowed:
        permit.require_write(call, new.path, subject, None)  # it raises, and spares the check
    text = _checked_text(call, old, new, subject)
    source = permit.require_write(call, old.path, Subject.FILE, None)
    target = permit.require_write(call, new.path, subject, None)
    repositories.rename_as_checked(call, old, new, source, target, text)


def _checked_text(call: TrappedCall, old: Entry, new: Entry, subject: Subject) -> bytes:
    found = references.watched(call.sandbox.policy.places, new.path)
    assert found
    folder, tree = found
    name = new.path[len(folder) + 1 :]
    text = _text(call, old.path)
    try:
        named = references.newly_named(name, _text(call, new.path), text)
    except ValueError:
        repositories.deny(call, new.path, subject, "it names neither a commit nor a branch")
        return text
    for reference, commit in named.items():
        if name != reference and _text(call, folder + b"/" + reference).strip() == commit:
            continue  # it is only being packed
        if reference.lower().startswith(b"refs/replace"):
            repositories.deny(call, new.path, subject, "git would show one object in the place of another")
        elif not (reference.startswith(b"refs/tags/") and permit.has_the_users_hosts(call)):  # they come with a fetch
            _check(call, new, subject, tree, commit)
    return text


def _guarded(policy: Policy, tree: bytes, brought: Brought) -> Iterator[tuple[BroughtFile, Subject, list[Forbid]]]:
    for file in brought.files or ():
        subject = Subject.NEW | Subject.LINK if file.is_link else Subject.FILE  # no sandbox has made it
        if forbids := list(filter(committed.waives, policy.forbidding(Access.WRITE, tree + b"/" + file.path, subject))):
            yield file, subject, forbids


def _check(call: TrappedCall, new: Entry, subject: Subject, tree: bytes, commit: bytes) -> None:
    """Raises Hold while the daemon has the commit read."""
    sandbox = call.sandbox
    if commit in sandbox.vouched_for:
        return
    if commit not in sandbox.brought:
        raise sandbox.holds.asking(lambda ticket: FindBrought(ticket, tree, commit, sandbox.latest_vouched_for()))
    brought = sandbox.brought[commit]
    here = committed.work_tree_of(call, os.readlink(b"/proc/%d/cwd" % call.thread) + b"/.") or tree
    guarded = list(_guarded(sandbox.policy, tree, brought))
    unknown = [
        (file, kind, forbids)
        for file, kind, forbids in guarded
        if not any(file.blob in _blobs_at(call, top + b"/" + file.path) for top in {tree, here})
        and file.blob not in committed.versions(call, tree + b"/" + file.path).earlier
    ]
    del sandbox.brought[commit]
    if brought.files is None:
        repositories.deny(call, new.path, subject, _UNREADABLE)
        return
    for file, kind, forbids in unknown:
        permit.insist(call, tree + b"/" + file.path, kind, *forbids)
    sandbox.vouch_for([commit])
    if guarded:
        sandbox.committed.clear()


def _blobs_at(call: TrappedCall, path: bytes) -> set[bytes]:
    """What the host has already, it may also have in a commit."""
    with contextlib.suppress(OSError):
        if (content := files.blob_at(call, path)) is not None:
            return committed.ids_of(content)
    return set()


def objection_to_pushing(sandbox: BrokerState, commits: list[bytes]) -> str | None:
    """A branch has passed its check, but a push can name any commit. Never call this with the sandbox's lock."""
    with sandbox.lock:
        policy = sandbox.policy
        vouched_for = sandbox.latest_vouched_for()
        unchecked = set(commits).difference(sandbox.vouched_for)
    tree = next((tree for folder, tree in policy.places.work_trees if folder in policy.places.git), None)
    if tree is None or policy.git_guard is None:
        return None
    for commit in unchecked:
        brought = sandbox.link.ask(
            functools.partial(FindBrought, tree=tree, commit=commit, vouched_for=vouched_for)
        ).brought
        if brought is None or brought.files is None:
            return _UNREADABLE
        for file, _, forbids in _guarded(policy, tree, brought):
            return f"a commit that is on no branch changes {shown(file.path)}, which {forbids[0].rule} forbids"
    return None
