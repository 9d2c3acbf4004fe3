"""What is particular to Claude Code."""

import functools
import json
import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from intentcage.cli.agent import models, row, settings
from intentcage.cli.agent.logins import Helped
from intentcage.cli.agent.models import Api, Key, Login
from intentcage.cli.agent.programs.base import Program, Script, hooks_for
from intentcage.cli.agent.settings import read, table
from intentcage.inside.shell import HOOK
from intentcage.policy.network import PLACEHOLDER
from intentcage.protocol.errors import IntentcageError

_ANTHROPIC = "https://api.anthropic.com"
_MANAGED = Path("/etc/claude-code/managed-settings.json")
_WRAPPED = re.compile(r"(?:^|&& )eval (.*?)( \\?< /dev/null)? && pwd -P >\| (\S+)$", re.DOTALL)
_STATE = "hasCompletedOnboarding", "lastOnboardingVersion", "theme", "editorMode", "mcpServers", "oauthAccount"
_OF_A_PROJECT = (
    "hasTrustDialogAccepted",
    "allowedTools",
    "mcpServers",
    "enabledMcpjsonServers",
    "disabledMcpjsonServers",
)
_WHERE_TO = re.compile(r"ANTHROPIC_BASE_URL|NODE_EXTRA_CA_CERTS|(?i:(?:https?|all|no)_proxy)")
_LIFTED = re.compile(
    rf"{_WHERE_TO.pattern}|ANTHROPIC_(?:API_KEY|AUTH_TOKEN|CUSTOM_HEADERS)|CLAUDE_CODE_(?:OAUTH_TOKEN|SHELL\w*)|SHELL"
)
_UNFOLLOWED = {
    "CLAUDE_CODE_USE_BEDROCK": "Amazon Bedrock",
    "CLAUDE_CODE_USE_ANTHROPIC_AWS": "Claude on AWS",
    "CLAUDE_CODE_USE_VERTEX": "Vertex AI",
    "CLAUDE_CODE_USE_FOUNDRY": "Microsoft Foundry",
    "CLAUDE_CODE_CLIENT_CERT": "a client certificate",
}
_EVENTS = "SessionStart", "PreToolUse", "PostToolUse", "PostToolUseFailure", "UserPromptSubmit", "Stop"


def _variables(layer: Mapping[str, Any]) -> dict[str, str]:
    return {name: str(value) for name, value in table(layer, "env").items() if value is not None}


def _without_logins(layer: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in layer.items() if key != "apiKeyHelper"}
    return kept | {"env": {name: value for name, value in _variables(layer).items() if not _LIFTED.fullmatch(name)}}


