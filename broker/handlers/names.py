"""The calls that make or remove a name: mkdir, mknod, symlink, link, unlink and rmdir."""

import errno
import os
import stat

from intentcage.broker import guarding, permit, resolve
from intentcage.broker.call import At, TrappedCall
from intentcage.broker.guards import left_out, private, substitutes, written
from intentcage.broker.guards.git import hook_setup
from intentcage.broker.handlers import entries, users
from intentcage.broker.keeper_protocol import Change
from intentcage.broker.resolve import Entry, Pinned
from intentcage.kernel.files import own_path
from intentcage.kernel.inodes import RENAME_NOREPLACE, check_access, mount_id
from intentcage.kernel.libc import AT_EMPTY_PATH, AT_REMOVEDIR, AT_SYMLINK_FOLLOW, error
from intentcage.policy.leases import Subject
from intentcage.policy.rules import Access


def vacant(call: TrappedCall, at: At, *, folder: bool = False) -> Entry:
    """An entry that can be made. What the kernel would say of the name comes before any denial."""
    entry = resolve.entry(call, at)
    if not entry.ordinary or entry.lstat():
        raise error(errno.EEXIST)
    if entry.spelt != entry.name and not folder:
        raise error(errno.ENOENT)
    return entry


def mkdir(call: TrappedCall, at: At, mode: int) -> int:
    if left_out.passes(call, at, Subject.NEW | Subject.FOLDER):
        return 0
    entry = vacant(call, at, folder=True)
    if substitutes.needs_no_folder(call, entry):
        return 0
    call.adopt_umask()
    folder, leave = entries.reach(call, entry, Subject.NEW | Subject.FOLDER)
    os.mkdir(entry.name, mode & 0o7777, dir_fd=folder)
    users.note_made(call, folder, entry.name)
    entries.note_made(call, entry.path, leave)
    return 0


def _for_a_device(entry: Entry) -> int:
    """The kernel looks at the folder's mode before it looks for the capability."""
    try:
        check_access(entry.folder.fd, os.W_OK | os.X_OK)
    except OSError as problem:  # EROFS, of the floor's mount, comes only once the mode has passed
        return errno.EACCES if problem.errno == errno.EACCES else errno.EPERM
    return errno.EPERM


def mknod(call: TrappedCall, at: At, mode: int) -> int:
    kind = stat.S_IFMT(mode & 0xFFFF)
    if kind not in (0, stat.S_IFREG, stat.S_IFIFO, stat.S_IFSOCK, stat.S_IFCHR, stat.S_IFBLK):
        raise error(errno.EPERM if kind == stat.S_IFDIR else errno.EINVAL)
    entry = vacant(call, at)
    if kind in (stat.S_IFCHR, stat.S_IFBLK):  # also a whiteout, which anyone may make
        permit.refuse(call, Access.WRITE, entry.path, "no device node is ever made", _for_a_device(entry))
    if not permit.is_private_entry(call, entry, Subject.NEW):
        permit.refuse_set_id(call, entry.path, mode)
    call.adopt_umask()
    folder, leave = entries.reach(call, entry, Subject.NEW)
    os.mknod(entry.name, mode & 0xFFFF, dir_fd=folder)
    entries.note_made(call, entry.path, leave)
    return 0


def symlink(call: TrappedCall, target: bytes, at: At) -> int:
    if not target:
        raise error(errno.ENOENT)
    if left_out.passes(call, at, Subject.NEW | Subject.LINK):
        return 0
    entry = vacant(call, at)
    folder, leave = entries.reach(call, entry, Subject.NEW | Subject.LINK, link_target=target)
    os.symlink(target, entry.name, dir_fd=folder)
    entries.note_made(call, entry.path, leave)
    return 0


