"""The three git guards. Their checks are in the other modules of this package."""

import os
import stat
from collections.abc import Iterator

from intentcage.broker import permit
from intentcage.broker.call import Inject, TrappedCall
from intentcage.broker.guards import files
from intentcage.broker.guards.git import committed, drafts, hook_setup, index_file, repositories, state_files
from intentcage.broker.guards.guard import Guard, Use, Waiver, Watch
from intentcage.broker.keeper_protocol import Change
from intentcage.broker.permit import Permit
from intentcage.broker.resolve import Entry, Pinned
from intentcage.policy.decide import Policy
from intentcage.policy.git import logins
from intentcage.policy.leases import Subject
from intentcage.policy.patterns import ANY_NAMES, Name, Pattern, parse
from intentcage.policy.rules import Access


def _watches(use: Use, texts: str, *, exact: bool) -> list[Watch]:
    return [Watch(parse(text).names, use, exact) for text in texts.split()]


# Any folder may be a git folder, or become one.
_ANYWHERE = [
    *_watches(Use.READ, "config config.worktree index git-rebase-todo", exact=True),
    *_watches(Use.CHANGE, f".git commondir objects refs head {files.SPARE.decode()}*", exact=True),
    *_watches(Use.CHANGE, "hooks", exact=False),
]
# Relative to each git folder that existed when the sandbox started.
_OF_A_WORK_TREE = "sharedindex.* rebase-merge rebase-merge/strategy sequencer sequencer/opts"
_IN_A_REPOSITORY = [
    *_watches(Use.CHANGE, "packed-refs refs reftable worktrees/*/reftable", exact=False),
    *_watches(Use.CHANGE, f"logs logs/refs logs/refs/stash worktrees worktrees/* {_OF_A_WORK_TREE}", exact=True),
    *_watches(Use.CHANGE, " ".join(f"worktrees/*/{each}" for each in _OF_A_WORK_TREE.split()), exact=True),
    *_watches(Use.REMOVE, "logs objects/pack/pack-*", exact=False),
    *_watches(Use.REMOVE, " ".join(f"objects/*/{digit:x}*" for digit in range(16)), exact=False),
]


def _beneath(top: tuple[Name, ...], watches: list[Watch]) -> Iterator[Watch]:
    return (Watch(top + names, use, exact) for names, use, exact in watches)


def _without_logins(call: TrappedCall, found: Pinned) -> bytes | None:
    if not call.sandbox.policy.is_git_config(found.path):
        return None
    return logins.hidden(files.content_of(call.sandbox.own_fds, found.fd) or b"")


class GitFolders(Guard):
    """Keeps hooks, settings that run a program, and refs to commits with guarded files out of every git folder."""

    def watches(self, policy: Policy) -> Iterator[Watch]:
        places = policy.places
        yield from _beneath((ANY_NAMES,), _ANYWHERE)
        yield from (Watch(Pattern.exact(path.lower()).names, Use.READ, False) for path in places.git_configs)
        for folder in {*places.repositories, *(folder for folder, _ in places.work_trees)}:
            yield from _beneath(Pattern.exact(folder.lower()).names, _IN_A_REPOSITORY)

    def read_allowed(self, call: TrappedCall, found: Pinned) -> bytes | None:
        for show in (_without_logins, state_files.steps_of_a_rebase, index_file.with_our_owners):
            if (shown := show(call, found)) is not None:
                return shown
        return None

    def before_writing(self, call: TrappedCall, found: Pinned, flags: int) -> Inject | None:
        if stat.S_ISREG(found.stat.st_mode):
            draft = drafts.of_a_pointer(call, found, flags)
            if draft := draft or state_files.draft(call, found.path, flags, found.stat.st_mode, Subject.FILE):
                return draft
        repositories.check_change(call, found.path, Subject.FILE, Change.WRITE)
        if flags & os.O_ACCMODE != os.O_WRONLY and not flags & os.O_TRUNC:
            shown = _without_logins(call, found)
            if shown is not None and shown != files.content_of(call.sandbox.own_fds, found.fd):
                permit.refuse(call, Access.READ, found.path, "it holds a login, so it is not read and written at once")
        return None

    def before_making(self, call: TrappedCall, entry: Entry, flags: int, mode: int) -> Inject | None:
        draft = drafts.of_new_settings(call, entry, flags, mode)
        if draft is None and state_files.watched(call, entry.path):
            return state_files.draft(call, entry.path, flags, mode & ~call.umask(), Subject.NEW)
        return draft

    def before_changing(self, call: TrappedCall, path: bytes, subject: Subject, change: Change) -> None:
        repositories.check_change(call, path, subject, change)

    def before_naming(self, call: TrappedCall, path: bytes, leave: Permit) -> None:
        repositories.check_new_name(call, path, leave)

    def rename_instead(self, call: TrappedCall, old: Entry, new: Entry, flags: int) -> bool:
        if not flags and repositories.is_config(call, new):
            repositories.replace_config(call, old, new)
            return True
        if watched := state_files.watched(call, new.path):
            permit.keep_under_forbids(call, old.path, new.path, Subject.FILE)
            return state_files.rename(call, old, new, watched)
        return False

    def before_renaming(self, call: TrappedCall, old: Entry, new: Entry) -> None:
        index_file.check_checkout(call, new)


class CommittedFiles(Guard):
    """Committed content may be read, and git may remove and restore it."""

    def read_forbidden(self, call: TrappedCall, found: Pinned) -> bytes | None:
        if (content := committed.readable(call, found.path, found.fd)) is not None:
            permit.require(call, Access.READ, found.path, Subject.FILE, waived=committed.waives)
        return content

    def before_making(self, call: TrappedCall, entry: Entry, flags: int, mode: int) -> Inject | None:
        return drafts.of_a_committed_file(call, entry, flags, mode)

    def waiver(self, call: TrappedCall, path: bytes, subject: Subject, target: bytes | None) -> Waiver | None:
        return drafts.waiver(call, path, subject, target)


class HookSetup(Guard):
    """Lets a package install succeed although it may not install its git hooks."""

    def before_writing(self, call: TrappedCall, found: Pinned, flags: int) -> Inject | None:
        return hook_setup.draft(call, found.path, flags) if stat.S_ISREG(found.stat.st_mode) else None

    def rename_instead(self, call: TrappedCall, old: Entry, new: Entry, flags: int) -> bool:
        return not flags and repositories.is_config(call, new) and hook_setup.drops_config(call, old, new)
