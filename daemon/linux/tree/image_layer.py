"""Mounts a sandbox's image under a layer of its own, which lies in a tmpfs and ends with the sandbox.

The daemon reads only names in an image, and follows none of its links.
"""

import contextlib
import os
import stat
from collections.abc import Collection

from intentcage.broker.messages import RUN
from intentcage.daemon.files.tree import Tree, is_folder
from intentcage.daemon.linux.tree import layout
from intentcage.daemon.linux.tree.ids import Identity
from intentcage.daemon.linux.tree.layout import AttachImage, Folder, LayoutStep, OwnFile, Symlink
from intentcage.daemon.stores.systems.system import ROOTFS
from intentcage.kernel import credentials, mounts, namespaces
from intentcage.kernel.files import closing
from intentcage.kernel.mounts import HARMLESS, attach_at, empty_namespace
from intentcage.policy.patterns import is_under
from intentcage.protocol.errors import IntentcageError

FOR_A_GUEST = RUN + b"/image"
"""Where a microVM's image lies. qemu itself must never load a file of an image's."""

OURS = (b"/proc", b"/sys", b"/dev", b"/run", b"/tmp")

_MOST_NAMES = 256


class ImageLayer:
    """Made in a thread of its own. `top` is where the sandbox has the image's root: nothing, or FOR_A_GUEST."""

    def __init__(self, stack: contextlib.ExitStack, identity: Identity, image: int, size: int, top: bytes) -> None:
        self.top = top
        self._stack = stack
        self._owner = identity.owner
        # With xino, files and folders show one device.
        options: dict[str, str | None] = {"index": "off", "metacopy": "off", "xino": "on", "userxattr": None}
        options |= {"lowerdir": "/lower", "upperdir": "/layer/upper", "workdir": "/layer/work"}
        with contextlib.ExitStack() as lent:
            lower, self.is_writable = identity.clone(lent.enter_context(Tree(image).open(ROOTFS)), layout.HOST_TREE)
            lent.callback(os.close, lower)
            layer = lent.enter_context(closing(layout.private_tmpfs(size)))
            lent.enter_context(namespaces.visiting(lent.enter_context(closing(os.open("/proc/thread-self/ns/mnt", 0)))))
            self._namespace = stack.enter_context(closing(empty_namespace()))
            attach_at(lower, "/lower")
            attach_at(layer, "/layer")
            with credentials.making_files_as(*self._owner):
                os.mkdir("/layer/upper", 0o755)
                os.mkdir("/layer/work", 0o700)
                self._merged = Tree(stack.enter_context(closing(mounts.create("overlay", HARMLESS, **options))))
            attach_at(self._merged.fd, "/merged")

    def clone(self, path: bytes, attributes: int) -> int:
        """`path` is as the sandbox has it."""
        with namespaces.visiting(self._namespace), self._merged.open(path[len(self.top) + 1 :]) as source:
            return mounts.clone(source, attributes)

    def replace(self, own: Collection[OwnFile]) -> None:
        """Put our files in the place of the image's."""
        with credentials.making_files_as(*self._owner):
            for each in own:
                with closing(layout.make_way(self._merged.fd, os.path.dirname(each.path))) as folder:
                    self._merged.clear(each.path[1:])
                    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
                    with open(os.open(os.path.basename(each.path), flags, each.mode, dir_fd=folder), "wb") as file:
                        file.write(each.content)

    def steps(self, leasable: Collection[bytes]) -> list[LayoutStep]:
        """An empty folder such as /srv is left out where the rules could lease a host's path in it."""
        if self.top:
            return [AttachImage(self.top, self._stack.enter_context(closing(self.clone(self.top, HARMLESS))), ())]
        found: list[LayoutStep] = []
        if len(names := self._merged.names(b"")) > _MOST_NAMES:
            raise IntentcageError(f"an image has at most {_MOST_NAMES} names in its top folder")
        for path in sorted(b"/" + name for name in names):
            status = self._merged.lstat(path[1:])
            if path in OURS or status is None:
                continue
            if stat.S_ISLNK(status.st_mode):
                found.append(Symlink(path, os.readlink(path[1:], dir_fd=self._merged.fd)))
            elif is_folder(status) and not self._merged.names(path[1:]) and any(is_under(p, path) for p in leasable):
                found.append(Folder(path))
            elif is_folder(status) or stat.S_ISREG(status.st_mode):
                tree = self._stack.enter_context(closing(self.clone(path, HARMLESS)))
                found.append(AttachImage(path, tree, tuple(each for each in layout.SCRATCH if is_under(each, path))))
        return found

    def is_folder(self, path: bytes) -> bool:
        return is_folder(self._merged.lstat(path[len(self.top) + 1 :]))
