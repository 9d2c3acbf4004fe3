"""Decides a command's connections to the world, and joins each to the relay.

A program must not see its connection succeed before the real one has. So its SYN goes to a listener that swallows it,
and once the relay has reached the host, a second socket connects back: TCP's simultaneous open (RFC 9293, 3.5). If the
relay fails, it closes the listener, and the repeated SYN is refused.
"""

import contextlib
import errno
import functools
import ipaddress
import os
import queue
import re
import socket
import time
from collections.abc import Sequence

import msgspec

from intentcage.broker import on_use, permit
from intentcage.broker.call import Blocking, TrappedCall
from intentcage.broker.guards.git import branches
from intentcage.broker.guards.git.state import git_state
from intentcage.broker.messages import Carried, ConnectSocket, Reply, errand_at
from intentcage.broker.records import QueuedVerdict
from intentcage.broker.state import BrokerState, LiveLease
from intentcage.kernel.channel import Channel
from intentcage.kernel.libc import error
from intentcage.kernel.network import sockets
from intentcage.policy import hints, hosts
from intentcage.policy.beyond import local
from intentcage.policy.decide import FLOOR_DENIES, Decision
from intentcage.policy.hosts import HOST
from intentcage.policy.intents import Rights
from intentcage.policy.network import READING_METHODS
from intentcage.policy.rules import Access
from intentcage.protocol import relay
from intentcage.protocol.errands import Errand, ErrandKind
from intentcage.protocol.relay import HOST_NUMBER, VIRTUAL_NETWORKS, Origin

MOST_NAMES = 60_000

_DECODER = msgspec.msgpack.Decoder(relay.FromRelay)


def _tell_relay(sandbox: BrokerState, message: relay.RelayMessage, fds: Sequence[int] = ()) -> None:
    try:
        if sandbox.relay is None:
            raise BrokenPipeError
        sandbox.relay.send(msgspec.msgpack.encode(message), fds)
    except ConnectionError:
        raise error(errno.ENETUNREACH) from None


class HostNames:
    """The names that a sandbox has looked up, each with the number in its virtual address, and who has asked."""

    def __init__(self, _: BrokerState) -> None:
        self.names = [HOST]
        self.numbers = {HOST: HOST_NUMBER}
        self.askers: dict[int, Origin] = {}  # by the port of a socket that was connected to the resolver


def _number(sandbox: BrokerState, host: str) -> int:
    known = sandbox.part(HostNames)
    if host not in known.numbers:
        if len(known.numbers) >= MOST_NAMES:
            raise error(errno.ENOBUFS)
        known.numbers[host] = HOST_NUMBER + len(known.names)
        known.names.append(host)
    return known.numbers[host]


def name_of(sandbox: BrokerState, address: sockets.IpAddress) -> str | None:
    """The name that a virtual address belongs to."""
    names = sandbox.part(HostNames).names
    position = int(address) - int(VIRTUAL_NETWORKS[address.version == 6].network_address) - HOST_NUMBER
    return names[position] if 0 <= position < len(names) else None


def is_the_hosts(call: TrappedCall, port: int) -> bool:
    """Whether this port of localhost is an index, a remote or a server of the host's that the command may reach."""
    leased = any(lease.rights.reach.covers(hosts.LOCALHOST, port) for lease in call.command.granting())
    return leased or on_use.reaches(call.command, hosts.LOCALHOST, port)


def has_own_server(port: int) -> bool:
    """The listeners that `start` makes can share a port, and a server's cannot."""
    for address in map(ipaddress.ip_address, ("127.0.0.1", "::1")):
        try:
            _own_socket(address, port).close()
        except OSError as problem:
            if problem.errno == errno.EADDRINUSE:
                return True
    return False


def _own_socket(address: sockets.IpAddress, port: int) -> socket.SocketType:
    family = socket.AF_INET6 if address.version == 6 else socket.AF_INET
    made = socket.SocketType(family)  # it closes when the last reference goes
    made.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    made.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    sockets.bind(made.fileno(), sockets.ip_socket_address(address, port, family))
    return made


