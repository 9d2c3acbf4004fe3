"""Drafts for files that git writes in place: a memfd that is checked on close, and then copied to the host."""

import contextlib
import fcntl
import functools
import os
import stat
import time
from collections.abc import Callable

from msgspec.structs import replace

from intentcage.broker import permit
from intentcage.broker.call import Inject, TrappedCall
from intentcage.broker.guards import files, private
from intentcage.broker.guards.git import committed, repositories
from intentcage.broker.guards.git.state import Draft, git_state
from intentcage.broker.guards.guard import Waiver
from intentcage.broker.keeper_protocol import Change
from intentcage.broker.records import QueuedVerdict
from intentcage.broker.resolve import Entry, Pinned
from intentcage.broker.state import BrokerState, LeaseTree, LiveLease
from intentcage.policy import hints
from intentcage.policy.decide import Decision, forbidden
from intentcage.policy.git import config, inert
from intentcage.policy.leases import Subject
from intentcage.policy.patterns import is_under
from intentcage.policy.rules import Access, Forbid

MOST_AT_ONCE = 64
_MOST_SET_ASIDE = 32 << 20


def _is_lifted(call: TrappedCall, path: bytes, subject: Subject) -> bool:
    return permit.judge(call, Access.WRITE, path, subject).allowed


def _is_being_cloned(call: TrappedCall, path: bytes) -> bool:
    """Whether `path` is in a nested repository that the sandbox created, while it may reach a host the user named."""
    tree = committed.work_tree_of(call, path)
    tops = call.sandbox.policy.places.workspaces
    inside = tree is not None and tree not in tops and tree + b"/.git" in call.sandbox.made
    return inside and permit.has_the_users_hosts(call)


def waiver(call: TrappedCall, path: bytes, subject: Subject, target: bytes | None = None) -> Waiver | None:
    """The forbids to waive when git creates this folder, creates this symlink to `target`, or removes this path."""
    if not committed.applies(call, Access.WRITE, path, subject) or not files.is_git(call):
        return None
    if Subject.FOLDER in subject or _is_being_cloned(call, path):
        return committed.waives
    if _is_lifted(call, path, subject):
        return None
    sandbox = call.sandbox
    versions = committed.versions(call, path)
    content = target or files.blob_at(call, path)
    known = (*versions.earlier, *(() if target else versions.checked_out))
    if content is None or committed.ids_of(content).isdisjoint(known):
        return None
    if subject is Subject.FILE:
        if sum(len(kept) for kept, _ in git_state(sandbox).set_aside.values()) > _MOST_SET_ASIDE:
            git_state(sandbox).set_aside.clear()
        status = files.status_of(call.command.root, path)
        git_state(sandbox).set_aside[path] = content, status.st_mode if status else 0o644
    return committed.waives


def _points_to_a_checked_folder(call: TrappedCall, path: bytes) -> Callable[[bytes], bool]:
    sandbox = call.sandbox
    places = sandbox.policy.places

    def check(content: bytes) -> bool:
        """Every git folder in the workspace is guarded, except pre-existing ones that already run a program."""
        named = content.removeprefix(b"gitdir: ").removesuffix(b"\n")
        folder = os.path.normpath(os.path.join(os.path.dirname(path), named))
        known = any(is_under(folder, each) for each in (places.workspace, *places.projects[1:], *places.git))
        in_git = b"/.git/" in folder or any(is_under(folder, each) for each in places.git)
        plain = content.startswith(b"gitdir: ") and b"\n" not in named and b"\0" not in named
        ours = (
            in_git
            or folder in git_state(sandbox).new_repositories
            or files.status_of(call.command.root, folder) is None
        )
        return plain and known and ours and not places.strangers

    return check


def _is_new_repository(call: TrappedCall, entry: Entry) -> bool:
    return entry.folder.path.endswith(b"/.git") and entry.folder.path in call.sandbox.made


def _is_of_a_linked_work_tree(call: TrappedCall, entry: Entry) -> bool:
    """`git worktree add` copies config.worktree, such as sparse-checkout settings, from the current work tree."""
    linked = repositories.leads_to_its_repository(call, entry.folder.path, b"../..\n")
    return linked and files.is_git(call) and not repositories.is_lifted(call, entry.path, Subject.NEW)


def _guard_of_pointers(guard: Forbid) -> list[Forbid]:
    return [replace(guard, about="git would take its hooks and its config from an unchecked folder")]


def of_a_pointer(call: TrappedCall, found: Pinned, flags: int) -> Inject | None:
    """A draft for an existing gitfile: git rewrites a submodule's `.git` file at each update."""
    policy = call.sandbox.policy
    if not found.path.endswith(b"/.git") or not flags & os.O_TRUNC or not policy.git_guard or not files.is_git(call):
        return None
    if len(git_state(call.sandbox).drafts) >= MOST_AT_ONCE or found.deleted:
        return None
    leave = permit.require_write(call, found.path, Subject.FILE, Change.REMOVE, waived=policy.is_git_guard)
    check = _points_to_a_checked_folder(call, found.path)
    forbids = _guard_of_pointers(policy.git_guard)
    return begin(call, found.path, flags, forbids, check, leave.lease, leave.tree, found.stat.st_mode)


