"""Decides which paths the history skips, and which count as build output. A file that git tracks is neither."""

import bisect
import contextlib
import glob
import os

from intentcage.daemon.files import copies
from intentcage.daemon.files.tree import lineage
from intentcage.daemon.git import gitdir, ignoring
from intentcage.kernel.files import read_small
from intentcage.policy.git import index
from intentcage.policy.history import HistoryRules, Skipping

_MOST_REMEMBERED = 10_000


def paths_in(raw: bytes) -> list[bytes]:
    with contextlib.suppress(ValueError):
        return [path.rstrip(b"/") for path, _, _ in index.entries(raw)]
    return []


class Tracked:
    def __init__(self) -> None:
        self._trees: dict[bytes, tuple[bytes, bytes] | None] = {}  # folder to its work tree and git folder
        self._listed: dict[bytes, tuple[object, list[bytes]]] = {}

    def forget_folders(self) -> None:
        self._trees.clear()

    def _tree_of(self, folder: bytes) -> tuple[bytes, bytes] | None:
        if len(self._trees) > _MOST_REMEMBERED:
            self._trees.clear()
        if folder not in self._trees:
            tree = next((each for each in lineage(folder) if os.path.lexists(each + b"/.git")), None)
            self._trees[folder] = (tree, gitdir.discover(tree).folders[-1]) if tree else None
        return self._trees[folder]

    def _paths(self, folder: bytes) -> list[bytes]:
        """The index's paths, sorted. A split index keeps most of them in sharedindex.*."""
        version = copies.version(os.stat(folder + b"/index"))
        if folder not in self._listed or self._listed[folder][0] != version:
            files = [folder + b"/index", *glob.glob(glob.escape(folder) + b"/sharedindex.*")]
            raws = (read_small(each, limit=min(os.path.getsize(each), index.LARGEST)) for each in files)
            self._listed[folder] = version, sorted(path for raw in raws for path in paths_in(raw))
        return self._listed[folder][1]

    def has(self, path: bytes) -> bool:
        """Whether git tracks this file, or one in this folder."""
        with contextlib.suppress(OSError):
            if found := self._tree_of(os.path.dirname(path)):
                paths = self._paths(found[1])
                inner = path[len(found[0]) + 1 :]
                after = [paths[(at := bisect.bisect_left(paths, x)) : at + 1] for x in (inner, inner + b"/")]
                return after[0] == [inner] or any(each.startswith(inner + b"/") for each in after[1])
        return False

    def is_ignored(self, path: bytes) -> bool:
        with contextlib.suppress(OSError):
            found = self._tree_of(os.path.dirname(path))
            return found is not None and not self.has(path) and ignoring.is_ignored(path, *found)
        return False


class Kinds:
    def __init__(self, rules: HistoryRules, workspace: bytes) -> None:
        """The rules' patterns start at the root."""
        self.tracked = Tracked()
        self._skipped = Skipping(rules.skip)
        self._outputs = Skipping(rules.outputs)
        self._is_off = self._skipped.top_of(workspace + b"/.git") is not None

    def is_named_to_skip(self, path: bytes) -> bool:
        return self._skipped.top_of(path) is not None

    def skipped_top(self, path: bytes) -> bytes | None:
        """The skipped path that equals or contains `path`, if any."""
        top = self._skipped.top_of(path)
        return None if top and not self._is_off and self.tracked.has(path) else top

    def is_output(self, path: bytes) -> bool:
        return self._outputs.top_of(path) is not None and not self.tracked.has(path)

    def is_source(self, path: bytes) -> bool:
        return not self.is_output(path) and not self.tracked.is_ignored(path)
