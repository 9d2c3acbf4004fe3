"""Takes back, in the kernel, what one lease gave: its mounts, its descriptor, its views and its limits."""

import contextlib
import threading
import time

import trio

from intentcage.broker.messages import Interrupt
from intentcage.daemon.life import Life
from intentcage.daemon.linux.cgroups.interface import SandboxGroup
from intentcage.daemon.linux.grants.attached import Attached
from intentcage.daemon.linux.grants.holders import Grip
from intentcage.daemon.linux.grants.holdings import Holdings, LeaseHolding
from intentcage.daemon.linux.grants.sever import Severing
from intentcage.daemon.linux.process.broker_link import BrokerLink
from intentcage.kernel import files
from intentcage.policy.rules import Limits
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.messages import Fate, Holder
from intentcage.protocol.words import lossless


class Unconfirmed(IntentcageError):
    """The kernel would not confirm. Nothing is left but to end the sandbox."""


class Tracer:
    """What it takes to stop one sandbox's processes, from any thread."""

    def __init__(self, life: Life, cgroup: SandboxGroup, broker: BrokerLink, holdings: Holdings) -> None:
        self.cgroup = cgroup
        self.commands = holdings.groups
        self.turn = threading.Lock()  # a thread has one tracer at a time
        self._life = life
        self._broker = broker
        self._token = trio.lowlevel.current_trio_token()

    def interrupt(self, threads: frozenset[int]) -> None:
        self._token.run_sync_soon(self._life.start_soon, self._broker.send, Interrupt(threads))


class Ending:
    """Its methods run in a thread of their own."""

    def __init__(self, tracer: Tracer, lease: LeaseHolding | None = None) -> None:
        self._tracer = tracer
        self._lease = lease
        self._found: dict[int, Holder] = {}

    @property
    def holders(self) -> list[Holder]:
        return list(self._found.values())

    def _severing(self, attached: list[Attached], streams: list[tuple[int, int]]) -> Severing:
        def grip() -> Grip:  # the id of a mount that is gone can be another's at once
            return Grip({id for each in attached for id in each.mount_ids}, streams, attached)

        def seal() -> bool:
            return all([each.seal() for each in attached])  # noqa: C419

        tracer = self._tracer
        return Severing(tracer.commands, grip, seal, tracer.interrupt, self._found, tracer.turn, tracer.cgroup)

    def _of_lease(self) -> Severing:
        assert self._lease is not None
        return self._severing(self._lease.attached, self._lease.handed.streams if self._lease.handed else [])

    def _confirm(self, severing: Severing) -> None:
        if not severing.run(self._lease.covers if self._lease else lambda _: True):
            raise Unconfirmed("the kernel would not confirm the end of a lease")

    def cut_off(self, *, parked: bool) -> None:
        self._of_lease().cut_off(parked=parked)

    def seal(self) -> None:
        handed = self._lease.handed if self._lease else None
        if handed:
            self._of_lease().sever_holders()  # first, so that a reader gets an error, and not the end of its input
            handed.stop()
        self._confirm(self._of_lease())
        if handed:
            handed.finish()

    def withdraw(self, view: Attached) -> None:
        self._confirm(self._severing([view], []))

    def limit(self, limits: Limits) -> None:
        """Kill the largest process, until the rest fits."""
        while not self._tracer.cgroup.limit(limits):
            sizes = []
            groups = self._tracer.commands()
            for command, group in groups.items():
                for pid in group.processes():
                    with contextlib.suppress(OSError):
                        pages = files.read_small(f"/proc/{pid}/statm").split()[1]
                        name = files.read_small(f"/proc/{pid}/comm")
                        sizes.append((int(pages), pid, command, lossless(name[:-1])))
            if not sizes:
                raise Unconfirmed(
                    "its private tmpfs holds more than the memory limit that came back with a lease's end"
                )
            _, pid, command, program = max(sizes)
            self._found[pid] = Holder(command, pid, program, Fate.KILLED, "the sandbox was over its memory limit")
            groups[command].kill(pid)
            while pid in groups[command].processes():
                time.sleep(0.001)
