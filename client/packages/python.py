"""pip, uv and poetry."""

import contextlib
import io
import json
import os
import re

from intentcage.client.packages.found import Found, basic, for_inside, tables, text_of, toml_for_inside, toml_of
from intentcage.protocol.logins import without_url_logins
from intentcage.protocol.messages import Index

_MANIFESTS = "pyproject.toml requirements.txt setup.py"
_PIPS_PLACES = ("target", "user", "log")
_PUBLIC_IN_LOCK = b'registry = "https://pypi.org/simple"'


def _pip_files(found: Found) -> tuple[list[str], list[str]]:
    """The texts of the system's, and of the user's."""
    named = found.environ.get("PIP_CONFIG_FILE", "")
    if named == os.devnull:
        found.env["PIP_CONFIG_FILE"] = named
        return [], []
    folders = found.environ.get("XDG_CONFIG_DIRS", "/etc/xdg").split(":")
    system = [*(f"{folder}/pip/pip.conf" for folder in folders), "/etc/pip.conf"]
    own = [named] if os.path.isfile(named) else [f"{found.home}/.pip/pip.conf", f"{found.config_home}/pip/pip.conf"]
    return list(filter(None, map(text_of, system))), list(filter(None, map(text_of, own)))


def _merged(texts: list[str]) -> tuple[dict[str, str], str]:
    """What holds for `pip install`, and all of it as one file."""
    if not texts:
        return {}, ""
    import configparser

    parser = configparser.RawConfigParser(strict=False)
    for text in texts:
        with contextlib.suppress(configparser.Error):
            parser.read_string(text)
    parser.write(whole := io.StringIO())
    sections = [parser[name] for name in ("global", "install") if name in parser]
    return {key.replace("_", "-"): value for each in sections for key, value in each.items()}, whole.getvalue()


def _pip(found: Found) -> None:
    system, own = _pip_files(found)
    settings = _merged(system + own)[0]
    given = {key[4:].lower().replace("_", "-"): value for key, value in found.environ.items() if key.startswith("PIP_")}
    settings |= given
    found.add_file(".config/pip/pip.conf", for_inside(_merged(own)[1], *_PIPS_PLACES))
    found.carry(r"PIP_\w+", *_PIPS_PLACES)
    for tool, key in (("pip", "index-url"), ("pip-extra", "extra-index-url")):
        for url in (urls := settings.get(key, "").split()):
            found.add_index_with_netrc(tool, url)
            found.env["PIP_" + key.upper().replace("-", "_")] = without_url_logins(
                " ".join(each.partition("?")[0] for each in urls)
            )
    for place in (*settings.get("find-links", "").split(), *settings.get("constraint", "").split()):
        found.add_index_with_netrc("other", place)
    found.trust(settings.get("cert", ""))
    if os.path.isdir(cache := settings.get("cache-dir") or f"{found.cache_home}/pip"):
        found.add_downloads("pip", cache, _MANIFESTS, variable="PIP_CACHE_DIR")


def _uv_indexes(found: Found, settings: dict[str, object]) -> list[tuple[str, object, bool]]:
    """Each with its name, and whether it takes the place of the public one."""
    environ = found.environ
    named: list[tuple[str, object, bool]] = []
    for table in (settings, *tables(settings).values()):
        listed = table.get("index")
        for each in listed if isinstance(listed, list) else ():
            if isinstance(each, dict):
                named.append((str(each.get("name", "")), each.get("url"), each.get("default") is True))
        named += [("", table["index-url"], True)] if "index-url" in table else []
        for urls in (table.get("extra-index-url"), table.get("find-links")):
            named += [("", url, False) for url in urls] if isinstance(urls, list) else []
    for variable in ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_INDEX", "UV_EXTRA_INDEX_URL"):
        for name, url in re.findall(r"(?:([\w.-]+)=)?(\S+)", environ.get(variable, "")):
            named.append((name, url, variable in ("UV_DEFAULT_INDEX", "UV_INDEX_URL")))
    return named


