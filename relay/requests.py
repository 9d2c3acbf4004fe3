"""Decides a request, and writes the one that is sent on. It is the same for HTTP/1 and HTTP/2."""

import http
import re
import urllib.parse

import h11
import msgspec

from intentcage.policy import hosts, network
from intentcage.protocol.redaction import redacted_query
from intentcage.relay import git, graphql
from intentcage.relay.context import Passage, TrafficRefused
from intentcage.relay.keys import Answered, NoKey, Peek
from intentcage.relay.orders import Secret

LARGEST_HEAD = 1 << 17

_Operations = frozenset[network.Operation] | None

Hidden = dict[bytes, bytes]
"""Secrets, each with its stand-in if it has one."""

_LOOPBACK = (hosts.HOST, hosts.LOCALHOST)

_LONGEST_QUERY = 4096
# With these a request asks to be read as one with another method, path or host.
_OVERRIDES = {
    b"x-http-method",
    b"x-http-method-override",
    b"x-method-override",
    b"x-original-url",
    b"x-rewrite-url",
    b"x-forwarded-host",
}


def _begins(secret: bytes, data: bytes) -> int:
    """Where the longest end of the data starts that could go on as the secret."""
    at = max(len(data) - len(secret), -1)
    while (at := data.find(secret[:1], at + 1)) >= 0:
        if secret.startswith(data[at:]):
            return at
    return len(data)


class Hider:
    """Blanks secrets in a response, also one that is cut across two pieces. The length stays the same."""

    def __init__(self, secrets: Hidden) -> None:
        self._secrets = secrets
        self.held = b""

    def blank(self, data: bytes) -> bytes:
        for secret, stand_in in self._secrets.items():
            data = data.replace(secret, stand_in or b"*" * len(secret))
        return data

    def feed(self, piece: bytes, *, is_last: bool = False) -> bytes:
        data = self.blank(self.held + piece)
        end = len(data) if is_last else min((_begins(secret, data) for secret in self._secrets), default=len(data))
        self.held = data[end:]
        return data[:end]


def is_websocket(head: h11.Request | h11.InformationalResponse) -> bool:
    return [value.lower() for name, value in head.headers if name == b"upgrade"] == [b"websocket"]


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
        if is_websocket(request) and (
            passage.lease.reach.only_reads or network.refusal(passage.requests, "POST", request.target, has_body=True)
        ):
            raise TrafficRefused("a WebSocket can send anything, so it takes a rule that allows POST on its path too")


async def _operations(passages: list[Passage], request: h11.Request, peek: Peek) -> _Operations:
    """Those of GraphQL, if a rule asks."""
    if any(network.for_graphql(each.requests, request.method.decode(), request.target) for each in passages):
        if (body := await peek(graphql.LARGEST_REQUEST)) is not None:
            return graphql.operations(request, body)
    return None


async def choose(passages: list[Passage], request: h11.Request, peek: Peek) -> Passage:
    """The first live lease that allows the request. The connection's own comes first, and gives the refusal."""
    operations = await _operations(passages, request, peek)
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
    """Those in its path, and for each header that of the index that fits best. With no login that one is empty."""
    usable = [secret for secret in passage.secrets if secure or secret.plain_http]
    in_path = [each for each in usable if each.stand_in and target.startswith(each.prefix)]
    usable = [each for each in usable if not each.stand_in]
    path = (network.server_path(target) or b"") + b"/"
    usable = [each for each in usable if not each.only or any(path.startswith(only + b"/") for only in each.only)]
    usable.sort(key=lambda secret: (target.startswith(secret.prefix) * len(secret.prefix), bool(secret.value)))
    return [each for each in {each.header.lower(): each for each in usable}.values() if each.value] + in_path


def _outgoing(passage: Passage, request: h11.Request, secrets: list[Secret], *, read: bool) -> h11.Request:
    """`read`: we look into the answer, so it must be whole and uncompressed."""
    fields = dict(request.headers)
    dropped = {b"http2-settings", *(secret.header.lower() for secret in secrets)}
    added = [(secret.header, secret.value) for secret in secrets if secret.value and not secret.stand_in]
    target = request.target
    for secret in (each for each in secrets if each.stand_in):
        target = target[: len(secret.prefix) - len(secret.value)] + secret.value + target[len(secret.prefix) :]
    # After any other upgrade no rule could be applied, and HTTP/2 or TLS could carry requests for other names.
    protocols = b",".join(value.lower() for name, value in request.headers if name == b"upgrade")
    is_checked = passage.requests or secrets or re.search(rb"h2|http|tls|spdy", protocols)
    if is_checked and not (is_websocket(request) and request.method == b"GET"):
        dropped.add(b"upgrade")
    if read:
        dropped |= {b"accept-encoding", b"grpc-accept-encoding", b"sec-websocket-extensions", b"range", b"te"}
        added.append((b"Accept-Encoding", b"identity"))
        added += [(b"TE", b"trailers")] if fields.get(b"te") == b"trailers" else []  # gRPC insists on it
    if b"host" not in fields:
        added.append((b"Host", hosts.join(passage.host, passage.port).encode()))
    kept = [(name, value) for name, value in request.headers.raw_items() if name.lower() not in dropped]
    return h11.Request(method=request.method, target=target, headers=kept + added)


class Admitted(msgspec.Struct, frozen=True):
    passage: Passage
    outgoing: h11.Request
    secrets: list[Secret]
    watch: git.Watch | git.FetchWatch | None

    @property
    def unspent(self) -> int:
        """The bytes of the request that are not the command's."""
        return sum(len(secret.value) - len(secret.stand_in) for secret in self.secrets)

    async def answered(self, status: int) -> Hidden:
        """Returns what must not be passed on in the answer."""
        if status == http.HTTPStatus.UNAUTHORIZED and self.passage.model and self.passage.lease.keys:
            await self.passage.lease.keys.rejected(self.passage.model, self.outgoing.target.partition(b"?")[0])
        return {each: secret.stand_in for secret in self.secrets for each in secret.hidden}


def detail_of(request: h11.Request) -> bytes:
    """For the log."""
    path, mark, query = request.target.partition(b"?")
    return b" %s %s%s%s" % (request.method, path, mark, redacted_query(query[:_LONGEST_QUERY].decode()).encode())


async def admit(passage: Passage, request: h11.Request, peek: Peek, *, secure: bool) -> Admitted:
    """After `choose`. The log has the request before the host does."""
    await passage.renew_secrets()
    secrets = _secrets_for(passage, request.target, secure=secure)
    if passage.model and passage.lease.keys:
        try:
            secrets = await passage.lease.keys.secrets(passage.model, request, peek)
        except Answered:
            await passage.tell("http", "the user's own client renews their login", detail_of(request), allowed=True)
            raise
        except NoKey as problem:
            raise TrafficRefused(str(problem)) from None
    if passage.requests or secrets:
        what = "WebSocket" if is_websocket(request) else "request"
        reason = f"the lease allows the {what}" + (", and adds a credential" if secrets else "")
        await passage.tell("http", reason, detail_of(request), allowed=True)
    watch = git.watch(passage, request)
    return Admitted(passage, _outgoing(passage, request, secrets, read=bool(secrets or watch)), secrets, watch)
