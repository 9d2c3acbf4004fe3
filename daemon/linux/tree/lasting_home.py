"""Mounts a home that lasts. As in a cache, no rule applies in it."""

import contextlib
import os

from intentcage.daemon.linux.tree.host_trees import HostTrees
from intentcage.daemon.linux.tree.layout import AttachTree
from intentcage.daemon.stores.homes import HomeStore
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.messages import LASTING_HOME

PATH = LASTING_HOME.encode()


class LastingHome:
    def __init__(self, stack: contextlib.ExitStack, store: HomeStore, trees: HostTrees, name: str) -> None:
        owner, groups = trees.caller.owner_of(os.fstat(trees.host_workspace))
        self._store = store
        self._uid = trees.caller.uid
        self.folder = store.open(self._uid, trees.places.workspace, name, (owner, groups[0]))
        stack.callback(os.close, self.folder)
        try:
            stack.callback(os.close, tree := trees.identity.clone_stored(self.folder))
        except OSError as problem:
            raise IntentcageError(f"no lasting home can be kept in the state folder: {problem.strerror}") from None
        self.step = AttachTree(PATH, tree)

    def size(self) -> int:
        """With the user's others."""
        return self._store.size(self._uid)