def of_new_settings(call: TrappedCall, entry: Entry, flags: int, mode: int) -> Inject | None:
    """A draft for a new gitfile, commondir or config file. None if the file is to be created normally."""
    state = git_state(call.sandbox)
    policy = call.sandbox.policy
    path = entry.path
    check: Callable[[bytes], bool]
    for_the_host: Callable[[bytes], bytes] = bytes
    if not policy.git_guard or len(state.drafts) >= MOST_AT_ONCE:
        return None
    if entry.name == b".git" and files.is_git(call):
        check = _points_to_a_checked_folder(call, path)
        forbids = _guard_of_pointers(policy.git_guard)
    elif entry.name == b"commondir" and files.is_git(call):
        if not repositories.leads_to_its_repository(call, entry.folder.path, b"../..\n"):
            return None
        check = b"../..\n".__eq__
        forbids = [replace(policy.git_guard, about="git would take its settings from another folder")]
    elif entry.name == b"config.worktree" and _is_of_a_linked_work_tree(call, entry):
        check = lambda text: len(text) <= config.LARGEST and not inert.objection(b"", text, is_new=False)  # noqa: E731
        forbids = [replace(policy.git_guard, about="it could make git run a program, or send work elsewhere")]
        for_the_host = functools.partial(inert.with_added_remotes, b"", vouched_for=False)
    elif entry.name == b"config" and flags & os.O_TRUNC and _is_new_repository(call, entry):
        check = b"".__eq__  # libgit2 creates an empty config, then updates it by rename as git does
        forbids = [replace(policy.git_guard, about="only `git config` may change git's settings")]
        state.new_repositories.add(entry.folder.path)
    else:
        return None
    leave = permit.require_write(call, path, Subject.NEW, Change.MAKE, waived=policy.is_git_guard)
    if entry.name == b"commondir":
        repositories.check_new_name(call, path, leave)
    mode &= ~call.umask()
    return begin(call, path, flags, forbids, check, leave.lease, leave.tree, mode, for_the_host=for_the_host)


def of_a_committed_file(call: TrappedCall, entry: Entry, flags: int, mode: int) -> Inject | None:
    """A draft for a forbidden file that git is about to restore. None leaves the call to the normal checks."""
    state = git_state(call.sandbox)
    path = entry.path
    forbids = call.sandbox.policy.forbidding(Access.WRITE, path, Subject.NEW, call.sandbox.made)
    if not forbids or len(state.drafts) >= MOST_AT_ONCE or not committed.applies(call, Access.WRITE, path, Subject.NEW):
        return None
    if not files.is_git(call) or _is_lifted(call, path, Subject.NEW):
        return None
    known: set[bytes] | None = None
    if not _is_being_cloned(call, path):
        known = set(committed.versions(call, path).earlier)
        known |= committed.ids_of(state.set_aside[path][0]) if path in state.set_aside else set()
        if not known:
            return None

    def check(content: bytes) -> bool:
        return known is None or not known.isdisjoint(committed.ids_of(content))

    leave = permit.require_write(call, path, Subject.NEW, Change.MAKE, waived=committed.waives)
    return begin(call, path, flags, forbids, check, leave.lease, leave.tree, mode & ~call.umask())


def begin(
    call: TrappedCall,
    path: bytes,
    flags: int,
    forbids: list[Forbid],
    check: Callable[[bytes], object],
    lease: LiveLease,
    tree: LeaseTree | None = None,
    mode: int = 0,
    *,
    start: bytes = b"",
    for_the_host: Callable[[bytes], bytes] = bytes,
) -> Inject:
    """Opens a draft of `path`. Content that fails `check` is logged as a denial.

    Without a `tree`, the draft is only checked, and never written to the host.
    """
    sandbox = call.sandbox
    ours = files.in_memory(start)
    theirs = call.own(os.open(b"%d" % ours, flags & (os.O_ACCMODE | os.O_APPEND), dir_fd=sandbox.own_fds))
    fcntl.flock(theirs, fcntl.LOCK_EX)  # released when the last duplicate is closed, flock(2): see `_is_closed`
    sandbox.await_drafts(_settle)
    made = sandbox.made
    denial = QueuedVerdict(
        *(0.0, call.command.id, call.thread, call.syscall, Access.WRITE, path, forbidden(forbids[0])),
        lambda policy: hints.for_path(policy, Access.WRITE, path, Subject.NEW, made, forbids),
    )
    is_new = files.status_of(call.command.root, path) is None
    git_state(sandbox).drafts.append(Draft(ours, lease, tree, mode, check, for_the_host, denial, is_new))
    return Inject(theirs, flags)


def _is_closed(each: Draft) -> bool:
    try:
        fcntl.flock(each.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _publish(sandbox: BrokerState, each: Draft, *, whole: bool) -> None:
    """Writes the draft to the host if it passes its check. Otherwise restores the file that git unlinked before."""
    path = each.denial.target
    earlier = git_state(sandbox).set_aside.pop(path, None)
    decision: Decision | None = each.denial.decision
    with contextlib.suppress(OSError):
        content = files.content_of(sandbox.own_fds, each.fd)
        if whole and content is not None and each.check(content):
            if each.tree:
                files.put(each.tree, path, each.for_the_host(content), each.mode)
                private.mark_path(sandbox, each.tree, path)
                if each.is_new:
                    sandbox.note_made(path)
                git_state(sandbox).put_back[path] = committed.ids_of(content)
            decision = None
        elif earlier and each.tree:
            files.put(each.tree, path, earlier[0], stat.S_IMODE(earlier[1]))
    if decision:
        if command := sandbox.commands.get(each.denial.command):
            command.stumbled.append(each.denial.pid)
        sandbox.recorder.add(each.denial._replace(time=time.time()))


def _settle(sandbox: BrokerState, ending: LiveLease | None, gone: str | None) -> bool:
    drafts = git_state(sandbox).drafts
    for each in list(drafts):
        closed = _is_closed(each)
        if closed or each.lease is ending or each.denial.command == gone:
            drafts.remove(each)
            _publish(sandbox, each, whole=closed)
            os.close(each.fd)
    return bool(drafts)
