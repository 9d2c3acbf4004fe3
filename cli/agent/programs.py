"""What each agent needs: its API, its settings, its arguments, and how it wraps a command for its shell."""

import json
import os
import re
import shlex
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from intentcage.cli.agent import models
from intentcage.cli.agent.models import Api
from intentcage.inside.shell import HOOK
from intentcage.policy.network import PLACEHOLDER
from intentcage.protocol.errors import IntentcageError

LARGEST_SETTINGS = 64 * 2**20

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


def _settings(path: Path, parse: Callable[[str], Any]) -> tuple[str, dict[str, Any]]:
    try:
        with open(path, encoding="utf-8-sig") as file:
            if len(text := file.read(LARGEST_SETTINGS + 1)) > LARGEST_SETTINGS:
                raise ValueError(f"it has more than {LARGEST_SETTINGS >> 20}MiB")
        return text, msgspec.convert(parse(text) if text.strip() else {}, dict[str, Any])
    except FileNotFoundError:
        return "", {}
    except (OSError, ValueError) as problem:
        raise IntentcageError(f"cannot read {path}: {getattr(problem, 'strerror', problem)}") from None


def _table(settings: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    for key in keys:
        settings = found if isinstance(found := settings.get(key), dict) else {}
    return dict(settings)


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
        settings = _settings(folder / "settings.json", json.loads)[1]
        variables = {name: str(value) for name, value in _table(settings, "env").items()}
        api = models.anthropic({**environ, **variables})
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
        state = _settings((folder if own else self._home) / ".claude.json", json.loads)[1]
        project = _table(state, "projects", self._workspace)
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
        text, config = _settings(folder / "config.toml", tomllib.loads)
        if provider := _table(config, "model_providers", str(config.get("model_provider"))):
            api = models.openai(environ, str(provider.get("base_url", models.OPENAI)), str(provider.get("env_key")))
        else:
            stored = _settings(folder / "auth.json", json.loads)[1].get("OPENAI_API_KEY") or ""
            url = str(config.get("openai_base_url", ""))
            api = models.openai({"OPENAI_API_KEY": str(stored), **environ}, url, "CODEX_API_KEY", "OPENAI_API_KEY")
            if api.key:  # the relay passes no WebSocket on where it adds a key, and Codex would try one for seconds
                text = 'model_provider = "intentcage"\n' + re.sub(r"(?m)^model_provider *=.*", "", text, count=1)
                text += f'\n[model_providers.intentcage]\nname = "OpenAI"\nenv_key = "{api.key.variable}"\n'
                text += f"base_url = {json.dumps(api.url)}\n"
            elif api.url == models.OPENAI:  # for `codex login --device-auth`
                self.apis = [Api("https://auth.openai.com"), Api("https://chatgpt.com")]
        self.apis.insert(0, api)
        self.texts[".codex/config.toml"] = text.replace(api.url, api.inside)
        hooks = _table(_settings(folder / "hooks.json", json.loads)[1], "hooks")
        for event, added in _hooks(
            HOOK, "SessionStart", "PreToolUse", "PostToolUse", "UserPromptSubmit", "Stop"
        ).items():
            if not isinstance(own := hooks.get(event, []), list):
                raise IntentcageError(f"cannot read {folder}/hooks.json: {event} is not a list")
            hooks[event] = [*own, *added]
        self.texts[".codex/hooks.json"] = json.dumps({"hooks": hooks})
        self.copies = {f".codex/{name}": folder / name for name in ("AGENTS.md", "rules", "prompts", "skills")}
        # A model may name another shell, which Codex then looks for on the PATH.
        self.env = {"PATH": f"{self._kit}/bin:{environ.get('PATH', os.defpath)}"}

        words, mode = self._without_sandbox_mode()
        profiles = {path.name.removesuffix(".config.toml"): path for path in folder.glob("*.config.toml")}
        self.copies |= {f".codex/{path.name}": path for path in profiles.values()}
        chosen = [
            path for name, path in profiles.items() if {name, f"--profile={name}", f"-p{name}"}.intersection(words)
        ]
        layers = [_settings(path, tomllib.loads)[1] for path in (*chosen, Path(self._workspace, ".codex/config.toml"))]
        said = [
            f"{key}={each.get(key)}" for each in (config, *layers) for key in ("sandbox_mode", "default_permissions")
        ]
        self.read_only = mode == "read-only" if mode else any(map(_READ_ONLY.fullmatch, [*said, *words]))
        is_open = {"--yolo", "--dangerously-bypass-approvals-and-sandbox"}.intersection(words)
        ours = ["--no-daemon", "--disable=shell_snapshot", "--dangerously-bypass-hook-trust"]
        self.argv = [self.argv[0], *ours, *([] if is_open else ["--sandbox=danger-full-access"]), *words]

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