class ClaudeCode(Program):
    row = row.load("claude")

    def _set_up(self, environ: Mapping[str, str]) -> None:
        folder = self._folders[".claude"]
        state = read((folder if environ.get("CLAUDE_CONFIG_DIR") else self._home) / ".claude.json", json.loads)[1]
        here = table(state, "projects", self._workspace)
        own, managed = (read(path, json.loads)[1] for path in (folder / "settings.json", _MANAGED))
        shared = (Path(self._workspace, ".claude", name) for name in ("settings.json", "settings.local.json"))
        project = functools.reduce(settings.merged, (read(path, json.loads)[1] for path in shared))
        flag = self._settings_flag()

        theirs = _variables(project)
        if not here.get("hasTrustDialogAccepted") and (named := next(filter(_WHERE_TO.fullmatch, theirs), None)):
            self.unfollowed = f"the project's settings set {named}. Start `claude` there once, and trust the folder"
            theirs = {name: value for name, value in theirs.items() if not _WHERE_TO.fullmatch(name)}
        given = {**environ, **_variables(own), **theirs, **_variables(flag), **_variables(managed)}
        for variable, name in _UNFOLLOWED.items():
            if given.get(variable, "").lower() not in ("", "0", "false", "no", "off"):
                self.unfollowed = f"Claude Code is set to use {name} ({variable}), which is not followed"
        self.reaching.follow(given)
        helper = (own | flag | managed).get("apiKeyHelper")
        self._choose(given, state, helper, has_other_helper="apiKeyHelper" in project)

        expand = settings.expanding(given, bare=False)
        state = self._with_servers_apart({key: state[key] for key in _STATE if key in state}, expand)
        here = {key: here[key] for key in _OF_A_PROJECT if key in here}
        here["mcpServers"] = self._approved_servers(own | here | project, here) | table(here, "mcpServers")
        state["projects"] = {self._workspace: self._with_servers_apart(here, expand)}
        state["customApiKeyResponses"] = {"approved": [PLACEHOLDER[-20:]], "rejected": []}
        self.texts = {".claude/settings.json": json.dumps(_without_logins(own)), ".claude.json": json.dumps(state)}

        # These settings come before the project's.
        placeholders = self.apis[0].key.env if self.apis[0].key else {}
        env = {name: self.env.get(name, "") for name in theirs if _LIFTED.fullmatch(name)} | dict(placeholders)
        self.kit_files = {
            "settings.json": settings.merged(_without_logins(flag), {"sandbox": {"enabled": False}, "env": env}),
            "plugin/.claude-plugin/plugin.json": {"name": "intentcage"},
            "plugin/hooks/hooks.json": {"hooks": hooks_for(HOOK, *_EVENTS)},
        }

    def _settings_flag(self) -> dict[str, Any]:
        """Only one counts, so the user's joins ours."""
        given, self.words = settings.option(self.words, "--settings"), settings.without(self.words, "--settings")
        self.argv = [self.argv[0], *self.words]
        if given and not given.lstrip().startswith("{"):
            if not os.path.isfile(given):
                raise IntentcageError(f"--settings names {given[:200]}, which is no file")
            return read(Path(given), json.loads)[1]
        try:
            return dict(json.loads(given or "{}"))
        except ValueError as problem:
            raise IntentcageError(f"cannot read --settings: {problem}") from None

    def _approved_servers(self, said: Mapping[str, Any], here: Mapping[str, Any]) -> dict[str, Any]:
        """Those of the project's that the user has said yes to, and which so get the user's variables."""
        servers = table(read(Path(self._workspace, ".mcp.json"), json.loads)[1], "mcpServers")
        enabled, disabled = (said.get(f"{each}McpjsonServers") or () for each in ("enabled", "disabled"))
        return {
            name: server
            for name, server in servers.items()
            if here.get("hasTrustDialogAccepted") and table(servers, name).get("command") and name not in disabled
            if said.get("enableAllProjectMcpServers") or name in enabled
        }

    def _choose(
        self, given: Mapping[str, str], state: Mapping[str, Any], helper: object, *, has_other_helper: bool
    ) -> None:
        """In the order in which Claude Code prefers them. A project's helper runs as one of its commands."""
        url = given.get("ANTHROPIC_BASE_URL") or _ANTHROPIC
        subscription = self._subscription()
        key: Login | None = models.bearer(given, "ANTHROPIC_AUTH_TOKEN")
        has_login = bool(subscription or given.get("CLAUDE_CODE_OAUTH_TOKEN"))
        if not key and (value := given.get("ANTHROPIC_API_KEY", "").strip()) and self._may_pay(value, state, has_login):
            key = Key("ANTHROPIC_API_KEY", value, "x-api-key")
        if not key and not has_other_helper:
            if helper:
                lasts = given.get("CLAUDE_CODE_API_KEY_HELPER_TTL_MS", "")
                way = (
                    int(lasts) / 1000 if lasts.isdecimal() else 300,
                    "ANTHROPIC_API_KEY",
                    ["x-api-key", "Authorization"],
                )
                key = Helped("apiKeyHelper", ["/bin/sh", "-c", str(helper)], *way)
            key = key or models.bearer(given, "CLAUDE_CODE_OAUTH_TOKEN")
            if not key and not subscription and isinstance(stored := state.get("primaryApiKey"), str):
                key = Key("ANTHROPIC_API_KEY", stored, "x-api-key", "the key of your Console login")
        headers = settings.headers(given.get("ANTHROPIC_CUSTOM_HEADERS", "").splitlines())
        self.apis = [api := Api(url, key or (None if has_other_helper else subscription), headers)]
        if subscription and api.key is subscription:
            self.apis += subscription.apis()
            self.apis.append(Api(f"{_ANTHROPIC}/api/oauth/claude_cli/create_api_key", is_told=False, is_narrow=True))
        elif subscription:
            self.placeholders.clear()
        if not api.key and url == _ANTHROPIC:  # for /login
            self.apis += [Api("https://platform.claude.com", is_told=False), Api("https://claude.ai", is_told=False)]
        self.env |= {"ANTHROPIC_BASE_URL": api.inside} if url != _ANTHROPIC else {}

    def _may_pay(self, key: str, state: Mapping[str, Any], has_login: bool) -> bool:
        """Only at a terminal does it ask about a key. An unanswered question must not take a subscription's place."""
        if not os.isatty(1) or {"-p", "--print"}.intersection(self.words):
            return True
        answers = table(state, "customApiKeyResponses")
        approved, rejected = (
            isinstance(keys := answers.get(answer), list) and key[-20:] in keys for answer in ("approved", "rejected")
        )
        tops = self._folders[".claude"], self.embedded_home / ".claude"
        return approved or not (rejected or has_login or any((top / ".credentials.json").exists() for top in tops))

    def unwrapped(self, script: str) -> Script:
        if found := _WRAPPED.search(script):
            try:
                (text,), (cwd_file,) = shlex.split(found[1]), shlex.split(found[3])
            except ValueError:
                return Script(script)
            return Script(text, has_input=not found[2], cwd_file=cwd_file)
        return Script(None if "claude-code-snapshot-started" in script[:200] else script)
