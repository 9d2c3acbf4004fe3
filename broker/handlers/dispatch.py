"""For each call in `traps`, the function that takes its arguments from the registers `a` to its handler."""

import os
from collections.abc import Callable, Sequence

from intentcage.broker import traps
from intentcage.broker.call import CONTINUE, Answer, At, TrappedCall, as_int
from intentcage.broker.guards import served
from intentcage.broker.handlers import groups, metadata, names, opens, renames, sockets, users
from intentcage.broker.handlers.metadata import by_descriptor, by_path
from intentcage.broker.handlers.users import EFFECTIVE, GROUPS, REAL, USERS
from intentcage.kernel.libc import AT_EMPTY_PATH, AT_FDCWD, AT_REMOVEDIR
from intentcage.kernel.libc import AT_SYMLINK_NOFOLLOW as NOFOLLOW
from intentcage.kernel.namespaces import NEW_NAMESPACE
from intentcage.policy.rules import Group

Handler = Callable[[TrappedCall, Sequence[int]], Answer]


def _at(call: TrappedCall, folder: int, path: int) -> At:
    return call.at(folder, path) if path else At(as_int(folder), b"")


def _status(call: TrappedCall, folder: int, path: int, address: int, flags: int) -> Answer:
    if (answer := served.status(call, folder, address, path)) is not CONTINUE or not call.sandbox.setup.has_users:
        return answer
    return users.status(call, _at(call, folder, path), flags, address)


