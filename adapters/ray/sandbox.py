"""A sandbox on a node: the client's own, around a copy of a workspace at home."""

import contextlib
import os
import threading
from collections.abc import Callable
from typing import Unpack

from intentcage.adapters.ray.link import NodeLost
from intentcage.adapters.ray.node import PIECE, Node
from intentcage.adapters.ray.route import NodeClient
from intentcage.adapters.ray.workspace import Workspace
from intentcage.client import Command, IntentcageError, Sandbox
from intentcage.client.options import Approve, Argv, CommandOptions, SandboxOptions
from intentcage.client.wire import drive


class RemoteCopy:
    """A workspace's copy on a node."""

    def __init__(self, client: NodeClient, home: Workspace, packed: bytes) -> None:
        self.client = client
        self.home = home
        self._link = link = client.link
        self._moving = threading.Lock()
        self._key = link.call(Node.begin, os.path.basename(home.path), home.max_bytes)
        try:
            for start in range(0, len(packed), PIECE):
                link.call(Node.put, self._key, packed[start : start + PIECE])
            self.path = link.call(Node.unpack, self._key)
        except IntentcageError:
            self.remove()
            raise

    def bring_back(self) -> list[str]:
        with self._moving:
            self._link.call(Node.pack, self._key, self.home.agreed, self.home.excluded)
            return self.home.take(b"".join(iter(lambda: self._link.call(Node.take, self._key), b"")))

    def remove(self) -> None:
        with contextlib.suppress(NodeLost):
            self._link.call(Node.forget, self._key)


class RemoteSandbox(Sandbox):
    def __init__(
        self,
        copy: RemoteCopy,
        approve: Approve | None,
        options: SandboxOptions,
        closed: "Callable[[RemoteSandbox], None]",
    ) -> None:
        self.link = copy.client.link
        super().__init__(drive(copy.client.sandbox(copy.path, approve, options | {"log": self.link.log})))
        self._copy = copy
        self._closed = closed
        self._closing = threading.Lock()
        self._gone = False
        self.node = self.link.name
        self.home = os.fsdecode(copy.home.path)
        self.withheld = {os.fsdecode(path): why for path, why in sorted(copy.home.withheld.items())}
        """What stayed at home, and why."""

    def spawn(self, argv: Argv, **options: Unpack[CommandOptions]) -> Command:
        if (cwd := options.get("cwd")) and (os.fsdecode(cwd) + "/").startswith(self.home + "/"):
            options["cwd"] = os.path.relpath(cwd, self.home)
        return super().spawn(argv, **options)

    def bring_back(self) -> list[str]:
        """Apply the node's changes at home, and return their paths. Raises ChangesRefused for those that are left."""
        return self._copy.bring_back()

    def close(self, *, bring_back: bool = True) -> None:
        """End it or, if it has a name, only detach. Then bring the changes back. If that fails, call it again."""
        with self._closing:
            if self._gone:
                return
            try:
                super().close()
                self.link.gather()
                if bring_back:
                    self.bring_back()
                if self.name is None:
                    self._copy.remove()
                self._gone = True
            except NodeLost:
                self._gone = True
                if bring_back:
                    raise
            finally:
                self._closed(self)

    def __exit__(self, *told: object) -> None:
        self.close(bring_back=not (isinstance(problem := told[1], NodeLost) and problem.node == self.node))