def start(call: TrappedCall, fd: int, domain: int, address: sockets.IpAddress, port: int) -> bytes:
    """Begin the connection of a TCP socket. Returns the address that it is now connecting to."""
    sandbox = call.sandbox
    name = hosts.LOCALHOST if address.is_loopback else name_of(sandbox, address)
    host = name or str(address)
    on_use.for_host(call, host, port)
    remedy = functools.partial(hints.for_host, host=host, port=port)
    # A lease that brings a credential for the host comes before one that only lasts longer.
    bringing = [lease.rights for lease in call.command.granting() if lease.rights.reach.brings_more(host, port)]

    def gives(rights: Rights) -> bool:
        return rights in bringing if bringing else rights.reach.covers(host, port)

    lease = permit.require_right(call, Access.CONNECT, hosts.join(host, port).encode(), gives, remedy=remedy)
    if name is None:
        address = VIRTUAL_NETWORKS[address.version == 6][1]
    try:
        gate = _own_socket(address, port)
        door = port
    except OSError:  # a server of the sandbox's has that port
        gate = _own_socket(address, 0)
        door = gate.getsockname()[1]
    sockets.swallow_packets(gate)
    gate.listen(1)
    far = _own_socket(address, door)
    aimed = sockets.ip_socket_address(address, door, domain)
    client = sockets.begin_connect(fd, aimed)
    others = [x.id for x in call.command.granting() if x is not lease and x.rights.uses is None]
    join = relay.Join(Origin(call.command.id, call.thread), lease.id, host, port, client, others)
    try:
        _tell_relay(sandbox, join, [gate.fileno(), far.fileno()])
    finally:  # now, not with the call: while we hold the listener, no refusal gets through
        gate.close()
        far.close()
    lease.charge(b"")
    return aimed


def _may_commit(call: TrappedCall) -> bool:
    places = call.sandbox.policy.places
    folders = (*places.git, *places.repositories)
    return any(lease.names(Access.WRITE, each + b"/objects") for lease in call.command.granting() for each in folders)


def leased_socket(call: TrappedCall, fd: int, path: bytes) -> Blocking | None:
    """A host's Unix socket is named by its path on the host, and need not show in the sandbox."""
    sandbox = call.sandbox
    errand = errand_at(sandbox.policy.places, path)
    rules = sandbox.policy.rules.intents.values()
    if not errand and not any(path in rule.reach.sockets for rule in rules):
        path = local.real_socket(path)
        is_leased = any(path in lease.rights.reach.sockets for lease in call.command.live_leases())
        if not is_leased and not on_use.reaches_socket(call.command, path):
            return None

    def gives(rights: Rights) -> bool:
        return errand in rights.reach.errands if errand else path in rights.reach.sockets

    target = str(errand).encode() if errand else path
    on_use.for_right(call, target, gives)
    # A call that is held may get its lease on an earlier yes. That is for a command that commits, and not an install.
    may_wait = errand != Errand(ErrandKind.SIGN) or _may_commit(call)
    lease = permit.require_right(call, Access.CONNECT, target, gives, minor=not may_wait)
    lease.charge(b"")
    inbox = queue.SimpleQueue[Reply]()

    def work() -> int:
        reply = sandbox.link.ask(lambda ticket: ConnectSocket(ticket, lease.id, path), inbox)
        if reply.errno:
            raise error(reply.errno)
        upstream = call.own(reply.fds[0])
        with socket.socket(socket.AF_UNIX) as door:
            door.bind(name := b"/door-%d" % call.id)  # in our own root, where no command can knock
            try:
                os.chmod(name, 0o600)
                door.listen(1)
                sockets.connect(fd, sockets.unix_address(name))
            finally:
                os.unlink(name)
            with door.accept()[0] as far:
                origin = Origin(call.command.id, call.thread)
                splice = relay.Splice(origin, lease.id, target.decode(errors="replace"), errand.kind if errand else "")
                _tell_relay(sandbox, splice, [far.fileno(), upstream])
        return 0

    return Blocking(work, lease, hurry=lambda: inbox.put(Reply(0, errno=errno.EINTR)))


def _record(
    sandbox: BrokerState,
    origin: Origin,
    step: str,
    target: str,
    decision: Decision,
    remedy: hints.Remedy | None = None,
) -> None:
    entry = QueuedVerdict(
        time.time(), origin.command, origin.pid, step, Access.CONNECT, target.encode(), decision, remedy
    )
    sandbox.recorder.add(entry)
    if sandbox.trial and (command := sandbox.commands.get(origin.command)):
        sandbox.trial.compare(command.id, step, Access.CONNECT, entry.target, decision.allowed, command.live_leases())


