"""Keeps note of the sandboxes and leases whose end a log still lacks, so that each gets one, also after a crash.

A daemon holds a lock on its own note, in `audit/open/`. One that nobody holds is a dead daemon's.
"""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import msgspec

from intentcage.daemon.log.fold import Timed
from intentcage.daemon.state import audit_folder
from intentcage.protocol.log import records as r
from intentcage.protocol.messages import Cause

CRASHED = "the daemon died, and this was written when the next one started"

_UNCONFIRMED = "its sandbox ended before its own end was logged"
_LARGEST = 1 << 20  # then it is written anew
_KEPT_SECONDS = 366 * 86400  # for a log that no daemon opens again


class Whose(NamedTuple):
    sandbox: str | None
    uid: int
    session: str | None = None


class _Entry(msgspec.Struct, frozen=True, array_like=True):
    """Of a sandbox, or of one of its leases."""

    whose: Whose
    lease: str | None
    is_open: bool
    intent: str = ""
    command: str | None = None


_Open = dict[Whose, dict[str | None, _Entry]]


def _apply(into: _Open, entry: _Entry) -> None:
    if entry.is_open:
        into.setdefault(entry.whose, {})[entry.lease] = entry
    elif entry.lease:
        into.get(entry.whose, {}).pop(entry.lease, None)
    else:
        into.pop(entry.whose, None)


def _ends(entries: dict[str | None, _Entry], reason: str) -> list[Timed]:
    return [
        (time.time(), r.LeaseEnded(lease, each.intent, each.command, Cause.SANDBOX_ENDED, 0, [], [], reason=reason))
        for lease, each in entries.items()
        if lease
    ]


class Ledger:
    """Where the state folder cannot be had, it is kept in memory alone."""

    def __init__(self, log: str, environ: Mapping[str, str]) -> None:
        self._prefix = log.encode() + b"-"
        self._environ = environ
        self._open: _Open = {}
        self._fd: int | None = None
        self._path = b""
        self._size = 0
        with contextlib.suppress(OSError):
            self._begin_anew()

    def completed(self, whose: Whose, records: list[Timed]) -> list[Timed]:
        if isinstance(records[-1][1], r.SandboxEnded):
            return [*records[:-1], *_ends(self._open.get(whose, {}), _UNCONFIRMED), records[-1]]
        return records

    def note(self, whose: Whose, records: list[Timed]) -> None:
        """Once they are in the log."""
        for _, it in records:
            match it:
                case r.SandboxStarted() | r.SandboxEnded():
                    self._add(_Entry(whose, None, isinstance(it, r.SandboxStarted)))
                case r.IntentGranted() | r.LeaseEnded():
                    self._add(_Entry(whose, it.lease, isinstance(it, r.IntentGranted), it.intent, it.command))

    def _add(self, entry: _Entry) -> None:
        _apply(self._open, entry)
        with contextlib.suppress(OSError):
            if self._fd is None or self._size > _LARGEST:
                self._begin_anew()
            else:
                self._size += os.write(self._fd, msgspec.json.encode(entry) + b"\n")

    def _begin_anew(self) -> None:
        """It gets its name with its lock, so that no other daemon takes it for a dead one's."""
        folder = audit_folder(b"open", self._environ)
        name = os.urandom(8).hex().encode()
        fd = os.open(unnamed := b"%s/.%s" % (folder, name), os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX)
            os.write(fd, msgspec.json.Encoder().encode_lines(x for some in self._open.values() for x in some.values()))
            self._path = self._path or os.path.join(folder, self._prefix + name)
            os.replace(unnamed, self._path)
        except OSError:
            os.close(fd)
            os.unlink(unnamed)
            raise
        if self._fd is not None:
            os.close(self._fd)
        self._fd, self._size = fd, 0

    def left_by_the_dead(self) -> Iterator[tuple[Whose, list[Timed]]]:
        """A note is removed once all its records have been taken."""
        with contextlib.suppress(OSError):
            for found in list(os.scandir(audit_folder(b"open", self._environ))):
                ours = found.name.startswith(self._prefix)
                with contextlib.suppress(OSError):  # its daemon is alive, or another has seen to it
                    if ours or found.stat().st_mtime < time.time() - _KEPT_SECONDS:
                        yield from self._take_over(found.path, ours)

    def _take_over(self, path: bytes, ours: bool) -> Iterator[tuple[Whose, list[Timed]]]:
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
                return
            left: _Open = {}
            for line in file if ours else ():
                with contextlib.suppress(msgspec.DecodeError):
                    _apply(left, msgspec.json.decode(line, type=_Entry))
            for whose, entries in left.items():
                yield whose, [*_ends(entries, CRASHED), (time.time(), r.SandboxEnded(CRASHED))]
            os.unlink(path)

    def close(self) -> None:
        if self._fd is not None:
            if not self._open:
                with contextlib.suppress(OSError):
                    os.unlink(self._path)
            os.close(self._fd)
            self._fd = None
