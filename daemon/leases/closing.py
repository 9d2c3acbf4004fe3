"""Ends a lease that an agent's own process got for a file, once that is closed. So each write is a step of its own."""

import trio

from intentcage.daemon.leases.lease import Lease
from intentcage.policy.patterns import Pattern

# git and a build pause between their files, and are one step all the same.
_LOOK_SECONDS = 0.1
_LOOK_SECONDS_FOR_MANY = 2.0
_LONGEST_SECONDS = 5.0


async def until_closed(lease: Lease) -> bool:
    """Returns whether it has stopped granting for that reason. Nothing is ever taken from a process."""
    named = lease.rights.named
    is_for_one = bool(named) and all(each == Pattern.exact(each.prefix) for each in named)
    least = pause = _LOOK_SECONDS if is_for_one else _LOOK_SECONDS_FOR_MANY
    uses = None
    while lease.granting:
        await trio.sleep(pause)
        if lease.granting and await lease.grant.is_held():
            pause = min(pause * 1.5, _LONGEST_SECONDS)
        elif lease.granting:
            pause = least
            if uses == (uses := await lease.grant.retire(uses)) and uses is not None:
                return True
    return False
