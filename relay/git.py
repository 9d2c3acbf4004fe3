"""Reads from git's requests what a remote has, and what a push sends: gitprotocol-pack(5)."""

import contextlib
import re
import zlib
from collections.abc import Iterator

import h11
import trio

from intentcage.policy import network
from intentcage.protocol import relay
from intentcage.relay.context import Passage, TrafficRefused
from intentcage.relay.pipes import Plain

_ID = rb"[0-9a-f]{40}(?:[0-9a-f]{24})?"
_HAS = re.compile(rb"(%s) (?:HEAD|refs/heads/|(refs/tags/))" % _ID)
_PUSHES = re.compile(rb"%s (%s) " % (_ID, _ID))
_PACK_FOLLOWS = (b"packfile", b"NAK", b"ACK", b"\1")
_MOST_PUSHED = 10_000
_LARGEST_FETCH = 1 << 24
_ASKS = re.compile(
    rb"(?:(?:want|have|shallow) %s(?: [\w=:./()+-]{1,128}){0,32}"
    rb"|(?:command|agent|object-format|session-id)=[!-~]{1,128}"
    rb"|(?:ref-prefix|want-ref|deepen|deepen-since|deepen-not|filter|packfile-uris) \S{1,256}|[a-z-]{0,32})\n?" % _ID
)


class _Lines:
    """Each begins with its length in four hexadecimal digits. One that only marks an end is empty."""

    def __init__(self, longest: int = 0xFFFF) -> None:
        self._unread = b""
        self._longest = longest
        self.over = False

    def feed(self, piece: bytes) -> Iterator[bytes]:
        """Raises ValueError for anything else."""
        data = self._unread + piece
        start = 0
        while not self.over and len(data) >= start + 4:
            if not re.fullmatch(rb"[0-9a-f]{4}", data[start : start + 4]):
                raise ValueError
            end = start + max(int(data[start : start + 4], 16), 4)
            if end - start > self._longest:
                raise ValueError
            if end > len(data):
                break
            yield data[start + 4 : end]
            start = end
        self._unread = b"" if self.over else data[start:]


class Watch:
    """Each piece of an exchange is shown to it before it is passed on."""

    def __init__(self, passage: Passage, *, is_push: bool) -> None:
        self._context = passage.context
        self._sent = _Lines()
        self._sent.over = not is_push
        self._received = _Lines()
        self._received.over = is_push
        self._pushed: list[bytes] = []

    async def sending(self, piece: bytes) -> None:
        """The server acts only after the end of the list of updates, so that is when they are checked."""
        if self._sent.over:
            return
        try:
            for line in self._sent.feed(piece):
                self._sent.over = not line
                if line and not line.startswith(b"shallow "):
                    if not (update := _PUSHES.match(line)) or len(self._pushed) >= _MOST_PUSHED:
                        raise ValueError
                    self._pushed.append(update[1])
        except ValueError:
            raise TrafficRefused(f"a push is a plain list of at most {_MOST_PUSHED:,} updates") from None
        if self._sent.over and (commits := [commit for commit in self._pushed if commit.strip(b"0")]):
            answer, _ = await self._context.ask(lambda ticket: relay.Pushes(ticket, commits))
            if answer.objection:
                raise TrafficRefused(answer.objection)

    async def receiving(self, piece: bytes) -> None:
        branches = list[bytes]()
        tags = list[bytes]()
        try:
            for line in self._received.feed(piece):
                self._received.over = line.startswith(_PACK_FOLLOWS)
                if named := _HAS.match(line):
                    (tags if named[2] else branches).append(named[1])
        except ValueError:
            self._received.over = True
        if branches or tags:
            await self._context.ask(lambda ticket: relay.RemoteHas(ticket, branches, tags))


class FetchWatch:
    """Holds the one POST that a reader may send to the lines in which git asks for commits."""

    def __init__(self, request: h11.Request) -> None:
        self._unpacker = (
            zlib.decompressobj(16 + zlib.MAX_WBITS) if b"content-encoding" in dict(request.headers) else None
        )
        self._lines = _Lines(longest=1024)
        self._room = _LARGEST_FETCH

    async def sending(self, piece: bytes) -> None:
        try:
            plain = self._unpacker.decompress(piece, self._room + 1) if self._unpacker else piece
            self._room -= max(len(plain), len(piece))
            if self._room < 0 or (self._unpacker and self._unpacker.unused_data):
                raise ValueError
            if not all(map(_ASKS.fullmatch, self._lines.feed(plain))):
                raise ValueError
        except (ValueError, zlib.error):
            raise TrafficRefused("the lease only lets that host be read, and this is not a fetch of git's") from None

    async def receiving(self, piece: bytes) -> None:
        """What a stranger's repository has says nothing of this one's remotes."""


async def carry(passage: Passage, inside: Plain, outside: Plain, *, is_push: bool) -> None:
    """For git over ssh, where one stream has the remote's references and then the request."""
    references = Watch(passage, is_push=False)
    request = Watch(passage, is_push=is_push)

    async def receive() -> None:
        with contextlib.suppress(ConnectionResetError):  # ssh has failed with a request unread, and we have its cause
            while data := await outside.receive_some():
                await references.receiving(data)
                await inside.send_all(data)
        await inside.send_eof()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(receive)
        with contextlib.suppress(BrokenPipeError):
            while data := await inside.receive_some():
                await request.sending(data)
                passage.lease.spend(len(data))
                await outside.send_all(data)
        await outside.send_eof()


def is_fetch(request: h11.Request) -> bool:
    kinds = [value for name, value in request.headers if name == b"content-type"]
    is_there = request.target.endswith(b"/git-upload-pack") and not re.search(rb"[?;]", request.target)
    return request.method == b"POST" and is_there and kinds == [b"application/x-git-upload-pack-request"]


def watch(passage: Passage, request: h11.Request) -> Watch | FetchWatch | None:
    """None unless the request is for a remote of the repository, or a reader's fetch."""
    if passage.lease.reach.only_reads and request.method == b"POST":
        return FetchWatch(request)
    of_remotes = [rule for rule in passage.requests if rule.queries]
    if network.refusal(of_remotes, request.method.decode(), request.target, has_body=False):
        return None
    is_push = (network.server_path(request.target) or b"").endswith(b"/git-receive-pack")
    if is_push and any(name == b"content-encoding" for name, _ in request.headers):
        raise TrafficRefused("a push must not be compressed")
    return Watch(passage, is_push=is_push)
