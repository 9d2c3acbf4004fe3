"""Reaches a daemon on another machine through `ssh` and `intentcage dial`, so that no daemon opens a port."""

import contextlib
import json
import os
import re
import shlex
import socket
import subprocess
import tempfile
import threading
import urllib.parse

import msgspec

from intentcage.client.tunnel import Tunnel
from intentcage.client.wire import Far, Ready, Steps
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.words import printable

GREETING = b"intentcage dial 1 "
CONNECT_SECONDS = 120  # a person may be asked for a passphrase

_LONGEST_GREETING = 1 << 22  # with whatever the far side's shell prints first


def _command(address: str) -> list[str]:
    try:
        url = urllib.parse.urlsplit(address)
        user, port = urllib.parse.unquote(url.username or ""), url.port
        program = shlex.split(os.environ.get("INTENTCAGE_SSH_COMMAND") or "ssh")
    except ValueError as problem:
        raise IntentcageError(f"cannot read the address, or INTENTCAGE_SSH_COMMAND: {problem}") from None
    if url.password is not None or url.query or url.fragment or not re.fullmatch(r"[\w:][\w.:%-]*", url.hostname or ""):
        raise IntentcageError("an address has the form ssh://[USER@]HOST[:PORT][/SOCKET], and no password")
    far = ["intentcage", "dial", *([urllib.parse.unquote(url.path)] if url.path.strip("/") else [])]
    options = [*(["-l", user] if user else []), *(["-p", str(port)] if port else [])]
    return [*program, "-T", "-o", "ServerAliveInterval=30", *options, "--", url.hostname or "", shlex.join(far)]


class SshRoute:
    def __init__(self, address: str) -> None:
        command = _command(address)
        self.name = f"the daemon at {address}"
        self.far: Far | None = None
        self._said = tempfile.TemporaryFile()  # noqa: SIM115
        self._link, theirs = socket.socketpair()
        self._tunnel = Tunnel(lambda data: self._link.sendall(data, socket.MSG_NOSIGNAL))
        with theirs:
            try:
                fd = theirs.fileno()
                self._process = subprocess.Popen(command, stdin=fd, stdout=fd, stderr=self._said)
            except OSError as problem:
                self._link.close()
                self._said.close()
                raise IntentcageError(f"cannot run {command[0]}: {problem.strerror}") from None

    @classmethod
    def open(cls, address: str) -> "Steps[SshRoute]":
        route = cls(address)
        try:
            yield from route._greeted()
        except BaseException:
            route.close()
            raise
        threading.Thread(target=route._listen, daemon=True).start()
        return route

    def _greeted(self) -> Steps[None]:
        heard = b""
        while not (found := re.search(re.escape(GREETING) + rb"(.*)\n", heard)):
            if len(heard) > _LONGEST_GREETING or not (yield Ready(self._link.fileno(), seconds=CONNECT_SECONDS)):
                raise IntentcageError(f"{self.name} does not answer")
            heard += (data := self._link.recv(1 << 16))
            if not data:
                status = self._process.wait()
                said = os.pread(self._said.fileno(), 2000, max(self._said.seek(0, os.SEEK_END) - 2000, 0))
                cause = printable(said.decode(errors="replace").strip().rpartition("\n")[2]) or f"status {status}"
                remedy = ". Install intentcage there, on the PATH of ssh's commands" if status == 127 else ""
                raise IntentcageError(f"cannot reach {self.name}: {cause.removeprefix('intentcage: ')}{remedy}")
        try:
            self.far = msgspec.convert(json.loads(found[1]), Far)
        except ValueError as problem:
            raise IntentcageError(f"{self.name} sent a greeting that cannot be read: {problem}") from None

    def _listen(self) -> None:
        with contextlib.closing(self._tunnel), contextlib.suppress(OSError, IntentcageError):
            while data := self._link.recv(1 << 18):
                self._tunnel.feed(data)

    def dial(self) -> socket.socket:
        return self._tunnel.dial()

    def gone(self) -> IntentcageError:
        return IntentcageError(f"{self.name} has gone")

    def close(self) -> None:
        self._tunnel.close()
        with self._said, self._link, contextlib.suppress(OSError):
            self._link.shutdown(socket.SHUT_RDWR)
        self._process.terminate()
        self._process.wait()
