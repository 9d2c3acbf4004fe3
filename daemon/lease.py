"""What the daemon knows of one intent and of the lease that it became."""

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

import trio

from intentcage.daemon import records
from intentcage.daemon.attached import Attached
from intentcage.daemon.handover import Handed
from intentcage.daemon.records import text
from intentcage.kernel import clock
from intentcage.policy.intents import Rights
from intentcage.policy.places import Places
from intentcage.policy.rules import Limits
from intentcage.protocol import messages
from intentcage.protocol.errors import IntentcageError

_LOGGED_TEXT = 16384
_LOGGED_PARAMETERS = 64


class Asking(NamedTuple):
    intent: messages.Intent
    command: str | None
    descriptor: int | None = None
    by: str = "controller"

    @classmethod
    def of(cls, intent: messages.Intent, fds: Iterator[int], command: str | None) -> "Asking":
        if "fd" not in (intent.params or {}):
            return cls(intent, command)
        if (fd := next(fds, None)) is None:
            raise IntentcageError("an intent has the parameter fd, but no descriptor came with the call")
        return cls(intent, command, fd)

    def logged(self, rule: str) -> tuple[str, dict[str, list[str]], str, str, str | None, str]:
        """The fields of `records.Asked`."""
        asked = list((self.intent.params or {}).items())[:_LOGGED_PARAMETERS]
        params = {text(key[:_LOGGED_TEXT]): [text(value[:_LOGGED_TEXT]) for value in values] for key, values in asked}
        name, why = self.intent.name[:_LOGGED_TEXT], (self.intent.why or "")[:_LOGGED_TEXT]
        return text(name), params, text(why), self.by, self.command, rule


class Lease:
    def __init__(self, id: str, asking: Asking, rights: Rights, places: Places) -> None:
        self.id, self.asking, self.rights, self.command = id, asking, rights, asking.command
        self.why = text(rights.why)
        self.held = contextlib.ExitStack()
        self.timer = clock.timer()
        self.held.callback(os.close, self.timer)
        self.granted_at = self.deadline = 0.0
        self.attached: list[Attached] = []
        self.handed: Handed | None = None
        self.outside = {p.prefix for p in rights.read + rights.write if places.tree_of(p.prefix) is None}
        self.published: dict[str, int] = {}
        self.neighbours: set[bytes] = set()
        self.watching = trio.CancelScope()
        self.in_place = trio.Event()  # no copy of what it gives is still on its way to the broker or a command
        self.stopped = False
        self.over = trio.Event()

    @property
    def has_effects(self) -> bool:
        return bool(self.outside) or self.rights.fresh_home or self.rights.limits != Limits()

    def covers(self, command: str) -> bool:
        return self.command in (None, command)

    def run_until(self, deadline: float) -> None:
        self.deadline = deadline
        clock.set_timer(self.timer, deadline)

    def message(self) -> messages.Lease:
        path = os.fsdecode(self.handed.path) if self.handed else None
        return messages.Lease(self.id, self.rights.intent, max(0, self.deadline - clock.now()), path, self.published)

    def granted(self) -> records.IntentGranted:
        rights = self.rights
        listed = {
            "read": rights.read,
            "write": rights.write,
            "exec": rights.exec,
            "connect": [*rights.reach.hosts, *(f"unix:{os.fsdecode(path)}" for path in rights.reach.sockets)],
            "publish": [f"{outer}:{inner}" for inner, outer in self.published.items()],
            "calls": sorted(rights.calls),
            "capabilities": sorted(rights.capabilities),
            "descriptor": sorted(self.handed.directions) if self.handed else (),
            **{name: [value] for name in rights.limits.__struct_fields__ if (value := getattr(rights.limits, name))},
        }
        shown = {name: [text(str(each)) for each in some] for name, some in listed.items() if some}
        return records.IntentGranted(*self.asking.logged(rights.rule), self.id, rights.ttl, shown)
