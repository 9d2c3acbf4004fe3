"""The `Backend` of one sandbox on Linux. It leads to the parts that do the work."""

import os
import time
from collections.abc import Callable, Mapping, Sequence

import trio

from intentcage.broker import filters
from intentcage.broker import messages as broker
from intentcage.daemon.leases.asking import Admitted
from intentcage.daemon.life import Life
from intentcage.daemon.linux.blank import FROM_INIT, BlankSandbox
from intentcage.daemon.linux.furnishing import Furnishing
from intentcage.daemon.linux.grants.effects import Effects
from intentcage.daemon.linux.grants.ending import Ender
from intentcage.daemon.linux.grants.footprint import Footprint
from intentcage.daemon.linux.grants.grant import GrantContext, LinuxGrant
from intentcage.daemon.linux.grants.holdings import Holdings
from intentcage.daemon.linux.grants.network import Network
from intentcage.daemon.linux.grants.tracing import Tracing
from intentcage.daemon.linux.keeper_link import KeeperLink
from intentcage.daemon.linux.process import init
from intentcage.daemon.linux.process.broker_link import Ticket
from intentcage.daemon.linux.process.start import Launch
from intentcage.daemon.linux.processes import LinuxProcesses
from intentcage.daemon.linux.shared import Shared
from intentcage.daemon.linux.tracer_link import TracerProcess
from intentcage.daemon.linux.tree import plan
from intentcage.daemon.linux.tree.counting import count_files
from intentcage.daemon.linux.tree.host_view import LinuxHostView
from intentcage.daemon.sandbox.backend import CommandExited, Description, Event
from intentcage.daemon.settings import InForce
from intentcage.daemon.threads import in_own_thread
from intentcage.kernel import processes
from intentcage.kernel.capability_sets import DAC_OVERRIDE
from intentcage.policy.decide import decides_reads
from intentcage.policy.intents import Rights
from intentcage.policy.isolation import floor_under
from intentcage.policy.network import Reach
from intentcage.policy.patterns import Pattern
from intentcage.policy.places import Places
from intentcage.protocol import messages
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.words import os_bytes

LARGEST_ARGUMENTS = 2**21  # with the environment. The kernel takes no more with the usual stack of 8 MiB

_FREEZING_ATTEMPTS = 16
_FULL = 1 << 16  # a large write is refused while a few pages are still free


