"""Finds the indexes that a row's settings name, each with its login."""

import base64
import contextlib
import functools
import itertools
import os
import re
import urllib.parse
from collections.abc import Iterator, Sequence

from intentcage.client.packages.found import Found
from intentcage.client.packages.lookup import Bound, Lookup, shouted
from intentcage.client.packages.sieve import PLACEHOLDER
from intentcage.protocol import path_tokens
from intentcage.protocol.logins import without_url_logins
from intentcage.protocol.messages import MOST_PATH_TOKENS, Index
from intentcage.protocol.tools import IndexRule, Tool, file_and_line

# A login for one of these is for the user's repositories, and does not make it an index.
_FORGES = ("github.com", "api.github.com", "raw.githubusercontent.com", "gitlab.com", "bitbucket.org", "codeberg.org")
_SHORTEST_SECRET = 8  # a shorter one would turn up in other settings by chance
_START_OF_A_LOCK = 1 << 16


class Logins:
    """What was learnt of a row's logins on the way."""

    def __init__(self) -> None:
        self.secrets: set[str] = set()
        self.in_a_url = False
        self.in_a_path = False


def _basic(both: str) -> str:
    return "Basic " + base64.b64encode(os.fsencode(both)).decode()


def _places(parts: urllib.parse.SplitResult) -> list[str]:
    """The longest first."""
    names = [parts.netloc, *filter(None, parts.path.split("/"))]
    return ["/".join(names[:depth]) for depth in range(len(names), 0, -1)]


