import re
import subprocess
import sys

import anyio
import pytest

from intentcage.adapters.runner import Runner, in_thread
from intentcage.client import IntentcageError
from tests.support import eventually, records


def test_a_denial_names_the_comment_that_makes_the_command_work(cage_under, ws):
    (ws / "tool").write_text("#!/usr/bin/perl\nopen(F, '>', 'no' . 'tes') or die $!")
    (ws / "tool").chmod(0o755)
    with Runner(ws, cage=cage_under("sandbox.never_on_use = true")) as runner:
        comment = re.search(r"# intent: .*", runner.run("./tool").notes)[0]
        assert runner.run(f"cat <<END\n{comment}\nEND\n./tool").exit_code != 0
        assert runner.run(f"{comment}\n./tool").exit_code == 0
    assert comment == "# intent: edit paths=notes" and (ws / "notes").exists()


def test_a_comment_cannot_ask_for_a_secret(cage, ws):
    (ws / ".env").write_text("A=1")
    script = "# intent: read-secret paths=.env\ncat .env"
    secret = ["read-secret paths=.env"]
    with Runner(ws, cage=cage, mandate=secret) as runner, Runner(ws, cage=cage, intents=secret) as control:
        assert "cannot ask for" in runner.run(script).notes
        assert control.run(script).stdout == "A=1"


def test_a_callback_sees_what_is_proposed_and_decides(cage, ws):
    steps, results = [], []
    with Runner(
        ws, cage=cage, intents=lambda step: steps.append(step) or ["edit paths=b"], on_result=results.append
    ) as r:
        r.run("touch a b")
    assert steps[0].command == "touch a b" and steps[0].proposed[0].params["paths"] == ["a", "b"]
    assert [path.name for path in ws.iterdir()] == ["b"] and results[0].denials[0].target == str(ws / "a")


def test_the_secrets_of_both_environments_are_redacted(cage, ws, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "of-the-controller")
    with Runner(ws, cage=cage, env={"GH_TOKEN": "of-the-command", "PLAIN": "no-secret-at-all"}) as runner:
        ran = runner.run("echo of-the-controller $GH_TOKEN $PLAIN")
    assert ran.stdout == ran.exact(runner.secrets)[0] == "[redacted] [redacted] no-secret-at-all\n"


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_cancelling_kills_the_command(cage, ws, log, backend):
    async def main():
        async with anyio.create_task_group() as group:
            group.start_soon(in_thread, runner.run, "sleep 600")
            await in_thread(eventually, lambda: log.exists() and records(log, "command.started"))
            group.cancel_scope.cancel()

    with Runner(ws, cage=cage, log=log) as runner:
        anyio.run(main, backend=backend)
        assert eventually(lambda: records(log, "command.ended"))[0]["exit_code"] == 137


def test_a_given_sandbox_is_left_open_and_a_closed_runner_refuses(cage, box):
    with Runner(box, cage=cage) as runner:
        assert runner.run("echo hi > /tmp/a").exit_code == 0
    assert box.run(["cat", "/tmp/a"]).stdout == b"hi\n"
    with pytest.raises(IntentcageError, match="closed"):
        runner.run("true")


@pytest.mark.parametrize(
    ("module", "framework", "extra"),
    [
        ("pydantic_ai", "pydantic_ai", "pydantic-ai"),
        ("inspect_ai", "inspect_ai", "inspect"),
        ("deepagents", "deepagents", "deepagents"),
        ("openai_agents", "agents", "openai-agents"),
        ("smolagents", "smolagents", "smolagents"),
    ],
)
def test_an_adapter_without_its_framework_names_the_extra(module, framework, extra):
    source = f"import sys; sys.modules['{framework}'] = None; import intentcage.adapters.{module}"
    last = subprocess.run([sys.executable, "-Pc", source], capture_output=True, text=True).stderr.splitlines()[-1]
    assert last.startswith("ImportError: this adapter's framework is missing") and last.endswith(f"[{extra}]'")
