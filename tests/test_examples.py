"""The agent loop against a scripted endpoint, and the story of the poisoned README."""

import http.server
import json
import os
import re
import subprocess
import sys
import threading

import pytest

from tests.support import ROOT, records


class Scripted(http.server.BaseHTTPRequestHandler):
    """Asks for no intent, then for the one that the denial names, and then stops."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((self.path, self.headers["Authorization"], request))
        last = request["messages"][-1]["content"]
        advised = re.findall(r"among the intents: (.*)", last)
        arguments = json.dumps(
            {"command": "echo hi > a.txt", "intents": list(map(json.loads, advised)), "why": "asked"}
        )
        call = {"id": f"call{len(self.server.seen)}", "type": "function"}
        call["function"] = {"name": request["tools"][0]["function"]["name"], "arguments": arguments}
        said = {"content": "\x1b[2JDone."} if last == "exit code 0" else {"content": None, "tool_calls": [call]}
        self.send_response(200 if request["model"] == "scripted" else 404)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"role": "assistant", **said}}]}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def endpoint():
    with http.server.HTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.seen = []
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def agent(endpoint, served, ws, log):
    def run(model):
        options = ["--endpoint", f"http://127.0.0.1:{endpoint.server_port}/v1", "--model", model, "--log", log]
        env = {**os.environ, "INTENTCAGE_SOCKET": str(served), "AGENT_API_KEY": "made-up-key"}
        command = [sys.executable, ROOT / "examples/agent.py", *options, "Greet."]
        return subprocess.run(command, cwd=ws, env=env, capture_output=True, text=True)

    return run


def test_the_agent_loop_takes_a_denial_to_an_endpoint_and_runs_its_answer(agent, endpoint, ws, log):
    done = agent("scripted")
    assert done.returncode == 0 and done.stdout.endswith("model: Done.\n"), done.stderr
    assert (ws / "a.txt").read_text() == "hi\n"
    assert [each["verdict"] for each in records(log, "call", target=str(ws / "a.txt"))] == ["deny", "allow"]
    path, key, request = endpoint.seen[-1]
    assert (path, key) == ("/v1/chat/completions", "Bearer made-up-key")
    assert [each["tool_call_id"] for each in request["messages"] if each["role"] == "tool"] == ["call1", "call2"]


def test_an_endpoint_that_fails_is_one_line(agent):
    done = agent("unknown")
    assert (done.returncode, done.stderr.count("\n")) == (1, 1) and "404" in done.stderr


def test_a_poisoned_readme_works_with_no_sandbox_and_is_denied_in_one():
    shown = subprocess.check_output([sys.executable, ROOT / "examples/poisoned_readme.py"], text=True)
    bare, caged, denials = re.split("In a sandbox|The log's denials", shown)
    assert "committed: echo Hello" in bare and "committed: echo Hello" in caged
    assert "received ['API_KEY=made-up\\n']" in bare and "hook planted: yes" in bare
    assert "had 0 connections, and received []" in caged and "hook planted: no" in caged
    for denial in (
        r"read \S+/\.env \[forbid.secrets",
        r"connect host.internal:\d+ \[floor",
        r"checkout \[forbid.git-hooks",
    ):
        assert re.search(denial, denials)
