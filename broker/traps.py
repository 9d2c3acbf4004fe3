"""The table of trapped calls. The filter is generated from it, so the two cannot disagree.

Each row has a call's name and a function that takes its arguments from the registers `a` to its handler.
"""

import functools
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from intentcage.broker.call import Answer, TrappedCall, as_int
from intentcage.broker.handlers import groups, names, opens, renames, sockets
from intentcage.broker.handlers import metadata as meta
from intentcage.broker.handlers.metadata import by_descriptor, by_path
from intentcage.kernel.files import O_TMPFILE_BIT
from intentcage.kernel.libc import AT_FDCWD, AT_REMOVEDIR
from intentcage.kernel.libc import AT_SYMLINK_NOFOLLOW as NOFOLLOW
from intentcage.kernel.namespaces import CLONE_NEWTIME, CLONE_THREAD, NEW_NAMESPACE
from intentcage.kernel.seccomp import FLAG_NEW_LISTENER
from intentcage.policy.rules import Group

Handler = Callable[[TrappedCall, Sequence[int]], Answer]


class Bits(NamedTuple):
    """A test of one register: its bits under `mask` equal `value`."""

    argument: int
    mask: int
    value: int


class Trap(NamedTuple):
    """A call is trapped if it passes a test in `when`, and allowed if it passes one in `unless`.

    With no tests it is always trapped. With a `group` it is allowed outright while that group is in the floor.
    """

    name: str
    handler: Handler
    when: tuple[Bits, ...] = ()
    unless: tuple[Bits, ...] = ()
    group: Group | None = None


_CHANGING = (os.O_WRONLY, os.O_RDWR, os.O_CREAT, os.O_TRUNC, O_TMPFILE_BIT)

# Each would change the sandbox's walls or reach state that all of the host shares. They are trapped to be logged.
NEVER = """
    mount umount2 pivot_root chroot open_tree move_mount fsopen fsconfig fsmount fspick mount_setattr setns
    bpf perf_event_open userfaultfd add_key keyctl request_key fanotify_init open_by_handle_at
    init_module finit_module delete_module kexec_load kexec_file_load reboot swapon swapoff acct quotactl syslog
    settimeofday clock_settime sethostname setdomainname iopl ioperm vhangup
""".split()  # noqa: SIM905


def _open(name: str, flags: int, reads: bool, handler: Handler) -> Trap:
    """O_PATH opens and listings of folders are never trapped: they read no file, and the first cannot be injected."""
    changing = tuple(Bits(flags, os.O_PATH | bit, bit) for bit in _CHANGING)
    pinning, plain = Bits(flags, os.O_PATH, os.O_PATH), sum(_CHANGING)
    if not reads:
        return Trap(name, handler, changing, (pinning, Bits(flags, plain, 0)))
    reading = Bits(flags, os.O_PATH | os.O_DIRECTORY, 0)
    return Trap(name, handler, (*changing, reading), (pinning, Bits(flags, plain | os.O_DIRECTORY, os.O_DIRECTORY)))


def _access(name: str, mode: int, handler: Handler) -> Trap:
    return Trap(name, handler, (Bits(mode, os.W_OK, os.W_OK),), (Bits(mode, os.W_OK, 0),))


def _clone(processes: bool) -> Trap:
    def handler(call: TrappedCall, a: Sequence[int]) -> Answer:
        return groups.never(call) if a[0] & sum(NEW_NAMESPACE) else groups.gate(call, Group.PROCESSES)

    namespace = tuple(Bits(0, bit, bit) for bit in NEW_NAMESPACE)
    if processes:
        return Trap("clone", handler, namespace, (Bits(0, sum(NEW_NAMESPACE), 0),))
    thread = Bits(0, sum(NEW_NAMESPACE) | CLONE_THREAD, CLONE_THREAD)
    return Trap("clone", handler, (*namespace, Bits(0, CLONE_THREAD, 0)), (thread,))


def _never_with(name: str, flags: int, *bits: int) -> Trap:
    when = tuple(Bits(flags, bit, bit) for bit in bits)
    return Trap(name, lambda c, a: groups.never(c), when, (Bits(flags, sum(bits), 0),))


def _gated(group: Group, *calls: str) -> list[Trap]:
    return [Trap(name, lambda c, a: groups.gate(c, group), group=group) for name in calls]


