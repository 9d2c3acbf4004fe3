"""What is gathered from the package managers' settings, and the steps that all of them need."""

import base64
import contextlib
import functools
import json
import os
import re
import urllib.parse
from collections.abc import Iterator, Mapping
from typing import Any

from intentcage.client.packages import folder_index
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.logins import rewritten, without_logins, without_url_logins
from intentcage.protocol.messages import LARGEST_HOME_FILE, Downloads, Index

_SYSTEM_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")
# Settings that name a place on the host, or a way to the network, mean nothing in a sandbox.
_OF_THE_HOST = r"""
    (?:[\w.-]*(?:cache|store|state|data|tmp|logs|tool|install|bin)|global)[_-]?(?:dir|folder) | cache | tmp | home
    | (?:local_|global_)?prefix | \w*config(?:[_-]file)? | node[_-]gyp | user[_-]agent | npm[_-]version | init[_-]module
    | ca | \w*ca[_-]?(?:file\w*|info) | [\w-]*cert(?:file)? | keyfile | authenticate | no[_-]?proxy | \w*username
    | virtualenvs_path | wrap_output | ignore_path
"""


def text_of(path: str) -> str:
    """Empty if there is no such file."""
    with contextlib.suppress(OSError, ValueError):
        if os.path.isabs(path) and os.path.isfile(path):
            with open(path, encoding="utf-8-sig", errors="replace") as file:
                text = file.read(LARGEST_HOME_FILE + 1)
            if len(text) > LARGEST_HOME_FILE:
                raise IntentcageError(f"{path} has more than {LARGEST_HOME_FILE:,} characters, too many for settings")
            return text
    return ""


def toml_of(text: str) -> dict[str, Any]:
    """The tool itself says what is wrong with a file that we cannot read."""
    if text:
        import tomllib

        with contextlib.suppress(tomllib.TOMLDecodeError, RecursionError):
            return tomllib.loads(text)
    return {}


def tables(value: object) -> dict[str, dict[str, Any]]:
    """Those in a table."""
    return {key: each for key, each in value.items() if isinstance(each, dict)} if isinstance(value, dict) else {}


def basic(user: str, password: str) -> str:
    return "Basic " + base64.b64encode(os.fsencode(f"{user}:{password}")).decode()


def for_inside(text: str, *more: str) -> str:
    """`more` are further keys to leave out."""
    if not text:
        return ""
    keys = "|".join([_OF_THE_HOST, *more])
    left_out = re.compile(rf"(?ix)(?:p?npm_config_|pip_|uv_|poetry_|yarn_)?(?:{keys})")
    return rewritten(without_logins(text), lambda setting, line: None if left_out.fullmatch(setting.key) else line)


def _toml_value(value: object, left_out: tuple[str, ...]) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(_toml_pairs(value, left_out)) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(_toml_value(each, left_out) for each in value) + "]"
    return json.dumps(without_url_logins(value) if isinstance(value, str) else value, ensure_ascii=False, default=str)


def _toml_pairs(table: Mapping[str, object], left_out: tuple[str, ...], above: str = "") -> Iterator[str]:
    for key, value in table.items():
        name = above + json.dumps(key, ensure_ascii=False)
        if isinstance(value, dict):
            is_secret = "value" in value and not for_inside(f"{key}=x")  # cargo's long form of a variable
            yield from () if is_secret else _toml_pairs(value, left_out, name + ".")
        else:
            text = _toml_value(value, left_out)
            if for_inside(line := f"{key}={text}", *left_out) == line:
                yield f"{name} = {text}"


def toml_for_inside(text: str, *left_out: str) -> str:
    """A value may span lines, and a line hold several. What cannot be read stays so, and stops its tool inside too."""
    if not (settings := toml_of(text)) and re.search(r"(?m)^\s*[^\s#]", text):
        return "intentcage could not read these settings as TOML"
    return "\n".join(_toml_pairs(settings, left_out))


