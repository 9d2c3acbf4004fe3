"""Checks the files that decide what the host's git will commit, check out or run, before their content is written.

git writes most of them to a lock file and renames that. For the few that it writes in place, it gets a draft.
"""

import functools
import os
import re
from collections.abc import Callable

from msgspec.structs import replace

from intentcage.broker import permit
from intentcage.broker.call import Inject, TrappedCall
from intentcage.broker.guards import files, private
from intentcage.broker.guards.git import branches, drafts, index_file, repositories
from intentcage.broker.guards.git.state import git_state
from intentcage.broker.keeper_protocol import Change
from intentcage.broker.resolve import Entry, Pinned
from intentcage.kernel.files import pin_beneath
from intentcage.policy.git import rebase, references, reftable, whole_reftable
from intentcage.policy.git.references import Watched
from intentcage.policy.leases import Subject
from intentcage.policy.rules import Access

_UNREADABLE = "it is not as git writes it, or is too large, so it cannot be checked"
_NEW_HEAD = re.compile(rb"(?:0+|ref: refs/heads/[^\s\0]+)\n")  # of a work tree that is being added
_MOST_TABLES = 1024

_references_in = functools.lru_cache(16)(reftable.references)


def watched(call: TrappedCall, path: bytes) -> Watched | None:
    policy = call.sandbox.policy
    return references.watched(policy.places, path) if policy.git_guard else None


def _stashes_in(table: bytes) -> set[bytes]:
    return {entry[0] for entry in reftable.log(table, references.STASH).values() if entry and entry[0].strip(b"0")}


def _check_table(call: TrappedCall, path: bytes, subject: Subject, file: Watched, text: bytes) -> None:
    """Each reftable is checked when it is renamed into place, so any tables.list is safe. Compaction adds no refs."""
    whole_reftable.check(text)
    names = files.text_at(call, file.folder + b"/" + references.TABLES).split()[:_MOST_TABLES]
    tables = [files.text_at(call, file.folder + b"/reftable/" + os.path.basename(name)) for name in names]
    present: dict[bytes, bytes | None] = {}
    for table in filter(None, tables):
        present |= _references_in(table)
    named: dict[bytes, bytes] = {}
    for reference, value in _references_in(text).items():
        if value and value != present.get(reference) and references.is_checked(reference):
            named |= references.newly_named(reference, b"", value)
    branches.check_references(call, path, subject, file.tree, named)
    if stashes := _stashes_in(text).difference(git_state(call.sandbox).vouched_for):
        for commit in stashes.difference(*map(_stashes_in, filter(None, tables))):
            branches.check_commit(call, path, subject, file.tree, commit)


def _checked(call: TrappedCall, path: bytes, subject: Subject, file: Watched, text: bytes) -> bytes:
    """Returns the bytes to write to the host. Raises ValueError for content that git would not write."""
    name = file.name.lower()
    old = files.text_at(call, path)
    if name == b"index":
        return index_file.checked(call, file, subject, old, text)
    if name == rebase.STEPS:
        return text if repositories.is_lifted(call, path, subject) else rebase.for_the_host(old, text)
    if name.startswith(b"sharedindex."):
        index_file.check_shared(call, file, text)
    elif name == rebase.OPTIONS:
        rebase.check_options(text)
    elif name == references.STASHES:
        for commit in references.newly_logged(old, text):
            branches.check_commit(call, path, subject, file.tree, commit)
    elif name == references.TABLES:
        if not references.is_a_list_of_tables(text):
            raise ValueError
    elif name.startswith(b"reftable/"):
        _check_table(call, path, subject, file, text)
    elif name == references.PACKED or references.is_checked(name):
        named = references.newly_named(file.name, old, text)
        if name == references.PACKED:  # skip refs that only move from a loose file into packed-refs
            named = {
                key: id for key, id in named.items() if files.text_at(call, file.folder + b"/" + key).strip() != id
            }
        branches.check_references(call, path, subject, file.tree, named)
    else:
        raise ValueError
    return text


