"""Homes that last from one sandbox to the next: `homes/UID/NAME-WORKSPACE` in the daemon's state folder."""

import contextlib
import hashlib
import os
import re
from collections.abc import Mapping

from intentcage.daemon.state import open_private, place_for
from intentcage.kernel.files import closing
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.words import shown


def _made(above: int, name: str) -> int:
    with contextlib.suppress(FileExistsError):
        os.mkdir(name, 0o700, dir_fd=above)
    return os.open(name, os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=above)


def _folder(workspace: bytes, name: str) -> str:
    return f"{name}-{hashlib.sha256(workspace).hexdigest()[:16]}"


class HomeStore:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self.path = place_for(b"homes", environ)

    def path_of(self, uid: int, workspace: bytes, name: str) -> bytes:
        return b"%s/%d/%s" % (self.path, uid, _folder(workspace, name).encode())

    def open(self, uid: int, workspace: bytes, name: str, owner: tuple[int, int]) -> int:
        """Commands choose all that is in it, so the daemon never looks inside."""
        if not re.fullmatch(r"\w[\w.-]{0,63}", name, re.ASCII):
            raise IntentcageError("a lasting home's name has up to 64 letters, digits, dots and dashes")
        try:
            with closing(open_private(self.path)) as every, closing(_made(every, str(uid))) as users:
                home = _made(users, _folder(workspace, name))
            with closing(home):
                os.fchown(home, *owner)
                return os.dup(home)
        except OSError as problem:
            raise IntentcageError(f"no lasting home can be kept in {shown(self.path)}: {problem.strerror}") from None
