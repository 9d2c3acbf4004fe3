"""The sandbox's private home. It has the caller's path, so the workspace and toolchains are often mounted inside it."""

import contextlib
import os
import pwd
import re
from collections.abc import Iterable, Sequence

from intentcage.daemon.files.findings import HOME, HomeFile
from intentcage.daemon.linux.tree import layout
from intentcage.kernel import files, mounts, namespaces
from intentcage.kernel.files import closing
from intentcage.policy.patterns import is_under, outermost, split
from intentcage.policy.places import Places

NAMELESS = "sandbox"


def user_name(uid: int) -> str:
    with contextlib.suppress(KeyError):
        if re.fullmatch(r"[^:,\s]{1,256}", name := pwd.getpwuid(uid).pw_name) and name.isprintable():
            return name
    return NAMELESS


def place_for(home: bytes, shown: Iterable[bytes]) -> bytes:
    """The caller's own path, unless the sandbox has, or may get, something of the host's there."""
    is_plain = home.startswith(b"/") and len(home) < 1024 and not re.search(rb"[:\n]", home)
    return home if is_plain and not layout.is_reserved(home) and not any(is_under(home, x) for x in shown) else HOME


class Home:
    def __init__(self, places: Places, owner: tuple[int, int], links: Iterable[layout.LayoutStep]) -> None:
        self.path = places.inner_home
        self._owner = owner
        self._links = [each for each in links if isinstance(each, layout.Symlink) and is_under(each.path, self.path)]
        on_the_way = (split(each[len(self.path) :])[:-1] for each in places.projects if is_under(each, self.path))
        names = {way[0] for way in on_the_way if way and not way[0].startswith(b".") and not places.layer.is_whole}
        self.closed = tuple(sorted(self.path + b"/" + name for name in names))
        """Folders such as ~/code. They are read-only, or what is written to `../other` would end with the sandbox."""
        caches = (each for each in places.caches if each not in (self.path, self.path + b"/.cache"))
        mounted = (*self.closed, places.workspace, *places.trees, *caches)
        self._mounted = outermost(each for each in mounted if is_under(each, self.path))

    def steps(self) -> list[layout.LayoutStep]:
        moving = [layout.Move(self.path, HOME)] if self.path != HOME else []
        return [*moving, *map(layout.Closed, self.closed)]

    def cover(self, namespace: int, base: int, size: int, contents: Sequence[HomeFile]) -> int:
        """Give a command a fresh home. `base` is the sandbox's own namespace. Returns the new home's device."""
        with contextlib.ExitStack() as stack:

            def own(fd: int) -> int:
                return stack.enter_context(closing(fd))

            home = own(layout.private_tmpfs(size, mode="700", uid=self._owner[0], gid=self._owner[1]))
            device = os.fstat(home).st_dev
            with namespaces.visiting(base):
                trees = {path: own(self._clone(path)) for path in self._mounted}
            with namespaces.visiting(own(os.open("/proc/thread-self/ns/mnt", os.O_RDONLY))):
                if trees:  # nothing can be mounted in a detached tree, so it is put together in a namespace of its own
                    own(mounts.empty_namespace())
                    mounts.attach_at(home, "/home")
                root = layout.SandboxRoot(home, self._owner, {device})
                stack.callback(root.close)
                inside = len(self.path)
                root.apply(layout.AttachTree(path[inside:], tree) for path, tree in trees.items())
                root.apply(layout.Symlink(link.path[inside:], link.target) for link in self._links)
                layout.furnish_home(home, contents, self._owner)
                home = own(mounts.clone(home, 0)) if trees else home
            self._put_on_top(namespace, home)
            return device

    def uncover(self, namespace: int, base: int) -> None:
        """The fresh one is covered in turn. Unmounted, the trees in it would have paths that no forbid knows."""
        with contextlib.ExitStack() as stack:
            with namespaces.visiting(base):
                home = stack.enter_context(closing(self._clone(self.path)))
            self._put_on_top(namespace, home)

    @staticmethod
    def _pin(path: bytes) -> int:
        with closing(os.open("/", os.O_PATH)) as root:
            return files.pin_beneath(root, path[1:])

    def _clone(self, path: bytes) -> int:
        with closing(self._pin(path)) as source:
            return mounts.clone(source, 0)

    def _put_on_top(self, namespace: int, home: int) -> None:
        with namespaces.visiting(namespace), closing(self._pin(self.path)) as point:
            mounts.attach(home, point)
