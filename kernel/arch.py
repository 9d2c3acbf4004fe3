"""Every number that depends on the processor, in one table."""

import os

MACHINE = "x86_64"
SUPPORTED = os.uname().machine == MACHINE

# The calls that we make without libc, and those that libseccomp 2.5 cannot name.
NUMBERS = {
    "close": 3,
    "chdir": 80,
    "ptrace": 101,
    "setgroups": 116,
    "setresuid": 117,
    "setresgid": 119,
    "capset": 126,
    "pivot_root": 155,
    "openat": 257,
    "utimensat": 280,
    "dup3": 292,
    "kcmp": 312,
    "renameat2": 316,
    "seccomp": 317,
    "statx": 332,
    "open_tree": 428,
    "move_mount": 429,
    "fsopen": 430,
    "fsconfig": 431,
    "fsmount": 432,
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

O_LARGEFILE = 0o100000  # libc defines it as 0 on a 64-bit machine

# Positions in struct user_regs_struct, ptrace(2).
REGISTER_COUNT = 27
REGISTER_ARGUMENTS = (14, 13, 12, 7, 9, 8)  # rdi, rsi, rdx, r10, r8, r9
REGISTER_NUMBER = 10  # rax
REGISTER_RESULT = 10  # rax
REGISTER_INTERRUPTED_CALL = 15  # orig_rax
REGISTER_INSTRUCTION = 16  # rip
REGISTER_STACK = 19  # rsp
SYSCALL_INSTRUCTION = b"\x0f\x05"