class _Search:
    def __init__(self, found: Found, name: str, row: Tool, lookup: Lookup, inherited: Sequence[str]) -> None:
        self._found = found
        self._name = name
        self._row = row
        self._lookup = lookup
        self._inherited = inherited
        self.logins = Logins()

    @functools.cached_property
    def _netrc(self) -> dict[str, str]:
        import netrc

        with contextlib.suppress(OSError, ValueError, netrc.NetrcParseError):
            logins = netrc.netrc(self._found.environ.get("NETRC") or f"{self._found.home}/.netrc").hosts
            return {host: f"{user}:{password}" for host, (user, _, password) in logins.items()}
        return {}

    def _header(self, template: str, bound: Bound) -> str | None:
        is_basic = template == "netrc" or template.startswith("Basic(")
        if template == "netrc":
            value = self._netrc.get(bound["host"])
        else:
            value = next(iter(self._lookup.values(template[6:-1] if is_basic else template, bound)), None)
        if not value or value.partition(":")[2].startswith("{"):  # a password in braces is encrypted
            return None
        self._note(value.partition(":")[2] if is_basic else value.rpartition(" ")[2])
        return _basic(value) if is_basic and ":" in value else f"Basic {value}" if is_basic else value

    def _note(self, secret: str) -> None:
        if len(secret) >= _SHORTEST_SECRET:
            self.logins.secrets.add(secret)

    def _login(self, rule: IndexRule, parts: urllib.parse.SplitResult, bound: Bound) -> str | None:
        """Among neighbours that have <place>, the longest place counts."""
        bound = {**bound, "scheme": parts.scheme, "host": parts.hostname or ""}
        templates = (*rule.logins, *self._row.logins, *self._inherited)
        for by_place, group in itertools.groupby(templates, lambda template: "<place>" in template):
            for place, template in itertools.product(_places(parts) if by_place else [""], list(group)):
                if header := self._header(template, {**bound, "place": place}):
                    return header
        return None

    def _urls(self, rule: IndexRule) -> Iterator[tuple[str, Bound]]:
        lookup = self._lookup
        for template in rule.urls:
            for bound in lookup.bindings("|".join(rule.each) or template):
                if lookup.holds(rule.unless, bound) or (rule.when and not lookup.holds(rule.when, bound)):
                    continue
                for value in lookup.values(template, bound):
                    if not rule.pattern:
                        yield value.strip(), bound
                    for match in re.finditer(rule.pattern, value) if rule.pattern else ():
                        groups = match.groupdict()
                        yield groups.get("url") or match[0], {"name": groups["name"]} if groups.get("name") else bound

    def _is_known(self, parts: urllib.parse.SplitResult) -> bool:
        """For a place that only a login names."""
        place = f"//{parts.netloc}{parts.path}".rstrip("/") + "/"
        hosts = (*_FORGES, *self._found.public_hosts)
        return parts.hostname in hosts or "*" in place or any(place in each.url + "/" for each in self._found.indexes)

    def _add(self, rule: IndexRule, url: str, bound: Bound) -> bool:
        """Returns whether it is an index. One that is a folder is shown, and needs no lease."""
        parts = urllib.parse.urlsplit(url)
        if parts.scheme in ("", "file"):
            if not rule.of_the_rules:
                self._found.show_index(urllib.parse.unquote(parts.path))
            return True
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            return False
        plain = urllib.parse.urlsplit(without_url_logins(parts._replace(query="").geturl()))
        if not re.fullmatch("[!-~]+", url) or re.search("[*${}]", plain.netloc):
            return False
        if rule.each and self._is_known(plain):
            return False
        self.logins.in_a_url |= without_url_logins(url) != url
        if parts.username is not None:
            user, password = map(urllib.parse.unquote, (parts.username, parts.password or ""))
            self._note(password)
            login: str | None = _basic(f"{user}:{password}")
        elif not (login := self._login(rule, plain, bound)) and (rule.needs_login or rule.each):
            return False
        name = bound.get("name", "")
        is_mirror = rule.mirror or any(self._lookup.holds(each, bound) for each in rule.mirror_if)
        tokens = path_tokens.found_in(url)[:MOST_PATH_TOKENS] or None
        self.logins.in_a_path |= bool(tokens)
        index = Index(self._name if is_mirror else rule.role.replace("<name>", name), plain.geturl(), login, tokens)
        if re.fullmatch(r"@?[\w.-]+", index.tool):
            self._found.add_index(index)
        if login and rule.placeholder:
            self._found.env[shouted(rule.placeholder.replace("<name>", name))] = PLACEHOLDER
        return True

    def follow(self, rule: IndexRule) -> None:
        told = []
        for url, bound in self._urls(rule):
            if rule.bare_hosts and "://" not in url and "." in url.partition("/")[0]:
                url = f"https://{url}"
            with contextlib.suppress(ValueError):
                if self._add(rule, url, bound):
                    told.append(without_url_logins(url.partition("?")[0]))
        if told and rule.variable:
            self._found.env[rule.variable] = " ".join(told)


def _is_locked_to_the_public_index(workspace: str, row: Tool) -> bool:
    with contextlib.suppress(OSError):
        if os.path.isfile(path := f"{workspace}/{row.locks[0]}"):
            with open(path, "rb") as file:
                return f'"https://{row.public[0]}/'.encode() in file.read(_START_OF_A_LOCK)
    return False


def _take_the_others(found: Found, name: str, row: Tool) -> None:
    """With no mirror of its own it takes that of the row which it follows, unless that would rewrite the lock file."""
    if any(index.tool == name and index.url for index in found.indexes):
        return
    theirs = [index.url for index in found.indexes if index.tool == row.follows and index.url]
    if _is_locked_to_the_public_index(found.workspace, row):
        found.indexes.append(Index(name, ""))
    elif theirs:
        for file, line in (file_and_line(rule.line) for rule in row.index.values() if rule.line):
            found.add_file(file, line.replace("<url>", theirs[0].replace('"', "%22").replace("\\", "%5C")))


def find(found: Found, name: str, row: Tool, lookup: Lookup, inherited: Sequence[str]) -> Logins:
    """`inherited` are the logins of the row that this one reads."""
    found.public_hosts.update(each.partition("/")[0] for each in (*row.public, *row.always))
    search = _Search(found, name, row, lookup, inherited)
    for rule in row.index.values():
        search.follow(rule)
    if row.follows:
        _take_the_others(found, name, row)
    return search.logins
