"""rename(2). It needs a lease on both names, and moves nothing out from under a forbid or into one."""

import errno
import itertools
import os
from collections.abc import Iterator

from intentcage.broker import guarding, permit, resolve
from intentcage.broker.call import At, TrappedCall
from intentcage.broker.guards import left_out, private, substitutes, written
from intentcage.broker.guards.git import hook_setup, index_file, repositories
from intentcage.broker.handlers import entries
from intentcage.broker.keeper_protocol import Change
from intentcage.broker.permit import Permit
from intentcage.broker.resolve import Entry
from intentcage.broker.state import LiveLease
from intentcage.kernel import files, inodes
from intentcage.kernel.inodes import RENAME_EXCHANGE, RENAME_NOREPLACE, RENAME_WHITEOUT
from intentcage.kernel.libc import error
from intentcage.policy.decide import forbidden
from intentcage.policy.leases import Cover, Subject
from intentcage.policy.patterns import is_under
from intentcage.policy.rules import Access

MOST_ENTRIES = 200_000


def rename(call: TrappedCall, old_at: At, new_at: At, flags: int) -> int:
    if flags & ~(RENAME_NOREPLACE | RENAME_WHITEOUT) and flags != RENAME_EXCHANGE:
        raise error(errno.EINVAL)
    if left_out.passes(call, old_at) and left_out.passes(call, new_at):
        return 0
    if (substitute := substitutes.existing(call, old_at)) is not old_at:
        old_at, new_at = substitute, substitutes.destination(call, new_at)
    old = resolve.entry(call, old_at)
    new = resolve.entry(call, new_at)
    if left_out.passes(call, new_at) and old.lstat() and hook_setup.is_passed_over(call, old.path):
        return 0  # a hook that is set aside for a new one
    scaffold = entries.is_scaffold(call, old) or entries.is_scaffold(call, new)
    if not scaffold and old.folder.stat.st_dev != new.folder.stat.st_dev:
        raise error(errno.EXDEV)
    if not old.ordinary or not new.ordinary:
        raise error(errno.EEXIST if old.ordinary and flags & RENAME_NOREPLACE else errno.EBUSY)
    old_status = old.lstat()
    if old_status is None:
        raise error(errno.ENOENT)
    new_status = new.lstat()
    if flags & (RENAME_NOREPLACE if new_status else RENAME_EXCHANGE):
        raise error(errno.EEXIST if new_status else errno.ENOENT)
    if flags & RENAME_WHITEOUT:
        permit.refuse(call, Access.WRITE, old.path, "no device node is ever made", errno.EPERM)

    moved = permit.subject_of(old_status.st_mode)
    replaced = permit.subject_of(new_status.st_mode) if new_status else moved | Subject.NEW
    own = permit.is_private_entry(call, old, moved)
    layer = call.sandbox.policy.places.layer
    if own != permit.is_private_entry(call, new, replaced) or layer.holds(old.path) != layer.holds(new.path):
        raise error(errno.EXDEV)
    entries.refuse_mount_point(call, old, moved, moving=True)
    entries.refuse_mount_point(call, new, replaced, moving=True)
    call.moving = {new.path: old.path} | ({old.path: new.path} if flags & RENAME_EXCHANGE else {})
    if own:
        call.confirm()
        inodes.renameat2(old.folder.fd, old.spelt, new.folder.fd, new.spelt, flags)
    elif (
        moved is Subject.FILE
        and flags != RENAME_EXCHANGE
        and old.path != new.path
        and any(guard.rename_instead(call, old, new, flags) for guard in guarding.of(call, new.path))
    ):
        entries.note_gone(call.sandbox, old.path)
    elif moved is Subject.FILE and not flags and (content := substitutes.content_to_keep(call, old, new)) is not None:
        folder = entries.reach(call, old, moved).folder
        substitutes.keep(call, new.path, content, old_status.st_mode)
        os.unlink(old.name, dir_fd=folder)
        entries.note_gone(call.sandbox, old.path)
    else:
        _rename_on_host(call, old, new, moved, replaced, flags)
    return 0


