"""Shows package managers' settings without the logins in them."""

import os

from intentcage.broker.call import TrappedCall
from intentcage.broker.guards import files, private
from intentcage.broker.guards.guard import Guard
from intentcage.broker.resolve import Pinned
from intentcage.policy import neighbours
from intentcage.policy.leases import Subject
from intentcage.policy.rules import Access
from intentcage.protocol.logins import without_logins

_LARGEST = 1 << 18


def _without_logins(call: TrappedCall, found: Pinned) -> bytes | None:
    """The file with its logins removed, if all its forbids have `without_logins`.

    git gets the whole file or nothing, or it would commit the redacted text over the real one.
    """
    policy = call.sandbox.policy
    forbids = policy.forbidding(Access.READ, found.path, Subject.FILE, call.made)
    if not forbids or not all(forbid.without_logins for forbid in forbids) or not policy.in_floor(found.path):
        return None
    if neighbours.copied_from(os.path.basename(found.path)):  # an editor's swap file has the logins in its own format
        return None
    if (text := files.content_of(call.sandbox.own_fds, found.fd, _LARGEST)) is None:
        return None
    shown = os.fsencode(without_logins(os.fsdecode(text)))
    if shown != text and files.is_git(call):
        return None
    private.before_reading(call, found.path, found.fd)
    return shown


class PackageSettings(Guard):
    def read_forbidden(self, call: TrappedCall, found: Pinned) -> bytes | None:
        return _without_logins(call, found)
