"""Mounts a home that lasts. As in a cache, no rule applies in it."""

import contextlib
import os

from intentcage.broker.messages import RUN
from intentcage.daemon.linux.tree.host_trees import HostTrees
from intentcage.daemon.linux.tree.layout import AttachTree
from intentcage.daemon.stores.homes import HomeStore
from intentcage.kernel.files import closing
from intentcage.protocol.errors import IntentcageError

PATH = RUN + b"/home"


def mount(stack: contextlib.ExitStack, store: HomeStore, trees: HostTrees, name: str) -> AttachTree:
    owner, groups = trees.caller.owner_of(os.fstat(trees.host_workspace))
    with closing(store.open(trees.caller.uid, trees.places.workspace, name, (owner, groups[0]))) as folder:
        try:
            stack.callback(os.close, tree := trees.identity.clone_stored(folder))
        except OSError as problem:
            raise IntentcageError(f"no lasting home can be kept in the state folder: {problem.strerror}") from None
    return AttachTree(PATH, tree)
