"""The local registries and the git host, each on its own port of the loopback."""

import base64
import contextlib
import hashlib
import http.client
import http.server
import io
import json
import os
import ssl
import subprocess
import threading
from pathlib import Path
from urllib.parse import unquote, urlsplit

from bench.everyday import packages

PYPI = "https://localhost:8441"
PLAIN_PYPI = "http://127.0.0.1:3141"
PRIVATE_PYPI = "http://localhost:3142"
NPM = "https://localhost:8442"
PLAIN_NPM = "http://localhost:4873"
PRIVATE_NPM = "https://localhost:8443"
CARGO = "http://127.0.0.1:8001"
GO = "http://localhost:3001"
MAVEN = "https://localhost:8444"
GIT = "https://localhost:8445"

USER, PASSWORD, TOKEN = "dana", "everyday-password", "everyday-token"
MAVEN_PLUGINS = Path("/usr/share/maven-repo")
_LOGINS = (f"Basic {base64.b64encode(f'{USER}:{PASSWORD}'.encode()).decode()}", f"Bearer {TOKEN}")


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def finish_request(self, request, address):
        # Clients hang up when they like, and one that does not trust the authority ends the handshake.
        with contextlib.suppress(OSError):
            connection = self.tls.wrap_socket(request, server_side=True) if self.tls else request
            with connection:
                super().finish_request(connection, address)


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def _body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def do_GET(self):
        body = self._body()
        if self.server.login and self.headers["Authorization"] not in _LOGINS:
            status, headers, data = 401, {"WWW-Authenticate": 'Basic realm="everyday"'}, b""
        else:
            status, headers, data = self.server.answer(self, body)
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(data)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    do_HEAD = do_POST = do_PUT = do_GET


def _registry(files, folder=None):
    def find(path):
        if path in files:
            return files[path].encode() if isinstance(files[path], str) else files[path]
        if folder and ".." not in path and (file := folder / path.lstrip("/")).is_file():
            return file.read_bytes()
        if path.endswith(".sha1") and (data := find(path.removesuffix(".sha1"))):
            return hashlib.sha1(data).hexdigest().encode()
        return None

    def answer(request, _):
        data = find(unquote(urlsplit(request.path).path))
        if data is None:
            return 404, {}, b""
        kind = {b"<!": "text/html", b'{"': "application/json"}.get(data[:2], "application/octet-stream")
        return 200, {"Content-Type": kind}, data

    return answer


def _large_files(folder, request, body):
    """The batch API of Git LFS, with its basic transfer."""
    repository, _, name = request.path.partition("/info/lfs/")
    store = folder / repository.lstrip("/") / "lfs"
    if name == "objects/batch":
        asked = json.loads(body)
        for item in asked["objects"]:
            item["actions"] = {asked["operation"]: {"href": f"{GIT}{repository}/info/lfs/{item['oid']}"}}
        reply = json.dumps({"objects": asked["objects"]})
        return 200, {"Content-Type": "application/vnd.git-lfs+json"}, reply.encode()
    if request.command == "PUT" and name.isalnum():
        store.mkdir(exist_ok=True)
        (store / name).write_bytes(body)
        return 200, {}, b""
    if name.isalnum() and (store / name).is_file():
        return 200, {}, (store / name).read_bytes()
    return 404, {}, b""


def _git_host(folder):
    def answer(request, body):
        if "/info/lfs/" in request.path:
            return _large_files(folder, request, body)
        url = urlsplit(request.path)
        env = {
            "PATH": os.defpath,
            "GIT_PROJECT_ROOT": str(folder),
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": USER,
            "REQUEST_METHOD": request.command,
            "PATH_INFO": url.path,
            "QUERY_STRING": url.query,
            "CONTENT_TYPE": request.headers.get("Content-Type", ""),
            "HTTP_CONTENT_ENCODING": request.headers.get("Content-Encoding", ""),
            "GIT_PROTOCOL": request.headers.get("Git-Protocol", ""),
        }
        reply = io.BytesIO(subprocess.run(["git", "http-backend"], env=env, input=body, capture_output=True).stdout)
        headers = dict(http.client.parse_headers(reply))
        return int(headers.pop("Status", "200")[:3]), headers, reply.read()

    return answer


def _certify(folder):
    """Writes authority.pem and Java's authority.p12, and returns the servers' TLS context."""
    script = """
    new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2'
    $new -subj '/CN=Everyday test authority' -addext keyUsage=critical,keyCertSign -keyout ca.key -out authority.pem
    $new -subj /CN=localhost -CA authority.pem -CAkey ca.key -keyout server.key -out server.pem \\
        -addext subjectAltName=DNS:localhost,IP:127.0.0.1 -addext basicConstraints=CA:FALSE
    keytool -importcert -noprompt -file authority.pem -keystore authority.p12 -storepass changeit
    """
    subprocess.run(["sh", "-ec", script], cwd=folder, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "server.pem", folder / "server.key")
    return context


@contextlib.contextmanager
def serving(keys, repositories, wheels):
    """`wheels` is a folder of real packages, such as pytest, which the Python index serves beside the small ones."""
    tls = _certify(keys)
    python = packages.python_index(packages.PYTHON | {path.name: path.read_bytes() for path in wheels.iterdir()})
    # Maven 3.8 adds version 1.1 of this library to some plugins, and Debian has only a later one.
    utilities = "org/codehaus/plexus/plexus-utils"
    later = (MAVEN_PLUGINS / utilities / "2.x/plexus-utils-2.x.jar").read_bytes()
    maven = packages.maven_index() | {f"/{utilities}/1.1/plexus-utils-1.1.jar": later}
    answers = {
        PYPI: _registry(python),
        PLAIN_PYPI: _registry(python),
        PRIVATE_PYPI: _registry(packages.python_index(packages.PRIVATE_PYTHON)),
        NPM: _registry(packages.node_index(NPM, packages.NODE)),
        PLAIN_NPM: _registry(packages.node_index(PLAIN_NPM, packages.NODE)),
        PRIVATE_NPM: _registry(packages.node_index(PRIVATE_NPM, packages.PRIVATE_NODE)),
        CARGO: _registry(packages.cargo_index(CARGO)),
        GO: _registry(packages.go_index()),
        MAVEN: _registry(maven, MAVEN_PLUGINS),
        GIT: _git_host(repositories),
    }
    with contextlib.ExitStack() as stack:
        for url, answer in answers.items():
            server = stack.enter_context(_Server(("127.0.0.1", urlsplit(url).port), _Handler))
            server.answer = answer
            server.tls = tls if url.startswith("https:") else None
            server.login = url in (PRIVATE_PYPI, PRIVATE_NPM, GIT)
            threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
            stack.callback(server.shutdown)
        yield
