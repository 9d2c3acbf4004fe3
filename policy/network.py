"""The network's part of the rules and of a lease, and the verdicts on an address and on a request."""

import enum
import re
import urllib.parse
from collections.abc import Collection
from typing import Annotated

import msgspec

from intentcage.policy import hosts
from intentcage.policy.hosts import Address, HostPattern
from intentcage.policy.keys import Key, Kind
from intentcage.policy.patterns import Pattern, contains, parse
from intentcage.protocol.errands import Errand

INDEXES = "indexes"
"""`{indexes}` in `connect`: the package indexes that the caller's pip and npm are configured with."""

PLACEHOLDER = "intentcage-placeholder"

OTHER_REQUESTS = "the lease allows other methods or paths on that host"  # a code too: stored logs have it


class Level(enum.StrEnum):
    NONE = "none"
    LISTED = "listed"
    PUBLIC = "public"


class Operation(enum.StrEnum):
    QUERY = "query"
    MUTATION = "mutation"
    SUBSCRIPTION = "subscription"


class NetworkRules(msgspec.Struct, frozen=True):
    level: Annotated[Level, Key(Kind.LEVEL, "The most that any lease reaches.")] = Level.PUBLIC
    hosts: Annotated[tuple[HostPattern, ...], Key(Kind.HOSTS, "The only hosts that leases reach.")] = ()
    private: Annotated[
        tuple[HostPattern, ...], Key(Kind.ADDRESSES, "Private addresses at which leased names may lie.")
    ] = ()
    dns: Annotated[tuple[tuple[str, int], ...], Key(Kind.SERVERS, "The addresses of name servers.")] = ()
    proxy: Annotated[str | None, Key(Kind.PROXY, "The URL of an HTTP or HTTPS proxy.")] = None
    authorities: Annotated[tuple[str, ...], Key(Kind.FILES, "Files of further certificate authorities.")] = ()
    publish_to_everyone: Annotated[
        bool, Key(Kind.FLAG, "Whether published ports answer every user of the machine, and not only the caller.")
    ] = False

    def admits(self, pattern: HostPattern) -> bool:
        return self.level is Level.PUBLIC or any(listed.contains(pattern) for listed in self.hosts)


class RequestRule(msgspec.Struct, frozen=True):
    """Where a lease has these for a host, a request must match one of them."""

    host: Annotated[HostPattern, Key(Kind.HOST, "The host, with an optional :PORT.")]
    methods: Annotated[frozenset[str], Key(Kind.METHODS, "Such as GET and HEAD.", empty_counts=True)]
    paths: Annotated[tuple[Pattern, ...], Key(Kind.URL_PATHS, "Patterns that begin with /.", empty_counts=True)] = (
        Pattern(()),
    )
    queries: tuple[bytes, ...] = ()  # if there are any, no other is allowed, and nothing beneath the paths
    graphql: Annotated[
        frozenset[Operation], Key(Kind.OPERATIONS, "The request must be GraphQL, with only these kinds of operation.")
    ] = frozenset()

    def allows(self, method: str, path: Pattern, query: bytes, operations: frozenset[Operation] | None) -> bool:
        """`operations` are those of its body, or None if that is no GraphQL."""
        if self.graphql and (query or not operations or not operations <= self.graphql):
            return False
        if self.queries:
            return method in self.methods and path in self.paths and query in self.queries
        return method in self.methods and any(contains(each, path) for each in self.paths)


READING_METHODS = frozenset({"GET", "HEAD"})
_READING = (
    RequestRule(hosts.parse("*:*"), READING_METHODS),
    RequestRule(hosts.parse("*:*"), frozenset({"POST"}), (parse("/**/git-upload-pack"),)),
)


class Credential(msgspec.Struct, frozen=True):
    """It says where a secret is, and never holds it."""

    host: Annotated[HostPattern, Key(Kind.HOST, "The host, with an optional :PORT.")]
    file: Annotated[str | None, Key(Kind.FILE, "The file that holds the secret.")]
    variable: Annotated[str | None, Key(Kind.WORD, "The daemon's variable that holds the secret.")]
    header: Annotated[str, Key(Kind.WORD, "The header that carries it. Default: Authorization.")] = "Authorization"
    format: Annotated[str, Key(Kind.SECRET_FORMAT, "The header's value, with {secret} in it.")] = "Bearer {secret}"
    placeholder: Annotated[str | None, Key(Kind.WORD, "A variable that holds a placeholder inside the sandbox.")] = None
    plain_http: Annotated[bool, Key(Kind.FLAG, "Whether it may be sent without TLS.")] = False


