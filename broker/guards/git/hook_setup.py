"""Fakes success when a package install sets up git hooks.

Nothing changes, and each difference is logged as a denial.
"""

import os
import re

from msgspec.structs import replace

from intentcage.broker import permit
from intentcage.broker.call import Inject, TrappedCall
from intentcage.broker.guards import files
from intentcage.broker.guards.git import drafts, repositories
from intentcage.broker.guards.git.state import git_state
from intentcage.broker.keeper_protocol import Change
from intentcage.broker.resolve import Entry
from intentcage.broker.state import LiveLease
from intentcage.policy.decide import forbidden
from intentcage.policy.git import config, logins
from intentcage.policy.leases import Subject
from intentcage.policy.rules import Access, Forbid

NAMES = rb"husky|hook|\.git/info"

_HOOKS = re.compile(rb"/(?:\.husky|\.git/hooks|\.vite-hooks)(?:/|\Z)")
_NOTE = re.compile(rb"/\.git/info(?:/lefthook\.checksum)?\Z")  # lefthook's record of the installed hooks
_LEFT_OUT = "the host would run it, so the install goes on without setting up its hooks"


def _install(call: TrappedCall) -> LiveLease | None:
    rules = call.sandbox.policy.rules.intents
    return next(
        (x for x in call.command.granting() if (rule := rules.get(x.rights.intent)) and rule.uses_indexes), None
    )


def _applies(call: TrappedCall, path: bytes, subject: Subject = Subject.FILE) -> tuple[LiveLease, list[Forbid]] | None:
    if not _HOOKS.search(path) or not (lease := _install(call)) or files.is_git(call):
        return None
    policy = call.sandbox.policy
    forbids = policy.forbidding(Access.WRITE, path, subject, call.made)
    if not forbids or policy.forbidding(Access.READ, path) or permit.judge(call, Access.WRITE, path, subject).allowed:
        return None
    return lease, [replace(forbid, about=_LEFT_OUT) for forbid in forbids]


def _passes_over_a_note(call: TrappedCall, path: bytes, subject: Subject) -> bool:
    if not _NOTE.search(path) or not _install(call):
        return False
    decision = permit.judge(call, Access.WRITE, path, subject)
    if not decision.allowed:
        permit.record(call, Access.WRITE, path, decision, minor=True)
    return not decision.allowed


def leaves_out(call: TrappedCall, path: bytes, subject: Subject) -> bool:
    """Whether to fake a call on a missing path.

    Entries of a faked folder are logged as minor: its denial covers them.
    """
    if not (found := _applies(call, path, subject)):
        return _passes_over_a_note(call, path, subject)
    minor = Subject.FOLDER not in subject and files.status_of(call.command.root, os.path.dirname(path)) is None
    permit.record_denial(call, Access.WRITE, path, subject, forbidden(found[1][0]), minor=minor)
    return True


def is_passed_over(call: TrappedCall, path: bytes) -> bool:
    """Whether to fake the unlink of a hook that is about to be rewritten, or a chmod to the mode that it has."""
    if found := _applies(call, path):
        permit.record(call, Access.WRITE, path, forbidden(found[1][0]), minor=True)
    return bool(found) or _passes_over_a_note(call, path, Subject.FILE)


def draft(call: TrappedCall, path: bytes, flags: int) -> Inject | None:
    """A throwaway draft for an existing hook. A denial is logged if the content written differs from the file's."""
    sandbox = call.sandbox
    if flags & (os.O_RDWR | os.O_APPEND) or len(git_state(sandbox).drafts) >= drafts.MOST_AT_ONCE:
        return None
    if not (found := _applies(call, path)):
        return Inject(call.own(files.in_memory()), flags) if _passes_over_a_note(call, path, Subject.FILE) else None
    lease, forbids = found
    present = files.content_at(call, path)
    return drafts.begin(call, path, flags, forbids, lambda content: content == present, lease)


def _settings(call: TrappedCall, path: bytes) -> list[tuple[bytes, bytes | None]]:
    return [(each.key, each.value) for each in config.readable(logins.hidden(files.text_at(call, path))) if each.name]


def drops_config(call: TrappedCall, old: Entry, new: Entry) -> bool:
    """Discards a new config that differs only in core.hooksPath. Returns whether it did."""
    guard = call.sandbox.policy.git_guard
    if not guard or not _install(call) or repositories.is_lifted(call, new.path, Subject.FILE):
        return False
    written, present = _settings(call, old.path), _settings(call, new.path)
    if {key for key, _ in set(written) ^ set(present)} != {b"core.hookspath"}:
        return False
    source = permit.require_write(call, old.path, Subject.FILE, None)
    permit.record_denial(call, Access.WRITE, new.path, Subject.FILE, forbidden(replace(guard, about=_LEFT_OUT)))
    permit.keep(call, source.lease, Change.REMOVE, old.path)
    os.unlink(old.name, dir_fd=call.own(source.tree.pin(old.folder.path)))
    return True
