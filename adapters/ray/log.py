"""The merged log: every node's records in one chain, each with its node."""

import datetime
import fcntl
import json
import os
import stat
import threading

from intentcage.client.embedded import StrPath
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.log import chain

_TAIL = 1 << 20


def body_from(node: str, line: bytes, link: chain.Link) -> bytes:
    """The line as its node wrote it, with the node and its number there in place of the node's own chain."""
    return b'%b,"node":"%b","node_seq":%d' % (line[: line.rindex(b',"seq":')], node.encode(), link.seq)


def body_of_loss(node: str, reason: str) -> bytes:
    now = datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    record = {"v": 1, "time": now, "sandbox": None, "uid": os.geteuid(), "event": "node.lost"}
    return json.dumps({**record, "reason": reason, "node": node}, separators=(",", ":"))[:-1].encode()


class MergedLog:
    """It appends as a daemon does, so pools and daemons can share a file."""

    def __init__(self, path: StrPath) -> None:
        self._path = path
        self._lock = threading.Lock()
        try:
            self._fd = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOCTTY, 0o600)
        except OSError as problem:
            raise IntentcageError(f"cannot open the log {path}: {problem.strerror}") from None
        if not stat.S_ISREG(os.fstat(self._fd).st_mode):
            self.close()
            raise IntentcageError(f"cannot open the log {path}: it is not a regular file")

    def append(self, bodies: list[bytes]) -> None:
        with self._lock:
            try:
                fcntl.flock(self._fd, fcntl.LOCK_EX)
                try:
                    self._write(bodies)
                finally:
                    fcntl.flock(self._fd, fcntl.LOCK_UN)
            except (OSError, ValueError) as problem:
                cause = getattr(problem, "strerror", "it is closed")
                raise IntentcageError(f"cannot write the log {self._path}: {cause}") from None

    def _write(self, bodies: list[bytes]) -> None:
        tail = os.pread(self._fd, _TAIL, max(0, os.fstat(self._fd).st_size - _TAIL))
        lines, _ = chain.extend(chain.head_in(tail) or chain.START, bodies)
        data = (b"\n" if tail[-1:] not in b"\n" else b"") + b"".join(lines)
        while data:
            data = data[os.write(self._fd, data) :]

    def close(self) -> None:
        with self._lock:
            os.close(self._fd)
            self._fd = -1
