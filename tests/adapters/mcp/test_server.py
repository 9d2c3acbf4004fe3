import json
import subprocess
import sys

import anyio
import pytest

from intentcage.adapters.mcp.framing import LONGEST_MESSAGE
from tests.support import eventually, records

pytestmark = pytest.mark.anyio


async def test_the_official_client_runs_commands_under_the_intents_of_the_rules(connect, served, top, ws, log):
    (top / "rules.toml").write_text(
        'version = 1\n[intent.note]\nparams.paths = { within = ["*.txt"] }\nwrite = ["{paths}"]'
    )
    async with connect(["--rules", top / "rules.toml", "--log", log], ws, served) as client:

        async def run(command, **more):
            result = await client.call_tool("run_command", {"command": command, **more})
            return result.is_error, result.content[0].text

        (tool,) = (await client.list_tools()).tools
        offered = tool.input_schema["properties"]["intents"]["items"]["anyOf"]
        assert [each["properties"]["name"]["enum"] for each in offered] == [["note"]]

        failed, text = await run("echo hi > a.txt", intents=[])
        assert failed and not (ws / "a.txt").exists()
        advised = json.loads(text.rpartition("among the intents: ")[2])
        assert await run("echo hi > a.txt; echo kept > /tmp/x", intents=[advised], why="notes") == (
            False,
            "exit code 0",
        )
        assert (ws / "a.txt").read_text() == "hi\n"
        assert records(log, "intent.granted", intent="note", why="notes")
        assert 'source="stdout">\nkept\n</untrusted-output' in (await run("cat /tmp/x"))[1]

        failed, text = await run("touch a.py", intents=[{"name": "note", "paths": ["a.py"]}])
        assert failed and "is not within *.txt (rules.toml:2). Nothing was run" in text
        assert "cannot read the arguments" in (await run(7))[1]

        started = len(records(log, "command.started"))
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(run, "sleep 600")
            await anyio.to_thread.run_sync(eventually, lambda: len(records(log, "command.started")) > started)
            tasks.cancel_scope.cancel()
        await anyio.to_thread.run_sync(eventually, lambda: records(log, "command.ended", exit_code=137))


def test_a_message_past_the_limit_is_refused_by_its_id(cli):
    done = cli("mcp", input=json.dumps({"jsonrpc": "2.0", "id": 4, "method": "x" * LONGEST_MESSAGE}) + "\n")
    reply = json.loads(done.stdout)
    assert (done.returncode, reply["id"]) == (0, 4)
    assert f"more than {LONGEST_MESSAGE} bytes" in reply["error"]["message"]


def test_without_the_package_it_names_the_extra():
    program = "import sys; sys.modules['mcp'] = None; from intentcage.cli.main import main; main()"
    done = subprocess.run([sys.executable, "-Pc", program, "mcp"], capture_output=True, text=True)
    assert done.returncode == 125
    assert done.stderr.count("\n") == 1 and "pip install '.[mcp]'" in done.stderr


async def test_a_cell_keeps_its_variables_and_returns_a_figure(connect, served, ws):
    async with connect(["--interpreter"], ws, served) as client:
        assert [tool.name for tool in (await client.list_tools()).tools] == ["run_command", "run_python"]
        denied = await client.call_tool("run_python", {"code": "x = [1, 2]; open('a', 'w')", "intents": []})
        assert denied.is_error and '{"name": "edit", "paths": ["a"]}' in denied.content[0].text
        shown = await client.call_tool(
            "run_python", {"code": "import matplotlib.pyplot as p; p.plot(x); p.savefig('a.png')"}
        )
        assert not shown.is_error and shown.content[1].mime_type == "image/png" and (ws / "a.png").exists()
