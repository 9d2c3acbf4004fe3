"""Follows a log as it grows: a file across its rotations, or the daemon's socket. None means: that is all for now."""

import contextlib
import io
import itertools
import os
import time
from collections.abc import Iterator

from intentcage.cli.log import reader
from intentcage.cli.log.entries import entries
from intentcage.cli.log.selection import Selection
from intentcage.cli.say import say
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.log.lines import LoggedRecord
from intentcage.protocol.log.words import counted

PAUSE_SECONDS = 0.1


def _whole_lines(file: io.BufferedReader, path: str) -> Iterator[bytes]:
    while (line := reader.next_line(file, path)).endswith(b"\n"):
        yield line
    file.seek(-len(line), os.SEEK_CUR)


def _succeeded(file: io.BufferedReader, path: str) -> bool:
    """Only a new file with something in it shows that the daemon has left the old one."""
    with contextlib.suppress(FileNotFoundError):
        status = os.stat(path)
        return status.st_size > 0 and not os.path.samestat(status, os.fstat(file.fileno()))
    return False


def _rounds(path: str) -> Iterator[Iterator[bytes]]:
    while True:
        with open(path, "rb") as file:
            if reader.is_compressed(file):
                raise IntentcageError(f"cannot follow {path}: it is compressed")
            over = False
            while not over:
                over = _succeeded(file, path)
                if os.fstat(file.fileno()).st_size < file.tell():
                    file.seek(0)
                yield _whole_lines(file, path)
                time.sleep(PAUSE_SECONDS)


def from_file(path: str) -> Iterator[LoggedRecord | None]:
    last = None
    following = False
    with reader.reading(path):
        for lines in _rounds(path):
            for entry in entries(reader.parsed(lines, path, known=last is not None)):
                if following and last is not None and entry.seq > last + 1:
                    say(f"missed {counted(entry.seq - last - 1, 'record')}: not in {path} when it was read")
                last = entry.seq
                yield entry
            following = True
            yield None


def from_socket(wanted: Selection) -> Iterator[LoggedRecord | None]:
    from intentcage.client import Client

    with Client.connect() as cage:
        batches = cage.follow()
        first = next(batches)  # now no sandbox can start unseen
        for sandbox in cage.sandboxes():
            wanted.introduce(sandbox.id, sandbox.name)
        say("following the daemon's socket, which has no past records")
        yield None
        for followed in itertools.chain([first], batches):
            if followed.dropped:
                say(f"missed {counted(followed.dropped, 'record')}: they came faster than they were read")
            yield from entries(followed.records)
            yield None
