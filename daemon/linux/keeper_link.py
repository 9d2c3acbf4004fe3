"""The daemon's side of its channel to a sandbox's keeper, which starts with the first lease that can write."""

import collections
import contextlib
import os
import socket
from collections.abc import Mapping

import msgspec
import trio
from msgspec.structs import replace

from intentcage.broker.messages import SetKeeper
from intentcage.daemon.life import Life
from intentcage.daemon.linux.blank import BlankSandbox
from intentcage.daemon.linux.process import warm
from intentcage.daemon.linux.process.children import Child, Gone, Launcher
from intentcage.daemon.linux.tree.trees import Trees
from intentcage.daemon.stores.history import orders
from intentcage.policy.history import HistoryRules
from intentcage.policy.intents import Rights
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.log.records import text
from intentcage.protocol.messages import ChangedPath

PATIENCE_SECONDS = 600  # it may be copying a large file, or looking at very many

_ANSWER = msgspec.msgpack.Decoder(orders.KeeperAnswer)


class _Owed:
    def __init__(self) -> None:
        self.answered = trio.Event()
        self.answer = orders.KeeperAnswer()  # as it stands if the keeper dies, which ends the sandbox


class KeeperLink:
    def __init__(
        self,
        life: Life,
        launcher: Launcher,
        blank: BlankSandbox,
        trees: Trees,
        name: str | None,
        session: str | None,
    ) -> None:
        self._life = life
        self._launcher = launcher
        self._blank = blank
        self._trees = trees
        self._name = name
        self._session = session
        self._rules = HistoryRules()
        self._child: Child | None = None
        self._alive = False
        self._owed = collections.deque[_Owed]()
        self._unnamed: dict[str, orders.NameCommand] = {}  # the live commands that the keeper has not heard of
        self._named: set[str] = set()
        self._leases: dict[str, str | None] = {}

    async def _send(self, order: orders.Order, fds: list[int] | None = None) -> None:
        if self._child and self._alive:
            with contextlib.suppress(Gone):  # `_listen` will find that out
                await self._child.send(order, fds or ())

    async def _ask(self, order: orders.Order) -> orders.KeeperAnswer:
        owed = _Owed()
        if self._child and self._alive:
            self._owed.append(owed)
            await self._send(order)
            await self._child.wait_for(owed.answered, PATIENCE_SECONDS)
        return owed.answer

    async def _listen(self, child: Child) -> None:
        try:
            while True:
                answer, _ = await child.receive(_ANSWER)
                owed = self._owed.popleft()
                owed.answer = answer
                owed.answered.set()
        finally:
            self._alive = False
            while self._owed:
                self._owed.pop().answered.set()

    async def _start(self) -> None:
        child = self._child = await self._launcher.fork(warm.KEEPER, "the sandbox's keeper of the history")
        self._alive = True
        self._life.start_soon(self._listen, child)
        place = self._trees.workplace
        with contextlib.ExitStack() as stack:
            one, other = map(stack.enter_context, socket.socketpair(type=socket.SOCK_SEQPACKET))
            native, natives = map(stack.enter_context, socket.socketpair(type=socket.SOCK_SEQPACKET))
            fds = [self._trees.view if place.view is None else place.view, one.fileno(), native.fileno()]
            unusable = None
            try:
                fds.append(stack.enter_context(place.history()))
            except IntentcageError as problem:
                unusable = text(str(problem))
            setup = orders.KeeperSetup(
                place.user,
                self._trees.places.workspace,
                self._blank.id,
                self._name,
                self._session,
                unusable,
                place.is_an_overlay,
            )
            await child.send(setup, fds)
            await self.set_rules(self._rules)
            await self._blank.broker.send(SetKeeper(), [other.fileno(), natives.fileno()])

    async def set_rules(self, rules: HistoryRules) -> None:
        self._rules = rules
        trees = self._trees
        await self._send(orders.SetLimits(rules.bound(trees.places.bind_all), list(trees.work_trees.values())))

    async def watch(
        self, lease: str, rights: Rights, command: str | None, roots: Mapping[bytes, int], *, alone: bool
    ) -> None:
        """Before the broker hears of a lease. A staged sandbox changes nothing of the host's."""
        if not roots or self._trees.stage:
            return
        if self._child is None:
            with self._life.failing_closed():  # no lease must ever write unkept
                await self._start()
        self._leases[lease] = command
        order = orders.WatchLease(lease, rights.intent, text(rights.why), list(roots), alone)
        await self._send(order, list(roots.values()))
        await self.name_commands()

    def add_command(self, id: str, argv: list[str]) -> None:
        self._unnamed[id] = orders.NameCommand(id, list(map(text, argv)), id)

    async def begin_step(self, id: str, step: str, argv: list[str], leases: list[str], written: list[bytes]) -> None:
        order = orders.NameCommand(id, list(map(text, argv)), step, leases, written[: orders.MOST_IN_OUTCOME])
        if id in self._named:
            await self._ask(order)
        else:
            self._unnamed[id] = replace(order, leases=None)

    async def end_step(self, id: str, leases: list[str]) -> tuple[list[ChangedPath], int]:
        return self._as_shown(await self._ask(orders.EndStep(id, leases))) if id in self._named else ([], 0)

    async def name_commands(self) -> None:
        """Those that a lease covers. Any other costs the keeper nothing."""
        covered = set(self._leases.values())
        for id in list(self._unnamed):
            if (None in covered or id in covered) and id in self._unnamed:
                self._named.add(id)
                await self._send(self._unnamed.pop(id))

    async def finish_lease(self, lease: str) -> list[bytes]:
        """Returns the locks of git's that it left."""
        if lease not in self._leases:
            return []
        del self._leases[lease]
        return (await self._ask(orders.FinishLease(lease))).locks

    async def finish_command(self, id: str) -> None:
        self._unnamed.pop(id, None)
        await self._send(orders.FinishCommand(id))

    async def changes(self, id: str, leases: list[str] | None) -> tuple[list[ChangedPath], int]:
        """Once for each command, unless `leases` are given. With the number of those that are left out."""
        if id not in self._named:
            return [], 0
        if leases is None:
            self._named.remove(id)
        return self._as_shown(await self._ask(orders.TellChanges(id, leases)))

    def _as_shown(self, answer: orders.KeeperAnswer) -> tuple[list[ChangedPath], int]:
        def short(path: bytes) -> str:
            return os.fsdecode(self._trees.places.shown(path))

        found = [ChangedPath(short(path), kind, short(old) if old else None) for path, kind, old in answer.changes]
        return found, answer.omitted

    async def aclose(self) -> None:
        """It finishes what is still open, and then exits by itself."""
        if self._child:
            await self._child.hang_up(PATIENCE_SECONDS)
