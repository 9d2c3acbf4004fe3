"""One command's processes, as the daemon starts, signals and kills them."""

import contextlib
import os
import pickle
import signal
import socket
from collections.abc import AsyncIterator, Iterator, Mapping

import trio

from intentcage.broker import messages as orders
from intentcage.daemon.life import Life
from intentcage.daemon.linux.blank import BlankSandbox
from intentcage.daemon.linux.grants import holders
from intentcage.daemon.linux.grants.effects import Effects
from intentcage.daemon.linux.grants.holdings import CommandHolding, Holdings
from intentcage.daemon.linux.keeper_link import KeeperLink
from intentcage.daemon.linux.process import init, streams
from intentcage.daemon.linux.process.children import Gone
from intentcage.daemon.linux.process.start import Launch
from intentcage.daemon.linux.tracer_link import TracerProcess
from intentcage.daemon.threads import in_own_thread
from intentcage.kernel import files, processes
from intentcage.kernel.inodes import memfd_create
from intentcage.kernel.processes import pidfd_open
from intentcage.policy.rules import Access
from intentcage.protocol import messages
from intentcage.protocol.errors import BadFolder, IntentcageError
from intentcage.protocol.words import lossless

START_SECONDS = 30  # for each step. A grant between two steps has its own patience, and must not be cut short


@contextlib.contextmanager
def _in_time() -> Iterator[None]:
    with trio.move_on_after(START_SECONDS) as patience:
        yield
    if patience.cancelled_caught:
        raise IntentcageError(f"the command did not start within {START_SECONDS} seconds")


