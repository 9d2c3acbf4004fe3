"""What a tracer is told: by the daemon in pickles, and by the broker in msgpack, which it acknowledges."""

import msgspec

from intentcage.broker.traps import Bits


class TracerSetup(msgspec.Struct, frozen=True):
    """With a pidfd of PID 1, the broker's channel, and the channel on which the daemon asks it to let go."""

    uid: int
    groups: tuple[int, ...]
    own_filter: bytes


class SetTraps(msgspec.Struct, frozen=True):
    """By number: each trapped call's name, and the tests of which one must hold, if it has any."""

    names: dict[int, str]
    tests: dict[int, tuple[Bits, ...]]


class _FromBroker(msgspec.Struct, frozen=True, tag=True, array_like=True):
    pass


class Follow(_FromBroker, frozen=True):
    """A command has just run its program. Before that it is closed to the tracer."""

    pid: int


class ReallyWaits(_FromBroker, frozen=True):
    """The bare kernel's call would wait too, so a signal may interrupt it. Without `syscall`, that is over."""

    thread: int
    syscall: str | None


class Debugs(_FromBroker, frozen=True):
    """A debugger is about to attach. `thread` is as the sandbox numbers it."""

    thread: int


FromBroker = Follow | ReallyWaits | Debugs
