"""Signs the log's chain, with a key that lies in the state folder.

It signs only what this daemon has written itself, and each checkpoint names the one before. So a file that was
rewritten meanwhile does not become whole again by being signed.
"""

import contextlib
import os
from collections.abc import Callable, Mapping

import msgspec
import trio

from intentcage.daemon.log.file import LogFile
from intentcage.daemon.log.log import Log, warn
from intentcage.daemon.state import audit_folder, write_whole
from intentcage.protocol.log import signatures
from intentcage.protocol.log.chain import Head
from intentcage.protocol.log.records import Checkpoint

SECONDS = 10.0

_KEY_BYTES = 32


class Checkpoints:
    """Raises OSError or ValueError if there can be no key."""

    def __init__(self, log: Log, file: LogFile, environ: Mapping[str, str], tell: Callable[[Checkpoint], None]) -> None:
        self._log = log
        self._file = file
        self._tell = tell
        folder = audit_folder(b"signing", environ)
        if not os.path.exists(path := folder + b"/key"):
            write_whole(path, os.urandom(_KEY_BYTES), replacing=False)
        with open(path, "rb") as secret:
            self._secret = secret.read(_KEY_BYTES + 1)
        self.key = signatures.public_key(self._secret)
        self._kept = b"%s/%s.json" % (folder, file.identity.encode())
        self.latest: Checkpoint | None = None
        with contextlib.suppress(FileNotFoundError, msgspec.DecodeError), open(self._kept, "rb") as kept:
            self.latest = msgspec.json.decode(kept.read(), type=Checkpoint)
        self._seen: Head | None = None

    async def sign(self) -> None:
        """If anything was written since the last time."""
        await self._log.ready(None)
        if (head := self._file.own_head) is None or head == self._seen:
            return
        interrupted = self._file.interrupted[:]
        previous = self.latest.head if self.latest else None
        checkpoint = signatures.sign(
            self._secret, signatures.named(head), previous, list(map(signatures.named, interrupted))
        )
        if self._log.write(checkpoint, os.geteuid()) is None:
            del self._file.interrupted[: len(interrupted)]
            self._seen = self._file.own_head
        elif self.latest and self.latest.head == checkpoint.head:
            return
        self.latest = checkpoint
        self._tell(checkpoint)
        try:
            write_whole(self._kept, msgspec.json.encode(checkpoint))
        except OSError as problem:
            warn("cannot keep the latest checkpoint", cause=problem.strerror)

    async def run(self) -> None:
        while True:
            await trio.sleep(SECONDS)
            await self.sign()
