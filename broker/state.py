"""What a broker knows: its sandbox, the commands in it and the live leases."""

import collections
import itertools
import os
import select
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Protocol, TypeVar, cast

from msgspec.structs import replace

from intentcage.broker.holds import Holds
from intentcage.broker.keeping import Keeping
from intentcage.broker.link import DaemonLink
from intentcage.broker.messages import RUN, AddLease, BrokerSetup, LeasedMount, Offer, Sought
from intentcage.broker.records import Recorder
from intentcage.broker.tracer.link import TracerLink
from intentcage.broker.trial import Trial
from intentcage.kernel import clock
from intentcage.kernel.channel import Channel, close_each
from intentcage.kernel.files import opens_only_regular, pin_beneath
from intentcage.kernel.inodes import XATTR_SIZE_MAX, memfd_create
from intentcage.kernel.processes import DescriptorCopier, Memory
from intentcage.kernel.seccomp import Listener
from intentcage.policy import hints, isolation
from intentcage.policy.beyond import beside
from intentcage.policy.decide import Policy
from intentcage.policy.history import Skipping
from intentcage.policy.leases import LeaseScope
from intentcage.policy.oversight import WAY_OUT
from intentcage.policy.patterns import is_under
from intentcage.policy.places import Places
from intentcage.policy.rules import Access, Rules

T = TypeVar("T")

_MOST_SOUGHT = 1024
_MOST_MISSED = 64
_LONGEST_MISSED = 255
_MERGED = (b"bin", b"lib", b"lib64")


def _says(folder: int, link: bytes) -> bytes | None:
    try:
        return os.readlink(link, dir_fd=folder)
    except OSError:
        return None


class LeaseTree:
    """One of a lease's own mounts of a host tree."""

    def __init__(self, tree: LeasedMount, fds: Iterator[int]) -> None:
        self.root = tree.root
        self.beneath = os.path.join(tree.root, b"")  # how the paths in it begin
        self.mount_ids = tree.mount_ids
        self.writable = tree.writable
        self.fd = next(fds)
        # A bound socket pins the mount that it was made through, and so it gets one that nothing else uses.
        self.socket_fd = next(fds) if tree.writable else -1

    def pin(self, path: bytes, flags: int = 0, *, for_socket: bool = False) -> int:
        return pin_beneath(self.socket_fd if for_socket else self.fd, path[len(self.beneath) :], flags)


class LiveLease(LeaseScope):
    def __init__(self, order: AddLease, fds: list[int]) -> None:
        super().__init__(order.lease, order.rights, order.deadline, order.command)
        self.due = order.deadline  # when the daemon must end it. A retired lease stops granting earlier
        self._fds = fds
        given = iter(fds)
        self.trees = [LeaseTree(tree, given) for tree in order.trees]
        self.deepest_first = sorted(self.trees, key=lambda tree: -len(tree.root))
        self.descriptor = next(given, None)
        self.removed: dict[tuple[int, int], tuple[int, LeaseTree]] = {}  # by inode: pins of files that are still open
        self.written: dict[bytes, None] = {}  # the files that it has opened for writing, until they are marked
        self.unmarked: str | None = None  # why one of those could not be. No secret is read while this lease lives

    def tree_for(self, *paths: bytes, writing: bool) -> LeaseTree | None:
        for tree in self.deepest_first:
            if tree.writable or not writing:
                for path in paths:
                    if not is_under(path, tree.root):
                        break
                else:
                    return tree
        return None

    def close(self) -> None:
        close_each([*self._fds, *(pin for pin, _ in self.removed.values())])


Settle = Callable[["BrokerState", LiveLease | None, str | None], bool]
"""Gives the host a guard's drafts that were closed, or are of this lease or command. Returns whether any is left."""


class NativeCommand(Protocol):
    def set_home(self, private_devices: set[int], sees_substitutes: bool) -> None: ...
    def floor_calls(self) -> int: ...
    def take_last_read(self) -> bytes: ...
    def missed(self) -> list[bytes]: ...


