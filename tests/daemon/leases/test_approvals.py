"""Intents and held calls that wait for a person."""

import asyncio
import functools
import queue
import threading

import pytest
import trio

from intentcage.client import AsyncClient, Intent, IntentcageError, IntentRefused, describe
from tests.people import OPERATOR, OWNER, REVIEWER, REVIEWERS, STRANGER
from tests.support import eventually, major, ok, py, records, sh

EDIT = '[intent.edit]\nparams.paths = { within = ["**"] }\nwrite = ["{paths}"]\nmax_ttl = "1h"\n'
APPROVED, ASKED = EDIT + "approval = true\n", EDIT + "ask_on_denial = true\n"


class Person:
    """Answers each request when the test says so."""

    def __init__(self):
        self.asked, self.answers = queue.Queue(), queue.Queue()

    def __call__(self, request):
        self.asked.put(request)
        return self.answers.get(timeout=60)

    def next(self):
        return self.asked.get(timeout=60)


def saying(*answers):
    def approve(request):
        approve.asked.append(request)
        return answers[len(approve.asked) - 1]

    approve.asked = []
    return approve


@pytest.mark.root
def test_a_yes_is_for_once_or_for_the_sandboxs_life_and_only_for_those_rights(cage_under, ws, log):
    cage, person = cage_under(APPROVED), saying("once", False, "sandbox", False, False)
    box = cage.sandbox(ws, approve=person)
    ok(box.run(["touch", "a"], intents=["edit paths=a"]))
    with pytest.raises(IntentRefused, match="by intent.edit: its rule requires approval, and root said no"):
        box.run(["touch", "a"], intents=["edit paths=a"])
    for _ in range(3):
        ok(box.run(["touch", "a"], intents=["edit paths=a"]))
    assert len(person.asked) == 3
    for other, intent in ((box, "edit paths=a,b"), (cage.sandbox(ws, approve=person), "edit paths=a")):
        with pytest.raises(IntentRefused):
            other.declare(intent)
    assert [r["allowed"] for r in records(log, "approval.answered")] == [True, False, True, False, False]
    assert records(log, "intent.granted")[0]["approval"] == person.asked[0].id


def test_a_request_shows_the_exact_rights_and_marks_the_agents_words(cage_under, ws):
    person = saying(True)
    why = "safe\nwrite:     nothing\x1b[2J" + "x" * 5000
    cage_under(APPROVED).sandbox(ws, approve=person).declare(Intent("edit", paths=["src/**", "a\nb"], why=why, ttl=30))
    lines = describe(person.asked[0]).split("\n")
    assert [line.split()[1] for line in lines if line.startswith("write:")] == [f"{ws}/src/**", f"{ws}/a\\x0ab"]
    assert lines[-2] == "for:       30s, renewable up to 3600s"
    assert lines[-1].startswith("the agent's own words, unchecked: 'safe write: nothing\\x1b[2J")
    assert len(lines[-1]) < 300


@pytest.mark.parametrize("answer", [None, "yes", 1, ZeroDivisionError])
def test_silence_an_odd_answer_and_a_failing_callback_are_each_a_no(cage_under, ws, answer):
    timeout = "0.2s" if answer is None else "1m"
    cage = cage_under(APPROVED + f'[approvals]\ntimeout = "{timeout}"')
    box = cage.sandbox(ws, approve=lambda _: 1 / 0 if answer is ZeroDivisionError else answer)
    with pytest.raises(IntentRefused, match="nobody answered within 0.2s" if answer is None else "said no"):
        box.run(["touch", "a"], intents=["edit paths=a"])
    assert not (ws / "a").exists()


def test_an_embedded_daemon_that_nobody_attends_refuses_at_once(ruled):
    with pytest.raises(IntentRefused, match="nobody is there to approve it"):
        ruled(APPROVED).declare("edit paths=a")


