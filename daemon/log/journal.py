"""Sends records to journald with their fields, in its native protocol: systemd.journal-fields(7). It never waits."""

import os
import socket
import time
from collections.abc import Mapping

import msgspec

from intentcage.daemon.log.fold import Timed
from intentcage.protocol.log.records import Call, Record
from intentcage.protocol.log.words import Tone, safe, words

SOCKET = "/run/systemd/journal/socket"
LONGEST_FIELD = 2048  # so that any record fits one datagram
MOST_ALLOWED = 1000  # calls a second: an entry costs many times what a line of the file does

# journald limits the rate of each of these apart, so a flood of allowed calls hides no denial.
_WARNING, _INFO = 4, 6


def _entry(priority: int, message: str, fields: Mapping[str, object]) -> bytes:
    """No value keeps a newline, so none needs the protocol's binary form, and none can add a field."""
    lines = [f"MESSAGE={safe(message, LONGEST_FIELD)}\nPRIORITY={priority}\nSYSLOG_IDENTIFIER=intentcage\n"]
    for name, value in fields.items():
        if value is not None:
            text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
            lines.append(f"INTENTCAGE_{name.upper()}={safe(text, LONGEST_FIELD)}\n")
    return "".join(lines).encode()


def _entry_for(sandbox: str | None, record: Record, line: bytes) -> bytes:
    tone, verb, text = words(record)
    message = f"{sandbox} {verb} {text}" if sandbox else f"{verb} {text}"
    return _entry(_WARNING if tone is Tone.BAD else _INFO, message, msgspec.json.decode(line))


class Journal:
    def __init__(self, path: str = SOCKET) -> None:
        self._path = path
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 8 << 20)
        self.missed = self._told = self._allowed = 0
        self._second_ends = 0.0
        self._may_tell = True

    @staticmethod
    def is_ours(environ: Mapping[str, str]) -> bool:
        """Whether systemd started this very process with its errors going to the journal: systemd.exec(5).

        The variables alone say little, since every child of a service inherits them.
        """
        errors = os.fstat(2)
        pid = str(os.getpid())
        started = environ.get("SYSTEMD_EXEC_PID", pid) == pid
        return started and environ.get("JOURNAL_STREAM") == f"{errors.st_dev}:{errors.st_ino}"

    def send(self, sandbox: str | None, records: list[Timed], lines: list[bytes]) -> None:
        if (now := time.monotonic()) >= self._second_ends:
            self._second_ends = now + 1
            self._allowed = 0
            self._may_tell = True
        sent = 0
        try:
            if self._may_tell and (missed := self.missed - self._told):
                message = f"{missed} records came too fast for the journal; the decision log has them"
                self._socket.sendto(_entry(_WARNING, message, {"dropped": missed}), self._path)
                self._told = self.missed
                self._may_tell = False
            for (_, record), line in zip(records, lines, strict=True):
                if isinstance(record, Call) and record.verdict == "allow":
                    self._allowed += 1
                    if self._allowed > MOST_ALLOWED:
                        continue
                self._socket.sendto(_entry_for(sandbox, record, line), self._path)
                sent += 1
        except OSError:
            pass  # its queue is full, or it is being restarted
        self.missed += len(lines) - sent

    def close(self) -> None:
        self._socket.close()