class NativeLoop(Protocol):
    """What the native loop must hear of at once. `native/gate.py` sees to the rest."""

    def set_rules(self, trapped: dict[int, str]) -> None: ...
    def set_keeper(self, fd: int) -> None: ...
    def add_command(self, command: "TrappedCommand") -> NativeCommand: ...
    def forget(self, *path: bytes) -> None: ...
    def pause(self) -> None: ...
    def watch(self, thread: int, watched: bool) -> None: ...


class BrokerState:
    """Every handler runs with `lock`, so no name in the sandbox moves between a decision and its act."""

    def __init__(self, setup: BrokerSetup, link: DaemonLink, opened_proc: int) -> None:
        self.setup = setup
        self.link = link
        self.trial: Trial | None = None
        self.made: frozenset[bytes] = frozenset()  # never a path that goes by its content
        self.set_rules(Rules(), Places(RUN, RUN))  # no command comes before the real ones
        self.recorder = Recorder(link, lambda: self.policy)
        self.holds = Holds()
        self.labels = frozenset({WAY_OUT})  # a lease with no other label needs no hold
        self.opens_only_regular = opens_only_regular()
        self.sought: set[bytes] = set()  # the secrets that its commands have looked for
        self.lock: AbstractContextManager[object] = threading.Lock()
        self.native: NativeLoop | None = None
        self.memory = Memory(XATTR_SIZE_MAX)
        self.own_fds = opened_proc  # our /proc/self/fd
        self.commands: dict[str, TrappedCommand] = {}
        self.leases: dict[str, LiveLease] = {}
        self.settling: dict[Settle, None] = {}
        self._parts: dict[object, object] = {}
        self.has_read_placeholders = False
        self.mount_points: frozenset[bytes] = frozenset()
        self.relay: Channel | None = None
        self.tracer: TracerLink | None = None  # none where the kernel needs no help, or can be given none
        self.keeping: Keeping | None = None  # a staged sandbox has none
        self.join_agent: Callable[[TrappedCommand], None] | None = None
        anonymous = memfd_create(b"probe")
        self.private_devices = {setup.scratch_device, os.fstat(anonymous).st_dev}
        os.close(anonymous)

    def set_rules(self, rules: Rules, places: Places) -> None:
        self.policy = Policy(rules, places, self.trial.stand_beside(rules, places) if self.trial else ())
        self.made = frozenset(itertools.filterfalse(self.policy.goes_by_content, self.made))
        self.around = beside.around(places)
        self.floor = isolation.floor_under(rules.floor, places.isolation)
        self.skipping = Skipping(places.bind_all(rules.history.skip))
        asking = {name: rule for name, rule in rules.intents.items() if rule.ask_on_denial}
        self.asking = Policy(replace(rules, intents=asking), places) if asking else None

    def part(self, kind: "Callable[[BrokerState], T]") -> T:
        """The state that one guard or handler keeps for itself. It is made when it is first needed."""
        if kind not in self._parts:
            self._parts[kind] = kind(self)
        return cast(T, self._parts[kind])

    def await_drafts(self, settle: Settle) -> None:
        """A guard has handed out a file in memory. No call is decided before the host has those that were closed."""
        self.settling[settle] = None
        if self.native:
            self.native.pause()

    def settle(self, ending: LiveLease | None = None, gone: str | None = None) -> None:
        """Before any call is decided, and before a lease or a command is let go."""
        self.settling = {each: None for each in self.settling if each(self, ending, gone)}

    def counts_as_made(self, path: bytes) -> bool:
        """Whether having made this path lifts a forbid for good."""
        return self.policy.lifts_forbid(path) and not self.policy.goes_by_content(path)

    def note_made(self, path: bytes) -> None:
        if self.counts_as_made(path):
            self.made |= {path}


