"""Carries a WebSocket that was opened with a secret. The host's messages are parsed, so that none can bring it back."""

from collections.abc import Callable

import trio
from wsproto.connection import Connection, ConnectionType
from wsproto.events import BytesMessage, CloseConnection, Event, Ping, Pong, TextMessage
from wsproto.frame_protocol import CloseReason
from wsproto.utilities import ProtocolError

from intentcage.relay import pipes
from intentcage.relay.requests import Hider

_UNREADABLE = CloseReason.PROTOCOL_ERROR, CloseReason.INVALID_FRAME_PAYLOAD_DATA


def _blanked(event: Event, hider: Hider) -> Event:
    match event:
        case TextMessage():  # secrets are ASCII, so no character is cut
            data = hider.feed(event.data.encode(), is_last=event.message_finished)
            return TextMessage(data.decode(), message_finished=event.message_finished)
        case BytesMessage():
            data = hider.feed(bytes(event.data), is_last=event.message_finished)
            return BytesMessage(data, message_finished=event.message_finished)
        case Ping() | Pong():
            return type(event)(hider.blank(bytes(event.payload)))
        case CloseConnection():
            return CloseConnection(event.code, hider.blank((event.reason or "").encode()).decode() or None)
    return event


async def join(
    client: trio.abc.Stream, server: trio.abc.Stream, early: bytes, spend: Callable[[int], None], hider: Hider
) -> None:
    """`early` came from the server with its answer."""
    reader, writer = Connection(ConnectionType.CLIENT, trailing_data=early), Connection(ConnectionType.SERVER)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(pipes.copy, client, server, spend)
        try:
            while True:
                events = list(reader.events())
                await client.send_all(b"".join(writer.send(_blanked(event, hider)) for event in events))
                if any(isinstance(event, CloseConnection) and event.code in _UNREADABLE for event in events):
                    break
                if not (data := await server.receive_some(pipes.CHUNK)):
                    break
                reader.receive_data(bytes(data))
        except ProtocolError:
            raise ConnectionResetError from None
        nursery.cancel_scope.cancel()
