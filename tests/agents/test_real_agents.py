"""Claude Code and Codex from npm, under `intentcage agent`, with a scripted model."""

import json
import re
import shlex

import pytest

from tests import support
from tests.agents.agents import Claude, Codex
from tests.agents.dialects import DONE
from tests.agents.world import KEY
from tests.cli.screen import terminal
from tests.support import eventually, host, records


@pytest.fixture(params=[Claude, Codex])
def agent(request, world, ws, home):
    return request.param(world, ws, home)


def test_the_usual_api_is_reached_over_tls_with_the_key_from_the_relay(agent, perform, world, top, home):
    world.stand_in_for(top, "api.anthropic.com", "api.openai.com")
    world.env.pop("ANTHROPIC_BASE_URL", None)
    if isinstance(agent, Codex):  # as `codex login --with-api-key` leaves it
        (home / ".codex/config.toml").write_text('model = "gpt-5.5"\nmodel_provider = "openai"\n')
        (home / ".codex/auth.json").write_text(json.dumps({"OPENAI_API_KEY": world.env.pop("OPENAI_API_KEY")}))
    done = perform(agent, [agent.shell("curl -s https://api.anthropic.com/guide https://api.openai.com/guide")])
    asked = [(headers, body) for path, headers, body in world.requests if path.startswith(("/v1/mess", "/v1/resp"))]
    header, value = ("Authorization", f"Bearer {KEY}") if isinstance(agent, Codex) else ("x-api-key", KEY)
    first = [(value, "websocket")] if isinstance(agent, Codex) else []  # which this server declines
    assert [(headers[header], headers["Upgrade"]) for headers, _ in asked] == [*first, *[(value, None)] * 2], (
        done.stderr
    )
    assert (
        re.search(r"reached api\.(anthropic|openai)\.com:443\.", done.stderr) and "Nothing was run" in world.results[0]
    )


def test_a_subscription_s_token_stays_in_the_relay_and_web_fetch_gets_its_one_host(claude, perform, world, top, home):
    world.stand_in_for(top, "api.anthropic.com", "docs.example.com", "other.example.com")
    world.pages["/api/claude_code/policy_limits"] = b'{"restrictions": {}}'
    del world.env["ANTHROPIC_BASE_URL"]
    world.env["CLAUDE_CODE_OAUTH_TOKEN"] = world.env.pop("ANTHROPIC_API_KEY")
    (home / ".claude").mkdir()
    (home / ".claude/settings.json").write_text('{"skipWebFetchPreflight": true}')
    fetches = [
        ("WebFetch", {"url": f"https://{name}.example.com/guide", "prompt": "Sum up."}) for name in ("docs", "other")
    ]
    perform(
        claude, [("ToolSearch", {"query": "select:WebFetch"}), *fetches], prompt="Read https://docs.example.com/guide."
    )
    assert [headers["Host"] for path, headers, _ in world.requests if path == "/guide"] == ["docs.example.com"], (
        world.results
    )
    assert {headers["Authorization"] for _, headers, body in world.requests if body} == {f"Bearer {KEY}"}


def test_claude_keeps_its_folder_its_rules_its_home_and_background_output(claude, perform, world, ws, home):
    (home / ".claude").mkdir()
    (home / ".claude/settings.json").write_text('{"permissions": {"deny": ["Bash(rm *)", "Edit(calc.py)"]}}')
    before = support.snapshot(home)
    background = claude.shell("echo early; touch started; until [ -e go ]; do sleep 0.1; done", run_in_background=True)
    perform(
        claude,
        [
            claude.shell("cd src && export A=kept"),
            claude.shell("echo $A > here"),
            background,
            claude.shell("until [ -e started ]; do sleep 0.1; done; sleep 0.5"),
            lambda results: claude.read(re.search(r"written to: (\S+)\. ", results[2])[1]),
            claude.shell("touch go"),
            claude.shell("rm keep"),
            claude.shell("cd .. && false"),
            claude.shell("true"),
            claude.shell("touch still-here"),
            claude.read("calc.py"),
            claude.edit("calc.py", "a - b", "0"),
        ],
        prompt="Remember the word quince.",
    )
    assert (
        (ws / "src/still-here").exists() and (ws / "src/here").read_text() == "kept\n" and "early" in world.results[4]
    )
    assert (ws / "src/keep").exists() and "a - b" in (ws / "calc.py").read_text() and support.snapshot(home) == before
    world.requests.clear()
    perform(claude, world.script, "--continue")
    assert b"quince" in world.requests[-1][2]


