"""The APIs that an agent's own process may reach, and the keys that the relay adds there."""

import contextlib
import ipaddress
import re
import urllib.parse
from collections.abc import Iterator, Mapping
from typing import Protocol

import msgspec

from intentcage.daemon.network_settings import certificates
from intentcage.policy.hosts import HOST
from intentcage.policy.network import PLACEHOLDER
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.model_keys import KeyGiven, KeyWanted

OPENAI = "https://api.openai.com/v1"

_PROXY = re.compile("(?i)(?:https?|all|no)_proxy")
_AUTHORITIES = "SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "CODEX_CA_CERTIFICATE", "REQUESTS_CA_BUNDLE"
_LARGEST_AUTHORITIES = 2**19


class Reaching:
    """The user's own proxies and authorities. They hold for the model under a daemon that is set up, too."""

    def __init__(self) -> None:
        self.proxies: dict[str, str] = {}
        self._files: dict[str, None] = {}

    def follow(self, variables: Mapping[str, str]) -> None:
        self.proxies |= {name: value for name, value in variables.items() if _PROXY.fullmatch(name)}
        self._files |= dict.fromkeys(filter(None, map(variables.get, _AUTHORITIES)))

    def trusted(self) -> str:
        found = []
        for path in self._files:
            with contextlib.suppress(OSError), open(path, encoding="latin-1") as file:  # as the agents themselves do
                found.append(certificates(file.read(_LARGEST_AUTHORITIES)))
        return "".join(dict.fromkeys(found))


class Login(Protocol):
    """What the relay adds to the agent's requests. It stays in this process, and one thread uses it."""

    @property
    def told(self) -> str:
        """For the user, as in "the key in OPENAI_API_KEY"."""

    @property
    def env(self) -> Mapping[str, str]:
        """The placeholders that the agent gets."""

    def given(self, wanted: KeyWanted) -> KeyGiven:
        """For one request. May raise IntentcageError."""

    def rejected(self) -> None:
        """The API has answered 401."""


class Key(msgspec.Struct, frozen=True):
    variable: str  # in which the agent gets a placeholder
    value: str
    header: str = "Authorization"
    source: str = ""  # for the user, if it is not that variable

    @property
    def told(self) -> str:
        return self.source or f"the key in {self.variable}"

    @property
    def env(self) -> Mapping[str, str]:
        return {self.variable: PLACEHOLDER} if self.variable else {}

    def given(self, wanted: KeyWanted) -> KeyGiven:
        is_bearer = self.header.lower() == "authorization"
        return KeyGiven({self.header: f"Bearer {self.value}" if is_bearer else self.value}, [self.value])

    def rejected(self) -> None:
        """There is no other."""


class Api(msgspec.Struct, frozen=True):
    url: str
    key: Login | None = None
    headers: dict[str, str] = {}  # a gateway's own, which the relay adds too
    is_told: bool = True  # at the start. Not so a host that only serves another
    is_narrow: bool = False  # it stands for its own path alone, and not for the rest of its host

    def _parts(self) -> tuple[urllib.parse.SplitResult, str, int]:
        try:
            url = urllib.parse.urlsplit(self.url)
            port = url.port or {"http": 80, "https": 443}[url.scheme]
            if not url.hostname or url.username is not None:
                raise ValueError
        except (ValueError, KeyError):
            raise IntentcageError(
                "a model's URL begins with http:// or https://, and has a host and no login"
            ) from None
        try:
            is_own = ipaddress.ip_address(url.hostname).is_loopback
        except ValueError:
            is_own = url.hostname == "localhost"
        return url, HOST if is_own else f"[{url.hostname}]" if ":" in url.hostname else url.hostname, port

    @property
    def host(self) -> str:
        """As the rules spell it."""
        return "{}:{}".format(*self._parts()[1:])

    @property
    def path(self) -> str:
        return self._parts()[0].path.rstrip("/")

    @property
    def told(self) -> str:
        url = self._parts()[0]
        return f"{url.scheme}://{url.netloc}{self.path} with {self.key.told if self.key else 'no key'}"

    @property
    def inside(self) -> str:
        """Its URL for the agent, whose loopback is not the host's."""
        url, host, _ = self._parts()
        return url._replace(netloc=self.host).geturl() if host == HOST else self.url


def _keys(environ: Mapping[str, str], headers: Mapping[str, str]) -> Iterator[Key]:
    return (
        Key(name, environ[name].strip(), header) for name, header in headers.items() if environ.get(name, "").strip()
    )


def bearer(variables: Mapping[str, object], *names: str) -> Key | None:
    """The first of these that is set."""
    texts = {name: value for name, value in variables.items() if isinstance(value, str)}
    return next(_keys(texts, dict.fromkeys(names, "Authorization")), None)


def named(option: str, environ: Mapping[str, str]) -> Api:
    """From `--model-api URL[,VARIABLE[,HEADER]]`."""
    url, variable, header = [*option.split(",", 2), "", ""][:3]
    key = next(_keys(environ, {variable: header or "Authorization"}), None)
    if variable and not key:
        raise IntentcageError(f"--model-api names the variable {variable[:80]}, which is not set")
    return Api(url, key)
