"""Reads which package indexes the caller's own pip and npm use. A project's settings are never read: an agent may
have written them."""

import base64
import configparser
import contextlib
import netrc
import os
import re
import urllib.parse
from collections.abc import Mapping

from intentcage.protocol.messages import MOST_INDEXES, Index

_LARGEST_FILE = 1 << 20


def _text(path: str) -> str:
    with contextlib.suppress(OSError, ValueError):
        if os.path.isabs(path) and os.path.isfile(path):
            with open(path, encoding="utf-8-sig", errors="replace") as file:
                return file.read(_LARGEST_FILE)
    return ""


def _basic(login: bytes) -> str:
    return "Basic " + base64.b64encode(login).decode()


def _index(tool: str, url: str, authorization: str | None = None) -> list[Index]:
    """The login goes from the URL into `authorization`. What is no web URL, such as a folder, needs no lease."""
    with contextlib.suppress(ValueError):
        parts = urllib.parse.urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and re.fullmatch(r"[!-~]+", url):
            if parts.username is not None:
                authorization = _basic(urllib.parse.unquote_to_bytes(f"{parts.username}:{parts.password or ''}"))
            return [
                Index(tool, parts._replace(netloc=parts.netloc.rpartition("@")[2], query="").geturl(), authorization)
            ]
    return []


def _pip(environ: Mapping[str, str], home: str) -> tuple[list[Index], str]:
    folders = [
        *environ.get("XDG_CONFIG_DIRS", "/etc/xdg").split(":"),
        environ.get("XDG_CONFIG_HOME") or f"{home}/.config",
    ]
    paths = [
        *(f"{folder}/pip/pip.conf" for folder in folders[:-1]),
        "/etc/pip.conf",
        f"{home}/.pip/pip.conf",
        f"{folders[-1]}/pip/pip.conf",
    ]
    named = environ.get("PIP_CONFIG_FILE", "")
    parser = configparser.RawConfigParser(strict=False)
    for path in [] if named == os.devnull else [*paths, named]:
        with contextlib.suppress(configparser.Error):
            parser.read_string(_text(path))
    settings = {
        key.replace("_", "-"): value
        for section in ("global", "install")
        if section in parser
        for key, value in parser[section].items()
    }
    settings |= {key[4:].lower().replace("_", "-"): value for key, value in environ.items() if key.startswith("PIP_")}
    found = _index("pip", settings.get("index-url", "").strip())
    found += [index for url in settings.get("extra-index-url", "").split() for index in _index("pip-extra", url)]
    with contextlib.suppress(OSError, ValueError, netrc.NetrcParseError):
        logins = netrc.netrc(environ.get("NETRC") or f"{home}/.netrc").hosts if found else {}
        for position, index in enumerate(found):
            if not index.authorization and (login := logins.get(urllib.parse.urlsplit(index.url).hostname or "")):
                found[position] = Index(index.tool, index.url, _basic(f"{login[0]}:{login[2]}".encode()))
    return found, _text(settings.get("cert", "")) if found else ""


def _npm_login(settings: Mapping[str, str], url: str) -> str | None:
    """npm keys a login by the registry's URL less its scheme, and takes the longest that fits."""
    place = "//" + url.partition("//")[2].rstrip("/") + "/"
    for key in sorted({key.rpartition(":")[0] for key in settings if key.startswith("//")}, key=len, reverse=True):
        if place.startswith(key.rstrip("/") + "/"):
            if token := settings.get(f"{key}:_authToken"):
                return f"Bearer {token}"
            if token := settings.get(f"{key}:_auth"):
                return f"Basic {token}"
            with contextlib.suppress(KeyError, ValueError):
                return _basic(
                    settings[f"{key}:username"].encode() + b":" + base64.b64decode(settings[f"{key}:_password"])
                )
    return None


def _npm(environ: Mapping[str, str], home: str) -> tuple[list[Index], str]:
    given = {key[11:].lower(): value for key, value in environ.items() if key.lower().startswith("npm_config_")}
    paths = ("/etc/npmrc", "/usr/etc/npmrc", "/usr/local/etc/npmrc", given.get("userconfig") or f"{home}/.npmrc")
    settings = {}
    for key, line in re.findall(r"(?m)^[ \t]*([^\s;#=]+)[ \t]*=[ \t]*(.*?)\s*$", "\n".join(map(_text, paths))):
        value = line[1:].partition(line[0])[0] if line[:1] in ('"', "'") else re.split(r"[;#]", line)[0].strip()
        settings[key] = re.sub(r"\$\{(\w+)\}", lambda match: environ.get(match[1], ""), value)
    settings |= given
    registries = {
        key.partition(":")[0] if ":" in key else "npm": url
        for key, url in settings.items()
        if re.fullmatch(r"(@[\w.-]+:)?registry", key)
    }
    if "npm" not in registries and _npm_login(settings, default := "https://registry.npmjs.org/"):
        registries["npm"] = default
    found = [index for tool, url in registries.items() for index in _index(tool, url, _npm_login(settings, url))]
    return found, _text(settings.get("cafile", "")) if found else ""


def configured(environ: Mapping[str, str]) -> tuple[list[Index], str]:
    """The indexes, and the certificate authorities that are configured for them."""
    home = environ.get("HOME") or os.path.expanduser("~")
    (pip, pip_authorities), (npm, npm_authorities) = _pip(environ, home), _npm(environ, home)
    return (pip + npm)[:MOST_INDEXES], pip_authorities + npm_authorities
