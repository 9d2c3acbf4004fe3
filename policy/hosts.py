"""Host patterns, and which addresses count as public."""

import encodings.idna
import functools
import ipaddress
import re
import socket

import msgspec

HOST = "host.internal"
"""The host's loopback. `localhost` is the sandbox's own."""
LOCALHOST = "localhost"
WEB_PORTS = ((80, 80), (443, 443))

Address = ipaddress.IPv4Address | ipaddress.IPv6Address
Network = ipaddress.IPv4Network | ipaddress.IPv6Network

_ALL_PORTS = ((1, 65535),)
_NAME = re.compile(r"(?=.{1,253}$)(?:[a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}")
_GLOBAL_UNICAST = ipaddress.IPv6Network("2000::/3")
_NAT64 = ipaddress.IPv6Network("64:ff9b::/96")
# Not every Python calls these special, and the last is Azure's metadata service.
_NEVER_PUBLIC = tuple(map(ipaddress.ip_network, ("192.0.0.0/24", "192.88.99.0/24", "2001::/23", "168.63.129.16/32")))
_METADATA = tuple(map(ipaddress.ip_network, ("100.100.100.200/32", "168.63.129.16/32", "fd00:ec2::/32")))


def plain(address: Address) -> Address:
    """An IPv4 address, however IPv6 has wrapped it."""
    if isinstance(address, ipaddress.IPv4Address):
        return address
    return (
        address.ipv4_mapped
        or address.sixtofour
        or (ipaddress.IPv4Address(address.packed[12:]) if address in _NAT64 else address)
    )


@functools.lru_cache(1024)
def is_public(address: Address) -> bool:
    address = plain(address)
    special = address.is_multicast or any(address in network for network in _NEVER_PUBLIC)
    return address.is_global and not special and (address.version == 4 or address in _GLOBAL_UNICAST)


def is_metadata(address: Address) -> bool:
    address = plain(address)
    return address.is_link_local or any(address in network for network in _METADATA)


@functools.lru_cache(1024)
def as_address(text: str) -> Address | None:
    try:
        return ipaddress.ip_address(text) if text[-1:].isdigit() or ":" in text else None
    except ValueError:
        return None


def is_name(text: str) -> bool:
    """`2130706433` and `0x7f.1` are addresses to a resolver, and so no names."""
    if not _NAME.fullmatch(text):
        return False
    try:
        socket.inet_aton(text)
    except OSError:
        return not text.rpartition(".")[2].isdigit()
    return False


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class HostPattern(msgspec.Struct, frozen=True):
    """A name, `*.suffix`, `*` (any name or public address) or a network, with ports."""

    name: str
    network: Network | None = None
    ports: tuple[tuple[int, int], ...] = WEB_PORTS

    def has_port(self, port: int | None) -> bool:
        return port is None or any(low <= port <= high for low, high in self.ports)

    def names_address(self, address: Address) -> bool:
        """A network of all addresses names none in particular."""
        network = self.network
        return (
            network is not None
            and (address in network or plain(address) in network)
            and (bool(network.prefixlen) or is_public(address))
        )

    def covers(self, host: str, port: int | None = None) -> bool:
        """`host` is a name in lower case, or an address."""
        if not self.has_port(port):
            return False
        if address := as_address(host):
            return is_public(address) if self.name == "*" else self.names_address(address)
        if self.name.startswith("*"):
            return host.endswith(self.name[1:]) and host not in (HOST, LOCALHOST)
        return host == self.name

    def contains(self, other: "HostPattern") -> bool:
        if not all(any(low <= a and b <= high for low, high in self.ports) for a, b in other.ports):
            return False
        if (network := other.network) is not None:
            if network.num_addresses == 1:
                return self.covers(str(network.network_address))
            wide = self.network is not None and bool(self.network.prefixlen)
            return network == self.network or (wide and all(self.covers(str(network[end])) for end in (0, -1)))
        if other.name.startswith("*"):
            return self.name.startswith("*") and other.name.endswith(self.name[1:])
        return self.covers(other.name)

    def overlaps(self, other: "HostPattern") -> bool:
        """Whether the two have a host in common, on whatever ports."""
        one, two = (HostPattern(pattern.name, pattern.network, _ALL_PORTS) for pattern in (self, other))
        return one.contains(two) or two.contains(one)

    def __str__(self) -> str:
        host = self.name or (f"[{self.network}]" if self.network and self.network.version == 6 else str(self.network))
        if self.ports == WEB_PORTS:
            return host
        low, high = self.ports[0]
        return f"{host}:{'*' if self.ports == _ALL_PORTS else low if low == high else f'{low}-{high}'}"


def _ports(text: str | None) -> tuple[tuple[int, int], ...]:
    if text is None or text == "*":
        return WEB_PORTS if text is None else _ALL_PORTS
    low, _, high = text.partition("-")
    if not 1 <= int(low) <= int(high or low) <= 65535:
        raise ValueError("has a port outside 1 to 65535")
    return ((int(low), int(high or low)),)


def _parse(text: str) -> HostPattern:
    if "://" in text:
        raise ValueError("is a URL. Write its host alone, with `:PORT` unless that is 80 or 443")
    match = re.fullmatch(r"(?:\[([^\]]+)\](/\d+)?|([^:]+))(?::(\*|\d{1,5}(?:-\d{1,5})?))?", text, re.ASCII)
    host, ports = (match[3] or match[1] + (match[2] or ""), _ports(match[4])) if match else (text, WEB_PORTS)
    if as_address(host.partition("/")[0]):
        try:
            return HostPattern("", ipaddress.ip_network(host), ports)
        except ValueError:
            raise ValueError("is not a range of addresses, such as 10.1.0.0/16") from None
    wild = "*." if host.startswith("*.") else ""
    name = host.removeprefix("*.").removesuffix(".")
    try:
        name = encodings.idna.Codec().encode(name)[0].decode().lower()
    except UnicodeError:
        name = ""
    if name == LOCALHOST:
        raise ValueError(f"is the sandbox's own, and needs no lease. The host's is {HOST}:PORT")
    if host != "*" and not is_name(name):
        raise ValueError("is not a name, `*.name`, an address or a range, with an optional `:PORT`")
    return HostPattern(wild + name, None, ports)


def parse(text: str) -> HostPattern:
    try:
        if len(text) > 300:
            raise ValueError("is longer than 300 characters")
        return _parse(text)
    except ValueError as problem:
        raise ValueError(f"the host {text[:80]!r} {problem}") from None
