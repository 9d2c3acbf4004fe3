"""npm, pnpm and yarn."""

import base64
import contextlib
import json
import os
import re
from collections.abc import Mapping

from intentcage.client.packages.found import Found, basic, for_inside, text_of
from intentcage.protocol.logins import Setting, rewritten

_SYSTEM = ("/etc/npmrc", "/usr/etc/npmrc", "/usr/local/etc/npmrc")
_PUBLIC = "https://registry.npmjs.org/"
_YARN_CACHE_OF_ROOT = "/usr/local/share/.cache/yarn"
_YARN_LINE = re.compile(r"""(?m)^( *)["']?([^\s"'#]+?)["']?:[ \t]*["']?([^\s"'#]*)["']?[ \t]*(?:#.*)?\r?$""")


def _expanded(value: str, environ: Mapping[str, str]) -> str:
    return re.sub(r"\$\{(\w++)(?::?-([^{}]*+)|[^{}]*+)\}", lambda match: environ.get(match[1]) or match[2] or "", value)


def _settings(text: str, environ: Mapping[str, str]) -> dict[str, str]:
    settings = {}
    for key, line in re.findall(r"(?m)^[ \t]*([^\s;#=]+)[ \t]*=[ \t]*(.*?)\s*$", text):
        value = line[1:].partition(line[0])[0] if line[:1] in ('"', "'") else re.split(r"[;#]", line)[0].strip()
        settings[key] = _expanded(value, environ)
    return settings


def _plain(text: str, environ: Mapping[str, str], *left_out: str) -> str:
    """A sandbox lacks the caller's variables, and the tools stop at one that is missing. Any may hold a secret."""

    def filled_in(setting: Setting, line: str) -> str | None:
        if "${" not in line.removesuffix(setting.comment):
            return line
        value = _expanded(setting.value, environ).strip().strip("\"'")
        is_registry = setting.key in ("registry", "npmRegistryServer") and re.fullmatch(r"https?://\S+", value)
        if is_registry or re.fullmatch(r"true|false|\d{1,6}", value):
            return line.replace(setting.value, _expanded(setting.value, environ), 1)
        return None

    return for_inside(rewritten(text, filled_in), *left_out)


def _places(settings: Mapping[str, str]) -> list[str]:
    """npm keys a login by the registry's URL less its scheme, and takes the longest that fits."""
    places = dict.fromkeys(key.rpartition(":")[0] for key in settings if key.startswith("//"))
    return sorted(places, key=len, reverse=True)


def _login(settings: Mapping[str, str], url: str) -> str | None:
    place = "//" + url.partition("//")[2].rstrip("/") + "/"
    for key in _places(settings):
        if place.startswith(key.rstrip("/") + "/"):
            if token := settings.get(f"{key}:_authToken"):
                return f"Bearer {token}"
            if token := settings.get(f"{key}:_auth"):
                return f"Basic {token}"
            with contextlib.suppress(KeyError, ValueError):
                return basic(settings[f"{key}:username"], os.fsdecode(base64.b64decode(settings[f"{key}:_password"])))
    return None


def _npm(found: Found) -> dict[str, str]:
    """A registry for which the user has a login is theirs, also if only a project names it."""
    environ = found.environ
    given = {key[11:].lower(): value for key, value in environ.items() if key.lower().startswith("npm_config_")}
    own = text_of(given.get("userconfig") or f"{found.home}/.npmrc")
    settings = _settings("\n".join([*map(text_of, _SYSTEM), own]), environ) | given
    registries = {
        key.partition(":")[0] if ":" in key else "npm": url
        for key, url in settings.items()
        if re.fullmatch(r"(@[\w.-]+:)?registry", key)
    }
    if "npm" not in registries and _login(settings, _PUBLIC):
        registries["npm"] = _PUBLIC
    for tool, url in registries.items():
        found.add_index(tool, url, _login(settings, url))
    for place in _places(settings):
        if not any(place.rstrip("/") in url for url in (*registries.values(), _PUBLIC)):
            if login := _login(settings, place):
                found.add_index("other", f"https:{place}", login)
    found.trust(settings.get("cafile", ""))
    found.add_file(".npmrc", _plain(own, environ))
    found.carry(r"(?i)npm_config_\w+")
    # npm names what it has cached by its URL, with any login in that.
    if not any("@" in url.partition("//")[2].partition("/")[0] for url in registries.values()):
        cache = settings.get("cache") or f"{found.home}/.npm"
        found.add_downloads("npm", f"{cache}/_cacache", "package.json", link=".npm/_cacache")
    corepack = environ.get("COREPACK_HOME") or f"{found.cache_home}/node/corepack"
    if os.path.isdir(corepack):
        found.add_downloads("corepack", corepack, "package.json", variable="COREPACK_HOME")
    found.carry(r"COREPACK_(?:NPM_REGISTRY|DEFAULT_TO_LATEST|ENABLE_\w+)")
    if (url := environ.get("COREPACK_NPM_REGISTRY", _PUBLIC)).rstrip("/") + "/" != _PUBLIC:
        token = environ.get("COREPACK_NPM_TOKEN")
        found.add_index("other", url, f"Bearer {token}" if token else _login(settings, url))
    return settings