class LinuxBackend:
    def __init__(
        self,
        life: Life,
        shared: Shared,
        blank: BlankSandbox,
        furnishing: Furnishing,
        keeper: KeeperLink,
        in_force: InForce,
    ) -> None:
        trees = furnishing.trees
        self.description = Description(
            blank.id,
            trees.identity.uid,
            trees.identity.idmapped,
            trees.stage,
            furnishing.warnings,
            furnishing.remotes,
            furnishing.system,
        )
        self._life = life
        self._shared = shared
        self._blank = blank
        self._furnishing = furnishing
        self._keeper = keeper
        self._rules = in_force.rules
        self._packed = in_force.packed
        self._trial = in_force.trial.packed if in_force.trial else None
        self._holdings = Holdings()
        self._one_search = trio.Lock()
        self._tracer = TracerProcess(life, shared.launcher, blank)
        self._tracing = Tracing(life, blank.cgroup, blank.broker, self._tracer, self._holdings)
        self._effects = Effects(life, blank, furnishing, self._holdings, self._tracing, in_force.rules.floor)
        self._network = Network(life, shared.launcher, blank, furnishing, in_force)
        self._for_grants = GrantContext(
            life=life,
            trees=trees,
            empty_namespace=shared.empty_namespace,
            broker=blank.broker,
            holdings=self._holdings,
            ender=Ender(life, self._tracing),
            effects=self._effects,
            network=self._network,
            keeper=keeper,
        )
        self.host = None if trees.places.layer.is_whole else LinuxHostView(trees.caller, trees.view, blank.root)
        self.machine = furnishing.machine
        self.workplace = trees.workplace
        self.disk = Footprint(trees, self._holdings, self._tracing.turn)

    @property
    def places(self) -> Places:
        return self._furnishing.trees.places

    def start(self, on_event: Callable[[Event], None]) -> None:
        self._life.start_soon(self._listen_to_init, on_event)
        self._life.start_soon(self._blank.broker.listen, on_event)
        self._life.start_soon(self._network.await_first_lookup)

    async def _listen_to_init(self, on_event: Callable[[Event], None]) -> None:
        try:
            while True:
                report, _ = await self._blank.init.receive(FROM_INIT)
                if isinstance(report, init.Exited):
                    on_event(CommandExited(report.command, report.status))
        except IntentcageError as problem:
            self._life.fail(problem)
            on_event(CommandExited(None))

    def kill(self) -> None:
        self._blank.init.kill()

    def _filter(self) -> filters.Filter:
        kind = self.places.isolation
        floor = floor_under(self._rules.floor, kind)
        reads = decides_reads(self._rules, self.places) or self._trial is not None
        wasm, users = kind is messages.Isolation.WASM, self._blank.shape.inside == broker.ROOT
        return filters.command_filter(reads, floor.without, floor.strict, wasm=wasm, users=users)

    async def send_rules(self) -> Ticket:
        await self._keeper.set_rules(self._rules.history)
        compiled = self._filter()
        await self._tracer.set_filter(compiled)
        return await self._blank.broker.send(broker.SetRules(self._packed, self.places, compiled.trapped, self._trial))

    async def set_rules(self, in_force: InForce, places: Places) -> None:
        self._network.set_rules(in_force)
        self._furnishing.trees.packed = in_force.packed
        if (in_force.rules.digest, places) == (self._rules.digest, self.places):
            return
        self._shared.cgroup.check(in_force.rules)
        self._rules = in_force.rules
        self._packed = in_force.packed
        self._furnishing.trees.set_places(places)
        self._effects.set_rules(in_force.rules.floor)
        await self._blank.broker.wait(await self.send_rules())

    def _launch(self, request: messages.Spawn) -> Launch:
        workspace = self.places.workspace
        floor = self._rules.floor
        argv = [os_bytes(word, "an argument") for word in request.argv]
        cwd = os.path.join(workspace, os_bytes(request.cwd or "", "cwd")).rstrip(b"/") or b"/"
        layers = {"PWD": os.fsdecode(os.path.normpath(cwd))}, self._furnishing.env, request.env
        env = plan.environment(workspace, *layers, agent=bool(floor.agent_intents))
        if sum(map(len, [*argv, *env, *env.values()])) > LARGEST_ARGUMENTS:
            raise IntentcageError(f"a command's arguments and environment have at most {LARGEST_ARGUMENTS} bytes")
        umask = 0o022 if self.places.layer.is_whole else self._furnishing.trees.caller.umask
        capabilities = floor.capabilities.union([DAC_OVERRIDE] if self._blank.shape.passes_modes else ())
        launch = Launch(argv, env, cwd, umask, [], None, self._filter().program, capabilities)
        guests = self._furnishing.guests
        return guests.wrap(launch, self._rules, detached=bool(request.detached)) if guests else launch

    def check_command(self, request: messages.Spawn) -> None:
        self._launch(request)

    def new_command(
        self, id: str, request: messages.Spawn, shown: list[str], given: Mapping[int, int]
    ) -> LinuxProcesses:
        self._keeper.add_command(id, shown)
        owner = self._furnishing.trees.identity.owner
        return LinuxProcesses(
            id,
            request,
            self._launch(request),
            given,
            owner,
            self._life,
            self._blank,
            self._holdings,
            self._effects,
            self._keeper,
            self._tracer,
        )

    async def _guard(self, rights: Rights) -> None:
        """The broker must know the forbids of a folder before any lease reaches it."""
        before = self.places
        try:
            await in_own_thread(lambda: self._furnishing.trees.guard(rights))
        finally:
            if self.places is not before:
                with trio.CancelScope(shield=True), self._life.failing_closed():
                    await self._blank.broker.wait(await self.send_rules())

    async def prepare(self, id: str, admitted: Admitted) -> LinuxGrant:
        if admitted.rights.outside:
            await self._guard(admitted.rights)
        return await LinuxGrant.prepare(id, admitted, self._for_grants)

    async def apply_leases(self) -> None:
        await self._effects.update()

    async def flush(self, command: str = "") -> broker.Done:
        return await self._blank.broker.order(broker.Flush(command))

    async def reply(self, reply: broker.Reply) -> None:
        await self._blank.broker.send(reply)

    async def search_commits(self, ask: broker.FindCommitted | broker.FindBrought) -> broker.Reply:
        async with self._one_search:
            return await in_own_thread(lambda: self._furnishing.trees.search_commits(ask))

    async def refresh_views(self, ask: broker.RefreshViews) -> None:
        await self._effects.refresh(ask)

    async def connect_socket(self, ask: broker.ConnectSocket) -> None:
        leased = next((held.rights.reach for held in self._holdings.granting() if held.id == ask.lease), Reach())
        await self._network.connect_socket(ask, leased)

    async def freeze(self) -> None:
        await in_own_thread(lambda: self._between_severings(self._freeze_between_starts, "frozen"))

    def _freeze_between_starts(self) -> None:
        """A process that is frozen while it starts a program cannot be severed, so a lease's end would kill it."""
        cgroup = self._blank.cgroup
        cgroup.freeze()
        for attempt in range(1, _FREEZING_ATTEMPTS):
            pids = [pid for group in self._holdings.groups().values() for pid in group.processes()]
            if not any(map(processes.borrows_parents_memory, pids)):
                return
            cgroup.thaw()
            time.sleep(attempt / 1000)
            cgroup.freeze()

    async def thaw(self) -> None:
        await in_own_thread(lambda: self._between_severings(self._blank.cgroup.thaw, "thawed"))

    def _between_severings(self, change: Callable[[], None], word: str) -> None:
        with self._tracing.turn:
            try:
                change()
            except OSError as problem:
                raise IntentcageError(f"it could not be {word}: {problem.strerror}") from None

    def memory(self) -> int:
        return self._blank.cgroup.memory()

    def memory_kills(self) -> int:
        return self._blank.cgroup.memory_kills()

    def scratch_is_full(self) -> bool:
        try:
            space = os.statvfs(f"/proc/{self._blank.init.pid}/root/dev/shm")
        except OSError:  # the sandbox is ending
            return False
        return space.f_bavail * space.f_frsize < _FULL or not space.f_favail

    def cache_free_space(self) -> int:
        caches, lasting = self._furnishing.caches, self._furnishing.lasting_home
        return caches.free_space(lasting.folder if lasting else None) if caches else 0

    async def cache_size(self) -> int:
        caches, lasting = self._furnishing.caches, self._furnishing.lasting_home
        return await in_own_thread(lambda: sum(each.size() for each in (caches, lasting) if each))

    def keep_caches(self) -> None:
        if self._furnishing.caches:
            self._furnishing.caches.keep = True

    async def count_files(self, patterns: Sequence[Pattern], enough: int) -> int:
        return await in_own_thread(lambda: count_files(self._furnishing.trees, patterns, enough))

    async def aclose(self) -> None:
        try:
            self._furnishing.remotes.errands.close()
            await self._network.aclose()
            self._tracer.kill()  # it dies while the keeper finishes
            await self._keeper.aclose()
            await self._tracer.aclose()
        finally:
            self._holdings.close()
