"""What the daemon tells a relay. These are pickled, since it trusts its daemon. It answers with an empty message."""

import msgspec

from intentcage.policy.hosts import HostPattern
from intentcage.policy.network import Reach


class Secret(msgspec.Struct, frozen=True):
    host: HostPattern
    header: bytes
    value: bytes
    hidden: tuple[bytes, ...]  # what must not come back in a response
    plain_http: bool
    prefix: bytes = b"/"
    only: tuple[bytes, ...] = ()  # if there are any, it is sent for these very paths alone

    def __repr__(self) -> str:
        return f"Secret(for {self.host})"


class RelaySetup(msgspec.Struct, frozen=True):
    """With the channel to the broker, and the resolver's socket."""

    uid: int
    own_filter: bytes
    dns: tuple[tuple[str, int], ...]
    proxies: dict[str, str]  # as urllib has them: http, https, no
    trusted: str
    trusted_for_indexes: str
    authority: bytes  # the sandbox's own, with its key


class OpenLease(msgspec.Struct, frozen=True):
    """With a listening socket for each published port."""

    lease: str
    reach: Reach
    secrets: tuple[Secret, ...]


class CloseLease(msgspec.Struct, frozen=True):
    """It is answered when all of the lease's connections are closed."""

    lease: str
