"""The hook, fed the JSON that Claude Code's hooks reference describes. Its commands are run as Claude Code would."""

import json
import subprocess
import sys
import uuid

import pytest

from intentcage.client import Client
from tests.support import eventually, records


@pytest.fixture
def hook(cli, ws):
    def send(name, *options, session=str(uuid.uuid4()), env=(), **fields):  # noqa: B008
        event = {"session_id": session, "transcript_path": "/none.jsonl", "cwd": str(ws), "permission_mode": "default"}
        event |= {"hook_event_name": name, **fields}
        return cli("hook", *options, input=json.dumps(event), env={"CLAUDE_PROJECT_DIR": str(ws), **dict(env)})

    yield send
    assert send("SessionEnd", reason="other").returncode == 0


def answer(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["hookSpecificOutput"]


def call(command, tool="Bash"):
    given = {"command": command, "description": "Take notes", "timeout": 60000, "run_in_background": False}
    return {"tool_name": tool, "tool_input": given, "tool_use_id": "toolu_1"}


def shell(hook, command, *options, **fields):
    return ["bash", "-c", answer(hook("PreToolUse", *options, **call(command), **fields))["updatedInput"]["command"]]


def perform(*arguments, **fields):
    return subprocess.run(shell(*arguments, **fields), capture_output=True, text=True)


def test_a_conversation_keeps_one_sandbox_until_it_ends(hook, ws, served):
    (ws / "sub").mkdir()
    assert "sandbox" in answer(hook("SessionStart", source="startup"))["additionalContext"]
    assert (
        perform(hook, 'echo "it\'s $(hostname)" > notes.txt; echo kept > /tmp/a', cwd=str(ws / "sub")).returncode == 0
    )
    assert (ws / "sub/notes.txt").read_text() == "it's sandbox\n"
    assert records(served.parent / "log", "intent.granted", by="inferred", why="Take notes")
    assert "\nkept\n</untrusted-output" in perform(hook, "cat /tmp/a").stdout
    assert perform(hook, "cat /tmp/a", session="another").returncode == 1
    for fields in ({}, {"session": "another"}):
        assert hook("SessionEnd", reason="logout", **fields).stdout == ""
    with Client.connect(served) as cage:
        assert not [each for each in cage.sandboxes() if each.workspace == str(ws)]


def test_the_answer_has_the_published_shape_and_asks_unless_told_not_to(hook):
    told, given = answer(hook("PreToolUse", **call("ls"))), call("ls")["tool_input"]
    assert told.keys() == {"hookEventName", "permissionDecision", "permissionDecisionReason", "updatedInput"}
    assert (told["hookEventName"], told["permissionDecision"]) == ("PreToolUse", "ask")
    assert told["updatedInput"] | {"command": "ls"} == given
    assert answer(hook("PreToolUse", "--allow", **call("ls")))["permissionDecision"] == "allow"


def test_a_denial_reaches_the_model_and_fixed_intents_hold(hook, ws):
    done = perform(hook, "# intent: edit paths=b\ntouch a b", "-i", "edit paths=a")
    assert done.returncode == 1 and '>\nintentcage: denied write "b"' in done.stdout
    assert [path.name for path in ws.iterdir()] == ["a"]


def test_ending_the_host_s_process_ends_the_command(hook, ws, served):
    with subprocess.Popen(shell(hook, "touch started; sleep 600")) as process:
        eventually((ws / "started").exists, 120)
        process.terminate()
    with Client.connect(served) as cage:
        eventually(lambda: [each.commands for each in cage.sandboxes() if each.workspace == str(ws)] == [[]])


def test_tools_that_act_outside_the_sandbox_are_denied_unless_named(hook):
    for tool in ("Read", "Write", "mcp__any__tool"):
        assert answer(hook("PreToolUse", "--uncovered", "Grep", **call("", tool)))["permissionDecision"] == "deny"
    for tool in ("Grep", "TodoWrite"):
        done = hook("PreToolUse", "--uncovered", "Glob,Grep", **call("", tool))
        assert (done.returncode, done.stdout) == (0, "")


def test_every_failure_blocks_the_call(hook, cli, top):
    failures = {
        "daemon": hook("PreToolUse", **call("ls"), env={"INTENTCAGE_SOCKET": str(top / "none")}),
        "no workspace": hook("PreToolUse", **call("ls"), env={"CLAUDE_PROJECT_DIR": ""}),
        "installed in the workspace": hook("PreToolUse", "--workspace", sys.prefix, **call("ls")),
        "`$.command`": hook("PreToolUse", **call(None)),
        "cannot read the event": cli("hook", input="{"),
    }
    for cause, done in failures.items():
        assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1) and cause in done.stderr


def test_a_subagent_that_would_act_on_the_host_is_refused(hook):
    def ask(**more):
        return hook("PreToolUse", tool_name="Agent", tool_input={"description": "Look", "prompt": "Look.", **more})

    assert (ask(model="haiku", isolation=None).returncode, ask().stdout) == (0, "")
    assert answer(ask(isolation="worktree"))["permissionDecision"] == "deny"
    assert hook("WorktreeCreate").returncode == 2


def test_a_hook_that_gets_no_answer_blocks_the_call_by_itself():
    hurried = "import intentcage.cli.hook as h, intentcage.cli.main as m; h.SECONDS = 1; m.main()"
    with subprocess.Popen(
        [sys.executable, "-c", hurried, "hook"], stdin=subprocess.PIPE, stderr=subprocess.PIPE
    ) as slow:
        assert slow.wait() == 2 and b"blocked" in slow.stderr.read()
