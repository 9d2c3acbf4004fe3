"""The numbers of the system calls that we make without libc, and of those that libseccomp 2.5 cannot name."""

import os
import sys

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

BY_MACHINE = {
    machine: {name: row[column] for name, row in _OLDER_CALLS.items()} | _NEWER_CALLS
    for column, machine in enumerate(("x86_64", "aarch64"))
}
SUPPORTED = os.uname().machine in BY_MACHINE and sys.maxsize > 2**32
# Elsewhere the modules must still load, so that the daemon can say why it does not start.
NAME = os.uname().machine if SUPPORTED else "x86_64"
NUMBERS = BY_MACHINE[NAME]
