"""Passes HTTP/1 on, one request at a time: each is parsed, decided and written anew, so a server reads what we did."""

import collections
import http.client
import urllib.parse
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext

import h11
import trio

from intentcage.policy import hosts
from intentcage.relay import git, pipes, proxy, requests, websocket
from intentcage.relay.context import Passage, TrafficRefused, first
from intentcage.relay.keys import Answered
from intentcage.relay.orders import Proxy
from intentcage.relay.pipes import CHUNK, LARGE_CHUNK, Plain
from intentcage.relay.requests import LARGEST_HEAD, Admitted, Hidden, Hider

_EVENTS_IN_A_TURN = 32

# These are about one connection, and the command's connection is not the proxy's.
_OF_THE_CONNECTION = {b"connection", b"keep-alive", b"proxy-authorization", b"proxy-connection", b"upgrade"}


class _Side:
    """A stream with its parser. Each exchange has a new parser, so that a body can be passed on without it."""

    stream: trio.abc.Stream

    def __init__(self, role: type[h11.CLIENT] | type[h11.SERVER], unread: bytes) -> None:
        self.parser = h11.Connection(role, max_incomplete_event_size=LARGEST_HEAD)
        self._events = 0
        self._ahead = collections.deque[object]()
        if unread:
            self.parser.receive_data(unread)

    async def peek_at_body(self, limit: int) -> bytes | None:
        """All of it, unless it is longer. `next` gives it again."""
        if self.parser.they_are_waiting_for_100_continue:
            await self.send(h11.InformationalResponse(status_code=100, headers=[]))
        body = bytearray()
        while len(body) <= limit and isinstance(event := await self._next(), h11.Data):
            body += event.data
        if len(body) > limit:
            self._ahead.append(h11.Data(bytes(body)))
            return None
        self._ahead += (h11.Data(bytes(body)), event)
        return bytes(body)

    async def next(self) -> object:
        return self._ahead.popleft() if self._ahead else await self._next()

    async def _next(self) -> object:
        self._events += 1
        if self._events % _EVENTS_IN_A_TURN == 0:  # a buffer full of tiny chunks must not keep others waiting
            await trio.lowlevel.checkpoint()
        while (event := self.parser.next_event()) is h11.NEED_DATA:
            is_download = self.parser.our_role is h11.CLIENT and self.parser.their_state is h11.SEND_BODY
            self.parser.receive_data(bytes(await self.stream.receive_some(LARGE_CHUNK if is_download else CHUNK)))
        return event

    async def send(self, event: h11.Event, spend: Callable[[int], None] | None = None) -> None:
        data = self.parser.send(event) or b""
        if spend:
            spend(len(data))
        await self.stream.send_all(data)


