"""How a daemon keeps its processes apart. It lives in a user namespace, with or without a monitor outside.

A monitor gives it many ids, and so sandboxes, brokers and relays each get their own. A plain user's daemon has one id,
so user namespaces do it there.
"""

import os
from collections.abc import Sequence
from typing import Protocol

from intentcage.kernel import capability_sets, credentials, namespaces, processes

_MOST_RANGES = 150  # an id map must fit one page


class Privilege(Protocol):
    has_other_ids: bool  # to give to sandboxes, to map a tree's owner to, and to serve

    def enter_sandbox(self, uid: int, groups: Sequence[int], inside: tuple[int, int] | None) -> None:
        """For a PID 1: a new user namespace that belongs to the sandbox's id, so that its broker can read commands.

        With `inside`, its ids show as those in there, and it maps them itself.
        """

    def map_sandbox(self, init: int, uid: int, groups: Sequence[int]) -> None:
        """For the daemon, once a PID 1 that has not mapped its ids is inside."""

    def become_broker(self, init: int, uid: int, groups: Sequence[int], *, nested: bool = False) -> None:
        """`init` is a pidfd. Afterwards the broker can reach that sandbox alone.

        `nested` is for a sandbox with `inside`. The broker then has capabilities, for that one id's files.
        """

    def become_relay(self, uid: int) -> None:
        """Afterwards the relay can reach no sandbox."""

    def become_owner(self, uid: int, gid: int, groups: Sequence[int], *, real: int) -> None:
        """Take a user's rights for good, and pass the modes of that user's own files, as they could with chmod."""

    def stay_open_to_daemon(self) -> None:
        """For a command that has dropped its capabilities."""


def _enter_nested(inside: tuple[int, int] | None) -> None:
    namespaces.enter_own_user_namespace()  # this one is for the broker
    namespaces.enter_own_user_namespace(inside)


def _enter_above(init: int) -> None:
    namespaces.enter_user_namespace_above(processes.pid_behind(init))
    capability_sets.empty_bounding_set()
    credentials.set_dumpable(False)


class ManyIds:
    has_other_ids = True

    def enter_sandbox(self, uid: int, groups: Sequence[int], inside: tuple[int, int] | None) -> None:
        credentials.become(uid, groups, keep_capabilities=True)
        if inside:
            credentials.set_dumpable(True)  # or its id maps in /proc are root's
            _enter_nested(inside)
        else:
            namespaces.unshare(namespaces.CLONE_NEWUSER)

    def map_sandbox(self, init: int, uid: int, groups: Sequence[int]) -> None:
        root = 0, 0, 1  # the daemon's own user, who makes the sandbox's tree
        namespaces.write_id_maps(init, [root, (uid, uid, 1)], [root, *((gid, gid, 1) for gid in groups)])

    def become_broker(self, init: int, uid: int, groups: Sequence[int], *, nested: bool = False) -> None:
        capability_sets.empty_bounding_set()
        credentials.become(uid, groups, keep_capabilities=nested)
        if nested:
            _enter_above(init)

    def become_relay(self, uid: int) -> None:
        capability_sets.empty_bounding_set()
        credentials.become(uid, [uid])

    def become_owner(self, uid: int, gid: int, groups: Sequence[int], *, real: int) -> None:
        """A capability holds only for files whose owner is mapped, and this namespace maps no other user."""
        if uid == 0:
            return
        ids = [(each, each, 1) for each in {uid, real}]
        group_ids = [(each, each, 1) for each in dict.fromkeys((real, gid, *groups))][:_MOST_RANGES]
        namespace = namespaces.user_namespace(ids, group_ids)
        os.setgroups(groups)
        namespaces.setns(namespace, namespaces.CLONE_NEWUSER)
        os.close(namespace)
        os.setresgid(real, gid, real)
        os.setresuid(real, uid, real)
        capability_sets.keep_only_dac_override()

    def stay_open_to_daemon(self) -> None:
        """Every process of its namespace is open to the daemon."""


class PlainUser:
    """Its id owns every sandbox's user namespace. Where root would change ids, it makes a process undumpable."""

    has_other_ids = False

    def enter_sandbox(self, uid: int, groups: Sequence[int], inside: tuple[int, int] | None) -> None:
        _enter_nested(inside)

    def map_sandbox(self, init: int, uid: int, groups: Sequence[int]) -> None:
        """PID 1 has mapped its one id itself."""

    def become_broker(self, init: int, uid: int, groups: Sequence[int], *, nested: bool = False) -> None:
        _enter_above(init)

    def become_relay(self, uid: int) -> None:
        namespaces.enter_own_user_namespace()
        capability_sets.empty_bounding_set()
        credentials.set_dumpable(False)

    def become_owner(self, uid: int, gid: int, groups: Sequence[int], *, real: int) -> None:
        capability_sets.keep_only_dac_override()

    def stay_open_to_daemon(self) -> None:
        credentials.set_dumpable(True)  # or its files in /proc are root's


PRIVILEGE: Privilege = (
    ManyIds() if os.geteuid() == 0 and capability_sets.has(capability_sets.CAP_SYS_ADMIN) else PlainUser()
)
"""Chosen once, since a thread may be acting as a user. Root without that capability must become a user."""
