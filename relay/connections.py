"""One connection from its start to its end: reaching the host, and seeing what protocol the command speaks."""

import contextlib
import ipaddress
import math
import re
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable

import trio

from intentcage.policy import hosts
from intentcage.protocol import relay
from intentcage.protocol.errands import ErrandKind
from intentcage.relay import git, http, http2, pipes, proxy, tls, upstream
from intentcage.relay.context import Context, Passage, RelayedLease, TrafficRefused, first
from intentcage.relay.orders import Proxy, UnusableProxy
from intentcage.relay.pipes import Meter, Plain
from intentcage.relay.stub import NOT_PUBLIC
from intentcage.relay.upstream import LookupFailed

_MEET_SECONDS = 3
_SILENT_SECONDS = 10  # then a command is taken to wait for a greeting, which only a tunnel could bring
_REQUEST_LINE = re.compile(rb"[^\n]* HTTP/1\.[01]\r?\n")
_ANY_REQUEST_LINE = re.compile(rb"\sHTTP/[\d.]+\s*$", re.IGNORECASE)
_UPGRADE = re.compile(rb"\nupgrade:(?![ \t]*h2c)", re.IGNORECASE)  # an offer of h2c can be dropped
_FAULTS = (OSError, trio.BrokenResourceError, trio.ClosedResourceError, trio.TooSlowError, LookupFailed)


@contextlib.asynccontextmanager
async def _ending(passage: Passage, sockets: list[socket.socket]) -> AsyncIterator[None]:
    """Closes the sockets. Unless all went well, and so when the lease ends, both peers see a reset."""
    try:
        yield
        for each in sockets:
            pipes.reset_on_close(each, False)
    except* TrafficRefused as refusals:
        refused = first(refusals)
        assert isinstance(refused, TrafficRefused)
        await passage.tell("connect", refused.reason)
    except* _FAULTS:
        pass
    finally:
        for each in sockets:
            each.close()
        await passage.tell_of_end()


def _hold(sockets: list[socket.socket], connection: socket.socket) -> socket.socket:
    sockets.append(connection)
    pipes.reset_on_close(connection, True)
    return connection


async def _addresses(passage: Passage, *, proxied: bool) -> list[hosts.Address]:
    """Those that may be connected to. A proxy chooses for itself, so then all must pass, and none need be known."""
    found = list[hosts.Address]()
    try:
        found = await passage.context.upstream.resolve(passage.host)
    except LookupFailed:
        if not proxied:
            raise
    allowed = [address for address in found if passage.lease.reach.may_reach(passage.host, address, passage.port)]
    if len(allowed) < len(found) and (proxied or not allowed):
        raise TrafficRefused(NOT_PUBLIC.format(next(address for address in found if address not in allowed)))
    return allowed


async def join(
    context: Context, lease: RelayedLease, order: relay.Join, gate: socket.socket, far: socket.socket
) -> None:
    target = hosts.join(order.host, order.port)
    passage = Passage(context, lease, order.origin, order.host, order.port, target, Meter())
    sockets: list[socket.socket] = []

    async def meet(addresses: list[hosts.Address]) -> list[Passage]:
        """Lets the command's `connect` succeed. Returns a passage for each lease that reaches those addresses."""
        await upstream.finish_connect(far, order.client, _MEET_SECONDS)
        gate.close()
        others = [context.leases[id] for id in order.others if id in context.leases]
        return [passage] + [
            Passage(context, other, order.origin, order.host, order.port, target, passage.meter)
            for other in others
            if other.reach.covers(order.host, order.port)
            and all(other.reach.may_reach(order.host, address, order.port) for address in addresses)
        ]

    with gate:
        async with _ending(passage, sockets):
            inside = Plain(_hold(sockets, far))
            if not lease.reach.covers(order.host, order.port):
                raise TrafficRefused("no lease covers it")
            via = context.upstream.proxies.choose(order.host, order.port)
            if isinstance(via, UnusableProxy):
                raise TrafficRefused(via.reason)
            addresses = await _addresses(passage, proxied=via is not None)
            if via:
                await _through(via, passage, inside, lambda: meet(addresses))
            else:
                outside = Plain(_hold(sockets, await upstream.connect(addresses, order.port)), meter=passage.meter)
                await _converse(await meet([ipaddress.ip_address(outside.socket.getpeername()[0])]), inside, outside)


async def _through(via: Proxy, passage: Passage, inside: Plain, meet: Callable[[], Awaitable[list[Passage]]]) -> None:
    """Most proxies give tunnels only to port 443. For plain HTTP they want to see the requests."""
    refused: BaseException | None = None
    if passage.port != 80:
        try:
            async with proxy.tunnel(passage, via) as outside:
                await _converse(await meet(), inside, outside)
        except* proxy.NoTunnel as refusals:
            refused = first(refusals)
        if refused is None:
            return
        if passage.port == 443:
            raise refused
    passages = await meet()
    with trio.move_on_after(_SILENT_SECONDS if refused else math.inf):
        inside.unread = await inside.receive_some()
    if _REQUEST_LINE.match(inside.unread) and not _UPGRADE.search(inside.unread.partition(b"\r\n\r\n")[0]):
        await http.serve(passages, inside, via)
    elif refused:
        raise refused
    elif inside.unread:
        async with proxy.tunnel(passage, via) as outside:
            await _converse(passages, inside, outside)


