"""The daemon's requests for approval, from when they are asked until a person answers or the time is up."""

import collections
from collections.abc import Callable

import msgspec
import trio
from msgspec.structs import replace

from intentcage.daemon.life import Life
from intentcage.policy.oversight import Notice, Person
from intentcage.policy.rules import Rules
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.oversight import Answer, Request, Scope
from intentcage.protocol.units import format_duration

HEARING_SECONDS = 2.0  # for somebody to look at a request that does not wait for nobody
LISTENING_SECONDS = 60.0  # whoever has looked at the requests so lately will look again


class Approval(msgspec.Struct, frozen=True):
    request: str
    allowed: bool
    scope: Scope
    uid: int
    placeholders: bool = False


class Pending:
    """`admits` says whether a person may answer. `on_close` hears the answer, or None, before anyone else does.

    `on_answer` can turn an answer away, by raising IntentcageError.
    """

    def __init__(
        self,
        request: Request,
        life: Life,
        admits: Callable[[Person], bool],
        on_close: Callable[[Approval | None], None],
        on_answer: Callable[[Approval], None],
    ) -> None:
        self.request = request
        self.life = life
        self.admits = admits
        self.on_close = on_close
        self.on_answer = on_answer
        self.deadline = trio.current_time() + request.seconds
        self.patience = trio.CancelScope(deadline=self.deadline)
        self.reply: Approval | None = None
        self.silence = f"nobody answered within {format_duration(request.seconds)}"

    def give_up_unless_seen(self) -> None:
        self.patience.deadline = min(self.deadline, trio.current_time() + HEARING_SECONDS)

    @property
    def unseen(self) -> bool:
        return self.patience.deadline < self.deadline


class ApprovalQueue:
    """One for the daemon. No command can reach it: it is served on the daemon's socket alone."""

    def __init__(
        self, *, reachable: bool, operators: int | None = None, tell: Callable[[Rules, Request], None] = lambda *_: None
    ) -> None:
        self.reachable = reachable
        self.operators = operators
        self.tell = tell
        self.attended = reachable  # an embedded daemon has only its caller, who may never look
        self._pending: dict[str, Pending] = {}
        self._changed = trio.Event()
        self._looking = collections.Counter[Person]()
        self._looked: dict[Person, float] = {}
        self._watched: set[str] = set()  # the sandboxes whose own requests somebody has asked for

    @staticmethod
    def tells(rules: Rules) -> bool:
        return any(Notice.APPROVALS in each.on for each in rules.oversight.receivers)

    def is_listening(self, sandbox: str, admits: Callable[[Person], bool]) -> bool:
        lately = trio.current_time() - LISTENING_SECONDS
        self._looked = {person: time for person, time in self._looked.items() if time > lately}
        return sandbox in self._watched or any(map(admits, [*+self._looking, *self._looked]))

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

    def withdraw(self, sandbox: str, command: str | None, *, but_on_use: bool = False) -> None:
        for pending in self.of_sandbox(sandbox):
            if command in (None, pending.request.command) and not (but_on_use and pending.request.is_on_use):
                pending.silence = f"its {'command' if command else 'sandbox'} ended before anybody answered"
                self._close(pending)
        if command is None:
            self._watched.discard(sandbox)
            self._wake()

    async def requests(
        self, person: Person, sandbox: Life | None, known: list[str] | None, onlooker: bool = False
    ) -> list[Request]:
        """Those that this person may answer or watch. With `known`, it waits until they are others than those.

        An onlooker does not count as listening, and is not shown what waits only for somebody to look.
        """
        self.attended = True
        if sandbox and not sandbox.ending and not onlooker:
            self._watched.add(sandbox.id)
        listens_to_all = sandbox is None and not onlooker
        self._looking[person] += listens_to_all
        try:
            while True:
                found = [
                    self._shown(each, person)
                    for each in self._pending.values()
                    if _sees(person, sandbox, each) and not (onlooker and each.unseen)
                ]
                if known is None or {request.id for request in found} != set(known):
                    return found
                if sandbox and sandbox.ending:
                    raise sandbox.ended_error()
                await self._changed.wait()
        finally:
            if listens_to_all:
                self._looking -= collections.Counter([person])
                self._looked[person] = trio.current_time()

    @staticmethod
    def _shown(pending: Pending, person: Person) -> Request:
        if may_answer := pending.admits(person):
            pending.patience.deadline = pending.deadline
        return replace(pending.request, seconds=pending.deadline - trio.current_time(), may_answer=may_answer)

    def answer(self, person: Person, answer: Answer) -> None:
        id, allow, placeholders = answer.request, answer.allow, bool(answer.placeholders)
        pending = self._pending.get(id)
        if pending is None or pending.patience.cancel_called:
            raise IntentcageError(f"there is no request {id[:40]!r}. It may have been answered, or its time is up.")
        if not pending.admits(person):
            raise IntentcageError(
                f"the rules do not let you answer the request {id}. Who may: {pending.request.approvers}."
            )
        if placeholders and (allow or not pending.request.instead):
            raise IntentcageError("placeholders go with a no, where a program has opened a dotenv file")
        if allow or placeholders:
            pending.life.require_running()  # a frozen one gets no lease, so the yes would be lost
        scope = answer.scope or (Scope.SANDBOX if pending.request.is_on_use else Scope.ONCE)
        pending.on_answer(reply := Approval(id, allow, scope, person.uid, placeholders))
        pending.reply = reply
        self._close(pending)


def _sees(person: Person, sandbox: Life | None, pending: Pending) -> bool:
    concerned = pending.admits(person) or person.is_operator or person.uid == pending.request.uid
    return concerned and sandbox in (None, pending.life)