HANDLERS: dict[str, Handler] = {
    "open": lambda c, a: opens.open_(c, c.cwd(a[0]), a[1], a[2]),
    "openat": lambda c, a: opens.open_(c, c.at(a[0], a[1]), a[2], a[3]),
    "openat2": lambda c, a: opens.openat2(c, c.at(a[0], a[1]), a[2], a[3]),
    "creat": lambda c, a: opens.open_(c, c.cwd(a[0]), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, a[1]),
    "mkdir": lambda c, a: names.mkdir(c, c.cwd(a[0]), a[1]),
    "mkdirat": lambda c, a: names.mkdir(c, c.at(a[0], a[1]), a[2]),
    "mknod": lambda c, a: names.mknod(c, c.cwd(a[0]), a[1]),
    "mknodat": lambda c, a: names.mknod(c, c.at(a[0], a[1]), a[2]),
    "symlink": lambda c, a: names.symlink(c, c.string(a[0]), c.cwd(a[1])),
    "symlinkat": lambda c, a: names.symlink(c, c.string(a[0]), c.at(a[1], a[2])),
    "link": lambda c, a: names.link(c, c.cwd(a[0]), c.cwd(a[1]), 0),
    "linkat": lambda c, a: names.link(c, c.at(a[0], a[1]), c.at(a[2], a[3]), as_int(a[4])),
    "unlink": lambda c, a: names.unlink(c, c.cwd(a[0]), 0),
    "unlinkat": lambda c, a: names.unlink(c, c.at(a[0], a[1]), as_int(a[2])),
    "rmdir": lambda c, a: names.unlink(c, c.cwd(a[0]), AT_REMOVEDIR),
    "rename": lambda c, a: renames.rename(c, c.cwd(a[0]), c.cwd(a[1]), 0),
    "renameat": lambda c, a: renames.rename(c, c.at(a[0], a[1]), c.at(a[2], a[3]), 0),
    "renameat2": lambda c, a: renames.rename(c, c.at(a[0], a[1]), c.at(a[2], a[3]), as_int(a[4])),
    "truncate": lambda c, a: metadata.truncate(c, c.cwd(a[0]), a[1]),
    "chmod": lambda c, a: metadata.chmod_at(c, c.cwd(a[0]), a[1]),
    "fchmod": lambda c, a: metadata.chmod(c, by_descriptor(c, a[0]), a[1]),
    "fchmodat": lambda c, a: metadata.chmod_at(c, c.at(a[0], a[1]), a[2]),
    "fchmodat2": lambda c, a: metadata.chmod_at(c, c.at(a[0], a[1]), a[2], a[3]),
    "chown": lambda c, a: metadata.chown(c, by_path(c, c.cwd(a[0])), a[1], a[2]),
    "lchown": lambda c, a: metadata.chown(c, by_path(c, c.cwd(a[0]), NOFOLLOW), a[1], a[2]),
    "fchown": lambda c, a: metadata.chown(c, by_descriptor(c, a[0]), a[1], a[2]),
    "fchownat": lambda c, a: metadata.chown(c, by_path(c, c.at(a[0], a[1]), a[4]), a[2], a[3]),
    "utime": lambda c, a: metadata.utime(c, a[0], a[1]),
    "utimes": lambda c, a: metadata.utimes(c, AT_FDCWD, a[0], a[1]),
    "futimesat": lambda c, a: metadata.utimes(c, a[0], a[1], a[2]),
    "utimensat": lambda c, a: metadata.utimensat(c, a[0], a[1], a[2], a[3]),
    "setxattr": lambda c, a: metadata.setxattr(c, lambda: by_path(c, c.cwd(a[0])), *a[1:5]),
    "lsetxattr": lambda c, a: metadata.setxattr(c, lambda: by_path(c, c.cwd(a[0]), NOFOLLOW), *a[1:5]),
    "fsetxattr": lambda c, a: metadata.setxattr(c, lambda: by_descriptor(c, a[0]), *a[1:5]),
    "removexattr": lambda c, a: metadata.removexattr(c, lambda: by_path(c, c.cwd(a[0])), a[1]),
    "lremovexattr": lambda c, a: metadata.removexattr(c, lambda: by_path(c, c.cwd(a[0]), NOFOLLOW), a[1]),
    "fremovexattr": lambda c, a: metadata.removexattr(c, lambda: by_descriptor(c, a[0]), a[1]),
    "access": lambda c, a: metadata.access(c, c.cwd(a[0]), a[1], 0),
    "faccessat": lambda c, a: metadata.access(c, c.at(a[0], a[1]), a[2], 0),
    "faccessat2": lambda c, a: metadata.access(c, c.at(a[0], a[1]), a[2], a[3]),
    "stat": lambda c, a: users.status(c, c.cwd(a[0]), 0, a[1]),
    "lstat": lambda c, a: users.status(c, c.cwd(a[0]), NOFOLLOW, a[1]),
    "fstat": lambda c, a: _status(c, a[0], 0, a[1], AT_EMPTY_PATH),
    "newfstatat": lambda c, a: _status(c, *a[:4]),
    "statx": lambda c, a: users.status(c, _at(c, a[0], a[1]), a[2], a[4], a[3]),
    "getuid": lambda c, a: users.get_id(c, USERS, REAL),
    "geteuid": lambda c, a: users.get_id(c, USERS, EFFECTIVE),
    "getgid": lambda c, a: users.get_id(c, GROUPS, REAL),
    "getegid": lambda c, a: users.get_id(c, GROUPS, EFFECTIVE),
    "getresuid": lambda c, a: users.get_ids(c, USERS, *a[:3]),
    "getresgid": lambda c, a: users.get_ids(c, GROUPS, *a[:3]),
    "getgroups": lambda c, a: users.get_groups(c, a[0], a[1]),
    "setuid": lambda c, a: users.set_id(c, USERS, a[0]),
    "setgid": lambda c, a: users.set_id(c, GROUPS, a[0]),
    "setreuid": lambda c, a: users.set_two_ids(c, USERS, a[0], a[1]),
    "setregid": lambda c, a: users.set_two_ids(c, GROUPS, a[0], a[1]),
    "setresuid": lambda c, a: users.set_ids(c, USERS, *a[:3]),
    "setresgid": lambda c, a: users.set_ids(c, GROUPS, *a[:3]),
    "setgroups": lambda c, a: users.set_groups(c, a[0], a[1]),
    "getsockopt": lambda c, a: users.peer(c, *a[:5]),
    "inotify_add_watch": lambda c, a: metadata.add_watch(c, a[0], c.cwd(a[1]), a[2]),
    "bind": lambda c, a: sockets.bind(c, a[0], a[1], a[2]),
    "connect": lambda c, a: sockets.connect(c, a[0], a[1], a[2]),
    "execve": lambda c, a: groups.execute(c, AT_FDCWD, a[0], 0),
    "execveat": lambda c, a: groups.execute(c, a[0], a[1], a[4]),
    "socket": lambda c, a: groups.new_socket(c, a[0]),
    "ptrace": lambda c, a: groups.trace(c, a[0], as_int(a[1])),
    "clone": lambda c, a: groups.never(c) if a[0] & sum(NEW_NAMESPACE) else groups.gate(c, Group.PROCESSES),
    **dict.fromkeys(traps.FORKING, lambda c, a: groups.gate(c, Group.PROCESSES)),
    **dict.fromkeys(traps.TRACING, lambda c, a: groups.gate(c, Group.TRACING)),
    **dict.fromkeys(("unshare", "seccomp", *traps.NEVER), lambda c, a: groups.never(c)),
}
