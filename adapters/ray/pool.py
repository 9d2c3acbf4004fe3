"""The pool: one daemon on each node of a Ray cluster, all under the same rules, and the placing of sandboxes."""

import contextlib
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import msgspec
import ray

from intentcage.adapters.intents import parsed
from intentcage.adapters.ray.link import NodeLink, NodeLost
from intentcage.adapters.ray.log import MergedLog
from intentcage.adapters.ray.rules import SiftedRules
from intentcage.adapters.ray.sandbox import RemoteSandbox
from intentcage.adapters.ray.workspace import Workspace
from intentcage.client import Intent
from intentcage.client.core import SandboxOptions
from intentcage.client.embedded import StrPath
from intentcage.protocol.errors import IntentcageError

MAX_BYTES = 256 << 20


class NodeState(msgspec.Struct, frozen=True):
    name: str
    address: str
    sandboxes: int
    lost: str | None
    """Why it is out of the pool, if it is."""


def _addresses(wanted: Iterable[str] | None) -> dict[str, str]:
    alive = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]}  # type: ignore[no-untyped-call]
    if wanted is None:
        return alive
    chosen: dict[str, str] = {}
    for name in [wanted] if isinstance(wanted, str) else wanted:
        if not (found := {id: address for id, address in alive.items() if name in (id, id[:12], address)}):
            raise IntentcageError(f"the Ray cluster has no live node {name!r}")
        chosen |= found
    if not chosen:
        raise IntentcageError("nodes= names no node")
    return chosen


class Pool:
    """Any thread may use it.

    `nodes` are ids or addresses; by default, all that are alive now. With `installed`, each node's own daemon is used,
    and none is embedded. A node that is silent for `patience` seconds is lost.
    """

    def __init__(
        self,
        rules: StrPath | None = None,
        log: StrPath | None = None,
        *,
        nodes: Iterable[str] | None = None,
        installed: bool = False,
        patience: float = 30,
    ) -> None:
        if not ray.is_initialized():
            raise IntentcageError('a pool needs a Ray cluster. Call ray.init(address="auto") first.')
        if not 0 < patience <= 86400:
            raise IntentcageError(f"patience= is in seconds, above 0 and at most a day, not {patience}")
        self._lock = threading.Lock()
        self._boxes: set[RemoteSandbox] = set()
        self._closed = False
        addresses = _addresses(nodes)
        with contextlib.ExitStack() as stack:
            self._rules = stack.enter_context(contextlib.closing(SiftedRules(rules, log)))
            merged = stack.enter_context(contextlib.closing(MergedLog(log))) if log else None
            self._links = [
                stack.enter_context(contextlib.closing(NodeLink(id, address, merged, patience)))
                for id, address in addresses.items()
            ]
            with ThreadPoolExecutor(len(self._links)) as threads:
                list(threads.map(lambda link: link.start(self._rules.text, installed), self._links))
            self._stack = stack.pop_all()

    def nodes(self) -> list[NodeState]:
        return [
            NodeState(link.name, link.address, 0 if link.lost else link.sandboxes, link.lost) for link in self._links
        ]

    def _place(self, node: str | None) -> NodeLink:
        with self._lock:
            if not (named := [link for link in self._links if node in (None, link.id, link.name, link.address)]):
                raise IntentcageError(f"the pool has no node {node!r}")
            if not (left := [link for link in named if not link.lost]):
                causes = "; ".join(f"{link.name}: {link.lost}" for link in named[:3])
                raise IntentcageError(f"no node is left for the sandbox ({causes})")
            link = min(left, key=lambda link: link.sandboxes)
            link.sandboxes += 1
            return link

    def _ended(self, box: RemoteSandbox) -> None:
        with self._lock:
            box.link.sandboxes -= box in self._boxes
            self._boxes.discard(box)

    def sandbox(
        self,
        workspace: StrPath = ".",
        *,
        node: str | None = None,
        exclude: Iterable[StrPath] = (),
        max_bytes: int = MAX_BYTES,
        mandate: Iterable[Intent | str] | None = None,
        task: str | None = None,
    ) -> RemoteSandbox:
        """Around a copy of the workspace, on the node that has the fewest. `exclude` travels in neither direction."""
        if self._closed:
            raise IntentcageError("the pool is closed")
        intents = parsed(mandate or ())
        home = Workspace(workspace, self._rules, exclude, max_bytes, [intent.name for intent in intents])
        packed = home.pack()
        allowed = SandboxOptions(mandate=intents, task=task)
        while True:
            link = self._place(node)
            try:
                self._boxes.add(box := RemoteSandbox(link, home, packed, allowed, self._ended))
                return box
            except BaseException as problem:
                with self._lock:
                    link.sandboxes -= 1
                if not isinstance(problem, NodeLost):  # no command has run yet, so another node may take it
                    raise

    def close(self) -> None:
        """Close the sandboxes that are left, which brings their changes back, and leave the nodes."""
        self._closed = True
        with self._stack:
            for box in list(self._boxes):
                self._stack.callback(box.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
