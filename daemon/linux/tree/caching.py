"""Mounts a sandbox's caches. Each is an overlay: its own writes, over earlier sandboxes', over the caller's downloads.

What a sandbox writes there reaches later ones only at its end, and only if it has `keep` set.
"""

import contextlib
import os
import re
from collections.abc import Sequence

from intentcage.broker.messages import RUN
from intentcage.daemon.files.findings import HomeFile
from intentcage.daemon.files.tree import is_folder
from intentcage.daemon.linux.tree import layout
from intentcage.daemon.linux.tree.host_trees import HostTrees
from intentcage.daemon.linux.tree.layout import AttachTree, LayoutStep, Share, Symlink
from intentcage.daemon.log.log import warn
from intentcage.daemon.stores.caches import layers
from intentcage.daemon.stores.caches.store import Cache, CacheStore
from intentcage.kernel import credentials, files, namespaces
from intentcage.kernel.files import closing
from intentcage.kernel.mounts import attach_at, empty_namespace
from intentcage.policy.patterns import is_under
from intentcage.policy.rules import Rules
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.messages import Downloads
from intentcage.protocol.words import os_bytes

_MOUNTED = RUN + b"/cache"
_UNMOUNTED = b"/var/tmp/cache"
_HOME = b"home"  # what ~/.cache leads to. Each tool has a folder beside it
_SUBSTITUTES = b"substitutes.d"  # no tool's name has a dot


def _checked(each: Downloads) -> tuple[bytes, bytes]:
    folder = os_bytes(each.folder, "a folder of downloads")
    plain = b"/" + os.path.normpath(folder).lstrip(b"/") == folder and len(folder) < files.PATH_MAX
    if not plain or not re.fullmatch(r"(?!home$)[a-z][a-z-]{0,31}", each.name):
        raise IntentcageError("downloads have a name of small letters and dashes, and an absolute folder")
    return each.name.encode(), folder


