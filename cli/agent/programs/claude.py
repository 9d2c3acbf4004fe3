"""What is particular to Claude Code."""

import json
import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from intentcage.cli.agent import models
from intentcage.cli.agent.models import Api
from intentcage.cli.agent.programs.base import Program, Script, hooks_for
from intentcage.cli.agent.settings import read, table
from intentcage.inside.shell import HOOK
from intentcage.policy.network import PLACEHOLDER

_WRAPPED = re.compile(r"(?:^|&& )eval (.*?)( \\?< /dev/null)? && pwd -P >\| (\S+)$", re.DOTALL)
_CLAUDES_OWN = "CLAUDE.md", "keybindings.json", "commands", "agents", "skills", "rules", "output-styles", "hooks"
_CLAUDES_STATE = "hasCompletedOnboarding", "lastOnboardingVersion", "theme", "editorMode", "mcpServers"
_CLAUDES_VARIABLES = re.compile(r"(?:CLAUDE_(?:CODE_)?|ANTHROPIC_|DISABLE_|BASH_|MAX_|MCP_|API_TIMEOUT)\w*")
_NOT_INSIDE = re.compile(r".*(?:KEY|TOKEN|SECRET|PASSWORD|PASSPHRASE|HEADERS|_DIR|TMPDIR|SOCKET|SHELL|SHELL_PREFIX)")


class ClaudeCode(Program):
    def _set_up(self, environ: Mapping[str, str]) -> None:
        own = environ.get("CLAUDE_CONFIG_DIR")
        folder = Path(own) if own else self._home / ".claude"
        settings = read(folder / "settings.json", json.loads)[1]
        variables = {name: str(value) for name, value in table(settings, "env").items()}
        state = read((folder if own else self._home) / ".claude.json", json.loads)[1]
        given = {**environ, **variables}
        unused = self._unused_keys(given, folder, settings, state)
        api = models.anthropic({name: value for name, value in given.items() if name not in unused})
        self.apis = [api]
        if not api.key and api.url == models.ANTHROPIC:  # for /login
            self.apis += [Api("https://platform.claude.com", is_told=False), Api("https://claude.ai", is_told=False)]
        passed = {name: value for name, value in environ.items() if _CLAUDES_VARIABLES.fullmatch(name)}
        self.env = {name: value for name, value in passed.items() if not _NOT_INSIDE.fullmatch(name)}
        self.env |= {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "CLAUDE_CODE_SHELL": f"{self._kit}/bin/bash"}
        self.env |= {"ANTHROPIC_BASE_URL": api.inside} if api.url != models.ANTHROPIC else {}

        lifted = re.compile(r"ANTHROPIC_(?:BASE_URL|API_KEY|AUTH_TOKEN)|CLAUDE_CODE_(?:OAUTH_TOKEN|SHELL)|SHELL")
        settings["env"] = {name: value for name, value in variables.items() if not lifted.fullmatch(name)}
        settings = {key: value for key, value in settings.items() if key not in ("apiKeyHelper", "sandbox")}
        project = table(state, "projects", self._workspace)
        state = {key: state[key] for key in _CLAUDES_STATE if key in state}
        state["customApiKeyResponses"] = {"approved": [PLACEHOLDER[-20:]], "rejected": []}
        kept = "hasTrustDialogAccepted", "allowedTools", "mcpServers", "enabledMcpjsonServers", "disabledMcpjsonServers"
        state["projects"] = {self._workspace: {key: project[key] for key in kept if key in project}}
        self.texts = {".claude/settings.json": json.dumps(settings), ".claude.json": json.dumps(state)}
        self.copies = {f".claude/{name}": folder / name for name in _CLAUDES_OWN}
        self.for_commands = [".claude/skills", ".claude/hooks"]

        events = "SessionStart", "PreToolUse", "PostToolUse", "PostToolUseFailure", "UserPromptSubmit", "Stop"
        self.kit_files = {
            "plugin/.claude-plugin/plugin.json": {"name": "intentcage"},
            "plugin/hooks/hooks.json": {"hooks": hooks_for(shlex.join([f"{self._kit}/bin/bash", HOOK]), *events)},
        }
        self.argv = [self.argv[0], f"--plugin-dir={self._kit}/plugin", *self.argv[1:]]

    def _unused_keys(
        self, given: Mapping[str, str], folder: Path, settings: Mapping[str, Any], state: Mapping[str, Any]
    ) -> set[str]:
        """The variables with which Claude Code would not pay. The relay must not add their keys."""
        shared = [Path(self._workspace, ".claude", name) for name in ("settings.json", "settings.local.json")]
        projects = [read(path, json.loads)[1] for path in shared]
        unused = {name for each in projects for name in table(each, "env") if name in models.ANTHROPICS_KEYS}
        if any("apiKeyHelper" in each for each in (settings, *projects)):
            unused.add("CLAUDE_CODE_OAUTH_TOKEN")
        # Only at a terminal does it ask about a key. An unanswered question must not take a subscription's place.
        if os.isatty(1) and not {"-p", "--print"}.intersection(self.argv):
            answers = table(state, "customApiKeyResponses")
            ending = given.get("ANTHROPIC_API_KEY", "").strip()[-20:]
            approved, rejected = (
                isinstance(keys := answers.get(answer), list) and ending in keys for answer in ("approved", "rejected")
            )
            stored = any((each / ".credentials.json").exists() for each in (folder, self.embedded_home / ".claude"))
            if not approved and (rejected or stored or given.get("CLAUDE_CODE_OAUTH_TOKEN")):
                unused.add("ANTHROPIC_API_KEY")
        return unused

    def unwrapped(self, script: str) -> Script:
        if found := _WRAPPED.search(script):
            try:
                (text,), (cwd_file,) = shlex.split(found[1]), shlex.split(found[3])
            except ValueError:
                return Script(script)
            return Script(text, has_input=not found[2], cwd_file=cwd_file)
        return Script(None if "claude-code-snapshot-started" in script[:200] else script)
