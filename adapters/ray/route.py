"""The client's way to a node's daemon: a tunnel through the node's actor."""

import contextlib
import socket
import threading

from intentcage.adapters.ray.link import NodeLink, NodeLost
from intentcage.adapters.ray.node import Node
from intentcage.client import IntentcageError
from intentcage.client.core import ClientCore
from intentcage.client.tunnel import Tunnel
from intentcage.client.wire import Far, Steps


class _NodeRoute:
    def __init__(self, link: NodeLink) -> None:
        self.name = f"the daemon of the node {link.name}"
        self.far: Far | None = link.far
        self._link = link
        self._tunnel = Tunnel(lambda data: link.call(Node.send, data))
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        with contextlib.closing(self._tunnel), contextlib.suppress(IntentcageError):
            while True:
                if b'"outcome":{' in (data := self._link.call(Node.receive)):
                    self._link.gather()  # whoever has an outcome finds its records in the merged log
                if self._link.lost:
                    return
                self._tunnel.feed(data)

    def dial(self) -> socket.socket:
        return self._tunnel.dial()

    def gone(self) -> IntentcageError:
        reason = self._link.lost_or_checked()
        return NodeLost(self._link.name, reason) if reason else IntentcageError(f"{self.name} has gone")

    def close(self) -> None:
        self._tunnel.close()


class NodeClient(ClientCore):
    def __init__(self, link: NodeLink) -> None:
        super().__init__(_NodeRoute(link))
        self.link = link

    @property
    def has_keys(self) -> bool:
        return True

    def run_errands(self, sandbox: str, folders: list[str]) -> Steps[None]:
        """The node's own keys and logins are used, and never the driver's."""
        yield from ()
        self.link.call(Node.run_errands, sandbox, folders)
