"""Passes HTTP/1 on, one request at a time: each is parsed, decided and written anew, so a server reads what we did."""

import collections
import http
import re
import urllib.parse
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext

import h11
import trio

from intentcage.policy import hosts, network
from intentcage.relay import git, graphql, pipes, proxy
from intentcage.relay.context import Passage, TrafficRefused
from intentcage.relay.model_keys import NoKey
from intentcage.relay.orders import Proxy, Secret
from intentcage.relay.pipes import CHUNK, LARGE_CHUNK, Plain

LARGEST_HEAD = 1 << 17

_Operations = frozenset[network.Operation] | None

_EVENTS_IN_A_TURN = 32
_LOOPBACK = (hosts.HOST, hosts.LOCALHOST)

# With these a request asks to be read as one with another method, path or host.
_OVERRIDES = {
    b"x-http-method",
    b"x-http-method-override",
    b"x-method-override",
    b"x-original-url",
    b"x-rewrite-url",
    b"x-forwarded-host",
}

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


class _Hider:
    """Blanks secrets in a response, also one that is cut across two pieces. The length stays the same."""

    def __init__(self, secrets: tuple[bytes, ...]) -> None:
        self._secrets = secrets
        self.held = b""

    def blank(self, data: bytes) -> bytes:
        for secret in self._secrets:
            data = data.replace(secret, b"*" * len(secret))
        return data

    def feed(self, piece: bytes) -> bytes:
        data = self.blank(self.held + piece)
        begun = (n for secret in self._secrets for n in range(1, len(secret)) if data.endswith(secret[:n]))
        end = len(data) - max(begun, default=0)
        self.held = data[end:]
        return data[:end]