async def splice(
    context: Context,
    lease: RelayedLease,
    origin: relay.Origin,
    target: str,
    service: str,
    inside: socket.socket,
    outside: socket.socket,
) -> None:
    sockets: list[socket.socket] = []
    meter = Meter()
    passage = Passage(context, lease, origin, "", 0, target, meter)
    async with _ending(passage, sockets):
        streams = Plain(_hold(sockets, inside)), Plain(_hold(sockets, outside), meter=meter)
        if service in (ErrandKind.FETCH, ErrandKind.PUSH):
            await git.carry(passage, *streams, is_push=service == ErrandKind.PUSH)
        else:
            await pipes.join(*streams, lease.spend)


async def _first_bytes(inside: Plain, outside: Plain) -> bytes:
    """What the command says first, or nothing if the server is the one to begin."""
    data = b""

    async def server_begins() -> None:
        await trio.lowlevel.wait_readable(outside.socket)
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(server_begins)
        data = await inside.receive_some()
        nursery.cancel_scope.cancel()
    return data


class _NotHttp:
    """Watches the first line of a stream that did not begin as HTTP, in case it was only sent in odd pieces."""

    def __init__(self) -> None:
        self._tail = b""

    def __call__(self, data: bytes) -> bool:
        line, ended, _ = (self._tail + data).lstrip(b"\r\n").partition(b"\n")
        if ended and _ANY_REQUEST_LINE.search(line.rstrip()[-4096:]):
            raise TrafficRefused("it sends HTTP in a form whose host cannot be checked")
        self._tail = line.rstrip()[-64:] + (b" " if line[-1:].isspace() else b"")
        return not ended


async def _converse(passages: list[Passage], inside: Plain, outside: Plain) -> None:
    passage = passages[0]
    opened = bool(passage.requests or passage.secrets or passage.model)
    named = hosts.as_address(passage.host) is None and passage.host not in (hosts.HOST, hosts.LOCALHOST)
    if not opened and not named:  # what is leased is the address, whatever it is asked for
        await pipes.join(inside, outside, passage.lease.spend)
        return
    data = await _first_bytes(inside, outside)
    if data == tls.HANDSHAKE[:1]:
        data += await inside.receive_some()
    if opened and not data:
        with contextlib.suppress(BlockingIOError):
            if outside.socket.recv(1, socket.MSG_PEEK):
                raise TrafficRefused(
                    "the host does not speak HTTP there, so its request rules cannot apply. Give them a port"
                )
        return
    if data.startswith(tls.HANDSHAKE):
        try:
            while (name := passage.context.names.name_in(data)) is None:
                data += await inside.receive_some() or _broke_off()
        except ValueError as problem:
            raise TrafficRefused(str(problem)) from None
        if named and name not in ("", passage.host):
            raise TrafficRefused(f"its TLS greeting asks for {name[:100]}, which is not the leased host")
        inside.unread = data
        await (
            _open_tls(passages, inside, outside, name) if opened else pipes.join(inside, outside, passage.lease.spend)
        )
        return
    inside.unread = data
    if opened or _REQUEST_LINE.match(data):
        await http.serve(passages, inside, outside)
    else:
        await pipes.join(inside, outside, passage.lease.spend, _NotHttp())


def _broke_off() -> bytes:
    raise ConnectionResetError


async def _open_tls(passages: list[Passage], inside: Plain, outside: Plain, name: str) -> None:
    passage = passages[0]
    contexts = passage.context.contexts
    host = passage.host
    if host == hosts.LOCALHOST and name != host:
        host = "127.0.0.1"
    reach = passage.lease.reach
    index = any(pattern.covers(passage.host, passage.port) for pattern in reach.configured)
    # Request rules are on indexes and remotes, where the large downloads are. We carry those faster in HTTP/1.
    preferred = (tls.HTTP_1, tls.HTTP_2) if passage.requests else (tls.HTTP_2, tls.HTTP_1)
    wants_2 = tls.chosen_by(contexts.serving(host, preferred), inside.unread) == tls.HTTP_2
    verifying = contexts.verifying(index, wants_2)
    server = trio.SSLStream(outside, verifying, server_hostname=host, https_compatible=True)
    try:
        with trio.fail_after(upstream.CONNECT_SECONDS):
            await server.do_handshake()
    except trio.BrokenResourceError as problem:
        if isinstance(cause := problem.__cause__, ssl.SSLCertVerificationError):
            raise TrafficRefused(f"the host's certificate is not trusted ({cause.verify_message})") from None
        raise
    spoken = tls.HTTP_2 if server.selected_alpn_protocol() == tls.HTTP_2 else tls.HTTP_1
    client = trio.SSLStream(inside, contexts.serving(host, (spoken,)), server_side=True, https_compatible=True)
    await client.do_handshake()
    await (http2.serve if spoken == tls.HTTP_2 else http.serve)(passages, client, server)
    with trio.move_on_after(1), contextlib.suppress(trio.BrokenResourceError):
        await client.unwrap()  # says close_notify, without which a body that ends with the connection looks cut off
