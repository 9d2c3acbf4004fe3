"""The calls that rules can take out of the floor and lease back, and those that nothing allows."""

import errno
import os
import socket
from typing import NoReturn

from intentcage.broker import guarding, permit, resolve
from intentcage.broker.call import CONTINUE, Answer, At, TrappedCall, as_int
from intentcage.broker.handlers.metadata import by_path
from intentcage.broker.resolve import Pinned
from intentcage.broker.state import LiveLease
from intentcage.broker.tracer.messages import Debugs
from intentcage.kernel import following
from intentcage.kernel.libc import AT_EMPTY_PATH, AT_FDCWD, AT_SYMLINK_NOFOLLOW, error
from intentcage.policy import hints
from intentcage.policy.decide import FLOOR_DENIES, leased, longest
from intentcage.policy.leases import Subject
from intentcage.policy.rules import Access, Group


def never(call: TrappedCall) -> NoReturn:
    reason = "the floor never allows it"
    if call.syscall in ("clone", "unshare"):
        reason += ". A program must do without a sandbox of its own here, as Chromium does with --no-sandbox"
    permit.refuse(call, Access.CALL, call.syscall.encode(), reason, errno.EPERM)


def gate(call: TrappedCall, group: Group, *, minor: bool = False) -> Answer:
    """The verdict rests on the call's number alone, and with a lease it is as safe as in the default floor."""
    permit.require_right(call, Access.CALL, group.value.encode(), lambda rights: group in rights.calls, minor)
    return CONTINUE


def new_socket(call: TrappedCall, domain: int) -> Answer:
    # libc tries a Unix socket for every look-up of a user, and does without.
    return gate(call, Group.SOCKETS, minor=as_int(domain) == socket.AF_UNIX)


def execute(call: TrappedCall, folder: int, address: int, flags: int) -> Answer:
    """A guard rail, not a wall: the kernel reads the path again after we have let the call continue."""
    if call.command.is_starting():
        return CONTINUE
    found = by_path(call, call.at(folder, address), flags & (AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW))
    if not permit.is_private(call, found) and found.stat.st_dev not in call.sandbox.setup.own_devices:
        guarding.recognise(call, found.path, found.fd)
        permit.require(call, Access.READ, found.path, Subject.FILE)  # a program can read itself
    if Group.PROGRAMS in call.sandbox.floor.without:
        lease = longest(lease for lease in call.command.granting() if _may_run(call, lease, found))
        if lease is None:
            spelt = os.path.normpath(os.path.join(b"/", call.at(folder, address).path))
            permit.record(
                call, Access.EXEC, found.path, FLOOR_DENIES, lambda p: hints.for_program(p, found.path, spelt)
            )
            raise error(errno.EACCES)
        permit.record(call, Access.EXEC, found.path, leased(lease))
    return CONTINUE


def _may_run(call: TrappedCall, lease: LiveLease, program: Pinned) -> bool:
    if Group.PROGRAMS in lease.rights.calls or lease.names(Access.EXEC, program.path):
        return True
    # A rule names a program as people do, and /bin/sh or /usr/bin/python3 is a link.
    for pattern in lease.rights.exec:
        try:
            if os.path.samestat(resolve.find(call, At(AT_FDCWD, pattern.prefix)).stat, program.stat):
                return True
        except OSError:
            continue
    return False


def trace(call: TrappedCall, request: int, thread: int) -> Answer:
    """`thread` is as the sandbox numbers it."""
    if Group.TRACING in call.sandbox.floor.without:
        gate(call, Group.TRACING)
    if call.sandbox.tracer and request in (following.TRACEME, following.ATTACH, following.SEIZE):
        call.sandbox.tracer.tell(Debugs(int(call.status(b"NSpid")[-1]) if request == following.TRACEME else thread))
    return CONTINUE
