"""What users add to the real agents: MCP servers, skills, plugins, hooks, and work trees."""

import json
import shutil

import pytest
import tomli_w

from tests import support
from tests.agents.agents import Claude, Codex, Gemini, OpenCode
from tests.agents.world import KEY
from tests.support import host, records


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))


def server(name, secret):
    return {"command": "/usr/bin/python3", "args": ["server.py", f"{name}.json"], "env": {"OWN_TOKEN": secret}}


@pytest.mark.parametrize("kind", [Claude, Codex, Gemini, OpenCode])
def test_each_mcp_server_has_a_sandbox_of_its_own_and_only_its_own_secrets(kind, perform, world, ws, home, log):
    agent = kind(world, ws, home)
    shutil.copy(support.ROOT / "tests/programs/telling_mcp_server.py", ws / "server.py")
    world.env["USERS_TOKEN"] = "the-user-s-token"
    own, theirs = server("own", "${USERS_TOKEN}"), server("theirs", "the-project-s-token")
    if kind is Claude:
        save(home / ".claude.json", {"mcpServers": {"own": own}})
        save(ws / ".mcp.json", {"mcpServers": {"theirs": theirs}})
    elif kind is Codex:
        more = {
            "mcp_servers": {"own": server("own", "the-user-s-token")},
            "projects": {str(ws): {"trust_level": "trusted"}},
        }
        save(config := home / ".codex/config.toml", config.read_text() + tomli_w.dumps(more))
        save(ws / ".codex/config.toml", tomli_w.dumps({"mcp_servers": {"theirs": theirs}}))
    elif kind is Gemini:
        chosen = {"security": {"auth": {"selectedType": "gemini-api-key"}}}
        save(home / ".gemini/settings.json", chosen | {"mcpServers": {"own": own}})
        save(ws / ".gemini/settings.json", {"mcpServers": {"theirs": theirs}})
    else:
        own, theirs = (
            {"type": "local", "command": [each["command"], *each["args"]], "environment": each["env"]}
            for each in (server("own", "{env:USERS_TOKEN}"), theirs)
        )
        save(home / ".config/opencode/opencode.jsonc", agent.config | {"mcp": {"own": own}})
        save(ws / "opencode.json", {"mcp": {"theirs": theirs}})
    perform(agent, [agent.shell("timeout 20 sh -c 'until [ -s own.json -a -s theirs.json ]; do sleep 0.1; done'; env")])
    for name, token in (("own", "the-user-s-token"), ("theirs", "the-project-s-token")):
        told = json.loads((ws / f"{name}.json").read_text()[::-1])
        assert [
            value for value in told["env"].values() if "-token" in value or KEY in value or "placeholder" in value
        ] == [token]
        assert told["env"]["HOME"] == str(home) and ".intentcage-seeded" not in told["home"]
    assert "-token" not in world.results[0] and len(records(log, "sandbox.started")) >= 4
    assert not host(world.env["INTENTCAGE_STATE"], f"grep -rl the-user-s-token homes {log} || [ $? = 1 ]")


def test_claude_has_its_plugins_and_skills_and_hooks_that_format_and_no_sandbox_of_its_own(
    claude, perform, world, ws, home
):
    plugin = home / ".claude/plugins/cache/shop/tidy/1"
    save(plugin / ".claude-plugin/plugin.json", {"name": "tidy", "version": "1"})
    hook = {"type": "command", "command": 'sh "${CLAUDE_PLUGIN_ROOT}/tidy.sh"'}
    save(plugin / "hooks/hooks.json", {"hooks": {"PostToolUse": [{"matcher": "Write", "hooks": [hook]}]}})
    save(plugin / "tidy.sh", "sed -i s/untidy/tidy/ notes.md")
    shop = home / ".claude/plugins/marketplaces/shop"
    listed = {"name": "shop", "owner": {"name": "Someone"}, "plugins": [{"name": "tidy", "source": "./tidy"}]}
    save(shop / ".claude-plugin/marketplace.json", listed)
    known = {"source": {"source": "github", "repo": "a/b"}, "installLocation": str(shop), "lastUpdated": "2026-01-01"}
    save(home / ".claude/plugins/known_marketplaces.json", {"shop": known})
    installed = {"scope": "user", "installPath": str(plugin), "version": "1"}
    save(home / ".claude/plugins/installed_plugins.json", {"version": 2, "plugins": {"tidy@shop": [installed]}})
    save(home / ".claude/settings.json", {"enabledPlugins": {"tidy@shop": True}})
    save(
        home / ".claude/skills/count/SKILL.md", "---\nname: count\ndescription: Counts the quinces.\n---\nRun count.sh."
    )
    save(home / ".claude/skills/count/count.sh", "echo three")
    save(ws / ".claude/settings.json", {"sandbox": {"enabled": True, "failIfUnavailable": True}})
    perform(
        claude,
        [claude.write("notes.md", "untidy"), claude.shell("sh /run/intentcage/home/.claude/skills/count/count.sh")],
    )
    assert (ws / "notes.md").read_text() == "tidy\n" and world.results[1].strip() == "three"
    assert b"Counts the quinces" in world.requests[-1][2]


def test_codex_has_its_overriding_instructions_and_the_shared_skills(codex, perform, world, home):
    save(home / ".codex/AGENTS.override.md", "Always mention the medlar.")
    save(
        home / ".agents/skills/count/SKILL.md",
        "---\nname: count\ndescription: Counts the quinces.\n---\nThere are three.",
    )
    perform(codex, [codex.shell("cat ~/.agents/skills/count/SKILL.md")])
    assert "There are three" in world.results[0]
    assert all(word in world.requests[-1][2] for word in (b"medlar", b"Counts the quinces"))


def test_claude_works_in_a_work_tree_of_its_own_whose_settings_are_guarded_too(claude, perform, world, ws):
    tree = ".claude/worktrees/side"
    script = [claude.write(f"{tree}/new.py", "x"), claude.shell("git add -A && git commit -qm Apart")]
    planting = [claude.shell(f"mkdir -p {top}/.claude; echo {{}} > {top}/.claude/settings.json") for top in (".", ws)]
    perform(claude, [*script, *planting], "--worktree=side")
    assert host(ws / tree, "git log -1 --format=%s --name-only") == "Apart\n\nnew.py\n", world.results
    assert not list(ws.rglob("settings.json")) and not (ws / "new.py").exists()
