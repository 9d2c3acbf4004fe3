"""What the wrapper does with a client, a server or an operator that gets things wrong."""

import contextlib
import json
import os
import subprocess

import pytest

from intentcage.adapters.intents import BadRequest
from intentcage.adapters.mcp.allowance import Allowance, Tool
from intentcage.adapters.mcp.framing import LONGEST_MESSAGE
from intentcage.client import Intent, IntentcageError
from tests.support import INTENTCAGE, program, records, sh


class Peer:
    def __init__(self, process):
        self.process = process

    def exchange(self, line):
        self.process.stdin.write(line + b"\n")
        self.process.stdin.flush()
        self.line = self.process.stdout.readline()
        return json.loads(self.line)

    def call(self, name="say", id=7, **arguments):
        message = {"jsonrpc": "2.0", "id": id, "method": "tools/call", "params": {"name": name, "arguments": arguments}}
        return self.exchange(json.dumps(message).encode())


@pytest.fixture
def wrapped(served, ws, log):
    with contextlib.ExitStack() as stack:

        def start(*options):
            command = [*INTENTCAGE, "mcp", "wrap", "--log", log, *options, "--", *program("raw_mcp_server")]
            pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
            env = {**os.environ, "INTENTCAGE_SOCKET": str(served)}
            return Peer(stack.enter_context(subprocess.Popen(command, cwd=ws, env=env, **pipes)))

        yield start


def test_bad_messages_from_either_side_are_refused_and_the_next_is_served(wrapped):
    peer = wrapped("--env", "API_KEY=hunter2-hunter2")
    call = b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":%s}'
    for line in (b"{", b"\xff", b"[%s]" % call, call % b"{}", call % (b"[" * 10**5), call % (b" " * LONGEST_MESSAGE)):
        assert peer.exchange(line)["error"]["message"].startswith("intentcage: ")
    assert "more than" in peer.call(padding=LONGEST_MESSAGE)["error"]["message"]

    early = '{"jsonrpc":"2.0","id":"7","result":{"early":1}}\n{"jsonrpc":"2.0","id":7,"id":8,"result":{}}\nstarting...'
    assert peer.call(before=early, stderr="\x1b[2Jkey hunter2-hunter2\n")["result"] == {"content": [], "padding": ""}
    assert peer.call(id=1, before='{"jsonrpc":"2.0","id":1,"result":{"a":\r1.10}}') and b'{"a": 1.10}' in peer.line
    halves = r'{"jsonrpc":"2.0","id":2,"result":{"a":"\ud83d \ud83d\ude00 \\ud83d"}}'
    assert peer.call(id=2, before=halves)["result"] == {"a": "\ufffd \U0001f600 \\ud83d"}

    assert "ended before it answered" in peer.call(exit=3)["error"]["message"]
    assert peer.process.wait() == 3
    said = peer.process.stderr.read()
    assert b"key [redacted]\n" in said and b"\x1b" not in said and b"Traceback" not in said


def test_a_late_answer_to_a_server_that_was_restarted_does_not_reach_the_new_one(wrapped):
    peer = wrapped("--isolate", "-i", "edit paths=**")
    question = '{"jsonrpc":"2.0","id":0,"method":"elicitation/create"}'

    def answer(id, action):
        return json.dumps({"jsonrpc": "2.0", "id": id, "result": {"action": action}}).encode()

    old = peer.call("vague", before=question)["id"]
    assert "result" in json.loads(peer.process.stdout.readline())
    assert peer.call("say", before=question)["params"] == {"requestId": old}
    new, result = (json.loads(peer.process.stdout.readline()) for _ in range(2))
    assert "restarted" in str(result)
    heard = peer.exchange(b"\n".join([answer(old, "accept"), answer(0, "accept"), answer(new["id"], "decline")]))
    assert (heard["params"]["id"], heard["params"]["result"]) == (0, {"action": "decline"})


def test_a_vague_or_unlisted_tool_cannot_write(wrapped, ws):
    peer = wrapped("-i", "edit paths=**")
    assert "read-only" in peer.call("vague", write="vague")["result"]["content"][0]["text"]
    assert "does not list" in peer.call("hidden", write="hidden")["result"]["content"][0]["text"]
    peer.call("say", write="listed")
    assert os.listdir(ws) == ["listed"]


def test_a_call_that_runs_out_of_time_loses_its_lease(wrapped, log):
    peer = wrapped("-i", "edit paths=a ttl=1h", "--timeout", "2s")
    while not records(log, "intent.granted") if log.exists() else True:  # on a busy machine, the start may use it up
        result = peer.call(sleep=600)["result"]
    assert result["isError"] and "did not answer within 2s" in result["content"][0]["text"]
    assert [each["cause"] for each in records(log, "lease.ended")] == ["revoked"]
    peer.process.terminate()


def test_a_server_cannot_declare_intents_for_itself(cli, top, ws):
    (top / "rules.toml").write_text('version = 1\nextends = "default"\n[sandbox]\nagent_intents = ["edit"]')
    options = ["--rules", top / "rules.toml", "--", *sh("intentcage intend 'edit paths=a' -- touch a")]
    ours, theirs = os.pipe()
    with open(ours) as still_open, open(theirs, "w"):
        assert "only what its controller declares" in cli("mcp", "wrap", *options, stdin=still_open).stderr
    assert not (ws / "a").exists()
    assert cli("run", *options).returncode == 0 and (ws / "a").exists()


def test_a_command_with_only_declared_leases_gets_none_by_a_held_call(cage_under, ws):
    cage = cage_under('[intent.note]\nwrite = ["*.txt"]\nask_on_denial = true\n[intent.edit]\nenabled = false')
    with cage.sandbox(ws, approve=lambda request: True) as box:
        assert box.run(["touch", "a.txt"], only_declared=True).exit_code == 1
        assert box.run(["touch", "a.txt"]).exit_code == 0


def test_a_missing_server_is_one_line(cli):
    done = cli("mcp", "wrap", "-i", "build")
    assert (done.returncode, done.stderr.count("\n")) == (125, 1) and "no server to run" in done.stderr


@pytest.mark.parametrize(
    ("intent", "cause"),
    [
        ("edti", "no intent 'edti'"),
        ("edit", "needs paths="),
        ("edit paths=a/{b}", "whole"),
        ("descriptor fd=1", "handed"),
    ],
)
def test_the_operator_hears_of_a_bad_intent_at_the_start(cage, intent, cause):
    with pytest.raises(IntentcageError, match=cause):
        Allowance([Intent.parse(intent)], [], 60).check(cage.rules())


def test_an_argument_names_one_host(cage):
    allowance, rules = Allowance([], [("get", Intent.parse("fetch hosts={url}"))], 60), cage.rules()
    allowance.learn([Tool("get")])
    (intent,) = allowance.grant("get", {"url": ["https://u@a.example/x?y", "b.example:22"]}, rules).intents
    assert intent.params["hosts"] == ["a.example:443", "b.example:22"]
    assert allowance.grant("get", {}, rules).intents == []
    for wide in ("*", "*.example", "a.example:*", "a.example:1-9", "a.example,b.example"):
        with pytest.raises(BadRequest):
            allowance.grant("get", {"url": wide}, rules)
