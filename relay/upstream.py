"""Resolves real names, and connects to the very addresses that were checked."""

import contextlib
import ipaddress
import socket
from collections.abc import Sequence

import dns.asyncresolver
import dns.exception
import dns.nameserver
import dns.resolver
import trio

from intentcage.policy import hosts
from intentcage.policy.hosts import Address
from intentcage.relay.orders import RelaySetup

CONNECT_SECONDS = 140  # the command's kernel gives up a little sooner, with ETIMEDOUT

_LOOKUP_SECONDS = 4.0  # less than libc waits for us
_REMEMBERED_SECONDS = 5.0  # from a program's look-up to its connection
_REMEMBERED_NAMES = 4096
_MOST_ADDRESSES = 16
_NEXT_ADDRESS_SECONDS = 0.25  # RFC 8305
_LOOPBACK = [ipaddress.ip_address("127.0.0.1"), ipaddress.ip_address("::1")]


class LookupFailed(Exception):
    """No server gave an answer, which is not the same as a name that does not exist."""


def _listed() -> dict[str, list[Address]]:
    found: dict[str, list[Address]] = {}
    with contextlib.suppress(OSError), open("/etc/hosts", errors="replace") as file:
        for line in file:
            first, *names = line.partition("#")[0].lower().split() or [""]
            if address := hosts.as_address(first):
                for name in names:
                    found.setdefault(name, []).append(address)
    return found | {hosts.HOST: _LOOPBACK, hosts.LOCALHOST: _LOOPBACK}


class Upstream:
    """Make this while the host's /etc is still in sight."""

    def __init__(self, setup: RelaySetup) -> None:
        self._listed = _listed()
        self.proxies = setup.proxies
        self._resolver = dns.asyncresolver.Resolver(configure=False)
        if setup.dns:
            self._resolver.nameservers = [dns.nameserver.Do53Nameserver(*server) for server in setup.dns]
        else:
            with contextlib.suppress(dns.resolver.NoResolverConfiguration):
                self._resolver.read_resolv_conf("/etc/resolv.conf")
        self._remembered: dict[str, tuple[float, list[Address]]] = {}
        self._lookups = trio.CapacityLimiter(64)

    async def resolve(self, host: str) -> list[Address]:
        if address := hosts.as_address(host):
            return [address]
        if host in self._listed:
            return self._listed[host]
        until, addresses = self._remembered.get(host, (0.0, []))
        if until > trio.current_time():
            return addresses
        answers: dict[str, list[Address]] = {}

        async def ask(kind: str) -> None:
            try:
                answer = await self._resolver.resolve(host, kind, search="." not in host, lifetime=_LOOKUP_SECONDS)
                answers[kind] = [ipaddress.ip_address(record.to_text()) for record in answer][:_MOST_ADDRESSES]
            except (dns.resolver.NXDOMAIN, dns.resolver.NoAnswer):
                answers[kind] = []
            except (dns.exception.DNSException, OSError):
                return

        async with self._lookups, trio.open_nursery() as nursery:
            nursery.start_soon(ask, "A")
            nursery.start_soon(ask, "AAAA")
        addresses = answers.get("A", []) + answers.get("AAAA", [])
        if not addresses and len(answers) < 2:
            raise LookupFailed
        if len(self._remembered) >= _REMEMBERED_NAMES:
            self._remembered.clear()
        self._remembered[host] = trio.current_time() + _REMEMBERED_SECONDS, addresses
        return addresses


async def finish_connect(connection: socket.socket, address: tuple[str, int], seconds: float = CONNECT_SECONDS) -> None:
    connection.setblocking(False)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.connect_ex(address)
    with contextlib.suppress(OSError):
        connection.getpeername()  # on loopback it is done already
        return
    with trio.move_on_after(seconds):
        await trio.lowlevel.wait_writable(connection)
    connection.getpeername()


async def _attempt(address: Address, port: int) -> socket.socket:
    with contextlib.ExitStack() as undo:
        connection = undo.enter_context(socket.socket(socket.AF_INET6 if address.version == 6 else socket.AF_INET))
        await finish_connect(connection, (str(address), port))
        undo.pop_all()
    return connection


async def connect(addresses: Sequence[Address], port: int) -> socket.socket:
    """The first that answers. A silent address holds up the next only for a moment."""
    if len(addresses) == 1:
        return await _attempt(addresses[0], port)
    made: list[socket.socket] = []

    async def attempt(address: Address, failed: trio.Event) -> None:
        with contextlib.suppress(OSError):
            made.append(await _attempt(address, port))
            nursery.cancel_scope.cancel()
        failed.set()

    async with trio.open_nursery() as nursery:
        for address in addresses:
            nursery.start_soon(attempt, address, failed := trio.Event())
            with trio.move_on_after(_NEXT_ADDRESS_SECONDS):
                await failed.wait()
    for spare in made[1:]:
        spare.close()
    if not made:
        raise ConnectionRefusedError
    return made[0]