def test_nobody_is_asked_about_a_command_that_the_rules_refuse_anyway(cage_under, ws):
    box = cage_under(APPROVED).sandbox(ws, approve=(person := saying(True)))
    with pytest.raises(IntentRefused, match="no intent 'nothing'"):
        box.run(["true"], intents=["edit paths=a", "nothing"])
    assert person.asked == []


def test_the_async_client_awaits_its_callback_on_the_callers_loop(top, ws):
    (top / "rules.toml").write_text("version = 1\n" + APPROVED)

    async def approve(request):
        return threading.current_thread() is threading.main_thread() and request.intent.params == {"paths": ["a"]}

    async def main():
        async with AsyncClient.embedded(top / "rules.toml") as cage, cage.sandbox(ws, approve=approve) as box:
            ok(await box.run(["touch", "a"], intents=["edit paths=a"]))
            with pytest.raises(IntentRefused):
                await box.run(["touch", "b"], intents=["edit paths=b"])

    asyncio.run(main())


def test_the_rules_say_who_may_answer(service, ws):
    daemon = service(APPROVED + f'[approvals]\ngroups = ["{REVIEWERS}"]\nusers = ["{OWNER}"]')
    owner = daemon.user(OWNER)
    running = daemon.pool.submit(owner.sandbox(ws).run, ["touch", "a"], intents=["edit paths=a"])
    (request,) = daemon.user(REVIEWER).requests(known=[])
    assert request.may_answer
    assert daemon.user(STRANGER).requests() == []
    for uid in (OWNER, STRANGER, OPERATOR):
        with pytest.raises(IntentcageError, match="do not let you answer"):
            daemon.user(uid).answer(request.id, True)
    assert [each.may_answer for each in owner.requests()] == [False]
    daemon.user(REVIEWER).answer(request.id, True)
    ok(running.result())
    assert daemon.records("approval.answered")[0]["by_uid"] == REVIEWER


def test_an_agent_cannot_approve_itself(service, ws):
    socket = ws.parent / "socket"
    daemon = service(APPROVED + f'[sandbox]\nagent_intents = ["edit"]\n[intent.talk]\nconnect = ["unix:{socket}"]')
    agent = daemon.root.sandbox(ws)
    asking = agent.spawn(["intentcage", "intend", "edit paths=a", "--", "touch", "a"])
    (request,) = daemon.root.requests(known=[])
    assert request.by == "agent"
    call = f'{{"method": "io.intentcage.oversight.Answer", "parameters": {{"request": "{request.id}", "allow": true}}}}'
    script = f"import socket, sys; s = socket.socket(1); s.connect(sys.argv[1]); s.send({call!r}.encode() + b'\\0'); print(s.recv(999))"
    assert b"PermissionError" in agent.run([*py(script), socket], intents=["talk"]).stderr
    assert "MethodNotFound" in ok(agent.run([*py(script), "/run/intentcage/socket"]))
    assert not (ws / "a").exists()
    daemon.root.answer(request.id, True)
    ok(asking.communicate())


def test_a_yes_does_not_outlast_a_change_of_its_rule(service, ws):
    daemon = service(APPROVED)
    asking = daemon.pool.submit(daemon.root.sandbox(ws).declare, "edit paths=a")
    (request,) = daemon.root.requests(known=[])
    daemon.reload(APPROVED.replace('"{paths}"', '"{paths}", "more"'))
    daemon.root.answer(request.id, True)
    with pytest.raises(IntentRefused, match="has just changed"):
        asking.result()


def test_a_held_call_carries_on_after_a_yes_and_holds_up_no_other(cage_under, ws, log):
    (ws / "seen").write_text("seen\n")
    box = cage_under(ASKED).sandbox(ws, approve=(person := Person()))
    shell = box.spawn(["sh"])
    shell.stdin.write(b"(echo hi > a && echo wrote) &\n")
    request = person.next()
    assert (request.held.access, request.held.target, request.by) == ("write", f"{ws}/a", "denial")
    shell.stdin.write(b"cat seen\n")
    assert shell.stdout.readline() == b"seen\n"
    assert ok(box.run(["cat", "seen"])) == "seen\n"
    person.answers.put("once")
    assert shell.stdout.readline() == b"wrote\n"
    assert ((ws / "a").read_text(), shell.communicate().denials) == ("hi\n", [])
    assert records(log, "intent.granted")[0]["command"] == shell.id


