"""Reads the network's keys of a rules file."""

import os
import re
import urllib.parse

from intentcage.policy import hosts, patterns
from intentcage.policy.files.document import Table, flag, one_of, string
from intentcage.policy.hosts import HostPattern
from intentcage.policy.network import Credential, Level, NetworkRules, Reach, RequestRule
from intentcage.policy.patterns import Pattern
from intentcage.policy.units import parse_size

INTENT_KEYS = ("connect", "publish", "requests", "credentials", "max_sent")

_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
_UNIX = "unix:"


def _addresses(text: str) -> HostPattern:
    pattern = hosts.parse(text)
    if pattern.network is None:
        raise ValueError(f"{text!r} must be an address or a range, such as 10.1.0.0/16:443")
    return pattern


def _server(text: str) -> tuple[str, int]:
    pattern = _addresses(text)
    assert pattern.network is not None
    return str(pattern.network.network_address), 53 if pattern.ports == hosts.WEB_PORTS else pattern.ports[0][0]


def proxy_url(value: object) -> str:
    text = string(value)
    parts = urllib.parse.urlsplit(text if "://" in text else f"http://{text}")
    if parts.scheme != "http" or not parts.hostname or parts.port == 0:
        raise ValueError("must be the URL of an HTTP proxy, such as http://proxy.example.com:3128")
    return parts.geturl()


def _absolute(value: object) -> str:
    if not string(value).startswith("/") or "\0" in string(value):
        raise ValueError(f"{value!r} must be an absolute path")
    return os.path.normpath(string(value))


def network_rules(table: Table, base: NetworkRules) -> NetworkRules:
    table.only("level", "hosts", "private", "dns", "proxy", "authorities")
    level = table.value("level", one_of(list(Level)), Level.LISTED if "hosts" in table else base.level)
    listed = "hosts" in table or level is base.level is Level.LISTED
    if (level is Level.LISTED) != listed and table.sound("level", "hosts"):
        table.complain("level", 'the level "listed" needs `hosts`, and no other level takes them')
    return NetworkRules(
        level=level,
        hosts=table.each("hosts", hosts.parse) if "hosts" in table or level is not base.level else base.hosts,
        private=table.each("private", _addresses) if "private" in table else base.private,
        dns=table.each("dns", _server) if "dns" in table else base.dns,
        proxy=table.value("proxy", proxy_url, base.proxy),
        authorities=table.each("authorities", _absolute) if "authorities" in table else base.authorities,
    )


def _host(table: Table) -> HostPattern:
    if "host" not in table and table.sound("host"):
        table.complain(None, 'needs `host`, such as host = "api.example.com"')
    return table.value("host", lambda value: hosts.parse(string(value)), HostPattern(""))


def _path(text: str) -> Pattern:
    if not text.startswith("/") or "?" in text:
        raise ValueError(f"{text!r} must be a path that begins with a slash and has no query")
    return patterns.parse(text)


def _requests(table: Table) -> RequestRule:
    table.only("host", "methods", "paths")
    methods = table.each("methods", lambda text: one_of(_METHODS)(text.upper())) if "methods" in table else _METHODS
    host = _host(table)
    if host.ports == hosts.WEB_PORTS:  # a rule that narrows must not leave another port of that host wide open
        host = HostPattern(host.name, host.network, hosts.parse("*:*").ports)
    return RequestRule(host, frozenset(methods), table.each("paths", _path) if "paths" in table else (Pattern(()),))


def _word(value: object) -> str:
    if not re.fullmatch(r"[A-Za-z_][\w-]{0,99}", string(value), re.ASCII):
        raise ValueError("must be one word of letters, digits, `-` and `_`")
    return string(value)


def _format(value: object) -> str:
    if "{secret}" not in string(value) or not string(value).isprintable():
        raise ValueError("must be one line that holds {secret}")
    return string(value)


def _credential(table: Table) -> Credential:
    table.only("host", "file", "variable", "header", "format", "placeholder", "plain_http")
    host = _host(table)
    if host.name.startswith("*") or (host.network and host.network.num_addresses > 1):
        table.complain("host", "a credential is for one host. Name it without a star or a range.")
    if ("file" in table) == ("variable" in table) and table.sound("file", "variable"):
        table.complain(None, "needs either `file` or `variable`, to say where the secret is")
    return Credential(
        host=host,
        file=table.value("file", _absolute, None),
        variable=table.value("variable", _word, None),
        header=table.value("header", _word, "Authorization"),
        format=table.value("format", _format, "{secret}" if "header" in table else "Bearer {secret}"),
        placeholder=table.value("placeholder", _word, None),
        plain_http=table.value("plain_http", flag, False),
    )


def _published(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(?:(\d{1,5}):)?(\d{1,5})", text, re.ASCII)
    outer, inner = (int(match[1] or match[2]), int(match[2])) if match else (-1, 0)
    if not 0 < inner < 65536 or not (outer == 0 or 1024 <= outer < 65536):
        raise ValueError(f'{text!r} must be "PORT" or "HOST-PORT:PORT", with a host port from 1024, or 0 for any')
    return outer, inner


def reach(table: Table) -> tuple[Reach, tuple[str, ...]]:
    """What an intent's rule names itself, and the names in braces that stand in its `connect`."""
    named: list[HostPattern] = []
    sockets: list[bytes] = []
    braced: list[str] = []

    def sort(text: str) -> None:
        if match := re.fullmatch(r"\{([\w-]+)\}", text):
            braced.append(match[1])
        elif text.startswith(_UNIX):
            sockets.append(os.fsencode(_absolute(text.removeprefix(_UNIX))))
        else:
            named.append(hosts.parse(text))

    table.each("connect", sort)
    found = Reach(
        hosts=tuple(named),
        sockets=tuple(sockets),
        publish=table.each("publish", _published),
        requests=tuple(_requests(entry) for _, entry in table.tables("requests")),
        credentials=tuple(_credential(entry) for _, entry in table.tables("credentials")),
        max_sent=table.value("max_sent", lambda value: parse_size(value, least=1), None),
    )
    return found, tuple(braced)
