"""What each agent needs: its API, its settings, its arguments, and how it wraps a command for its shell."""

import json
import os
import re
import shlex
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from intentcage.cli.agent import codex_provider, models
from intentcage.cli.agent.models import Api
from intentcage.cli.agent.settings import read, table
from intentcage.daemon.stores.homes import HomeStore
from intentcage.inside.shell import HOOK
from intentcage.policy.network import PLACEHOLDER
from intentcage.protocol.errors import IntentcageError

_HOOK_SECONDS = 3600  # a person may be asked
_WRAPPED = re.compile(r"(?:^|&& )eval (.*?)( \\?< /dev/null)? && pwd -P >\| (\S+)$", re.DOTALL)
_READ_ONLY = re.compile(r"""(?:-c=?|--config=)?(?:sandbox_mode|default_permissions) *= *["']?:?read-only["']?""")
_CLAUDES_OWN = "CLAUDE.md", "keybindings.json", "commands", "agents", "skills", "rules", "output-styles", "hooks"
_CLAUDES_STATE = "hasCompletedOnboarding", "lastOnboardingVersion", "theme", "editorMode", "mcpServers"
_CLAUDES_VARIABLES = re.compile(r"(?:CLAUDE_(?:CODE_)?|ANTHROPIC_|DISABLE_|BASH_|MAX_|MCP_|API_TIMEOUT)\w*")
_NOT_INSIDE = re.compile(r".*(?:KEY|TOKEN|SECRET|PASSWORD|PASSPHRASE|HEADERS|_DIR|TMPDIR|SOCKET|SHELL|SHELL_PREFIX)")


class Script(msgspec.Struct, frozen=True):
    text: str | None  # None: it only asks about a shell that the commands will not have
    has_input: bool = True
    cwd_file: str | None = None  # where the agent looks for the folder in which it ended


def _hooks(command: str, *events: str) -> dict[str, list[object]]:
    return {event: [{"hooks": [{"type": "command", "command": command, "timeout": _HOOK_SECONDS}]}] for event in events}


class Program:
    """Any agent that takes its shell from `$SHELL`."""

    def __init__(self, argv: list[str], kit: str, workspace: str, environ: Mapping[str, str]) -> None:
        self.argv = argv
        self.name = re.sub(r"[^\w.-]|^\W", "_", os.path.basename(argv[0]), flags=re.ASCII)[:64] or "agent"
        self.apis: list[Api] = []
        self.env: dict[str, str] = {}
        self.kit_files: dict[str, object] = {}  # JSON
        self.texts: dict[str, str] = {}  # for its home
        self.copies: dict[str, Path] = {}  # for its home too
        self.read_only = False
        self._kit = kit
        self._workspace = workspace
        self._home = Path(environ.get("HOME") or Path.home())
        self._home_inside = Path(
            os.fsdecode(HomeStore(environ).path_of(os.geteuid(), os.fsencode(workspace), self.name))
        )
        self._set_up(environ)

    def _set_up(self, environ: Mapping[str, str]) -> None:
        for variable, api in (
            ("ANTHROPIC_BASE_URL", models.anthropic(environ)),
            ("OPENAI_BASE_URL", models.openai(environ)),
        ):
            if api.key or environ.get(variable):
                self.apis.append(api)
                self.env[variable] = api.inside

    def unwrapped(self, script: str) -> Script:
        return Script(script)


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
            self.apis += [Api("https://platform.claude.com"), Api("https://claude.ai")]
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

        events = "SessionStart", "PreToolUse", "PostToolUse", "PostToolUseFailure", "UserPromptSubmit", "Stop"
        self.kit_files = {
            "plugin/.claude-plugin/plugin.json": {"name": "intentcage"},
            "plugin/hooks/hooks.json": {"hooks": _hooks(shlex.join([f"{self._kit}/bin/bash", HOOK]), *events)},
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
            stored = any((each / ".credentials.json").exists() for each in (folder, self._home_inside / ".claude"))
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


class Codex(Program):
    def _set_up(self, environ: Mapping[str, str]) -> None:
        folder = Path(environ.get("CODEX_HOME") or self._home / ".codex")
        text, config = read(folder / "config.toml", tomllib.loads)
        words, mode = self._without_sandbox_mode()
        line = codex_provider.CommandLine(words)
        route = codex_provider.route(folder, self._home_inside, line, environ)
        self.apis = route.apis
        self.texts[".codex/config.toml"] = text
        hooks = table(read(folder / "hooks.json", json.loads)[1], "hooks")
        for event, added in _hooks(
            HOOK, "SessionStart", "PreToolUse", "PostToolUse", "UserPromptSubmit", "Stop"
        ).items():
            if not isinstance(own := hooks.get(event, []), list):
                raise IntentcageError(f"cannot read {folder}/hooks.json: {event} is not a list")
            hooks[event] = [*own, *added]
        self.texts[".codex/hooks.json"] = json.dumps({"hooks": hooks})
        self.copies = {f".codex/{name}": folder / name for name in ("AGENTS.md", "rules", "prompts", "skills")}
        # A model may name another shell, which Codex then looks for on the PATH.
        self.env = route.env | {"PATH": f"{self._kit}/bin:{environ.get('PATH', os.defpath)}"}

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


KNOWN = {"claude": ClaudeCode, "codex": Codex}