def _rename_on_host(call: TrappedCall, old: Entry, new: Entry, moved: Subject, replaced: Subject, flags: int) -> None:
    leases = entries.finishing(call, old.path)
    if not flags & RENAME_EXCHANGE:
        guarding.recognise(call, old.path)
        guarding.recognise(call, new.path)
    for guard in guarding.of(call, new.path):
        guard.before_renaming(call, old, new)
    guarding.before_changing(call, old.path, moved, Change.MOVE if flags & RENAME_EXCHANGE else Change.REMOVE)
    guarding.before_changing(call, new.path, moved | (replaced & Subject.NEW), Change.MOVE)
    source = permit.require_write(call, old.path, moved, None, leases)
    target = permit.require_write(call, new.path, replaced, None, leases)
    made = _check_move(call, old, new, moved, (source, target), leases)
    if flags & RENAME_EXCHANGE:
        made |= _check_move(call, new, old, replaced, (target, source), leases)
    if moved is Subject.FILE and written.crosses(call, old.path, new.path):
        _move_as_a_copy(call, old, new, (source, target), replaced, flags)
        return
    # The kernel renames within one mount only, so one of the two leases does it for both.
    lease = source.lease if source.lease.tree_for(old.folder.path, new.folder.path, writing=True) else target.lease
    tree = lease.tree_for(old.folder.path, new.folder.path, writing=True)
    if tree is None:
        raise error(errno.EXDEV)
    guarding.before_naming(call, new.path, target)
    permit.keep(call, lease, Change.SWAP if flags & RENAME_EXCHANGE else Change.MOVE, old.path, new.path)
    if call.sandbox.keeping and Subject.FOLDER in moved | replaced:
        call.sandbox.keeping.forget()
    if Subject.NEW in replaced and target.cover is Cover.NEIGHBOUR:
        flags |= RENAME_NOREPLACE
    call.views_changed = entries.is_scaffold(call, old) or entries.is_scaffold(call, new)
    old_folder = call.own(tree.pin(old.folder.path))
    new_folder = call.own(tree.pin(new.folder.path))
    if Subject.NEW not in replaced and (status := new.lstat()):
        entries.keep_if_open(call, new, status, target)
    index_file.before_renaming(call, old, new, tree)
    inodes.renameat2(old_folder, old.spelt, new_folder, new.spelt, flags)

    private.moved(call.sandbox, old.path, new.path, folder=Subject.FOLDER in moved)
    if flags & RENAME_EXCHANGE:
        private.moved(call.sandbox, new.path, old.path, folder=Subject.FOLDER in replaced)
    else:
        if _exists(old_folder, old.name):
            return  # they were two names of one file, and the kernel left both
        entries.note_gone(call.sandbox, old.path)
    elsewhere = {path for path in call.sandbox.made if not is_under(path, old.path) and not is_under(path, new.path)}
    call.sandbox.made = made.union(elsewhere, call.sandbox.made & {new.path})
    if Subject.NEW in replaced or target.cover is Cover.NEIGHBOUR:
        entries.note_made(call, new.path, target, entries.original_of(old, new, target))


def _move_as_a_copy(
    call: TrappedCall, old: Entry, new: Entry, permits: tuple[Permit, Permit], replaced: Subject, flags: int
) -> None:
    source, target = permits
    if Subject.FOLDER in replaced:
        raise error(errno.EISDIR)
    pinned = call.own(source.tree.pin(old.path, os.O_NOFOLLOW))
    content = written.content_to_move(call, old.path, pinned)
    guarding.before_naming(call, new.path, target)
    permit.keep(call, source.lease, Change.REMOVE, old.path)
    permit.keep(call, target.lease, Change.MAKE if Subject.NEW in replaced else Change.REMOVE, new.path)
    if Subject.NEW in replaced and target.cover is Cover.NEIGHBOUR:
        flags |= RENAME_NOREPLACE
    call.views_changed = entries.is_scaffold(call, old) or entries.is_scaffold(call, new)
    written.put_copy(call, pinned, content, new.path, target, flags)
    os.unlink(old.name, dir_fd=call.own(source.tree.pin(old.folder.path)))
    entries.note_gone(call.sandbox, old.path)
    if Subject.NEW in replaced or target.cover is Cover.NEIGHBOUR:
        entries.note_made(call, new.path, target, entries.original_of(old, new, target))


