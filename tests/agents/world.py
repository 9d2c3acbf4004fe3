"""A network namespace with only loopback. One server in it is a scripted model, and another a stranger with an index."""

import contextlib
import http.server
import json
import os
import socketserver
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import zstandard

from intentcage.kernel import namespaces
from intentcage.relay import authority
from tests import support
from tests.agents import dialects
from tests.relay.internet import V4

AGENTS = support.ROOT / ".tools/agents"
KEY = "dummy-key-of-the-test-0123456789"


def programs(folder):
    return ":".join(f"{folder}/{each}" for each in ("node_modules/.bin", "node/bin", "bin"))


class Server(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def handle_error(self, *arguments):
        if not isinstance(sys.exception(), OSError):  # an agent hangs up as it likes
            super().handle_error(*arguments)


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
        if "Upgrade" not in self.headers and (special := world.special(self.path, self.headers, b"")):
            return self._answer(special[0], "application/json", json.dumps(special[1]).encode())
        missing = 426 if "Upgrade" in self.headers else 404  # Codex then does without a WebSocket at once
        return self._answer(200 if self.path in world.pages else missing, "text/html", world.pages.get(self.path, b""))

    do_HEAD = do_GET

    def do_POST(self):
        world = self.server.world
        raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        while self.headers["Transfer-Encoding"] and (piece := self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]):
            raw += piece
        world.requests.append((self.path, self.headers, raw))
        if special := world.special(self.path, self.headers, raw):
            return self._answer(special[0], "application/json", json.dumps(special[1]).encode())
        if not dialects.is_prompt(self.path):
            return self._answer(404, "application/json", b"{}")
        is_packed = self.headers["Content-Encoding"] == "zstd"
        kind, text = dialects.answer(world, self.path, zstandard.decompress(raw, 1 << 26) if is_packed else raw)
        return self._answer(200, kind, text.encode())


class World:
    """`script` has the model's tool calls as (name, input), or as functions of the results so far."""

    def __init__(self, home):
        self.script, self.results, self.requests, self.pages = [], [], [], {}
        self.heard = set()
        self.special = lambda path, headers, body: None  # may give the status and the JSON of an answer
        self._stack = stack = contextlib.ExitStack()
        holding = ["unshare", "--net", "sh", "-c", "ip link set lo up && echo && read _"]
        holder = stack.enter_context(subprocess.Popen(holding, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert holder.stdout.readline() == b"\n"
        self.enter = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
        self._pid = holder.pid
        self.port = self._serve(("127.0.0.1", 0))
        self.url, self.stranger = (f"http://127.0.0.1:{port}" for port in (self.port, self._serve(("127.0.0.1", 0))))
        self.env = {"HOME": str(home), "LANG": "C.UTF-8", "TERM": "xterm-256color", "SHELL": "/bin/bash"}
        self.env |= {"PATH": f"{programs(AGENTS)}:{support.BIN}:{support.SYSTEM_PATH}"}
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
