"""Finds the log that is meant where no file is named: the running daemon's, or that of the caller's embedded ones."""

import glob
import os
import re
from typing import NamedTuple

from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.oversight import DaemonLog

DEFAULT_LOG = "/var/log/intentcage/decisions.jsonl"

_ROTATED = re.compile(r"[.-][\d-]+(?:\.gz)?")


class Found(NamedTuple):
    path: str | None  # None: it is on another machine, or no file
    daemon: DaemonLog | None = None
    is_embedded: bool = False

    @property
    def is_readable(self) -> bool:
        return self.path is not None and os.access(self.path, os.R_OK)

    def files(self, since: float | None) -> list[str]:
        """With `since`, also the rotated ones that may have records from then on."""
        if self.path is None or not self.is_readable:
            which = f"{self.path} is missing, or not yours to read" if self.path else "the daemon's log is no file here"
            raise IntentcageError(
                f"{which}. Name a FILE, such as one from `run --log`, or use -f to follow the daemon's socket."
            )
        if since is None:
            return [*filter(os.path.exists, [f"{self.path}.1"] * self.is_embedded), self.path]
        beside = [x for x in glob.glob(f"{glob.escape(self.path)}?*") if _ROTATED.fullmatch(x[len(self.path) :])]
        return [*(each for each in beside if os.path.getmtime(each) >= since), self.path]


def find(*, sign: bool = False) -> Found:
    from intentcage.client import Client
    from intentcage.client.core import is_set_up
    from intentcage.daemon.state import embedded_log

    if not is_set_up():
        embedded = embedded_log(os.environ)
        return Found(embedded, is_embedded=True) if os.path.isfile(embedded) else Found(DEFAULT_LOG)
    named = os.environ.get("INTENTCAGE_SOCKET", "")
    try:
        with Client.connect() as cage:
            told = cage.log(sign=sign)
    except IntentcageError as problem:
        if named:  # it may belong to another daemon than the default file does
            raise IntentcageError(f"{str(problem).rstrip('.')}. To read its log anyway, name the FILE.") from None
        return Found(DEFAULT_LOG)
    return Found(None if named.startswith("ssh://") else told.path, told)
