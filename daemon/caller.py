"""Who is at the other end of a connection, and acting with exactly that user's rights."""

import contextlib
import errno
import os
import pwd
from collections.abc import Callable
from typing import ClassVar

import msgspec

from intentcage.kernel import credentials, processes

MOST_GROUPS = 65  # of a tree's owner, that a sandbox has too
# The real id of whatever acts for a caller. It is nobody's, so the caller can neither signal nor trace that.
ACTING_ID = 69_899
_NO_GROUP = 65_534

Waiting = Callable[[], contextlib.AbstractContextManager[object]]
"""Goes around the part of a call that a caller who hangs up cuts short."""


def explained(message: str) -> str:
    """Root does not expect to be denied anything, so it is told whose rights were used."""
    if Caller.standing_in and os.strerror(errno.EACCES) in message and Caller.standing_in not in message:
        return f"{message.rstrip('.')}. Note that {Caller.standing_in}. Give that user access, or set INTENTCAGE_USER."
    return message


def umask_of(pid: int) -> int:
    return int(processes.status_field(processes.status(pid), b"Umask")[0], 8)


class Caller(msgspec.Struct, frozen=True):
    uid: int
    gid: int
    groups: tuple[int, ...]
    umask: int

    usual_umask: ClassVar[int] = 0o022
    # If the daemon's user stands in for root, the words that say so. Root is then the only one who can connect.
    standing_in: ClassVar[str] = ""

    @classmethod
    def of(cls, connection: int) -> "Caller":
        pid, uid, gid, groups = credentials.peer(connection)
        if cls.standing_in:
            uid, gid, groups = os.geteuid(), os.getegid(), ()
        umask = cls.usual_umask
        with contextlib.suppress(OSError):  # it is in another PID namespace, or has gone
            umask = umask_of(pid)
        return cls(uid, gid, groups, umask)

    @classmethod
    def named(cls, uid: int) -> "Caller":
        """A user who has not called, with the groups that this machine gives them."""
        try:
            user = pwd.getpwuid(uid)
        except KeyError:
            return cls(uid, _NO_GROUP, (), cls.usual_umask)
        return cls(uid, user.pw_gid, tuple(os.getgrouplist(user.pw_name, user.pw_gid)), cls.usual_umask)

    @property
    def home(self) -> bytes:
        try:
            return os.path.realpath(os.fsencode(pwd.getpwuid(self.uid).pw_dir))
        except KeyError:
            return b"/nonexistent"

    def owner_of(self, tree: os.stat_result) -> tuple[int, tuple[int, ...]]:
        """Whose rights a sandbox has in a tree: the caller's own or, if that is root, those of the tree's owner."""
        uid = self.uid
        groups = [self.gid, *self.groups]
        if self.uid == 0:
            uid = tree.st_uid
            groups = [tree.st_gid]
            with contextlib.suppress(KeyError):
                user = pwd.getpwuid(uid)
                groups += os.getgrouplist(user.pw_name, user.pw_gid)
        return uid, tuple(dict.fromkeys(groups))[:MOST_GROUPS]

    def acting(self, real: int = 0) -> contextlib.AbstractContextManager[None]:
        """For this thread alone. Every host path that a caller names is opened inside this."""
        return credentials.acting_as(self.uid, self.gid, self.groups, real)
