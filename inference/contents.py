"""Reads a project's own files, which an agent may have written: within bounds, in the workspace, and no secret."""

import contextlib
import os
import stat

from intentcage.inference import marks
from intentcage.inference.needs import WorkAllowance
from intentcage.protocol.oversight import Unreadable

LONGEST_FILE = 256 << 10
MOST_FILES = 500


class Contents:
    def __init__(self, workspace: str, forbids: list[Unreadable], budget: WorkAllowance) -> None:
        self._workspace = workspace
        self._budget = budget
        self._forbids = forbids  # what is read can end up in an intent, where the model may see it
        self._texts: dict[str, str] = {}

    def text(self, path: str) -> str:
        """Of a real path. It is empty for a file that is absent, too long, or not to be read."""
        if path not in self._texts and len(self._texts) < MOST_FILES and self._is_readable(path):
            raw = b""
            with contextlib.suppress(OSError, ValueError):
                raw = self._bytes(path)
            self._texts[path] = marks.unmarked(raw.decode("utf-8-sig", errors="replace")).replace("\r\n", "\n")
        found = self._texts.get(path, "")
        self._budget.spend(1 + len(found) // 500)
        return found

    def _is_readable(self, path: str) -> bool:
        def among(patterns: list[str]) -> bool:
            return marks.reaches(patterns, self._workspace, path)

        if not path.startswith(self._workspace + "/") or not marks.is_known(path) or not os.path.isfile(path):
            return False
        return not any(among(forbid.patterns) and not among(forbid.exceptions) for forbid in self._forbids)

    def _bytes(self, path: str) -> bytes:
        """One name at a time, so that a link which is put there meanwhile is not followed."""
        with contextlib.ExitStack() as stack:
            fd = os.open(self._workspace, os.O_PATH)
            stack.callback(os.close, fd)
            for name in marks.names(path.removeprefix(self._workspace)):
                fd = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=fd)
                stack.callback(os.close, fd)
            if not stat.S_ISREG(os.fstat(fd).st_mode):
                return b""
            with open(f"/proc/self/fd/{fd}", "rb") as file:
                raw = file.read(LONGEST_FILE + 1)
        return raw if len(raw) <= LONGEST_FILE else b""
