"""Keeps hooks and settings that run a program out of every git folder, whatever its location and name.

A folder counts as a git folder as soon as git could use it: gitrepository-layout(5). It is checked in full when it
becomes one or is moved, and from then on at each change.
"""

import os
import re
import stat

from msgspec.structs import replace

from intentcage.broker import permit
from intentcage.broker.call import TrappedCall
from intentcage.broker.guards import files, private
from intentcage.broker.guards.git.state import git_state
from intentcage.broker.keeper_protocol import Change
from intentcage.broker.permit import Permit
from intentcage.broker.resolve import Entry, Pinned
from intentcage.kernel.files import own_path, pin_beneath
from intentcage.policy.decide import decide
from intentcage.policy.git import config, inert, logins, references
from intentcage.policy.leases import Subject
from intentcage.policy.oversight import PRIVATE
from intentcage.policy.patterns import is_under
from intentcage.policy.rules import Access

CONFIGS = (b"config", b"config.worktree")
SIGNS = (b"objects", b"refs", b"head", b"commondir")

_HOOKS = re.compile(rb"(?i)/hooks(?=/|\Z)")
_SUBSTANCE = re.compile(
    rb"HEAD|packed-refs|refs|objects|(?:refs|reftable|logs)/.*(?<!\.lock)|objects/(?:\w\w/[0-9a-f]+|pack/pack-.*)"
)


def is_git_folder(call: TrappedCall, folder: bytes, coming: bytes = b"") -> bool:
    """`coming` is the lower-case name of an entry that is about to be created in `folder`, and counts as present."""

    def has(*names: bytes) -> bool:
        return all(name.lower() == coming or files.status_of(call.command.root, folder + b"/" + name) for name in names)

    named = folder.lower().endswith(b"/.git") or folder in call.sandbox.policy.places.git
    being_made = b"/modules/" in folder and has(b"HEAD", b"refs")  # git writes a submodule's config before `objects`
    return named or being_made or has(b"objects", b"refs") or has(b"HEAD", b"commondir")


def is_lifted(call: TrappedCall, path: bytes, subject: Subject) -> bool:
    """Whether a lease of an intent such as `configure` lifts the git guard for `path`."""
    policy = call.sandbox.policy
    assert policy.git_guard
    return decide(policy, Access.WRITE, path, call.command.granting(), subject, (), [policy.git_guard]).allowed


def deny(call: TrappedCall, path: bytes, subject: Subject, about: str) -> None:
    """Denies the write, unless a lease of an intent such as `configure` covers the path."""
    if guard := call.sandbox.policy.git_guard:
        permit.insist(call, path, subject, replace(guard, about=about))


def check_change(call: TrappedCall, path: bytes, subject: Subject, change: Change) -> None:
    """Runs before `path` is created, renamed to, written or removed."""
    if call.sandbox.policy.git_guard is None:
        return
    folder, _, name = path.rpartition(b"/")
    name = name.lower()
    if change is Change.REMOVE:
        _check_removal(call, path, subject)
        return
    if name == b".git" and Subject.FOLDER not in subject and change is not Change.METADATA:
        deny(call, path, subject, "it tells git where to find its hooks and its config")
    if name.startswith(files.SPARE) or (name in (*CONFIGS, b"commondir") and is_git_folder(call, folder, name)):
        if change is not Change.METADATA:
            deny(call, path, subject, "git takes its settings from it, and only `git config` may change those")
    if change is not Change.METADATA and references.watched(call.sandbox.policy.places, path):
        if Subject.FOLDER not in subject or change is Change.MOVE:
            deny(call, path, subject, "it says what the host's git does next, and only git may change that")
    for match in _HOOKS.finditer(path):
        tail = path[match.end() :]
        harmless = tail.endswith(b".sample") if tail else Subject.FOLDER in subject and change is not Change.MOVE
        if not harmless and is_git_folder(call, path[: match.start()]):
            deny(call, path, subject, "git would run it as a hook")


def _check_removal(call: TrappedCall, path: bytes, subject: Subject) -> None:
    places = call.sandbox.policy.places
    for folder in places.repositories:
        if path.startswith(folder) and is_under(path, folder) and _SUBSTANCE.fullmatch(path, len(folder) + 1):
            in_use = folder.endswith(b"/.git") or folder in places.git
            if in_use and folder not in call.sandbox.made and not files.is_git(call):
                deny(call, path, subject, "it is part of a repository's history, which only git removes")


def check_new_name(call: TrappedCall, path: bytes, leave: Permit) -> None:
    """Checks the whole parent folder if creating `path` turns it into a git folder."""
    folder, _, name = path.rpartition(b"/")
    if name.lower() in SIGNS and call.sandbox.policy.git_guard:
        if is_git_folder(call, folder, name.lower()) and not is_git_folder(call, folder):
            check_whole(call, folder, folder, leave)


def leads_to_its_repository(call: TrappedCall, folder: bytes, commondir: bytes | None) -> bool:
    """Whether `folder` is a linked work tree's `<git folder>/worktrees/<name>`, with `commondir` pointing back."""
    above, name = os.path.split(os.path.dirname(folder))
    return commondir == b"../..\n" and name == b"worktrees" and is_git_folder(call, above)


