"""Records the values of the refs that a step updates. Saving their files is not enough: git packs and compacts them.

A ref has the name that git gives it across work trees, such as `refs/heads/main` or `worktrees/side/HEAD`.
"""

import contextlib
import os
import re
import time
from collections.abc import Iterable, Iterator

from intentcage.daemon.git.references import STASH, Store
from intentcage.daemon.stores.history.unprivileged import git_folders, journal
from intentcage.daemon.stores.history.unprivileged.git_folders import Part

HEAD = b"HEAD"
SYMBOLIC = b"ref: "

_MAY_NAME = re.compile(rb"(?s).*/(?:HEAD|packed-refs|tables\.list|index|refs/.*(?<!\.lock))")
_OF_A_WORK_TREE = re.compile(rb"(?s)(worktrees/[^/]+)/(.*)")
_SCRATCH = b"ORIG_HEAD", b"AUTO_MERGE", b"REBASE_HEAD"

Values = dict[bytes, bytes]


def place_of(common: bytes, name: bytes) -> tuple[bytes, bytes]:
    """The git folder that stores the ref, and the ref's name within that folder."""
    found = _OF_A_WORK_TREE.fullmatch(name)
    return (common + b"/" + found[1], found[2]) if found else (common, name)


def prefix_of(folder: bytes) -> bytes:
    common = git_folders.common_of(folder)
    return b"" if common == folder else folder[len(common) + 1 :] + b"/"


def _with_stashes(store: Store, name: bytes, value: bytes) -> bytes:
    """The stash list is the reflog of refs/stash. So that ref's value here has one line per stash, newest first."""
    lines = [b" ".join(entry) for entry in reversed(store.stashes())] if name == STASH else []
    return b"\n".join(lines) or value


def values_of(common: bytes, names: Iterable[bytes]) -> Values:
    """The values of these refs, omitting missing ones. Raises OSError or ValueError."""
    stores: dict[bytes, Store] = {}
    found = {}
    for name in names:
        folder, inner = place_of(common, name)
        store = stores.get(folder) or stores.setdefault(folder, Store(folder))
        if value := store.get(inner):
            found[name] = _with_stashes(store, inner, value)
    return found


def all_in(folder: bytes) -> Values:
    store = Store(folder)
    prefix = prefix_of(folder)
    every = store.all().items()
    return {prefix + name: _with_stashes(store, name, value) for name, value in every if name not in _SCRATCH}


def heads_of(common: bytes) -> Values:
    """Each work tree's HEAD, and the branches that those point to."""
    names = [HEAD]
    with contextlib.suppress(FileNotFoundError):
        names += [b"worktrees/%s/HEAD" % name for name in os.listdir(common + b"/worktrees")]
    heads = values_of(common, names)
    return heads | values_of(common, (x.removeprefix(SYMBOLIC) for x in heads.values() if x.startswith(SYMBOLIC)))


class _Opened:
    """A ref file that is about to change, with the ref values that it holds now."""

    def __init__(self, path: bytes, folder: bytes, *, was_absent: bool) -> None:
        self.time = time.time_ns()
        self.folder = folder
        self.values = self.read(path, folder) if folder else {}
        self.packed = Store(folder).packed() if folder and path.endswith(b"/packed-refs") else {}
        if was_absent and folder and not path.endswith(b"/index"):  # the broker may have created it already
            packed = {} if path.endswith(b"/packed-refs") else Store(folder).packed()
            self.values = {name: packed[name] for name in self.values if name in packed}

    @staticmethod
    def read(path: bytes, folder: bytes) -> Values:
        inner = path[len(folder) + 1 :].removeprefix(b"logs/")
        if git_folders.part_of(path, folder) is not Part.REFERENCE:
            return {}
        if inner in (b"packed-refs", b"reftable/tables.list"):
            return all_in(folder)
        return values_of(git_folders.common_of(folder), [prefix_of(folder) + inner])


class Pointers:
    def __init__(self) -> None:
        self._opened: dict[bytes, _Opened] = {}
        self.failed = False  # if set, only the saved files show what the step did to refs

    def before(self, path: bytes, *, was_absent: bool = False) -> None:
        if path not in self._opened and _MAY_NAME.fullmatch(path):
            try:
                self._opened[path] = _Opened(path, git_folders.nearest(path), was_absent=was_absent)
            except (OSError, ValueError):
                self.failed = True

    def after(self, path: bytes) -> Iterator[journal.Pointed]:
        """Yields the ref updates, once the step is done with the path."""
        if not (opened := self._opened.pop(path, None)):
            return
        folder = max(opened.folder, git_folders.nearest(path), key=len)  # it may have been created or removed meanwhile
        if not folder or git_folders.part_of(path, folder) not in (Part.REFERENCE, Part.INDEX):
            return
        common = git_folders.common_of(folder)
        try:
            old = opened.values
            new = opened.read(path, folder)
            names = old.keys() | new.keys()
            if path.endswith(b"/packed-refs"):
                names &= {name for name, _ in opened.packed.items() ^ Store(folder).packed().items()}
            moves = {name: (old.get(name), new.get(name)) for name in names if old.get(name) != new.get(name)}
            yield journal.Pointed(common, opened.time, time.time_ns(), moves, heads_of(common))
        except (OSError, ValueError):
            self.failed = True
