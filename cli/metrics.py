"""intentcage metrics: prints the daemon's metrics, or serves them, so that the daemon itself never speaks HTTP."""

import argparse
import http.server
import re
import socket
import socketserver
import threading
from typing import Any

from intentcage.cli.say import say
from intentcage.client import Client
from intentcage.protocol.errors import IntentcageError

DEFAULT_HOST, DEFAULT_PORT = "127.0.0.1", 9464
MOST_CONNECTIONS = 16
PATIENCE_SECONDS = 10

_EXAMPLES = f"""examples:
  intentcage metrics
  intentcage metrics --listen                  http://{DEFAULT_HOST}:{DEFAULT_PORT}/metrics
  intentcage metrics --listen 10.0.0.5:9100    for other hosts; there is no password and no TLS
"""


def add_arguments(name: str, parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EXAMPLES
    about = f"serve them over HTTP (default: {DEFAULT_HOST}:{DEFAULT_PORT})"
    parser.add_argument("--listen", nargs="?", const=str(DEFAULT_PORT), metavar="[HOST:]PORT", help=about)


def _metrics() -> str:
    """A connection each time, so that a restart of the daemon does no harm."""
    with Client.connect() as cage:
        return cage.metrics()


class _Scrape(http.server.BaseHTTPRequestHandler):
    timeout = PATIENCE_SECONDS

    def do_GET(self) -> None:
        try:
            found = self.path.partition("?")[0] == "/metrics"
            status, text = (200, _metrics()) if found else (404, "The metrics are at /metrics.\n")
        except IntentcageError as problem:
            status = 503
            text = f"{problem}\n"
        body = text.encode(errors="replace")
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *arguments: Any) -> None:
        """A line for each scrape would only be noise."""


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def __init__(self, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._slots = threading.Semaphore(MOST_CONNECTIONS)
        super().__init__((host, port), _Scrape)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._slots.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            super().finish_request(request, client_address)
        except ConnectionError:
            pass  # the scraper has gone
        finally:
            self._slots.release()


def _serve(address: str) -> None:
    match = re.fullmatch(r"(?:(\[[0-9a-fA-F:.]+\]|[\w.-]*):)?(\d{1,5})", address, re.ASCII)
    if not match or int(match[2]) > 65535:
        raise IntentcageError(f"--listen: {address!r} is not PORT, HOST:PORT or [IPV6]:PORT")
    host = match[1] or DEFAULT_HOST
    try:
        server = _Server(host.strip("[]"), int(match[2]))
    except OSError as problem:
        raise IntentcageError(f"cannot listen on {host}:{match[2]}: {problem.strerror}") from None
    with server:
        say(f"serving http://{host}:{server.server_address[1]}/metrics")
        server.serve_forever()


def run(arguments: argparse.Namespace) -> int:
    if arguments.listen is None:
        print(_metrics(), end="")
    else:
        _serve(arguments.listen)
    return 0
