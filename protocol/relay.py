"""What a sandbox's broker and its relay say to each other, as typed msgpack. Neither trusts the other's bytes."""

import ipaddress

import msgspec

RESOLVER = "127.0.0.53"
# Names get addresses from these, which never leave the sandbox's namespace. The first is for benchmarks (RFC 2544).
VIRTUAL_NETWORKS = ipaddress.IPv4Network("198.18.0.0/15"), ipaddress.IPv6Network("fd69:6e74:656e::/64")
HOST_NUMBER = 2


class RelayMessage(msgspec.Struct, frozen=True, tag=True, array_like=True):
    pass


class Origin(msgspec.Struct, frozen=True, array_like=True):
    command: str
    pid: int


class Join(RelayMessage, frozen=True):
    """A command is connecting. With a listener that swallows its SYN, and a socket that is to meet it at `client`."""

    origin: Origin
    lease: str
    host: str
    port: int
    client: tuple[str, int]
    others: list[str]  # the command's other leases. The request rules of those that cover the host add up


class Splice(RelayMessage, frozen=True):
    """With two connected sockets: the command's other end, and a Unix socket of the host's or an errand's stream."""

    origin: Origin
    lease: str
    path: str
    service: str = ""  # of git's, if that is what the stream carries


class RelayAnswer(RelayMessage, frozen=True):
    """To a Question. For a Lookup: the name's number among the virtual addresses, and the leases that cover it."""

    ticket: int
    origin: Origin | None = None
    number: int = 0
    leases: list[str] = []
    objection: str | None = None


class RelayQuestion(RelayMessage, frozen=True):
    ticket: int


class Lookup(RelayQuestion, frozen=True):
    port: int  # from which the query came
    name: str


class Tell(RelayQuestion, frozen=True):
    """Put a verdict in the log."""

    origin: Origin
    lease: str
    step: str
    target: str
    allowed: bool
    reason: str


class Carried(RelayQuestion, frozen=True):
    """Put a connection's end in the log. The bytes are those on the way to the host, and back."""

    origin: Origin
    lease: str
    target: str
    sent: int
    received: int
    seconds: float


class Dial(RelayQuestion, frozen=True):
    """The answer comes with a connection to a published port, if something listens there."""

    lease: str
    port: int


class RemoteHas(RelayQuestion, frozen=True):
    """A remote has named these commits as its branches and tags."""

    branches: list[bytes]
    tags: list[bytes]


class Pushes(RelayQuestion, frozen=True):
    """The answer has an objection unless these commits may be sent to a remote."""

    commits: list[bytes]


FromBroker = Join | Splice | RelayAnswer
FromRelay = Lookup | Tell | Carried | Dial | RemoteHas | Pushes