def check_whole(call: TrappedCall, folder: bytes, destination: bytes, leave: Permit, moved: bytes = b"") -> None:
    """Checks the hooks and config of `folder`, which is about to be a git folder at `destination`.

    `moved` is the folder being renamed, if `folder` moves as a part of it.
    """
    root = call.command.root
    if hooks := files.status_of(root, folder + b"/hooks"):
        listing = b"/proc/self/fd/%d" % call.own(pin_beneath(root, folder[1:] + b"/hooks", os.O_NOFOLLOW))
        if not stat.S_ISDIR(hooks.st_mode) or not all(name.endswith(b".sample") for name in os.listdir(listing)):
            deny(call, destination + b"/hooks", Subject.FOLDER, "git would run what is in there")
    for name in (*CONFIGS, b"commondir"):
        if status := files.status_of(root, path := folder + b"/" + name):
            text = files.content_at(call, path)
            if text is None:
                objection: str | None = "git would follow it, or it is too large to check"
            elif name == b"commondir":
                # The repository of a linked work tree may move along with it.
                along = is_under(os.path.dirname(os.path.dirname(folder)), moved or folder)
                whole = leads_to_its_repository(call, folder if along else destination, text)
                objection = None if whole else "git would take its settings from another folder"
            else:
                objection = _objection(call, destination, b"", text, is_new=True)
                text = inert.with_added_remotes(b"", text, vouched_for=False)
            if objection:
                deny(call, destination + b"/" + name, Subject.FILE, objection)
            elif text is not None:
                permit.keep(call, leave.lease, Change.REMOVE, path)
                files.put(leave.tree, path, text, status.st_mode)
    if folder == destination:
        git_state(call.sandbox).new_repositories.add(folder)


def _objection(call: TrappedCall, folder: bytes, old: bytes, new: bytes, *, is_new: bool) -> str | None:
    workspaces = call.sandbox.policy.places.workspaces
    for each in config.readable(new) if is_new else ():
        if each.kind == "core.worktree":
            target = os.path.normpath(os.path.join(folder, each.value or b""))
            if not any(is_under(target, top) for top in workspaces) or b"/.git/" in target.lower() + b"/":
                return "core.worktree would have git write outside the workspace"
    return inert.objection(old, new, is_new=is_new) if len(new) <= config.LARGEST else "it is too large to check"


def is_config(call: TrappedCall, entry: Entry) -> bool:
    return entry.name in CONFIGS and bool(call.sandbox.policy.git_guard) and is_git_folder(call, entry.folder.path)


def is_a_probe_of_modes(call: TrappedCall, found: Pinned, mode: int) -> bool:
    """Whether this chmod is `git init` toggling S_IXUSR on the config. If that fails, git sets core.filemode=false."""
    folder, _, name = found.path.rpartition(b"/")
    flips = stat.S_ISREG(found.stat.st_mode) and (mode ^ found.stat.st_mode) & 0o7777 == stat.S_IXUSR
    return flips and name == b"config" and not found.deleted and files.is_git(call) and is_git_folder(call, folder)


def replace_config(call: TrappedCall, old: Entry, new: Entry) -> None:
    """Checks and performs a rename onto a config. git writes the whole new config to a lock file, then renames it."""
    sandbox = call.sandbox
    folder = new.folder.path
    source = permit.require_write(call, old.path, Subject.FILE, None)
    there = new.lstat()
    real = files.content_at(call, new.path) if there else b""
    written = files.content_at(call, old.path)
    subject = Subject.FILE if there else Subject.NEW
    is_new = folder in git_state(sandbox).new_repositories or (not there and new.name == b"config")
    text = logins.restored(written or b"", real or b"")
    if there and text == real:  # no change, as when an install repeats a setting
        permit.keep(call, source.lease, Change.REMOVE, old.path)
        os.unlink(old.name, dir_fd=call.own(source.tree.pin(old.folder.path)))
        return
    if real is None or written is None:
        objection: str | None = "it is a link, or too large to check"
    else:
        beside = new.name != b"config" and files.status_of(call.command.root, folder + b"/config")
        shared = (files.content_at(call, folder + b"/config") or b"") + b"\n" if beside else b""
        objection = _objection(call, folder, shared + real, shared + text, is_new=is_new)
    if objection:
        deny(call, new.path, subject, objection)
    target = permit.require_write(call, new.path, subject, None, waived=sandbox.policy.is_git_guard)
    vouched_for = bool(objection) or (is_new and permit.has_the_users_hosts(call))
    rename_as_checked(call, old, new, source, target, inert.with_added_remotes(real or b"", text, vouched_for))
    if is_new:
        git_state(sandbox).new_repositories.add(folder)
        sandbox.note_made(new.path)


def rename_as_checked(call: TrappedCall, old: Entry, new: Entry, source: Permit, target: Permit, text: bytes) -> None:
    """Emulates the rename by writing `text` to a new inode, since the command may still have the old one open."""
    permit.keep(call, source.lease, Change.REMOVE, old.path)
    permit.keep(call, target.lease, Change.REMOVE if new.lstat() else Change.MAKE, new.path)
    pinned = call.own(source.tree.pin(old.path, os.O_NOFOLLOW))
    status = os.fstat(pinned)

    def finish(fd: int) -> None:
        if PRIVATE in call.sandbox.labels or private.is_marked(own_path(pinned)):
            private.mark(fd)
        files.copy_times(status, fd)

    files.put(target.tree, new.path, text, status.st_mode, finish)
    os.unlink(old.name, dir_fd=call.own(source.tree.pin(old.folder.path)))