async def _answer(stream: trio.abc.Stream, status: int, body: bytes, kind: str) -> None:
    head = f"HTTP/1.1 {status} {http.client.responses.get(status, '')}\r\nContent-Type: {kind}\r\nConnection: close\r\n"
    await stream.send_all(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
    with trio.move_on_after(1):  # to close with its upload unread would reset the connection, and lose our answer
        await (stream.send_eof() if isinstance(stream, Plain) else trio.lowlevel.checkpoint())
        while await stream.receive_some(CHUNK):
            pass


def _for_proxy(passage: Passage, via: Proxy, request: h11.Request) -> h11.Request:
    """The proxy is told to read nothing after it, so that no body can pass for a request to another host."""
    origin = hosts.join(passage.host, passage.port).removesuffix(":80").encode()
    target = b"http://" + origin + (b"" if request.target == b"*" else request.target)
    dropped = {b"host", *_OF_THE_CONNECTION}
    kept = [(name, value) for name, value in request.headers.raw_items() if name.lower() not in dropped]
    headers = [(b"Host", origin), *kept, (b"Connection", b"close"), *proxy.login_headers(via)]
    return h11.Request(method=request.method, target=target, headers=headers)


def _quoted_login(via: Proxy | None, method: bytes, status: int) -> tuple[bytes, ...]:
    """A proxy may quote the request in an error page, and in its answer to TRACE."""
    if not via or not via.login or (status < http.HTTPStatus.BAD_REQUEST and method.upper() != b"TRACE"):
        return ()
    login = via.login.rstrip(b"=")
    return login, *(urllib.parse.quote(login, safe).encode() for safe in ("", "/", "+"))


async def _pass_body(passage: Passage, inside: _Side, outside: _Side, watch: git.Watch | git.FetchWatch | None) -> None:
    while isinstance(event := await inside.next(), h11.Data):
        if watch:
            await watch.sending(event.data)
        await outside.send(event, passage.lease.spend)
    await outside.send(h11.EndOfMessage(), passage.lease.spend)
    # A server must learn that its client has given up waiting.
    inside.parser.receive_data(data := bytes(await inside.stream.receive_some(CHUNK)))
    if not data:
        if not isinstance(outside.stream, Plain):
            raise ConnectionResetError
        await outside.stream.send_eof()


async def _pass_download(
    inside: trio.abc.Stream, outside: trio.abc.Stream, taken: bytes, size: int, hider: Hider | None
) -> None:
    """A long body of a known size needs no parser."""
    left = size - len(taken)
    await inside.send_all(hider.feed(taken) if hider else taken)
    if isinstance(inside, Plain) and isinstance(outside, Plain) and not hider:
        await pipes.splice(outside, inside, left)
        return
    while left:
        if not (data := bytes(await outside.receive_some(min(left, LARGE_CHUNK)))):
            raise ConnectionResetError
        left -= len(data)
        await inside.send_all(hider.feed(data) if hider else data)
    await inside.send_all(hider.held if hider else b"")


async def _pass_response(
    inside: _Side,
    outside: _Side,
    hidden: Callable[[int], Awaitable[Hidden]],
    watch: git.Watch | git.FetchWatch | None,
    via: Proxy | None,
) -> bool | h11.InformationalResponse:
    """Returns whether the connection goes on, or else the answer that upgrades it. `hidden` is given the status."""
    while True:
        head = await outside.next()
        if not isinstance(head, h11.Response | h11.InformationalResponse):
            raise ConnectionResetError
        hider = Hider(secrets) if (secrets := await hidden(head.status_code)) else None
        headers = [(hider.blank(k), hider.blank(v)) if hider else (k, v) for k, v in head.headers.raw_items()]
        if via:
            proxy.check_login(via, head.status_code)
            headers = [(name, value) for name, value in headers if name.lower() not in _OF_THE_CONNECTION]
        elif head.http_version == b"1.0" and isinstance(head, h11.Response):
            # We answer as HTTP/1.1, where a connection stays open unless the answer says otherwise.
            headers = [(name, value) for name, value in headers if name.lower() not in (b"connection", b"keep-alive")]
            headers.append((b"Connection", b"close"))
        await inside.send(
            type(head)(
                status_code=head.status_code, headers=headers, reason=hider.blank(head.reason) if hider else head.reason
            )
        )
        if isinstance(head, h11.Response):
            break
        if head.status_code == http.HTTPStatus.SWITCHING_PROTOCOLS:
            return head
    fields = dict(head.headers)
    event = outside.parser.next_event()
    size = int(fields.get(b"content-length", 0)) if b"transfer-encoding" not in fields else 0
    taken = event.data if isinstance(event, h11.Data) else b""
    if size - len(taken) > CHUNK and not isinstance(event, h11.EndOfMessage) and not watch:
        await _pass_download(inside.stream, outside.stream, bytes(taken), size, hider)
        stays = head.http_version == b"1.1" and b"close" not in fields.get(b"connection", b"").lower()
        return stays or via is not None
    event = await outside.next() if event is h11.NEED_DATA else event  # type: ignore[assignment]
    while isinstance(event, h11.Data):
        if watch and head.status_code == http.HTTPStatus.OK:
            await watch.receiving(event.data)
        if data := hider.feed(bytes(event.data)) if hider else event.data:
            await inside.send(h11.Data(data))
        event = await outside.next()  # type: ignore[assignment]
    if hider and hider.held:
        await inside.send(h11.Data(hider.held))
    await inside.send(h11.EndOfMessage())
    return inside.parser.our_state is h11.DONE and (via is not None or outside.parser.their_state is h11.DONE)


async def _next_request(inside: _Side, outside: trio.abc.Stream) -> object:
    """A server that closes an idle connection, or speaks unasked, ends ours too."""
    event: object = inside.parser.next_event()
    if event is not h11.NEED_DATA:
        return event

    async def watch() -> None:
        await outside.receive_some(1)
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(watch)
        event = await inside.next()
        nursery.cancel_scope.cancel()
    return event


async def _exchange(
    admitted: Admitted, inside: _Side, outside: _Side, via: Proxy | None
) -> bool | h11.InformationalResponse:
    passage, outgoing, watch = admitted.passage, admitted.outgoing, admitted.watch
    ours = admitted.unspent + len(via.login if via else b"")
    await outside.send(_for_proxy(passage, via, outgoing) if via else outgoing, lambda x: passage.lease.spend(x - ours))

    async def hidden(status: int) -> Hidden:
        return await admitted.answered(status) | dict.fromkeys(_quoted_login(via, outgoing.method, status), b"")

    async with trio.open_nursery() as nursery:
        nursery.start_soon(_pass_body, passage, inside, outside, watch)
        outcome = await _pass_response(inside, outside, hidden, watch, via)
        nursery.cancel_scope.cancel()  # a server may answer before the upload is over
    return outcome


def _connection(passage: Passage, server: trio.abc.Stream | Proxy) -> AbstractAsyncContextManager[trio.abc.Stream]:
    return proxy.connected(passage, server) if isinstance(server, Proxy) else nullcontext(server)


async def serve(passages: list[Passage], client: trio.abc.Stream, server: trio.abc.Stream | Proxy) -> None:
    """`passages` has one for each lease that covers the host, beginning with the connection's own.

    A proxy gets each request on a new connection.
    """
    via = server if isinstance(server, Proxy) else None
    unread = b""
    going = True
    while going:
        inside = _Side(h11.SERVER, unread)
        inside.stream = client
        outside = _Side(h11.CLIENT, b"")
        detail = b""
        passage = passages[0]
        try:
            request = await (inside.next() if isinstance(server, Proxy) else _next_request(inside, server))
            if not isinstance(request, h11.Request):
                return
            detail = requests.detail_of(request)
            passage = await requests.choose(passages, request, inside.peek_at_body)
            with passage.lease.lasting():
                async with _connection(passage, server) as outside.stream:
                    admitted = await requests.admit(
                        passage, request, inside.peek_at_body, secure=not isinstance(client, Plain)
                    )
                    outcome = await _exchange(admitted, inside, outside, via)
        except* TrafficRefused as refusals:
            refused = first(refusals)
            assert isinstance(refused, TrafficRefused)
            await passage.tell("http", refused.reason, detail)
            going = await _give_up(inside, 403, f"denied: {refused.reason}")
        except* Answered as answers:
            answered = first(answers)
            assert isinstance(answered, Answered)
            await _answer(client, answered.status, answered.body, "application/json")
            going = False
        except* h11.ProtocolError as problems:
            theirs = inside.parser.their_state is not h11.ERROR
            if theirs and outside.parser.trailing_data[1]:
                raise ConnectionResetError from None
            going = await _give_up(
                inside, 502 if theirs else 400, "the host's answer is not HTTP" if theirs else str(first(problems))
            )
        else:
            unread = inside.parser.trailing_data[0]
            early = outside.parser.trailing_data[0]
            going = outcome is True and inside.parser.their_state is h11.DONE and not early
            if isinstance(outcome, h11.InformationalResponse):
                with passage.lease.lasting():
                    passage.lease.spend(len(unread))
                    await outside.stream.send_all(unread)
                    await _upgraded(admitted, outcome, client, outside.stream, early)


async def _upgraded(
    admitted: Admitted, head: h11.InformationalResponse, client: trio.abc.Stream, server: trio.abc.Stream, early: bytes
) -> None:
    passage = admitted.passage
    if (passage.requests or admitted.secrets) and not requests.is_websocket(head):
        raise TrafficRefused("the host has switched to another protocol than a WebSocket")
    if hidden := await admitted.answered(head.status_code):
        await websocket.join(client, server, early, passage.lease.spend, Hider(hidden))
    else:
        await client.send_all(early)
        await pipes.join(client, server, passage.lease.spend)


async def _give_up(inside: _Side, status: int, message: str) -> bool:
    if inside.parser.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
        raise ConnectionResetError  # part of an answer has gone out
    await _answer(inside.stream, status, f"intentcage: {message}\n".encode(), "text/plain")
    return False
