"""Finds what git ignores in a workspace, for `{ignored}`. It runs with the caller's rights."""

import collections
import os
import subprocess
from collections.abc import Iterable, Mapping

from intentcage.daemon.files import confined_git
from intentcage.daemon.files.git_settings import text_of
from intentcage.daemon.files.tree import lineage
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


def _listed(lists: Iterable[tuple[bytes, bytes]]) -> tuple[list[Pattern], list[Pattern]]:
    """Each list comes with the folder that it is for."""
    parsed = [ignored.parse(text_of(path), folder) for path, folder in lists]
    return [p for some, _ in parsed for p in some], [p for _, some in parsed for p in some]


def is_ignored(folder: bytes, top: bytes, git: bytes) -> bool:
    lists = [(above + b"/.gitignore", above) for above in lineage(os.path.dirname(folder)) if is_under(above, top)]
    named, excepted = _listed([(git + b"/info/exclude", top), *lists])
    return bool(Matcher((p, True) for p in named).covering(folder)) and not Matcher(
        (p, True) for p in excepted
    ).matching(folder)


def _tracked(tree: bytes, git: bytes) -> list[Pattern] | None:
    """A file that git tracks is not ignored, whatever the lists say. None if git cannot tell."""
    words = "ls-files", "-z", "--cached", "--ignored", "--exclude-standard"
    try:
        with confined_git.start(git, *words, work_tree=tree) as process:
            try:
                names = process.communicate(timeout=_SECONDS)[0].split(b"\0")[:-1]
            finally:
                process.kill()
    except (OSError, subprocess.TimeoutExpired):
        return None
    return None if process.returncode else [Pattern.exact(tree + b"/" + name) for name in names]


def find(
    top: bytes, lists: Iterable[bytes], repositories: Mapping[bytes, tuple[bytes, ...]], installed: Iterable[bytes]
) -> Ignored:
    """`lists` are the folders with a .gitignore, and `installed` those that hold an environment's packages."""
    by_tree = collections.defaultdict[bytes, list[tuple[bytes, bytes]]](list)
    by_tree[top] = []
    for folder in lists:
        tree = next((above for above in lineage(folder) if above in repositories), top)
        by_tree[tree].append((folder + b"/.gitignore", folder))
    named = list[Pattern]()
    excepted = list[Pattern]()
    for tree, own in list(by_tree.items())[:_MOST_REPOSITORIES]:
        folders = repositories[tree]
        more, exceptions = _listed([(folders[0] + b"/info/exclude", tree), *own])
        tracked = _tracked(tree, folders[-1]) if more and os.path.exists(folders[-1] + b"/index") else []
        if tracked is not None:
            named += more
            excepted += exceptions + tracked
    if not named or len(excepted) > MOST_PATTERNS:
        return Ignored()
    excepted += [patterns.parse(f"**/{name}").beneath(Pattern.exact(top)) for name in _INSTALLED]
    return Ignored(tuple(dict.fromkeys(named))[:MOST_PATTERNS], (*excepted, *map(Pattern.exact, installed)))
