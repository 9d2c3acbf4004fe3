"""Reads sequences of file operations, one JSON line each, and answers with their results and the tree they leave."""

import ctypes
import errno
import fcntl
import json
import os
import shutil
import stat
import struct
import sys

libc = ctypes.CDLL(None, use_errno=True)
AT_FDCWD = -100
OLD = 10**9
NUMBERS = {
    "openat": 257, "mkdirat": 258, "mknodat": 259, "fchownat": 260, "unlinkat": 263, "linkat": 265, "symlinkat": 266,
    "fchmodat": 268, "utimensat": 280, "renameat2": 316, "openat2": 437, "faccessat2": 439, "fchmodat2": 452,
}  # fmt: skip


def call(name, *arguments):
    result = libc.syscall(NUMBERS[name], *(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), name)
    return result


class Leaves(Exception):
    """The path may lead out of the folder that the sequence plays in."""


class Player:
    def __init__(self, root):
        self.root, self.absolute = root, False
        self.fds = [os.open("d", os.O_RDONLY), os.open("f", os.O_RDWR), os.open(".", os.O_PATH)]

    def fd(self, index):
        return self.fds[index % len(self.fds)] if self.fds else 999

    def at(self, place):
        index, path = place
        folder, path = AT_FDCWD if index is None else self.fd(index), self.spell(path)
        try:
            start = os.readlink(b"/proc/self/cwd" if index is None else b"/proc/self/fd/%d" % folder)
        except FileNotFoundError:
            return folder, path
        names = os.path.join(start, path).split(b"/")
        for end in range(self.root.count(b"/") + 2, len(names) + 1):
            if not os.path.realpath(b"/".join(names[:end])).startswith(self.root + b"/1"):
                raise Leaves
        return folder, path

    def path(self, path):
        return self.at([None, path])[1]

    def spell(self, path):
        self.absolute |= "@" in path
        return os.fsencode(path).replace(b"@", self.root + b"/1/2/3")

    def searchable(self, mode, *where, **how):
        """A folder that its owner cannot list or enter is a stated difference, so folders keep those two bits."""
        try:
            return mode | 0o500 * stat.S_ISDIR(os.stat(*where, **how).st_mode)
        except OSError:
            return mode

    def opened(self, fd):
        self.fds.append(fd)
        kept = os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK | os.O_SYNC
        return [fd, fcntl.fcntl(fd, fcntl.F_GETFL) & kept, os.get_inheritable(fd), describe(os.fstat(fd))]

    def open(self, place, flags, mode):
        return self.opened(call("openat", *self.at(place), flags | os.O_NONBLOCK, mode))

    def openat2(self, place, flags, mode, resolve):
        makes = flags & (os.O_CREAT | os.O_TMPFILE & ~os.O_DIRECTORY)
        at = self.at(place)
        resolve &= ~self.absolute  # RESOLVE_NO_XDEV: from the root, a workspace is always another mount
        how = struct.pack("QQQ", flags | os.O_NONBLOCK, mode if makes else 0, resolve)
        return self.opened(call("openat2", *at, how, len(how)))

    def reopen(self, index, flags):
        return self.opened(os.open(f"/proc/self/fd/{self.fd(index)}", flags | os.O_NONBLOCK, 0o600))

    def close(self, index):
        os.close(fd := self.fd(index))
        self.fds.remove(fd)

    def write(self, index):
        return os.write(self.fd(index), b"data")

    def read(self, index):
        return os.read(self.fd(index), 6).hex()

    def mkdir(self, place, mode):
        call("mkdirat", *self.at(place), mode | 0o500)

    def mknod(self, place, kind, mode):
        call("mknodat", *self.at(place), kind | mode, 0)

    def symlink(self, target, place):
        call("symlinkat", self.spell(target), *self.at(place))

    def link(self, old, new, flags):
        call("linkat", *self.at(old), *self.at(new), flags)

    def link_descriptor(self, index, new):
        call("linkat", AT_FDCWD, b"/proc/self/fd/%d" % self.fd(index), *self.at(new), 0x400)

    def unlink(self, place, flags):
        call("unlinkat", *self.at(place), flags)

    def rename(self, old, new, flags):
        call("renameat2", *self.at(old), *self.at(new), flags)

    def truncate(self, path, size):
        os.truncate(self.path(path), size)

    def ftruncate(self, index, size):
        os.ftruncate(self.fd(index), size)

    def chmod(self, place, mode, flags):
        folder, path = self.at(place)
        mode = self.searchable(mode, path or b".", dir_fd=folder)
        call("fchmodat2", folder, path, mode, flags) if flags else call("fchmodat", folder, path, mode)

    def fchmod(self, index, mode):
        os.fchmod(self.fd(index), self.searchable(mode, self.fd(index)))

    def chown(self, place, own, flags):
        call("fchownat", *self.at(place), *((os.getuid(), os.getgid()) if own else (0, -1)), flags)

    def utime(self, place, seconds, nanoseconds, flags):
        call("utimensat", *self.at(place), struct.pack("4q", seconds, nanoseconds, seconds, nanoseconds), flags)

    def futime(self, index, seconds):
        os.utime(self.fd(index), (seconds, seconds))

    def setxattr(self, path, name, flags, follow):
        os.setxattr(self.path(path), name, b"value", flags, follow_symlinks=follow)

    def fsetxattr(self, index, name):
        os.setxattr(self.fd(index), name, b"other")

    def removexattr(self, path, name, follow):
        os.removexattr(self.path(path), name, follow_symlinks=follow)

    def access(self, place, mode, flags):
        call("faccessat2", *self.at(place), mode, flags)

    def chdir(self, path):
        os.chdir(self.path(path))

    def fchdir(self, index):
        os.fchdir(self.fd(index))

    def umask(self, mask):
        os.umask(mask)


def describe(status):
    size = status.st_size * stat.S_ISREG(status.st_mode)
    mine = status.st_uid == os.getuid() and status.st_gid == os.getgid()
    return [status.st_mode, status.st_nlink, size, mine, status.st_mtime_ns if status.st_mtime < OLD else "recent"]


def tree(root):
    found = {}
    for folder, folders, others in os.walk(root):
        for name in folders + others:
            status = os.lstat(path := os.path.join(folder, name))
            found[os.fsdecode(path[len(root) :])] = entry = describe(status)
            if stat.S_ISLNK(status.st_mode):
                entry.append(os.fsdecode(os.readlink(path).replace(root, b"")))
            elif stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode):
                os.chmod(path, 0o700)
                entry.append({key: os.getxattr(path, key).hex() for key in os.listxattr(path)})
                if stat.S_ISREG(status.st_mode):
                    with open(path, "rb") as file:
                        entry.append(file.read().hex())
    return found


def play(root, operations):
    os.umask(0o022)
    os.makedirs(root + b"/1/2/3/d/d")
    os.chdir(root + b"/1/2/3")
    for name in ("f", "d/f"):
        with open(name, "w") as file:
            file.write("content")
    os.symlink("d", "l")
    player, results = Player(root), []
    for name, *arguments in operations:
        try:
            results.append(getattr(player, name)(*arguments))
        except OSError as problem:
            results.append(errno.errorcode[problem.errno])
        except Leaves:
            results.append("left out")
    for fd in player.fds:
        os.close(fd)
    os.chdir(os.path.dirname(root))
    left = tree(root)
    shutil.rmtree(root)
    return {"results": results, "tree": left}


for line in sys.stdin:
    print(json.dumps(play(os.getcwdb() + b"/play", json.loads(line))), flush=True)
