"""Requests for approval, from when they are asked until a person answers or the time is up."""

import secrets
from typing import TYPE_CHECKING, NamedTuple

import trio
from msgspec.structs import replace

from intentcage.daemon.leases.lease import Asking, as_logged
from intentcage.policy.intents import Refusal, Rights
from intentcage.policy.oversight import Person
from intentcage.policy.units import format_duration
from intentcage.policy.usage import listed
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.log import records
from intentcage.protocol.oversight import Request, Scope

if TYPE_CHECKING:
    from intentcage.daemon.sandbox.sandbox import Sandbox

MOST_WAITING = 16  # for one sandbox


class Unanswered(Refusal):
    pass


class Approval(NamedTuple):
    request: str
    allowed: bool
    scope: Scope
    uid: int


class _Waiting:
    def __init__(self, sandbox: "Sandbox", request: Request) -> None:
        self.sandbox, self.request = sandbox, request
        self.patience = trio.CancelScope(deadline=trio.current_time() + request.seconds)
        self.reply: Approval | None = None
        self.silence = f"nobody answered within {format_duration(request.seconds)}"

    def admits(self, person: Person) -> bool:
        return self.sandbox.host.rules.oversight.approvals.admits(person, self.request.uid)


class ApprovalQueue:
    """One for the daemon. No command can reach it: it is served on the daemon's socket alone."""

    def __init__(self, *, reachable: bool) -> None:
        self.attended = reachable  # an embedded daemon has only its caller, who may never look
        self._waiting: dict[str, _Waiting] = {}
        self._changed = trio.Event()

    def wake(self) -> None:
        self._changed.set()
        self._changed = trio.Event()

    async def ask(self, sandbox: "Sandbox", asking: Asking, rights: Rights, rule: str, reason: str) -> Approval:
        """Raises Refusal unless somebody answers."""
        if not self.attended:
            raise Unanswered(
                rule,
                f"{reason}, and nobody is there to approve it. Run at a terminal, pass approve= to sandbox(), "
                "or use a daemon and `intentcage approvals`.",
            )
        if sum(each.sandbox is sandbox for each in self._waiting.values()) >= MOST_WAITING:
            raise Refusal(rule, f"{reason}, and a sandbox has at most {MOST_WAITING} requests waiting")
        request = Request(
            id=secrets.token_hex(4),
            sandbox=sandbox.id,
            uid=sandbox.caller.uid,
            workspace=sandbox.workspace,
            command=asking.command,
            intent=replace(asking.intent, why=rights.why),
            by=asking.by,
            rule=rule,
            reason=reason,
            rights=listed(rights),
            ttl=rights.ttl,
            max_ttl=rights.max_ttl,
            held=asking.held,
            seconds=sandbox.host.rules.oversight.approvals.timeout,
        )
        held = f"{asking.held.access} {records.text(asking.held.target)}" if asking.held else None
        sandbox.log.write(
            records.ApprovalAsked(*asking.logged(rule), request.id, reason, as_logged(request.rights), held)
        )
        waiting = self._waiting[request.id] = _Waiting(sandbox, request)
        self.wake()
        try:
            with waiting.patience:
                await trio.sleep_forever()
        finally:
            self._close(waiting)
        if waiting.reply is None:
            raise Unanswered(rule, f"{reason}, and {waiting.silence}")
        return waiting.reply

    def _close(self, waiting: _Waiting) -> None:
        if self._waiting.pop(waiting.request.id, None):
            request, reply = waiting.request, waiting.reply
            said = (reply.allowed, reply.scope, reply.uid) if reply else (False, Scope.ONCE, None)
            waiting.sandbox.log.write(records.ApprovalAnswered(request.id, request.intent.name, *said))
            waiting.patience.cancel()
            self.wake()

    def withdraw(self, sandbox: "Sandbox", command: str | None = None) -> None:
        for waiting in list(self._waiting.values()):
            if waiting.sandbox is sandbox and command in (None, waiting.request.command):
                waiting.silence = f"its {'command' if command else 'sandbox'} ended before anybody answered"
                self._close(waiting)
        if command is None:
            self.wake()

    async def requests(self, person: Person, sandbox: "Sandbox | None", known: list[str] | None) -> list[Request]:
        """Those that this person may answer or watch. With `known`, it waits until they are others than those."""
        self.attended = True
        while True:
            found = [
                replace(each.request, seconds=each.patience.deadline - trio.current_time(), may_answer=may)
                for each in self._waiting.values()
                if sandbox in (None, each.sandbox)
                and ((may := each.admits(person)) or person.is_operator or person.uid == each.request.uid)
            ]
            if known is None or {request.id for request in found} != set(known):
                return found
            if sandbox and sandbox.ending:
                raise IntentcageError(f"the sandbox has ended: {sandbox.ending}")
            await self._changed.wait()

    def answer(self, person: Person, id: str, allow: bool, scope: Scope) -> None:
        waiting = self._waiting.get(id)
        if waiting is None or waiting.patience.cancel_called:
            raise IntentcageError(f"there is no request {id[:40]!r}. It may have been answered, or its time is up.")
        if not waiting.admits(person):
            raise IntentcageError(f"the rules do not let you answer the request {id}. [approvals] says who may.")
        if allow:
            waiting.sandbox.require_running()  # a frozen one gets no lease, so the yes would be lost
        waiting.reply = Approval(id, allow, scope, person.uid)
        self._close(waiting)