class TrappedCommand:
    def __init__(self, sandbox: BrokerState, id: str, mount_namespace: int, fds: list[int]) -> None:
        self.sandbox = sandbox
        self.id = id
        self.mount_namespace = mount_namespace
        self._fds = fds
        listener, self.root, self.starting = fds
        self.listener = Listener(listener, polls_first=not sandbox.opens_only_regular)  # that flag came later
        self.private_devices = set(sandbox.private_devices)
        self.proc_device = os.stat("proc", dir_fd=self.root).st_dev
        # These links stay, but in a machine, whose root can be changed. A path with no link in it resolves faster.
        merged = () if sandbox.policy.places.layer.is_whole else _MERGED
        self.linked_to_usr = tuple(b"/%s/" % name for name in merged if _says(self.root, name) == b"usr/" + name)
        self.descriptors = DescriptorCopier()
        self.slow_calls = 0  # those that came to a handler
        self.handled_by_floor = 0
        self.offers: tuple[Offer, ...] = ()
        self.by_file = False  # each file that it writes gets a lease of its own
        self.sees_substitutes = True
        self._last_read = b""
        self._missed: dict[bytes, None] = {}
        self.stumbled = collections.deque[int](maxlen=64)  # the threads that were denied a file outside git's folders
        self.copied: dict[int, tuple[int, bytes]] = {}  # by thread: a copy's inode, and its original's struct stat
        self.native = sandbox.native.add_command(self) if sandbox.native else None

    @property
    def floor_calls(self) -> int:
        return self.handled_by_floor + (self.native.floor_calls() if self.native else 0)

    @property
    def last_read(self) -> bytes:
        if self.native:
            self._last_read = self.native.take_last_read() or self._last_read
        return self._last_read

    @last_read.setter
    def last_read(self, path: bytes) -> None:
        if self.native:
            self.native.take_last_read()
        self._last_read = path

    def set_home(self, device: int | None) -> None:
        self.private_devices = self.sandbox.private_devices | (set() if device is None else {device})
        self.sees_substitutes = device is None  # a fresh home is to have nothing that other commands wrote
        if self.native:
            self.native.set_home(self.private_devices, self.sees_substitutes)

    def is_starting(self) -> bool:
        """Whether it is still our own code, about to run the command's first program."""
        waiting = select.poll()
        waiting.register(self.starting, select.POLLRDHUP)
        return not waiting.poll(0)

    def note_absent(self, path: bytes) -> None:
        """The secrets of the host's home are not denied but absent, and looking for them is a sign all the same."""
        sandbox = self.sandbox
        places = sandbox.policy.places
        if sandbox.policy.forbidding(Access.READ, path) and not hints.is_minor(path):
            self.note_missed(path)
            if path not in sandbox.sought and len(sandbox.sought) < _MOST_SOUGHT:
                sandbox.sought.add(path)
                sandbox.link.send(Sought(self.id, path))
        elif any(is_under(path, each) for each in sandbox.around):
            if not sandbox.policy.in_floor(path) and not places.is_in_cache(path):
                self.note_missed(path)

    def note_missed(self, target: bytes) -> None:
        self._missed.pop(target, None)
        self._missed[target[:_LONGEST_MISSED]] = None
        if len(self._missed) > _MOST_MISSED:
            del self._missed[next(iter(self._missed))]

    @property
    def missed(self) -> list[bytes]:
        """The latest first, of those that the handlers saw and then of the native loop's."""
        return list(dict.fromkeys([*reversed(self._missed), *(self.native.missed() if self.native else ())]))

    def live_leases(self) -> list[LiveLease]:
        now = clock.now()
        return [x for x in self.sandbox.leases.values() if now < x.deadline and x.command in (None, self.id)]

    def granting(self) -> list[LiveLease]:
        return [lease for lease in self.live_leases() if lease.rights.uses is None or not lease.spent]

    def close(self) -> None:
        self.descriptors.close()
        close_each(self._fds)
