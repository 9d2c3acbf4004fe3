"""Puts a sandbox's requests for approval to a callback."""

import contextlib
import threading
from collections.abc import Callable
from typing import Literal

from intentcage.client.wire import Connection, Steps, drive
from intentcage.protocol import oversight as o
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.messages import Nothing

Choice = bool | Literal["once", "sandbox", "workspace", "placeholders", "workspace-placeholders", "workspace-no"] | None
"""True or "once" allows this request, and "sandbox" or "workspace" its like too. None leaves it to others.

All else is a no. Where a program has opened a secret, True, False and "placeholders" hold for the sandbox.
"""


def scope(for_sandbox: bool, for_workspace: bool, once: bool = False) -> o.Scope | None:
    return o.Scope.WORKSPACE if for_workspace else o.Scope.SANDBOX if for_sandbox else o.Scope.ONCE if once else None


def answer(request: o.Request, choice: Choice) -> o.Answer:
    allow = choice is True or choice in ("once", "sandbox", "workspace")
    if allow:
        here = choice == "workspace" and request.outside_mandate
        return o.Answer(request.id, True, scope(choice in ("sandbox", "workspace"), here, choice == "once"))
    here = request.is_on_use and choice in ("workspace-placeholders", "workspace-no")
    placeholders = request.instead is not None and choice in ("placeholders", "workspace-placeholders")
    return o.Answer(request.id, False, scope(False, here), placeholders or None)


class Onlooker:
    """A callback that only tells of requests. It is nobody to ask, so no request waits for its sake."""

    def __init__(self, tell: Callable[[o.Request], None]) -> None:
        self._tell = tell

    def __call__(self, request: o.Request) -> None:
        self._tell(request)


class Approver:
    """The callback runs in a thread of its own, for one request at a time."""

    def __init__(self, connection: Connection, sandbox: str, approve: Callable[[o.Request], Choice]) -> None:
        self._connection = connection
        self._sandbox = sandbox
        self._approve = approve

    def _listing(self, known: list[str] | None) -> o.ListRequests:
        return o.ListRequests(self._sandbox, known, onlooker=isinstance(self._approve, Onlooker))

    def start(self) -> Steps[None]:
        yield from self._connection.call(self._listing(None), o.Requests)  # now the daemon knows of us
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self) -> None:
        seen: list[str] = []
        with contextlib.closing(self._connection), contextlib.suppress(IntentcageError):  # the sandbox has ended
            while True:
                waiting = drive(self._connection.call(self._listing(seen), o.Requests))[0].requests
                seen = [request.id for request in waiting if request.id in seen]
                if request := next((request for request in waiting if request.id not in seen), None):
                    seen.append(request.id)
                    self._put(request)

    def _put(self, request: o.Request) -> None:
        try:
            choice = self._approve(request)
        except Exception:
            import logging

            logging.getLogger("intentcage").exception("the callback for approvals failed, which is a no")
            choice = False
        if choice is not None:
            with contextlib.suppress(IntentcageError):  # another has answered, or it is not ours to answer
                drive(self._connection.call(answer(request, choice), Nothing))

    def stop(self) -> None:
        self._connection.hang_up()
