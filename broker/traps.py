"""The table of trapped calls. The filter is generated from it, so the two cannot disagree.

It is plain data. `handlers/dispatch.py` says who answers each call.
"""

import os
import socket
from typing import NamedTuple

from intentcage.kernel.files import O_TMPFILE_BIT
from intentcage.kernel.following import ATTACH, SEIZE, TRACEME
from intentcage.kernel.namespaces import CLONE_NEWTIME, CLONE_THREAD, NEW_NAMESPACE
from intentcage.kernel.seccomp import FLAG_NEW_LISTENER
from intentcage.policy.rules import Group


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

COPY_NUMBER = 1023
"""The one descriptor whose `fstat` is trapped: see guards/served.py. It is the last under the usual limit."""

RLIMIT_LOCKS = 10
_OF_USERS = """
    getuid geteuid getgid getegid getresuid getresgid getgroups setuid setgid setreuid setregid setresuid setresgid
    setgroups stat lstat fstat newfstatat statx
""".split()  # noqa: SIM905

FORKING = "fork", "vfork"
TRACING = "process_vm_readv", "process_vm_writev", "pidfd_getfd", "kcmp"

_ALWAYS = """
    openat2 creat mkdir mkdirat mknod mknodat symlink symlinkat link linkat unlink unlinkat rmdir
    rename renameat renameat2 truncate chmod fchmod fchmodat fchmodat2 chown lchown fchown fchownat
    utime utimes futimesat utimensat setxattr lsetxattr fsetxattr removexattr lremovexattr fremovexattr
    inotify_add_watch bind connect
""".split()  # noqa: SIM905


def _open(name: str, flags: int, reads: bool) -> Trap:
    """O_PATH opens and listings of folders are never trapped: they read no file, and the first cannot be injected."""
    changing = tuple(Bits(flags, os.O_PATH | bit, bit) for bit in _CHANGING)
    pinning = Bits(flags, os.O_PATH, os.O_PATH)
    if not reads:
        return Trap(name, changing, (pinning, Bits(flags, sum(_CHANGING), 0)))
    reading = Bits(flags, os.O_PATH | os.O_DIRECTORY, 0)
    listing = Bits(flags, sum(_CHANGING) | os.O_DIRECTORY, os.O_DIRECTORY)
    return Trap(name, (*changing, reading), (pinning, listing))


def _with_any_bit(name: str, argument: int, *bits: int) -> Trap:
    return Trap(name, tuple(Bits(argument, bit, bit) for bit in bits), (Bits(argument, sum(bits), 0),))


def _ending_with(name: str, argument: int, value: int) -> Trap:
    """Only the low bits are tested, which keeps the filter short. The handler looks at the rest."""
    bits = [1 << bit for bit in range(COPY_NUMBER.bit_length())]
    return Trap(name, (Bits(argument, sum(bits), value),), tuple(Bits(argument, bit, bit & ~value) for bit in bits))


def _statuses(users: bool) -> list[Trap]:
    if users:
        return [*map(Trap, _OF_USERS), _ending_with("getsockopt", 2, socket.SO_PEERCRED)]
    return [_ending_with(name, 0, COPY_NUMBER) for name in ("fstat", "newfstatat")]


def _clone(processes: bool) -> Trap:
    namespace = _with_any_bit("clone", 0, *NEW_NAMESPACE)
    if processes:
        return namespace
    thread = Bits(0, sum(NEW_NAMESPACE) | CLONE_THREAD, CLONE_THREAD)
    return Trap("clone", (*namespace.when, Bits(0, CLONE_THREAD, 0)), (thread,))


def _ptrace(tracing: bool) -> Trap:
    """The broker must let go of a process before a debugger can have it."""
    if not tracing:
        return Trap("ptrace", group=Group.TRACING)
    attaching = TRACEME, ATTACH, SEIZE
    others = [request for request in (*range(40), *range(0x4200, 0x4220)) if request not in attaching]
    when, unless = (tuple(Bits(0, 2**64 - 1, request) for request in some) for some in (attaching, others))
    return Trap("ptrace", when, unless)


def table(reads: bool, without: frozenset[Group], *, users: bool = False) -> list[Trap]:
    """`reads`: the broker decides what may be read. `users`: it shows root's other users."""
    programs = None if reads else Group.PROGRAMS
    return [
        _open("open", 1, reads),
        _open("openat", 2, reads),
        *map(Trap, _ALWAYS),
        _with_any_bit("access", 1, os.W_OK),
        _with_any_bit("faccessat", 2, os.W_OK),
        _with_any_bit("faccessat2", 2, os.W_OK),
        *_statuses(users),
        Trap("execve", group=programs),
        Trap("execveat", group=programs),
        Trap("socket", group=Group.SOCKETS),
        _clone(Group.PROCESSES not in without),
        *(Trap(name, group=Group.PROCESSES) for name in FORKING),
        _ptrace(Group.TRACING not in without),
        *(Trap(name, group=Group.TRACING) for name in TRACING),
        _with_any_bit("unshare", 0, *NEW_NAMESPACE, CLONE_NEWTIME),
        _with_any_bit("seccomp", 1, FLAG_NEW_LISTENER),  # once ours is closed, a newer one could continue our traps
        *map(Trap, NEVER),
    ]