def _is_locked_to_the_public_index(workspace: str) -> bool:
    with contextlib.suppress(OSError):
        if os.path.isfile(path := f"{workspace}/uv.lock"):
            with open(path, "rb") as file:
                return _PUBLIC_IN_LOCK in file.read(1 << 16)
    return False


def _uv(found: Found, workspace: str) -> None:
    """With no index of its own it takes pip's, unless that would rewrite the project's lock file."""
    own = text_of(found.environ.get("UV_CONFIG_FILE") or f"{found.config_home}/uv/uv.toml")
    named = [*_uv_indexes(found, toml_of(own)), *_uv_indexes(found, toml_of(text_of("/etc/uv/uv.toml")))]
    for name, url, _ in named:
        login = [found.environ.get(f"UV_INDEX_{_shouted(name)}_{part}", "") for part in ("USERNAME", "PASSWORD")]
        found.add_index_with_netrc("other", url, basic(*login) if any(login) else None)
    if not any(is_default for _, _, is_default in named):
        if _is_locked_to_the_public_index(workspace):
            found.indexes.append(Index("pypi", ""))
        elif pips := [index.url for index in found.indexes if index.tool == "pip"]:
            found.add_file(".config/uv/uv.toml", f"index-url = {json.dumps(pips[0])}")
    found.add_file(".config/uv/uv.toml", toml_for_inside(own))
    found.carry(r"UV_(?!PUBLISH|RUN_)\w+")
    found.env["UV_LINK_MODE"] = "copy"  # its cache lies on another mount than the workspace
    cache = found.environ.get("UV_CACHE_DIR") or f"{found.cache_home}/uv"
    pythons = found.environ.get("UV_PYTHON_INSTALL_DIR") or f"{found.data_home}/uv/python"
    if os.path.isdir(cache):
        found.add_downloads("uv", cache, _MANIFESTS, variable="UV_CACHE_DIR")
    if found.has("uv"):
        found.add_downloads("uv-python", pythons, _MANIFESTS, variable="UV_PYTHON_INSTALL_DIR")


def _shouted(name: str) -> str:
    return re.sub(r"\W", "_", name).upper()


def _poetry(found: Found) -> None:
    """A project names its own sources. Only those whose URL the user's settings have too count as the caller's."""
    environ = found.environ
    folder = environ.get("POETRY_CONFIG_DIR") or f"{found.config_home}/pypoetry"
    text = text_of(f"{folder}/config.toml")
    settings = toml_of(text)
    auth = toml_of(text_of(f"{folder}/auth.toml"))
    urls = {_shouted(name): each.get("url") for name, each in tables(settings.get("repositories")).items()}
    urls |= {
        match[1]: url for key, url in environ.items() if (match := re.fullmatch(r"POETRY_REPOSITORIES_(\w+)_URL", key))
    }
    logins = {_shouted(name): each for name, each in tables(auth.get("http-basic")).items()}
    for name, url in urls.items():
        login = [
            environ.get(f"POETRY_HTTP_BASIC_{name}_{part.upper()}") or str(logins.get(name, {}).get(part, ""))
            for part in ("username", "password")
        ]
        found.add_index_with_netrc("other", url, basic(*login) if any(login) else None)
    for each in tables(auth.get("certificates")).values():
        found.trust(str(each.get("cert", "")))
    found.indexes.append(Index("pypi", ""))  # it never reads pip's settings
    found.add_file(".config/pypoetry/config.toml", toml_for_inside(text))
    found.carry(r"POETRY_(?!PYPI|HTTP_BASIC|CERTIFICATES|CONFIG)\w+")
    cache = environ.get("POETRY_CACHE_DIR") or str(settings.get("cache-dir", f"{found.cache_home}/pypoetry"))
    found.add_downloads("poetry", cache, "pyproject.toml", variable="POETRY_CACHE_DIR")


def read(found: Found, workspace: str) -> None:
    _pip(found)
    _uv(found, workspace)
    if found.has("poetry"):
        _poetry(found)
