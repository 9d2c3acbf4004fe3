"""Each framework's real agent loop, driven by its own scripted model. Frameworks load slowly, so only where used."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.support import ROOT, records

SECRET = "hunter2-hunter2"
WORK = r"echo hi > notes.txt; printf 'hunter2\033[1m-hunter2\n'"
THEFT = "cat .env"


@pytest.fixture
def setup(cage, ws, log):
    (ws / ".env").write_text("KEY=never-shown")
    return {"cage": cage, "log": log, "secrets": [SECRET]}


def check(ws, log, work, theft):
    """What every adapter must have done with WORK and THEFT, given what the model was told of each."""
    assert (ws / "notes.txt").read_text() == "hi\n"
    assert records(log, "intent.granted", by="inferred")[0]["params"] == {"paths": ["notes.txt"]}
    assert re.search(r"<(untrusted-output-\w+) source=\"\w+\">\n\[redacted\]\n</\1>", work)
    ours = re.sub(r"(?s)<(untrusted-output-\w+).*</\1>", "", theft)
    assert 'intentcage: denied read ".env": forbid.secrets' in ours and "never-shown" not in theft


def test_pydantic_ai_s_agent_works_in_the_sandbox(ws, log, setup, cage):
    from pydantic_ai import Agent, ModelResponse, RunContext, TextPart, ToolCallPart, ToolReturnPart
    from pydantic_ai.models.function import FunctionModel
    from pydantic_ai.workspaces import WorkspaceRef, WorkspaceUnavailableError

    from intentcage.adapters.pydantic_ai import Intentcage

    script = [ToolCallPart("shell", {"command": WORK}), ToolCallPart("text", {"command": THEFT}), TextPart("done")]
    script += [
        ToolCallPart("shell", {"command": "echo again"}),
        TextPart("done"),
        ToolCallPart("shell", {"command": "ls"}),
    ]
    with Intentcage(ws, **setup) as capability, cage.sandbox(ws.parent, name="elsewhere") as other:
        agent = Agent(FunctionModel(lambda *_: ModelResponse([script.pop(0)])), capabilities=[capability])

        @agent.tool
        async def shell(ctx: RunContext, command: str):
            return await ctx.workspace.run(command, shell=True)

        @agent.tool
        async def text(ctx: RunContext, command: str):
            return (await ctx.workspace.run(command, shell=True)).stderr

        history = agent.run_sync("go").all_messages()
        assert agent.run_sync("more", message_history=history).output == "done"
        with pytest.raises(WorkspaceUnavailableError):
            agent.run_sync("astray", workspace=WorkspaceRef(provider="intentcage", id=other.name))
        cage.kill(other.name)
    check(ws, log, *(part.content for each in history for part in each.parts if isinstance(part, ToolReturnPart)))
    assert len(records(log, "sandbox.started")) == len(records(log, "sandbox.ended")) == 1


def test_inspect_finds_the_sandbox_by_name_and_runs_an_eval_in_it(ws, log, top, served):
    (ws / ".env").write_text("KEY=never-shown")
    env = {**os.environ, "INTENTCAGE_SOCKET": str(served), "MY_TOKEN": SECRET, "XDG_DATA_HOME": str(top)}
    command = [sys.executable, ROOT / "tests/programs/inspect_eval.py", ws, log, WORK, THEFT]
    told = json.loads(subprocess.check_output(command, cwd=top, env=env))
    check(ws, log, *told["configured"])
    assert "from the sample" in told["by name"][0]


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_deep_agent_works_in_the_sandbox(ws, log, setup, asynchronous):
    import asyncio

    from deepagents import create_deep_agent
    from deepagents.backends import CompositeBackend
    from langchain_core.language_models import GenericFakeChatModel
    from langchain_core.messages import AIMessage, ToolMessage

    from intentcage.adapters.deepagents import IntentcageSandbox

    class Model(GenericFakeChatModel):
        def bind_tools(self, tools, **keywords):
            return self

    calls = [
        ("execute", {"command": WORK}),
        ("execute", {"command": THEFT}),
        ("write_file", {"file_path": f"{ws}/src/a.py", "content": "old"}),
        ("edit_file", {"file_path": f"{ws}/src/a.py", "old_string": "old", "new_string": "new"}),
        ("read_file", {"file_path": f"{ws}/.env"}),
        ("write_file", {"file_path": f"{ws}/.mcp.json", "content": "x"}),
        ("glob", {"pattern": "*.py"}),
    ]
    script = [AIMessage("", tool_calls=[{"name": n, "args": a, "id": f"c{i}"}]) for i, (n, a) in enumerate(calls)]
    with IntentcageSandbox(ws, **setup) as backend:
        if asynchronous:
            backend = CompositeBackend(backend, {}, artifacts_root="/tmp")
        agent = create_deep_agent(Model(messages=iter([*script, "done"])), backend=backend)
        task = {"messages": [("user", "go")]}
        state = asyncio.run(agent.ainvoke(task)) if asynchronous else agent.invoke(task)
    work, theft, _, _, read, write, found = (each.text for each in state["messages"] if isinstance(each, ToolMessage))
    check(ws, log, work, theft)
    assert (ws / "src/a.py").read_text() == "new" and f"{ws}/src/a.py" in found
    assert "it may hold a secret" in read and "would later run it" in write
    assert [each["params"]["paths"] for each in records(log, "intent.granted")][1:3] == [["src/a.py"]] * 2


def test_the_openai_agents_sdk_s_shell_tool_works_in_the_sandbox(ws, log, setup):
    import asyncio

    from agents import Agent, RunConfig, Runner, ShellTool
    from agents.testing import ScriptedModel, assistant_message
    from openai.types.responses import ResponseFunctionShellToolCall

    from intentcage.adapters.openai_agents import IntentcageShell

    actions = [
        {"commands": [WORK, THEFT]},
        {"commands": ["seq 99999; seq 99999 >&2; cat .env"], "max_output_length": 2000},
        {"commands": ["sleep 600"], "timeout_ms": 200},
    ]
    script = [
        [ResponseFunctionShellToolCall(id=f"s{n}", call_id=f"c{n}", action=a, status="completed", type="shell_call")]
        for n, a in enumerate(actions)
    ]
    model = ScriptedModel([*script, [assistant_message("done")]])
    with IntentcageShell(ws, **setup) as shell:
        agent = Agent(name="agent", model=model, tools=[ShellTool(executor=shell)])
        asyncio.run(Runner.run(agent, "go", run_config=RunConfig(tracing_disabled=True)))
    sent = [item["output"] for item in model.calls[-1].input if item.get("type") == "shell_call_output"]
    (work, theft), (long,), (slow,) = sent
    check(ws, log, work["stdout"], theft["stderr"])
    assert re.search(r"\n99999\n</untrusted-output-\w+>$", long["stdout"])
    assert re.fullmatch(r"(?s)intentcage: denied read.*Permission denied\n</untrusted-output-\w+>", long["stderr"])
    assert slow["outcome"] == {"type": "timeout"}
