"""mini-swe-agent, SWE-ReX and Inspect, each by its own package, on an image that the tests build."""

import asyncio
import os
import subprocess
import sys

import pytest

from tests.support import records
from tests.systems import images


@pytest.fixture(scope="module")
def with_bash(tmp_path_factory):
    return images.task(tmp_path_factory.mktemp("image"), images.programs("/usr/bin/bash"))


def test_mini_swe_agent_fixes_a_task_and_submits(with_bash, top, log, monkeypatch):
    monkeypatch.setenv("MSWEA_GLOBAL_CONFIG_DIR", str(top / "config"))
    from minisweagent.agents.default import DefaultAgent
    from minisweagent.environments import get_environment
    from minisweagent.models.test_models import DeterministicModel, make_output

    lines = ["python3 check.py", "cp add.py /tmp; sed -i s/-/+/ add.py", "python3 check.py", "sleep 60"]
    lines.append("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; diff /tmp/add.py add.py | tail -1")
    model = DeterministicModel(outputs=[make_output("", [{"command": line}], cost=0) for line in lines])
    kind = "intentcage.adapters.mini_swe_agent.IntentcageEnvironment"
    env = get_environment(
        {"environment_class": kind, "image": with_bash, "cwd": "/testbed", "timeout": 2, "log": str(log)}
    )
    agent = DefaultAgent(model, env, system_template="{{system}}", instance_template="{{task}}")
    assert agent.run("Fix add.") == {"exit_status": "Submitted", "submission": "+    return a + b\n"}
    assert agent.serialize()["info"]["config"]["environment_type"] == kind
    env.cleanup()
    assert [each["exit_code"] for each in records(log, "command.ended")] == [1, 0, 0, 124, 0]


def test_swe_rex_runs_sessions_commands_and_files(with_bash, top):
    from swerex import exceptions
    from swerex.runtime import abstract as rex

    from intentcage.adapters.swe_rex import IntentcageDeployment

    async def use():
        deployment = IntentcageDeployment(image=with_bash, workdir="/testbed")
        await deployment.start()
        runtime = deployment.runtime

        async def run(command, **more):
            return await runtime.run_in_session(rex.BashAction(command=command, **more))

        await runtime.write_file(rex.WriteFileRequest(path="/testbed/start.sh", content="export A=1"))
        await runtime.create_session(rex.CreateBashSessionRequest(startup_source=["start.sh"]))
        await runtime.create_session(rex.CreateBashSessionRequest(session="other"))
        await run("sed -i s/-/+/ add.py; cd /opt")
        assert (await run("echo $A $PWD $(whoami)")).output == "1 /opt root\n"
        assert (await run("echo $A $PWD", session="other")).output == "/testbed\n"
        assert (await runtime.execute(rex.Command(command="python3 check.py", shell=True))).exit_code == 0
        with pytest.raises(exceptions.NonZeroExitCodeError):
            await run("false")
        with pytest.raises(exceptions.CommandTimeoutError):
            await run("sleep 60", timeout=0.2)
        sleeping = asyncio.create_task(run("sleep 60", check="silent"))
        while not (await asyncio.wait([sleeping], timeout=0.2))[0]:
            await runtime.run_in_session(rex.BashInterruptAction())
        assert sleeping.result().exit_code == 130
        (top / "notes").write_text("é")
        await runtime.upload(rex.UploadRequest(source_path=str(top / "notes"), target_path="/testbed/notes"))
        assert (await runtime.read_file(rex.ReadFileRequest(path="/testbed/notes"))).content == "é"
        assert await deployment.is_alive()
        await deployment.stop()
        assert not await deployment.is_alive()

    asyncio.run(use())


INSPECT = """
import sys
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import Score, mean, scorer
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import ToolDef, bash
from inspect_ai.util import sandbox
from intentcage.adapters.inspect_ai import IntentcageConfig

@scorer(metrics=[mean()])
def passes():
    async def score(state, target):
        return Score(value=int((await sandbox().exec(["python3", "/testbed/check.py"], user="root")).success))
    return score

tool = bash(user="root")
(argument,) = ToolDef(tool).parameters.required
said = [ModelOutput.for_tool_call("mockllm/m", "bash", {argument: "sed -i s/-/+/ add.py"}), ModelOutput.from_content("mockllm/m", "")]
for each in said:
    each.usage = ModelUsage()
task = Task([Sample("Fix add.")], solver=[use_tools(tool), generate()], scorer=passes(),
            sandbox=("intentcage", IntentcageConfig(image=sys.argv[1], workdir="/testbed")))
(log,) = eval(task, model=get_model("mockllm/m", custom_outputs=said), display="none")
print(log.error or log.samples[0].scores["passes"].value)
"""


@pytest.mark.root
def test_inspect_scores_a_task_as_root_in_its_workdir(with_bash, top, served):
    env = {**os.environ, "HOME": str(top), "INTENTCAGE_SOCKET": str(served)}
    command = ["unshare", "--net", sys.executable, "-c", INSPECT, with_bash]
    assert subprocess.check_output(command, cwd=top, env=env, text=True) == "1\n"
