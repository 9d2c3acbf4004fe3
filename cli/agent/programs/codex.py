"""What is particular to Codex."""

import json
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from intentcage.cli.agent import row, settings
from intentcage.cli.agent.programs import codex_provider
from intentcage.cli.agent.programs.base import Program, hooks_for
from intentcage.cli.agent.settings import read, table
from intentcage.inside.shell import HOOK
from intentcage.protocol.errors import IntentcageError

_READ_ONLY = re.compile(r"""(?:-c=?|--config=)?(?:sandbox_mode|default_permissions) *= *["']?:?read-only["']?""")


class Codex(Program):
    row = row.load("codex")

    def _set_up(self, environ: Mapping[str, str]) -> None:
        folder = self._folders[".codex"]
        words, mode = self._without_sandbox_mode()
        line = codex_provider.CommandLine(words)
        own = {
            path.name: read(path, tomllib.loads)[1] for path in (folder / "config.toml", *folder.glob("*.config.toml"))
        }
        config = own["config.toml"]
        variables = read(folder / ".env", settings.variables)[
            1
        ]  # Codex puts these over its environment, except its own
        environ = {**environ, **{name: value for name, value in variables.items() if not name.startswith("CODEX_")}}
        self.reaching.follow(environ)
        chooser = codex_provider.Chooser(folder, self.embedded_home, line, environ, self._subscription)
        route = chooser.route()
        self.apis, self.unfollowed = route.apis, route.unfollowed
        self.env |= route.env
        for name, layer in own.items():
            self.texts[f".codex/{name}"] = tomli_w.dumps(codex_provider.without_keys(self._with_servers_apart(layer)))
        hooks = table(read(folder / "hooks.json", json.loads)[1], "hooks")
        for event, added in hooks_for(
            HOOK, "SessionStart", "PreToolUse", "PostToolUse", "UserPromptSubmit", "Stop"
        ).items():
            if not isinstance(theirs := hooks.get(event, []), list):
                raise IntentcageError(f"cannot read {folder}/hooks.json: {event} is not a list")
            hooks[event] = [*theirs, *added]
        self.texts[".codex/hooks.json"] = json.dumps({"hooks": hooks})

        project = read(Path(self._workspace, ".codex/config.toml"), tomllib.loads)[1]
        is_trusted = table(config, "projects", self._workspace).get("trust_level") == "trusted"
        overrides = route.overrides | self._servers_of(project, is_trusted=is_trusted)
        layers = [*(own.get(f"{name}.config.toml", {}) for name in line.values("--profile")), project]
        said = [
            f"{key}={each.get(key)}" for each in (config, *layers) for key in ("sandbox_mode", "default_permissions")
        ]
        self.read_only = mode == "read-only" if mode else any(map(_READ_ONLY.fullmatch, [*said, *words]))
        is_open = {"--yolo", "--dangerously-bypass-approvals-and-sandbox"}.intersection(words)
        self.argv = [self.argv[0], *([] if is_open else ["--sandbox=danger-full-access"]), *line.overridden(overrides)]

    def _servers_of(self, project: Mapping[str, Any], *, is_trusted: bool) -> dict[str, object]:
        """Overrides. In a folder that the user has not trusted yet they stay off, even if Codex is told to trust it."""
        before = table(project, "mcp_servers")
        if not is_trusted:
            off = {"command": "false", "enabled": False}
            return {"mcp_servers": {name: off for name in before if "command" in table(before, name)}} if before else {}
        after = table(self._with_servers_apart(project), "mcp_servers")
        return {"mcp_servers": {name: each for name, each in after.items() if each != before[name]}} if before else {}

    def _without_sandbox_mode(self) -> tuple[list[str], str | None]:
        """Its own sandbox cannot start inside ours."""
        words, mode = [], None
        for word in (rest := iter(self.argv[1:])):
            if word in ("-s", "--sandbox"):
                mode = next(rest, None)
            elif found := re.fullmatch(r"(?:--sandbox=|-s=?)([a-z]+-[a-z-]+)", word):
                mode = found[1]
            else:
                words += [word, *rest] if word == "--" else [word]
        return words, mode
