"""intentcage dial: the far side of `Client.connect("ssh://...")`, and an embedded daemon for other languages."""

import argparse
import contextlib
import json
import os

from intentcage.client import IntentcageError
from intentcage.client.core import ClientCore
from intentcage.client.ssh import GREETING
from intentcage.client.tunnel import Tunnel
from intentcage.client.wire import Far, drive


def add_arguments(name: str, parser: argparse.ArgumentParser) -> None:
    parser.add_argument("socket", nargs="?", help="default: the daemon that is set up, or else an embedded one")
    parser.add_argument("--embedded", action="store_true", help="embed a daemon in any case")
    parser.add_argument("--rules", metavar="FILE", help="embed one with these rules")


def _send(data: bytes) -> None:
    while data:
        data = data[os.write(1, data) :]


def run(arguments: argparse.Namespace) -> int:
    if os.isatty(0):
        raise IntentcageError("dial is for programs. Set INTENTCAGE_SOCKET=ssh://USER@HOST on the other machine.")
    if arguments.socket:
        daemon = drive(ClientCore.connect(arguments.socket))
    else:
        daemon = drive((ClientCore.embed if arguments.embedded else ClientCore.found)(arguments.rules, None))
    try:
        _send(GREETING + json.dumps(Far(os.getcwd(), dict(os.environ))).encode() + b"\n")
        tunnel = Tunnel(_send, daemon.connections.route.dial)
        with contextlib.closing(tunnel), contextlib.suppress(ConnectionError):
            while data := os.read(0, 1 << 18):
                tunnel.feed(data)
    finally:
        drive(daemon.close())
    return 0
