"""Looks at a workspace before a sandbox is built around it. It is a job, since commands may have written anything."""

import collections
import contextlib
import itertools
import os
from collections.abc import Callable, Iterator, Sequence

from intentcage.daemon.files.findings import Findings, Git, Repository
from intentcage.daemon.files.listings import Listings
from intentcage.daemon.git import git_settings, gitdir, ignoring, neighbours
from intentcage.daemon.git.git_home import GitHome
from intentcage.daemon.git.git_settings import Configs
from intentcage.kernel.files import links_and_end
from intentcage.policy import stdlib
from intentcage.policy.decide import Policy
from intentcage.policy.git import inert
from intentcage.policy.patterns import is_under
from intentcage.policy.places import Ignored, Places
from intentcage.policy.rules import Access, Rules

_MOST_WITH_TIPS = 64
_SIGNING = ("user.signingkey", "commit.gpgsign", "tag.gpgsign", "gpg.format")
_TELLING = frozenset(b".gitignore pyvenv.cfg conda-meta .git objects refs HEAD commondir".split())


class _Walk:
    def __init__(self, workspace: bytes, manifests: frozenset[bytes], store: int | None) -> None:
        listings = Listings(workspace, manifests | _TELLING, store)
        names = {folder: set(each.wanted) for folder, each in listings.all.items() if each.wanted}

        def having(*ways: set[bytes]) -> list[bytes]:
            return [folder for folder, some in names.items() if any(way <= some for way in ways)]

        self.manifests = manifests.intersection(itertools.chain(*names.values()))
        self.ignore_lists = having({b".gitignore"})
        self.environments = having({b"pyvenv.cfg"}, {b"conda-meta"})
        self.worktrees = having({b".git"})
        self.bare = having({b"objects", b"refs"}, {b"HEAD", b"commondir"})
        self.links = [link for each in listings.all.values() for link in each.links]
        self.ignores_case = any(each.ignores_case for each in listings.all.values())
        self.twins = listings.twins


def _is_harmless(folder: bytes) -> bool:
    with contextlib.suppress(OSError):
        if not all(name.endswith(b".sample") for name in os.listdir(folder + b"/hooks")):
            return False
    texts = (git_settings.text_of(folder, name) for name in (b"config", b"config.worktree"))
    return not os.path.lexists(folder + b"/commondir") and not any(inert.objection(b"", t, is_new=True) for t in texts)


def _git(workspace: bytes, walk: _Walk, home: bytes, own_configs: Sequence[bytes]) -> tuple[Git, ignoring.Lists]:
    top = gitdir.discover(workspace)
    inherited = Configs(own_configs, home)
    repositories = {tree: gitdir.discover(tree).folders for tree in walk.worktrees} | {workspace: top.folders}
    named = set(inherited.named)
    files = list(inherited.files)
    for worktree, folders in repositories.items():
        own = Configs([os.path.join(each, name) for each in folders for name in (b"config", b"config.worktree")], home)
        own.note_programs(worktree, folders, inherited.settings)
        named |= {path for path in own.named if not any(is_under(path, folder) for folder in folders)}
        files += own.files
        if worktree == workspace:
            remotes = git_settings.remotes(own, inherited.settings)
            signs = any(each.kind in _SIGNING for each in inherited.settings + own.settings)
    hooks = map(os.path.normpath, git_settings.values(inherited.settings, "core.hookspath"))
    git = Git(
        folders=top.folders,
        settings=tuple(path for path in named if is_under(path, workspace) and path != workspace),
        warning=top.warning,
        signs=signs,
        remotes=remotes + git_settings.submodules(workspace, remotes),
        configs=tuple(filter(os.path.isfile, files)),
        hook_folders=tuple(path for path in hooks if not path.startswith((b"/", b"~", b"..")) and path != b"."),
        repositories=tuple(dict.fromkeys([*(each[0] for each in repositories.values()), *walk.bare])),
        strangers=tuple(each for each in walk.bare if each not in top.folders and not _is_harmless(each)),
        work_trees={
            tree: Repository(repositories[tree], gitdir.tips(repositories[tree]))
            for tree in walk.worktrees[:_MOST_WITH_TIPS]
        },
    )
    return git, ignoring.Lists(workspace, walk.ignore_lists, repositories, walk.environments)


def _other_names(twins: list[tuple[bytes, bytes]], forbidden: Callable[[bytes], bool]) -> Iterator[tuple[bytes, bytes]]:
    """Each forbidden path, with each hard link to it."""
    files = collections.defaultdict[bytes, list[bytes]](list)
    for first, other in twins:
        files[first].append(other)
    for first, others in files.items():
        for name in list(filter(forbidden, (first, *others)))[:8]:
            with contextlib.suppress(OSError):
                yield from ((name, each) for each in (first, *others) if each != name and os.path.samefile(name, each))


def _own_modules(workspace: bytes) -> frozenset[bytes]:
    names = os.listdir(workspace)
    packages = (
        name for name in stdlib.MODULES.intersection(names) if os.path.lexists(b"%s/%s/__init__.py" % (workspace, name))
    )
    return stdlib.MODULES.intersection([*packages, *(name[:-3] for name in names if name.endswith(b".py"))])


def survey(
    store: int | None,
    workspace: bytes,
    rules: Callable[[], Rules],
    home: bytes,
    own_configs: Sequence[bytes],
    alone: bool = False,
    manifests: frozenset[bytes] = frozenset(),
) -> Findings:
    """Of the links below the top, only those are told that have a forbidden name: there may be very many.

    `alone`: no repository above counts. A staged sandbox could not write one, so it does not see one.
    `store`: the caller's folder of listings.
    """
    above = b"" if alone else gitdir.top_above(workspace, home)
    top = above or workspace
    walk = _Walk(top, manifests, store)
    links = [link for link in walk.links if os.path.dirname(link) == workspace]
    deeper = [link for link in walk.links if os.path.dirname(link) != workspace]
    twins = []
    if deeper or walk.twins:
        policy = Policy(rules(), Places(workspace, home, above=above, ignores_case=walk.ignores_case))
        links += [link for link in deeper if policy.forbidding(Access.WRITE, link)]
        twins = list(_other_names(walk.twins, lambda path: bool(policy.forbidding(Access.WRITE, path))))
    git, lists = _git(top, walk, home, own_configs)
    own = GitHome(own_configs, home)
    return Findings(
        git=git,
        links=(*((link, path) for link in links for path in links_and_end(link)[1:]), *twins),
        ignores_case=walk.ignores_case,
        own_modules=_own_modules(workspace),
        above=above,
        ignored=lists.to_write(),
        hidden_above=lists.to_hide(own.ignore_lists) if above else Ignored(),
        manifests=walk.manifests,
        home_files=tuple(own.files),
        authorities=own.authorities,
        hooks=tuple(own.hooks),
        other_work_trees=neighbours.other_work_trees(git.repositories),
        linked=neighbours.editable_installs(walk.environments, top),
    )