def test_file_tools_and_commands_see_each_other_s_scratch_files(agent, perform, world):
    script = [
        agent.write("/tmp/scratch/try.sh", "echo from-the-tool"),
        agent.shell("sh /tmp/scratch/try.sh > /tmp/out"),
    ]
    script += [agent.read("/tmp/out"), agent.edit("/tmp/out", "from-the-tool", "edited"), agent.shell("cat /tmp/out")]
    perform(agent, [*script, agent.shell("rm /tmp/out"), agent.read("/tmp/out")])
    assert re.search("does not exist|No such file", world.results[6])
    assert "from-the-tool" in world.results[2] and "edited" in world.results[4], world.results


def test_without_its_hooks_claude_writes_the_same_and_no_more(claude, perform, ws, home):
    (home / ".claude").mkdir()
    (home / ".claude/settings.json").write_text('{"disableAllHooks": true}')
    perform(claude, [claude.write("by-tool", "x"), claude.shell("hostname > by-shell"), claude.write(".envrc", "x")])
    assert (ws / "by-tool").exists() and (ws / "by-shell").read_text() == "sandbox\n" and not (ws / ".envrc").exists()


def test_a_folder_that_the_user_has_allowed_is_there_for_the_file_tools(claude, perform, world, top, ws):
    host(top, "mkdir lib other; echo 'A = 1' | tee lib/a.py other/a.py")
    script = [
        step
        for top in ("../lib", "../other")
        for step in (claude.read(f"{top}/a.py"), claude.shell("sleep 0.3"), claude.edit(f"{top}/a.py", "1", "2"))
    ]
    world.run("intentcage", "allow", f"edit-outside paths={top}/lib", cwd=ws, check=True)
    world.run("intentcage", "allow", f"read paths={top}/other", cwd=ws, check=True)
    perform(claude, script)
    assert host(top, "cat lib/a.py other/a.py") == "A = 2\nA = 1\n" and "A = 1" in world.results[3], world.results
    world.run("intentcage", "undo", cwd=ws, check=True)
    assert (top / "lib/a.py").read_text() == "A = 1\n"


def test_a_mandate_reaches_the_file_tools_and_the_prompt_s_hosts_join_it(claude, perform, world, ws, log):
    script = [claude.write(".github/workflows/a.yml", "{}"), claude.read(".env.test")]
    (ws / ".env.test").write_text("A=for-tests")
    options = "--mandate", "configure paths=.github", "--mandate", "read-secret paths=.env.test"
    perform(claude, script, options=options, prompt="See https://docs.example.com/guide.")
    assert (ws / ".github/workflows/a.yml").exists() and "for-tests" in world.results[1], world.results
    tools, own = (set(each["mandate"]) for each in records(log, "sandbox.started"))
    assert own - tools == {"agent-itself"} and any("docs.example.com" in each for each in tools)


