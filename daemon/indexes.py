"""The caller's package indexes: what `{indexes}` may reach, the tokens for the relay, and the settings for inside."""

import base64
import contextlib
import re
import urllib.parse
from collections.abc import Iterable, Iterator

from intentcage.daemon.files.findings import HomeFile
from intentcage.policy import hosts, public_indexes
from intentcage.policy.hosts import HostPattern
from intentcage.protocol import path_tokens, tools
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.messages import Index
from intentcage.relay.orders import Secret


def _pattern(parts: urllib.parse.SplitResult) -> HostPattern:
    host = parts.hostname or ""
    port = parts.port or (443 if parts.scheme == "https" else 80)
    address = hosts.as_address(host)
    if host == hosts.LOCALHOST or (address and address.is_loopback):
        return HostPattern(hosts.LOCALHOST, None, ((port, port),))
    if "*" in host or parts.scheme not in ("http", "https") or parts.username is not None:
        raise ValueError
    return hosts.parse(hosts.join(host, port))


def of_an_image(urls: Iterable[str]) -> tuple[HostPattern, ...]:
    """Whoever made the image chose them, so none is the host's own."""
    found = []
    for url in urls:
        with contextlib.suppress(ValueError):
            found.append(_pattern(urllib.parse.urlsplit(url)))
    return tuple(dict.fromkeys(each for each in found if each.name not in (hosts.LOCALHOST, hosts.HOST)))


def hidden(authorization: bytes) -> tuple[bytes, ...]:
    """What of a header's value must not come back in a response."""
    scheme, _, token = authorization.partition(b" ")
    found = [token]
    if scheme == b"Basic":
        with contextlib.suppress(ValueError):
            user, _, password = base64.b64decode(token).partition(b":")
            found.append(password or user)
    return tuple(each for each in found if len(each) >= 8)  # a shorter one would turn up in packages by chance


def _in_the_path(index: Index, host: HostPattern, *, is_plain: bool) -> Iterator[Secret]:
    """Also where the URL has the token itself, since the system's settings are shown with its stand-in."""
    path = urllib.parse.urlsplit(path_tokens.hidden(index.url)).path.encode()
    for token in index.path_tokens or ():
        real, shown = token.encode(), path_tokens.stand_in(token).encode()
        before, there, _ = path.partition(b"/" + shown)
        if there:
            yield Secret(host, b"", real, (real,), is_plain, before + there, stand_in=shown)


def trusting(folder: bytes, bundle: bytes) -> tuple[dict[bytes, bytes], dict[str, str]]:
    """Files for `folder`, and variables, by which the built-in rows' tools trust a bundle of authorities."""
    files = {}
    env = {}
    for name, row in tools.built_in().items():
        for variable, text in map(tools.file_and_line, row.trusts):
            path = b"%s/%s.conf" % (folder, name.encode()) if text else bundle
            env[variable] = path.decode()
            if text:
                files[path] = text.encode().replace(b"<bundle>", bundle) + b"\n"
    return files, env


def _has_role(name: str, rule: tools.IndexRule, role: str) -> bool:
    if rule.role.endswith("<name>"):
        return role.startswith(rule.role.removesuffix("<name>"))
    return role == (name if rule.mirror else rule.role) != tools.OTHER


class Indexes:
    """`rows` are by default the built-in ones."""

    def __init__(self, given: list[Index], rows: tools.Tools | None = None) -> None:
        self._rows = rows = tools.built_in() if rows is None else rows
        self.secrets: list[Secret] = []
        self.env: dict[str, str] = {}
        self.home_contents: list[HomeFile] = []
        asked = {index.tool for index in given if not index.url and index.tool in rows}
        named = [index for index in given if index.url or index.tool not in asked]
        for name, row in rows.items():
            if not row.programs or name in asked:
                self.env |= dict(each.split("=", 1) for each in row.sets)
                for line in row.adds:
                    self._add_line(line)
        configured = [(self._add(index), urllib.parse.urlsplit(index.url).path) for index in named]
        public = public_indexes.in_use(rows, asked, {index.tool for index in named}, [host for host, _ in configured])
        self.patterns = tuple(dict.fromkeys(host for host, _ in (*configured, *public)))
        self.paths = public_indexes.paths(rows, public, configured)

    def _add_line(self, text: str) -> None:
        file, line = tools.file_and_line(text)
        self.home_contents.append(HomeFile(file.encode(), line.encode() + b"\n"))

    def _add_word(self, variable: str, word: str) -> None:
        self.env[variable] = f"{self.env.get(variable, '')} {word}".strip()

    def _add(self, index: Index) -> HostPattern:
        rules = [
            rule for name, row in self._rows.items() for rule in row.index.values() if _has_role(name, rule, index.tool)
        ]
        try:
            parts = urllib.parse.urlsplit(index.url)
            if not re.fullmatch(r"[!-~]{1,2048}", index.url):
                raise ValueError
            if not re.fullmatch(r"[ -~]{0,16384}", index.authorization or ""):
                raise ValueError
            if not all(re.fullmatch(path_tokens.TOKEN, token) for token in index.path_tokens or ()):
                raise ValueError
            if not re.fullmatch(r"@?[\w.-]+", index.tool) or not (rules or index.tool in (*self._rows, tools.OTHER)):
                raise ValueError
            pattern = _pattern(parts)
        except ValueError:
            raise IntentcageError(f"an index for {index.tool[:40]!r} is not an http or https URL of one host") from None
        value = (index.authorization or "").encode()
        is_plain = parts.scheme == "http"
        self.secrets.append(Secret(pattern, b"Authorization", value, hidden(value), is_plain, parts.path.encode()))
        self.secrets += _in_the_path(index, pattern, is_plain=is_plain)
        for rule in rules:
            if rule.variable:
                self._add_word(rule.variable, index.url)
            if rule.plain_http and is_plain:
                self._add_word(rule.plain_http, parts.netloc)
            if rule.line:
                self._add_line(rule.line.replace("<role>", index.tool).replace("<url>", index.url))
        return pattern