class Reach(msgspec.Struct, frozen=True):
    """What an intent's rule, and then its lease, gives of the network."""

    hosts: tuple[HostPattern, ...] = ()
    sockets: tuple[bytes, ...] = ()
    publish: Annotated[
        tuple[tuple[int, int], ...], Key(Kind.PORTS, "PORT or HOST-PORT:PORT. The host's port 0 stands for any.")
    ] = ()
    requests: tuple[RequestRule, ...] = ()
    credentials: tuple[Credential, ...] = ()
    max_sent: Annotated[int | None, Key(Kind.BYTES, "The most that a lease may send.")] = None
    private: tuple[HostPattern, ...] = ()  # the addresses that the rules name
    indexes: tuple[HostPattern, ...] = ()
    remotes: tuple[HostPattern, ...] = ()  # the hosts of the repository's remotes
    only_reads: bool = False  # of what `requests` allow, only GET, HEAD and git's fetch
    local: tuple[HostPattern | bytes, ...] = ()  # those of `hosts` and `sockets` that come from `local`
    errands: tuple[Errand, ...] = ()
    models: tuple[HostPattern, ...] = ()  # an agent's, which get its user's keys
    forges: tuple[tuple[str, HostPattern], ...] = ()  # each with a host of its API, which gets the caller's token

    def __bool__(self) -> bool:
        return bool(self.hosts or self.sockets or self.publish or self.errands)

    @property
    def only_installs_or_serves(self) -> bool:
        """Whether it reaches only the caller's indexes and local servers, and is reached only at a published port."""
        return bool(self) and not self.errands and {*self.hosts, *self.sockets} <= {*self.indexes, *self.local}

    @property
    def configured(self) -> tuple[HostPattern, ...]:
        """The hosts that the caller's own settings name."""
        return self.indexes + self.remotes + self.models

    def covers(self, host: str, port: int | None = None) -> bool:
        return any(pattern.covers(host, port) for pattern in self.hosts)

    def brings_more(self, host: str, port: int) -> bool:
        """Whether it covers the host with a credential, or as a configured index or remote."""
        special = (*self.configured, *(credential.host for credential in self.credentials))
        return any(pattern.covers(host, port) for pattern in special) and self.covers(host, port)

    def may_reach(self, host: str, address: Address, port: int | None) -> bool:
        """Whether a covered host may be at this address."""
        if hosts.is_public(address) or any(p.has_port(port) and p.names_address(address) for p in self.private):
            return True
        if host in (hosts.HOST, hosts.LOCALHOST):
            return address.is_loopback
        return not hosts.is_metadata(address) and any(p.covers(host, port) for p in self.configured)

    def requests_for(self, host: str, port: int) -> list[RequestRule]:
        found = [rule for rule in self.requests if rule.host.covers(host, port)]
        return list(_READING) if self.only_reads and not found else found


def server_path(target: bytes) -> bytes | None:
    """A request's path as a server will read it, or None if servers would disagree."""
    raw = target.partition(b"?")[0]
    path = urllib.parse.unquote_to_bytes(raw)
    unclear = rb"^//|[\x00-\x1f\x7f\\]|%(?i:2e|2f|5c|25|u)|(?:^|/)\.\.?[ .]*(?:[/;?#]|$)|[\xc0\xc1]"
    return None if not raw.startswith(b"/") or b"#" in raw or re.search(unclear, path) else path


def for_graphql(rules: Collection[RequestRule], method: str, target: bytes) -> list[RequestRule]:
    """Those for which the verdict on this request depends on its body."""
    path = Pattern.exact(server_path(target) or b"/")
    return [rule for rule in rules if rule.graphql and rule.allows(method, path, b"", rule.graphql)]


def refusal(
    rules: Collection[RequestRule],
    method: str,
    target: bytes,
    *,
    has_body: bool,
    operations: frozenset[Operation] | None = None,
) -> str | None:
    """Why a request matches none of the rules for its host, if that is so."""
    path = server_path(target)
    if path is None:
        return "its path could be read in more than one way"
    if has_body and method in ("GET", "HEAD"):
        return f"a {method} request with a body is an upload"
    asked = Pattern.exact(path)
    if any(rule.allows(method, asked, target.partition(b"?")[2], operations) for rule in rules):
        return None
    if narrowing := for_graphql(rules, method, target):
        kinds = " or a ".join(sorted({each for rule in narrowing for each in rule.graphql}))
        found = f"has a {' and a '.join(sorted(operations))}" if operations else "is no plain GraphQL request in JSON"
        return f"the lease allows only a {kinds} of GraphQL there, and this {found}"
    if path.endswith(b"/git-receive-pack") and any(rule.queries for rule in rules):
        return "the lease may not push to that repository. That takes `push`, and a remote that was there before"
    return OTHER_REQUESTS