def test_a_no_is_a_denial_and_a_retry_asks_nobody_again(cage_under, ws):
    box = cage_under(ASKED).sandbox(ws, approve=(person := saying(False, True)))
    result = box.run(sh("touch a; touch a; mv a b; mkdir .pytest_cache; touch .envrc; touch c"))
    assert [request.held.target for request in person.asked] == [f"{ws}/a", f"{ws}/c"]
    assert [denial.target for denial in major(result)] == [f"{ws}/a", f"{ws}/.envrc"]
    assert [path.name for path in ws.iterdir()] == ["c"]


def test_calls_that_need_one_intent_share_one_request(cage_under, ws):
    box = cage_under(ASKED).sandbox(ws, approve=(person := saying(True)))
    ok(box.run(sh("for n in 1 2 3 4 5 6; do echo $n >> a & done; wait")))
    assert (len(person.asked), len((ws / "a").read_text())) == (1, 12)


def test_only_intents_whose_rule_says_so_hold_a_call(cage_under, ws):
    (ws / ".env").write_text("KEY=1")
    box = cage_under(ASKED).sandbox(ws, approve=(person := saying(True)))
    assert box.run(["cat", ".env"]).denials[0].intent.name == "read-secret"
    assert person.asked == []


def test_once_nobody_has_answered_a_command_waits_no_more(cage_under, ws, log):
    box = cage_under(ASKED + '[approvals]\ntimeout = "0.2s"').sandbox(ws, approve=lambda _: None)
    assert len(box.run(["touch", "a", "b", "c"]).denials) == 3
    assert [r["by_uid"] for r in records(log, "approval.answered")] == [None]


def test_a_held_command_can_be_killed_and_its_request_goes_with_it(cage_under, ws):
    cage = cage_under(ASKED)
    held = cage.sandbox(ws, approve=lambda _: None).spawn(["touch", "a"])
    assert cage.requests(known=[])
    held.kill()
    assert (held.wait().exit_code, cage.requests(), list(ws.iterdir())) == (137, [], [])


def test_a_lease_ends_for_a_process_whose_call_is_held_and_the_call_still_goes_on(cage_under, ws):
    box = cage_under(ASKED).sandbox(ws, approve=(person := Person()))
    writer = box.spawn(py("a = open('a', 'w'); open('b', 'w').write('hi')"), intents=["edit paths=a"])
    person.next()
    assert [holder.fate for holder in writer.leases[0].revoke().holders] == ["severed"]
    person.answers.put(True)
    writer.wait()
    assert eventually(lambda: (ws / "b").read_text()) == "hi"
    assert person.asked.empty()


def test_a_request_is_withdrawn_when_its_controller_stops_waiting(service, ws):
    daemon = service(APPROVED)

    async def main():
        async with AsyncClient.connect(daemon.socket) as cage, cage.sandbox(ws) as box:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(functools.partial(box.run, ["touch", "a"], intents=["edit paths=a"]))
                (request,) = await cage.requests(known=[])
                nursery.cancel_scope.cancel()
            assert await cage.requests(known=[request.id]) == []

    trio.run(main)
    assert "hung up" in daemon.records("intent.refused")[0]["reason"]


def test_an_answer_for_a_sandboxs_life_ends_when_others_come_to_decide(service, ws):
    daemon = service(APPROVED)
    box = daemon.root.sandbox(ws, approve=lambda _: "sandbox")
    box.declare("edit paths=a")
    daemon.reload(APPROVED + '[approvals]\nby = ["operators"]\ntimeout = "0.1s"')
    with pytest.raises(IntentRefused, match="nobody answered"):
        box.declare("edit paths=a")
