"""Who is at the other end of a connection, and acting with exactly that user's rights."""

import contextlib
import errno
import os
import pwd
from collections.abc import Callable, Iterator
from typing import ClassVar

import msgspec

from intentcage.daemon.host import Peer, host
from intentcage.kernel import credentials, namespaces, processes
from intentcage.kernel.files import closing, own_path
from intentcage.monitor.requests import MOST_GROUPS
from intentcage.protocol.errors import causes

_NO_GROUP = 65_534

Waiting = Callable[[], contextlib.AbstractContextManager[object]]
"""Goes around the part of a call that a caller who hangs up cuts short."""


def explained(message: str, problem: Exception) -> str:
    """Root does not expect to be denied anything, so it is told whose rights were used."""
    if Caller.standing_in and any(getattr(each, "errno", None) == errno.EACCES for each in causes(problem)):
        return f"{message.rstrip('.')}. Note that {Caller.standing_in}. Give that user access, or set INTENTCAGE_USER."
    return message


def umask_of(pid: int) -> int:
    return int(processes.status_field(processes.status(pid), b"Umask")[0], 8)


class Caller(msgspec.Struct, frozen=True):
    uid: int
    gid: int
    groups: tuple[int, ...]
    umask: int
    ticket: int = 0  # by which a monitor knows it

    usual_umask: ClassVar[int] = 0o022
    # If the daemon's user stands in for root, the words that say so. Root is then the only one who can connect.
    standing_in: ClassVar[str] = ""

    @classmethod
    def of(cls, peer: Peer, ticket: int) -> "Caller":
        pid, uid, gid, groups = peer
        if cls.standing_in:
            uid, gid, groups = os.geteuid(), os.getegid(), ()
        umask = cls.usual_umask
        with contextlib.suppress(OSError):  # it is in another PID namespace, or has gone
            umask = umask_of(pid)
        return cls(uid, gid, groups, umask, ticket)

    @classmethod
    def named(cls, uid: int, ticket: int = 0) -> "Caller":
        """A user who has not called, with the groups that this machine gives them. The ticket is root's, if any."""
        try:
            user = pwd.getpwuid(uid)
        except KeyError:
            return cls(uid, _NO_GROUP, (), cls.usual_umask, ticket)
        return cls(uid, user.pw_gid, tuple(os.getgrouplist(user.pw_name, user.pw_gid)), cls.usual_umask, ticket)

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

    def kept(self) -> contextlib.AbstractContextManager[None]:
        """We can act for it meanwhile, even if it hangs up."""
        return host().kept(self.ticket, self.uid)

    def view(self, stack: contextlib.ExitStack) -> int:
        """The mount namespace in which its ids give its rights. Files opened there have a path while it lasts."""
        return stack.enter_context(closing(host().view(self.ticket)))

    @contextlib.contextmanager
    def seeing(self, view: int | None = None) -> Iterator[None]:
        """This thread is in that view, or in a new one, with the daemon's ids. It must import nothing meanwhile."""
        with contextlib.ExitStack() as stack, namespaces.visiting(self.view(stack) if view is None else view):
            yield

    def with_ids(self, real: int = 0) -> contextlib.AbstractContextManager[None]:
        """For this thread alone."""
        return credentials.acting_as(self.uid, self.gid, self.groups, real)

    @contextlib.contextmanager
    def acting(self, view: int | None = None) -> Iterator[None]:
        """Both. Every host path that a caller names is opened inside this."""
        with self.seeing(view), self.with_ids():
            yield

    def reopen(self, fd: int, flags: int) -> int:
        """A file that was opened in its view, or by the caller itself."""
        with contextlib.suppress(PermissionError), self.with_ids():
            return os.open(own_path(fd), flags)
        return host().reopen(self.ticket, fd, flags)
