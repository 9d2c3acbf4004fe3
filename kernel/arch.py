"""Every number that depends on the processor, in one table with a column for each.

All else in `kernel/` is the same on both: they are little-endian and LP64, have the generic ioctl numbers, and give
clone(2) its flags first. The O_ flags that differ come from the os module.
"""

from collections.abc import Mapping
from typing import NamedTuple

from intentcage.kernel.calls import BY_MACHINE, NAME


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
    numbers: Mapping[str, int]
    successors: Mapping[str, str]  # for an old call that it lacks, the one that libc makes
    o_largefile: int  # libc defines it as 0 on a 64-bit machine
    stat_size: int  # of the kernel's struct stat
    owner_in_stat: int  # the offset of st_uid, which st_gid follows
    syscall_instruction: bytes
    instruction_alignment: int
    registers: Registers


MACHINES = {
    "x86_64": Machine(
        audit=0xC000003E,
        numbers=BY_MACHINE["x86_64"],
        successors={},
        o_largefile=0o100000,
        stat_size=144,
        owner_in_stat=28,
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
        numbers=BY_MACHINE["aarch64"],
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
        owner_in_stat=24,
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
NATIVE = MACHINES[NAME]
O_LARGEFILE = NATIVE.o_largefile
