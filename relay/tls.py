"""Reading the name in a TLS greeting, and the contexts for opening TLS."""

import contextlib
import functools
import ssl

from intentcage.kernel.inodes import memfd_create
from intentcage.relay import authority
from intentcage.relay.orders import RelaySetup

HANDSHAKE = b"\x16\x03"
LARGEST_GREETING = 1 << 16
HTTP_1, HTTP_2 = "http/1.1", "h2"

_LARGEST_RECORD = 1 << 14


class NameReader:
    """OpenSSL parses the greeting, and is stopped as soon as it has the name."""

    def __init__(self) -> None:
        self._context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._context.sni_callback = self._note
        self._names: list[str] = []

    def _note(self, _: object, name: str | None, __: object) -> int:
        self._names.append((name or "").lower().removesuffix("."))
        return ssl.ALERT_DESCRIPTION_ACCESS_DENIED

    def name_in(self, data: bytes) -> str | None:
        """Empty if the greeting has none, and None if it is not whole yet. Raises ValueError if it is no greeting."""
        incoming = ssl.MemoryBIO()
        incoming.write(data)
        self._names.clear()
        try:
            self._context.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True).do_handshake()
        except ssl.SSLWantReadError:
            if len(data) < LARGEST_GREETING:
                return None
        except ssl.SSLError:
            if self._names:
                return self._names[0]
        raise ValueError("its TLS greeting cannot be read")


class _ManyRecords(ssl.SSLObject):
    """A plain read gives one record, and a turn of the relay's loop for each would cost more than the record."""

    def read(self, size: int = 1024, buffer: object = None) -> bytes:
        records = [record := super().read(min(size, _LARGEST_RECORD))]
        with contextlib.suppress(ssl.SSLWantReadError, ssl.SSLZeroReturnError):
            while record and (size := size - len(record)):
                records.append(record := super().read(min(size, _LARGEST_RECORD)))
        return b"".join(records)


def chosen_by(context: ssl.SSLContext, greeting: bytes) -> str | None:
    """The protocol that such a server would speak with this client. Nothing is sent."""
    incoming = ssl.MemoryBIO()
    incoming.write(greeting)
    trial = context.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True)
    with contextlib.suppress(ssl.SSLError):
        trial.do_handshake()
    return trial.selected_alpn_protocol()


def _context(protocol: int, spoken: tuple[str, ...]) -> ssl.SSLContext:
    context = ssl.SSLContext(protocol)
    context.sslobject_class = _ManyRecords
    context.set_alpn_protocols(spoken)
    return context


class Contexts:
    def __init__(self, setup: RelaySetup) -> None:
        self._setup = setup
        self._certificate = functools.lru_cache(256)(functools.partial(authority.issue, setup.authority))
        self.serving = functools.lru_cache(256)(self._serving)
        self.verifying = functools.cache(self._verifying)

    def _serving(self, host: str, spoken: tuple[str, ...]) -> ssl.SSLContext:
        context = _context(ssl.PROTOCOL_TLS_SERVER, spoken)
        with open(memfd_create(b"certificate"), "w+b", buffering=0) as file:
            file.write(self._certificate(host))
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        return context

    def _verifying(self, index: bool, offers_2: bool) -> ssl.SSLContext:
        """It checks the chain and the name."""
        context = _context(ssl.PROTOCOL_TLS_CLIENT, (HTTP_2, HTTP_1) if offers_2 else (HTTP_1,))
        for trusted in (self._setup.trusted, self._setup.trusted_for_indexes * index):
            with contextlib.suppress(ssl.SSLError, ValueError):  # there are none, and then fewer servers are trusted
                context.load_verify_locations(cadata=trusted)
        return context
