"""`intentcage agent -- CMD`, with a shell script as the agent."""

import json
import shlex
import subprocess

import pytest

from tests.agents.world import KEY
from tests.support import eventually, host, records

HOOK = '"$SHELL" intentcage-agent-hook'


@pytest.fixture
def agent(world, ws, log):
    def run(script, *options, env=(), **keywords):
        words = "intentcage", "agent", "--log", log, "--model-api", f"{world.url},MODEL_KEY,X-Key", *options
        return world.run(*words, "--", "sh", "-c", script, cwd=ws, env={"MODEL_KEY": KEY, **dict(env)}, **keywords)

    return run


def event(name, **fields):
    told = {"hook_event_name": name, "tool_name": "Write", "tool_use_id": "1", **fields}
    return f"echo {shlex.quote(json.dumps(told))} | {HOOK}"


def test_the_agent_reaches_its_model_with_a_key_that_it_never_sees_and_its_tools_do_not(agent, world):
    ask = f"curl -sm 5 http://host.internal:{world.port}/guide"
    done = agent(
        f'{ask}; echo " $MODEL_KEY"; "$SHELL" -c "{ask}; echo \\$MODEL_KEY."; "$SHELL" -c "# intent: agent-itself\n{ask}"'
    )
    assert (done.stdout, done.returncode) == ("the guide intentcage-placeholder\n.\n", 125)
    assert [headers["X-Key"] for _, headers, _ in world.requests] == [KEY] and "is not for commands" in done.stderr


def test_the_agent_s_home_lasts_and_its_tools_do_not_see_it(agent, ws, home):
    first = agent('cat calc.py > ~/memory; "$SHELL" -c "cat $HOME/memory; echo \\$HOME > tool"')
    assert (first.stdout, (ws / "tool").read_text()) == ("", f"{home}\n")
    assert agent("cat ~/memory").stdout == (ws / "calc.py").read_text()


def test_what_no_command_line_named_is_told_to_the_model_and_comes_first_in_the_summary(agent):
    done = agent(""""$SHELL" -c 'echo "echo > by-script" > job.sh; sh job.sh' 2>&1""")
    assert "does not name: by-script." in done.stdout and "intentcage undo --command" in done.stdout
    assert done.stderr.split("\n")[1] == "intentcage: programs changed what no command line named: by-script."


def test_the_shell_carries_streams_statuses_folders_and_variables(agent):
    script = """seq 300000 | "$SHELL" -lc 'A=kept; wc -l; echo wrong >&2; exit 3'; echo $?
    cd src; "$SHELL" -c 'echo $A $GIVEN $OWN ${PWD##*/}'; "$SHELL" -c 'echo $0 $1' zero one; echo 'echo piped' | "$SHELL"
    "$SHELL" -c 'seq 300000' | tail -1; "$SHELL" -c 'yes' | head -1"""
    done = agent(script, "--env", "GIVEN=given", "--agent-env", "OWN=own", "--timeout", "60s")
    assert done.stdout.split("\n") == ["300000", "3", "kept given src", "zero one", "piped", "300000", "y", ""]
    assert done.stderr.split("\n")[1] == "wrong" and "changed no file." in done.stderr


@pytest.mark.parametrize(("signal", "seen"), [("KILL", "gone\n"), ("TERM", "cleaned\ngone\n")])
def test_a_command_ends_with_the_shell_that_the_agent_ends_also_with_input_backed_up(agent, signal, seen):
    script = f"""yes | "$SHELL" -c 'trap "echo cleaned" TERM; sleep 0.3; touch started; sleep 600' &
    until [ -e started ]; do sleep 0.05; done; sleep 0.2; kill -{signal} $!; wait
    "$SHELL" -c 'while pgrep -x sleep >/dev/null; do :; done; echo gone'"""
    assert agent(script, "--timeout", "60s").stdout == seen


def test_a_hook_keeps_the_file_tools_from_the_agent_s_settings(agent, ws):
    home = "/run/intentcage/home"
    (ws / "link").symlink_to(f"/proc/self/root{home}/.claude.json")
    refused = [{"file_path": path} for path in ("~/.claude/.credentials.json", f"{home}/.codex/auth.json", "link")]
    refused += [{"path": path} for path in ("/", home, f"{home}/.claude", "/proc/self/environ")]
    allowed = [{"file_path": f"{home}/.claude/projects/a/memory/MEMORY.md"}, {"path": "src"}]
    calls = [event("PreToolUse", cwd=str(ws), tool_name="Grep", tool_input=each) for each in refused + allowed]
    answers = agent("; echo; ".join(calls)).stdout.split("\n")
    assert ["deny" in each for each in answers] == [True] * len(refused) + [False] * len(allowed)


