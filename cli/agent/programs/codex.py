"""What is particular to Codex."""

import json
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path

from intentcage.cli.agent.programs import codex_provider
from intentcage.cli.agent.programs.base import Program, hooks_for
from intentcage.cli.agent.settings import read, table
from intentcage.inside.shell import HOOK
from intentcage.protocol.errors import IntentcageError

_READ_ONLY = re.compile(r"""(?:-c=?|--config=)?(?:sandbox_mode|default_permissions) *= *["']?:?read-only["']?""")


class Codex(Program):
    def _set_up(self, environ: Mapping[str, str]) -> None:
        folder = Path(environ.get("CODEX_HOME") or self._home / ".codex")
        text, config = read(folder / "config.toml", tomllib.loads)
        words, mode = self._without_sandbox_mode()
        line = codex_provider.CommandLine(words)
        route = codex_provider.route(folder, self.embedded_home, line, environ)
        self.apis = route.apis
        self.texts[".codex/config.toml"] = text
        hooks = table(read(folder / "hooks.json", json.loads)[1], "hooks")
        for event, added in hooks_for(
            HOOK, "SessionStart", "PreToolUse", "PostToolUse", "UserPromptSubmit", "Stop"
        ).items():
            if not isinstance(own := hooks.get(event, []), list):
                raise IntentcageError(f"cannot read {folder}/hooks.json: {event} is not a list")
            hooks[event] = [*own, *added]
        self.texts[".codex/hooks.json"] = json.dumps({"hooks": hooks})
        self.copies = {f".codex/{name}": folder / name for name in ("AGENTS.md", "rules", "prompts", "skills")}
        self.for_commands = [".codex/skills"]
        self.env = route.env

        profiles = {path.name.removesuffix(".config.toml"): path for path in folder.glob("*.config.toml")}
        self.copies |= {f".codex/{path.name}": path for path in profiles.values()}
        chosen = [path for name, path in profiles.items() if name in line.values("--profile")]
        layers = [read(path, tomllib.loads)[1] for path in (*chosen, Path(self._workspace, ".codex/config.toml"))]
        said = [
            f"{key}={each.get(key)}" for each in (config, *layers) for key in ("sandbox_mode", "default_permissions")
        ]
        self.read_only = mode == "read-only" if mode else any(map(_READ_ONLY.fullmatch, [*said, *words]))
        is_open = {"--yolo", "--dangerously-bypass-approvals-and-sandbox"}.intersection(words)
        ours = ["--no-daemon", "--disable=shell_snapshot", "--dangerously-bypass-hook-trust"]
        ours += [] if is_open else ["--sandbox=danger-full-access"]
        self.argv = [self.argv[0], *ours, *line.overridden(route.overrides)]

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
