"""All that differs between root's daemon and a plain user's, which lives in a user namespace of its own.

Root keeps sandboxes, brokers and relays apart by their ids. A plain user has one id, so user namespaces do it there.
"""

import os
from collections.abc import Sequence
from typing import Literal, Protocol

from intentcage.kernel import credentials, files, namespaces

# In root's sandboxes this host id is called root, and root's files are mapped to it. The real one is never mapped.
SHOWN_AS_ROOT = 69_898

_MOST_RANGES = 150  # an id map must fit one page


class Privilege(Protocol):
    has_other_ids: bool  # to give to sandboxes, to map a tree's owner to, and to serve
    may_part_mounts: bool  # that is, unmount one of the host's from the one that it lies in
    may_follow_mappings: bool  # the links in /proc/PID/map_files
    overlay_marks: Literal["trusted", "user"]  # the class of extended attributes that its overlays use

    def enter_sandbox(self, uid: int, groups: Sequence[int]) -> None:
        """For a PID 1: a new user namespace that belongs to the sandbox's id, so that its broker can read commands."""

    def map_sandbox(self, init: int, uid: int, groups: Sequence[int]) -> None:
        """For the daemon, once that PID 1 is inside."""

    def become_broker(self, init: int, uid: int, groups: Sequence[int]) -> None:
        """`init` is a pidfd. Afterwards the broker can reach that sandbox alone."""

    def become_relay(self, uid: int) -> None:
        """Afterwards the relay can reach no sandbox."""

    def become_owner(self, uid: int, gid: int, groups: Sequence[int], *, real: int) -> None:
        """Take a user's rights for good, and pass the modes of that user's own files, as they could with chmod."""

    def stay_open_to_daemon(self) -> None:
        """For a command that has dropped its capabilities."""

    def to_clone(self, fd: int) -> int:
        """A new descriptor of a caller's file, on a mount that we can clone."""


class Root:
    has_other_ids = True
    may_part_mounts = True
    may_follow_mappings = True
    overlay_marks: Literal["trusted", "user"] = "trusted"

    def enter_sandbox(self, uid: int, groups: Sequence[int]) -> None:
        credentials.become(uid, groups, keep_capabilities=True)
        namespaces.unshare(namespaces.CLONE_NEWUSER)

    def map_sandbox(self, init: int, uid: int, groups: Sequence[int]) -> None:
        root = 0, SHOWN_AS_ROOT, 1
        namespaces.write_id_maps(init, [root, (uid, uid, 1)], [root, *((gid, gid, 1) for gid in groups)])

    def become_broker(self, init: int, uid: int, groups: Sequence[int]) -> None:
        credentials.empty_bounding_set()
        credentials.become(uid, groups)

    def become_relay(self, uid: int) -> None:
        credentials.empty_bounding_set()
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
        credentials.keep_only_dac_override()

    def stay_open_to_daemon(self) -> None:
        """Every process is open to root."""

    def to_clone(self, fd: int) -> int:
        return os.dup(fd)


class PlainUser:
    """Its id owns every sandbox's user namespace. Where root would change ids, it makes a process undumpable."""

    has_other_ids = False
    may_part_mounts = False
    may_follow_mappings = False
    overlay_marks: Literal["trusted", "user"] = "user"

    def enter_sandbox(self, uid: int, groups: Sequence[int]) -> None:
        namespaces.enter_own_user_namespace()  # this one is for the broker
        namespaces.enter_own_user_namespace()

    def map_sandbox(self, init: int, uid: int, groups: Sequence[int]) -> None:
        """PID 1 has mapped its one id itself."""

    def become_broker(self, init: int, uid: int, groups: Sequence[int]) -> None:
        namespaces.enter_user_namespace_above(init)
        credentials.empty_bounding_set()
        credentials.set_dumpable(False)

    def become_relay(self, uid: int) -> None:
        namespaces.enter_own_user_namespace()
        credentials.empty_bounding_set()
        credentials.set_dumpable(False)

    def become_owner(self, uid: int, gid: int, groups: Sequence[int], *, real: int) -> None:
        credentials.keep_only_dac_override()

    def stay_open_to_daemon(self) -> None:
        credentials.set_dumpable(True)  # or its files in /proc are root's

    def to_clone(self, fd: int) -> int:
        """Only a mount of our own namespace can be cloned, and we are not in our caller's."""
        found = os.open(os.readlink(files.own_path(fd)), os.O_PATH | os.O_NOFOLLOW)
        if not os.path.sameopenfile(found, fd):
            os.close(found)
            raise FileNotFoundError
        return found


PRIVILEGE: Privilege = Root() if os.geteuid() == 0 and credentials.has(credentials.CAP_SYS_ADMIN) else PlainUser()
"""Chosen once, since a thread of root's may be acting as a user. Root without that capability must become a user."""
