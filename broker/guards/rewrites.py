"""An install sets a project's hooks up each time, mostly as they are already. That passes, and changes nothing."""

import os

from intentcage.broker import permit
from intentcage.broker.call import Inject, TrappedCall
from intentcage.broker.guards import diverted, files
from intentcage.broker.state import LiveLease
from intentcage.policy.decide import forbidden
from intentcage.policy.leases import Subject
from intentcage.policy.rules import Access, Forbid

_HOOKS = (b"/.husky/", b"/.git/hooks/", b"/.vite-hooks/")


def _applies(call: TrappedCall, path: bytes) -> tuple[LiveLease, list[Forbid]] | None:
    if not any(folder in path for folder in _HOOKS) or files.is_git(call):
        return None
    policy = call.sandbox.policy
    rules = policy.rules.intents
    installs = [x for x in call.command.granting() if (rule := rules.get(x.rights.intent)) and rule.uses_indexes]
    forbids = policy.forbidding(Access.WRITE, path, Subject.FILE, call.made)
    if not installs or not forbids or policy.forbidding(Access.READ, path):
        return None
    return None if permit.judge(call, Access.WRITE, path, Subject.FILE).allowed else (installs[0], forbids)


def is_passed_over(call: TrappedCall, path: bytes) -> bool:
    """For the removal of a hook that is then written again, or for giving it the mode that it has."""
    if found := _applies(call, path):
        permit.record(call, Access.WRITE, path, forbidden(found[1][0]), minor=True)
    return bool(found)


def stand_in(call: TrappedCall, path: bytes, flags: int) -> Inject | None:
    """For a file that is there. If the stand-in ends up with other content, that is a denial."""
    sandbox = call.sandbox
    if (
        flags & (os.O_RDWR | os.O_APPEND)
        or len(sandbox.diverted) >= diverted.MOST_AT_ONCE
        or not (found := _applies(call, path))
    ):
        return None
    lease, forbids = found
    present = files.content_at(call, path)
    return diverted.stand_in(call, path, flags, forbids, lambda content: content == present, lease)
