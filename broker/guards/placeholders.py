"""Decides what a program gets when it opens a secret file: a lease on use, placeholders, or a question to a person."""

import os
import stat
from collections.abc import Iterable, Iterator

from intentcage.broker import on_use, permit
from intentcage.broker.call import TrappedCall
from intentcage.broker.guards import files
from intentcage.broker.guards.dotenv_text import HEADER, LARGEST, with_placeholders
from intentcage.broker.guards.git import committed
from intentcage.broker.guards.guard import Guard
from intentcage.broker.resolve import Entry, Pinned
from intentcage.policy import hints
from intentcage.policy.decide import Decision, for_placeholders
from intentcage.policy.leases import LeaseScope, Subject
from intentcage.policy.rules import Access

_ENDINGS = (b"example", b"sample", b"template", b"dist")


def _examples(call: TrappedCall, path: bytes) -> Iterator[bytes]:
    """The example files beside `path`, as committed when the sandbox started. Raises Hold during their lookup."""
    folder, name = os.path.split(path)
    names = [stem + joint + end for stem in (name, b".env", b"env") for joint in (b".", b"-", b"_") for end in _ENDINGS]
    for each in dict.fromkeys([*names, *(end + b".env" for end in _ENDINGS)]):
        example = os.path.join(folder, each)
        if files.status_of(call.command.root, example) and not call.sandbox.policy.forbidding(Access.READ, example):
            yield committed.versions(call, example, with_text=True).text


def _shown(call: TrappedCall, found: Pinned, leases: Iterable[LeaseScope]) -> bytes | None:
    decision = for_placeholders(call.sandbox.policy, found.path, leases)
    if decision is None or decision.lease is None or files.is_git(call):  # git would commit or stash the placeholders
        return None
    content = files.content_of(call.sandbox.own_fds, found.fd, LARGEST)
    if content is None or (shown := with_placeholders(content, _examples(call, found.path))) is None:
        permit.refuse(call, Access.READ, found.path, f"only a text of up to {LARGEST >> 10} KiB has placeholders")
    permit.record(call, Access.READ, found.path, decision)
    decision.lease.charge(found.path)
    return shown


def _in_place_of(call: TrappedCall, found: Pinned) -> bytes | None:
    """The placeholders to serve for a read that no lease allows, or None. Raises Hold while the daemon is asked.

    A declared placeholder lease comes first. One granted on use yields to a lease on the real file that the user has
    already approved, but comes before asking a person.
    """
    path = found.path
    policy = call.sandbox.policy
    leases = call.command.granting()
    if (shown := _shown(call, found, (each for each in leases if not each.rights.on_use))) is not None:
        return shown
    permit.lease_on_use(call, Access.READ, path, Subject.FILE)
    if (shown := _shown(call, found, leases)) is not None:
        return shown

    def judge(scope: LeaseScope) -> Decision:
        return permit.judge(call, Access.READ, path, Subject.FILE, [scope])

    if stat.S_ISREG(found.stat.st_mode) and not files.is_git(call) and not hints.is_minor(path):
        on_use.for_placeholders(call, path)
        on_use.ask_a_person(call, path, judge)
    if not policy.has_placeholders(path) and any(each.names_placeholders(path) for each in leases):
        denial = permit.judge(call, Access.READ, path, Subject.FILE)
        reason = f"{denial.reason}, and it is no dotenv file, so it has no placeholders"
        permit.deny(call, Access.READ, path, Subject.FILE, Decision(False, denial.rule, reason))
    return None


def note_served(call: TrappedCall, content: bytes) -> None:
    """Notes a read of placeholders. Goes by their header, so a copy under a secret's name counts too."""
    call.sandbox.has_read_placeholders |= content.startswith(HEADER)


class Placeholders(Guard):
    def read_forbidden(self, call: TrappedCall, found: Pinned) -> bytes | None:
        return _in_place_of(call, found)

    def before_renaming(self, call: TrappedCall, old: Entry, new: Entry) -> None:
        if call.sandbox.policy.has_placeholders(new.path) and files.status_of(call.command.root, new.path):
            if not call.sandbox.policy.forbidding(Access.READ, old.path, Subject.FILE, call.made):
                note_served(call, files.content_at(call, old.path, 2 * LARGEST) or b"")
