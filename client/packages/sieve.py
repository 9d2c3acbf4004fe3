"""Decides which of a tool's settings go into a sandbox, and with what value. Every format asks it."""

import os
import re
from collections.abc import Collection, Iterable

from intentcage.client.packages.expansion import Expansion
from intentcage.client.packages.lookup import fits, folded
from intentcage.client.packages.trees import Path
from intentcage.protocol.logins import is_login, without_url_logins
from intentcage.protocol.tools import Settings, Tool

PLACEHOLDER = "intentcage-placeholder"

# Settings that name a place on the host, or a way to the network, mean nothing in a sandbox.
_OF_THE_HOST = r"""(?ix)
    (?:[\w.-]*(?:cache|store|state|data|tmp|logs|tool|install|bin)|global)[_-]?(?:dir|folder) | cache | tmp | home
    | (?:local_|global_)?prefix | \w*config(?:[_-]file)? | ca | \w*ca[_-]?(?:file\w*|info) | [\w-]*cert(?:file)?
    | keyfile | authenticate | no[_-]?proxy | \w*username
"""
_HARMLESS = r"true|false|\d{1,6}"
_WORD = r"[a-z]{1,12}(?:[_.-][a-z]{1,12}){0,2}"
_REGISTRY = r"(?i).*(?:registry|registryserver|url|channels?|_alias)|default|value|@[\w.-]+"
_RANDOM = r"(?<![A-Za-z0-9])(?=[A-Za-z]*+[0-9])(?=[0-9]*+[A-Za-z])[A-Za-z0-9]{20}"


def looks_random(text: str) -> bool:
    return re.search(_RANDOM, text) is not None


def _listed(patterns: Iterable[str], path: Path) -> bool:
    ways = [folded(".".join(path[:depth])) for depth in range(1, len(path) + 1)]
    return any(fits(folded(pattern), way) for pattern in patterns for way in ways)


class Sieve:
    def __init__(self, row: Tool, part: Settings, expansion: Expansion, secrets: Collection[str]) -> None:
        """With nothing in the part's `keep`, all is kept that is not left out. `secrets` are the row's logins."""
        self._row = row
        self._keep = part.keep
        self._by_whole_keys = part.of_the_rules  # a table may have more in it than a row's author knows of
        self._expansion = expansion
        self._secrets = secrets

    def wants(self, path: Path) -> bool:
        """By its key alone, and whether or not that is a login's."""
        if _listed(self._row.leave_out, path) or _listed(self._row.leave_out, path[-1:]):
            return False
        if self._by_whole_keys:
            return folded(".".join(path)) in map(folded, self._keep)
        return not self._keep or _listed(self._keep, path)

    def is_of_the_host(self, path: Path, text: str) -> bool:
        if text.startswith(("/", "~")) and _listed(self._row.places, path):
            return True
        return text != os.devnull and ".".join(path) not in self._keep and bool(re.fullmatch(_OF_THE_HOST, path[-1]))

    def knows(self, text: str) -> bool:
        return any(secret in text for secret in self._secrets)

    def filled(self, key: str, text: str) -> str | None:
        """A sandbox lacks the caller's variables, and some tools stop at one that is missing. Any may hold a secret."""
        if not self._expansion.applies(text):
            return text
        value = self._expansion.of(text)
        bare = value.strip().strip("\"'")
        is_registry = re.fullmatch(_REGISTRY, key) and re.fullmatch(r"(?:https?|file)://\S+", bare)
        if is_registry or re.fullmatch(_HARMLESS, bare) or self._expansion.names_only_the_home(text):
            return value
        default = self._expansion.defaults_of(text)
        is_a_choice = default and re.fullmatch(_WORD, bare) and re.fullmatch(_WORD, default.strip().strip("\"'"))
        return value if is_a_choice else default or None

    def value(self, path: Path, text: str, key: str = "") -> str | None:
        """None if it is left out. `key` is what tells of a login, if that is not the path's end."""
        key = key or path[-1]
        if not self.wants(path) or (filled := self.filled(key, text)) is None:
            return None
        plain = without_url_logins(filled)
        stand_ins = self._row.stand_ins
        if is_login(key, plain) or self.knows(plain):
            return PLACEHOLDER if stand_ins else None
        if stand_ins and (_listed(stand_ins, (key,)) or looks_random(plain)) and plain not in ("true", "false", ""):
            return PLACEHOLDER
        return None if self.is_of_the_host((*path[:-1], key), plain) else plain