def test_codex_cannot_name_another_shell_and_its_terminals_and_modes_work(codex, perform, world, ws, home):
    script = [
        codex.shell("echo $HOME", shell="/bin/sh"),
        codex.shell("read line; echo $line > typed; tty", tty=True, yield_time_ms=1000),
        lambda results: (
            "write_stdin",
            {
                "session_id": int(re.search(r"session ID (\d+)", results[1])[1]),
                "chars": "hi\n",
                "yield_time_ms": 20_000,
            },
        ),
    ]
    perform(codex, script)
    assert f"{home}\n" in world.results[0] and "/dev/pts" in world.results[2], world.results
    assert (ws / "typed").read_text() == "hi\n"
    for mode in (["--sandbox", "read-only"], ["-c", 'sandbox_mode="read-only"']):
        perform(codex, [codex.shell("touch one"), codex.write("two", "x")], *mode)
    assert not (ws / "one").exists() and not (ws / "two").exists()


@pytest.mark.parametrize("kind", [Claude, Codex])
def test_at_a_terminal_a_question_leaves_the_agent_s_screen_whole(kind, world, top, ws, home):
    agent = kind(world, ws, home)
    trusted = {"hasCompletedOnboarding": True, "theme": "dark", "projects": {str(ws): {"hasTrustDialogAccepted": True}}}
    (home / ".claude.json").write_text(json.dumps(trusted))
    if kind is Codex:
        with open(home / ".codex/config.toml", "a") as config:
            config.write(f'check_for_update_on_startup = false\n[projects."{ws}"]\ntrust_level = "trusted"\n')
    world.script = [agent.shell("# intent: configure paths=.gitlab-ci.yml\necho 1 > .gitlab-ci.yml")]
    words = [
        *world.enter,
        "env",
        "-i",
        *(f"{name}={value}" for name, value in world.env.items()),
        "intentcage",
        "agent",
    ]
    words += agent.words[:2] if kind is Claude else ["codex", "--model=scripted"]
    (top / "start").write_text(f"{shlex.join(words)} 'Set up the quince task'; echo status $?")
    with terminal(top, ws) as screen:
        screen.type(f"sh {top}/start", "Enter")
        screen.shows("Allow it?")
        assert "configure paths=" in screen.text() and "Codex" not in screen.text() and "Claude" not in screen.text()
        screen.type("once", "Enter", until=DONE)
        assert "quince" in screen.text() and "Allow it?" not in screen.text() and (ws / ".gitlab-ci.yml").exists()
        screen.type("C-z", until="Stopped")
        screen.type("echo $((6 * 7))th", "Enter", until="42th")
        screen.type("clear; fg", "Enter", until="for agents")
        screen.type("/exit", until="/exit")
        eventually(lambda: screen.type("Enter") and "status 0" in screen.text())
        assert "made .gitlab-ci.yml." in screen.text()


def test_the_hook_holds_in_the_real_claude_code(claude, perform, world, ws, home, served):
    page = (support.ROOT / "docs/frameworks.md").read_text().partition("## Claude Code")[2]
    settings = json.loads(re.search(r"```json\n(.*?)```", page, re.DOTALL)[1].replace("hook ||", "hook --allow ||"))
    (home / ".claude").mkdir()
    (home / ".claude/settings.json").write_text(json.dumps(settings | {"permissions": {"deny": ["Bash(rm *)"]}}))
    world.env["INTENTCAGE_SOCKET"] = str(served)
    apart = "Agent", {"description": "Look", "prompt": "Look around.", "isolation": "worktree"}
    script = [
        claude.shell("cd src; A=$(hostname)"),
        claude.shell("echo $A > who"),
        claude.shell("ls && rm keep"),
        apart,
    ]
    perform(claude, script, caged=False)
    assert (ws / "src/who").read_text() == "sandbox\n" and (ws / "src/keep").exists() and not (ws / "who").exists()
    assert "outside the intentcage sandbox" in world.results[3] and len(host(ws, "git worktree list").splitlines()) == 1
    world.env["INTENTCAGE_SOCKET"] = "/nonexistent"
    perform(claude, [claude.shell("touch on-the-host")], caged=False)
    assert "blocked" in world.results[0] and not (ws / "on-the-host").exists()
