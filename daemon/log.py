"""Appends records to the decision log, as JSON Lines."""

import contextlib
import datetime
import fcntl
import os
import re
import stat
import time
from collections.abc import Iterable

import msgspec

from intentcage.daemon.caller import Caller
from intentcage.daemon.records import VERSION, Record
from intentcage.kernel.files import own_path
from intentcage.protocol.errors import IntentcageError

_TAIL = 1 << 20
# JSON lets these stand, but a terminal acts on them: DEL, the C1 controls, line separators and changes of direction.
_ACTIVE = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def warn(event: str, **fields: object) -> None:
    """The daemon's own log. structlog is loaded only now: most embedded daemons never need it."""
    import sys

    import structlog

    renderer = structlog.processors.LogfmtRenderer(key_order=["timestamp", "event"])
    steps = [structlog.processors.TimeStamper(fmt="iso"), structlog.processors.format_exc_info, renderer]
    with contextlib.suppress(OSError):
        structlog.wrap_logger(structlog.PrintLogger(sys.stderr), processors=steps).warning(event, **fields)  # type: ignore[arg-type]


class LogFile:
    def __init__(self, fd: int, caller: Caller | None = None) -> None:
        """Takes over `fd`. A caller's file is written with the caller's rights, and so within its quota."""
        self._fd, self._caller = fd, caller
        self._torn = False
        self.last_seq = 0

    @classmethod
    def open(cls, path: str) -> "LogFile":
        try:
            log = cls(os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOCTTY, 0o600))
            if stat.S_ISREG((status := os.fstat(log._fd)).st_mode):
                tail = os.pread(log._fd, _TAIL, max(0, status.st_size - _TAIL))
                log._torn = tail[-1:] not in (b"", b"\n")
                log.last_seq = max(map(int, re.findall(rb'(?m)^\{"v":\d+,"seq":(\d+),', tail)), default=0)
        except OSError as problem:
            raise IntentcageError(f"cannot open the log {path}: {problem.strerror}") from None
        return log

    @classmethod
    def given(cls, fd: int, caller: Caller) -> "LogFile":
        """A caller's file. Anything else could stall the daemon, or take its writes as root's commands."""
        status = os.fstat(fd)
        writable = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE
        if (
            not stat.S_ISREG(status.st_mode)
            or not writable
            or os.readlink(own_path(fd)).startswith((b"/proc/", b"/sys/"))
        ):
            raise IntentcageError("a sandbox's log must be a regular file that is open for writing")
        return cls(os.dup(fd), caller)

    @property
    def path(self) -> bytes:
        return os.readlink(own_path(self._fd))

    def append(self, lines: bytes) -> None:
        """After a failure, the next record begins on a line of its own."""
        rest = b"\n" * self._torn + lines
        while rest:
            with self._caller.acting() if self._caller else contextlib.nullcontext():
                written = os.write(self._fd, rest)
            self._torn = rest[written - 1] != 0x0A
            rest = rest[written:]

    def close(self) -> None:
        os.close(self._fd)


class Log:
    def __init__(self, file: LogFile | None) -> None:
        self.file = file
        self._seq = file.last_seq if file else 0

    def line(self, moment: float, sandbox: str, uid: int, record: Record) -> bytes:
        self._seq += 1
        when = datetime.datetime.fromtimestamp(moment, datetime.UTC)
        head = msgspec.json.encode({"v": VERSION, "seq": self._seq, "time": when, "sandbox": sandbox, "uid": uid})
        line = (head[:-1] + b"," + msgspec.json.encode(record)[1:]).decode()
        return _ACTIVE.sub(lambda match: f"\\u{ord(match[0]):04x}", line).encode() + b"\n"


class SandboxLog:
    """One sandbox's records go to the daemon's log, and to the caller's if it gave one."""

    def __init__(self, log: Log, sandbox: str, uid: int, own: LogFile | None) -> None:
        self._log, self._sandbox, self._uid = log, sandbox, uid
        self._files = [file for file in (log.file, own) if file]
        self._failing = False

    def write_all(self, records: Iterable[tuple[float, Record]]) -> OSError | None:
        if not self._files:
            return None
        lines = b"".join(self._log.line(moment, self._sandbox, self._uid, record) for moment, record in records)
        failure = None
        for file in self._files:
            try:
                file.append(lines)
            except OSError as problem:
                failure = problem
        if failure and not self._failing:
            warn("cannot write the decision log", sandbox=self._sandbox, cause=failure.strerror)
        self._failing = failure is not None
        return failure

    def write(self, record: Record) -> OSError | None:
        return self.write_all([(time.time(), record)])