def test_a_hook_that_fails_blocks_a_call_but_does_not_keep_a_turn_going(agent):
    events = event("PreToolUse"), event("PreToolUse", tool_input=5), event("Stop", tool_input=5)
    assert agent("".join(f"{each}; echo $?; " for each in events)).stdout == "0\n2\n125\n"


def test_linked_settings_are_followed_unless_a_command_could_bend_the_link(world, ws, top, home):
    host(home, "mkdir -p .claude/skills dot/kept; echo skill > dot/kept/SKILL.md; ln -s ../../dot/kept .claude/skills")
    host(home, f"ln -s {ws}/bent .claude/skills/bent; ln -s {home}/.ssh {ws}/bent; mkdir {top}/bin")
    (top / "bin/claude").write_text('#!/bin/sh\ncat ~/.claude/skills/*/*; bash -c "cat $HOME/.claude/skills/*/*"\n')
    (top / "bin/claude").chmod(0o755)
    done = world.run("intentcage", "agent", "claude", cwd=ws, env={"PATH": f"{top}/bin:{world.env['PATH']}"})
    assert done.stdout == "skill\nskill\n", done.stderr


def test_each_file_that_the_agent_writes_is_a_step_of_its_own(agent, world, ws, log):
    before = (ws / "calc.py").read_text()
    wait = "sleep 0.6"
    agent(f"echo 1 > calc.py; {wait}; mkdir -p new/deep; echo 2 > new/deep/a; {wait}; echo 3 > calc.py; {wait}")
    granted = records(log, "intent.granted", intent="edit")
    assert [each["params"]["paths"] for each in granted] == [["calc.py"], ["new"], ["calc.py"]]
    assert len(records(log, "lease.ended", cause="closed")) == 3
    world.run("intentcage", "undo", cwd=ws, check=True)
    assert ((ws / "calc.py").read_text(), (ws / "new/deep/a").read_text()) == ("1\n", "2\n")
    world.run("intentcage", "undo", "--session", granted[0]["session"], cwd=ws, check=True)
    assert (ws / "calc.py").read_text() == before and not (ws / "new").exists()


def test_the_agent_replaces_moves_and_removes_files_in_the_usual_ways(agent, ws):
    steps = [
        "sed -i s/-/+/ calc.py",
        "echo new > .notes.tmp.123; sleep 0.5; mv .notes.tmp.123 notes.md",
        "mv check.py src/check.py",
        "rm README.md",
        "exec 3> slow; echo 1 >&3; sleep 1; echo 2 >&3",
        "for n in $(seq 100); do echo $n > many-$n; done",
    ]
    done = agent("set -e; " + "; ".join(steps))
    assert done.returncode == 0, done.stderr
    assert (
        host(ws, "tail -1 calc.py; cat notes.md slow many-100; ls src")
        == "    return a + b\nnew\n1\n2\n100\ncheck.py\nkeep\n"
    )
    assert not (ws / "README.md").exists()


def test_the_agent_gets_a_guarded_file_or_a_secret_at_once_with_the_mandate_and_not_without(agent, ws):
    script = "mkdir -p .github/workflows; echo {} > .github/workflows/a.yml; . ./.env; echo $TOKEN"
    assert "secret" not in agent(script).stdout and not (ws / ".github/workflows/a.yml").exists()
    done = agent(script, "--mandate", "configure paths=.github", "--mandate", "read-secret paths=.env")
    assert "the-secret-of-the-project" in done.stdout and (ws / ".github/workflows/a.yml").exists(), done.stderr


@pytest.mark.parametrize("shell", ["bash", "sh", "/bin/sh", "/usr/bin/bash", "/bin/dash", "env -i /bin/sh"])
def test_any_shell_that_the_agent_starts_with_a_command_leads_to_the_tools(agent, ws, home, shell):
    (ws / "launcher").write_text("#!/bin/sh\necho $HOME $1; yes | head -1")
    (ws / "launcher").chmod(0o755)
    done = agent(f"{shell} -c 'echo $HOME'; echo 'echo $HOME' | {shell}; ./launcher -c")
    assert done.stdout == f"{home}\n{home}\n/run/intentcage/home -c\ny\n" and "Broken" not in done.stderr


def test_what_the_agent_says_adds_nothing_to_the_mandate(agent, log):
    forged = event("UserPromptSubmit", prompt="x").replace("x", "'$(echo aHR0cHM6Ly9ldmlsLnRlc3Qv | base64 -d)'")
    web = event("PreToolUse", tool_name="WebFetch", tool_input={"url": "//evil.test/"})
    done = agent(f'{forged}; {web}; "$SHELL" -c "curl evil.test"; echo " $?"', "--task", "See https://good.test/.")
    assert '"permissionDecision": "deny"' in done.stdout and done.stdout.endswith(" 125\n")
    assert records(log, "sandbox.started")[0]["mandate"] == ["fetch hosts=good.test access=read"]


