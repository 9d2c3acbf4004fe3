"""Every number that depends on the processor, in one table with a column for each.

All else in `kernel/` is the same on both: they are little-endian and LP64, have the generic ioctl numbers, and give
clone(2) its flags first. The O_ flags that differ come from the os module.
"""

import os
import sys
from collections.abc import Mapping
from typing import NamedTuple


class Registers(NamedTuple):
    """Positions in the words of NT_PRSTATUS, ptrace(2)."""

    words: int
    arguments: tuple[int, ...]
    number: int
    result: int
    instruction: int
    stack: int
    neutral: Mapping[int, int]  # values that keep what the thread was doing from acting on a call of ours
    vector_sets: tuple[int, ...]  # register sets of which a system call discards a part
    interrupted: int | None  # has the call that a signal has cut short, if a tracer can still have that restarted


class Machine(NamedTuple):
    audit: int  # AUDIT_ARCH_*, by which seccomp knows it
    numbers: Mapping[str, int]  # the calls that we make without libc, and those that libseccomp 2.5 cannot name
    successors: Mapping[str, str]  # for an old call that it lacks, the one that libc makes
    o_largefile: int  # libc defines it as 0 on a 64-bit machine
    stat_size: int  # of the kernel's struct stat
    syscall_instruction: bytes
    instruction_alignment: int
    registers: Registers


_OLDER_CALLS = {  # x86_64, aarch64
    "close": (3, 57),
    "fstat": (5, 80),
    "chdir": (80, 49),
    "ptrace": (101, 117),
    "setgroups": (116, 159),
    "setresuid": (117, 147),
    "setresgid": (119, 149),
    "capset": (126, 91),
    "pivot_root": (155, 41),
    "openat": (257, 56),
    "utimensat": (280, 88),
    "dup3": (292, 24),
    "kcmp": (312, 272),
    "renameat2": (316, 276),
    "seccomp": (317, 277),
    "memfd_create": (319, 279),
    "statx": (332, 291),
}
_NEWER_CALLS = {  # since Linux 5.1 a new call has one number everywhere
    "pidfd_send_signal": 424,
    "open_tree": 428,
    "move_mount": 429,
    "fsopen": 430,
    "fsconfig": 431,
    "fsmount": 432,
    "pidfd_open": 434,
    "close_range": 436,
    "openat2": 437,
    "pidfd_getfd": 438,
    "faccessat2": 439,
    "mount_setattr": 442,
    "landlock_create_ruleset": 444,
    "landlock_add_rule": 445,
    "landlock_restrict_self": 446,
    "futex_waitv": 449,
    "cachestat": 451,
    "fchmodat2": 452,
    "map_shadow_stack": 453,
    "futex_wake": 454,
    "futex_wait": 455,
    "futex_requeue": 456,
    "mseal": 462,
}

MACHINES = {
    "x86_64": Machine(
        audit=0xC000003E,
        numbers={name: row[0] for name, row in _OLDER_CALLS.items()} | _NEWER_CALLS,
        successors={},
        o_largefile=0o100000,
        stat_size=144,
        syscall_instruction=b"\x0f\x05",
        instruction_alignment=1,
        registers=Registers(
            words=27,
            arguments=(14, 13, 12, 7, 9, 8),  # rdi, rsi, rdx, r10, r8, r9
            number=10,  # rax
            result=10,  # rax
            instruction=16,  # rip
            stack=19,  # rsp
            neutral={15: -1},  # orig_rax, or the kernel would restart the interrupted call in place of ours
            vector_sets=(),
            interrupted=15,  # orig_rax
        ),
    ),
    "aarch64": Machine(
        audit=0xC00000B7,
        numbers={name: row[1] for name, row in _OLDER_CALLS.items()} | _NEWER_CALLS,
        successors={
            "access": "faccessat",
            "chmod": "fchmodat",
            "chown": "fchownat",
            "dup2": "dup3",
            "epoll_wait": "epoll_pwait",
            "lstat": "newfstatat",
            "mkdir": "mkdirat",
            "open": "openat",
            "poll": "ppoll",
            "readlink": "readlinkat",
            "rename": "renameat",
            "rmdir": "unlinkat",
            "select": "pselect6",
            "stat": "newfstatat",
            "symlink": "symlinkat",
            "unlink": "unlinkat",
        },
        o_largefile=0o400000,
        stat_size=128,
        syscall_instruction=b"\x01\x00\x00\xd4",  # svc #0
        instruction_alignment=4,
        # NT_ARM_SYSTEM_CALL needs no change: the kernel has rewound and forgotten an interrupted call before the thread
        # stops. It shows a false x7 only in a system call stop, and registers are neither saved nor restored in one.
        registers=Registers(
            words=34,
            arguments=(0, 1, 2, 3, 4, 5),
            number=8,
            result=0,
            instruction=32,  # pc
            stack=31,  # sp
            neutral={33: 0},  # pstate: after an indirect branch, its BTYPE makes all but a landing pad fault
            vector_sets=(0x405, 0x40B),  # NT_ARM_SVE, NT_ARM_SSVE
            interrupted=None,
        ),
    ),
}

MACHINE = " and ".join(MACHINES)
SUPPORTED = os.uname().machine in MACHINES and sys.maxsize > 2**32
# Elsewhere the modules must still load, so that the daemon can say why it does not start.
NAME = os.uname().machine if SUPPORTED else "x86_64"
NATIVE = MACHINES[NAME]
NUMBERS = NATIVE.numbers
O_LARGEFILE = NATIVE.o_largefile
