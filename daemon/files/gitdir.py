"""Finds the git folders that belong to a workspace: gitrepository-layout(5). It runs with the caller's rights.

A `.git` file may have been written by an earlier command, so a folder that it names outside the workspace counts only
if that folder vouches for the workspace in turn.
"""

import contextlib
import os
import re

from intentcage.daemon.files.findings import Git
from intentcage.kernel.files import birth_ns, links_and_end, read_small
from intentcage.policy.patterns import is_under

_LARGEST_CONFIG = 1 << 20
_MOST_SETTINGS = 256
_SAME_RUN_NS = 2_000_000_000


def _text(*names: bytes) -> bytes:
    path = os.path.join(*names)
    try:
        return read_small(path, limit=_LARGEST_CONFIG).strip() if os.path.isfile(path) else b""
    except OSError:
        return b""


def _values(config: bytes, key: bytes) -> list[bytes]:
    found = re.findall(rb'(?im)^(?:[ \t]*\[[^\]\n]*\])?[ \t]*%s[ \t]*=[ \t]*(?:"([^"\n]*)"|([^#;\n]*))' % key, config)
    return [value for quoted, plain in found[:_MOST_SETTINGS] if (value := quoted or plain.strip())]


def _resolve(base: bytes, path: bytes) -> bytes:
    return os.path.realpath(os.path.join(base, path.replace(b"\0", b"")[:4096]))


def _is_bare(folder: bytes) -> bool:
    return b"true" in _values(_text(folder, b"config"), b"bare")


def _vouches(folder: bytes, common: bytes, workspace: bytes) -> bool:
    pointer = workspace + b"/.git"
    if common != folder:  # a linked worktree
        back = _text(folder, b"gitdir")
        return os.path.dirname(folder) == common + b"/worktrees" and _resolve(folder, back) == pointer
    if worktrees := _values(_text(folder, b"config"), b"worktree"):  # a submodule
        return _resolve(folder, worktrees[-1]) == workspace
    # --separate-git-dir leaves no name of the workspace. But git writes the pointer just before it makes `objects`,
    # and nobody can set either time afterwards.
    born = birth_ns(folder + b"/objects")
    unclaimed = os.path.basename(folder) != b".git" and not _is_bare(folder)
    return unclaimed and born is not None and 0 <= born - os.lstat(pointer).st_ctime_ns <= _SAME_RUN_NS


def _settings(folders: tuple[bytes, ...], workspace: bytes) -> tuple[bytes, ...]:
    """Hooks and config that lie elsewhere, by core.hooksPath, include.path or a symbolic link."""
    named: set[bytes] = set()

    def note(base: bytes, path: bytes) -> bytes:
        named.update(way := links_and_end(os.path.join(base, path.replace(b"\0", b"")[:4096])))
        return way[-1]

    configs = [note(folder, name) for folder in folders for name in (b"config", b"config.worktree")]
    hooks = [note(folder, b"hooks") for folder in folders]
    for config in configs:  # it grows as we go
        text = _text(config)
        hooks += [note(workspace, value) for value in _values(text, b"hookspath")]
        for value in _values(text, b"path"):
            if len(configs) < _MOST_SETTINGS and (path := note(os.path.dirname(config), value)) not in configs:
                configs.append(path)
    for folder in hooks[:_MOST_SETTINGS]:
        with contextlib.suppress(OSError):
            for name in os.listdir(folder)[:_MOST_SETTINGS]:
                note(folder, name)
    found = [path for path in named if is_under(path, workspace) and path != workspace]
    return tuple(path for path in found if not any(is_under(path, folder) for folder in folders))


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
    return Git(folders, _settings(folders, workspace))
