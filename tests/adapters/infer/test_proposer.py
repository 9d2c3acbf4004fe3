"""A model as the proposer, behind an endpoint on the loopback, and the options of `intentcage run`."""

import contextlib
import http.server
import itertools
import json
import threading
import time

import pytest

from intentcage.adapters.infer.endpoint import EndpointProposer
from intentcage.client import IntentcageError


class Model(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.asked.append((self.path, self.headers["Authorization"], body))
        self.send_response(self.server.status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        with contextlib.suppress(OSError):
            while self.server.says is None:
                self.wfile.write(b" ")
                time.sleep(0.05)
            self.wfile.write(json.dumps({"choices": [{"message": {"content": self.server.says}}]}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def model():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Model) as server:
        server.asked, server.status, server.url = [], 200, f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield server
        server.shutdown()


def test_a_model_is_told_the_rules_and_its_answer_is_held_to_them(inferred, model, caplog):
    model.says = '```json\n{"intents": ["edit paths=out", "read-secret paths=.env", "root", "build paths=a"]}\n```'
    assert inferred("./job > log", proposer=EndpointProposer(model.url, "small", key="k")) == "edit paths=out"
    ((path, key, body),) = model.asked
    told = json.loads(body["messages"][1]["content"])
    assert (path, key, body["model"]) == ("/v1/chat/completions", "Bearer k", "small")
    assert (told["command"], told["draft"]) == ("./job > log", ["edit paths=log"])
    usual = {"edit", "build", "commit", "fetch", "install", "pull", "push", "configure", "serve", "placeholders"}
    usual |= {"read", "edit-outside", "local", "sign", "github", "github-write"}
    assert {rule["name"] for rule in told["intents"]} == usual
    assert "may not ask for: read-secret" in caplog.text


@pytest.mark.parametrize(
    ("status", "says", "cause"),
    [(307, "", "status 307"), (200, "Sure!", "not a list"), (200, "x" * (1 << 20), "length"), (200, None, "failed")],
    ids=["redirect", "chatter", "flood", "drip"],
)
def test_when_the_model_fails_the_command_line_decides(inferred, model, caplog, status, says, cause):
    model.status, model.says = status, says
    proposer = EndpointProposer(model.url, "small", timeout=0.5 if says is None else 60)
    assert inferred("touch x", proposer=proposer) == "edit paths=x"
    assert cause in caplog.text and len(model.asked) <= 1


def test_an_endless_proposer_is_cut_off(inferred):
    assert inferred("true", proposer=lambda question: itertools.repeat("build")) == "; ".join(["build"] * 64)


@pytest.mark.parametrize(
    ("url", "key"), [("file:///a", None), ("http://[", None), ("http://a:b", None), ("http://a", "k\nX: y")]
)
def test_a_bad_url_or_key_is_an_error_at_once(url, key):
    with pytest.raises(IntentcageError, match="the proposer's"):
        EndpointProposer(url, "small", key=key)


def test_run_infers_from_the_command_line_the_reasoning_or_a_model(cli, ws, top, model):
    (ws / "job").write_text("echo done > $1")
    assert cli("run", "--", "touch", "a").returncode == 1
    done = cli("run", "--infer", "--show-inferred", "--env", "F=a", "--", "sh", "-c", "touch $F")
    assert (done.returncode, done.stderr) == (0, "intentcage: inferred edit paths=a\n")
    (top / "thoughts").write_text("The job writes b.txt.")
    assert cli("run", "--infer", "--reasoning-file", top / "thoughts", "--", "sh", "job", "b.txt").returncode == 0
    model.says = '{"intents": ["edit paths=c"]}'
    asking = ("--proposer", model.url, "--proposer-model", "small")
    assert cli("run", "--infer", *asking, "--", "sh", "job", "c", env={"INTENTCAGE_PROPOSER_KEY": "k"}).returncode == 0
    assert model.asked[0][1] == "Bearer k"
    assert sorted(path.name for path in ws.iterdir()) == ["a", "b.txt", "c", "job"]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("--reasoning x", "--reasoning needs --infer"),
        ("--infer --reasoning-file missing", "cannot read the reasoning in missing: No such file or directory"),
        ("--infer --proposer-model small", "--proposer and --proposer-model go together"),
    ],
)
def test_run_names_an_option_that_makes_no_sense(cli, options, said):
    done = cli("run", *options.split(), "--", "true")
    assert (done.returncode, done.stderr) == (125, f"intentcage: {said}\n")
