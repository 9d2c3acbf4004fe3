"""bind(2) and connect(2). With no lease, a command reaches only its sandbox's own sockets."""

import contextlib
import errno
import fcntl
import os
import socket
import stat
from collections.abc import Iterator

from intentcage.broker import on_use, permit, resolve
from intentcage.broker.call import CONTINUE, Answer, At, Blocking, TrappedCall, as_int
from intentcage.broker.handlers import entries, groups, network, users
from intentcage.broker.handlers.names import vacant
from intentcage.broker.messages import AGENT_SOCKET
from intentcage.broker.state import BrokerState
from intentcage.kernel import files
from intentcage.kernel.libc import AT_FDCWD, error
from intentcage.kernel.network import sockets
from intentcage.policy import hosts
from intentcage.policy.leases import Subject
from intentcage.policy.patterns import split
from intentcage.policy.rules import Access, Group
from intentcage.protocol.relay import RESOLVER, Origin

SIGNPOSTS = b"/signposts"

MOST_SOCKETS = 4096

_LOW_PORTS = range(1, 1024)
_BIND_LOW_PORTS = "net_bind_service"


class _Bound:
    def __init__(self, _: BrokerState) -> None:
        self.ports: set[int] = set()
        self.paths: dict[tuple[int, int], tuple[int, str]] = {}  # by a socket's inode: its pin, and the command


def _arguments(call: TrappedCall, number: int, address: int, size: int) -> tuple[int, int, bytes]:
    fd = call.descriptor(as_int(number))
    domain = sockets.domain(fd)
    if Group.SOCKETS in call.sandbox.floor.without:
        groups.gate(call, Group.SOCKETS)
    if not 0 <= as_int(size) <= sockets.ADDRESS_MAX:
        raise error(errno.EINVAL)
    return fd, domain, call.read(address, as_int(size))


def bind(call: TrappedCall, number: int, address_at: int, size: int) -> Answer:
    fd, domain, address = _arguments(call, number, address_at, size)
    if domain in (socket.AF_INET, socket.AF_INET6) and sockets.ip_address(address):
        call.sandbox.part(_Bound).ports.add(port := sockets.port(address))
        if port and call.command.offers and sockets.tcp_is_idle(fd):
            on_use.for_server(call, port)
    if domain == socket.AF_UNIX and (path := sockets.unix_path(address)):
        return _bind_path(call, fd, path)
    low = domain in (socket.AF_INET, socket.AF_INET6) and sockets.port(address) in _LOW_PORTS
    if low and _BIND_LOW_PORTS not in call.sandbox.floor.capabilities:
        target = _BIND_LOW_PORTS.encode()
        permit.require_right(call, Access.CAPABILITY, target, lambda rights: _BIND_LOW_PORTS in rights.capabilities)
        sockets.bind(fd, address)  # we own the sandbox's user namespace, and so have the capability there
        return 0
    return CONTINUE  # if the address turns into a path, Landlock refuses; if into a low port, the kernel does


