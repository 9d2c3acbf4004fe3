"""Shows the agent's own process the folders that the user has allowed for this workspace, as its commands get them."""

import contextlib
import threading
import time

from intentcage.client import Client, Command, Intent, IntentcageError, Lease, Sandbox

_SHOWING = "read", "edit-outside"
_EARLY_SECONDS = 60


class NextDoor:
    """A file tool looks for its file before any hook runs, so they stay in sight. A write still needs its own lease."""

    def __init__(self, cage: Client, box: Sandbox, agent: Command, mandate: list[Intent]) -> None:
        self._cage = cage
        self._box = box
        self._agent = agent
        self._mandate = mandate
        self._lock = threading.Lock()
        self._held: dict[str, tuple[Lease | None, float]] = {}  # by path, with the time to ask again

    def bring_up_to_date(self) -> None:
        with self._lock, contextlib.suppress(IntentcageError):
            answers = (each for each in self._cage.remembered() if each.workspace == self._box.workspace)
            allowed = *self._mandate, *(Intent.of(each.intent) for each in answers if each.allowed)
            paths = {path for each in allowed if each.name in _SHOWING for path in each.params.get("paths", ())}
            for path, (lease, until) in list(self._held.items()):
                if path not in paths or time.monotonic() > until:
                    del self._held[path]
                    if lease:
                        lease.revoke()
            for path in paths - self._held.keys():
                self._held[path] = None, time.monotonic() + _EARLY_SECONDS
                with contextlib.suppress(IntentcageError):
                    longest = max(
                        (each.max_ttl for each in self._cage.rules().intents if each.name == "read"), default=1
                    )
                    intent = Intent("read", paths=path, ttl=longest, why="for the agent's file tools")
                    lease = self._box.declare(intent, self._agent)
                    self._held[path] = lease, time.monotonic() + lease.ttl - _EARLY_SECONDS