class Found:
    def __init__(self, environ: Mapping[str, str], workspace: str) -> None:
        self._workspace = workspace
        self.environ = environ
        self.home = environ.get("HOME") or os.path.expanduser("~")
        self.config_home = environ.get("XDG_CONFIG_HOME") or f"{self.home}/.config"
        self.cache_home = environ.get("XDG_CACHE_HOME") or f"{self.home}/.cache"
        self.data_home = environ.get("XDG_DATA_HOME") or f"{self.home}/.local/share"
        self.indexes: list[Index] = []
        self._authorities: dict[str, str] = {}  # by file
        self.home_files: dict[str, str] = {}
        self.env: dict[str, str] = {}
        self.trees: list[str] = []
        self.downloads: list[Downloads] = []

    @property
    def authorities(self) -> str:
        return "\n".join(dict.fromkeys(self._authorities.values()))

    def trust(self, path: str) -> None:
        """The system's are long, and the relay has them."""
        real = os.path.realpath(path) if path else ""
        if real and real not in self._authorities and real not in map(os.path.realpath, _SYSTEM_BUNDLES):
            self._authorities[real] = text_of(path)

    def has(self, program: str) -> bool:
        return any(os.path.exists(f"{folder}/{program}") for folder in self.environ.get("PATH", "").split(":"))

    def add_index(self, tool: str, url: object, authorization: str | None = None) -> None:
        """The login goes from the URL into `authorization`. An index that is a folder is shown, and needs no lease."""
        if not isinstance(url, str):
            return
        with contextlib.suppress(ValueError):
            parts = urllib.parse.urlsplit(url)
            if parts.scheme in ("", "file"):
                self.show(urllib.parse.unquote(parts.path))
            elif (
                parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and re.fullmatch("[!-~]+", url)
            ):
                if parts.username is not None:
                    authorization = basic(*map(urllib.parse.unquote, (parts.username, parts.password or "")))
                plain = parts._replace(netloc=parts.netloc.rpartition("@")[2], query="").geturl()
                self.indexes.append(Index(tool, plain, authorization))

    def add_index_with_netrc(self, tool: str, url: object, authorization: str | None = None) -> None:
        with contextlib.suppress(ValueError):
            if not authorization and isinstance(url, str) and url.startswith("http"):
                authorization = self._netrc.get(urllib.parse.urlsplit(url).hostname or "")
        self.add_index(tool, url, authorization)

    @functools.cached_property
    def _netrc(self) -> dict[str, str]:
        import netrc

        with contextlib.suppress(OSError, ValueError, netrc.NetrcParseError):
            logins = netrc.netrc(self.environ.get("NETRC") or f"{self.home}/.netrc").hosts
            return {host: basic(user, password) for host, (user, _, password) in logins.items()}
        return {}

    def show(self, path: str) -> None:
        if os.path.isabs(path) and os.path.exists(path):
            if (path := os.path.normpath(path)) not in self.trees:
                self.trees += [path, *folder_index.linked_from(path, self._workspace)]

    def add_file(self, name: str, text: str) -> None:
        if text:
            self.home_files[name] = self.home_files.get(name, "") + text.removesuffix("\n") + "\n"

    def carry(self, names: str, *left_out: str) -> None:
        """The variables whose names fit this expression."""
        for name, value in self.environ.items():
            if re.fullmatch(names, name) and (line := for_inside(f"{name}={value}".replace("\n", " "), *left_out)):
                self.env[name] = line.partition("=")[2]

    def add_downloads(self, name: str, folder: str, manifests: str, *, link: str = "", variable: str = "") -> bool:
        """The tool finds the folder by a `link` in the sandbox's home, or by a `variable`. Returns whether it can."""
        if not os.path.isabs(folder):
            return False
        self.downloads.append(
            Downloads(
                name, os.path.normpath("/" + folder.lstrip("/")), manifests.split(), link or None, variable or None
            )
        )
        return True
