"""What the daemon tells a relay. These are pickled, since it trusts its daemon. It answers with an empty message."""

import msgspec

from intentcage.policy import hosts
from intentcage.policy.hosts import HostPattern
from intentcage.policy.network import Reach


class Secret(msgspec.Struct, frozen=True):
    host: HostPattern
    header: bytes
    value: bytes
    hidden: tuple[bytes, ...]  # what must not come back in a response
    plain_http: bool
    prefix: bytes = b"/"
    only: tuple[bytes, ...] = ()  # if there are any, it is sent for these paths alone, and those beneath
    is_from_file: bool = False
    stand_in: bytes = b""  # if it has one, it goes in no header, but in place of this end of `prefix`

    def __repr__(self) -> str:
        return f"Secret(for {self.host})"


class Proxy(msgspec.Struct, frozen=True):
    host: str
    port: int
    tls: bool
    login: bytes  # in base64, or empty

    def __repr__(self) -> str:
        return hosts.join(self.host, self.port)


class UnusableProxy(msgspec.Struct, frozen=True):
    """What would go through it is refused, and never sent directly."""

    reason: str


class Proxies(msgspec.Struct, frozen=True):
    http: Proxy | UnusableProxy | None  # for port 80
    https: Proxy | UnusableProxy | None  # for every other port
    direct: tuple[HostPattern, ...]  # from no_proxy

    def _is_direct(self, host: str, port: int) -> bool:
        address = hosts.as_address(host)
        return host in (hosts.HOST, hosts.LOCALHOST) or any(
            # Unlike in a lease, `*` and a range of all addresses take in the private ones.
            each.name == "*" or (address in each.network if address and each.network else each.covers(host))
            for each in self.direct
            if each.has_port(port)
        )

    def choose(self, host: str, port: int) -> Proxy | UnusableProxy | None:
        proxy = self.http if port == 80 else self.https
        return None if proxy is None or self._is_direct(host, port) else proxy

    def may_serve(self, host: str) -> bool:
        """For a look-up, which names no port. The last one here stands for those that no_proxy does not single out."""
        return any(self.choose(host, port) for port in (80, 443, 1))


class RelaySetup(msgspec.Struct, frozen=True):
    """With the channel to the broker, and the resolver's socket."""

    uid: int
    own_filter: bytes
    dns: tuple[tuple[str, int], ...]
    proxies: Proxies
    trusted: str
    trusted_for_indexes: str
    authority: bytes  # the sandbox's own, with its key
    reads_graphql: bool = False


class OpenLease(msgspec.Struct, frozen=True):
    """With a connection: to the client that has its models' keys, or to the daemon if a secret is from a file."""

    lease: str
    reach: Reach
    secrets: tuple[Secret, ...]


class Visit(msgspec.Struct, frozen=True):
    """With a connection from the host to a published port."""

    lease: str
    port: int


class CloseLease(msgspec.Struct, frozen=True):
    """It is answered when all of the lease's connections are closed."""

    lease: str
