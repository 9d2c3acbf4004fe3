"""An agent that declares intents from inside its sandbox."""

import json

import pytest

from tests.support import eventually, ok, py, records, sh

RAW = """
import json, socket, sys
door = socket.socket(socket.AF_UNIX); door.connect("/run/intentcage/socket")
for line in sys.stdin.buffer:
    door.sendall(line.strip() + b"\\0"); print(door.recv(65536)[:-1].decode())
"""


@pytest.fixture
def agent(ruled):
    return ruled('[sandbox]\nagent_intents = ["edit", "descriptor"]')


def send(box, *messages):
    lines = [message if isinstance(message, str) else json.dumps(message) for message in messages]
    return [json.loads(line) for line in ok(box.run(py(RAW), input="\n".join(lines))).splitlines()]


def test_intend_gives_a_lease_for_its_block_and_the_log_marks_it(agent, ws, log):
    source = """
from intentcage.inside import intend
with intend("edit", paths=["a"], why="my own words"):
    file = open("a", "wb", buffering=0); file.write(b"in")
try: file.write(b"out")
except OSError as problem: print(problem.strerror)
"""
    assert ok(agent.run(py(source))) == "Bad file descriptor\n"
    assert (ws / "a").read_text() == "in"
    (granted,) = records(log, "intent.granted")
    assert (granted["by"], granted["why"], granted["command"]) == ("agent", "my own words", "c1")


def test_intentcage_intend_works_in_a_shell(agent, ws):
    script = """intentcage intend 'edit paths=a' -- sh -c 'echo in > a; exit 3'; echo $?
        intentcage intend edit 'paths=b c' --why two -- touch 'b c'; echo out > a
        intentcage intend commit -- true; echo $?"""
    result = agent.run(sh(script))
    assert (result.stdout, (ws / "a").read_text(), (ws / "b c").exists()) == (b"3\n125\n", "in\n", True)
    assert b"refused by sandbox.agent_intents" in result.stderr


def test_an_agents_lease_is_for_its_own_command_and_ends_with_its_connection(agent, log):
    holder = agent.spawn(["intentcage", "intend", "edit paths=a", "--", "sh", "-c", "echo; read x; kill -9 $PPID"])
    holder.stdout.readline()
    assert agent.run(["touch", "a"]).exit_code
    holder.communicate(b"\n")
    assert eventually(lambda: records(log, "lease.ended"))


def test_the_socket_offers_nothing_else(agent):
    lease = agent.declare("edit paths=a")
    replies = send(
        agent,
        {"method": "io.intentcage.Spawn", "parameters": {"sandbox": agent.id, "argv": ["true"]}},
        {"method": "io.intentcage.agent.Revoke", "parameters": {"lease": lease.id}},
        {"method": "io.intentcage.agent.Declare", "parameters": {"intent": "edit paths=a", "command": None}},
        {"method": "io.intentcage.agent.Declare", "parameters": {"intent": "edit paths=/etc/passwd"}},
        {"method": "io.intentcage.agent.Declare", "parameters": {"intent": "descriptor fd=0"}},
        "[not json",
    )
    errors = ["MethodNotFound", "Failed", "InvalidParameter", "IntentRefused", "IntentRefused", "BadMessage"]
    assert [reply["error"].rpartition(".")[2] for reply in replies] == errors
    ok(agent.run(["touch", "a"]))


def test_requests_are_rate_limited(agent, log):
    replies = send(agent, *[{"method": "io.intentcage.agent.Declare", "parameters": {"intent": "commit"}}] * 400)
    limited = [reply for reply in replies if "too many requests" in reply["parameters"]["message"]]
    assert limited and len(records(log, "intent.refused")) == 400 - len(limited)


def test_there_is_no_socket_unless_the_rules_allow_one(box):
    assert box.run(["test", "-e", "/run/intentcage/socket"]).exit_code == 1
