"""A network namespace with only loopback. One server in it is a scripted model, and another a stranger with an index."""

import contextlib
import http.server
import json
import os
import socketserver
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

from intentcage.kernel import namespaces
from intentcage.relay import authority
from tests import support
from tests.relay.internet import V4

AGENTS = support.ROOT / ".tools/agents/node_modules/.bin"
KEY = "dummy-key-of-the-test-0123456789"
DONE = "All done."


def _text(content):
    return content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content or ())


def _for_claude(call, number):
    """The Messages API's events."""
    block = {"type": "tool_use", "id": f"toolu_{number}", "name": call[0], "input": {}} if call else None
    delta = {"type": "input_json_delta", "partial_json": json.dumps(call[1])} if call else None
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": f"msg_{number}", "type": "message", "role": "assistant", "model": "scripted", "content": []}
    return [
        {"type": "message_start", "message": message | {"usage": usage}},
        {"type": "content_block_start", "index": 0, "content_block": block or {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": delta or {"type": "text_delta", "text": DONE}},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "tool_use" if call else "end_turn"}, "usage": usage},
        {"type": "message_stop"},
    ]


def _for_codex(call, number):
    """The Responses API's events."""
    item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": DONE}]}
    if call and isinstance(call[1], str):
        item = {"type": "custom_tool_call", "call_id": f"call_{number}", "name": call[0], "input": call[1]}
    elif call:
        item = {"type": "function_call", "call_id": f"call_{number}", "name": call[0], "arguments": json.dumps(call[1])}
    return [
        {"type": "response.created", "response": {"id": f"resp_{number}"}},
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": {"id": f"resp_{number}"}},
    ]


def _results(body):
    if "messages" in body:
        parts = [part for each in body["messages"] if isinstance(each["content"], list) for part in each["content"]]
        return [_text(part.get("content")) for part in parts if part["type"] == "tool_result"]
    return [_text(item["output"]) for item in body["input"] if item.get("type", "").endswith("call_output")]


class Server(socketserver.ThreadingTCPServer):
    daemon_threads = True


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def _answer(self, status, kind, data):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data if self.command != "HEAD" else b"")

    def do_GET(self):
        world = self.server.world
        world.requests.append((self.path, self.headers, b""))
        missing = 426 if "Upgrade" in self.headers else 404  # Codex then does without a WebSocket at once
        self._answer(200 if self.path in world.pages else missing, "text/html", world.pages.get(self.path, b""))

    do_HEAD = do_GET

    def do_POST(self):
        world = self.server.world
        raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        world.requests.append((self.path, self.headers, raw))
        if not (events := {"/v1/messages": _for_claude, "/v1/responses": _for_codex}.get(self.path.partition("?")[0])):
            return self._answer(404, "application/json", b"{}")
        body, call, results = json.loads(raw), None, []
        if body.get("tools"):
            world.results = results = _results(body)
            call = world.script[len(results)] if len(results) < len(world.script) else None
            call = call(results) if callable(call) else call
        stream = "".join(f"event: {each['type']}\ndata: {json.dumps(each)}\n\n" for each in events(call, len(results)))
        return self._answer(200, "text/event-stream", stream.encode())


class World:
    """`script` has the model's tool calls as (name, input), or as functions of the results so far."""

    def __init__(self, home):
        self.script, self.results, self.requests, self.pages = [], [], [], {}
        self._stack = stack = contextlib.ExitStack()
        holding = ["unshare", "--net", "sh", "-c", "ip link set lo up && echo && read _"]
        holder = stack.enter_context(subprocess.Popen(holding, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert holder.stdout.readline() == b"\n"
        self.enter = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
        self._pid = holder.pid
        self.port = self._serve(("127.0.0.1", 0))
        self.url, self.stranger = (f"http://127.0.0.1:{port}" for port in (self.port, self._serve(("127.0.0.1", 0))))
        self.env = {"HOME": str(home), "LANG": "C.UTF-8", "TERM": "xterm-256color", "SHELL": "/bin/bash"}
        self.env |= {"PATH": f"{AGENTS}:{support.BIN}:{support.SYSTEM_PATH}"}
        self.env |= {"INTENTCAGE_STATE": os.environ["INTENTCAGE_STATE"]}

    def _listen(self, address):
        with open(f"/proc/{self._pid}/ns/net") as namespace:
            namespaces.setns(namespace.fileno(), namespaces.CLONE_NEWNET)
        return Server(address, Handler)

    def _serve(self, address, tls=None):
        with ThreadPoolExecutor(1) as thread:
            server = self._stack.enter_context(thread.submit(self._listen, address).result())
        server.world = self
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        self._stack.callback(server.shutdown)
        return server.server_address[1]

    def stand_in_for(self, folder, *names):
        """From now on these hosts are the model, on port 443 of an address that exists only here."""
        certificate, key = authority.create()
        (folder / "authority.pem").write_bytes(certificate)
        (folder / "hosts").write_text(f"127.0.0.1 localhost\n{V4} {' '.join(names)}\n")
        contexts = {name: ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER) for name in names}
        for name, context in contexts.items():
            (folder / "host.pem").write_bytes(authority.issue(key, name))
            context.load_cert_chain(folder / "host.pem")
        context.sni_callback = lambda connection, name, _: setattr(connection, "context", contexts[name])
        subprocess.run([*self.enter, "ip", "address", "add", V4, "dev", "lo"], check=True)
        self._serve((V4, 443), context)
        self.env["SSL_CERT_FILE"] = str(folder / "authority.pem")
        self.enter += ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', f"{folder}/hosts"]

    def run(self, *words, cwd, env=(), **keywords):
        keywords = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 200, **keywords}
        return subprocess.run([*self.enter, *map(str, words)], cwd=cwd, env=self.env | dict(env), **keywords)

    def close(self):
        self._stack.close()
