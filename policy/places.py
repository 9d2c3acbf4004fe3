"""Where one sandbox's workspace, home and host trees lie, and so what the patterns of the rules mean in it."""

import enum
import functools
import re
from collections.abc import Iterable, Mapping

import msgspec

from intentcage.policy import stdlib
from intentcage.policy.hosts import HostPattern
from intentcage.policy.patterns import ANY_NAMES, Pattern, is_under
from intentcage.policy.rules import GIT, IGNORED, IMAGE, Template
from intentcage.protocol.errands import Errand
from intentcage.protocol.messages import Isolation

_start = functools.lru_cache(8)(Pattern.exact)


Owners = tuple[tuple[tuple[int, int], tuple[int, int]], ...]  # a user and a group, and as the sandbox sees them


class Ignored(msgspec.Struct, frozen=True):
    """What git ignores. The exceptions are its own, the files that it tracks, and the code of installed packages."""

    named: tuple[Pattern, ...] = ()
    excepted: tuple[Pattern, ...] = ()


class Layer(msgspec.Struct, frozen=True):
    """Where a sandbox has its image. Changes there go to a layer of its own, and not into the history."""

    root: bytes = b""
    trees: tuple[bytes, ...] = ()  # they come last in the floor's
    beneath: tuple[bytes, ...] = ()  # what else is mounted in those

    @property
    def is_whole(self) -> bool:
        """Whether the sandbox is a machine: it has no file of the host's, and its workspace lies in the image."""
        return self.trees == (b"/",)

    def holds(self, path: bytes) -> bool:
        inside = path.startswith(self.trees) and any(is_under(path, tree) for tree in self.trees)
        return inside and not (path.startswith(self.beneath) and any(is_under(path, each) for each in self.beneath))

    def has(self, path: bytes) -> bool:
        """With a machine's workspace and private folders."""
        return self.is_whole or self.holds(path)


class Had(enum.Enum):
    """How a sandbox has a folder beside its workspace."""

    ADDED = enum.auto()  # like the workspace
    SHOWN = enum.auto()  # in the floor, and named by no intent that writes the workspace
    LEASED = enum.auto()  # only while a lease names it. The forbids go on holding there


class Beside(msgspec.Struct, frozen=True):
    path: bytes
    had: Had
    own_modules: frozenset[bytes] = frozenset()

    @property
    def spelt(self) -> bytes:
        """As `as_given` reads it."""
        return self.path + (
            b":ro" if self.had is Had.SHOWN else b":rw" if self.path.endswith((b":ro", b":rw")) else b""
        )


def as_given(text: str) -> tuple[str, Had]:
    """A folder of --add-dir. `:rw` is for one whose own name ends with `:ro`."""
    return re.sub(r":r[ow]\Z", "", text), Had.SHOWN if text.endswith(":ro") else Had.ADDED