async def answer(stream: trio.abc.Stream, status: int, message: str) -> None:
    body = f"intentcage: {message}\n".encode()
    head = f"HTTP/1.1 {status} {http.HTTPStatus(status).phrase}\r\nContent-Type: text/plain\r\nConnection: close\r\n"
    await stream.send_all(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
    with trio.move_on_after(1):  # to close with its upload unread would reset the connection, and lose our answer
        await (stream.send_eof() if isinstance(stream, Plain) else trio.lowlevel.checkpoint())
        while await stream.receive_some(CHUNK):
            pass


def _decide(passage: Passage, request: h11.Request, operations: _Operations) -> None:
    fields = dict(request.headers)
    method = request.method.decode()
    try:
        named = urllib.parse.urlsplit(b"//" + fields.get(b"host", b""))
        name = (named.hostname or b"").decode().removesuffix(".")
        port = named.port
    except ValueError:
        raise TrafficRefused("its Host is malformed") from None
    address = hosts.as_address(name)
    same = name in ("", passage.host) or (address is not None and address == hosts.as_address(passage.host))
    if passage.host in _LOOPBACK:
        same |= name in _LOOPBACK or (address is not None and address.is_loopback)
    if not same or named.username is not None or named.path or port not in (None, passage.port):
        raise TrafficRefused(
            f"it asks for {fields[b'host'][:100].decode(errors='replace')}, which is not the leased host"
        )
    if method == "CONNECT" or not (request.target.startswith(b"/") or request.target == b"*"):
        raise TrafficRefused("it asks the host to act as a proxy")
    if b"transfer-encoding" in fields and b"content-length" in fields:
        raise TrafficRefused("it gives its length in two ways")
    if passage.requests:
        has_body = b"transfer-encoding" in fields or int(fields.get(b"content-length", 0)) > 0
        query = urllib.parse.parse_qs(request.target.partition(b"?")[2].decode("latin-1"))
        if _OVERRIDES & {name.replace(b"_", b"-") for name in fields} or "_method" in query:
            raise TrafficRefused("it has a header or a parameter that overrides its method, path or host")
        if passage.lease.reach.only_reads and method not in network.READING_METHODS and not git.is_fetch(request):
            raise TrafficRefused("the lease only lets that host be read")
        if reason := network.refusal(
            passage.requests, method, request.target, has_body=has_body, operations=operations
        ):
            raise TrafficRefused(reason)


async def _operations(passages: list[Passage], request: h11.Request, inside: _Side) -> _Operations:
    """Those of GraphQL, if a rule asks."""
    if any(network.for_graphql(each.requests, request.method.decode(), request.target) for each in passages):
        if (body := await inside.peek_at_body(graphql.LARGEST_REQUEST)) is not None:
            return graphql.operations(request, body)
    return None


def _choose(passages: list[Passage], request: h11.Request, operations: _Operations) -> Passage:
    """The first live lease that allows the request. The connection's own comes first, and gives the refusal."""
    for other in passages[1:] if _refusal(passages[0], request, operations) else ():
        if other.lease.id in other.context.leases and not _refusal(other, request, operations):
            return other
    _decide(passages[0], request, operations)
    return passages[0]


def _refusal(passage: Passage, request: h11.Request, operations: _Operations) -> TrafficRefused | None:
    try:
        _decide(passage, request, operations)
    except TrafficRefused as refused:
        return refused
    return None


def _secrets_for(passage: Passage, target: bytes, *, secure: bool) -> list[Secret]:
    """One for each header: that of the index whose path fits best. An index with no login has an empty one."""
    usable = [secret for secret in passage.secrets if secure or secret.plain_http]
    path = (network.server_path(target) or b"") + b"/"
    usable = [each for each in usable if not each.only or any(path.startswith(only + b"/") for only in each.only)]
    usable.sort(key=lambda secret: (target.startswith(secret.prefix) * len(secret.prefix), bool(secret.value)))
    return [secret for secret in {secret.header.lower(): secret for secret in usable}.values() if secret.value]


def _outgoing(passage: Passage, request: h11.Request, secrets: list[Secret], *, read: bool) -> h11.Request:
    """`read`: we look into the answer, so it must be whole and uncompressed."""
    fields = dict(request.headers)
    dropped = {b"http2-settings", *(secret.header.lower() for secret in secrets)}
    added = [(secret.header, secret.value) for secret in secrets if secret.value]
    # After an upgrade no rule could be applied, and HTTP/2 or TLS could carry requests for other names.
    protocols = b",".join(value.lower() for name, value in request.headers if name == b"upgrade")
    if passage.requests or secrets or re.search(rb"h2|http|tls|spdy", protocols):
        dropped.add(b"upgrade")
    if read:
        dropped |= {b"accept-encoding", b"range", b"te"}
        added.append((b"Accept-Encoding", b"identity"))
    if b"host" not in fields:
        added.append((b"Host", hosts.join(passage.host, passage.port).encode()))
    kept = [(name, value) for name, value in request.headers.raw_items() if name.lower() not in dropped]
    return h11.Request(method=request.method, target=request.target, headers=kept + added)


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
    inside: trio.abc.Stream, outside: trio.abc.Stream, taken: bytes, size: int, hider: _Hider | None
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
    hidden: Callable[[int], Awaitable[tuple[bytes, ...]]],
    watch: git.Watch | git.FetchWatch | None,
    via: Proxy | None,
) -> tuple[bool, bool]:
    """Returns whether the connection goes on, and whether it is no longer HTTP. `hidden` is given the status."""
    while True:
        head = await outside.next()
        if not isinstance(head, h11.Response | h11.InformationalResponse):
            raise ConnectionResetError
        hider = _Hider(secrets) if (secrets := await hidden(head.status_code)) else None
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
        if head.status_code == 101:
            return False, True
        if isinstance(head, h11.Response):
            break
    fields = dict(head.headers)
    event = outside.parser.next_event()
    size = int(fields.get(b"content-length", 0)) if b"transfer-encoding" not in fields else 0
    taken = event.data if isinstance(event, h11.Data) else b""
    if size - len(taken) > CHUNK and not isinstance(event, h11.EndOfMessage) and not watch:
        await _pass_download(inside.stream, outside.stream, bytes(taken), size, hider)
        stays = head.http_version == b"1.1" and b"close" not in fields.get(b"connection", b"").lower()
        return stays or via is not None, False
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
    return inside.parser.our_state is h11.DONE and (via is not None or outside.parser.their_state is h11.DONE), False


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
    passage: Passage, request: h11.Request, detail: bytes, inside: _Side, outside: _Side, via: Proxy | None
) -> tuple[bool, bool]:
    secrets = _secrets_for(passage, request.target, secure=not isinstance(inside.stream, Plain))
    path = request.target.partition(b"?")[0]
    if passage.model and passage.lease.keys:
        try:
            secrets = await passage.lease.keys.secrets(passage.model, path)
        except NoKey as problem:
            raise TrafficRefused(str(problem)) from None
    if passage.requests or secrets:
        reason = "the lease allows the request" + (", and adds a credential" if secrets else "")
        await passage.tell("http", reason, detail, allowed=True)
    ours = sum(len(secret.value) for secret in secrets)
    watch = git.watch(passage, request)
    outgoing = _outgoing(passage, request, secrets, read=bool(secrets or watch))
    if via:
        outgoing = _for_proxy(passage, via, outgoing)
        ours += len(via.login)
    await outside.send(outgoing, lambda size: passage.lease.spend(size - ours))

    async def hidden(status: int) -> tuple[bytes, ...]:
        if status == http.HTTPStatus.UNAUTHORIZED and passage.model and passage.lease.keys:
            await passage.lease.keys.rejected(passage.model, path)
        return *(each for secret in secrets for each in secret.hidden), *_quoted_login(via, request.method, status)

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
            detail = b" %s %s" % (request.method, request.target.partition(b"?")[0])
            passage = _choose(passages, request, await _operations(passages, request, inside))
            with passage.lease.lasting():
                async with _connection(passage, server) as outside.stream:
                    going, upgraded = await _exchange(passage, request, detail, inside, outside, via)
        except* TrafficRefused as refusals:
            refused = first(refusals)
            assert isinstance(refused, TrafficRefused)
            await passage.tell("http", refused.reason, detail)
            going = await _give_up(inside, 403, f"denied: {refused.reason}")
        except* h11.ProtocolError as problems:
            theirs = inside.parser.their_state is not h11.ERROR
            if theirs and outside.parser.trailing_data[1]:
                raise ConnectionResetError from None
            going = await _give_up(
                inside, 502 if theirs else 400, "the host's answer is not HTTP" if theirs else str(first(problems))
            )
        else:
            unread = inside.parser.trailing_data[0]
            going &= inside.parser.their_state is h11.DONE and not outside.parser.trailing_data[0]
            if upgraded:
                with passage.lease.lasting():
                    await client.send_all(outside.parser.trailing_data[0])
                    passage.lease.spend(len(unread))
                    await outside.stream.send_all(unread)
                    await pipes.join(client, outside.stream, passage.lease.spend)


def first(group: BaseException) -> BaseException:
    return first(group.exceptions[0]) if isinstance(group, BaseExceptionGroup) else group


async def _give_up(inside: _Side, status: int, message: str) -> bool:
    if inside.parser.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
        raise ConnectionResetError  # part of an answer has gone out
    await answer(inside.stream, status, message)
    return False
