"""Fakes the creation of files that a program does not need, but whose refusal would make it fail.

The calls succeed, nothing reaches the host, and each is logged as a denial. Since nothing is changed, it is safe to
trust the process name.
"""

import os
import re
from collections.abc import Callable
from typing import NamedTuple

from intentcage.broker import permit, resolve
from intentcage.broker.call import At, Inject, TrappedCall
from intentcage.broker.guards import files
from intentcage.broker.guards.git import hook_setup, large_files
from intentcage.policy.leases import Subject

_MOST_MISSING = 5  # limit on missing parent folders, whose creation was faked too


class Kind(NamedTuple):
    names: re.Pattern[bytes]  # a cheap filter on the unresolved path, so that other paths skip the lookup
    leaves_out: Callable[[TrappedCall, bytes, Subject], bool]
    sink: Callable[[TrappedCall], int]


_KINDS = (
    Kind(re.compile(large_files.NAMES), large_files.leaves_out, large_files.sink),
    Kind(re.compile(hook_setup.NAMES), hook_setup.leaves_out, lambda _: files.in_memory()),
)


def _absent(call: TrappedCall, at: At) -> bytes | None:
    """The resolved host path, or None if something exists there or it is in the sandbox's private folders."""
    head, tail = os.path.split(at.path.rstrip(b"/"))
    for _ in range(_MOST_MISSING):
        try:
            folder = resolve.find(call, At(at.folder, head or b"."))
        except FileNotFoundError:
            head, name = os.path.split(head)
            tail = name + b"/" + tail
        else:
            path = os.path.normpath(os.path.join(folder.path, tail))
            return None if permit.is_private(call, folder) or files.status_of(call.command.root, path) else path
    return None


def _kind(call: TrappedCall, at: At, subject: Subject) -> Kind | None:
    for kind in _KINDS:
        if kind.names.search(at.path):
            try:
                path = _absent(call, at)
            except OSError:  # the handler hits the same error, and returns the kernel's errno
                return None
            if path and kind.leaves_out(call, path, subject):
                return kind
    return None


def passes(call: TrappedCall, at: At, subject: Subject = Subject.NEW) -> bool:
    """Whether to fake success for creating this path, or for changing it afterwards."""
    return _kind(call, at, subject) is not None


def sink(call: TrappedCall, at: At, flags: int) -> Inject | None:
    kind = _kind(call, at, Subject.NEW)
    return Inject(call.own(kind.sink(call)), flags) if kind else None