def _pnpm(found: Found, npm: Mapping[str, str]) -> None:
    """It notes its store's path in node_modules, and refuses to go on with another."""
    own = text_of(f"{found.config_home}/pnpm/rc")
    settings = {**_settings(own, found.environ), **npm}
    if "registry" in settings:
        found.add_index("other", settings["registry"], _login(settings, settings["registry"]))
    found.add_file(".config/pnpm/rc", _plain(own, found.environ))
    found.add_file(".config/pnpm/config.yaml", _plain(text_of(f"{found.config_home}/pnpm/config.yaml"), found.environ))
    found.carry(r"(?i)pnpm_config_\w+")
    home = found.environ.get("PNPM_HOME") or f"{found.data_home}/pnpm"
    # The versions of itself that projects pin in `packageManager`.
    found.add_downloads("pnpm-tools", f"{home}/.tools", "package.json", link=".local/share/pnpm/.tools")
    for name, folder in {"store": f"{home}/store", "cache": f"{found.cache_home}/pnpm"}.items():
        folder = re.sub("^~(?=/)", found.home, settings.get(f"{name}-dir") or folder)
        if found.add_downloads(f"pnpm-{name}", folder, "package.json", variable=f"pnpm_config_{name}_dir"):
            found.add_file(".config/pnpm/rc", f"{name}-dir={json.dumps(folder, ensure_ascii=False)}")


def _yaml_tables(text: str, environ: Mapping[str, str]) -> dict[tuple[str, ...], dict[str, str]]:
    """The plain values of .yarnrc.yml, by the keys that lead to their table."""
    found: dict[tuple[str, ...], dict[str, str]] = {(): {}}
    way: list[tuple[int, str]] = []
    for indent, key, value in _YARN_LINE.findall(text):
        way = [(depth, name) for depth, name in way if depth < len(indent)]
        found.setdefault(tuple(name for _, name in way), {})[key] = _expanded(value, environ)
        way.append((len(indent), key))
    return found


def _yarn(found: Found, npm: Mapping[str, str]) -> None:
    first = text_of(f"{found.home}/.yarnrc")
    for url in re.findall(r"""(?m)^"?(?:@[\w.-]+:)?registry"?\s+"?([^\s"]+)""", first):
        found.add_index("other", url, _login(npm, url))
    for path in re.findall(r"""(?m)^"?cafile"?\s+"?([^\r\n"]+)""", first):
        found.trust(path)
    later = text_of(f"{found.home}/.yarnrc.yml")
    for way, table in _yaml_tables(later, found.environ).items():
        url = re.sub("^//", "https://", way[1]) if way[:1] == ("npmRegistries",) and way[1:] else None
        login = f"Bearer {table['npmAuthToken']}" if table.get("npmAuthToken") else None
        login = login or (basic(*table["npmAuthIdent"].split(":", 1)) if ":" in table.get("npmAuthIdent", "") else None)
        found.add_index("other", table.get("npmRegistryServer", url), login)
    for name in ("YARN_REGISTRY", "YARN_NPM_REGISTRY_SERVER"):
        found.add_index("other", found.environ.get(name), _login(npm, found.environ.get(name, "")))
    found.add_file(".yarnrc", _plain(first, found.environ))
    found.add_file(".yarnrc.yml", _plain(later, found.environ, "npmAlwaysAuth"))
    found.carry(r"YARN_\w+")
    usual = _YARN_CACHE_OF_ROOT if os.geteuid() == 0 else f"{found.cache_home}/yarn"
    cache = next(iter(re.findall(r"""(?m)^"?cache-folder"?\s+"?([^\r\n"]+)""", first)), usual)
    if os.path.isdir(cache) and found.add_downloads("yarn", cache, "yarn.lock", link=".yarn-cache"):
        found.add_file(".yarnrc", 'cache-folder "./.yarn-cache"')
    # A project's .pnp.cjs names the files in there.
    if found.add_downloads("yarn-berry", berry := f"{found.home}/.yarn/berry", "yarn.lock"):
        found.add_file(".yarnrc.yml", f"globalFolder: {json.dumps(berry, ensure_ascii=False)}")


def read(found: Found) -> None:
    settings = _npm(found)
    if found.has("pnpm"):
        _pnpm(found, settings)
    if found.has("yarn"):
        _yarn(found, settings)
