"""The blocking and the async client have the same methods, at run time and for a type checker."""

import inspect
import re
import subprocess
import sys

import pytest

from intentcage import client
from intentcage.client import AsyncClient, asynchronous, blocking
from tests.support import ok

TWINS = {name: getattr(client, name) for name in ("Client", "Command", "Lease", "Sandbox", "Shell", "Stage")}
TWINS["Files"] = blocking.Files


def surface(kind):
    def parameters(member):
        found = inspect.signature(member).parameters.values() if callable(member) else ()
        return [(each.name, each.kind, each.default) for each in found]

    members = {name: member for name, member in inspect.getmembers(kind) if not name.startswith("_")}
    return {name: parameters(member) for name, member in members.items() if name not in ("close", "aclose")}


@pytest.mark.parametrize("name", TWINS)
def test_twins_have_the_same_methods_with_the_same_parameters(name):
    assert surface(getattr(asynchronous, f"Async{name}")) == surface(TWINS[name]) != {}


def test_a_shared_method_is_an_ordinary_function_with_its_text():
    assert inspect.iscoroutinefunction(AsyncClient.redo) and not inspect.iscoroutinefunction(client.Client.redo)
    assert AsyncClient.redo.__doc__ == client.Client.redo.__doc__ == "Take the workspace's last undo back."
    assert inspect.signature(client.Client.metrics).return_annotation is str


@pytest.mark.trio
@pytest.mark.root
async def test_the_async_client_says_that_it_is_embedded_and_reads_a_users_history(ws):
    async with AsyncClient.embedded() as cage, cage.sandbox(ws) as box:
        ok(await box.run(["sh", "-c", "echo new > a"], intents=["edit paths=a"]))
        (step,) = await cage.changes(workspace=ws, uid=0)
        assert cage.is_embedded and "+new\n" in await cage.diff(step, uid=0)


USERS_PROGRAM = """
from intentcage.client import AsyncClient, AsyncSandbox, Client, Sandbox
def blocking(cage: Client, box: Sandbox) -> None:
    reveal_type(cage.metrics())
    reveal_type(box.files.read("a", limit=3))
    cage.changes(workspace=".", sandbox=3)
async def awaiting(cage: AsyncClient, box: AsyncSandbox) -> None:
    reveal_type(await cage.metrics())
    reveal_type(await box.files.read("a", limit=3))
    await cage.changes(workspace=".", sandbox=3)
    cage.freeze("a")
class Own(Client):
    def metrics(self) -> str:
        return super().metrics()
"""


def test_a_type_checker_sees_the_parameters_and_results_of_both(top):
    (top / "program.py").write_text(USERS_PROGRAM)
    told = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", "program.py"], cwd=top, capture_output=True, text=True
    )
    found = re.findall(r'(?m)^program.py:(\d+): .*(?:type is "(?:builtins.)?(\w+)"|\[([a-z-]+)\])$', told.stdout)
    assert [(int(line), kind or error) for line, kind, error in found] == [
        *((4, "str"), (5, "bytes"), (6, "arg-type")),
        *((8, "str"), (9, "bytes"), (10, "arg-type"), (11, "unused-coroutine")),
    ], told
