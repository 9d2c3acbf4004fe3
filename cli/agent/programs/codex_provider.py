"""Finds the provider and the login that Codex would choose with no sandbox, and has it choose the same inside."""

import functools
import json
import math
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from intentcage.cli.agent import models, settings
from intentcage.cli.agent.logins import Helped, Subscription
from intentcage.cli.agent.models import Api, Key, Login
from intentcage.protocol.errors import IntentcageError

_SYSTEM = Path("/etc/codex")
_LOCAL_PORTS = {"ollama": "11434", "lmstudio": "1234"}
_LOGIN_HOSTS = Api("https://auth.openai.com", is_told=False), Api("https://chatgpt.com", is_told=False)
_BACKEND = "https://chatgpt.com/backend-api"
_KEYS = "experimental_bearer_token", "auth"
_SECRET = *_KEYS, "http_headers"
_VARIABLE = "INTENTCAGE_PROVIDER_KEY"
_WHO_IS_BILLED = {"OpenAI-Organization": "OPENAI_ORGANIZATION", "OpenAI-Project": "OPENAI_PROJECT"}
_UNATTENDED = "exec", "e", "review"
_SHORT = {"-c": "--config", "-p": "--profile"}
_WITH_VALUE = re.compile(
    r"-[cpmsCai]|--(?:config|profile|local-provider|model|sandbox|cd|add-dir|ask-for-approval|image|enable|disable)"
)


class Route(msgspec.Struct, frozen=True):
    apis: list[Api]
    overrides: dict[str, object] = {}  # of its config, by dotted key
    env: dict[str, str] = {}
    unfollowed: str | None = None


class CommandLine:
    def __init__(self, words: list[str]) -> None:
        self.words = words
        self._options = list(self._read())

    def _read(self) -> Iterator[tuple[str, str, int]]:
        """Each option with its value, and where the next begins. A word that is no option has the name ""."""
        for at, word in (rest := enumerate(self.words)):
            if word == "--":
                return
            if _WITH_VALUE.fullmatch(word):
                end, value = next(rest, (at, ""))
                yield _SHORT.get(word, word), value, end + 1
            elif word.startswith("--"):
                yield *word.partition("=")[::2], at + 1
            elif word.startswith("-"):
                yield _SHORT.get(word[:2], word[:2]), word[2:].removeprefix("="), at + 1
            else:
                yield "", word, at + 1

    def values(self, option: str) -> list[str]:
        return [value for name, value, _ in self._options if name == option]

    def overridden(self, overrides: Mapping[str, object]) -> list[str]:
        """The last `--config` for a key wins."""
        at = max((end for name, _, end in self._options if name == "--config"), default=0)
        ours = [f"--config={key}={_toml(value)}" for key, value in overrides.items()]
        return [*self.words[:at], *ours, *self.words[at:]]


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_toml(key)} = {_toml(each)}" for key, each in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False)


def _override(text: str) -> dict[str, Any]:
    """A value that is not TOML counts as a string."""
    path, _, value = (part.strip() for part in text.partition("="))
    try:
        layer = tomllib.loads(f"value = {value}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        layer = value.strip("\"'")
    for key in reversed(path.split(".", 16)):
        layer = {key: layer}
    return dict(layer)


def _config(folder: Path, line: CommandLine) -> dict[str, Any]:
    """Codex lets no project's config choose a provider."""
    own = ["config.toml", *(f"{name}.config.toml" for name in line.values("--profile")[-1:])]
    paths = [_SYSTEM / "config.toml", *(folder / name for name in own if not line.values("--ignore-user-config"))]
    layers = [settings.read(path, tomllib.loads)[1] for path in paths]
    layers += map(_override, line.values("--config"))
    return functools.reduce(
        settings.merged, [*layers, settings.read(_SYSTEM / "managed_config.toml", tomllib.loads)[1]]
    )


def without_keys(layer: dict[str, Any]) -> dict[str, Any]:
    """The relay adds those of the chosen provider."""
    providers = settings.table(layer, "model_providers")
    kept = {name: {k: v for k, v in settings.table(providers, name).items() if k not in _SECRET} for name in providers}
    return layer | {"model_providers": kept} if providers else layer


def _provider_name(config: Mapping[str, Any], line: CommandLine) -> str:
    if not line.values("--oss"):
        return str(config.get("model_provider", "openai"))
    if name := [config.get("oss_provider"), *line.values("--local-provider")][-1]:
        return str(name)
    raise IntentcageError("--oss names no provider. Add --local-provider ollama, or --local-provider lmstudio.")


def _changed(name: str, changes: dict[str, object]) -> dict[str, object]:
    if "." in name:  # a dotted key cannot spell it
        return {"model_providers": {name: changes}}
    return {f"model_providers.{name}.{key}": value for key, value in changes.items()}


