"""Looks at names in the workspace, as the command will find them. It looks at nothing outside."""

import fnmatch
import itertools
import os
import stat
from collections.abc import Callable, Iterator, Sequence

from intentcage.inference import marks
from intentcage.inference.contents import Contents
from intentcage.inference.needs import LONGEST_PATH, MOST_WORDS, Needs, WorkAllowance
from intentcage.protocol.oversight import Unreadable

HOME = "/dev/home"  # stands for the sandbox's own home, which needs no lease
_OWN = ("/tmp", "/var/tmp", "/dev", "/proc", "/usr", "/bin", "/sbin", "/lib")  # the floor has all there is of these
_MOST_LINKS = 40
_MOST_ENTRIES = 20_000


class TooMany(Exception):
    """There are more names than are worth listing, so a pattern must do."""


class WorkspaceView:
    def __init__(self, workspace: str, needs: Needs, budget: WorkAllowance, forbids: Sequence[Unreadable]) -> None:
        self.workspace = workspace
        self.needs = needs
        self.budget = budget
        self.contents = Contents(workspace, list(forbids), budget)

    def holds(self, path: str) -> bool:
        return (path + "/").startswith(self.workspace + "/")

    def status(self, path: str) -> os.stat_result | None:
        try:
            return os.lstat(path) if self.holds(path) and marks.is_known(path) else None
        except (OSError, ValueError):
            return None

    def resolve(self, cwd: str, word: str, *, follow: bool = True) -> str:
        """Leases are on real paths, so links are followed."""
        if len(word) > LONGEST_PATH:
            return "/dev/null"  # the kernel takes no such path
        waiting = marks.names(marks.widened(word if word.startswith("/") else f"{cwd}/{word}"))[::-1]
        self.budget.spend(1 + len(waiting) // 4)
        path = ""
        links = 0
        while waiting:
            name = waiting.pop()
            if name == "..":
                path = path if path.endswith(marks.DEEP) else path.rpartition("/")[0]
                continue
            status = self.status(f"{path}/{name}") if waiting or follow else None
            if status and stat.S_ISLNK(status.st_mode) and (links := links + 1) <= _MOST_LINKS:
                target = os.readlink(f"{path}/{name}")
                waiting += marks.names(target)[::-1]
                path = "" if target.startswith("/") else path
            else:
                path += "/" + name
        return marks.tidy(path)

    def is_folder(self, path: str) -> bool:
        status = self.status(path)
        return stat.S_ISDIR(status.st_mode) if status else path in self.needs.folders

    def _is_leasable(self, path: str) -> bool:
        if len(path) > LONGEST_PATH or path.count("/") > 200 or path.count(marks.STAR) + path.count(marks.DEEP) > 24:
            return False
        if self.holds(path):
            return True
        # `rm -rf /` and `rm -rf ../*` reach the workspace, but hardly on purpose.
        return not marks.covers(path, self.workspace) and not any(marks.covers(folder, path) for folder in _OWN)

    def write(self, path: str) -> None:
        if self._is_leasable(path):
            self.needs.writes[path] = None

    def read(self, path: str) -> None:
        if not self.holds(path) and self._is_leasable(path):
            self.needs.reads[path] = None

    def entries(self, folder: str) -> list[str]:
        """What is in a folder, and what earlier parts of the command line will have put there."""
        if not self.holds(folder) or not marks.is_known(folder):
            return []
        try:
            with os.scandir(folder) as listing:
                found = {entry.name for entry in itertools.islice(listing, _MOST_ENTRIES)}
        except (OSError, ValueError):
            found = set()
        if len(found) == _MOST_ENTRIES:
            raise TooMany
        self.budget.spend(1 + (len(found) + len(self.needs.writes)) // 20)
        planned = (path[len(folder) + 1 :] for path in self.needs.writes if path.startswith(folder + "/"))
        return sorted(found | {name for path in planned if marks.is_known(name := path.partition("/")[0])})

    def glob(self, cwd: str, pattern: str) -> list[str]:
        """`pattern` is one for fnmatch, with slashes."""
        if not marks.is_known(cwd):
            raise TooMany
        found = ["/" if pattern.startswith("/") else ""]
        *folders, last = pattern.lstrip("/").split("/")
        for part, slash in [*((folder, "/") for folder in folders), (last, "")]:
            if not set(part) & set("*?["):
                found = [word + part + slash for word in found]
                continue
            found = [
                word + name + slash
                for word in found
                for name in fnmatch.filter(self.entries(self.resolve(cwd, word)), part)
                if (part[0] == "." or name[0] != ".") and (not slash or self.is_folder(self.resolve(cwd, word + name)))
            ]
            if len(found) > MOST_WORDS:
                raise TooMany
        return found

    def walk(
        self, cwd: str, root: str, enters: Callable[[str, int], bool]
    ) -> Iterator[tuple[str, int, os.stat_result | None]]:
        """Each word that `find` would look at, with its depth. What has no status is yet to be made."""
        waiting = [(root, self.resolve(cwd, root, follow=root.endswith("/")), 0)]
        for _ in range(_MOST_ENTRIES):
            if not waiting:
                return
            word, path, depth = waiting.pop()
            yield word, depth, self.status(path)
            if enters(word, depth) and self.is_folder(path):
                waiting += [(f"{word.rstrip('/')}/{n}", f"{path}/{n}", depth + 1) for n in self.entries(path)[::-1]]
        raise TooMany
