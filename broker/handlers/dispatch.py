"""For each call in `traps`, the function that takes its arguments from the registers `a` to its handler."""

import os
from collections.abc import Callable, Sequence

from intentcage.broker import traps
from intentcage.broker.call import Answer, TrappedCall, as_int
from intentcage.broker.guards import served
from intentcage.broker.handlers import groups, metadata, names, opens, renames, sockets
from intentcage.broker.handlers.metadata import by_descriptor, by_path
from intentcage.kernel.libc import AT_FDCWD, AT_REMOVEDIR
from intentcage.kernel.libc import AT_SYMLINK_NOFOLLOW as NOFOLLOW
from intentcage.kernel.namespaces import NEW_NAMESPACE
from intentcage.policy.rules import Group

Handler = Callable[[TrappedCall, Sequence[int]], Answer]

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
    "fstat": lambda c, a: served.status(c, a[0], a[1]),
    "newfstatat": lambda c, a: served.status(c, a[0], a[2], a[1]),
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
