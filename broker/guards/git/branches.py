"""Keeps guarded files that the command could not have written out of branches, tags, stashes, the index and pushes.

git can commit content that was never in the work tree. The host would run it after a checkout, and CI after a push.
"""

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator

from intentcage.broker import permit
from intentcage.broker.call import TrappedCall
from intentcage.broker.guards import files
from intentcage.broker.guards.git import committed, repositories
from intentcage.broker.guards.git.state import git_state
from intentcage.broker.holds import Hold
from intentcage.broker.messages import BroughtFile, FindBrought
from intentcage.broker.state import BrokerState
from intentcage.policy.decide import Policy
from intentcage.policy.leases import Subject
from intentcage.policy.rules import Access, Forbid
from intentcage.protocol.words import shown

_UNREADABLE = "git cannot read all that this commit brings, so it cannot be checked"


def check_references(call: TrappedCall, path: bytes, subject: Subject, tree: bytes, named: dict[bytes, bytes]) -> None:
    """Checks the ref updates in `named` (ref name to commit), which writing the file at `path` would make."""
    for reference, commit in named.items():
        if reference.lower().startswith(b"refs/replace"):
            repositories.deny(call, path, subject, "git would show one object in the place of another")
        elif not (reference.startswith(b"refs/tags/") and permit.has_the_users_hosts(call)):  # a fetch brings tags
            check_commit(call, path, subject, tree, commit)


def _guarded(
    policy: Policy, tree: bytes, brought: Iterable[BroughtFile]
) -> Iterator[tuple[BroughtFile, Subject, list[Forbid]]]:
    for file in brought:
        subject = Subject.NEW | Subject.LINK if file.is_link else Subject.FILE  # no sandbox has made it
        if forbids := list(filter(committed.waives, policy.forbidding(Access.WRITE, tree + b"/" + file.path, subject))):
            yield file, subject, forbids


def _is_in_a_work_tree(call: TrappedCall, tree: bytes, file: BroughtFile, kind: Subject, forbids: list[Forbid]) -> bool:
    """Whether the same blob is already on disk, in `tree` or in the work tree of the caller's working directory.

    A copy counts only if the same forbids protect it. Otherwise the command could have written it itself.
    """
    here = committed.work_tree_of(call, os.readlink(b"/proc/%d/cwd" % call.thread) + b"/.") or tree
    for path in {top + b"/" + file.path for top in (tree, here)}:
        holding = call.sandbox.policy.forbidding(Access.WRITE, path, kind)
        if all(forbid in holding for forbid in forbids) and file.blob in _blobs_at(call, path):
            return True
    return False


def check_files(call: TrappedCall, tree: bytes, brought: Iterable[BroughtFile]) -> bool:
    """Returns whether any of the files is guarded. Raises Hold while the daemon looks up their earlier versions."""
    guarded = list(_guarded(call.sandbox.policy, tree, brought))
    unknown = [
        (file, kind, forbids)
        for file, kind, forbids in guarded
        if not _is_in_a_work_tree(call, tree, file, kind, forbids)
        and file.blob not in committed.versions(call, tree + b"/" + file.path).earlier
    ]
    for file, kind, forbids in unknown:
        permit.insist(call, tree + b"/" + file.path, kind, *forbids)
    return bool(guarded)


def check_brought(
    call: TrappedCall,
    path: bytes,
    subject: Subject,
    tree: bytes,
    name: bytes,
    folders: Iterable[tuple[bytes, bytes]] = (),
) -> bool:
    """Checks the files that commit `name`, or the tree objects in `folders`, introduce: see `FindBrought`.

    Returns whether git could read them all. Raises Hold while the daemon lists them.
    """
    sandbox = call.sandbox
    if name not in git_state(sandbox).brought:
        raise sandbox.holds.asking(
            lambda ticket: FindBrought(ticket, tree, name, git_state(sandbox).latest_vouched_for(), list(folders))
        )
    brought = git_state(sandbox).brought.pop(name)
    if brought.files is None:
        repositories.deny(call, path, subject, _UNREADABLE)
        return False
    try:
        if check_files(call, tree, brought.files) and not folders:
            git_state(sandbox).committed.clear()
    except Hold:
        git_state(sandbox).brought[name] = brought
        raise
    return True


def check_commit(call: TrappedCall, path: bytes, subject: Subject, tree: bytes, commit: bytes) -> None:
    if commit not in git_state(call.sandbox).vouched_for and check_brought(call, path, subject, tree, commit):
        git_state(call.sandbox).vouch_for([commit])


def _blobs_at(call: TrappedCall, path: bytes) -> set[bytes]:
    """The blob ids of the file at `path`. Content that the host already has there may also be committed."""
    with contextlib.suppress(OSError):
        if (content := files.blob_at(call, path)) is not None:
            return committed.ids_of(content)
    return set()


def objection_to_pushing(sandbox: BrokerState, commits: list[bytes]) -> str | None:
    """Branches are checked on update, but a push can name any commit. Never call this with `sandbox.lock` held."""
    with sandbox.lock:
        policy = sandbox.policy
        vouched_for = git_state(sandbox).latest_vouched_for()
        unchecked = set(commits).difference(git_state(sandbox).vouched_for)
    trees = list(dict.fromkeys(tree for folder, tree in policy.places.work_trees if folder in policy.places.git))
    if not trees or policy.git_guard is None:
        return None
    for commit in unchecked:
        for tree in trees:  # an added folder has a repository of its own
            ask = functools.partial(FindBrought, tree=tree, commit=commit, vouched_for=vouched_for)
            if (brought := sandbox.link.ask(ask).brought) and brought.files is not None:
                for file, _, forbids in _guarded(policy, tree, brought.files):
                    return f"a commit that is on no branch changes {shown(file.path)}, which {forbids[0].rule} forbids"
                break
        else:
            return _UNREADABLE
    return None
