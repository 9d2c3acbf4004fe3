"""HTTP/2 and WebSockets where the relay opens TLS, between Node.js, curl and the websockets library."""

import json
import subprocess
import threading
from pathlib import Path

import pytest
import websockets
from websockets.sync.server import serve

from tests.relay.internet import V4
from tests.support import host, ok, py, records, sh

SECRET = "an-unusual-token"
HIDDEN = "Bearer " + "*" * len(SECRET)
RULES = """
[intent.api]
connect = ["api.test:*"]
credentials.key = { host = "api.test:*", variable = "REAL_TOKEN" }

[intent.narrow]
connect = ["api.test:*"]
max_sent = "100KiB"
requests.read = { host = "api.test", methods = ["GET"], paths = ["/read/**", "/both"] }
requests.write = { host = "api.test", methods = ["POST"], paths = ["/both", "/back"] }
"""
URL = "https://api.test:8443"
NODE = """
const session = require("node:http2").connect("https://api.test:8443");
const ask = (path, body, more) => new Promise(done => {
  const stream = session.request({ ":path": path, ":method": body ? "POST" : "GET", ...more }), seen = { body: "" };
  stream.on("response", head => Object.assign(seen, { status: head[":status"], echo: head.echo }));
  stream.on("trailers", trailers => seen.trailers = trailers).on("data", data => seen.body += data);
  stream.on("error", () => seen.reset = stream.rstCode).on("close", () => done(seen));
  if (body) stream.end(body);
});
(async () => { console.log(JSON.stringify(await (async () => { WORK })())); session.close(); })();
"""


@pytest.fixture
def box(online, monkeypatch):
    monkeypatch.setenv("REAL_TOKEN", SECRET)
    return online(RULES)


@pytest.fixture(scope="module")
def modern(servers):
    words = ["node", Path(__file__).with_name("modern.js"), servers.files / "api.test.pem", V4]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout.readline() == "ready\n"
        yield lambda: json.loads(server.stdout.readline())
        server.kill()


def node(box, intent, work):
    return json.loads(ok(box.run(["node", "-e", NODE.replace("WORK", work)], intents=[intent], timeout=60)))


def test_http_2_gets_the_credential_and_no_part_of_the_answer_brings_it_back(box, modern):
    seen = node(box, "api", 'return ask("/a", null, { te: "trailers", authorization: "mine" })')
    assert seen == {"status": 200, "body": HIDDEN, "echo": HIDDEN, "trailers": {"grpc-status": "0", "again": HIDDEN}}
    assert modern() == ["2.0", "GET", "/a", f"Bearer {SECRET}", "trailers"]


@pytest.mark.parametrize(
    ("intent", "words", "version"),
    [
        ("api", f"{URL}/zeros/1", "2"),
        ("api", f"--http1.1 {URL}/zeros/1", "1.1"),
        ("api", "https://api.test/", "1.1"),
        ("narrow", f"-d x {URL}/back", "1.1"),
    ],
)
def test_both_ends_get_a_version_that_they_speak(box, modern, intent, words, version):
    assert ok(box.run(sh(f"curl -fsS -o /dev/null -w %{{http_version}} {words}"), intents=[intent])) == version


def test_each_stream_is_decided_and_a_refusal_leaves_the_others_alone(box, modern, log):
    asked = """ask("/read/a"), ask("/other"), ask("/read/a", "x"), ask("/read/../b"), ask("/back", "x"),
        ask("/read/a", null, { ":authority": "web.test" }), ask("/read/a", null, { "x-http-method-override": "PUT" })"""
    seen = node(box, "narrow", f'return [...await Promise.all([{asked}]), await ask("/back", "x".repeat(200000))]')
    assert [each.get("status") for each in seen[:7]] == [200, 403, 403, 403, 200, 403, 403]
    assert "intentcage: denied" in seen[1]["body"] and modern()[:3] == ["2.0", "GET", "/read/a"]
    assert "x" * 102400 not in seen[7]["body"] and len(records(log, "call", verdict="deny", access="connect")) == 6


def test_large_bodies_and_more_streams_than_the_host_allows_come_through_whole(box, modern):
    script = f"head -c 20M /dev/urandom > /tmp/a; curl -fsS -T /tmp/a {URL}/back | cmp - /tmp/a"
    assert ok(box.run(sh(f"{script} && curl -fsS {URL}/zeros/30000000 | wc -c"), intents=["api"])) == "30000000\n"
    many = "Promise.all([...Array(200).keys()].map(n => ask(`/zeros/${n * 1000}`)))"
    sizes = node(box, "api", f'await ask("/zeros/1"); return (await {many}).map(each => each.body.length)')
    assert sizes == list(range(0, 200_000, 1000))


def test_a_reset_an_early_answer_and_a_host_that_leaves_are_passed_on(box, modern):
    work = 'return [await ask("/reset"), await ask("/early", Buffer.alloc(9e6)), await ask("/leave")]'
    reset, early, leaving = node(box, "api", work)
    assert (reset["reset"], early["body"], leaving["body"]) == (11, "too large", "before and after")


TALK = """
import sys
from websockets.sync.client import connect
with connect("wss://api.test:8444" + sys.argv[1], proxy=None, max_size=None) as socket:
    print(socket.recv(), socket.recv().decode())
    for message in ("Bea", "\\u00e4" * int(sys.argv[2])):
        socket.send(message)
        assert socket.recv() == message
    assert socket.ping().wait(10)
print(socket.close_code)
"""


@pytest.fixture
def talk(box, net, ws):
    tokens = []

    def echo(socket):
        tokens.append(token := socket.request.headers.get("Authorization", "none"))
        socket.send(iter(token))
        socket.send([token[:9].encode(), token[9:].encode()])
        for message in socket:
            socket.send(message)

    host(ws, f"cp -r {Path(websockets.__file__).parent} .")
    with serve(echo, V4, 8444, ssl=net.context("api.test"), max_size=None) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield lambda intent, path, size=1000: (box.run([*py(TALK), path, str(size)], intents=[intent]), tokens)


def test_a_websocket_gets_the_credential_and_no_message_brings_it_back(talk):
    result, tokens = talk("api", "/", 1_000_000)
    assert (ok(result), tokens) == (f"{HIDDEN} {HIDDEN}\n1000\n", [f"Bearer {SECRET}"])


def test_under_request_rules_a_websocket_needs_a_path_that_may_be_posted_to(talk, log):
    result, tokens = talk("narrow", "/read/a")
    assert b"403" in result.stderr and not tokens
    assert "takes a rule that allows POST" in records(log, "call", verdict="deny", access="connect")[0]["reason"]
    assert ok(talk("narrow", "/both")[0]) == "none none\n1000\n"
