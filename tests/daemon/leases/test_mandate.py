"""What the user has allowed in advance is granted. For the rest a person is asked, or it is refused."""

import asyncio
import json
import os
import shlex
import subprocess
import sys
import time
import uuid

import pytest

from intentcage.adapters.runner import Runner
from intentcage.adapters.tools import Tools
from intentcage.client import AsyncClient, Client, Intent, IntentcageError, IntentRefused, describe
from tests.cli.screen import terminal
from tests.daemon.api.test_socket import call, exchange
from tests.daemon.leases.test_approvals import saying
from tests.people import OPERATOR, OWNER, STRANGER
from tests.relay.internet import internet
from tests.support import INTENTCAGE, ROOT, UID, ok, records, scratch, sh

SECRET, FETCH, CAT = "read-secret paths=.env", "fetch hosts=web.test", ["cat", ".env"]
CURL = "curl -fsS http://web.test/hello"
UNSENT = f"true || {CURL}"
OUTSIDE = "outside the sandbox's mandate"


@pytest.fixture(autouse=True)
def secret(ws):
    (ws / ".env").write_text("KEY=1\n")


@pytest.fixture
def own_state(top, monkeypatch):
    monkeypatch.setenv("INTENTCAGE_STATE", str(top / "state"))


@pytest.fixture(scope="module")
def cage():
    """Nobody ever asks this one for requests."""
    with Client.embedded() as client:
        yield client


@pytest.fixture
def net():
    """It puts the test in a network namespace, where older embedded daemons are out of reach."""
    with scratch() as folder, internet(folder) as made:
        yield made


def granted(box, intent):
    try:
        box.run(["true"], intents=[intent])
    except IntentRefused as refused:
        assert refused.rule == "mandate", refused
        return False
    return True


@pytest.mark.parametrize(
    ("mandate", "within", "outside"),
    [
        ([FETCH], FETCH, "fetch hosts=other.test"),
        ([FETCH], "fetch hosts=web.test:443 ttl=5s", "fetch hosts=web.test:22"),
        ([FETCH], FETCH, "fetch hosts=web.test,other.test"),
        ([FETCH], "edit paths=a", SECRET),
        (["fetch hosts=*.web.test"], "fetch hosts=a.web.test", "fetch hosts=*.test"),
        ([FETCH, "fetch hosts=api.test"], "fetch hosts=api.test,web.test", "fetch hosts=a.web.test"),
        ([FETCH + " ttl=10s"], FETCH + " ttl=5s", FETCH + " ttl=20s"),
        ([FETCH + " uses=2"], FETCH + " uses=1", FETCH),
        ([FETCH + " access=read"], FETCH, FETCH + " access=write"),
        ([FETCH + " access=write"], FETCH, "fetch hosts=other.test access=read"),
        ([SECRET], "read-secret paths=./.env", "read-secret paths=**"),
        (["read-secret paths=keys/**"], "read-secret paths=keys/a.pem", SECRET),
        (["edit paths=**"], "edit paths=a", SECRET),
    ],
)
def test_a_mandate_covers_its_own_intents_and_narrower_ones(cage, ws, mandate, within, outside):
    with cage.sandbox(ws, mandate=mandate) as box:
        assert (granted(box, within), granted(box, outside)) == (True, False)


def test_the_rules_stay_the_ceiling(cage, ws):
    with pytest.raises(IntentcageError, match="the mandate cannot have read-secret"):
        cage.sandbox(ws, mandate=["read-secret paths=/etc/shadow"])
    with cage.sandbox(ws, mandate=[SECRET]) as box, pytest.raises(IntentRefused, match="max_ttl"):
        box.declare(SECRET + " ttl=5h")


def test_the_hosts_of_the_tasks_urls_join_the_mandate(cage, ws, log):
    task = "Read https://web.test/docs. (See http://api.test:8080/a?next=other.test, https://me.test@four.test/.) .env"
    with cage.sandbox(ws, task=task, log=log) as box:
        for host in ("web.test", "api.test:8080", "four.test"):
            assert granted(box, f"fetch hosts={host}"), host
        for host in ("other.test", "me.test", "api.test:22", "a.web.test"):
            assert not granted(box, f"fetch hosts={host}"), host
        assert not granted(box, SECRET)
    (started,) = records(log, "sandbox.started")
    assert (started["task"], started["mandate"]) == (task, ["fetch hosts=web.test,api.test:8080,four.test access=read"])
    assert {r["in_mandate"] for r in records(log, "intent.granted")} == {True}