def _look_up(sandbox: BrokerState, question: relay.Lookup) -> relay.RelayAnswer:
    """A resolver that connects its socket has told us whose it is. For any other, only one command can be meant."""
    origin = sandbox.part(HostNames).askers.get(question.port)
    name = question.name
    if origin is None and len(sandbox.commands) == 1:
        origin = Origin(next(iter(sandbox.commands)), 0)
    command = sandbox.commands.get(origin.command) if origin else None
    origin = origin or Origin("", 0)
    granting = command.granting() if command else (x for x in sandbox.leases.values() if x.command is None)
    covering = [lease.id for lease in granting if hosts.is_name(name) and lease.rights.reach.covers(name)]
    remedy = functools.partial(hints.for_host, host=name, port=None)
    # Where a lease may yet come, the name gets a virtual address with none, and the connection to that is held.
    offered = command and hosts.is_name(name) and on_use.reaches(command, name)
    if not covering and not offered and not (sandbox.asking and hosts.is_name(name) and remedy(sandbox.asking)):
        _record(sandbox, origin, "dns", name, FLOOR_DENIES, remedy)
        return relay.RelayAnswer(question.ticket)
    return relay.RelayAnswer(question.ticket, origin, _number(sandbox, name), covering)


def _dial(sandbox: BrokerState, lease: LiveLease, port: int, stack: contextlib.ExitStack) -> list[int]:
    if port in (inner for _, inner in lease.rights.reach.publish) and not lease.spent:
        decision = Decision(True, lease.rights.rule, "the host connected to a published port", lease)
        _record(sandbox, Origin(lease.command or "", 0), "accept", hosts.join(hosts.LOCALHOST, port), decision)
        for family, address in ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")):
            with contextlib.suppress(OSError):
                (dialled := stack.enter_context(socket.socket(family))).setblocking(False)
                dialled.connect_ex((address, port))  # on loopback a refusal is known at once
                if not dialled.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                    lease.charge(b"")
                    return [dialled.fileno()]
    return []


def _take_verdict(sandbox: BrokerState, told: relay.Tell, lease: LiveLease) -> None:
    remedy = None
    sends = False
    if not told.allowed and (request := re.fullmatch(r"\[?(\S+?)\]?:(\d+) (\w+) (\S+)", told.target)):
        host, port, method, path = request.groups()
        sends = lease.rights.reach.only_reads and method not in READING_METHODS
        find = hints.for_sending if sends else hints.for_host
        remedy = functools.partial(find, host=host, port=int(port), method=method, path=path.encode())
    rule = sandbox.policy.rules.intents.get(lease.rights.intent)
    has_remedy = sends or (rule and (rule.remotes or rule.uses_indexes or rule.forge))
    decision = Decision(told.allowed, lease.rights.rule, told.reason, lease)
    _record(sandbox, told.origin, told.step, told.target, decision, remedy if has_remedy else None)


def _take_end(sandbox: BrokerState, told: relay.Carried) -> None:
    amounts = told.sent, told.received, told.seconds
    sandbox.recorder.add(Carried(time.time(), told.origin.command, told.origin.pid, told.target, told.lease, *amounts))


def serve_relay(sandbox: BrokerState, channel: Channel) -> None:
    """Until the relay dies. From then on the network is closed."""
    with contextlib.suppress(EOFError, OSError, msgspec.DecodeError):
        while True:
            question = _DECODER.decode(channel.receive()[0])
            answer = relay.RelayAnswer(question.ticket)
            fds = list[int]()
            if isinstance(question, relay.Pushes):
                objection = branches.objection_to_pushing(sandbox, question.commits)
                _tell_relay(sandbox, relay.RelayAnswer(question.ticket, objection=objection))
                continue
            with contextlib.ExitStack() as stack:
                with sandbox.lock, contextlib.suppress(OSError):
                    if isinstance(question, relay.Lookup):
                        answer = _look_up(sandbox, question)
                    elif isinstance(question, relay.RemoteHas):
                        git_state(sandbox).remote_has(question.branches, question.tags)
                    elif isinstance(question, relay.Carried):  # its lease may have ended
                        _take_end(sandbox, question)
                    elif lease := sandbox.leases.get(question.lease):
                        if isinstance(question, relay.Dial):
                            fds = _dial(sandbox, lease, question.port, stack)
                        else:
                            _take_verdict(sandbox, question, lease)
                _tell_relay(sandbox, answer, fds)
            sandbox.recorder.keep_pace()
    channel.socket.shutdown(socket.SHUT_RDWR)
