"""landlock(7): a process gives up rights to the file tree, for itself and its children."""

import os
import struct
from collections.abc import Iterable

from intentcage.kernel.libc import syscall

EXECUTE = 1 << 0
WRITE_FILE = 1 << 1
READ_FILE = 1 << 2
READ_DIR = 1 << 3
READING = EXECUTE | READ_FILE | READ_DIR

ABI_REFER = 2
ABI_TRUNCATE = 3
ABI_RESOLVE_UNIX = 9

_RIGHTS_UP_TO_REFER = (1 << 14) - 1
_TRUNCATE = 1 << 14
_RESOLVE_UNIX = 1 << 16
_MAKE_DEVICES = 1 << 6 | 1 << 11
_CREATE_RULESET_VERSION = 1
_RULE_PATH_BENEATH = 1


def abi() -> int:
    return syscall("landlock_create_ruleset", None, 0, _CREATE_RULESET_VERSION)


def all_but_devices() -> int:
    """Every right in a folder, but for making device nodes."""
    return _RIGHTS_UP_TO_REFER & ~_MAKE_DEVICES | (_TRUNCATE if abi() >= ABI_TRUNCATE else 0)


def ruleset(allowed: Iterable[tuple[bytes, int]], *, unix_sockets: bool) -> int:
    """A ruleset that denies all but the given rights beneath the given folders.

    With `unix_sockets` it also denies reaching a named socket that was made outside the domain.
    Before ABI_TRUNCATE it does not deny truncate(2), nor O_TRUNC on an open that only reads. The caller must.
    """
    handled = _RIGHTS_UP_TO_REFER | (_TRUNCATE if abi() >= ABI_TRUNCATE else 0) | (_RESOLVE_UNIX if unix_sockets else 0)
    rules = syscall("landlock_create_ruleset", struct.pack("Q", handled), 8, 0)
    for path, rights in allowed:
        folder = os.open(path, os.O_PATH)
        try:
            allow(rules, folder, rights)
        finally:
            os.close(folder)
    return rules


def allow(rules: int, folder: int, rights: int) -> None:
    """For the processes that are restricted from now on."""
    syscall("landlock_add_rule", rules, _RULE_PATH_BENEATH, struct.pack("=Qi", rights, folder), 0)


def restrict_self(rules: int) -> None:
    syscall("landlock_restrict_self", rules, 0)