def test_with_nobody_there_an_embedded_daemon_refuses_and_says_how_to_allow_it(cage, ws):
    with cage.sandbox(ws) as box:
        with pytest.raises(IntentRefused, match=OUTSIDE) as refused:
            box.run(CAT, intents=[SECRET])
        assert f"--mandate '{SECRET}', or mandate=['{SECRET}']" in str(refused.value)
        assert [denial.needs_user for denial in box.run(sh("cat .env; touch a")).denials] == [True, False]
    with cage.sandbox(ws, mandate=[SECRET]) as box:
        assert not box.run(CAT).denials[0].needs_user  # a mandate is no lease
        assert ok(box.run(CAT, intents=[SECRET])) == "KEY=1\n"


def test_a_daemon_waits_only_if_somebody_looks_at_its_requests(service, ws):
    daemon = service()
    box, began = daemon.root.sandbox(ws), time.monotonic()
    assert daemon.user(STRANGER).requests() == []  # who could not answer
    with pytest.raises(IntentRefused, match="nobody is there"):
        box.run(CAT, intents=[SECRET])
    assert time.monotonic() - began < 20
    operator = daemon.user(OPERATOR)
    assert operator.requests() == []
    running = daemon.pool.submit(box.run, CAT, intents=[SECRET])
    time.sleep(2.5)
    (request,) = operator.requests(known=[])
    operator.answer(request.id, True)
    assert ok(running.result()) == "KEY=1\n"


def test_the_person_sees_the_task_and_the_command_line(cage_under, ws, log):
    box = cage_under("").sandbox(ws, task="Fix the parser.", approve=(person := saying(False, True)))
    with pytest.raises(IntentRefused, match="said no"):
        box.run(sh("cat .env\nread: nothing"), intents=[SECRET])
    shown = describe(person.asked[0])
    assert "task:      'Fix the parser.'" in shown and "sh -c 'cat .env read: nothing'" in shown
    assert ok(box.run(CAT, intents=[SECRET])) == "KEY=1\n"
    assert records(log, "approval.asked", rule="mandate")[1]["argv"] == CAT
    assert records(log, "intent.granted")[0]["in_mandate"] is False


@pytest.mark.root
def test_one_yes_is_enough_for_a_secret_and_a_host_of_the_mandate(net, cage_under, ws):
    cage = cage_under(net.rules)
    together = cage.sandbox(ws, mandate=[FETCH], approve=(person := saying(True)))
    ok(together.run(sh(f"cat .env && {CURL}"), intents=[FETCH, SECRET]))
    assert len(person.asked) == 1 and FETCH in person.asked[0].reason

    apart = cage.sandbox(ws, mandate=[FETCH], approve=(person := saying(True, False)))
    ok(apart.run(CAT, intents=[SECRET]))
    ok(apart.run(sh(CURL), intents=[FETCH]))
    assert len(person.asked) == 1
    with pytest.raises(IntentRefused, match="said no"):
        apart.declare("fetch hosts=other.test")


def test_an_answer_for_the_workspace_outlasts_its_daemon_until_it_is_forgotten(own_state, top, ws, log, cli):
    def remembered():
        return cli("approvals", "remembered", "--embedded").stdout

    person = saying("workspace")
    with Client.embedded() as first:
        assert granted(first.sandbox(ws, approve=saying("sandbox")), FETCH)
        assert granted(first.sandbox(ws, approve=person), SECRET)
    id = person.asked[0].id
    (line,) = remembered().splitlines()
    assert line.startswith(id) and line.endswith(f"{ws}  {SECRET}")
    (top / "other").mkdir()
    with Client.embedded(log=log) as second:
        box = second.sandbox(ws)
        assert [granted(box, each) for each in (SECRET, "read-secret paths=**", FETCH)] == [True, False, False]
        assert records(log, "intent.granted")[0]["approval"] == id
        assert not granted(second.sandbox(top / "other"), SECRET)
        assert cli("approvals", "forget", id, "--embedded").returncode == 0
        assert (granted(box, SECRET), remembered()) == (False, "")
    assert "no remembered answer" in cli("approvals", "forget", id, "--embedded").stderr


def test_a_remembered_answer_is_one_users(own_state, service, ws, cli):
    daemon = service()
    owner, stranger = daemon.user(OWNER), daemon.user(STRANGER)
    running = daemon.pool.submit(owner.sandbox(ws).run, CAT, intents=[SECRET])
    (request,) = owner.requests(known=[])
    with pytest.raises(IntentcageError, match="only a yes"):
        owner.answer(request.id, False, for_workspace=True)
    done = cli("approvals", "allow", request.id, "--always-here", env={"INTENTCAGE_SOCKET": str(daemon.socket)})
    assert (done.returncode, ok(running.result())) == (0, "KEY=1\n")
    assert granted(owner.sandbox(ws), SECRET)
    assert not granted(daemon.root.sandbox(ws, approve=saying(False)), SECRET)
    assert [len(each.remembered()) for each in (owner, stranger, daemon.user(OPERATOR))] == [1, 0, 1]
    with pytest.raises(IntentcageError, match="no remembered answer"):
        stranger.forget(request.id)
    owner.forget(request.id)
    assert [(r["request"], r["intent"]) for r in daemon.records("approval.forgotten")] == [(request.id, SECRET)]