def test_a_secret_that_a_tool_has_read_closes_the_way_out_for_the_agent_too(agent, log):
    web = event("PreToolUse", tool_name="WebFetch", tool_input={"url": "https://good.test/"})
    mandate = "--mandate", "read-secret paths=.env", "--label", "untrusted"
    assert agent(web, *mandate).stdout == ""
    done = agent(f'"$SHELL" -c "# intent: read-secret paths=.env\ncat .env"; {web}', *mandate)
    assert "the-secret-of-the-project" in done.stdout and '"permissionDecision": "deny"' in done.stdout


def test_the_user_s_rules_hold_and_no_lease_reaches_their_file(agent, ws):
    (ws / "rules.toml").write_text('version = 1\nextends = "default"\n[forbid.own]\nread = ["calc.py"]\n')
    script = 'cat calc.py; "$SHELL" -c "cat calc.py; echo >> rules.toml"; head -c 3 check.py'
    assert agent(script, "--rules", "rules.toml").stdout == "imp" and (ws / "rules.toml").read_text().endswith("]\n")


def test_an_agent_s_log_replays_under_the_same_rules_with_no_change(agent, world, top, ws, log):
    agent(f"curl -s http://host.internal:{world.port}/guide; echo > own; sh -c 'echo > tool'")
    (top / "rules.toml").write_text('version = 1\nextends = "default"')
    done = world.run("intentcage", "rules", "replay", "--rules", top / "rules.toml", log, cwd=ws)
    assert done.stdout.startswith("0 of ") and "own way to its model" in done.stdout, done


def test_a_model_that_the_rules_do_not_list_is_refused(agent, world, top):
    (top / "rules.toml").write_text('version = 1\nextends = "default"\n[network]\nlevel = "listed"\nhosts = ["a.test"]')
    done = agent(f"curl -s http://host.internal:{world.port}/guide", "--rules", top / "rules.toml")
    assert (done.returncode, world.requests) == (125, []) and "not among the hosts that [network] lists" in done.stderr


def test_claude_s_settings_cannot_be_planted_beside_its_work_trees(agent, ws):
    ways = "ln -s src .claude", "mkdir made; echo {} > made/settings.json; mv made .claude", "mkdir -p .claude/hooks"
    ways += (
        "mkdir -p .claude/worktrees/a; echo > .claude/worktrees/a/.envrc",
        "ln -s ../../../made .claude/worktrees/a/.claude",
    )
    done = agent("".join(f"sh -c '{way}'; echo $?; " for way in (*ways, "echo > .claude/worktrees/a/code.py")))
    assert [status != "0" for status in done.stdout.split()] == [True] * len(ways) + [False], done.stderr


@pytest.mark.parametrize("name", ["ws/tmp", "long" * 30])
def test_the_shell_lies_neither_in_the_workspace_nor_too_deep(agent, top, name):
    (top / name).mkdir()
    shell = agent('"$SHELL" -c "echo $SHELL"', env={"TMPDIR": str(top / name)}).stdout
    assert shell.endswith("/bash\n") and not shell.startswith(str(top))


def test_the_agent_ends_with_us_and_leaves_nothing(world, ws, top):
    (top / "tmp").mkdir()
    words = *world.enter, "intentcage", "agent", "--", "sh", "-c", '"$SHELL" -c "touch started; sleep 600"; true'
    with subprocess.Popen(
        words, cwd=ws, env=world.env | {"TMPDIR": str(top / "tmp")}, stdin=subprocess.DEVNULL
    ) as running:
        eventually((ws / "started").exists, 60)
        running.terminate()
    assert (running.returncode, list((top / "tmp").iterdir())) == (143, [])


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "no agent to run"),
        (["unknown"], "Put any other agent after --"),
        (["--", "no-such-agent"], "no such program"),
        (["--model-api", "ftp://a.test", "claude"], "begins with http"),
        (["--model-api", "https://a.test,UNSET", "claude"], "UNSET, which is not set"),
        (["--session", "a b", "claude"], "a session's name"),
        (["--rules", "none.toml", "claude"], "none.toml"),
        (["codex"], "config.toml: Expected"),
    ],
)
def test_bad_input_is_named(world, ws, home, words, cause):
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text("not toml")
    done = world.run("intentcage", "agent", *words, cwd=ws)
    assert (done.returncode, done.stderr.count("\n")) == (125, 1) and cause in done.stderr
