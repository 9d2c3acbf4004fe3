"""For scripts/test-conda: the README's examples and a network lease, with the intentcage that this Python has."""

import http.server
import re
import ssl
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from intentcage.client import Client
from intentcage.relay import authority

ROOT = Path(__file__).resolve().parent.parent
NO_LIMITS = r"intentcage: memory and CPU are not limited.*\n"  # for a plain user with no systemd


def block(kind):
    return re.search(rf"(?ms)^```{kind}\n(.*?)^```", (ROOT / "README.md").read_text())[1]


def printed(command, ws):
    return subprocess.run(command, cwd=ws, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT).stdout


def demo(top, ws):
    shown = printed([sys.executable, ROOT / "examples/first_lease.py"], ws)
    assert re.search(r"(?s)denied write.*exit code 0.*deadline.*sh was severed", shown), shown


def readme(top, ws):
    steps = re.findall(r"(?m)^\$ (.*)\n((?:[^$].*\n)*)", block("console"))
    assert steps
    for command, expected in steps:
        shown = re.sub(NO_LIMITS, "", printed(["bash", "-c", command], ws))
        assert re.sub(r"\b[0-9a-f]{12}/", ".../", shown) == expected, (command, shown)
    subprocess.run([sys.executable, "-c", block("python")], cwd=ws, check=True)
    assert (ws / "notes.txt").read_text() == "hi\n"


class Hello(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nhello")


def network_lease(top, ws):
    """With a request rule, so that the confined relay also uses this Python's OpenSSL."""
    certificate, key = authority.create()
    (top / "authority.pem").write_bytes(certificate)
    (top / "server.pem").write_bytes(authority.issue(key, "host.internal"))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(top / "server.pem")
    server = http.server.HTTPServer(("127.0.0.1", 0), Hello)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    site = f"host.internal:{server.server_port}"
    (top / "rules.toml").write_text(f"""
        version = 1
        extends = "default"
        network.authorities = ["{top}/authority.pem"]
        [intent.read]
        connect = ["{site}"]
        requests.get = {{ host = "{site}", methods = ["GET"] }}
    """)
    fetch = ["python", "-c", f"import urllib.request as r; print(r.urlopen('https://{site}/').read().decode())"]
    with Client.embedded(top / "rules.toml") as cage, cage.sandbox(ws) as box:
        refused = box.run(fetch)
        assert refused.exit_code and refused.denials, refused
        leased = box.run(fetch, intents=["read"])
        assert leased.stdout == b"hello\n", leased


if __name__ == "__main__":
    for step in (demo, readme, network_lease):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "ws").mkdir()
            step(Path(folder), Path(folder, "ws"))