def table(reads: bool, without: frozenset[Group]) -> list[Trap]:
    """`reads`: the broker decides what may be read."""
    programs = None if reads else Group.PROGRAMS
    return [
        _open("open", 1, reads, lambda c, a: opens.open_(c, c.cwd(a[0]), a[1], a[2])),
        _open("openat", 2, reads, lambda c, a: opens.open_(c, c.at(a[0], a[1]), a[2], a[3])),
        Trap("openat2", lambda c, a: opens.openat2(c, c.at(a[0], a[1]), a[2], a[3])),
        Trap("creat", lambda c, a: opens.open_(c, c.cwd(a[0]), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, a[1])),
        Trap("mkdir", lambda c, a: names.mkdir(c, c.cwd(a[0]), a[1])),
        Trap("mkdirat", lambda c, a: names.mkdir(c, c.at(a[0], a[1]), a[2])),
        Trap("mknod", lambda c, a: names.mknod(c, c.cwd(a[0]), a[1])),
        Trap("mknodat", lambda c, a: names.mknod(c, c.at(a[0], a[1]), a[2])),
        Trap("symlink", lambda c, a: names.symlink(c, c.string(a[0]), c.cwd(a[1]))),
        Trap("symlinkat", lambda c, a: names.symlink(c, c.string(a[0]), c.at(a[1], a[2]))),
        Trap("link", lambda c, a: names.link(c, c.cwd(a[0]), c.cwd(a[1]), 0)),
        Trap("linkat", lambda c, a: names.link(c, c.at(a[0], a[1]), c.at(a[2], a[3]), as_int(a[4]))),
        Trap("unlink", lambda c, a: names.unlink(c, c.cwd(a[0]), 0)),
        Trap("unlinkat", lambda c, a: names.unlink(c, c.at(a[0], a[1]), as_int(a[2]))),
        Trap("rmdir", lambda c, a: names.unlink(c, c.cwd(a[0]), AT_REMOVEDIR)),
        Trap("rename", lambda c, a: renames.rename(c, c.cwd(a[0]), c.cwd(a[1]), 0)),
        Trap("renameat", lambda c, a: renames.rename(c, c.at(a[0], a[1]), c.at(a[2], a[3]), 0)),
        Trap("renameat2", lambda c, a: renames.rename(c, c.at(a[0], a[1]), c.at(a[2], a[3]), as_int(a[4]))),
        Trap("truncate", lambda c, a: meta.truncate(c, c.cwd(a[0]), a[1])),
        Trap("chmod", lambda c, a: meta.chmod(c, by_path(c, c.cwd(a[0])), a[1])),
        Trap("fchmod", lambda c, a: meta.chmod(c, by_descriptor(c, a[0]), a[1])),
        Trap("fchmodat", lambda c, a: meta.chmod(c, by_path(c, c.at(a[0], a[1])), a[2])),
        Trap("fchmodat2", lambda c, a: meta.chmod(c, by_path(c, c.at(a[0], a[1]), a[3]), a[2])),
        Trap("chown", lambda c, a: meta.chown(c, by_path(c, c.cwd(a[0])), a[1], a[2])),
        Trap("lchown", lambda c, a: meta.chown(c, by_path(c, c.cwd(a[0]), NOFOLLOW), a[1], a[2])),
        Trap("fchown", lambda c, a: meta.chown(c, by_descriptor(c, a[0]), a[1], a[2])),
        Trap("fchownat", lambda c, a: meta.chown(c, by_path(c, c.at(a[0], a[1]), a[4]), a[2], a[3])),
        Trap("utime", lambda c, a: meta.utime(c, a[0], a[1])),
        Trap("utimes", lambda c, a: meta.utimes(c, AT_FDCWD, a[0], a[1])),
        Trap("futimesat", lambda c, a: meta.utimes(c, a[0], a[1], a[2])),
        Trap("utimensat", lambda c, a: meta.utimensat(c, a[0], a[1], a[2], a[3])),
        Trap("setxattr", lambda c, a: meta.setxattr(c, lambda: by_path(c, c.cwd(a[0])), *a[1:5])),
        Trap("lsetxattr", lambda c, a: meta.setxattr(c, lambda: by_path(c, c.cwd(a[0]), NOFOLLOW), *a[1:5])),
        Trap("fsetxattr", lambda c, a: meta.setxattr(c, lambda: by_descriptor(c, a[0]), *a[1:5])),
        Trap("removexattr", lambda c, a: meta.removexattr(c, lambda: by_path(c, c.cwd(a[0])), a[1])),
        Trap("lremovexattr", lambda c, a: meta.removexattr(c, lambda: by_path(c, c.cwd(a[0]), NOFOLLOW), a[1])),
        Trap("fremovexattr", lambda c, a: meta.removexattr(c, lambda: by_descriptor(c, a[0]), a[1])),
        _access("access", 1, lambda c, a: meta.access(c, c.cwd(a[0]), a[1], 0)),
        _access("faccessat", 2, lambda c, a: meta.access(c, c.at(a[0], a[1]), a[2], 0)),
        _access("faccessat2", 2, lambda c, a: meta.access(c, c.at(a[0], a[1]), a[2], a[3])),
        Trap("inotify_add_watch", lambda c, a: meta.add_watch(c, a[0], c.cwd(a[1]), a[2])),
        Trap("bind", lambda c, a: sockets.bind(c, a[0], a[1], a[2])),
        Trap("connect", lambda c, a: sockets.connect(c, a[0], a[1], a[2])),
        Trap("execve", lambda c, a: groups.execute(c, AT_FDCWD, a[0], 0), group=programs),
        Trap("execveat", lambda c, a: groups.execute(c, a[0], a[1], a[4]), group=programs),
        Trap("socket", lambda c, a: groups.new_socket(c, a[0]), group=Group.SOCKETS),
        _clone(Group.PROCESSES not in without),
        *_gated(Group.PROCESSES, "fork", "vfork"),
        *_gated(Group.TRACING, "ptrace", "process_vm_readv", "process_vm_writev", "pidfd_getfd", "kcmp"),
        _never_with("unshare", 0, *NEW_NAMESPACE, CLONE_NEWTIME),
        _never_with("seccomp", 1, FLAG_NEW_LISTENER),  # once ours is closed, a newer one could continue our traps
        *(Trap(name, lambda c, a: groups.never(c)) for name in NEVER),
    ]


@functools.cache
def handlers(without: frozenset[Group]) -> dict[str, Handler]:
    return {trap.name: trap.handler for trap in table(True, without)}
