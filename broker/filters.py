"""Compiles the seccomp filters from the tables in `traps` and `allowed`.

libseccomp cannot say "allow a call, except with these arguments", so a command has two filters: the exceptions, and
the table. The kernel takes the stricter answer. A call of another ABI (i386, x32, 32-bit Arm) gives ENOSYS in both.
"""

import errno
import fcntl
import functools
import os
import socket
from collections.abc import Iterator
from typing import NamedTuple

import pyseccomp

from intentcage.broker import allowed, traps
from intentcage.broker.traps import Bits
from intentcage.kernel import arch, calls, inodes
from intentcage.kernel.inodes import INODE_IOCTLS, memfd_create
from intentcage.kernel.namespaces import CLONE_THREAD
from intentcage.kernel.network.sockets import SOCKET_TYPE_MASK
from intentcage.kernel.terminals import INPUT_IOCTLS
from intentcage.policy.rules import Group

_INT = 0xFFFFFFFF  # the kernel ignores the high half of an int argument, so a filter must too
_DOMAINS = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK)
_BINARY_TREE = 2
_UNKNOWN = -1  # __NR_SCMP_ERROR. A call that libseccomp knows from another machine has a lower number


class Filter(NamedTuple):
    program: bytes
    trapped: dict[int, str]
    possible: frozenset[str]  # the calls that can succeed with no lease on a group
    tests: dict[int, tuple[Bits, ...]]  # the `when` of each trapped call


def number(name: str, machine: str = calls.NAME) -> int | None:
    """None for a call that this machine lacks, as aarch64 lacks open and fork."""
    column = arch.MACHINES[machine]
    found = column.numbers.get(name) or int(pyseccomp.resolve_syscall(column.audit, name))
    if found == _UNKNOWN:
        raise LookupError(f"libseccomp does not know the system call {name}")
    return found if found >= 0 else None


def _calls(group: allowed.Allowed, machine: str) -> set[str]:
    return {arch.MACHINES[machine].successors.get(name, name) for name in group.calls.split()}


class _Rules:
    def __init__(self, default: int, machine: str) -> None:
        self._machine = machine
        self._rules = pyseccomp.SyscallFilter(default)
        self._rules.set_attr(pyseccomp.Attr.ACT_BADARCH, pyseccomp.ERRNO(errno.ENOSYS))
        self._rules.set_attr(pyseccomp.Attr.CTL_OPTIMIZE, _BINARY_TREE)
        if machine != calls.NAME:
            self._rules.add_arch(arch.MACHINES[machine].audit)
            self._rules.remove_arch(arch.NATIVE.audit)

    def add(self, action: int, name: str, *tests: "Bits | pyseccomp.Arg") -> None:
        if (found := number(name, self._machine)) is None:
            return
        # libseccomp takes any number for its own machine, but for another only a name that it knows.
        if self._machine != calls.NAME and (found := pyseccomp.resolve_syscall(arch.NATIVE.audit, name)) == _UNKNOWN:
            return
        arguments = [
            pyseccomp.Arg(test.argument, pyseccomp.MASKED_EQ, test.mask, test.value) if isinstance(test, Bits) else test
            for test in tests
        ]
        self._rules.add_rule(action, found, *arguments)

    def export(self) -> bytes:
        with open(memfd_create(b"filter"), "w+b") as file:
            self._rules.export_bpf(file)
            file.seek(0)
            return file.read()