def _exists(folder: int, name: bytes) -> bool:
    return os.access(name, os.F_OK, dir_fd=folder, follow_symlinks=False)


def _check_move(
    call: TrappedCall, old: Entry, new: Entry, subject: Subject, permits: tuple[Permit, Permit], leases: list[LiveLease]
) -> frozenset[bytes]:
    """Check all that a rename carries from `old` to `new`. Returns the new paths of what the sandbox made itself."""
    policy = call.sandbox.policy
    made = call.sandbox.made
    moving = (new.path + path[len(old.path) :] for path in made if is_under(path, old.path))
    carried = frozenset(itertools.filterfalse(policy.goes_by_content, moving))
    if Subject.FOLDER not in subject:
        permit.keep_under_forbids(call, old.path, new.path, subject)
        if Subject.LINK in subject and policy.forbidding(Access.WRITE, new.path, subject | Subject.NEW, made):
            permit.require_write(call, new.path, subject | Subject.NEW, None, leases)
        return carried
    if permits[0].cover is Cover.PARENT or permits[1].cover is not Cover.NAMED:
        permit.refuse(call, Access.WRITE, new.path, "a folder can be moved only between paths that a lease names")
    permit.keep_under_forbids(call, old.path, new.path, subject)
    made_after = made | carried | ({new.path} if call.sandbox.counts_as_made(new.path) and not new.lstat() else set())
    git_folders = {b""} if new.name.lower() == b".git" else set()
    for tail, kind in _beneath(call, old):
        above, _, name = tail.rpartition(b"/")
        if name.lower() in repositories.SIGNS and repositories.is_git_folder(call, old.path + above):
            git_folders.add(above)
        # A link is judged as a new one, since where it lies decides what it can stand in for.
        kind |= Subject.NEW if Subject.LINK in kind else kind
        before = policy.forbidding(Access.WRITE, old.path + tail, kind, made)
        after = policy.forbidding(Access.WRITE, new.path + tail, kind, made_after)
        if before and guarding.recognise(call, old.path + tail) is not None:
            if kind is Subject.FILE and written.crosses(call, old.path + tail, new.path + tail):
                raise error(errno.EXDEV)  # mv then copies it
            before = policy.forbidding(Access.WRITE, old.path + tail, kind, made | {old.path + tail})
            after = policy.forbidding(Access.WRITE, new.path + tail, kind, made_after | {new.path + tail})
            call.recognised.discard(old.path + tail)
        for forbid in before + after:
            # What is protected for having been there must stay there, or a new one could take its place.
            if forbid.except_new or (forbid in before) != (forbid in after):
                permit.record(call, Access.WRITE, (old if forbid in before else new).path + tail, forbidden(forbid))
                raise error(errno.EACCES)
        if before:
            permit.keep_under_forbids(call, old.path + tail, new.path + tail, kind)
    for tail in git_folders if policy.git_guard else ():
        repositories.check_whole(call, old.path + tail, new.path + tail, permits[0], old.path)
    return carried


def _beneath(call: TrappedCall, top: Entry) -> Iterator[tuple[bytes, Subject]]:
    """Everything in a folder, as paths that begin with a slash."""
    waiting = [b""]
    count = 0
    while waiting:
        tail = waiting.pop()
        try:
            fd = files.openat2(top.folder.fd, top.name + tail, os.O_DIRECTORY, files.RESOLVE_NO_SYMLINKS)
        except PermissionError:
            permit.refuse(call, Access.WRITE, top.path + tail, "it cannot be listed, so it may hold a forbidden file")
        try:
            with os.scandir(fd) as listing:
                for found in listing:
                    count += 1
                    if count > MOST_ENTRIES:  # mv then copies, and each file is decided by itself
                        reason = f"a folder that is moved in one step has at most {MOST_ENTRIES} entries"
                        permit.refuse(call, Access.WRITE, top.path, reason, errno.EXDEV)
                    path = tail + b"/" + os.fsencode(found.name)
                    if found.is_dir(follow_symlinks=False):
                        waiting.append(path)
                        yield path, Subject.FOLDER
                    else:
                        yield path, Subject.LINK if found.is_symlink() else Subject.FILE
        finally:
            os.close(fd)