def _bind_path(call: TrappedCall, fd: int, path: bytes) -> int:
    try:
        entry = vacant(call, At(AT_FDCWD, path))
    except FileExistsError:
        raise error(errno.EADDRINUSE) from None
    known = call.sandbox.part(_Bound).paths
    if len(known) >= MOST_SOCKETS:
        for key in [key for key, (pin, _) in known.items() if not os.fstat(pin).st_nlink]:
            os.close(known.pop(key)[0])
        if len(known) >= MOST_SOCKETS:
            raise error(errno.ENOSPC)
    umask = int(call.status(b"Umask")[0], 8)
    folder, leave = entries.reach(call, entry, Subject.NEW, for_socket=True)
    with _leading_to(folder, path) as spelt:
        os.umask(umask)
        sockets.bind(fd, sockets.unix_address(spelt))
    entries.note_made(call, entry.path, leave)
    # The pin keeps the inode's number from going to a socket of the host's.
    pin = os.open(entry.name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
    status = os.fstat(pin)
    known[status.st_dev, status.st_ino] = pin, call.command.id
    return 0


@contextlib.contextmanager
def _leading_to(folder: int, path: bytes) -> Iterator[bytes]:
    """A path that leads us into `folder`, spelt as the command spelt it: getsockname(2) repeats what bind was given.

    Our root is a tmpfs of our own, so we lay that path out there with a link as its last folder.
    """
    *way, name = split(path)
    way = [step for step in way if step != b"."]
    start = b"/" if path.startswith(b"/") else SIGNPOSTS + b"/"
    with contextlib.ExitStack() as undo:
        undo.callback(os.chdir, "/")
        if not way or b".." in way or os.path.lexists(start + way[0]):
            os.fchdir(folder)
            yield path if not way and start != b"/" else name
            return
        os.umask(0o077)
        os.chdir(start)
        for depth in range(1, len(way)):
            os.mkdir(made := start + b"/".join(way[:depth]))
            undo.callback(os.rmdir, made)
        os.symlink(files.own_path(folder), made := start + b"/".join(way))
        undo.callback(os.unlink, made)
        yield path


def connect(call: TrappedCall, number: int, address_at: int, size: int) -> Answer:
    fd, domain, address = _arguments(call, number, address_at, size)
    # Where Landlock guards named sockets, a continued call can reach only those that this command made.
    may_continue = call.sandbox.setup.landlock_guards_sockets
    if domain == socket.AF_UNIX and (path := sockets.unix_path(address)):
        if leased := network.leased_socket(call, fd, os.path.normpath(path)):
            return leased
        try:
            found = resolve.find(call, At(AT_FDCWD, path))
        except FileNotFoundError:
            if path.startswith(b"/") and not path.endswith(b"/nscd/socket"):  # libc tries that, and does without
                call.command.note_missed(b"unix:" + path)
            raise
        if not stat.S_ISSOCK(found.stat.st_mode):
            raise error(errno.ECONNREFUSED)
        address = sockets.unix_address(files.own_path(found.fd))
        if found.path == AGENT_SOCKET and call.sandbox.join_agent:
            call.confirm()
            sockets.connect(fd, address)
            call.sandbox.join_agent(call.command)
            return 0
        _, maker = call.sandbox.part(_Bound).paths.get((found.stat.st_dev, found.stat.st_ino), (-1, None))
        if maker is None and not permit.is_private(call, found):
            permit.refuse(call, Access.CONNECT, found.path, "the sandbox did not make that socket")
        may_continue &= maker == call.command.id
        users.before_connecting(call, fd)
    elif domain in (socket.AF_INET, socket.AF_INET6) and (host := sockets.ip_address(address)):
        port = sockets.port(address)
        idle = sockets.tcp_is_idle(fd)
        is_bound = port in call.sandbox.part(_Bound).ports
        own = host.is_unspecified or (
            host.is_loopback and (not network.is_the_hosts(call, port) or (is_bound and network.has_own_server(port)))
        )
        if idle is None and (str(host), port) == (RESOLVER, 53):
            call.confirm()
            sockets.connect(fd, address)
            call.sandbox.part(network.HostNames).askers[sockets.local_address(fd)[1]] = Origin(
                call.command.id, call.thread
            )
            return 0
        if idle and own and not is_bound:
            call.command.note_missed(b"localhost:%d" % port)
        if idle and not own and (domain == socket.AF_INET6 or host.version == 4):
            address = network.start(call, fd, domain, host, port)
            if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_NONBLOCK:
                raise error(errno.EINPROGRESS)
        elif idle is None and not own and not host.is_loopback and not network.name_of(call.sandbox, host):
            # libc connects a UDP socket to each address of a name, only to sort them. That stays in the sandbox.
            permit.refuse(call, Access.CONNECT, hosts.join(str(host), port).encode(), "only TCP leaves the sandbox")
    if may_continue:
        if not fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_NONBLOCK:
            call.really_waits()
        return CONTINUE

    def work() -> int:
        sockets.connect(fd, address)
        return 0

    call.confirm()
    return work() if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_NONBLOCK else Blocking(work)
