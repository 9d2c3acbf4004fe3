"""The ids of the daemon's user namespace, and the id maps of the mounts that it is given.

In there the daemon has the id 0, and every user has their usual number. On the host, 0 is the daemon's own user, and
the other numbers are *shadows*: ids that own nothing. So the daemon reaches a user's files only through a mount that
shows them as the shadow's, and the monitor makes such a mount only for a caller.
"""

import os
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from intentcage.kernel import namespaces
from intentcage.kernel.namespaces import IdRange
from intentcage.monitor.requests import MOST_GROUPS, Owner, Refused

DAEMON_ID = 69_898  # unless it is given a user
# The real id of whatever acts for a caller. It is nobody's, so the caller can neither signal nor trace that.
ACTING_ID = 69_899
# These stand for an owner's other groups. They own nothing on the host, so all sandboxes can share them.
GROUP_IDS = range(69_900, 69_900 + MOST_GROUPS - 1)
# Above 16 bits, below the first range that useradd hands out, and small enough for a tar header.
SANDBOX_IDS = range(70_000, 100_000)

_SHADOWS = 2**31
_END = 2**31 - 1

AS_THEY_ARE: list[IdRange] = [(0, 0, _END)]


def overriding(base: Iterable[IdRange], pairs: Mapping[int, int]) -> list[IdRange]:
    """These pairs, and of `base` all that has neither side of one. A file whose id is left out cannot be written."""
    found = [(inner, outer, 1) for inner, outer in pairs.items()]
    for inner, outer, count in base:
        taken = {id - inner for id in pairs} | {id - outer for id in pairs.values()}
        start = 0
        for offset in [*sorted(each for each in taken if 0 <= each < count), count]:
            if start < offset:
                found.append((inner + start, outer + start, offset - start))
            start = offset + 1
    return found


class Numbers:
    """The daemon's uids, or its gids. Those in `real` are no shadows. With None, none is."""

    def __init__(self, own: int, real: Collection[int] | None) -> None:
        self.own = own
        self.are_all_real = real is None
        reserved = ACTING_ID, ACTING_ID, SANDBOX_IDS.stop - ACTING_ID
        shadows = [(0, _SHADOWS, ACTING_ID), (SANDBOX_IDS.stop, _SHADOWS + SANDBOX_IDS.stop, _END - SANDBOX_IDS.stop)]
        pairs = {id: id for id in real or ()} | {0: own, own: _SHADOWS + own}
        self.ranges = overriding(AS_THEY_ARE if real is None else [reserved, *shadows], pairs)
        self.real = [each for each in self.ranges if each[0] == each[1]]

    def on_host(self, ids: Iterable[int]) -> dict[int, int]:
        return {id: outer + id - inner for id in ids for inner, outer, n in self.ranges if inner <= id < inner + n}


class Caller(NamedTuple):
    """As the kernel has named it."""

    uid: int
    gid: int
    groups: tuple[int, ...]


class Maps:
    """Each map is a user namespace, from ids on the disk to ids on the host."""

    def __init__(self, users: Numbers, groups: Numbers) -> None:
        self.users = users
        self.groups = groups
        self.only_root = users.are_all_real  # no other user can call, so there is nothing to keep from the daemon
        self.daemons = namespaces.user_namespace(users.ranges, groups.ranges)  # the one that it lives in
        self._last: tuple[object, int] | None = None

    def _namespace(self, users: list[IdRange], groups: list[IdRange]) -> int:
        """It stays open until another is asked for."""
        if not self._last or self._last[0] != (users, groups):
            made = namespaces.user_namespace(users, groups)
            if self._last:
                os.close(self._last[1])
            self._last = (users, groups), made
        return self._last[1]

    def pairs(self, caller: Caller, owner: Owner | None) -> tuple[dict[int, int], dict[int, int]]:
        """From an owner's ids to a sandbox's or, with none, from the caller's to their shadows."""
        own_groups = list(dict.fromkeys((caller.gid, *caller.groups)))
        if owner is None:
            return self.users.on_host([caller.uid]), self.groups.on_host(own_groups[:MOST_GROUPS])
        if owner.sandbox not in SANDBOX_IDS:
            raise Refused(f"{owner.sandbox} is no id for a sandbox")
        if caller.uid and (owner.uid != caller.uid or not set(owner.groups) <= set(own_groups)):
            raise Refused("a tree can be mapped only from the caller's own user and groups")
        return {owner.uid: owner.sandbox}, dict(zip(owner.groups, (owner.sandbox, *GROUP_IDS), strict=False))

    def of_everyone(self, caller: Caller, owner: Owner | None) -> int:
        """The daemon can read and change every file. That is for root's calls, and for the state folder."""
        if owner is None:
            return self.daemons
        users, groups = self.pairs(caller, owner)
        return self._namespace(overriding(self.users.ranges, users), overriding(self.groups.ranges, groups))

    def of_caller(self, caller: Caller, owner: Owner | None) -> int:
        """Other users' files keep their ids, which the daemon does not have."""
        if caller.uid == 0:
            return self.of_everyone(caller, owner)
        users, groups = self.pairs(caller, owner)
        return self._namespace(overriding(AS_THEY_ARE, users), overriding(AS_THEY_ARE, groups))

    def of_lower_layer(self, caller: Caller, owner: Owner | None) -> int:
        """An overlay reads its layers with root's capabilities, and copies files to where the daemon can read them.

        So other users are left out of this map: no capability holds for a file whose owner is not mapped.
        """
        if caller.uid == 0:
            return self.of_everyone(caller, owner)
        users, groups = self.pairs(caller, owner)
        return self._namespace(overriding(self.users.real, users), overriding(self.groups.ranges, groups))


ROOT = Caller(0, 0, ())