class LinuxProcesses:
    def __init__(
        self,
        id: str,
        request: messages.Spawn,
        launch: Launch,
        given: Mapping[int, int],
        owner: tuple[int, int],
        life: Life,
        blank: BlankSandbox,
        holdings: Holdings,
        effects: Effects,
        keeper: KeeperLink,
        tracer: TracerProcess,
    ) -> None:
        self.pid = 0
        self._id = id
        self._to_start: tuple[messages.Spawn, Launch] | None = request, launch
        self._given = given
        self._owner = owner
        self._life = life
        self._blank = blank
        self._holdings = holdings
        self._effects = effects
        self._keeper = keeper
        self._tracer = tracer
        self._group = blank.cgroup.for_command(id)
        self._held = CommandHolding(id, self._group, wants_fresh_home=bool(request.fresh_home))
        holdings.commands[id] = self._held

    @property
    def cwd(self) -> bytes:
        assert self._to_start
        return self._to_start[1].cwd

    @contextlib.asynccontextmanager
    async def starting(self, outer: contextlib.ExitStack) -> AsyncIterator[list[int]]:
        assert self._to_start
        self._status, theirs = socket.socketpair()
        with self._status:
            with theirs, _in_time():
                ends = await self._fork(*self._to_start, theirs, outer)
            await self._tracer.start()
            yield ends
            self._to_start = None  # an outcome may be kept for long, and arguments can be large
            with _in_time():
                self._status.send(b".")
                await self._hear(expected=False)

    def _leased_descriptors(self) -> dict[int, int]:
        """By their numbers in the command."""
        handed = [
            (lease.rights.handover.number, lease.handed.inner)
            for lease in self._holdings.granting()
            if lease.command == self._id and lease.rights.handover and lease.handed
        ]
        if len(dict(handed)) < len(handed):
            raise IntentcageError("two leased descriptors would have one number. Give each its own with to=N.")
        return dict(handed)

    async def _fork(
        self, request: messages.Spawn, launch: Launch, status: socket.socket, outer: contextlib.ExitStack
    ) -> list[int]:
        with contextlib.ExitStack() as inner:
            made = streams.make(request, self._blank.devpts, self._owner, inner, outer)
            leased = self._leased_descriptors()
            numbered = {**made.inner, **self._given, **leased}
            for fd in self._given.values():
                os.fchown(fd, *self._owner)
            terminal = None if made.terminal in leased else made.terminal
            file = inner.enter_context(open(memfd_create(b"launch"), "w+b"))
            pickle.dump(launch.with_streams(list(numbered), terminal), file)
            file.seek(0)
            fds = [file.fileno(), status.fileno(), *numbered.values(), *self._group.doors(inner)]
            await self._blank.init.send(init.Start(self._id), fds)
        return made.outer

    async def _hear(self, *, expected: bool) -> bytes:
        """What the starting command says next. It hangs up when it runs its program."""
        await trio.lowlevel.wait_readable(self._status)
        try:
            said = self._status.recv(4096)
        except ConnectionError:
            said = b""
        if said.startswith((b"!", b"?")) or (expected and not said):
            cause = said[1:].decode(errors="replace") or "its process died"
            raise (BadFolder if said.startswith(b"?") else IntentcageError)(f"cannot start the command: {cause}")
        return said

    async def hold(self, offers: tuple[orders.Offer, ...], *, by_file: bool) -> None:
        """Take the notify descriptor from the command, which waits for us, and give it to the broker."""
        with _in_time(), contextlib.ExitStack() as stack:
            number = int(await self._hear(expected=True))
            (self.pid,) = self._group.processes()
            stack.callback(os.close, listener := processes.copy_descriptor(self.pid, number))
            stack.callback(os.close, root := os.open(f"/proc/{self.pid}/root", os.O_PATH))
            self._held.namespace = os.open(f"/proc/{self.pid}/ns/mnt", os.O_RDONLY)
            files.write_small(f"/proc/{self.pid}/oom_score_adj", "500")  # the host should lose a command first
            await self._keeper.name_commands()
            order = orders.AddCommand(self._id, os.fstat(self._held.namespace).st_ino, self.pid, offers, by_file)
            await self._blank.broker.send(order, [listener, root, self._status.fileno()])

    async def offer(self, offers: tuple[orders.Offer, ...], *, by_file: bool) -> None:
        await self._blank.broker.order(orders.SetOffers(self._id, offers, by_file))

    def count_cpu(self) -> None:
        self._group.count_cpu()

    def cpu_seconds(self) -> float:
        return self._group.cpu_seconds()

    def refused_forks(self) -> int:
        return self._group.refused_forks()

    def any_left(self) -> bool:
        return bool(self._group.threads())

    def programs(self) -> list[str]:
        names = []
        for pid in self._group.processes():
            with contextlib.suppress(OSError):
                names.append(lossless(files.read_small(f"/proc/{pid}/comm")[:-1]))
        return names

    async def changes(self, leases: list[str] | None = None) -> tuple[list[messages.ChangedPath], int]:
        if not self.any_left():
            await self._keeper.finish_command(self._id)
        return await self._keeper.changes(self._id, leases)

    async def begin_step(self, id: str, argv: list[str], holding: list[str]) -> None:
        written = [path for path, access in await self.open_files() if access is Access.WRITE] if holding else []
        await self._keeper.begin_step(self._id, id, argv, holding, written)

    async def end_step(self, holding: list[str]) -> tuple[list[messages.ChangedPath], int]:
        return await self._keeper.end_step(self._id, holding)

    async def until_exit(self, exited: trio.Event) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._tracer.wait_for, exited)
            await self._blank.init.wait_for(exited)

    def terminate(self) -> None:
        """A pid is pinned, and then seen to be this command's still."""
        with contextlib.ExitStack() as stack:
            handles = {}
            for pid in self._group.processes():
                with contextlib.suppress(OSError):  # it has gone, or no descriptor is free. A kill follows in any case
                    handles[pid] = pidfd_open(pid)
                    stack.callback(os.close, handles[pid])
            with contextlib.suppress(OSError):
                for pid in processes.parents_first(handles.keys() & self._group.processes()):
                    processes.send_signal(handles[pid], signal.SIGTERM)

    async def open_files(self) -> set[tuple[bytes, Access]]:
        return await in_own_thread(
            lambda: {each for thread in self._group.threads() for each in holders.open_files(thread)}
        )

    async def signal(self, number: int) -> None:
        await self._blank.init.send(init.SendSignal(self._id, number))

    async def kill(self) -> None:
        try:
            self._group.kill()
        except OSError as problem:  # no descriptor is free. The death of PID 1 takes none
            self._life.fail(problem)
        if not self.pid:  # it may not have joined its cgroup yet
            with contextlib.suppress(Gone):
                await self.signal(signal.SIGKILL)

    async def release(self) -> None:
        self._held.gone = True
        await self._keeper.finish_command(self._id)
        await self._effects.update()
        self._held.close()
        self._life.start_soon(self._remove_group)

    async def _remove_group(self) -> None:
        """A process gives up its filter before it leaves its cgroup. What outlasts this goes with the sandbox's."""
        for seconds in (0.002, 0.02, 0.2, 2, 20):
            if self._group.removed:
                break
            await trio.sleep(seconds)
            self._group.remove()
        self._holdings.commands.pop(self._id, None)