class Chooser:
    """`folder` has the user's own settings, and `home` is the agent's inside."""

    def __init__(
        self,
        folder: Path,
        home: Path,
        line: CommandLine,
        environ: Mapping[str, str],
        subscribe: Callable[[], Subscription | None],
    ) -> None:
        self._folder = folder
        self._home = home
        self._line = line
        self._environ = environ
        self._subscribe = subscribe
        self._config = _config(folder, line)

    def route(self) -> Route:
        name, environ = _provider_name(self._config, self._line), self._environ
        if name in _LOCAL_PORTS:
            port = environ.get("CODEX_OSS_PORT", "").strip() or _LOCAL_PORTS[name]
            api = Api(environ.get("CODEX_OSS_BASE_URL", "").strip() or f"http://localhost:{port}/v1")
            return Route([api], env={"CODEX_OSS_BASE_URL": api.inside})
        if name == "openai":
            return self._to_openai()
        if name.startswith("amazon-bedrock"):
            return Route([], unfollowed="Codex is set to use Amazon Bedrock, which is not followed")
        provider = settings.table(self._config, "model_providers", name)
        return self._to_own(name, provider) if provider else Route([])  # Codex itself says that there is none

    def _login(self) -> tuple[Key | Subscription | None, bool]:
        """With what Codex pays OpenAI, and whether the user has a login. A subscription may store a key too."""
        config, environ = self._config, self._environ
        is_forced = config.get("forced_login_method") == "chatgpt"
        is_unattended = next(iter(self._line.values("")), "") in _UNATTENDED
        if (key := models.bearer(environ, "CODEX_API_KEY")) and is_unattended and not is_forced:
            return key, True
        if config.get("cli_auth_credentials_store") in ("keyring", "auto"):  # we cannot tell which kind lies there
            return None, True
        if stored := settings.read(self._folder / "auth.json", json.loads)[1]:
            is_key = str(stored.get("auth_mode") or "apikey").lower() == "apikey" and not is_forced
            key = models.bearer(stored, "OPENAI_API_KEY") if is_key else None
            return (key and replace(key, source=f"the key in {self._folder}/auth.json")) or self._subscribe(), True
        if is_forced or (self._home / ".codex/auth.json").exists():
            return None, True
        return models.bearer(environ, "CODEX_API_KEY", "OPENAI_API_KEY"), False

    def _of_subscription(self, subscription: Subscription, url: object) -> list[Api]:
        backend = str(self._config.get("chatgpt_base_url") or _BACKEND).rstrip("/")
        return subscription.apis(
            str(url or f"{backend}/codex"), *(f"{backend}/{each}" for each in ("codex", "wham", "ps"))
        )

    def _to_openai(self) -> Route:
        key, has_login = self._login()
        # Codex itself ignores this variable, so it must not lead a login elsewhere.
        url = self._config.get("openai_base_url") or (None if has_login else self._environ.get("OPENAI_BASE_URL"))
        api = Api(str(url or models.OPENAI), key)
        if not isinstance(key, Key):
            apis = self._of_subscription(key, url) if key else [api, *_LOGIN_HOSTS]
            return Route(apis, {"openai_base_url": api.inside} if url else {})
        # The built-in provider would take a key from its file alone.
        same = {"name": "OpenAI", "base_url": api.inside, "env_key": key.variable, "supports_websockets": True}
        env = {name: self._environ[name] for name in _WHO_IS_BILLED.values() if name in self._environ}
        ours = {
            "model_provider": "intentcage",
            "model_providers.intentcage": same | {"env_http_headers": _WHO_IS_BILLED},
        }
        return Route([api], dict(ours), env)

    def _to_own(self, name: str, provider: Mapping[str, Any]) -> Route:
        key: Login | None = models.bearer(self._environ, str(provider.get("env_key")))
        if token := provider.get("experimental_bearer_token"):
            key = key or Key(_VARIABLE, str(token), source="the token in your config")
        if command := (auth := settings.table(provider, "auth")).get("command"):
            lasts = auth.get("refresh_interval_ms", 300_000)
            argv = [str(each) for each in (command, *(auth.get("args") or ()))]
            seconds = lasts / 1000 if isinstance(lasts, int) and lasts else math.inf
            key = Helped("provider's command", argv, seconds, _VARIABLE, ["Authorization"])
        if uses_login := provider.get("requires_openai_auth") and not provider.keys() & {"env_key", *_KEYS}:
            key = self._login()[0]
        headers = {header: str(value) for header, value in settings.table(provider, "http_headers").items()}
        named = settings.table(provider, "env_http_headers").items()
        headers |= {header: value for header, variable in named if (value := self._environ.get(str(variable)))}
        api = Api(str(provider.get("base_url", models.OPENAI)), key, headers)
        changes: dict[str, object] = {"base_url": api.inside} if api.inside != api.url else {}
        if isinstance(key, Subscription):
            first, *rest = self._of_subscription(key, provider.get("base_url"))
            return Route([replace(first, headers=headers), *rest], _changed(name, changes))
        if key:
            changes |= {"env_key": next(iter(key.env)), "requires_openai_auth": False}
        return Route([api, *(_LOGIN_HOSTS if uses_login and not key else ())], _changed(name, changes))
