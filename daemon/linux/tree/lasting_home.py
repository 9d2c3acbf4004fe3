"""Mounts a home that lasts. As in a cache, no rule applies in it."""

import contextlib
import os

from intentcage.broker.messages import RUN
from intentcage.daemon.files.tree import closing
from intentcage.daemon.linux.tree.host_trees import HostTrees
from intentcage.daemon.linux.tree.layout import AttachTree
from intentcage.daemon.stores.homes import HomeStore
from intentcage.kernel import mounts
from intentcage.protocol.errors import IntentcageError

PATH = RUN + b"/home"


def mount(stack: contextlib.ExitStack, store: HomeStore, trees: HostTrees, name: str) -> AttachTree:
    owner, groups = trees.caller.owner_of(os.fstat(trees.host_workspace))
    with closing(store.open(trees.caller.uid, trees.places.workspace, name, (owner, groups[0]))) as folder:
        stack.callback(os.close, tree := mounts.clone(folder, mounts.NOSUID | mounts.NODEV))
    if trees.identity.idmapped and not trees.identity.map(tree, trees.host_workspace):
        raise IntentcageError("no lasting home can be kept: the state folder's file system has no idmapped mounts")
    return AttachTree(PATH, tree)