class Places(msgspec.Struct, frozen=True):
    workspace: bytes
    home: bytes  # the caller's, on the host
    alias: bytes = b""  # the path by which the caller named the workspace, if a symbolic link led there
    above: bytes = b""  # the top of the repository, if the workspace is a folder in one
    trees: tuple[bytes, ...] = ()  # the other host trees of the floor
    git: tuple[bytes, ...] = ()
    git_settings: tuple[bytes, ...] = ()  # hooks and config that the repository keeps outside its git folder
    git_configs: tuple[bytes, ...] = ()  # the files that git reads as config, which may hold logins
    hook_folders: tuple[bytes, ...] = ()  # where in every work tree the caller's own settings have hooks
    repositories: tuple[bytes, ...] = ()  # the git folders that were in the workspace
    strangers: tuple[bytes, ...] = ()  # those that no work tree uses, and that would run a program
    work_trees: tuple[tuple[bytes, bytes], ...] = ()  # each git folder whose branches are checked, with its work tree
    own_modules: frozenset[bytes] = frozenset()  # the standard modules of Python that the workspace already hides
    links: tuple[tuple[bytes, bytes], ...] = ()  # each link that a forbid may name, with a path that it leads to
    ignored: Ignored = Ignored()
    hidden_above: Ignored = Ignored()  # what git ignores in the repository above, by the caller's own list too
    owners: Owners = ()
    caches: tuple[bytes, ...] = ()  # where they are mounted. They are the sandbox's own, like its home
    substitutes: bytes = b""  # the folder, in those, for what `discard` keeps from the host
    ignores_case: bool = False  # the workspace's file system does, somewhere
    indexes: tuple[HostPattern, ...] = ()  # what `{indexes}` names
    index_paths: tuple[tuple[str, Pattern], ...] | None = None  # all that may be asked of some of those
    sources: tuple[HostPattern, ...] = ()  # those of the image's apt, which get none of an index's trust
    remotes: tuple[str, ...] = ()  # the URLs, without logins, that the repository had and that no sandbox added
    submodules: tuple[str, ...] = ()  # the URLs of those that lie on the host of such a remote
    own_files: tuple[bytes, ...] = ()  # the rules file, the log and the socket
    isolation: Isolation = Isolation.NAMESPACE
    layer: Layer = Layer()
    beside: tuple[Beside, ...] = ()
    other_home: bytes = b""  # of the caller's $HOME and the one in /etc/passwd, that which is not `home`
    inner_home: bytes = b""  # where the sandbox has its private one
    toolchains: tuple[bytes, ...] = ()  # with the system's trees, and also those that lie in an added folder
    linked: tuple[tuple[bytes, bytes], ...] = ()  # each .pth file of the workspace, with a folder outside that it names
    errands: tuple[Errand, ...] = ()  # those for which a command can ask, each at a socket of its own
    forges: tuple[str, ...] = ()  # the hosts of the remotes for which the caller's gh has a login

    @property
    def top(self) -> bytes:
        return self.above or self.workspace

    @property
    def homes(self) -> tuple[bytes, ...]:
        return (self.home, self.other_home) if self.other_home else (self.home,)

    @property
    def workspaces(self) -> tuple[bytes, ...]:
        """The workspace, and the folders that were added to it."""
        return self.workspace, *(each.path for each in self.beside if each.had is Had.ADDED)

    @property
    def projects(self) -> tuple[bytes, ...]:
        """The folders in which the forbids hold as in the workspace."""
        return self.top, *(each.path for each in self.beside)

    @property
    def shown_own_files(self) -> tuple[bytes, ...]:
        """In a machine those paths are the image's."""
        return () if self.layer.is_whole else self.own_files

    def in_project(self, path: bytes) -> bool:
        return any(is_under(path, each) for each in self.projects)

    @property
    def trees_in_caches(self) -> list[bytes]:
        """The host's trees that are mounted in a cache, as a toolchain in ~/.cache is."""
        return [tree for tree in (self.workspace, *self.trees) if any(is_under(tree, each) for each in self.caches)]

    def is_in_cache(self, path: bytes) -> bool:
        inside = path.startswith(self.caches) and any(is_under(path, cache) for cache in self.caches)
        tree = self.tree_of(path) if inside else None
        return inside and (tree is None or tree not in self.trees_in_caches)

    def bind(self, pattern: Pattern) -> Pattern:
        """The same pattern, starting at the root."""
        if pattern.start != "root":
            return pattern.beneath(_start(self.workspace if pattern.start == "workspace" else self.home))
        if self.alias and is_under(pattern.prefix, self.alias):
            rest = pattern.names[len(Pattern.exact(self.alias).names) :]
            return Pattern(rest, folder=pattern.folder).beneath(Pattern.exact(self.workspace))
        return pattern

    def expand(
        self, templates: Iterable[Template], values: Mapping[str, Iterable[Pattern]] | None = None
    ) -> tuple[Pattern, ...]:
        found: list[Pattern] = []
        for template in templates:
            if template.parameter is None:
                found += self.bind_all([template.pattern])
            else:
                given = (values or {}).get(template.parameter)
                found += map(template.pattern.beneath, self._built_in(template.parameter) if given is None else given)
        return tuple(dict.fromkeys(found))

    def _built_in(self, parameter: str) -> Iterable[Pattern]:
        if parameter == GIT:
            return [Pattern.exact(folder, folder=True) for folder in self.git]
        if parameter == IMAGE:
            return [Pattern.exact(self.layer.root, folder=True)] if self.layer.root else []
        if parameter == IGNORED:
            return filter(None, (_in(top, pattern) for top in self.workspaces for pattern in self.ignored.named))
        tops = (self.workspace, self.own_modules), *((each.path, each.own_modules) for each in self.beside)
        return (pattern for top, own in tops for pattern in stdlib.shadowing(top, own))

    def bind_all(self, patterns: Iterable[Pattern]) -> tuple[Pattern, ...]:
        """What is said of the workspace is said of each added folder too."""
        found = []
        for pattern in patterns:
            found.append(self.bind(pattern))
            if self.beside and pattern.start == "workspace":
                found += (pattern.beneath(_start(added)) for added in self.workspaces[1:])
        return tuple(found)

    def shown(self, path: bytes) -> bytes:
        """A path as a person would type it in the workspace."""
        return (path[len(self.workspace) + 1 :] or b".") if is_under(path, self.workspace) else path

    def tree_of(self, path: bytes) -> bytes | None:
        """The innermost tree of the floor that holds this path."""
        return max((tree for tree in (self.workspace, *self.trees) if is_under(path, tree)), key=len, default=None)

    def outside_floor(self, patterns: Iterable[Pattern]) -> set[bytes]:
        """Where those patterns start that no tree of the floor holds."""
        return {pattern.prefix for pattern in patterns if self.tree_of(pattern.prefix) is None}


def _in(folder: bytes, pattern: Pattern) -> Pattern | None:
    """What a pattern from a folder above says of this one."""
    if is_under(pattern.prefix, folder):
        return pattern
    rest = pattern.names[len(Pattern.exact(pattern.prefix).names) :]
    if rest[:1] == (ANY_NAMES,) and is_under(folder, pattern.prefix):
        return Pattern(rest, folder=pattern.folder).beneath(Pattern.exact(folder))
    return None


IMAGINED = Places(
    b"/workspace",
    b"/home/user",
    trees=(b"/usr", b"/bin", b"/sbin", b"/lib", b"/lib64", b"/etc"),
    git=(b"/workspace/.git",),
    toolchains=(b"/usr", b"/bin", b"/sbin", b"/lib", b"/lib64", b"/etc"),
)
"""For what must not depend on the machine: warnings, examples and learnt rules."""
