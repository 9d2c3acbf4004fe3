"""The daemon's requests for approval, from when they are asked until a person answers or the time is up."""

from collections.abc import Callable

import msgspec
import trio
from msgspec.structs import replace

from intentcage.daemon.life import Life
from intentcage.policy.oversight import Person
from intentcage.policy.units import format_duration
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.oversight import Request, Scope


class Approval(msgspec.Struct, frozen=True):
    request: str
    allowed: bool
    scope: Scope
    uid: int


class Pending:
    """`admits` says whether a person may answer. `on_close` hears the answer, or None, before anyone else does."""

    def __init__(
        self,
        request: Request,
        life: Life,
        admits: Callable[[Person], bool],
        on_close: Callable[[Approval | None], None],
    ) -> None:
        self.request = request
        self.life = life
        self.admits = admits
        self.on_close = on_close
        self.patience = trio.CancelScope(deadline=trio.current_time() + request.seconds)
        self.reply: Approval | None = None
        self.silence = f"nobody answered within {format_duration(request.seconds)}"


class ApprovalQueue:
    """One for the daemon. No command can reach it: it is served on the daemon's socket alone."""

    def __init__(self, *, reachable: bool) -> None:
        self.attended = reachable  # an embedded daemon has only its caller, who may never look
        self._pending: dict[str, Pending] = {}
        self._changed = trio.Event()

    def _wake(self) -> None:
        self._changed.set()
        self._changed = trio.Event()

    def of_sandbox(self, id: str) -> list[Pending]:
        return [pending for pending in self._pending.values() if pending.request.sandbox == id]

    async def wait(self, pending: Pending) -> None:
        """Until it is answered or withdrawn, or its time is up."""
        self._pending[pending.request.id] = pending
        self._wake()
        try:
            with pending.patience:
                await trio.sleep_forever()
        finally:
            self._close(pending)

    def _close(self, pending: Pending) -> None:
        if self._pending.pop(pending.request.id, None):
            pending.on_close(pending.reply)
            pending.patience.cancel()
            self._wake()

    def withdraw(self, sandbox: str, command: str | None) -> None:
        for pending in self.of_sandbox(sandbox):
            if command in (None, pending.request.command):
                pending.silence = f"its {'command' if command else 'sandbox'} ended before anybody answered"
                self._close(pending)
        if command is None:
            self._wake()

    async def requests(self, person: Person, sandbox: Life | None, known: list[str] | None) -> list[Request]:
        """Those that this person may answer or watch. With `known`, it waits until they are others than those."""
        self.attended = True
        while True:
            found = [
                replace(
                    each.request, seconds=each.patience.deadline - trio.current_time(), may_answer=each.admits(person)
                )
                for each in self._pending.values()
                if sandbox in (None, each.life)
                and (each.admits(person) or person.is_operator or person.uid == each.request.uid)
            ]
            if known is None or {request.id for request in found} != set(known):
                return found
            if sandbox and sandbox.ending:
                raise sandbox.ended_error()
            await self._changed.wait()

    def answer(self, person: Person, id: str, allow: bool, scope: Scope) -> None:
        pending = self._pending.get(id)
        if pending is None or pending.patience.cancel_called:
            raise IntentcageError(f"there is no request {id[:40]!r}. It may have been answered, or its time is up.")
        if not pending.admits(person):
            raise IntentcageError(f"the rules do not let you answer the request {id}. [approvals] says who may.")
        if allow:
            pending.life.require_running()  # a frozen one gets no lease, so the yes would be lost
        pending.reply = Approval(id, allow, scope, person.uid)
        self._close(pending)
