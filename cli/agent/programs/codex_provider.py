"""Finds the provider and the login that Codex would choose with no sandbox, and has it choose the same inside."""

import functools
import json
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from intentcage.cli.agent import models, settings
from intentcage.cli.agent.models import Api, Key
from intentcage.protocol.errors import IntentcageError

_SYSTEM = Path("/etc/codex")
_LOCAL_PORTS = {"ollama": "11434", "lmstudio": "1234"}
_LOGIN_HOSTS = Api("https://auth.openai.com"), Api("https://chatgpt.com")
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


def _merged(lower: dict[str, Any], upper: dict[str, Any]) -> dict[str, Any]:
    return lower | {
        key: _merged(settings.table(lower, key), value) if isinstance(value, dict) else value
        for key, value in upper.items()
    }


def _config(folder: Path, line: CommandLine) -> dict[str, Any]:
    """Codex lets no project's config choose a provider."""
    own = ["config.toml", *(f"{name}.config.toml" for name in line.values("--profile")[-1:])]
    paths = [_SYSTEM / "config.toml", *(folder / name for name in own if not line.values("--ignore-user-config"))]
    layers = [settings.read(path, tomllib.loads)[1] for path in paths]
    layers += map(_override, line.values("--config"))
    return functools.reduce(_merged, [*layers, settings.read(_SYSTEM / "managed_config.toml", tomllib.loads)[1]])


def _dotenv(text: str) -> dict[str, str]:
    """Codex puts these over its environment, except its own."""
    lines = re.findall(r"""(?m)^[ \t]*(?:export +)?(?!CODEX_)(\w+) *= *(?:"(.*?)"|'(.*?)'|(\S*))""", text)
    return {name: "".join(spellings) for name, *spellings in lines}


def _login(
    folder: Path, home: Path, config: Mapping[str, Any], line: CommandLine, environ: Mapping[str, str]
) -> tuple[Key | None, bool]:
    """The key with which Codex pays OpenAI, and whether the user has a login. A subscription may store a key too."""
    if config.get("forced_login_method") == "chatgpt":
        return None, True
    if (key := models.bearer(environ, "CODEX_API_KEY")) and next(iter(line.values("")), "") in _UNATTENDED:
        return key, True
    if config.get("cli_auth_credentials_store") in ("keyring", "auto"):  # we cannot tell which kind lies there
        return None, True
    if stored := settings.read(folder / "auth.json", json.loads)[1]:
        is_key = str(stored.get("auth_mode") or "apikey").lower() == "apikey"
        return models.bearer(stored, "OPENAI_API_KEY") if is_key else None, True
    if (home / ".codex/auth.json").exists():
        return None, True
    return models.bearer(environ, "CODEX_API_KEY", "OPENAI_API_KEY"), False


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


def _to_openai(api: Api, environ: Mapping[str, str]) -> Route:
    if not isinstance(api.key, Key):
        return Route([api, *_LOGIN_HOSTS], {} if api.url == models.OPENAI else {"openai_base_url": api.inside})
    # The relay passes no WebSocket on where it adds a key, and the built-in provider would try one for seconds.
    same = {"name": "OpenAI", "base_url": api.inside, "env_key": api.key.variable, "env_http_headers": _WHO_IS_BILLED}
    env = {name: environ[name] for name in _WHO_IS_BILLED.values() if name in environ}
    return Route([api], {"model_provider": "intentcage", "model_providers.intentcage": same}, env)


def route(folder: Path, home: Path, line: CommandLine, environ: Mapping[str, str]) -> Route:
    """`folder` has the user's own settings, and `home` is the agent's inside."""
    environ = {**environ, **settings.read(folder / ".env", _dotenv)[1]}
    config = _config(folder, line)
    name = _provider_name(config, line)
    if name in _LOCAL_PORTS:
        port = environ.get("CODEX_OSS_PORT", "").strip() or _LOCAL_PORTS[name]
        api = Api(environ.get("CODEX_OSS_BASE_URL", "").strip() or f"http://localhost:{port}/v1")
        return Route([api], env={"CODEX_OSS_BASE_URL": api.inside})
    if name == "openai":
        key, has_login = _login(folder, home, config, line, environ)
        # Codex itself ignores this variable, so it must not lead a login elsewhere.
        url = config.get("openai_base_url") or (None if has_login else environ.get("OPENAI_BASE_URL"))
        return _to_openai(Api(str(url or models.OPENAI), key), environ)
    provider = settings.table(config, "model_providers", name)
    if not provider or name.startswith("amazon-bedrock"):
        return Route([])
    key = models.bearer(environ, str(provider.get("env_key")))
    has_its_own = provider.keys() & {"env_key", "experimental_bearer_token", "auth"}
    if uses_login := provider.get("requires_openai_auth") and not has_its_own:
        key = _login(folder, home, config, line, environ)[0]
    api = Api(str(provider.get("base_url", models.OPENAI)), key)
    changes: dict[str, object] = {"base_url": api.inside} if api.inside != api.url else {}
    if key:
        changes |= {"env_key": key.variable, "requires_openai_auth": False, "supports_websockets": False}
    return Route([api, *(_LOGIN_HOSTS if uses_login and not key else ())], _changed(name, changes))
