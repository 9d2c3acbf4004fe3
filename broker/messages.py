"""All that the daemon and a broker say to each other.

The daemon's orders are pickled: a broker trusts its daemon. What a broker sends is typed msgpack, and `FromBroker` is
the whole of it.
"""

from collections.abc import Callable, Sequence

import msgspec

from intentcage.policy.intents import Params, Rights
from intentcage.policy.places import Places
from intentcage.policy.rules import Access, Rules
from intentcage.protocol.errands import Errand
from intentcage.protocol.log.records import Act
from intentcage.protocol.messages import Lease

RUN = b"/run/intentcage"
AGENT_SOCKET = RUN + b"/socket"
ERRANDS = RUN + b"/errands"  # no folder: a connection to ERRANDS/N asks for the Nth of `Places.errands`
DESCRIPTORS = RUN + b"/descriptors"


class Order(msgspec.Struct, frozen=True):
    """The broker answers each with Done."""


ROOT = 0, 0


class BrokerSetup(Order, frozen=True):
    """With a pidfd of the sandbox's PID 1, and the agent's listening socket if the rules allow one."""

    groups: tuple[int, ...]
    uid: int
    scratch_device: int
    own_devices: frozenset[int]
    landlock_guards_sockets: bool
    own_filter: bytes
    processors: tuple[int, ...]  # for the native loop. With none, the handlers answer every call
    inside: tuple[int, int] | None  # the user and group that commands see as their own, if those are an image's
    passes_modes: bool  # as root does, for the sandbox's own files

    @property
    def has_users(self) -> bool:
        return self.inside == ROOT


class SetRules(Order, frozen=True):
    """Before the first command, and after each reload. `trapped` is for the commands that start from now on."""

    rules: Callable[[], Rules]
    places: Places
    trapped: dict[int, str]
    trial: Callable[[], Rules] | None = None


class AddCommand(Order, frozen=True):
    """With its notify descriptor, its root, and a socket that hangs up when it runs its program."""

    command: str
    mount_namespace: int
    pid: int
    offers: "tuple[Offer, ...]"
    by_file: bool


class SetHome(Order, frozen=True):
    """The device of the fresh home that a command has now, if any."""

    command: str
    device: int | None


def errand_at(places: Places, path: bytes) -> Errand | None:
    return next((each for n, each in enumerate(places.errands) if path == b"%s/%d" % (ERRANDS, n)), None)


class Offer(msgspec.Struct, frozen=True, array_like=True):
    """An intent that a command can get on use."""

    intent: str
    params: tuple[tuple[str, tuple[str, ...]], ...]

    @classmethod
    def of(cls, intent: str, params: Params) -> "Offer":
        return cls(intent, tuple((key, tuple(values)) for key, values in params.items()))


class SetOffers(Order, frozen=True):
    command: str
    offers: tuple[Offer, ...]
    by_file: bool


class LeasedMount(msgspec.Struct, frozen=True):
    root: bytes
    mount_ids: frozenset[int]
    writable: bool


class AddLease(Order, frozen=True):
    """With each tree's mount, followed by its mount for sockets if it is writable; then any leased descriptor."""

    lease: str
    rights: Rights
    deadline: float
    command: str | None
    trees: tuple[LeasedMount, ...]
    tried: Rights | None = None  # what the rules on trial would have given


class RenewLease(Order, frozen=True):
    lease: str
    deadline: float


class RetireLease(Order, frozen=True):
    """It grants no more if it has had just so many uses. The answer counts them, or has -1 while a draft is open."""

    lease: str
    uses: int | None


class StopLease(Order, frozen=True):
    """Stop granting, name the neighbours that it leaves behind, and let go of its mounts."""

    lease: str


class ForgetLease(Order, frozen=True):
    """The kernel has confirmed its end."""

    lease: str


class SetMountPoints(Order, frozen=True):
    """The paths where some command has a leased tree mounted. No command may move or remove them."""

    paths: frozenset[bytes]


class Interrupt(Order, frozen=True):
    """These threads were told to stop, and cannot while they wait for an answer."""

    threads: frozenset[int]


class Flush(Order, frozen=True):
    """Send what is left of the records. Its Done can come after those of later orders."""

    command: str


class Committed(msgspec.Struct, frozen=True):
    """The blobs that a path had before the sandbox: in the commit that was checked out, and in any."""

    path: bytes
    checked_out: Sequence[bytes] = ()
    earlier: Sequence[bytes] = ()
    text: bytes = b""  # of the one that was checked out, if that was asked for


class BroughtFile(msgspec.Struct, frozen=True, array_like=True):
    path: bytes  # from the top of the work tree
    blob: bytes
    is_link: bool


class Brought(msgspec.Struct, frozen=True):
    """What a commit, and the new ones behind it, add or change. None if they cannot all be read."""

    commit: bytes
    files: list[BroughtFile] | None


class Reply(Order, frozen=True):
    """To an Ask."""

    ticket: int
    lease: Lease | None = None
    error: dict[str, object] | None = None
    errno: int = 0
    labels: frozenset[str] = frozenset()  # whose use is now cleared
    committed: Committed | None = None
    brought: Brought | None = None
    fds: list[int] = []  # filled in on arrival


