"""Where each user's history lies: `history/UID` in the daemon's state folder. It belongs to that user alone."""

import contextlib
import os
from collections.abc import Iterator, Mapping

from intentcage.daemon.caller import Caller
from intentcage.daemon.files.tree import closing
from intentcage.daemon.state import state_folder
from intentcage.kernel.privilege import PRIVILEGE
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.words import shown


def _can_be_made(path: bytes) -> bool:
    while not os.path.lexists(path):
        path = os.path.dirname(path)
    return os.path.isdir(path) and os.access(path, os.W_OK | os.X_OK, effective_ids=True)


class HistoryStore:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self.path = os.path.join(state_folder(environ), b"history")
        if not (PRIVILEGE.has_other_ids or environ.get("INTENTCAGE_STATE") or _can_be_made(self.path)):
            self.path = b"/var/tmp/intentcage-history-%d" % os.geteuid()  # a user with no home

    def _unusable(self, cause: str | None) -> IntentcageError:
        return IntentcageError(
            f"the history cannot be kept in {shown(self.path)}: {cause}. "
            "INTENTCAGE_STATE, in the daemon's environment, names another folder"
        )

    def _open(self, caller: Caller) -> int:
        os.makedirs(self.path, 0o700, exist_ok=True)
        with closing(os.open(self.path, os.O_DIRECTORY | os.O_NOFOLLOW)) as above:
            status = os.fstat(above)
            if status.st_uid != os.geteuid() or status.st_mode & 0o022:
                raise self._unusable("others can write that folder")
            with contextlib.suppress(FileExistsError):
                os.mkdir(str(caller.uid), 0o700, dir_fd=above)
            return os.open(str(caller.uid), os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=above)

    @contextlib.contextmanager
    def folder_of(self, caller: Caller) -> Iterator[int]:
        with contextlib.ExitStack() as stack:
            try:
                folder = stack.enter_context(closing(self._open(caller)))
                if os.fstat(folder).st_uid != caller.uid:
                    os.fchown(folder, caller.uid, caller.gid)
            except OSError as problem:
                raise self._unusable(problem.strerror) from None
            yield folder
