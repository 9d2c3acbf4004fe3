"""The pool: one daemon on each node of a Ray cluster, all under the same rules, and the placing of sandboxes."""

import contextlib
import os
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Self, Unpack

import msgspec
import ray

from intentcage.adapters.intents import parsed
from intentcage.adapters.ray.link import NodeLink, NodeLost
from intentcage.adapters.ray.log import MergedLog
from intentcage.adapters.ray.machine import RemoteMachine, carry
from intentcage.adapters.ray.route import NodeClient
from intentcage.adapters.ray.rules import PoolRules
from intentcage.adapters.ray.sandbox import RemoteCopy, RemoteSandbox
from intentcage.adapters.ray.workspace import Workspace
from intentcage.client import Client, Intent
from intentcage.client.embedded import StrPath
from intentcage.client.options import Approve, SandboxOptions
from intentcage.client.values import new_session
from intentcage.client.wire import drive
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.messages import CloseSandbox, Nothing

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
        self._named: dict[str, RemoteCopy] = {}
        self._machines: set[RemoteMachine] = set()
        self._carried: dict[tuple[str, NodeLink], str] = {}  # a snapshot's id on another node
        self._naming = threading.Lock()
        self._closed = False
        addresses = _addresses(nodes)
        with contextlib.ExitStack() as stack:
            self._rules = PoolRules(rules, log)
            merged = stack.enter_context(contextlib.closing(MergedLog(log))) if log else None
            self._links = [
                stack.enter_context(contextlib.closing(NodeLink(id, address, merged, patience)))
                for id, address in addresses.items()
            ]
            with ThreadPoolExecutor(len(self._links)) as threads:
                list(threads.map(lambda link: link.start(self._rules.text, installed), self._links))
            self._clients = {link: NodeClient(link) for link in self._links}
            for client in self._clients.values():
                stack.callback(client.connections.close)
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
        approve: Approve | None = None,
        name: str | None = None,
        session: str | None = None,
    ) -> RemoteSandbox:
        """Around a copy of the workspace, on the node that has the fewest. `exclude` travels in neither direction.

        With a name, it and its copy last until `kill` or the pool's end, and the same name gives them again.
        """
        if self._closed:
            raise IntentcageError("the pool is closed")
        intents = parsed(mandate or ())
        home = Workspace(workspace, self._rules, exclude, max_bytes, [intent.name for intent in intents])
        options = SandboxOptions(mandate=intents, task=task, name=name, session=session or name or new_session("ray"))
        with self._naming if name else contextlib.nullcontext():
            if known := self._named.get(name or ""):
                if known.home.path != home.path:
                    raise IntentcageError(f"the sandbox {name} has the workspace {os.fsdecode(known.home.path)}")
                node = known.client.link.id
            packed = b"" if known else home.pack()
            while True:
                link = self._place(node)
                with contextlib.ExitStack() as undo, contextlib.suppress(NodeLost):  # no command has run there yet
                    undo.callback(self._unplace, link)
                    copy = known or RemoteCopy(self._clients[link], home, packed)
                    if not known:
                        undo.callback(copy.remove)
                    self._boxes.add(box := RemoteSandbox(copy, approve, options, self._ended))
                    undo.pop_all()
                    self._named |= {name: copy} if name else {}
                    return box

    def machine(
        self, *, node: str | None = None, approve: Approve | None = None, **options: Unpack[SandboxOptions]
    ) -> RemoteMachine:
        """A sandbox with no files at home, from an `image` or from a `snapshot` of any node's.

        One with a name starts on the node that has its files.
        """
        if self._closed:
            raise IntentcageError("the pool is closed")
        if name := options.get("name"):
            node = next((link.id for link in self._live() if name in self._names_on(link)), node)
        link = self._place(node)
        try:
            if snapshot := options.get("snapshot"):
                options["snapshot"] = self._snapshot_on(link, snapshot)
            else:
                options["workdir"] = options.get("workdir") or "."
            box = drive(self._clients[link].sandbox(None, approve, options | {"log": link.log}))
            return RemoteMachine(box, link, self._count)
        finally:
            self._unplace(link)

    def _live(self) -> list[NodeLink]:
        return [link for link in self._links if not link.lost]

    def _names_on(self, link: NodeLink) -> list[str | None]:
        client = Client(self._clients[link])
        return [*(each.name for each in client.sandboxes()), *(each.name for each in client.stopped())]

    def _snapshot_on(self, link: NodeLink, id: str) -> str:
        with self._naming:
            if (id, link) not in self._carried:
                having = [
                    x for x in self._live() if any(each.id == id for each in Client(self._clients[x]).snapshots())
                ]
                if not having:
                    raise IntentcageError(f"no live node of the pool has the snapshot {id[:140]!r}")
                self._carried[id, link] = id if link in having else carry(id, having[0], link)
            return self._carried[id, link]

    def _count(self, machine: RemoteMachine, is_open: bool) -> None:
        with self._lock:
            machine.link.sandboxes += is_open - (machine in self._machines)
            (self._machines.add if is_open else self._machines.discard)(machine)

    def _drop_carried(self) -> None:
        for (id, link), copy in self._carried.items():
            with contextlib.suppress(IntentcageError):
                if copy != id:
                    Client(self._clients[link]).remove_snapshot(copy)

    def _unplace(self, link: NodeLink) -> None:
        with self._lock:
            link.sandboxes -= 1

    def kill(self, name: str) -> None:
        """End a sandbox that has a name, bring its changes back, and remove its copy."""
        if not (copy := self._named.get(name)):
            raise IntentcageError(f"the pool has no sandbox named {name[:140]!r}")
        for box in [box for box in list(self._boxes) if box.name == name]:
            box.close(bring_back=False)
        with contextlib.suppress(IntentcageError):  # it has been idle for too long
            drive(copy.client.call(CloseSandbox(name), Nothing))
        if not copy.client.link.lost:
            copy.bring_back()
        copy.remove()
        del self._named[name]

    def close(self) -> None:
        """Close the sandboxes that are left, which brings their changes back, and leave the nodes."""
        self._closed = True
        with self._stack:
            self._stack.callback(self._drop_carried)
            for machine in list(self._machines):
                self._stack.callback(machine.close)
            for name in list(self._named):
                self._stack.callback(self.kill, name)
            for box in list(self._boxes):
                self._stack.callback(box.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
