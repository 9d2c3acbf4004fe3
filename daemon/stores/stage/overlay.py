"""Mounts a stage over its workspace, in a mount namespace that nothing else uses."""

import contextlib
import os
from collections.abc import Iterator

from intentcage.daemon.caller import Caller
from intentcage.daemon.files.tree import Acting, Tree
from intentcage.daemon.host import host
from intentcage.daemon.stores.stage.layer import OverlayEntry
from intentcage.daemon.stores.stage.store import Header
from intentcage.kernel import credentials, files, mounts, namespaces, overlays
from intentcage.kernel.files import closing
from intentcage.kernel.mounts import HARMLESS, attach_at, empty_namespace
from intentcage.monitor import requests


class Overlay:
    """`lower` and `folder` are detached clones of the workspace and of the stage's folder, with one idmap or none.

    An overlay cannot be idmapped itself. `owner` is an id that its layers map.

    What the daemon copies is found through `lower` and `shown`, with the sandbox's rights that `acting` gives.
    Otherwise a copy could take a file out of a folder that is closed to the sandbox.
    """

    def __init__(
        self,
        stack: contextlib.ExitStack,
        header: Header,
        lower: int,
        folder: int,
        owner: tuple[int, int],
        acting: Acting,
        for_monitor: requests.Overlay,
    ) -> None:
        self.header = header
        self._owner = owner
        self.lower = Tree(lower, acting)
        self.folder = Tree(folder)
        self.checkpoint: OverlayEntry | None = None
        with closing(os.open("/proc/thread-self/ns/mnt", os.O_RDONLY)) as home, namespaces.visiting(home):
            self._namespace = stack.enter_context(closing(empty_namespace()))
            attach_at(lower, "/lower")
            attach_at(folder, "/stage")
            self.merged = Tree(stack.enter_context(closing(self._mount(lower, folder, for_monitor))))
            attach_at(self.merged.fd, "/merged")  # older kernels clone only attached mounts
        self.shown = Tree(self.merged.fd, acting)

    def _mount(self, lower: int, folder: int, for_monitor: requests.Overlay) -> int:
        """Only the monitor's overlay can note that a folder was renamed."""
        if self.header.marks == "trusted":
            return host().overlay(for_monitor)
        with self.writing():  # the overlay works in its layers with the ids and rights of this moment
            return overlays.for_stage(lower, folder, {"userxattr": None})

    def writing(self) -> contextlib.AbstractContextManager[None]:
        """It keeps our capabilities through any change of ids, so nothing may be looked for inside it."""
        return credentials.making_files_as(*self._owner)

    def clone(self, attributes: int) -> int:
        with namespaces.visiting(self._namespace):
            return mounts.clone(self.merged.fd, attributes)

    @contextlib.contextmanager
    def in_place(self, caller: Caller) -> Iterator[None]:
        """This thread alone sees the caller's view, with the staged files at the workspace's path."""
        with caller.seeing():
            with closing(self.clone(HARMLESS | mounts.RDONLY)) as tree:
                namespaces.unshare(namespaces.CLONE_NEWNS)
                with closing(os.open("/", os.O_PATH)) as root:
                    mounts.restrict(root, 0)  # private, so that the host never sees it
                    # A link that the caller has swapped in could put staged files over the daemon's own.
                    with caller.with_ids():
                        point = files.pin_beneath(root, self.header.workspace[1:])
                    with closing(point):
                        mounts.attach(tree, point)
            yield
