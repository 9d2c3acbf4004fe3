"""Discards the objects that Git LFS's clean filter stores when git only compares files. Nothing needs those copies."""

import contextlib
import os
import re

from intentcage.broker import permit
from intentcage.broker.call import TrappedCall
from intentcage.broker.guards.git import repositories
from intentcage.kernel import processes
from intentcage.kernel.files import pin_beneath, read_small
from intentcage.policy.leases import Subject
from intentcage.policy.rules import Access

NAMES = rb"/lfs\b"

_STORED = re.compile(rb"(?s)(.*)/lfs(?:/tmp(?:/[^/]+)?|/objects(?:/[0-9a-f]+){0,3})?")
# git subcommands that never write the filter's output to the repository.
_COMPARING = re.compile(
    rb"[^\0]*\0(?:(?:-C|-c|--git-dir|--work-tree|--namespace)\0[^\0]*\0|-[^\0]*\0)*+"
    rb"(?:status|diff|diff-files|diff-index|ls-files|describe)\0"
)
_MOST_BETWEEN = 2  # git starts a filter through a shell


def _is_the_filter_of_a_comparison(thread: int) -> bool:
    with contextlib.suppress(OSError, IndexError):
        if read_small(b"/proc/%d/comm" % thread) == b"git-lfs\n":
            for _ in range(_MOST_BETWEEN + 1):
                thread = int(processes.stat_fields(thread)[1])
                if read_small(b"/proc/%d/comm" % thread) == b"git\n":
                    return _COMPARING.match(read_small(b"/proc/%d/cmdline" % thread)) is not None
    return False


def leaves_out(call: TrappedCall, path: bytes, subject: Subject) -> bool:
    stored = _STORED.fullmatch(path)
    if not stored or not repositories.is_git_folder(call, stored[1]) or not _is_the_filter_of_a_comparison(call.thread):
        return False
    decision = permit.judge(call, Access.WRITE, path, subject)
    if not decision.allowed:
        permit.record(call, Access.WRITE, path, decision, minor=True)
    return not decision.allowed


def sink(call: TrappedCall) -> int:
    """Opens /dev/null, which unlike a memfd uses no memory however large the file."""
    null = call.own(pin_beneath(call.command.root, b"dev/null"))
    return os.open(b"%d" % null, os.O_RDWR, dir_fd=call.sandbox.own_fds)
