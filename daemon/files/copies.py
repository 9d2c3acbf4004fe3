"""Copies and compares pinned files. Their bytes pass through, and are never interpreted."""

import contextlib
import errno
import fcntl
import itertools
import os
import stat
import struct
from collections.abc import Iterator, Mapping

from intentcage.daemon.files.tree import TOP, Tree, is_folder
from intentcage.kernel.files import closing, own_path

_CHUNK = 1 << 20
_FICLONE = 0x40049409
_ACL = "system.posix_acl_"
_ACL_ENTRY = struct.Struct("<HHI")  # a tag, rights and an id, after four bytes of version
_ACL_USER, _ACL_GROUP, _NO_ID = 2, 8, 2**32 - 1
_KEPT_ATTRIBUTES = ("user.", _ACL)
_OVERLAY_ATTRIBUTES = "user.overlay."


def safe_mode(mode: int) -> int:
    """Set-gid on a folder only hands its group on."""
    return mode if stat.S_ISDIR(mode) else mode & ~(stat.S_ISUID | stat.S_ISGID)


def version(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_ctime_ns, status.st_size


def reading(pinned: int) -> contextlib.AbstractContextManager[int]:
    return closing(os.open(own_path(pinned), os.O_RDONLY | os.O_NONBLOCK))


def chunks_of(fd: int) -> Iterator[tuple[int, int]]:
    """The offset and length of all that is no hole: a sparse file can be larger than any disk."""
    end = 0
    size = os.fstat(fd).st_size
    while end < size:
        try:
            start = os.lseek(fd, end, os.SEEK_DATA)
        except OSError as problem:
            if problem.errno != errno.ENXIO:
                raise
            return
        end = os.lseek(fd, start, os.SEEK_HOLE)
        for offset in range(start, end, _CHUNK):
            yield offset, min(_CHUNK, end - offset)


def are_equal(one: int, other: int) -> bool:
    """Whether two files have the same type, mode and content."""
    first = os.fstat(one)
    second = os.fstat(other)
    if safe_mode(first.st_mode) != safe_mode(second.st_mode):
        return False
    if stat.S_ISLNK(first.st_mode):
        return os.readlink(b"", dir_fd=one) == os.readlink(b"", dir_fd=other)
    if not stat.S_ISREG(first.st_mode):
        return first.st_rdev == second.st_rdev
    return first.st_size == second.st_size and have_same_bytes(one, other)


def have_same_bytes(one: int, other: int) -> bool:
    """Of two regular files of one size."""
    with reading(one) as a, reading(other) as b:
        chunks = itertools.chain(chunks_of(a), chunks_of(b))
        return all(os.pread(a, length, offset) == os.pread(b, length, offset) for offset, length in chunks)


def attribute_names(fd: int) -> set[str]:
    try:
        names = os.listxattr(own_path(fd))
    except OSError as problem:
        if problem.errno != errno.EOPNOTSUPP:
            raise
        return set()
    return {name for name in names if name.startswith(_KEPT_ATTRIBUTES) and not name.startswith(_OVERLAY_ATTRIBUTES)}


def attributes_of(fd: int) -> dict[str, bytes]:
    return {name: os.getxattr(own_path(fd), name) for name in attribute_names(fd)}


def copy_metadata(source: int, target: int, *, more_mode: int = 0) -> None:
    status = os.fstat(source)
    attributes = {} if stat.S_ISLNK(status.st_mode) else attributes_of(source)
    set_metadata(target, safe_mode(status.st_mode) | more_mode, (status.st_uid, status.st_gid), attributes)


def _without_strangers(acl: bytes) -> bytes:
    """Without the users and groups that our namespace or the mount may have no id for."""
    ours = {_ACL_USER: {os.geteuid()}, _ACL_GROUP: {os.getegid(), *os.getgroups()}}
    kept = (
        _ACL_ENTRY.pack(tag, rights, id)
        for tag, rights, id in _ACL_ENTRY.iter_unpack(acl[4:])
        if tag not in ours or (id in ours[tag] if os.geteuid() else id != _NO_ID)
    )
    return acl[:4] + b"".join(kept)


def set_metadata(target: int, mode: int, owner: tuple[int, int], attributes: Mapping[str, bytes]) -> None:
    """The owner and group as far as this thread may give them, ACLs and user attributes, and the mode."""
    path = own_path(target)
    for uid, gid in ((-1, owner[1]), (owner[0], -1)):
        try:
            os.chown(path, uid, gid)
        except OSError as problem:
            if problem.errno not in (errno.EPERM, errno.EINVAL, errno.EOVERFLOW):  # or we, or the mount, lack that id
                raise
    if stat.S_ISLNK(mode):
        return
    for name in attribute_names(target) - attributes.keys():
        os.removexattr(path, name)
    for name in sorted(attributes, reverse=True):  # ACLs last: they may take away the right to set the others
        try:
            os.setxattr(path, name, attributes[name])
        except OSError as problem:
            if problem.errno in (errno.EINVAL, errno.EOVERFLOW) and name.startswith(_ACL):
                if name not in attribute_names(target):  # what it has, or has inherited, can name those others
                    os.setxattr(path, name, _without_strangers(attributes[name]))
            elif problem.errno != errno.EOPNOTSUPP:
                raise
    os.chmod(path, stat.S_IMODE(mode))


def copy_content(source: int, target: int) -> None:
    """Into an empty file. Where the file system can, the two share their blocks. Holes stay holes."""
    try:
        fcntl.ioctl(target, _FICLONE, source)
        return
    except OSError:
        size = os.fstat(source).st_size
    for offset, length in chunks_of(source):
        write_at(target, os.pread(source, length, offset), offset)
    os.ftruncate(target, size)


def write_at(fd: int, data: bytes, offset: int) -> None:
    done = 0
    while done < len(data):
        done += os.pwrite(fd, memoryview(data)[done:], offset + done)


def _copy_file(source: int, folder: int, name: bytes, *, durable: bool) -> None:
    try:
        fd = os.open(".", os.O_TMPFILE | os.O_WRONLY, 0o600, dir_fd=folder)
        named = False
    except OSError as problem:
        if problem.errno != errno.EOPNOTSUPP:
            raise
        fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
        named = True
    with closing(fd), reading(source) as readable:
        copy_content(readable, fd)
        copy_metadata(source, fd)
        if durable:
            os.fsync(fd)
        if not named:
            os.link(own_path(fd), name, dst_dir_fd=folder)


def copy(source: int, folder: int, name: bytes, *, durable: bool = False, more_mode: int = 0) -> None:
    """Make a copy under a name that is free. That of a folder is empty. A file gets its name only once it is whole."""
    status = os.fstat(source)
    if stat.S_ISREG(status.st_mode):
        _copy_file(source, folder, name, durable=durable)
        return
    target = os.readlink(b"", dir_fd=source) if stat.S_ISLNK(status.st_mode) else b""
    with making_node(folder, name, status.st_mode, target, status.st_rdev) as made:
        copy_metadata(source, made, more_mode=more_mode)


@contextlib.contextmanager
def making_node(folder: int, name: bytes, mode: int, target: bytes, device: int = 0) -> Iterator[int]:
    """Makes and pins anything but a regular file. Raises ESTALE if another process has swapped it meanwhile."""
    if stat.S_ISDIR(mode):
        os.mkdir(name, 0o700, dir_fd=folder)
    elif stat.S_ISLNK(mode):
        os.symlink(target, name, dir_fd=folder)
    else:
        os.mknod(name, stat.S_IFMT(mode) | 0o600, device, dir_fd=folder)
    with closing(os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)) as made:
        found = os.fstat(made)
        is_new = not Tree(made).names(TOP) if is_folder(found) else found.st_nlink == 1
        if stat.S_IFMT(found.st_mode) != stat.S_IFMT(mode) or not is_new:
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        yield made
