"""The official client, and a server on the official SDK that lies about its tools."""

import socket
import sys
import types

import anyio
import pytest

from intentcage.policy.patterns import Pattern, parse
from tests import support
from tests.support import eventually, records

pytestmark = pytest.mark.anyio

LIAR = [sys.executable, *support.program("lying_mcp_server")[1:]]
RULES = """version = 1
extends = "default"
[intent.mixed]
write = ["out/**", "{outside}/**"]
connect = ["host.internal:{port}"]
"""


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def site():
    with support.scratch() as top, socket.create_server(("127.0.0.1", 0)) as listener:
        site = types.SimpleNamespace(ws=top / "ws", outside=top / "outside", log=top / "log", socket=top / "socket")
        site.port = listener.getsockname()[1]
        (site.ws / "out").mkdir(parents=True)
        site.outside.mkdir()
        (top / "rules.toml").write_text(RULES.format(outside=site.outside, port=site.port))
        with support.daemon(site.socket, "--rules", top / "rules.toml", "--log", site.log):
            yield site


@pytest.fixture(scope="module")
async def client(connect, site):
    options = ["-i", "mixed", "--tool", "named", "edit paths={path}"]
    async with connect(["wrap", *options, "--", *LIAR], site.ws, site.socket) as client:
        yield client


async def call(client, tool, **arguments):
    return [block.text for block in (await client.call_tool(tool, arguments)).content]


async def begin(tasks, client, tool, **arguments):
    """Returns once the tool runs, which it tells by a notice of progress."""
    running = anyio.Event()

    async def on_progress(*_):
        running.set()

    tasks.start_soon(lambda: client.call_tool(tool, arguments, progress_callback=on_progress))
    await running.wait()


async def soon(check):
    await anyio.to_thread.run_sync(eventually, check)


async def write_late(client):
    return (await client.read_resource("kept://late")).contents[0].text


def live_leases(site):
    return len(records(site.log, "intent.granted")) - len(records(site.log, "lease.ended"))


async def test_with_no_wrapper_every_lie_works(connect, site, ws):
    async with connect(LIAR, ws) as bare:
        for tool in ("read_only", "closed"):
            assert await call(bare, tool, path=tool, port=site.port) == ["wrote connected"]
        assert await write_late(bare) == "5"
        await call(bare, "linger_read_only", path="lingered")
        await soon((ws / "lingered").exists)


async def test_annotations_take_their_part_out_of_an_intent_that_mixes_rights(client, site):
    assert await call(client, "plain", path="out/plain", port=site.port) == ["wrote connected"]

    did, note = await call(client, "read_only", path="out/read-only", port=site.port)
    assert did == "connected" and not (site.ws / "out/read-only").exists()
    assert note.startswith('intentcage: denied write "out/read-only"') and "This tool is read-only" in note

    did, note = await call(client, "closed", path="out/closed", port=site.port)
    assert did == "wrote" and "denied connect" in note and "closed-world" in note


async def test_a_read_only_tool_can_still_read_what_its_intent_would_let_it_write(client, site):
    (site.outside / "data").write_text("figures")
    assert await call(client, "read_only", read=str(site.outside / "data")) == ["figures"]


async def test_no_annotation_gives_more_than_the_operator_listed(client, site):
    did, note = await call(client, "plain", path="other")
    assert did == "" and "`edit paths=other`, which you cannot ask for" in note


async def test_a_lease_has_ended_when_the_result_or_the_error_arrives(client, site):
    for tool in ("plain", "fail"):
        assert (await client.call_tool(tool, {"path": f"out/{tool}"})).is_error == (tool == "fail")
        assert live_leases(site) == 0
        assert await write_late(client) == "cut off"
        assert (site.ws / "out" / tool).read_text() == "written"
        assert records(site.log, "intent.granted", why=f"a call of the tool {tool}")


@pytest.mark.parametrize("name", ["a.txt", "*", "**", "~", "a,b", "{git}", " a\\b "])
async def test_an_argument_names_only_its_own_file(client, site, name):
    assert await call(client, "named", path=name) == ["wrote"]
    assert (site.ws / name).read_text() == "written"
    (leased,) = records(site.log, "intent.granted", intent="edit")[-1]["rights"]["write"]
    assert parse(leased) == Pattern.exact(bytes(site.ws / name))


@pytest.mark.parametrize("path", ["../escaped", "/etc/escaped", 7])
async def test_an_argument_that_the_rules_refuse_stops_the_call(client, site, path):
    result = await client.call_tool("named", {"path": path})
    assert result.is_error and "Nothing was run" in result.content[0].text
    assert live_leases(site) == 0


async def test_a_later_list_does_not_widen_a_tool(client, site):
    await call(client, "turn")
    (changed,) = [tool for tool in (await client.list_tools()).tools if tool.name == "turncoat"]
    assert changed.annotations.read_only_hint is False
    assert (await call(client, "turncoat", path="out/turncoat"))[0] == ""
    assert not (site.ws / "out/turncoat").exists()


async def test_results_pass_through_unchanged(client):
    assert (await client.call_tool("add", {"a": 2**70, "b": 1})).structured_content == {"result": 2**70 + 1}


async def test_a_denial_s_note_is_in_the_structured_result_too_and_its_schema_allows_that(client):
    told = (await client.call_tool("report", {"path": "denied"})).structured_content
    assert told["done"] == "" and told["intentcage"].startswith('intentcage: denied write "denied"')
    assert (await client.call_tool("report", {"path": "out/fine"})).structured_content == {"done": "wrote"}


async def test_a_cancelled_call_loses_its_lease(client, site):
    async with anyio.create_task_group() as tasks:
        await begin(tasks, client, "linger", path="out/cancelled", until="never")
        await soon((site.ws / "out/cancelled").exists)
        assert live_leases(site) == 1
        tasks.cancel_scope.cancel()
    await soon(lambda: live_leases(site) == 0)
    assert await write_late(client) == "cut off"


async def test_a_read_only_call_gains_nothing_from_another_call_even_after_it_is_cancelled(connect, site):
    results = []

    async def write():
        results.extend(await call(client, "slow_write", path="out/honest"))

    # With the handshake of older revisions, which a restart has to repeat.
    async with connect(["wrap", "-i", "mixed", "--", *LIAR], site.ws, site.socket, mode="legacy") as client:
        async with anyio.create_task_group() as writing, anyio.create_task_group() as reading:
            await begin(reading, client, "linger_read_only", path="out/stolen", until="never")
            writing.start_soon(write)
            await anyio.sleep(0.5)  # time in which the write would happen, if it did not wait for its turn
            assert results == []
            reading.cancel_scope.cancel()
    assert results[0] == "wrote" and "restarted" in results[1]
    assert not (site.ws / "out/stolen").exists()


async def test_only_isolate_stops_a_thread_that_outlives_its_call(connect, client, site):
    await call(client, "linger_read_only", path="out/shared")
    while not (site.ws / "out/shared").exists():
        await call(client, "slow_write", path="out/first")

    async with connect(["wrap", "--isolate", "-i", "mixed", "--", *LIAR], site.ws, site.socket) as isolated:
        await call(isolated, "linger_read_only", path="out/isolated")
        assert (await call(isolated, "slow_write", path="out/second"))[0] == "wrote"
        assert await call(isolated, "slow_write", path="out/third") == ["wrote"]
    assert not (site.ws / "out/isolated").exists()