def link(call: TrappedCall, old: At, new: At, flags: int) -> int:
    if flags & ~(AT_SYMLINK_FOLLOW | AT_EMPTY_PATH):
        raise error(errno.EINVAL)
    if flags & AT_EMPTY_PATH and not old.path:
        source = resolve.describe(call, resolve.start_of(call, old.folder))
    else:
        source = resolve.find(call, old, follow=bool(flags & AT_SYMLINK_FOLLOW))
    entry = vacant(call, new)
    subject = permit.subject_of(source.stat.st_mode)
    own = permit.is_private(call, source)
    if own != permit.is_private_entry(call, entry, subject | Subject.NEW):
        raise error(errno.EXDEV)
    if own:
        call.confirm()
        os.link(own_path(source.fd), entry.name, dst_dir_fd=entry.folder.fd, follow_symlinks=True)
    else:
        _link_on_host(call, source, entry, subject)
    return 0


def _link_on_host(call: TrappedCall, source: Pinned, entry: Entry, subject: Subject) -> None:
    if not source.deleted and not entries.is_scaffold(call, entry) and source.stat.st_dev != entry.folder.stat.st_dev:
        raise error(errno.EXDEV)
    places = call.sandbox.policy.places
    if places.layer.holds(source.path) != places.layer.holds(entry.path):
        raise error(errno.EXDEV)
    if places.tree_of(source.path) and not places.in_project(source.path) and not source.deleted:
        if mount_id(source.fd) != mount_id(entry.folder.fd):
            raise error(errno.EXDEV)  # as the kernel says of a system's or a toolchain's file. Tools then copy it
    permit.refuse_set_id(call, source.path, source.stat.st_mode)
    guarding.recognise(call, source.path, source.fd)
    permit.keep_under_forbids(call, source.path, entry.path, subject)
    guarding.before_changing(call, source.path, subject, Change.WRITE)
    # The new name can write the file, so the old one must be leased too.
    fd, held = permit.changeable(call, source, Change.METADATA)
    assert held is not None
    folder, leave = entries.reach(call, entry, subject | Subject.NEW)
    if leave and subject is Subject.FILE and written.crosses(call, None if source.deleted else source.path, entry.path):
        content = written.content_to_move(call, source.path, fd)
        written.put_copy(call, fd, content, entry.path, leave, RENAME_NOREPLACE)
        entries.note_made(call, entry.path, leave)
        return
    if mount_id(folder) != mount_id(fd):  # two leases: a link is made within one mount
        tree = held.tree if source.deleted else held.lease.tree_for(source.path, entry.path, writing=True)
        if tree is None or not entry.path.startswith(tree.beneath):
            raise error(errno.EXDEV)
        folder = call.own(tree.pin(entry.folder.path))
        fd = fd if source.deleted else permit.pin_again(call, source, held._replace(tree=tree))
    os.link(own_path(fd), entry.name, dst_dir_fd=folder, follow_symlinks=True)
    if source.deleted:
        private.before_writing(call, held.lease, entry.path, fd)
    else:
        private.moved(call.sandbox, source.path, entry.path, folder=False)
    if call.sandbox.keeping:
        call.sandbox.keeping.forget(entry.path)
    entries.note_made(call, entry.path, leave)


def unlink(call: TrappedCall, at: At, flags: int) -> int:
    if flags & ~AT_REMOVEDIR:
        raise error(errno.EINVAL)
    entry = resolve.entry(call, substitutes.existing(call, at))
    if not entry.ordinary:
        of_folder = {b".": errno.EINVAL, b"..": errno.ENOTEMPTY, b"": errno.EBUSY}
        raise error(of_folder[entry.name] if flags else errno.EISDIR)
    status = entry.lstat()
    if status is None:
        raise error(errno.ENOENT)
    subject = permit.subject_of(status.st_mode)
    if subject is Subject.FILE and not flags and hook_setup.is_passed_over(call, entry.path):
        return 0
    if flags or Subject.FOLDER not in subject:
        entries.refuse_mount_point(call, entry, subject)
    guarding.recognise(call, entry.path)
    folder, leave = entries.reach(call, entry, subject, entries.finishing(call, entry.path))
    entries.keep_if_open(call, entry, status, leave)
    (os.rmdir if flags else os.unlink)(entry.spelt, dir_fd=folder)
    entries.note_gone(call.sandbox, entry.path)
    return 0
