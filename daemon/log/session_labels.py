"""The labels of sessions, for their later sandboxes and for those of other daemons: an empty file for each.

They lie in `audit/sessions/`, and are forgotten when no sandbox of the session has had them for a month.
"""

import contextlib
import hashlib
import os
import time
from collections.abc import Collection, Mapping

from intentcage.daemon.state import audit_folder
from intentcage.policy.oversight import LABELS

KEPT_SECONDS = 31 * 86400


def _exists(path: bytes) -> bool:
    """`os.path.exists` would take a folder that cannot be searched for an empty one."""
    try:
        os.lstat(path)
    except FileNotFoundError:
        return False
    return True


class SessionLabels:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self._swept = False

    def exchange(self, uid: int, session: str, own: Collection[str]) -> frozenset[str]:
        """Adds these to the session's, and returns all. Raises OSError."""
        folder = audit_folder(b"sessions", self._environ)
        if own and not self._swept:
            self._swept = True
            for entry in os.scandir(folder):
                with contextlib.suppress(FileNotFoundError):
                    if entry.stat().st_mtime < time.time() - KEPT_SECONDS:
                        os.unlink(entry)
        stem = b"%s/%d-%s." % (folder, uid, hashlib.sha256(session.encode()).hexdigest().encode())
        for label in own:
            os.close(os.open(stem + label.encode(), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600))
        return frozenset(label for label in LABELS if _exists(stem + label.encode()))