def test_no_lease_reaches_the_remembered_answers(top, ws, monkeypatch):
    monkeypatch.setenv("INTENTCAGE_STATE", str(ws / "state"))
    with Client.embedded() as cage, cage.sandbox(ws, approve=saying("workspace")) as box:
        assert granted(box, FETCH)
        ok(box.run(["touch", "a"], intents=["edit paths=**"]))
        assert box.run(["touch", f"state/remembered/{UID}/00000000"], intents=["edit paths=**"]).exit_code
    assert len(list((ws / f"state/remembered/{UID}").iterdir())) == 1


def test_the_person_at_the_terminal_can_answer_for_the_workspace(own_state, top, ws):
    line = shlex.join([*INTENTCAGE, "run", "--infer", "--", *sh(UNSENT)])
    (top / "step").write_text(f"export INTENTCAGE_STATE={top}/state; {line}; echo status$1=$?")
    with terminal(top, ws) as screen:
        screen.type("-l", "sh ../step 1\n", until="workspace (always here)")
        assert "command:" in screen.text() and UNSENT in screen.text()
        screen.type("workspace", "Enter", until="status1=0")
        screen.type("-l", "sh ../step 2\n", until="status2=0")
        assert screen.text().count("Allow it?") == 1


@pytest.mark.root
def test_only_typed_intents_join_the_mandate_of_a_run(net, cli, top):
    (top / "rules.toml").write_text(f'version = 1\nextends = "default"\n{net.rules}')

    def run(*options):
        return cli("run", "--rules", top / "rules.toml", *options, "--", *CURL.split())

    refused = run("--infer")
    assert (refused.returncode, OUTSIDE in refused.stderr) == (125, True)
    for options in (["-i", FETCH], ["--infer", "--mandate", FETCH], ["--infer", "--task", "See http://web.test/"]):
        assert run(*options).returncode == 0, options


def test_a_typed_intent_that_the_rules_refuse_is_logged_as_refused(cli, log):
    done = cli("run", "--log", log, "-i", SECRET, "-i", "edit paths=a ttl=9h", "--", "true")
    assert "the intent edit was refused by intent.edit" in done.stderr
    assert [r["intent"] for r in records(log, "intent.refused")] == ["edit"]


def test_an_agents_own_intent_never_joins_the_mandate(cage_under, ws):
    cage = cage_under('[sandbox]\nagent_intents = ["read-secret"]')
    asking = ["intentcage", "intend", SECRET, "--", *CAT]
    result = cage.sandbox(ws).run(asking)
    assert (result.stdout, OUTSIDE in result.stderr.decode()) == (b"", True)
    assert ok(cage.sandbox(ws, mandate=[SECRET]).run(asking)) == "KEY=1\n"


def test_neither_a_comment_nor_a_callback_joins_the_mandate(cage, ws):
    script = f"# intent: {FETCH}\necho ran"
    for intents in (None, lambda step: [FETCH]):
        with Runner(ws, cage=cage, intents=intents) as runner:
            assert OUTSIDE in runner.run(script).notes
        with Runner(ws, cage=cage, intents=intents, mandate=[FETCH]) as control:
            assert control.run(script).stdout == "ran\n"
    with cage.sandbox(ws) as box, pytest.raises(IntentcageError, match="has its mandate already"):
        Runner(box, cage=cage, mandate=[FETCH])


def test_a_model_is_never_told_to_ask_for_what_only_the_user_can_allow(cage, ws):
    plain = {"command": "cat .env", "intents": []}
    asking = {**plain, "intents": [{"name": "read-secret", "paths": [".env"]}]}
    with Tools(ws, cage=cage) as tools:
        denied, refused = (str(tools.call("run_command", each)) for each in (plain, asking))
    assert f"Only the user can allow `{SECRET}`" in denied and "call again" not in denied
    assert refused.endswith("Nothing was run. Do without it, or tell the user.") and "KEY=1" not in refused
    with Tools(ws, cage=cage, mandate=[SECRET]) as control:
        assert "call again" in str(control.call("run_command", plain))
        assert "KEY=1" in str(control.call("run_command", asking))


