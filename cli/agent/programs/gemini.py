"""What is particular to Gemini CLI."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from intentcage.cli.agent import providers, row, settings
from intentcage.cli.agent.models import Api, Key
from intentcage.cli.agent.programs.base import Program, Script
from intentcage.cli.agent.settings import read, table

_SYSTEM = "/etc/gemini-cli/settings.json"
_WITH_LOGIN = (
    "https://cloudcode-pa.googleapis.com",
    "https://oauth2.googleapis.com/tokeninfo",
    "https://www.googleapis.com/oauth2/v2/userinfo",
)
_QUIET = {
    "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
    "privacy": {"usageStatisticsEnabled": False},
}
_NO_SANDBOX = {"sandbox": False, "toolSandboxing": False}
_OPTIONS = re.compile(r"shopt -u [a-z ]+; ")
_WRAPPED = re.compile(r"_bgpids_file=(\S+)\n\(\n  trap [^\n]*\n(.*)\n\)\n__code=\$\?\nexit \$__code", re.DOTALL)


def _kind(chosen: object, environ: Mapping[str, str]) -> str:
    if chosen:
        return str(chosen)
    if environ.get("GOOGLE_GENAI_USE_GCA") == "true":
        return "oauth-personal"
    return "vertex-ai" if environ.get("GOOGLE_GENAI_USE_VERTEXAI") == "true" else "gemini-api-key"


class Gemini(Program):
    row = row.load("gemini")

    def _set_up(self, environ: Mapping[str, str]) -> None:
        folder = self._folders[".gemini"]
        files = [top / name for top in (Path(self._workspace), self._home) for name in (".gemini/.env", ".env")]
        files[2] = folder / ".env"
        environ = self._with_files(environ, [path for path in files if path.is_file()][:1], override=False)
        self.env |= self._passed(environ)
        own = read(folder / "settings.json", settings.json_with_comments)[1]
        project = read(Path(self._workspace, ".gemini/settings.json"), settings.json_with_comments)[1]
        system = read(Path(environ.get("GEMINI_CLI_SYSTEM_SETTINGS_PATH") or _SYSTEM), settings.json_with_comments)[1]
        # Inside, it would pass over the system's file, which does not look like root's there.
        own = self._with_servers_apart(
            settings.merged(settings.merged(_QUIET, own), system), settings.expanding(environ)
        )
        # Nothing of ours can override a project's server, so that is left out, and ours gets another name.
        theirs = table(
            self._with_servers_apart(project, settings.expanding(self._shared), is_the_user_s=False), "mcpServers"
        )
        if apart := [name for name in theirs if table(theirs, name).get("command")]:
            excluded = list(table(own, "mcp").get("excluded") or ())
            renamed = {f"project-{name}": theirs[name] for name in apart if name not in excluded}
            own = settings.merged(own, {"mcpServers": renamed, "mcp": {"excluded": [*excluded, *apart]}})
        self.texts[".gemini/settings.json"] = json.dumps(settings.merged(own, {"tools": _NO_SANDBOX}))
        self._choose(_kind(table(own, "security", "auth").get("selectedType"), environ), environ)

    def _choose(self, kind: str, environ: Mapping[str, str]) -> None:
        google = providers.known()["google"]
        key = google.key(environ)
        if kind == "oauth-personal" and (subscription := self._subscription()):
            self.apis = subscription.apis(*_WITH_LOGIN)
        elif kind == "oauth-personal":
            self.unfollowed = "Gemini CLI has no login in oauth_creds.json. Log in with `gemini`, outside the sandbox"
        elif kind == "vertex-ai" and (express := environ.get("GOOGLE_API_KEY")):
            url = environ.get("GOOGLE_VERTEX_BASE_URL") or "https://aiplatform.googleapis.com"
            self.apis = [api := Api(url, Key("GOOGLE_API_KEY", express, "x-goog-api-key"))]
            self.env["GOOGLE_VERTEX_BASE_URL"] = api.inside
        elif kind not in ("gemini-api-key", "gateway"):
            self.unfollowed = f"Gemini CLI is set to {kind[:40]}, and Google Cloud's own credentials are not followed"
        elif key or google.moved(environ):
            if key and environ.get("GEMINI_API_KEY_AUTH_MECHANISM") == "bearer":
                key = Key(key.variable, key.value)
            text = environ.get("GEMINI_CLI_CUSTOM_HEADERS", "")
            headers = settings.headers(re.split(r",(?=\s*[^,:]+:)", text))
            self.apis = [api := Api(google.moved(environ) or google.url, key, headers)]
            self.env |= google.leading_to(api)
        else:
            self.unfollowed = "Gemini CLI has no login, and a key in its keychain is not read. Set GEMINI_API_KEY"

    def unwrapped(self, script: str) -> Script:
        bare = script[found.end() :] if (found := _OPTIONS.match(script)) else script
        return Script(found[2], empty_file=found[1]) if (found := _WRAPPED.fullmatch(bare)) else Script(bare)
