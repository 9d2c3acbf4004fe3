"""Passes HTTP/2 on. Each stream is decided as a request of HTTP/1 is, and written anew into a stream to the host."""

import contextlib
import http

import h11
import trio
from h2.errors import ErrorCodes
from h2.exceptions import ProtocolError

from intentcage.relay import requests
from intentcage.relay.context import Passage, TrafficRefused, first
from intentcage.relay.h2_peer import Headers, Peer, Reset, Stream
from intentcage.relay.keys import Answered
from intentcage.relay.requests import Admitted, Hider

_LAST_BYTES_SECONDS = 10


def _request(stream: Stream, head: Headers) -> h11.Request:
    """h2 has checked that a `host` agrees with the `:authority`, and will check the length."""
    fields = dict(head)
    headers = [(name, value) for name, value in head if not name.startswith(b":") and name != b"host"]
    headers.append((b"host", fields.get(b":authority") or fields.get(b"host", b"")))
    if not stream.is_only_a_head and b"content-length" not in fields:
        headers.append((b"transfer-encoding", b"chunked"))
    return h11.Request(method=fields[b":method"], target=fields.get(b":path", b"*"), headers=headers)


def _head(request: h11.Request) -> Headers:
    own = {b":method": request.method, b":scheme": b"https", b":authority": dict(request.headers)[b"host"]}
    rest = [(name, value) for name, value in request.headers if name not in (b"host", b"transfer-encoding")]
    return [*own.items(), (b":path", request.target), *rest]


async def _pass_body(admitted: Admitted, inside: Stream, outside: Stream) -> None:
    with contextlib.suppress(Reset):  # a server may answer before the upload is over
        while data := await inside.receive():
            if admitted.watch:
                await admitted.watch.sending(data)
            admitted.passage.lease.spend(len(data))
            await outside.send(data)
        outside.end()


async def _pass_response(admitted: Admitted, inside: Stream, outside: Stream) -> None:
    head = await outside.receive_head()
    status = int(code) if (code := dict(head).get(b":status", b"")).isdigit() else 0
    hider = Hider(await admitted.answered(status))

    def blanked(headers: Headers) -> Headers:
        return [(hider.blank(name), hider.blank(value)) for name, value in headers]

    inside.send_head(blanked(head), is_last=outside.is_only_a_head)
    if not outside.is_only_a_head:
        while data := await outside.receive():
            if admitted.watch and status == http.HTTPStatus.OK:
                await admitted.watch.receiving(data)
            await inside.send(hider.feed(data))
        await inside.send(hider.held)
        inside.end(blanked(outside.trailers))


async def _exchange(admitted: Admitted, inside: Stream, server: Peer) -> None:
    head = _head(admitted.outgoing)
    admitted.passage.lease.spend(sum(len(name) + len(value) for name, value in head) - admitted.unspent)
    outside = await server.open()
    try:
        outside.send_head(head, is_last=inside.is_only_a_head)
        async with trio.open_nursery() as nursery:
            if not inside.is_only_a_head:
                nursery.start_soon(_pass_body, admitted, inside, outside)
            await _pass_response(admitted, inside, outside)
            nursery.cancel_scope.cancel()
    finally:
        outside.close(ErrorCodes.CANCEL)


async def _answer(inside: Stream, status: int, body: bytes, kind: bytes = b"text/plain") -> int:
    """Returns the code for what is left of the stream."""
    if inside.is_answered:
        return ErrorCodes.INTERNAL_ERROR
    with contextlib.suppress(Reset):
        inside.send_head([(b":status", b"%d" % status), (b"content-type", kind)], is_last=False)
        await inside.send(b"" if (b":method", b"HEAD") in (inside.head or ()) else body)
        inside.end()
        with trio.move_on_after(1):  # some clients drop the answer if their upload is reset
            while await inside.receive():
                pass
    return ErrorCodes.NO_ERROR


async def _attend(passages: list[Passage], inside: Stream, server: Peer) -> None:
    passage, detail, code = passages[0], b"", int(ErrorCodes.NO_ERROR)
    with contextlib.ExitStack() as stack:
        stack.callback(lambda: inside.close(code))
        inside.on_reset = stack.enter_context(trio.CancelScope()).cancel
        try:
            if inside.reset is None:
                detail = requests.detail_of(request := _request(inside, await inside.receive_head()))
                passage = await requests.choose(passages, request, inside.peek_at_body)
                with passage.lease.lasting():
                    admitted = await requests.admit(passage, request, inside.peek_at_body, secure=True)
                    await _exchange(admitted, inside, server)
        except* TrafficRefused as refusals:
            refused = first(refusals)
            assert isinstance(refused, TrafficRefused)
            await passage.tell("http", refused.reason, detail)
            code = await _answer(inside, 403, f"intentcage: denied: {refused.reason}\n".encode())
        except* Answered as answers:
            answered = first(answers)
            assert isinstance(answered, Answered)
            code = await _answer(inside, answered.status, answered.body, b"application/json")
        except* h11.ProtocolError as problems:
            code = await _answer(inside, 400, f"intentcage: {first(problems)}\n".encode())
        except* (Reset, ProtocolError, ConnectionResetError) as problems:
            code = getattr(first(problems), "code", None) or ErrorCodes.INTERNAL_ERROR


async def serve(passages: list[Passage], client: trio.abc.Stream, server: trio.abc.Stream) -> None:
    """`passages` has one for each lease that covers the host, beginning with the connection's own."""
    inside, outside = Peer(client, is_server=False), Peer(server, is_server=True)

    async def write_to_host() -> None:
        with contextlib.suppress(trio.BrokenResourceError, ConnectionError):  # its answers can still be read
            await outside.write()

    async def follow_host() -> None:
        await outside.read(lambda _: None, inside.ask_to_leave)
        inside.ask_to_leave()
        while inside.streams:
            await inside.changed.park()
        with trio.move_on_after(_LAST_BYTES_SECONDS):
            await inside.drained()
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        for task in (inside.write, write_to_host, follow_host):
            nursery.start_soon(task)
        await inside.read(lambda stream: nursery.start_soon(_attend, passages, stream, outside), lambda: None)
        nursery.cancel_scope.cancel()
