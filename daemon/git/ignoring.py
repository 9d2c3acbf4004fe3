"""Finds what git ignores in a workspace, for `{ignored}`. It runs with the caller's rights."""

import os
import subprocess
from collections.abc import Callable, Iterable, Mapping

from intentcage.daemon.files.tree import lineage
from intentcage.daemon.git import confined_git
from intentcage.daemon.git.git_settings import text_of
from intentcage.policy import patterns
from intentcage.policy.git import ignored
from intentcage.policy.matcher import Matcher
from intentcage.policy.patterns import Pattern, is_under
from intentcage.policy.places import Ignored

MOST_PATTERNS = 5000

_MOST_REPOSITORIES = 8
_SECONDS = 10
# The host runs this code, and the history skips most of it.
_INSTALLED = """node_modules bower_components jspm_packages .pnp.* .pnpm-store .yarn site-packages __pypackages__ .venv
    venv .eggs .pixi .conda vendor .git""".split()  # noqa: SIM905


def _listed(lists: Iterable[tuple[bytes, bytes]], *, to_hide: bool = False) -> tuple[list[Pattern], list[Pattern]]:
    """Each list comes with the folder that it is for."""
    parsed = [ignored.parse(text_of(path), folder, to_hide=to_hide) for path, folder in lists]
    return [p for some, _ in parsed for p in some], [p for _, some in parsed for p in some]


def _covering(named: Iterable[Pattern]) -> Callable[[bytes], object]:
    return Matcher((pattern, True) for pattern in named).covering


def is_ignored(folder: bytes, top: bytes, git: bytes) -> bool:
    lists = [(above + b"/.gitignore", above) for above in lineage(os.path.dirname(folder)) if is_under(above, top)]
    named, excepted = _listed([(git + b"/info/exclude", top), *lists])
    return bool(_covering(named)(folder)) and not Matcher((pattern, True) for pattern in excepted).matching(folder)


def _tracked(tree: bytes, git: bytes, *options: str) -> list[bytes] | None:
    """A file that git tracks is not ignored, whatever the lists say. None if git cannot tell."""
    if not os.path.exists(git + b"/index"):
        return []
    try:
        with confined_git.start(git, "ls-files", "-z", "--cached", *options, work_tree=tree) as process:
            try:
                names = process.communicate(timeout=_SECONDS)[0].split(b"\0")[:-1]
            finally:
                process.kill()
    except (OSError, subprocess.TimeoutExpired):
        return None
    return None if process.returncode else [tree + b"/" + name for name in names]


class Lists:
    """Those of a work tree `top`, and of the repositories in it."""

    def __init__(
        self,
        top: bytes,
        folders: Iterable[bytes],
        repositories: Mapping[bytes, tuple[bytes, ...]],
        own: Iterable[bytes],
    ) -> None:
        """`folders` have a .gitignore, and `own` hold an environment's packages."""
        self._top = top
        self._git = {tree: repositories[tree][-1] for tree in (top, *repositories)}
        self._lists = [(each[0] + b"/info/exclude", tree) for tree, each in repositories.items()]
        self._lists += [(folder + b"/.gitignore", folder) for folder in folders]
        self._installed = [patterns.parse(f"**/{name}").beneath(Pattern.exact(top)) for name in _INSTALLED]
        self._installed += map(Pattern.exact, own)

    def to_write(self) -> Ignored:
        """The git of `top` knows which of its files the lists name. That of a repository inside does not."""
        named, excepted = _listed(self._lists)
        if not named:
            return Ignored()
        covers = _covering(named)
        for number, (tree, git) in enumerate(self._git.items()):
            options = ["--ignored", "--exclude-standard"] if tree == self._top else []
            tracked = _tracked(tree, git, *options) if number < _MOST_REPOSITORIES else None
            excepted += map(Pattern.exact, [tree] if tracked is None else filter(covers, tracked))
        if len(excepted) > MOST_PATTERNS:
            return Ignored()
        return Ignored(tuple(dict.fromkeys(named))[:MOST_PATTERNS], (*excepted, *self._installed))

    def to_hide(self, callers: Iterable[bytes]) -> Ignored:
        """With the caller's own lists. Where there are too many patterns, all is hidden."""
        named, excepted = _listed([*self._lists, *((path, self._top) for path in callers)], to_hide=True)
        named = named if len(named) <= MOST_PATTERNS else [Pattern.exact(self._top)]
        tracked = filter(_covering(named), _tracked(self._top, self._git[self._top]) or ()) if named else ()
        return Ignored(tuple(named), (*self._installed, *map(Pattern.exact, tracked), *excepted)[:MOST_PATTERNS])
