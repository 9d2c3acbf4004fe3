"""A small internet in a network namespace of its own, from which no packet can leave: DNS, web, TLS and a proxy."""

import contextlib
import http.client
import http.server
import io
import json
import os
import select
import socket
import socketserver
import ssl
import subprocess
import threading
import time

import dns.message
import dns.rcode
import dns.rrset

from intentcage.kernel import namespaces
from intentcage.relay import authority
from tests.support import host

# They look public, and exist only on this namespace's loopback.
V4, V6, OTHER = "11.22.33.44", "2600:1234::1", "11.22.33.45"
FORGES = ("api.github.com", "forge.test")
NAMES = {
    **dict.fromkeys(("web.test", "api.test", "a.wild.test", "untrusted.test", "proxy.test"), (V4, V6)),
    **dict.fromkeys(FORGES, (V4,)),
    "four.test": (V4,),
    "six.test": (V6,),
    "other.test": (OTHER,),
    "inner.test": ("127.0.0.1",),
    "registry.npmjs.org": ("127.0.0.1",),  # as where a company's resolver leads to its mirror
    "mapped.test": ("::ffff:127.0.0.1",),
}


class Server(socketserver.ThreadingTCPServer):
    address_family, daemon_threads, allow_reuse_address, request_queue_size = socket.AF_INET6, True, True, 2048

    def handle_error(self, *_):
        pass  # clients are cut off on purpose


class Web(http.server.SimpleHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def __init__(self, request, address, server):
        if server.tls:
            request = server.tls.wrap_socket(request, server_side=True)
        with request:
            super().__init__(request, address, server, directory=server.internet.files)

    def log_message(self, *_):
        pass

    def reply(self, body, status=200, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def git(self, rest, body):
        """The repositories in the folder `git`. At web.test a push needs a login, and so does one called closed.git."""
        path, _, query = rest.partition("?")
        guarded = self.headers["Host"] == "web.test" and ("git-receive-pack" in rest or "closed.git" in rest)
        if guarded and self.headers["Authorization"] not in self.server.internet.logins:
            self.reply(b"", 401, **{"WWW-Authenticate": 'Basic realm="git"'})
            return
        env = {
            "PATH": os.defpath,
            "GIT_PROJECT_ROOT": str(self.server.internet.files / "git"),
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "someone",
            "REQUEST_METHOD": self.command,
            "PATH_INFO": f"/{path}",
            "QUERY_STRING": query,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            "HTTP_CONTENT_ENCODING": self.headers.get("Content-Encoding", ""),
            "GIT_PROTOCOL": self.headers.get("Git-Protocol", ""),
        }
        answer = io.BytesIO(subprocess.run(["git", "http-backend"], env=env, input=body, capture_output=True).stdout)
        headers = dict(http.client.parse_headers(answer))
        self.reply(answer.read(), int(headers.pop("Status", "200")[:3]), **headers)

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.internet.requests.append((self.command, self.path, self.headers, body))
        route, _, rest = self.path[1:].partition("/")
        if self.headers["Host"] in FORGES:
            status, answer = self.server.internet.forge.answer(self.command, self.path, self.headers, body)
            self.reply(answer, status, **{"Content-Type": "application/json"})
        elif route == "private" and self.headers["Authorization"] not in self.server.internet.logins:
            self.reply(b"", 401)
        elif route == "git":
            self.git(rest, body)
        elif route == "echo":
            self.reply(json.dumps(dict(self.headers)).encode(), Echo=self.headers["Authorization"])
        elif route == "to":
            self.reply(b"", 302, Location=f"https://{rest}")
        elif route == "zeros":
            self.reply(b"", **{"Content-Length": rest})
            for _ in range(int(rest) >> 20):
                self.wfile.write(bytes(1 << 20))
        elif route == "drip":
            self.reply(b"", **{"Content-Length": 1 << 30})
            while True:
                self.wfile.write(b"drip\n" * 1000)
                time.sleep(0.01)
        elif route == "old":
            self.protocol_version, self.close_connection = "HTTP/1.0", True
            self.reply(bytes(int(rest)))
        elif route == "upgrade":
            self.wfile.write(b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: echo\r\nConnection: upgrade\r\n\r\n")
            self.wfile.write(self.rfile.readline())
        elif route in ("private", "files"):
            super().do_GET()
        else:
            self.reply(b"hello\n")

    do_POST = do_PUT = do_DELETE = do_GET

    def do_HEAD(self):
        if self.path.startswith("/private/") and self.headers["Authorization"] not in self.server.internet.logins:
            self.reply(b"", 401)
        else:
            super().do_HEAD()

    def do_CONNECT(self):
        self.server.internet.requests.append((self.command, self.path, self.headers, b""))
        with socket.create_connection((V4, int(self.path.rpartition(":")[2]))) as far:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            while data := (ready := select.select([far, self.connection], [], [])[0][0]).recv(1 << 16):
                (far if ready is self.connection else self.connection).sendall(data)


class Greeter(socketserver.BaseRequestHandler):
    def handle(self):
        self.request.sendall(b"hi\n")
        while data := self.request.recv(1 << 16):
            self.request.sendall(data)


class Names(socketserver.BaseRequestHandler):
    def handle(self):
        query = dns.message.from_wire(self.request[0])
        question, response = query.question[0], dns.message.make_response(query)
        self.server.internet.queries.append(name := question.name.to_text(omit_final_dot=True))
        found = [address for address in NAMES.get(name, ()) if (":" in address) == (question.rdtype == 28)]
        if found:
            response.answer.append(dns.rrset.from_text(question.name, 60, "IN", question.rdtype, *found))
        response.set_rcode(dns.rcode.NOERROR if name in NAMES else dns.rcode.NXDOMAIN)
        self.request[1].sendto(response.to_wire(), self.client_address)


class Internet:
    def __init__(self, folder):
        self.files, self.requests, self.queries, self.logins = folder, [], [], set()
        certificate, self._key = authority.create()
        (folder / "authority.pem").write_bytes(certificate)
        self.rules = f'[network]\ndns = ["{V4}"]\nauthorities = ["{folder}/authority.pem"]\n'

    def context(self, name):
        path, context = self.files / f"{name}.pem", ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        path.write_bytes(authority.issue(authority.create()[1] if name == "untrusted.test" else self._key, name))
        context.load_cert_chain(path)
        return context

    def servers(self):
        contexts, tls = {name: self.context(name) for name in NAMES}, self.context(V4)
        tls.sni_callback = lambda connection, name, _: setattr(connection, "context", contexts.get(name, tls))
        for port, handler in ((80, Web), (443, Web), (3128, Web), (8080, Web), (7, Greeter)):
            server = Server(("::", port), handler)
            server.tls = tls if port == 443 else None
            yield server
        yield socketserver.UDPServer((V4, 53), Names)


@contextlib.contextmanager
def internet(folder):
    """The calling thread, and all that it starts, is in that namespace meanwhile."""
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, home := os.open("/proc/thread-self/ns/net", os.O_RDONLY))
        namespaces.unshare(namespaces.CLONE_NEWNET)
        stack.callback(namespaces.setns, home, namespaces.CLONE_NEWNET)
        host(
            "/",
            f"PATH=$PATH:/usr/sbin; ip link set lo up; for a in {V4} {OTHER} '{V6} nodad'; do ip address add $a dev lo; done",
        )
        made = Internet(folder)
        for server in made.servers():
            server.internet = made
            stack.enter_context(server)
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
            stack.callback(server.shutdown)
        yield made
