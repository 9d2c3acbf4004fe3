"""All that a `Sandbox` needs of the system that confines it. `linux/` provides it, and owns every descriptor."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Protocol

import msgspec
import trio

from intentcage.broker import messages as broker
from intentcage.daemon.caller import Caller
from intentcage.daemon.jobs import Workplace
from intentcage.daemon.leases.asking import Admitted
from intentcage.daemon.leases.grant import Grant
from intentcage.daemon.life import Life
from intentcage.daemon.sandbox.remotes import Remotes
from intentcage.daemon.settings import InForce
from intentcage.daemon.stores.systems.machines import Header
from intentcage.daemon.stores.systems.system import System
from intentcage.policy.patterns import Pattern
from intentcage.policy.places import Places
from intentcage.policy.rules import Access
from intentcage.protocol import messages


class CommandExited(msgspec.Struct, frozen=True):
    """A command's first process has exited. With no command, all have, and no status will come."""

    command: str | None
    status: int = 0


Event = CommandExited | broker.Report


class Description(msgspec.Struct, frozen=True):
    id: str
    host_id: int
    idmapped: bool
    stage: str | None
    warnings: list[str]
    remotes: Remotes = msgspec.field(default_factory=Remotes)
    system: System = System()


class Space(msgspec.Struct, frozen=True):
    used: int
    full: bool


class Processes(Protocol):
    """All processes of one command."""

    @property
    def pid(self) -> int:
        """Of the first one, or 0 before `hold`."""

    def starting(self, outer: contextlib.ExitStack) -> contextlib.AbstractAsyncContextManager[list[int]]:
        """Forks the first process, with its leased descriptors, and runs the program on leaving.

        It gives the outer ends of the command's streams, which `outer` closes.
        """

    async def offer(self, offers: tuple[broker.Offer, ...], *, by_file: bool) -> None:
        """After `hold`: the intents that its calls may ask for from now on."""

    async def hold(self, offers: tuple[broker.Offer, ...], *, by_file: bool) -> None:
        """Inside `starting`: returns when the process has given up its rights, and its calls go to the broker."""

    @property
    def cwd(self) -> bytes: ...

    def count_cpu(self) -> None:
        """Before `starting`, if `cpu_seconds` is wanted."""

    def cpu_seconds(self) -> float: ...

    def refused_forks(self) -> int: ...

    def any_left(self) -> bool: ...

    def programs(self) -> list[str]:
        """The names of those that are left."""

    async def changes(self, leases: list[str] | None = None) -> tuple[list[messages.ChangedPath], int]:
        """What it did to the host's files, and how many more changes there are. It is asked once, but for `leases`."""

    async def begin_step(self, id: str, argv: list[str], holding: list[str]) -> None:
        """The history has its changes under this id from now on, also those to files that it has open by `holding`."""

    async def end_step(self, holding: list[str]) -> tuple[list[messages.ChangedPath], int]:
        """As `changes`, since `begin_step`."""

    async def until_exit(self, exited: trio.Event) -> None:
        """After a kill. If one of our own processes holds that up, the sandbox ends."""

    def terminate(self) -> None:
        """Ask every one of them to end."""

    async def open_files(self) -> set[tuple[bytes, Access]]: ...

    async def signal(self, number: int) -> None:
        """To the first process and its group."""

    async def kill(self) -> None:
        """Every one of them. It does not wait for their end."""

    async def release(self) -> None:
        """When none is left."""


class Disk(Protocol):
    """The host's disk under a sandbox's write leases."""

    def add(self, places: Iterable[bytes]) -> None: ...

    async def space(self) -> dict[int, Space]:
        """By device."""

    async def count(self) -> int:
        """The bytes of the leased files that have changed since the sandbox began. Raises OSError."""


class OnHost(msgspec.Struct, frozen=True):
    asked: bytes
    path: bytes  # with no symbolic link
    is_folder: bool
    project: bytes | None  # the nearest folder at or above it that looks like a project's top


class HostView(Protocol):
    """The host, as far as the caller can see it. For a thread of its own."""

    def find(self, path: bytes) -> OnHost | None:
        """A file or a folder that the host has there, if the sandbox has none."""

    def has_socket(self, path: bytes) -> bool: ...

    def listens(self, port: int) -> bool: ...


class Machine(Protocol):
    """What lasts of a sandbox on an image."""

    @property
    def size_at_start(self) -> int: ...

    def begin(self) -> None:
        """From now on a named sandbox's files outlast it."""

    def discard(self) -> None:
        """They end with it after all."""

    def free_space(self) -> int: ...

    async def size(self) -> int: ...

    async def keep_labels(self, labels: Collection[str]) -> None: ...

    async def end_after(self, seconds: float) -> None: ...

    async def capture(self, most: int, *, again: bool) -> Header:
        """While no command runs. Unless `again`, none has since the last time. `most` bounds all the user's layers."""


class Backend(Protocol):
    @property
    def host(self) -> HostView | None:
        """None for a machine, whose commands are told nothing of the host."""

    @property
    def machine(self) -> Machine | None: ...

    @property
    def workplace(self) -> Workplace: ...

    @property
    def description(self) -> Description: ...

    @property
    def places(self) -> Places: ...

    @property
    def disk(self) -> Disk: ...

    def start(self, on_event: Callable[[Event], None]) -> None: ...

    def kill(self) -> None:
        """Every process of the sandbox, at once. It needs no descriptor and cannot fail."""

    async def set_rules(self, in_force: InForce, places: Places) -> None: ...

    def check_command(self, request: messages.Spawn) -> None:
        """Raises IntentcageError if no command can be started so."""

    def new_command(self, id: str, request: messages.Spawn, shown: list[str], given: Mapping[int, int]) -> Processes:
        """`shown` is its command line as the history may have it. `given` are more descriptors, by their numbers."""

    async def prepare(self, id: str, admitted: Admitted) -> Grant: ...

    async def apply_leases(self) -> None:
        """Bring the limits, the views and the homes into line with the leases and the commands as they are now."""

    async def flush(self, command: str = "") -> broker.Done:
        """Returns when every verdict so far has been an event, with the counts of that command's calls."""

    async def reply(self, reply: broker.Reply) -> None: ...

    async def search_commits(self, ask: broker.FindCommitted | broker.FindBrought) -> broker.Reply:
        """If that fails, it has found nothing."""

    async def refresh_views(self, ask: broker.RefreshViews) -> None: ...

    async def connect_socket(self, ask: broker.ConnectSocket) -> None:
        """It sends the reply too."""

    async def freeze(self) -> None: ...

    async def thaw(self) -> None: ...

    def memory(self) -> int: ...

    def memory_kills(self) -> int: ...

    def scratch_is_full(self) -> bool:
        """Whether the private /tmp and home are."""

    def cache_free_space(self) -> int:
        """Of the disk on which the caches lie."""

    async def cache_size(self) -> int:
        """The bytes that this sandbox has written there."""

    def keep_caches(self) -> None:
        """When it has ended, later sandboxes get what it has written there."""

    async def count_files(self, patterns: Sequence[Pattern], enough: int) -> int:
        """How many files of the workspace they cover, git's aside. It stops counting at `enough`."""


class Platform(Protocol):
    """One for the daemon."""

    def build(
        self,
        life: Life,
        in_force: InForce,
        caller: Caller,
        request: messages.CreateSandbox,
        system: System,
        own_files: list[bytes],
    ) -> contextlib.AbstractAsyncContextManager[Backend]:
        """`own_files` are out of every lease's reach."""
