"""usage: inspect_eval.py WORKSPACE LOG COMMAND...   Prints what Inspect's mock model was told in each of two tasks."""

import json
import sys

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash


def told(sandbox, tool, commands, files=None):
    script = [ModelOutput.for_tool_call("mockllm/model", "bash", {"command": command}) for command in commands]
    script.append(ModelOutput.from_content("mockllm/model", "done"))
    for output in script:
        output.usage = ModelUsage()  # or it would download a tokenizer
    task = Task([Sample("go", files=files)], solver=[use_tools(tool), generate()], sandbox=sandbox)
    (log,) = eval(task, model=get_model("mockllm/model", custom_outputs=script), display="none")
    assert log.status == "success", log.error
    return [message.text for message in log.samples[0].messages if message.role == "tool"]


def configured(workspace, log, *commands):
    from intentcage.adapters import inspect_ai as ours

    return told(("intentcage", ours.IntentcageConfig(workspace=workspace, log=log)), ours.bash(), commands)


by_name = told("intentcage", bash(), ["cat given.txt"], {"given.txt": "from the sample"})
print(json.dumps({"by name": by_name, "configured": configured(*sys.argv[1:])}))
