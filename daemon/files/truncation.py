"""Keeps a program that has Landlock and no broker from truncating files, where Landlock cannot (Linux 6.1)."""

import functools

from intentcage.kernel import landlock, seccomp


@functools.cache
def prepare() -> bytes:
    """The filter, if one is needed. A job calls this early, since its caller may be unable to read our modules."""
    if landlock.abi() >= landlock.ABI_TRUNCATE:
        return b""
    from intentcage.broker import filters

    return filters.truncation_filter()


def deny() -> None:
    if program := prepare():
        seccomp.load(program)
