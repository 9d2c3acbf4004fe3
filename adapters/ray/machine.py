"""A machine on a node, and the way of a snapshot from one node to another."""

import contextlib
from collections.abc import Callable
from typing import Unpack

from intentcage.adapters.ray.link import NodeLink, NodeLost
from intentcage.adapters.ray.node import Node
from intentcage.client import Sandbox
from intentcage.client.core import SandboxCore
from intentcage.client.options import Approve, ForkOptions
from intentcage.client.wire import drive


class RemoteMachine(Sandbox):
    """It has no files at home, so there is nothing to bring back."""

    def __init__(self, box: SandboxCore, link: NodeLink, counted: "Callable[[RemoteMachine, bool], None]") -> None:
        super().__init__(box)
        self.link = link
        self.node = link.name
        self._counted = counted
        counted(self, True)

    def fork(self, *, approve: Approve | None = None, **options: Unpack[ForkOptions]) -> "RemoteMachine":
        """On the same node."""
        return RemoteMachine(drive(self._box.fork(approve, options)), self.link, self._counted)

    def close(self) -> None:
        self._counted(self, False)
        with contextlib.suppress(NodeLost):
            super().close()
            self.link.gather()


def carry(snapshot: str, source: NodeLink, target: NodeLink) -> str:
    """Returns its id on the target."""
    with contextlib.ExitStack() as stack:
        stack.callback(source.call, Node.drop_archive, packed := source.call(Node.begin_archive))
        stack.callback(target.call, Node.drop_archive, copy := target.call(Node.begin_archive))
        source.call(Node.export_snapshot, packed, snapshot)
        for piece in iter(lambda: source.call(Node.read_archive, packed), b""):
            target.call(Node.write_archive, copy, piece)
        return target.call(Node.import_snapshot, copy)