class Caches:
    """Made in a thread of its own."""

    def __init__(self, stack: contextlib.ExitStack, trees: HostTrees, rules: Rules, given: Sequence[Downloads]) -> None:
        self.keep = False
        self.steps: list[LayoutStep] = []
        self.mounted: list[bytes] = []
        self.warnings: list[str] = []
        self._stack = stack
        self._trees = trees
        self._most = rules.floor.cache
        self._cache: Cache | None = None
        self._overlaid: list[bytes] = []
        places = trees.places
        self._taken = taken = [
            *places.projects,
            *places.own_files,
            *(alias for alias, path in trees.aliases.items() if path != places.inner_home),
            *(places.bind(pattern).prefix for pattern, _ in rules.outside()),
        ]
        self._downloads = {name: (folder, each) for each in given for name, folder in [_checked(each)]}
        # The others cannot be at the caller's path, which something else of the sandbox's has or may get.
        self._in_place = {
            name
            for name, (folder, _) in self._downloads.items()
            if not layout.is_reserved(folder)
            and not any(is_under(folder, path) or is_under(path, folder) for path in taken)
            and not any(is_under(tree, folder) for tree in places.trees)
            and not any(other != name and is_under(folder, each[0]) for other, each in self._downloads.items())
        }
        self.top = _UNMOUNTED
        self._in_home = places.inner_home + b"/.cache"

    def mount(self, store: CacheStore, image: str) -> None:
        """Without this, or if it fails, the caches lie in the private tmpfs. Each image has its own."""
        trees = self._trees
        owner, groups = trees.caller.owner_of(os.fstat(trees.host_workspace))
        self._owner = owner, groups[0]
        try:
            with contextlib.ExitStack() as stack:
                self._cache = store.open(
                    stack, trees.caller.uid, trees.places.workspace, f"{owner} {trees.stage}{image}"
                )
                stack.callback(self._finish, self._cache)
                self._mount(stack, self._cache)
                self._stack.push(stack.pop_all())
        except OSError as problem:
            self._cache = None
            self.steps = []
            self.mounted = []
            self.warnings.append(
                f"caches will not last, since no overlay can be made in the state folder ({problem.strerror})"
            )
        else:
            self.top = _MOUNTED

    def _open(self, folder: bytes) -> int:
        """It must be the caller's own, since an overlay does not show the mode of a layer's top. And no link on its way
        may be one that a command could have made, since no forbid holds in a cache."""
        caller = self._trees.caller
        with caller.acting(self._trees.view), closing(os.open("/", os.O_PATH)) as root:
            way = files.links_and_end(folder)
            if any(is_under(step, path) or is_under(path, way[-1]) for step in way for path in self._taken):
                raise PermissionError
            source = files.openat2(root, way[-1] + b"/.", os.O_DIRECTORY, files.RESOLVE_NO_SYMLINKS)
        if caller.uid not in (0, os.fstat(source).st_uid):
            os.close(source)
            raise PermissionError
        return source

    def _lowers(self, stack: contextlib.ExitStack) -> dict[bytes, int]:
        """The caller's downloads, of the tools that the workspace has a manifest for."""
        trees = self._trees
        found: dict[bytes, int] = {}
        for name, (folder, each) in self._downloads.items():
            if name in self._in_place and trees.manifests.intersection(map(os.fsencode, each.manifests)):
                with contextlib.suppress(OSError):
                    with closing(self._open(folder)) as source:
                        tree, mapped = trees.identity.clone(source, layout.HOST_TREE)
                    stack.callback(os.close, tree)
                    found |= {name: tree} if mapped else {}
        return found

    def _folder(self, cache: Cache, path: bytes) -> bytes:
        os.mkdir(path := cache.live + b"/" + path, 0o700, dir_fd=cache.folder.fd)
        os.chown(path, *self._owner, dir_fd=cache.folder.fd)
        return path

    def _mount(self, stack: contextlib.ExitStack, cache: Cache) -> None:
        identity = self._trees.identity
        earlier = cache.layers()
        with contextlib.ExitStack() as lent:
            lowers = self._lowers(lent)
            folder = lent.enter_context(closing(identity.clone_stored(cache.folder.fd)))
            with closing(os.open("/proc/thread-self/ns/mnt", os.O_RDONLY)) as home, namespaces.visiting(home):
                lent.callback(os.close, empty_namespace())
                for name, tree in {b"c": folder, **lowers}.items():
                    attach_at(tree, "/" + name.decode())
                with credentials.making_files_as(*identity.owner):
                    for name in (b"", _HOME, *self._downloads):  # in the tmpfs, so that no disk is written for them
                        os.mkdir(b"/_folders/" + name, 0o700)
                for name in (b"", *lowers):
                    had = (os.path.join(layer, name) for layer in earlier)
                    below = [b"/c/" + path for path in had if is_folder(cache.folder.lstat(path.rstrip(b"/")))]
                    below.append(b"/" + (name or b"_folders"))
                    own = [b"/c/" + self._folder(cache, kind + b"-" + name) for kind in (b"upper", b"work")]
                    with credentials.making_files_as(*identity.owner):
                        stack.callback(os.close, merged := layout.overlay(below, own[0], own[1], volatile=True))
                    self.mounted.append(self._downloads[name][0] if name else _MOUNTED)
                    self.steps.append(AttachTree(self.mounted[-1], merged))
        self._overlaid = list(lowers)

    @property
    def paths(self) -> list[bytes]:
        """Where they are mounted."""
        return [*self.mounted, self._in_home] if self._has_home else self.mounted

    @property
    def _has_home(self) -> bool:
        return bool(self.mounted) and not self._trees.places.tree_of(self._in_home)

    def first_steps(self) -> list[LayoutStep]:
        """Before the host's trees, some of which may lie in ~/.cache. A fresh home lacks it, since it may be run."""
        in_home = Share(self._in_home, self.top + b"/" + _HOME) if self._has_home else layout.Folder(self._in_home)
        return [*self.steps[:1], in_home]

    def furnishing(self) -> tuple[list[LayoutStep], list[HomeFile], dict[str, str]]:
        """The other steps, the links for every home, and the variables."""
        steps = self.steps[1:]
        links = []
        env = {}
        for name, (folder, each) in self._downloads.items():
            target = folder if folder in self.mounted else self.top + b"/" + name
            if target != folder and name in self._in_place and not self._trees.places.tree_of(folder):
                steps += [Symlink(folder, target)] if self.mounted or not is_under(folder, self._in_home) else []
                target = folder
            if each.link and self._trees.places.inner_home + b"/" + os.fsencode(each.link) != target:
                links.append(HomeFile(os.fsencode(each.link), target, is_link=True))
            if each.variable:
                env[each.variable] = os.fsdecode(target)
        if not self.mounted:
            steps += [layout.Folder(self.top + b"/" + name) for name in (_HOME, _SUBSTITUTES, *self._downloads)]
        return steps, links, env

    @property
    def substitutes(self) -> bytes:
        return self.top + b"/" + _SUBSTITUTES

    def free_space(self, other: int | None) -> int:
        """`other` is a folder of the same disk."""
        space = os.fstatvfs(folder) if (folder := self._cache.folder.fd if self._cache else other) else None
        return space.f_bfree * space.f_frsize + space.f_ffree * 1024 if space else 0

    def size(self) -> int:
        return self._cache.folder.size(self._cache.live) if self._cache else 0

    def _finish(self, cache: Cache) -> None:
        """When no process of the sandbox is left."""
        try:
            if self.keep:
                upper = cache.live + b"/upper-"
                for name in self._overlaid:
                    if cache.folder.names(upper + name):
                        layers.move(cache.folder, upper + name, upper + b"/" + name)
                cache.publish(upper)
            cache.tidy(self._most)
        except OSError as problem:
            warn("a cache could not be tidied", cause=problem.strerror)