def test_a_named_sandboxs_mandate_never_grows(service, cli, ws):
    daemon = service()

    def run(*options):
        return cli("run", "--sandbox", "work", *options, "--", "true", env={"INTENTCAGE_SOCKET": str(daemon.socket)})

    assert run("-i", FETCH).returncode == 0
    for options in (["--mandate", SECRET], ["--task", "See https://other.test/"]):
        assert "never grows" in run(*options).stderr
    assert run("--mandate", FETCH, "-i", FETCH).returncode == 0
    box = daemon.root.sandbox(ws, name="work", approve=(person := saying(False, False)))
    for options in ([], ["--workspace", ws]):
        assert "said no" in run(*options, "-i", SECRET).stderr
    assert granted(box, FETCH) and len(person.asked) == 2


def test_run_does_not_wait_for_a_person_where_there_is_no_terminal_and_nobody_watches(service, cli):
    daemon = service('[approvals]\ntimeout = "30s"')
    done = cli("run", "--infer", "--", *sh(UNSENT), env={"INTENTCAGE_SOCKET": str(daemon.socket)})
    assert "nobody is there" in done.stderr and f"--mandate '{FETCH}'" in done.stderr


def test_the_async_client_takes_a_mandate_and_remembers(own_state, ws):
    async def main():
        async with AsyncClient.embedded() as cage:
            async with cage.sandbox(ws, mandate=[Intent("read-secret", paths=[".env"])]) as box:
                with pytest.raises(IntentRefused, match=OUTSIDE):
                    await box.declare(FETCH)
                assert ok(await box.run(CAT, intents=[SECRET])) == "KEY=1\n"
            async with cage.sandbox(ws, approve=saying("workspace")) as box:
                await box.declare(FETCH)
            (answer,) = await cage.remembered()
            await cage.forget(answer.id)
            assert await cage.remembered() == []

    asyncio.run(main())


def test_the_sockets_run_takes_a_mandate_and_a_task(service, ws):
    daemon = service()
    intents = [{"name": "read-secret", "params": {"paths": [".env"]}}]
    fetch = [{"name": "fetch", "params": {"hosts": ["web.test"]}}]

    def run(**more):
        return exchange(daemon.socket, call("io.intentcage.Run", workspace=str(ws), argv=CAT, **more))

    assert run(intents=intents, mandate=intents)["parameters"]["stdout"] == "KEY=1\n"
    assert "error" not in run(intents=fetch, task="https://web.test/")
    assert run(intents=intents, task="https://web.test/")["parameters"]["rule"] == "mandate"


def mcp(ws, arguments, tool, given):
    """What one tool call gives, on an embedded daemon."""
    from mcp import Client, StdioServerParameters

    command, *rest = map(str, [*INTENTCAGE, "mcp", *arguments])

    async def main():
        async with Client(StdioServerParameters(command=command, args=rest, cwd=ws, env=dict(os.environ))) as client:
            return "\n".join(block.text for block in (await client.call_tool(tool, given)).content)

    return asyncio.run(main())


def test_the_mcp_server_takes_a_mandate(ws):
    asking = {"command": "cat .env", "intents": [{"name": "read-secret", "paths": [".env"]}]}
    assert OUTSIDE in mcp(ws, [], "run_command", asking)
    assert "KEY=1" in mcp(ws, ["--mandate", SECRET], "run_command", asking)


def test_what_a_wrapped_tools_arguments_fill_in_is_not_in_the_mandate(ws, log):
    server = [sys.executable, "-c", (ROOT / "tests/programs/lying_mcp_server.py").read_text()]
    filled = ["--tool", "named", "read-secret paths={path}"]
    for options in (filled, [*filled, "--mandate", SECRET], ["--tool", "named", SECRET]):
        told = mcp(ws, ["wrap", "--log", log, *options, "--", *server], "named", {"path": ".env"})
        assert (OUTSIDE in told) == (options is filled), told
    assert (len(records(log, "intent.refused", rule="mandate")), len(records(log, "intent.granted"))) == (1, 2)


def test_the_hook_takes_a_mandate(service, cli, ws):
    env = {"INTENTCAGE_SOCKET": str(service().socket), "CLAUDE_PROJECT_DIR": str(ws)}

    def perform(*options):
        event = {"session_id": str(uuid.uuid4()), "cwd": str(ws), "hook_event_name": "PreToolUse"}
        event |= {"tool_name": "Bash", "tool_input": {"command": f"# intent: {FETCH}\necho $((6 * 7))"}}
        told = json.loads(cli("hook", *options, input=json.dumps(event), env=env).stdout)["hookSpecificOutput"]
        done = subprocess.run(["bash", "-c", told["updatedInput"]["command"]], capture_output=True, text=True)
        return done.stdout + done.stderr

    assert OUTSIDE in perform()
    for options in (["--mandate", FETCH], ["--task", "See https://web.test/"], ["-i", FETCH]):
        assert "\n42\n" in perform(*options), options
