"""Finds the git folders that belong to a workspace: gitrepository-layout(5). It runs with the caller's rights.

A `.git` file may have been written by an earlier command, so a folder that it names outside the workspace counts only
if that folder vouches for the workspace in turn.
"""

import contextlib
import itertools
import os
import re

from intentcage.daemon.files.findings import Git
from intentcage.daemon.files.tree import lineage
from intentcage.daemon.git import ignoring, references
from intentcage.daemon.git.git_settings import text_of, values
from intentcage.kernel.inodes import birth_ns
from intentcage.policy.git import config
from intentcage.policy.patterns import is_under

_SAME_RUN_NS = 2_000_000_000
_MOST_TIPS = 2000
_MOST_STASHES = 100
_LOG_END = 1 << 14  # about a hundred entries
_IN_LOG = re.compile(rb"(?m)^[0-9a-f]+ ([0-9a-f]{40}(?:[0-9a-f]{24})?) ")
_NO_PROJECT = re.compile(rb"/(?:root|home(?:/[^/]+)?|tmp|var|var/tmp|dev|dev/shm|run|usr|usr/local|etc)")
_COMMIT = re.compile(rb"[0-9a-f]{40}(?:[0-9a-f]{24})?")


def _text(*names: bytes) -> bytes:
    return text_of(*names).strip()


def _values(folder: bytes, kind: str) -> list[bytes]:
    return values(config.readable(text_of(folder, b"config")), kind)


def _resolve(base: bytes, path: bytes) -> bytes:
    return os.path.realpath(os.path.join(base, path.replace(b"\0", b"")[:4096]))


def _is_bare(folder: bytes) -> bool:
    return b"true" in _values(folder, "core.bare")


def _vouches(folder: bytes, common: bytes, workspace: bytes) -> bool:
    pointer = workspace + b"/.git"
    if common != folder:  # a linked worktree
        back = _text(folder, b"gitdir")
        return os.path.dirname(folder) == common + b"/worktrees" and _resolve(folder, back) == pointer
    if worktrees := _values(folder, "core.worktree"):  # a submodule
        return _resolve(folder, worktrees[-1]) == workspace
    # --separate-git-dir leaves no name of the workspace. But git writes the pointer just before it makes `objects`,
    # and nobody can set either time afterwards.
    born = birth_ns(folder + b"/objects")
    unclaimed = os.path.basename(folder) != b".git" and not _is_bare(folder)
    return unclaimed and born is not None and 0 <= born - os.lstat(pointer).st_ctime_ns <= _SAME_RUN_NS


def tips(folders: tuple[bytes, ...]) -> bytes:
    """Read from the files, since starting git would slow down every sandbox's start."""
    named: dict[bytes, bytes] = {}
    stashes: list[tuple[bytes, bytes]] = []
    with contextlib.suppress(OSError, ValueError):
        named = references.read(folders)
        stashes = references.Store(folders[0]).stashes()
    head = named.get(b"HEAD", b"")
    current = named.get(head.removeprefix(b"ref: "), head)
    former = _IN_LOG.findall(text_of(folders[-1], b"logs/HEAD")[-_LOG_END:])
    first = current if _COMMIT.fullmatch(current) else b"0" * 40
    branches = sorted(named, key=lambda name: not name.startswith(b"refs/heads/"))
    others = (named[name] for name in branches if name.startswith(b"refs/") and _COMMIT.fullmatch(named[name]))
    found = dict.fromkeys([first, *(commit for commit, _ in stashes[-_MOST_STASHES:]), *former, *others])
    return b"".join(commit + b"\n" for commit in itertools.islice(found, _MOST_TIPS))


def discover(workspace: bytes) -> Git:
    pointer = workspace + b"/.git"
    folders: tuple[bytes, ...] = (pointer,)
    if not os.path.lexists(pointer):
        return Git((workspace,) if os.path.isdir(workspace + b"/objects") and _is_bare(workspace) else folders)
    if os.path.islink(pointer) or not os.path.isdir(pointer):
        folder = _resolve(workspace, _text(pointer).removeprefix(b"gitdir:").strip() or pointer)
        common = _resolve(folder, _text(folder, b"commondir"))
        whole = os.path.isfile(folder + b"/HEAD") and os.path.isdir(common + b"/objects")
        inside = all(is_under(path, workspace) and path != workspace for path in (folder, common))
        if not whole or not (inside or _vouches(folder, common, workspace)):
            return Git(
                folders, warning=".git names a folder that does not name the workspace in turn, so it is not shown"
            )
        folders = tuple(dict.fromkeys((common, folder)))
    return Git(folders)


def top_above(workspace: bytes, home: bytes) -> bytes:
    """The work tree that the workspace is a folder in, if a sandbox may see it.

    A repository of a home or of the system holds what is no part of the project. So may one that ignores the folder.
    """
    own = os.stat(workspace)
    for top in lineage(workspace):
        if not top or _NO_PROJECT.fullmatch(top) or is_under(os.path.realpath(home), top):
            break
        if ((status := os.stat(top)).st_dev, status.st_uid) != (own.st_dev, own.st_uid):
            break
        if os.path.lexists(top + b"/.git"):
            git = discover(top)
            whole = not git.warning and os.path.isfile(git.folders[-1] + b"/HEAD")
            inside = top != workspace and not any(is_under(workspace, folder) for folder in git.folders)
            return top if whole and inside and not ignoring.is_ignored(workspace, top, git.folders[0]) else b""
    return b""
