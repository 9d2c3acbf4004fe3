"""Speaks to the operator's proxy: over TLS if it wants that, and for a tunnel or for one plain request."""

import contextlib
import http
import socket
import ssl
from collections.abc import AsyncIterator

import h11
import trio

from intentcage.policy import hosts
from intentcage.relay import pipes, upstream
from intentcage.relay.context import Passage, TrafficRefused
from intentcage.relay.orders import Proxy
from intentcage.relay.pipes import Plain

_LAST_BYTES_SECONDS = 10
_HOST_FAILED = (http.HTTPStatus.BAD_GATEWAY, http.HTTPStatus.SERVICE_UNAVAILABLE, http.HTTPStatus.GATEWAY_TIMEOUT)


class NoTunnel(TrafficRefused):
    """The proxy gives no tunnel to that port. It may still pass plain HTTP on."""


def login_headers(proxy: Proxy) -> list[tuple[bytes, bytes]]:
    return [(b"Proxy-Authorization", b"Basic " + proxy.login)] if proxy.login else []


def check_login(proxy: Proxy, status: int) -> None:
    if status == http.HTTPStatus.PROXY_AUTHENTICATION_REQUIRED:
        cause = "refuses the login in its URL" if proxy.login else "wants a login, and its URL has none"
        raise TrafficRefused(f"the proxy {proxy} {cause}")


@contextlib.asynccontextmanager
async def _decrypted(passage: Passage, proxy: Proxy, wire: Plain) -> AsyncIterator[Plain]:
    """One end of a socket pair, so that the rest of the relay can peek and splice as with any other connection."""
    context = passage.context.contexts.verifying(False, False)
    stream = trio.SSLStream(wire, context, server_hostname=proxy.host, https_compatible=True)
    try:
        with trio.fail_after(upstream.CONNECT_SECONDS):
            await stream.do_handshake()
    except (trio.BrokenResourceError, trio.TooSlowError, OSError) as problem:
        if isinstance(cause := problem.__cause__, ssl.SSLCertVerificationError):
            raise TrafficRefused(
                f"the certificate of the proxy {proxy} is not trusted ({cause.verify_message})"
            ) from None
        raise TrafficRefused(f"the proxy {proxy} does not answer in TLS, though its URL begins with https") from None
    near, far = map(Plain, socket.socketpair())
    sent = trio.Event()

    async def send() -> None:
        while data := await far.receive_some():
            await stream.send_all(data)
        await wire.send_eof()  # closing `stream` would lose the answer
        sent.set()

    with near.socket, far.socket:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(send)
            nursery.start_soon(pipes.copy, stream, far)
            yield near
            await near.send_eof()
            with trio.move_on_after(_LAST_BYTES_SECONDS):
                await sent.wait()
            nursery.cancel_scope.cancel()


@contextlib.asynccontextmanager
async def connected(passage: Passage, proxy: Proxy) -> AsyncIterator[Plain]:
    """Unless all goes well, the proxy sees a reset."""
    try:
        connection = await upstream.connect(await passage.context.upstream.resolve(proxy.host), proxy.port)
    except (OSError, upstream.LookupFailed):
        raise TrafficRefused(f"the proxy {proxy} cannot be reached") from None
    with connection:
        pipes.reset_on_close(connection, True)
        wire = Plain(connection, meter=passage.meter)
        async with _decrypted(passage, proxy, wire) if proxy.tls else contextlib.nullcontext(wire) as stream:
            yield stream
        pipes.reset_on_close(connection, False)


async def _ask_for_tunnel(proxy: Proxy, stream: Plain, target: str) -> int:
    parser = h11.Connection(h11.CLIENT)
    headers = [(b"Host", target.encode()), *login_headers(proxy)]
    await stream.send_all(parser.send(h11.Request(method="CONNECT", target=target, headers=headers)))
    with contextlib.suppress(h11.ProtocolError):
        while (event := parser.next_event()) is h11.NEED_DATA or isinstance(event, h11.InformationalResponse):
            if event is h11.NEED_DATA:
                await trio.lowlevel.wait_readable(stream.socket)
                # Take no byte past the head: what follows is the host's.
                line = stream.socket.recv(4096, socket.MSG_PEEK).find(b"\n") + 1
                parser.receive_data(stream.socket.recv(line or 4096))
        if isinstance(event, h11.Response):
            return event.status_code
    raise NoTunnel(f"the proxy {proxy} does not answer CONNECT in HTTP")


@contextlib.asynccontextmanager
async def tunnel(passage: Passage, proxy: Proxy) -> AsyncIterator[Plain]:
    async with connected(passage, proxy) as stream:
        with trio.fail_after(upstream.CONNECT_SECONDS):
            status = await _ask_for_tunnel(proxy, stream, hosts.join(passage.host, passage.port))
        check_login(proxy, status)
        if status in _HOST_FAILED:
            raise ConnectionRefusedError
        if status // 100 != 2:
            raise NoTunnel(f"the proxy {proxy} refuses a tunnel there, with the status {status}")
        yield stream
