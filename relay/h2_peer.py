"""One end of an HTTP/2 connection, on trio: its streams, and their windows. The protocol itself is h2's."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import h2.events
import trio
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import NoSuchStreamError, ProtocolError
from h2.settings import SettingCodes, Settings
from hyperframe.frame import Frame, GoAwayFrame

from intentcage.relay.pipes import CHUNK
from intentcage.relay.requests import LARGEST_HEAD

Headers = Sequence[tuple[bytes, bytes]]

MOST_STREAMS = 256

_STREAM_WINDOW = 2 << 20
_CONNECTION_WINDOW = 8 << 20  # the most that waits here for the other peer
_MOST_UNSENT = 1 << 20


class Reset(Exception):
    def __init__(self, code: int) -> None:
        self.code = code


class _Graceful(H2Connection):
    """h2 takes a GOAWAY for the end. But servers send one now and then, and go on with the answers that are due."""

    def _receive_goaway_frame(self, frame: GoAwayFrame) -> tuple[list[Frame], list[h2.events.Event]]:
        event = h2.events.ConnectionTerminated()
        event.last_stream_id = frame.last_stream_id
        return [], [event]


class Stream:
    def __init__(self, peer: "Peer", id: int) -> None:
        self.id = id
        self.head: Headers | None = None
        self.trailers: Headers = ()
        self.has_ended = False
        self.is_only_a_head = False
        self.is_answered = False
        self.reset: int | None = None
        self.on_reset: Callable[[], object] = lambda: None
        self._peer = peer
        self._body = bytearray()
        self._unacknowledged = 0
        self._changed = trio.lowlevel.ParkingLot()

    def take(self, event: h2.events.Event) -> None:
        match event:
            case h2.events.RequestReceived() | h2.events.ResponseReceived():
                self.head, self.is_only_a_head = event.headers, event.stream_ended is not None
            case h2.events.TrailersReceived():
                self.trailers = event.headers
            case h2.events.DataReceived():
                self._body += event.data
                self._unacknowledged += event.flow_controlled_length
            case h2.events.StreamEnded():
                self.has_ended = True
            case h2.events.StreamReset():
                self.break_off(event.error_code)
        self._changed.unpark_all()

    def break_off(self, code: int) -> None:
        self.reset = code
        self.on_reset()
        self._changed.unpark_all()

    async def _until(self, ready: Callable[[], object]) -> None:
        """What has come whole can be read even after a reset."""
        while not ready() and not self.has_ended:
            if self.reset is not None:
                raise Reset(self.reset)
            await self._changed.park()

    async def receive_head(self) -> Headers:
        await self._until(lambda: self.head is not None)
        return self.head or ()

    async def peek_at_body(self, limit: int) -> bytes | None:
        """All of it, unless it is longer. The limit must lie within the window."""
        await self._until(lambda: self._unacknowledged > limit)
        return bytes(self._body) if self.has_ended and len(self._body) <= limit else None

    async def receive(self) -> bytes:
        """Empty at the end. Only now is the peer given room for more."""
        while True:
            await self._until(lambda: self._unacknowledged)
            data = bytes(self._body)
            self._forget_body()
            if data or self.has_ended:
                return data

    def _forget_body(self) -> None:
        self._peer.acknowledge(self._unacknowledged, self.id)
        self._body.clear()
        self._unacknowledged = 0

    @contextlib.contextmanager
    def _sending(self) -> Iterator[H2Connection]:
        if self.reset is not None:
            raise Reset(self.reset)
        try:
            yield self._peer.connection
        except NoSuchStreamError:
            raise Reset(ErrorCodes.STREAM_CLOSED) from None
        self._peer.wake()

    def send_head(self, headers: Headers, *, is_last: bool) -> None:
        with self._sending() as connection:
            connection.send_headers(self.id, headers, end_stream=is_last)
        self.is_answered = True

    async def send(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            with self._sending() as connection:
                while rest and (room := connection.local_flow_control_window(self.id)) > 0:
                    connection.send_data(self.id, piece := rest[: min(room, connection.max_outbound_frame_size)])
                    rest = rest[len(piece) :]
            await (self._peer.changed.park() if rest else self._peer.drained())

    def end(self, trailers: Headers = ()) -> None:
        if trailers:
            self.send_head(trailers, is_last=True)
            return
        with self._sending() as connection:
            connection.end_stream(self.id)

    def close(self, code: int) -> None:
        """The code is sent only if the stream is still open in one direction."""
        with contextlib.suppress(Reset, ProtocolError), self._sending() as connection:
            connection.reset_stream(self.id, code)
        self._forget_body()
        del self._peer.streams[self.id]
        self._peer.changed.unpark_all()


class Peer:
    def __init__(self, wire: trio.abc.Stream, *, is_server: bool) -> None:
        self.connection = connection = _Graceful(H2Configuration(client_side=is_server))
        self.streams: dict[int, Stream] = {}
        self.changed = trio.lowlevel.ParkingLot()  # a window, a setting, or the number of streams
        self.is_leaving = False
        self._wire = wire
        self._due = trio.Event()
        self._written = trio.lowlevel.ParkingLot()
        self._is_writing = False
        self._unsent = bytearray()
        ours = {SettingCodes.INITIAL_WINDOW_SIZE: _STREAM_WINDOW, SettingCodes.MAX_HEADER_LIST_SIZE: LARGEST_HEAD}
        ours |= {SettingCodes.ENABLE_PUSH: 0, SettingCodes.MAX_CONCURRENT_STREAMS: MOST_STREAMS}
        connection.local_settings = Settings(client=is_server, initial_values=ours)
        connection.decoder.max_header_list_size = LARGEST_HEAD
        connection.initiate_connection()
        connection.increment_flow_control_window(_CONNECTION_WINDOW - connection.inbound_flow_control_window)
        self.wake()

    def wake(self) -> None:
        if data := self.connection.data_to_send():
            self._unsent += data
            self._due.set()

    async def drained(self) -> None:
        while self._unsent or self._is_writing:
            await self._written.park()

    def acknowledge(self, size: int, stream: int) -> None:
        if size:
            self.connection.acknowledge_received_data(size, stream)
            self.wake()

    def ask_to_leave(self) -> None:
        """It may finish what it has begun, and must connect anew for more."""
        if not self.is_leaving:
            self.is_leaving = True
            self.wake()
            self._unsent += GoAwayFrame(last_stream_id=self.connection.highest_inbound_stream_id).serialize()
            self._due.set()

    async def open(self) -> Stream:
        """Its head must be sent before any other task runs."""
        connection = self.connection
        while connection.open_outbound_streams >= connection.remote_settings.max_concurrent_streams:
            if self.is_leaving:
                break
            await self.changed.park()
        if self.is_leaving:
            raise Reset(ErrorCodes.REFUSED_STREAM)
        stream = Stream(self, connection.get_next_available_stream_id())
        self.streams[stream.id] = stream
        return stream

    async def write(self) -> None:
        """The only task that writes, since a write that is cancelled would break the connection for all streams."""
        while True:
            await self._due.wait()
            self._due = trio.Event()
            data, self._unsent, self._is_writing = self._unsent, bytearray(), True
            await self._wire.send_all(data)
            self._is_writing = False
            self._written.unpark_all()

    async def read(self, begun: Callable[[Stream], object], leaving: Callable[[], object]) -> None:
        """Until the peer hangs up. Then what has not come whole is broken off."""
        with contextlib.suppress(trio.BrokenResourceError, ConnectionError, ProtocolError):
            while data := await self._wire.receive_some(CHUNK):
                for event in self.connection.receive_data(bytes(data)):
                    self._take(event, begun, leaving)
                self.wake()
                self.changed.unpark_all()
                while len(self._unsent) > _CONNECTION_WINDOW + _MOST_UNSENT:  # it pings, and reads no answer
                    await self._written.park()
        self.wake()
        self._leave(0, ErrorCodes.INTERNAL_ERROR)

    def _leave(self, last: int, code: int) -> None:
        self.is_leaving = True
        for stream in self.streams.values():
            if stream.id > last and stream.reset is None:
                stream.break_off(code)
        self.changed.unpark_all()

    def _take(self, event: h2.events.Event, begun: Callable[[Stream], object], leaving: Callable[[], object]) -> None:
        id = getattr(event, "stream_id", 0)
        if isinstance(event, h2.events.RequestReceived):
            self.streams[id] = Stream(self, id)
            begun(self.streams[id])
        if stream := self.streams.get(id):
            stream.take(event)
        elif isinstance(event, h2.events.DataReceived):
            self.acknowledge(event.flow_controlled_length, id)
        elif isinstance(event, h2.events.ConnectionTerminated) and self.connection.config.client_side:
            self._leave(event.last_stream_id or 0, ErrorCodes.REFUSED_STREAM)
            leaving()