@functools.cache
def command_filter(
    reads: bool,
    without: frozenset[Group],
    strict: bool,
    machine: str = calls.NAME,
    *,
    wasm: bool = False,
    users: bool = False,
) -> Filter:
    rules = _Rules(pyseccomp.ERRNO(errno.ENOSYS), machine)
    table = [
        trap for trap in traps.table(reads, without, users=users) if trap.name != "fchmodat2" or inodes.has_fchmodat2()
    ]
    plain = {name for group in allowed.FLOOR.values() for name in _calls(group, machine)}
    if strict:
        few = _calls(allowed.STRICT, machine) | (_calls(allowed.WASM, machine) if wasm else set())
        plain &= few
        # What cannot succeed stays trapped, so that the log shows the attempt.
        table = [trap for trap in table if trap.name in (*few, *traps.NEVER, "execve", "execveat") or trap.group]
    trapped = {}
    tests = {}
    for trap in table:
        if (found := number(trap.name, machine)) is None:
            continue
        if trap.group and trap.group not in without:
            plain.add(trap.name)
            continue
        trapped[found] = trap.name
        tests[found] = trap.when
        if not trap.when:
            rules.add(pyseccomp.NOTIFY, trap.name)
        for test in trap.when:
            rules.add(pyseccomp.NOTIFY, trap.name, test)
        for test in trap.unless:
            rules.add(pyseccomp.ALLOW, trap.name, test)
    plain = {name for name in plain if number(name, machine) not in (None, *trapped)}
    for name in sorted(plain):
        rules.add(pyseccomp.ALLOW, name)
    closed = {*traps.NEVER, *(trap.name for trap in traps.table(False, without) if trap.group in without)}
    return Filter(rules.export(), trapped, frozenset(plain.union(trapped.values()) - closed), tests)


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
def exceptions_filter(landlock_guards_sockets: bool, machine: str = calls.NAME) -> bytes:
    rules = _Rules(pyseccomp.ALLOW, machine)
    for code, name, tests in _exceptions(landlock_guards_sockets):
        rules.add(pyseccomp.ERRNO(code), name, *tests)
    for name in ("socket", "socketpair"):
        rules.add(pyseccomp.ERRNO(errno.EAFNOSUPPORT), name, pyseccomp.Arg(0, pyseccomp.GT, max(_DOMAINS)))
    not_route = pyseccomp.Arg(0, pyseccomp.EQ, socket.AF_NETLINK), pyseccomp.Arg(2, pyseccomp.NE, socket.NETLINK_ROUTE)
    rules.add(pyseccomp.ERRNO(errno.EPROTONOSUPPORT), "socket", *not_route)
    return rules.export()


@functools.cache
def own_filter(calls: allowed.Allowed, machine: str = calls.NAME) -> bytes:
    """For a broker or a relay."""
    rules = _Rules(pyseccomp.ERRNO(errno.ENOSYS), machine)
    names = _calls(calls, machine)
    if calls == allowed.RELAY:
        # It shares the host's abstract Unix sockets, which may trust its id: without root that is the user's.
        names -= {"socket", "socketpair"}
        for domain in (socket.AF_INET, socket.AF_INET6):
            rules.add(pyseccomp.ALLOW, "socket", Bits(0, _INT, domain))
        rules.add(pyseccomp.ALLOW, "socketpair", Bits(1, SOCKET_TYPE_MASK, socket.SOCK_STREAM))
    if calls == allowed.BROKER:
        rules.add(pyseccomp.ALLOW, "prlimit64", Bits(1, _INT, traps.RLIMIT_LOCKS))
    for name in sorted(names):
        rules.add(pyseccomp.ALLOW, name)
    rules.add(pyseccomp.ALLOW, "clone", Bits(0, CLONE_THREAD, CLONE_THREAD))
    return rules.export()


@functools.cache
def truncation_filter(machine: str = calls.NAME) -> bytes:
    """For a program under Landlock with no broker. It denies what Landlock lets through before its ABI 3."""
    rules = _Rules(pyseccomp.ALLOW, machine)
    rules.add(pyseccomp.ERRNO(errno.EACCES), "truncate")
    for name, flags in (("open", 1), ("openat", 2)):
        for mode in (os.O_RDONLY, os.O_ACCMODE):  # the last neither reads nor writes, so Landlock asks for no right
            rules.add(pyseccomp.ERRNO(errno.EACCES), name, Bits(flags, os.O_ACCMODE | os.O_TRUNC, mode | os.O_TRUNC))
    for name in ("openat2", "io_uring_setup"):  # their flags are in memory
        rules.add(pyseccomp.ERRNO(errno.ENOSYS), name)
    return rules.export()
