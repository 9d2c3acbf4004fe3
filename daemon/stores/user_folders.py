"""A folder for each user, `KIND/UID` in the daemon's state folder. Only that user's jobs are given it."""

import contextlib
import os
from collections.abc import Iterator, Mapping

from intentcage.daemon.caller import Caller
from intentcage.daemon.state import open_private, place_for
from intentcage.kernel.files import closing
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.words import shown


class UserFolders:
    def __init__(self, kind: bytes, what: str, environ: Mapping[str, str]) -> None:
        self.path = place_for(kind, environ)
        self._what = what

    def _unusable(self, cause: str | None) -> IntentcageError:
        return IntentcageError(
            f"{self._what} cannot be kept in {shown(self.path)}: {cause}. "
            "INTENTCAGE_STATE, in the daemon's environment, names another folder"
        )

    def _open(self, caller: Caller) -> int:
        with closing(open_private(self.path)) as above:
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
