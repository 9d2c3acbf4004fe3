"""Runs a sandbox's errands: the user's own ssh, signing and logins, in the user's own session."""

import contextlib
import os
import re
import socket
import threading
from collections.abc import Mapping, Sequence

from intentcage.client.wire import Connection, Steps, drive
from intentcage.protocol.errands import Errand, OfferErrands, TakeErrand
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.messages import LARGEST_HOME_FILE, MOST_LOGINS, Nothing

MOST_AT_ONCE = 16


class ErrandRunner:
    """Each errand has a thread. `folders` are those that the sandbox can write, beginning with the workspace."""

    def __init__(self, connection: Connection, sandbox: str, folders: Sequence[str]) -> None:
        self._connection = connection
        self._sandbox = sandbox
        self._folders = folders
        self._room = threading.Semaphore(MOST_AT_ONCE)

    def start(self) -> Steps[None]:
        yield from self._connection.call(OfferErrands(self._sandbox), Nothing)
        threading.Thread(target=self._take, daemon=True).start()

    def _take(self) -> None:
        with contextlib.closing(self._connection), contextlib.suppress(IntentcageError):  # the sandbox has ended
            while self._room.acquire():
                errand, (fd,) = drive(self._connection.call(TakeErrand(self._sandbox), Errand))
                threading.Thread(target=self._run, args=(errand, socket.socket(fileno=fd)), daemon=True).start()

    def _run(self, errand: Errand, stream: socket.socket) -> None:
        from intentcage.client.errands.keys import UsersTools  # few sandboxes need it

        try:
            with stream, contextlib.suppress(OSError):  # the command has hung up, or its lease has ended
                stream.setblocking(True)
                UsersTools(os.environ, self._folders).run(errand, stream)
        finally:
            self._room.release()

    def stop(self) -> None:
        self._connection.hang_up()


def hosts_of_gh(environ: Mapping[str, str]) -> list[str]:
    """Those for which gh has a login. Any other remote's host must not get the token that a variable holds."""
    folder = environ.get("GH_CONFIG_DIR") or os.path.join(
        environ.get("XDG_CONFIG_HOME") or os.path.join(environ.get("HOME", ""), ".config"), "gh"
    )
    found = [environ.get("GH_HOST", ""), "github.com" if environ.get("GH_TOKEN") or environ.get("GITHUB_TOKEN") else ""]
    with contextlib.suppress(OSError), open(f"{folder}/hosts.yml", encoding="utf-8-sig", errors="replace") as file:
        found += re.findall(r"""(?m)^["']?([\w.-]+)["']?:""", file.read(LARGEST_HOME_FILE))
    return list(dict.fromkeys(each.lower() for each in found if each))[:MOST_LOGINS]
