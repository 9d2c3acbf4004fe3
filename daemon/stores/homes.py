"""Homes that last from one sandbox to the next: `homes/UID/NAME-WORKSPACE` in the daemon's state folder.

Each sandbox that uses one holds a shared lock on it. Commands choose all that is in it, so no link there is followed.
"""

import contextlib
import fcntl
import hashlib
import os
import re
from collections.abc import Iterator, Mapping

from intentcage.daemon.files.tree import TOP, Tree
from intentcage.daemon.state import open_private, place_for
from intentcage.kernel.files import closing
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.words import shown


def _made(above: int, name: str) -> int:
    with contextlib.suppress(FileExistsError):
        os.mkdir(name, 0o700, dir_fd=above)
    return os.open(name, os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=above)


def _ending(workspace: bytes) -> str:
    return f"-{hashlib.sha256(workspace).hexdigest()[:16]}"


class HomeStore:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self.path = place_for(b"homes", environ)

    def path_of(self, uid: int, workspace: bytes, name: str) -> bytes:
        return b"%s/%d/%s" % (self.path, uid, (name + _ending(workspace)).encode())

    @contextlib.contextmanager
    def _of_user(self, uid: int) -> Iterator[Tree]:
        try:
            with closing(open_private(self.path)) as every, closing(_made(every, str(uid))) as folder:
                yield Tree(folder)
        except OSError as problem:
            raise IntentcageError(f"no lasting home can be kept in {shown(self.path)}: {problem.strerror}") from None

    def open(self, uid: int, workspace: bytes, name: str, owner: tuple[int, int]) -> int:
        """It is in use until this is closed."""
        if not re.fullmatch(r"\w[\w.-]{0,63}", name, re.ASCII):
            raise IntentcageError("a lasting home's name has up to 64 letters, digits, dots and dashes")
        with self._of_user(uid) as user, closing(_made(user.fd, name + _ending(workspace))) as home:
            fcntl.flock(home, fcntl.LOCK_SH)
            os.fchown(home, *owner)
            return os.dup(home)

    def size(self, uid: int) -> int:
        with self._of_user(uid) as user:
            return sum(user.size(name) for name in user.names(TOP))

    def clear(self, uid: int, workspace: bytes | None) -> tuple[int, int]:
        """Returns the bytes that it has freed, and the number of homes that are in use."""
        freed = 0
        in_use = 0
        with self._of_user(uid) as user:
            for name in user.names(TOP):
                if workspace is None or name.endswith(_ending(workspace).encode()):
                    with user.open(name, os.O_DIRECTORY) as home:
                        try:
                            fcntl.flock(home, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        except BlockingIOError:
                            in_use += 1
                        else:
                            freed += user.size(name)
                            user.clear(name)
        return freed, in_use
