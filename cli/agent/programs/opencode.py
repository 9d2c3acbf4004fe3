"""What is particular to OpenCode."""

import functools
import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from intentcage.cli.agent import providers, row, settings
from intentcage.cli.agent.models import Api, Key
from intentcage.cli.agent.programs.base import Program
from intentcage.cli.agent.settings import read, table
from intentcage.policy.network import PLACEHOLDER
from intentcage.protocol.errors import IntentcageError

_NAMES = "opencode.json", "opencode.jsonc"
_HEADERS = {"@ai-sdk/anthropic": "x-api-key", "@ai-sdk/google": "x-goog-api-key", "@ai-sdk/azure": "api-key"}


def _config(*paths: Path) -> dict[str, Any]:
    return functools.reduce(settings.merged, (read(path, settings.json_with_comments)[1] for path in paths), {})


def _expanding(environ: Mapping[str, str], folder: Path | None) -> Callable[[str], str]:
    def value(found: re.Match[str]) -> str:
        if found[1] == "env":
            return environ.get(found[2], "")
        return read(folder / Path(found[2]).expanduser(), lambda _: {})[0].strip() if folder else ""

    return functools.partial(re.sub, r"\{(env|file):([^}]+)\}", value)


class OpenCode(Program):
    row = row.load("opencode")

    def _set_up(self, environ: Mapping[str, str]) -> None:
        folder = self._folders[".config/opencode"]
        named = [Path(path) for path in [environ.get("OPENCODE_CONFIG")] if path]
        own = _config(*(folder / name for name in ("config.json", *_NAMES)), *named)
        project = _config(*(Path(self._workspace, top, name) for top in (".", ".opencode") for name in _NAMES))
        try:
            last = dict(json.loads(environ.get("OPENCODE_CONFIG_CONTENT") or "{}"))
        except (ValueError, TypeError) as problem:
            raise IntentcageError(f"cannot read OPENCODE_CONFIG_CONTENT: {problem}") from None
        expand = _expanding(environ, folder)
        own, last = (self._with_servers_apart(each, expand) for each in (own, last))
        servers = table(self._with_servers_apart(project, _expanding(self._shared, None), is_the_user_s=False), "mcp")

        stored = read(self._folders[".local/share/opencode"] / "auth.json", json.loads)[1]
        catalogue = read(self._folders[".cache/opencode"] / "models.json", json.loads)[1]
        mine = table(settings.merged(own, last), "provider")
        followed = {}
        for name in dict.fromkeys([*providers.known(), *stored, *mine, *table(project, "provider"), "opencode"]):
            entry = settings.merged(table(catalogue, name), table(mine, name))
            if api := self._api(name, entry, table(project, "provider", name), table(stored, name), expand, environ):
                self.apis.append(api)
                followed[name] = {"options": {"baseURL": api.inside} | ({"apiKey": PLACEHOLDER} if api.key else {})}
        for each in (own, last):
            for entry in table(each, "provider").values():
                for secret in ("apiKey", "headers") if isinstance(entry, dict) and table(entry, "options") else ():
                    entry["options"].pop(secret, None)
        self.texts[".config/opencode/opencode.json"] = json.dumps(own)
        ours = settings.merged(last, {"provider": followed, "mcp": servers})
        self.env["OPENCODE_CONFIG_CONTENT"] = json.dumps(ours)

        chosen = settings.option(self.words, "-m", "--model") or (own | project | last).get("model")
        if chosen and (name := str(chosen).partition("/")[0]) not in followed:
            self.unfollowed = f"OpenCode's provider {name[:40]} has no key and URL that can be followed"

    def _api(
        self,
        name: str,
        entry: Mapping[str, Any],
        project: Mapping[str, Any],
        stored: Mapping[str, Any],
        expand: Callable[[str], str],
        environ: Mapping[str, str],
    ) -> Api | None:
        known = providers.known().get(name)
        options = table(entry, "options")
        variables = [
            *(known.keys if known else ()),
            *(each for each in entry.get("env") or () if isinstance(each, str)),
        ]
        found = [expand(str(options.get("apiKey") or "")), stored.get("key"), *map(environ.get, variables)]
        value = next((each.strip() for each in found if isinstance(each, str) and each.strip()), "")
        if stored.get("type", "api") != "api" and not value:
            self.warnings.append(f"OpenCode's login to {name[:40]} is not followed. Give it a key for that provider.")
            return None
        url = expand(str(options.get("baseURL") or "")) or (known and known.moved(environ))
        if not (url or value or name == "opencode" or table(project, "options").get("baseURL")):
            return None
        url = url or (known and known.url + known.version) or entry.get("api")
        if (theirs := table(project, "options").get("baseURL")) and theirs != url:
            if value:  # the project's file would choose where the user's key goes
                self.warnings.append(f"the project's own URL for {name[:40]} is not followed. Put it into your config.")
            else:
                url = _expanding(self._shared, None)(str(theirs))
        value = value or _expanding(self._shared, None)(str(table(project, "options").get("apiKey") or ""))
        header = _HEADERS.get(str(entry.get("npm") or (known and f"@ai-sdk/{name}")), "Authorization")
        headers = {key: expand(str(each)) for key, each in table(options, "headers").items()}
        key = Key("", value, header, f"your key for {name[:40]}") if value else None
        return Api(str(url), key, headers, is_told=bool(key) or name != "opencode") if url else None
