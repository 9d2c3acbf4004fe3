"""The APIs that an agent's own process may reach, and the keys that the relay adds there."""

import ipaddress
import urllib.parse
from collections.abc import Iterator, Mapping
from typing import Protocol

import msgspec

from intentcage.policy.hosts import HOST
from intentcage.policy.network import PLACEHOLDER
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.model_keys import KeyGiven

ANTHROPIC = "https://api.anthropic.com"
OPENAI = "https://api.openai.com/v1"
# Each variable with its header, in the order in which Claude Code prefers them.
ANTHROPICS_KEYS = {
    "ANTHROPIC_AUTH_TOKEN": "Authorization",
    "ANTHROPIC_API_KEY": "x-api-key",
    "CLAUDE_CODE_OAUTH_TOKEN": "Authorization",
}


class Login(Protocol):
    """What the relay adds to the agent's requests. It stays in this process, and one thread uses it."""

    @property
    def told(self) -> str:
        """For the user, as in "the key in OPENAI_API_KEY"."""

    @property
    def env(self) -> Mapping[str, str]:
        """The placeholders that the agent gets."""

    def given(self) -> KeyGiven:
        """For one request. May raise IntentcageError."""

    def rejected(self) -> None:
        """The API has answered 401."""


class Key(msgspec.Struct, frozen=True):
    variable: str  # in which the agent gets a placeholder
    value: str
    header: str = "Authorization"

    @property
    def told(self) -> str:
        return f"the key in {self.variable}"

    @property
    def env(self) -> Mapping[str, str]:
        return {self.variable: PLACEHOLDER}

    def given(self) -> KeyGiven:
        is_bearer = self.header.lower() == "authorization"
        return KeyGiven({self.header: f"Bearer {self.value}" if is_bearer else self.value}, [self.value])

    def rejected(self) -> None:
        """There is no other."""


class Api(msgspec.Struct, frozen=True):
    url: str
    key: Login | None = None
    headers: dict[str, str] = {}  # a gateway's own, which the relay adds too
    is_told: bool = True  # at the start. Not so a host that only serves another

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


def anthropic(environ: Mapping[str, str]) -> Api:
    return Api(environ.get("ANTHROPIC_BASE_URL") or ANTHROPIC, next(_keys(environ, ANTHROPICS_KEYS), None))


def openai(environ: Mapping[str, str]) -> Api:
    return Api(environ.get("OPENAI_BASE_URL") or OPENAI, bearer(environ, "OPENAI_API_KEY"))


def named(option: str, environ: Mapping[str, str]) -> Api:
    """From `--model-api URL[,VARIABLE[,HEADER]]`."""
    url, variable, header = [*option.split(",", 2), "", ""][:3]
    key = next(_keys(environ, {variable: header or "Authorization"}), None)
    if variable and not key:
        raise IntentcageError(f"--model-api names the variable {variable[:80]}, which is not set")
    return Api(url, key)
