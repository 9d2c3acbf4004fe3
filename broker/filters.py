"""Compiles the seccomp filters from the tables in `traps` and `allowed`.

libseccomp cannot say "allow a call, except with these arguments", so a command has two filters: the exceptions, and
the table. The kernel takes the stricter answer. A call of another ABI (i386, x32) gives ENOSYS in both.
"""

import errno
import fcntl
import functools
import os
import socket
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyseccomp

from intentcage.broker import allowed, traps
from intentcage.broker.traps import Bits
from intentcage.kernel.arch import NUMBERS
from intentcage.kernel.files import INODE_IOCTLS
from intentcage.kernel.namespaces import CLONE_THREAD
from intentcage.kernel.sockets import SOCKET_TYPE_MASK
from intentcage.kernel.terminals import INPUT_IOCTLS
from intentcage.policy.rules import Group

_INT = 0xFFFFFFFF  # the kernel ignores the high half of an int argument, so a filter must too
_DOMAINS = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK)
_BINARY_TREE = 2


class Filter(NamedTuple):
    program: bytes
    trapped: dict[int, str]
    possible: frozenset[str]  # the calls that can succeed with no lease on a group


def number(name: str) -> int:
    found = NUMBERS.get(name) or int(pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, name))
    if found < 0:
        raise LookupError(f"libseccomp does not know the system call {name}")
    return found


def _new(default: int) -> Any:
    rules = pyseccomp.SyscallFilter(default)
    rules.set_attr(pyseccomp.Attr.ACT_BADARCH, pyseccomp.ERRNO(errno.ENOSYS))
    rules.set_attr(pyseccomp.Attr.CTL_OPTIMIZE, _BINARY_TREE)
    return rules


def _add(rules: Any, action: int, name: str, *tests: Bits) -> None:
    rules.add_rule(action, number(name), *(pyseccomp.Arg(n, pyseccomp.MASKED_EQ, *bits) for n, *bits in tests))


def _export(rules: Any) -> bytes:
    with open(os.memfd_create("filter"), "w+b") as file:
        rules.export_bpf(file)
        file.seek(0)
        return file.read()


@functools.cache
def command_filter(reads: bool, without: frozenset[Group], strict: bool) -> Filter:
    rules = _new(pyseccomp.ERRNO(errno.ENOSYS))
    table = traps.table(reads, without)
    plain = {name for group in allowed.FLOOR.values() for name in group.calls.split()}
    if strict:
        few = set(allowed.STRICT.calls.split())
        plain &= few
        # What cannot succeed stays trapped, so that the log shows the attempt.
        table = [trap for trap in table if trap.name in (*few, *traps.NEVER, "execve", "execveat") or trap.group]
    trapped = {}
    for trap in table:
        if trap.group and trap.group not in without:
            plain.add(trap.name)
            continue
        trapped[number(trap.name)] = trap.name
        if not trap.when:
            _add(rules, pyseccomp.NOTIFY, trap.name)
        for test in trap.when:
            _add(rules, pyseccomp.NOTIFY, trap.name, test)
        for test in trap.unless:
            _add(rules, pyseccomp.ALLOW, trap.name, test)
    for name in sorted(plain):
        _add(rules, pyseccomp.ALLOW, name)
    closed = {*traps.NEVER, *(trap.name for trap in traps.table(False, without) if trap.group in without)}
    return Filter(_export(rules), trapped, frozenset(plain.union(trapped.values()) - closed))


def _exceptions(landlock_guards_sockets: bool) -> Iterator[tuple[int, str, tuple[Bits, ...]]]:
    for request in (*INPUT_IOCTLS.values(), *INODE_IOCTLS.values()):
        yield errno.EPERM, "ioctl", (Bits(1, _INT, request),)
    # A file lease makes the next open of that file wait, also one by the host or by another sandbox's broker.
    yield errno.EINVAL, "fcntl", (Bits(1, _INT, fcntl.F_SETLEASE),)
    # PID 1 has the command's uid, and every later command inherits its limits.
    yield errno.EPERM, "prlimit64", (Bits(0, _INT, 1),)
    for name in ("socket", "socketpair"):
        # Other families are not all kept apart by a network namespace (AF_VSOCK), or are rarely used kernel code.
        for domain in set(range(max(_DOMAINS))).difference(_DOMAINS):
            yield errno.EAFNOSUPPORT, name, (Bits(0, _INT, domain),)
        if not landlock_guards_sockets:
            # Only a datagram socket takes an address in sendmsg, where it could name a socket of the host's.
            for kind in (socket.SOCK_DGRAM, socket.SOCK_RAW):
                yield errno.EACCES, name, (Bits(0, _INT, socket.AF_UNIX), Bits(1, SOCKET_TYPE_MASK, kind))


@functools.cache
def exceptions_filter(landlock_guards_sockets: bool) -> bytes:
    rules = _new(pyseccomp.ALLOW)
    for code, name, tests in _exceptions(landlock_guards_sockets):
        _add(rules, pyseccomp.ERRNO(code), name, *tests)
    for name in ("socket", "socketpair"):
        rules.add_rule(pyseccomp.ERRNO(errno.EAFNOSUPPORT), name, pyseccomp.Arg(0, pyseccomp.GT, max(_DOMAINS)))
    not_route = pyseccomp.Arg(0, pyseccomp.EQ, socket.AF_NETLINK), pyseccomp.Arg(2, pyseccomp.NE, socket.NETLINK_ROUTE)
    rules.add_rule(pyseccomp.ERRNO(errno.EPROTONOSUPPORT), "socket", *not_route)
    return _export(rules)


@functools.cache
def own_filter(calls: allowed.Allowed) -> bytes:
    """For a broker or a relay."""
    rules = _new(pyseccomp.ERRNO(errno.ENOSYS))
    for name in calls.calls.split():
        _add(rules, pyseccomp.ALLOW, name)
    _add(rules, pyseccomp.ALLOW, "clone", Bits(0, CLONE_THREAD, CLONE_THREAD))
    return _export(rules)