class SetRelay(Order, frozen=True):
    """With the channel to the sandbox's relay."""


class SetTracer(Order, frozen=True):
    """With the channel to the sandbox's tracer, before the first command."""


class SetKeeper(Order, frozen=True):
    """With two channels to the sandbox's keeper: the handlers' and the native loop's.

    From now on it hears of each change to a host tree beforehand.
    """


class Report(msgspec.Struct, frozen=True, tag=True, array_like=True):
    pass


class Hint(msgspec.Struct, frozen=True, array_like=True):
    intent: str | None
    params: dict[str, list[str]]
    text: str
    minor: bool
    instead: tuple[str, dict[str, list[str]]] | None = None  # the intent that shows it with placeholders


class Verdict(msgspec.Struct, frozen=True, array_like=True):
    time: float
    command: str
    pid: int
    syscall: str
    access: Access
    target: bytes
    rule: str
    reason: str
    lease: str | None
    denial: Hint | None
    effect: Act | None = None
    moved_from: bytes | None = None
    rule_at: str | None = None
    pattern: str | None = None


class Verdicts(Report, frozen=True):
    """Put these in the log."""

    verdicts: list[Verdict]


class Carried(Report, frozen=True):
    """A connection has ended."""

    time: float
    command: str
    pid: int
    target: str
    lease: str
    sent: int
    received: int
    seconds: float


class Differs(Report, frozen=True):
    """The rules on trial would have given the other verdict."""

    time: float
    command: str
    access: Access
    target: bytes
    would_allow: bool
    rule: str
    reason: str
    rule_at: str | None
    pattern: str | None


class Done(Report, frozen=True):
    """An order was carried out. `count` is a lease's uses after StopLease, and a command's floor calls after Flush."""

    ticket: int
    count: int = 0
    left_behind: list[bytes] = []
    records_pending: bool = False
    slow_calls: int = 0
    missed: list[bytes] = []


class CommandGone(Report, frozen=True):
    """A command's last process has gone."""

    command: str
    floor_calls: int
    slow_calls: int
    missed: list[bytes] = []  # the latest paths, ports and sockets that it did not find, and that the host may have


class Sought(Report, frozen=True):
    """A command looked for a secret that is not there, and none of the sandbox's has looked for it before."""

    command: str
    path: bytes


class Overdue(Report, frozen=True):
    """The daemon has not ended a lease on time, so the broker has ended the sandbox."""

    intent: str


class Ask(Report, frozen=True):
    ticket: int


class RefreshViews(Ask, frozen=True):
    """A leased name outside the floor was made, replaced or removed: show commands what is there now."""

    neighbours: dict[str, list[bytes]]


class AgentDeclares(Ask, frozen=True):
    """The agent declared an intent for its own command. The daemon holds it to the rules again."""

    command: str
    intent: bytes
    params: dict[bytes, list[bytes]]
    why: bytes


class AgentRevokes(Ask, frozen=True):
    lease: str


class ConnectSocket(Ask, frozen=True):
    """Connect to a Unix socket of the host's, or start an errand, that a lease names."""

    lease: str
    path: bytes


class FirstUse(Ask, frozen=True):
    """A call is held, since its lease has a label that is new to the sandbox. End the leases that this rules out."""

    lease: str


class ReadsPrivate(Ask, frozen=True):
    """A call is held, since it opens a file that carries the label `private`."""

    path: bytes


class FindCommitted(Ask, frozen=True):
    """A call is held, since a forbid gives way to what earlier commits have at this path of this work tree."""

    tree: bytes
    path: bytes
    vouched_for: list[bytes]  # the commits that a remote has named, or that have passed the broker's check
    with_text: bool = False  # in the place of the earlier blobs


class FindBrought(Ask, frozen=True):
    """A branch or a tag of this work tree's repository is about to name this commit.

    With `folders`, a sparse index is about to have those, and `commit` is only a name for the answer.
    """

    tree: bytes
    commit: bytes
    vouched_for: list[bytes]
    folders: list[tuple[bytes, bytes]] = []  # each with its tree


class WouldAllow(Ask, frozen=True):
    """A call is held, since this intent would allow it. Ask for it, if the rules say so."""

    command: str
    intent: str
    params: dict[str, list[str]]
    access: Access
    target: bytes


class Uses(Ask, frozen=True):
    """A call is held, since this offer would allow it. Lease that, if the rules say so."""

    command: str
    offer: Offer
    access: Access
    target: bytes
    instead: Offer | None = None  # placeholders, which a person who is asked can choose
    for_file: bool = False  # as if it were declared, and until its file is closed


FromBroker = (
    Verdicts
    | Carried
    | Differs
    | Done
    | CommandGone
    | Sought
    | Overdue
    | RefreshViews
    | AgentDeclares
    | AgentRevokes
    | ConnectSocket
    | FirstUse
    | ReadsPrivate
    | FindCommitted
    | FindBrought
    | WouldAllow
    | Uses
)