def rename(call: TrappedCall, old: Entry, new: Entry, file: Watched) -> bool:
    """Checks and performs the rename. Returns False if the file cannot be read and a lease allows a plain rename."""
    subject = Subject.FILE if new.lstat() else Subject.NEW
    index_file.check_checkout(call, new)
    repositories.check_change(call, old.path, Subject.FILE, Change.REMOVE)
    if not permit.judge(call, Access.WRITE, new.path, subject).allowed:
        permit.require_write(call, new.path, subject, None)  # raises the denial before the costly check
    text = files.content_at(call, old.path, files.LARGEST_OF_GITS)
    if text is None:
        repositories.deny(call, new.path, subject, _UNREADABLE)
        return False
    try:
        if (key := (new.path, text)) not in call.checked:  # cached: the keeper often holds and retries the call
            call.checked[key] = _checked(call, new.path, subject, file, text)
        text = call.checked[key]
    except ValueError:
        repositories.deny(call, new.path, subject, _UNREADABLE)
    source = permit.require_write(call, old.path, Subject.FILE, None)
    target = permit.require_write(call, new.path, subject, None)
    repositories.rename_as_checked(call, old, new, source, target, text)
    return True


def _logs_only(known: set[bytes], old: bytes, new: bytes) -> bool:
    try:
        return references.newly_logged(old, new) <= known
    except ValueError:
        return False


def draft(call: TrappedCall, path: bytes, flags: int, mode: int, subject: Subject) -> Inject | None:
    """A draft for a state file opened for writing. None if git does not write it in place, or it needs no check."""
    sandbox = call.sandbox
    file = watched(call, path)
    if (
        file is None
        or len(git_state(sandbox).drafts) >= drafts.MOST_AT_ONCE
        or repositories.is_lifted(call, path, subject)
    ):
        return None
    if not permit.judge(call, Access.WRITE, path, subject).allowed:
        return None
    name = file.name.lower()
    shown = old = files.text_at(call, path)
    check: Callable[[bytes], object]
    for_the_host: Callable[[bytes], bytes] = bytes
    if name == rebase.STEPS:
        check = lambda _: True  # noqa: E731
        shown = rebase.for_a_sandbox(old)
        for_the_host = functools.partial(rebase.for_the_host, old)
    elif name == references.STASHES:
        # git appends to the reflog while the new commit id is still in refs/stash.lock.
        stash = file.folder + b"/" + references.STASH
        known = {files.text_at(call, stash).strip()}
        if coming := references.id_in(files.text_at(call, stash + b".lock")):
            branches.check_commit(call, path, subject, file.tree, coming)
            known.add(coming)
        check = functools.partial(_logs_only, known, old)
    elif name == rebase.STRATEGY:
        check = rebase.is_a_strategy
    elif name == b"head" and Subject.NEW in subject:
        check = _NEW_HEAD.fullmatch
    else:
        return None
    assert sandbox.policy.git_guard
    forbids = [replace(sandbox.policy.git_guard, about=_UNREADABLE)]
    if old and not flags & os.O_TRUNC:
        private.before_reading(call, path, call.own(pin_beneath(call.command.root, path[1:], os.O_NOFOLLOW)))
    leave = permit.require_write(call, path, subject, Change.MAKE if Subject.NEW in subject else Change.REMOVE)
    repositories.check_new_name(call, path, leave)
    start = b"" if flags & os.O_TRUNC else shown
    return drafts.begin(
        call, path, flags, forbids, check, leave.lease, leave.tree, mode, start=start, for_the_host=for_the_host
    )


def steps_of_a_rebase(call: TrappedCall, found: Pinned) -> bytes | None:
    """git-rebase-todo as a sandbox sees it, or None if that equals the host's file."""
    if not found.path.endswith(rebase.STEPS):
        return None
    text = files.content_of(call.sandbox.own_fds, found.fd) or b""
    return None if (shown := rebase.for_a_sandbox(text)) == text else shown
