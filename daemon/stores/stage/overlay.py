"""Mounts a stage over its workspace, in a mount namespace that nothing else uses."""

import contextlib
import os
from collections.abc import Iterator

from intentcage.daemon.files.tree import Acting, Tree, closing
from intentcage.daemon.stores.stage.layer import OverlayEntry
from intentcage.daemon.stores.stage.store import UPPER, WORK, Header
from intentcage.kernel import file_ids, files, mounts, namespaces
from intentcage.kernel.empty_root import empty_namespace

HARMLESS = mounts.NOSUID | mounts.NODEV


class Overlay:
    """`lower` and `folder` are detached clones of the workspace and of the stage's folder, with one idmap or none.

    An overlay cannot be idmapped itself. `owner` is an id that its layers map.

    What root copies is found through `lower` and `shown`, with the sandbox's rights that `acting` gives. Otherwise a
    copy could take a file out of a folder that is closed to the sandbox.
    """

    def __init__(
        self,
        stack: contextlib.ExitStack,
        header: Header,
        lower: int,
        folder: int,
        owner: tuple[int, int],
        acting: Acting,
        *,
        renames: bool = True,
    ) -> None:
        self.header = header
        self._owner = owner
        self.lower = Tree(lower, acting)
        self.folder = Tree(folder)
        self.checkpoint: OverlayEntry | None = None
        # Every option that a kernel's configuration could turn on is spelt out, since they change the format on disk.
        options: dict[str, str | None] = {"index": "off", "metacopy": "off"}
        # With xino, files and folders show one device. On one file system they do anyway, and the kernel warns.
        options["xino"] = "off" if os.fstat(lower).st_dev == os.fstat(folder).st_dev else "on"
        # Without root the kernel cannot note that a folder was renamed.
        options |= {"userxattr": None} if header.marks == "user" else {"redirect_dir": "on" if renames else "nofollow"}
        options |= {"lowerdir": "/lower", "upperdir": f"/stage/{UPPER.decode()}", "workdir": f"/stage/{WORK.decode()}"}
        with closing(os.open("/proc/thread-self/ns/mnt", os.O_RDONLY)) as home, namespaces.visiting(home):
            self._namespace = stack.enter_context(closing(empty_namespace()))
            # Older kernels take layers only by the paths of attached mounts, and clone only attached mounts.
            attach_at(lower, "/lower")
            attach_at(folder, "/stage")
            with self.writing():  # the overlay works in its layers with the ids and rights of this moment
                self.merged = Tree(stack.enter_context(closing(mounts.create("overlay", HARMLESS, **options))))
            attach_at(self.merged.fd, "/merged")
        self.shown = Tree(self.merged.fd, acting)

    def writing(self) -> contextlib.AbstractContextManager[None]:
        """It keeps root's capabilities through any change of ids, so nothing may be looked for inside it."""
        return file_ids.making_files_as(*self._owner)

    def clone(self, attributes: int) -> int:
        with namespaces.visiting(self._namespace):
            return mounts.clone(self.merged.fd, attributes)

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """This thread alone sees the staged files at the workspace's path."""
        with closing(os.open("/proc/thread-self/ns/mnt", os.O_RDONLY)) as home, namespaces.visiting(home):
            with closing(self.clone(HARMLESS | mounts.RDONLY)) as tree:
                namespaces.unshare(namespaces.CLONE_NEWNS)
                with closing(os.open("/", os.O_PATH)) as root:
                    mounts.restrict(root, 0)  # private, so that the host never sees it
                    # A link that the caller has swapped in could put staged files over the daemon's own.
                    with closing(files.pin_beneath(root, self.header.workspace[1:])) as point:
                        mounts.attach(tree, point)
            yield


def attach_at(tree: int, path: str) -> None:
    os.mkdir(path)
    with closing(os.open(path, os.O_PATH)) as point:
        mounts.attach(tree, point)
