"""New files that a program can do without, but fails if it is refused. Its calls succeed, and the host gets nothing.

Each is in the log as a denial. Since nothing is done, it is safe to go by what a process calls itself.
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

_MOST_MISSING = 5  # folders on the way, which were left out too


class Kind(NamedTuple):
    names: re.Pattern[bytes]  # what a path must have as it is spelt, which spares all others the look
    leaves_out: Callable[[TrappedCall, bytes, Subject], bool]
    sink: Callable[[TrappedCall], int]


_KINDS = (
    Kind(re.compile(large_files.NAMES), large_files.leaves_out, large_files.sink),
    Kind(re.compile(hook_setup.NAMES), hook_setup.leaves_out, lambda _: files.in_memory()),
)


def _absent(call: TrappedCall, at: At) -> bytes | None:
    """Where on the host it would lie, if nothing is there."""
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
            except OSError:  # the handler meets the same, and answers as the kernel does
                return None
            if path and kind.leaves_out(call, path, subject):
                return kind
    return None


def passes(call: TrappedCall, at: At, subject: Subject = Subject.NEW) -> bool:
    """For making it, and for changing it afterwards."""
    return _kind(call, at, subject) is not None


def sink(call: TrappedCall, at: At, flags: int) -> Inject | None:
    kind = _kind(call, at, Subject.NEW)
    return Inject(call.own(kind.sink(call)), flags) if kind else None
