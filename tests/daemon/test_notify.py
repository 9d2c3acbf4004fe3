import base64
import http.server
import json
import queue
import socket
import threading

import pytest
import standardwebhooks

from intentcage.client import Intent, IntentcageError
from intentcage.daemon.settings import Settings
from tests.people import OPERATOR, OWNER, REVIEWERS
from tests.support import NOBODY, eventually, major, ok

SECRET = "whsec_" + base64.b64encode(b"a secret of the tests' own").decode()
ASKING = '[intent.tag]\nwrite = ["tag"]\napproval = true\n'
WHY = "<!channel> <https://example.com|click> <b>x</b> \\074i> $(id)\nanswer: fine"


@pytest.fixture
def hook(top):
    """Gives its URL, what arrives, and the statuses that it is to answer with first."""
    arrived, statuses = queue.Queue(), []

    class Receiver(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            arrived.put((dict(self.headers), self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(statuses.pop(0) if statuses else 204)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

        def log_message(self, *_):
            pass

    (top / "secret").write_text(SECRET + "\n")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        rules = f'[notify.team]\nurl = "http://127.0.0.1:{server.server_port}/T0KEN"\nsecret_file = "{top}/secret"\n'
        yield rules, lambda: arrived.get(timeout=30), statuses
        server.shutdown()


def verified(delivery):
    headers, body = delivery
    return standardwebhooks.Webhook(SECRET).verify(body, headers)


def test_a_webhook_is_signed_and_retried_and_a_request_outside_the_mandate_waits_for_its_reader(service, hook, ws):
    rules, arrival, statuses = hook
    statuses += [503]
    served = service(rules)
    box = served.user(OWNER).sandbox(ws, task="Fix it.", session="fix")
    asking = served.pool.submit(box.declare, Intent("read-secret", paths=".env", why=WHY))
    first, second = arrival(), arrival()
    assert first[0]["Webhook-Id"] == second[0]["Webhook-Id"]
    told = verified(second)
    assert (told["agent_says_unchecked"], told["request"]["session"]) == (WHY, "fix")
    assert "click" not in json.dumps([told["request"], told["title"], told["how"]])
    with pytest.raises(standardwebhooks.WebhookVerificationError):
        verified((second[0], second[1].replace(b"read-secret", b"edit")))
    threading.Event().wait(1.2)  # with nobody told, it would have been refused by now
    served.user(OPERATOR).answer(told["request"]["id"], True)
    assert asking.result().intent == "read-secret"
    assert "T0KEN" not in served.user(OWNER).rules().text


@pytest.mark.parametrize(
    "secret", [SECRET.removeprefix("whsec_"), "0123456789abcdef" * 4, "several-words of my very own"]
)
def test_a_secret_with_no_prefix_verifies_as_the_library_reads_it_and_as_plain_text(service, hook, ws, top, secret):
    rules, arrival, _ = hook
    (top / "secret").write_text(secret)
    served = service(ASKING + rules)
    served.pool.submit(served.root.sandbox(ws).declare, "tag")
    headers, body = arrival()
    for key in (secret, secret.encode()):
        assert standardwebhooks.Webhook(key).verify(body, headers)["type"] == "approval.asked"


def test_for_slack_the_agents_words_are_marked_plain_text(service, hook, ws):
    rules, arrival, _ = hook
    served = service(f'{ASKING}{rules}format = "slack"')
    served.pool.submit(served.root.sandbox(ws).declare, Intent("tag", why=WHY))
    message = verified(arrival())
    assert {block["text"]["type"] for block in message["blocks"]} == {"plain_text"}
    (line,) = [x for block in message["blocks"] for x in block["text"]["text"].split("\n") if "<!channel>" in x]
    assert line.startswith("the agent's own words, unchecked: ") and line.endswith("answer: fine'")
    assert message["text"] == "intentcage: a sandbox of root asks for tag"


@pytest.mark.parametrize(("user", "uid"), [("", NOBODY), ('user = "caller"', OWNER)])
def test_a_program_runs_as_a_plain_user_and_gets_the_agents_words_as_text(service, ws, top, user, uid):
    (top / "told").mkdir()
    (top / "told").chmod(0o777)
    (program := ws / "notify").write_text(
        f'#!/bin/sh\ncd {top}/told; id -ru > uid; cat > json; printf %s "$1" > w; mv w words'
    )
    program.chmod(0o755)
    served = service(f'{ASKING}[notify.desk]\nprogram = ["{program}", "{{markup}}"]\n{user}')
    box = served.user(OWNER).sandbox(ws)
    served.pool.submit(box.declare, Intent("tag", why=WHY))
    eventually((top / "told/words").exists)
    words = (top / "told/words").read_text()
    assert "&lt;b&gt;x" in words and "$(id)" in words and not set(words) & set("<>\\")
    assert (top / "told/uid").read_text() == f"{uid}\n"
    assert json.loads((top / "told/json").read_text())["agent_says_unchecked"] == WHY
    assert major(box.run(["touch", "notify"], intents=["edit paths=**"]))[0].rule == "forbid.intentcage"


def test_a_receiver_that_hangs_holds_up_no_answer_no_other_receiver_and_no_stop(service, hook, ws, top):
    rules, arrival, statuses = hook
    statuses += [302]
    with socket.create_server(("127.0.0.1", 0)) as silent:
        dead = f'[notify.dead]\nurl = "http://127.0.0.1:{silent.getsockname()[1]}/"\nformat = "slack"\n'
        served = service(ASKING + dead + rules)
        asking = served.pool.submit(served.root.sandbox(ws).run, ["touch", "tag"], intents=["tag"])
        with silent.accept()[0] as held:
            served.root.answer(verified(arrival())["request"]["id"], True)
            ok(asking.result())
            (failure,) = eventually(lambda: served.records("notify.failed"))
            assert (failure["rule"], failure["reason"]) == ("notify.team", "it answered with the status 302")
            served.process.terminate()
            assert served.process.wait(8) == 0  # a try takes ten seconds
            held.settimeout(5)
            while held.recv(1 << 16):
                pass


def test_checkpoints_are_sent_elsewhere_and_verify_takes_them_as_they_arrived(service, hook, cli, ws, top):
    rules, arrival, _ = hook
    served = service(f'{rules}on = ["checkpoints"]')
    served.root.sandbox(ws).close()
    key = served.root.log(sign=True).key
    (top / "kept").write_bytes(arrival()[1])
    said = cli("log", "verify", served.log, "--key", key, "--checkpoints", top / "kept")
    assert "It agrees with 1 checkpoint from elsewhere" in said.stdout


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ('url = "https://example.com/"', "needs either `secret_file`"),
        ('url = "http://example.com/"\nformat = "slack"', "must begin with https"),
        ('url = "https://example.com/"\nsecret_variable = "UNSET"', "must have from 16"),
        ('url = "https://example.com/"\nsecret_file = "/absent"', "cannot read its secret from /absent"),
        ('program = ["notify-send"]', "must begin with an absolute path"),
        ('program = ["/absent"]', "is not a program"),
        ('program = ["/bin/sh", "-c", "echo {text}"]', "a placeholder must be a word of its own"),
        ('on = ["approvals"]', "needs either `url` or `program`"),
    ],
)
def test_a_receiver_that_cannot_work_is_refused_with_the_cause(top, table, cause):
    (top / "rules.toml").write_text(f"version = 1\n[notify.team]\n{table}")
    with pytest.raises(IntentcageError, match=cause):
        Settings(str(top / "rules.toml"), None, None, {}).load()


def test_whoever_may_not_answer_is_told_who_may_and_a_denial_says_that_the_time_ran_out(service, cli, ws):
    asks = '[intent.tag]\nwrite = ["tag"]\nask_on_denial = true\n[intent.edit]\nenabled = false\n'
    served = service(f'{asks}[approvals]\nusers = ["daemon"]\ngroups = ["{REVIEWERS}"]\ntimeout = "2s"')
    owner = served.user(OWNER)
    running = served.pool.submit(owner.sandbox(ws).run, ["touch", "tag"])
    (request,) = eventually(owner.requests)
    who = f"daemon, the group {REVIEWERS}, but not user {OWNER}, who made the sandbox"
    with pytest.raises(IntentcageError, match=f"Who may: {who}"):
        owner.answer(request.id, True)
    (listed,) = json.loads(cli("approvals", "--json", env={"INTENTCAGE_SOCKET": str(served.socket)}).stdout)
    assert (listed["id"], listed["approvers"], listed["may_answer"]) == (request.id, who, False)
    denial = running.result().denials[0]
    assert "nobody answered within 2s" in denial.hint and "nobody answered within 2s" in denial.reason
