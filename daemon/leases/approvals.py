"""Gets a person's yes for one sandbox's intents, and keeps the answers that were given for more than once."""

import contextlib
import secrets
import shlex
from collections.abc import Collection, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from intentcage.daemon.caller import Waiting
from intentcage.daemon.leases.admission import Admission
from intentcage.daemon.leases.approval_queue import Approval, ApprovalQueue, Pending
from intentcage.daemon.leases.asking import Admitted, By, as_logged
from intentcage.daemon.life import Life
from intentcage.daemon.log.log import SandboxLog
from intentcage.daemon.remembered import RememberedAnswers
from intentcage.daemon.threads import in_own_thread
from intentcage.policy.intents import Refusal, Rights
from intentcage.policy.mandate import MANDATE, Allowed
from intentcage.policy.oversight import Approvals, Person
from intentcage.policy.usage import listed
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.log import records
from intentcage.protocol.messages import Intent
from intentcage.protocol.oversight import Request, Scope
from intentcage.protocol.people import group_name, user_name
from intentcage.protocol.words import format_intent

MOST_WAITING = 16
MOST_REMEMBERED = 1024


class NotApproved(Refusal):
    """`outcome` is what became of the request."""

    def __init__(self, rule: str, reason: str, outcome: str) -> None:
        super().__init__(rule, f"{reason}, and {outcome}")
        self.outcome = outcome


class Unanswered(NotApproved):
    pass


class NobodyIsAsked(Refusal):
    """A lease on use would need a person's yes. The call is denied as if there were no such leases."""


class Asker(NamedTuple):
    """Whose requests they are."""

    uid: int
    workspace: str
    task: str
    session: str | None = None


class SandboxApprovals:
    def __init__(
        self,
        queue: ApprovalQueue,
        lasting: RememberedAnswers,
        life: Life,
        log: SandboxLog,
        asker: Asker,
        admission: Admission,
    ) -> None:
        self._queue = queue
        self._lasting = lasting
        self._life = life
        self._log = log
        self._asker = asker
        self._admission = admission
        self._remembered: dict[tuple[Rights, frozenset[str]], Approval] = {}
        self._cleared: dict[str, str] = {}  # the combinations that the mandate's intents may complete, with the request
        life.on_end(self.withdraw)

    @property
    def _rules(self) -> Approvals:
        return self._admission.rules.oversight.approvals

    def _admits(self, person: Person) -> bool:
        return self._rules.admits(person, self._asker.uid)

    @property
    def somebody_listens(self) -> bool:
        told = self._queue.reachable and self._queue.tells(self._admission.rules)
        return told or self._queue.is_listening(self._life.id, self._admits)

    def _approvers(self) -> str:
        rules = self._rules
        operators = ["root"] + ([] if (gid := self._queue.operators) is None else [f"the group {group_name(gid)}"])
        named = [user_name(self._asker.uid)] * rules.caller + operators * rules.operators
        named += [user_name(uid) for uid in sorted(rules.uids - {self._asker.uid})]
        named += [f"the group {group_name(gid)}" for gid in sorted(rules.gids)]
        but = "" if rules.caller else f", but not {user_name(self._asker.uid)}, who made the sandbox"
        return ", ".join(dict.fromkeys(named)) + but if named else "nobody"

    def set_rules(self, admission: Admission) -> None:
        if admission.rules.oversight.approvals != self._rules:  # whoever gave them may have no say any more
            self._remembered.clear()
            self._cleared.clear()
        self._admission = admission

    def withdraw(self, command: str | None = None) -> None:
        self._queue.withdraw(self._life.id, command)

    def standing_answers(self) -> dict[str, Allowed]:
        """What was allowed for the workspace, by its request. It reads the disk."""
        uid, workspace, *_ = self._asker
        with contextlib.suppress(IntentcageError):
            return {
                answer.id: (answer.intent.name, answer.intent.params or {})
                for answer in self._lasting.of(uid)
                if answer.workspace == workspace and (answer.by_uid != uid or self._rules.caller)
            }
        return {}

    async def _allowed_for_workspace(self, checked: Admitted) -> str | None:
        """The request that was answered so."""

        def find() -> str | None:
            for request, allowed in self.standing_answers().items():
                if self._admission.is_within([allowed], checked.asking, checked.rights):
                    return request
            return None

        return await in_own_thread(find)

    async def obtain(self, checked: Admitted, kept: Collection[str], waiting: Waiting) -> Admitted:
        """With each yes that the rules want for it, in a sandbox that keeps these labels. Raises Refusal."""
        wanted = self._admission.questions(checked, kept)
        settled = {rule: self._cleared[rule] for rule in wanted if checked.in_mandate and rule in self._cleared}
        if MANDATE in wanted and (request := await self._allowed_for_workspace(checked)):
            settled[MANDATE] = request
        if questions := {rule: reason for rule, reason in wanted.items() if rule not in settled}:
            if checked.asking.by is By.USE:
                raise NobodyIsAsked(*next(iter(questions.items())))
            # One yes is to be enough for a step, so the person hears at once what else it leads to.
            besides = self._admission.with_the_mandate(checked.rights, kept) if MANDATE in questions else {}
            request = await self._yes(checked, questions, besides, waiting)
            self._cleared |= dict.fromkeys(besides, request)
        else:
            request = next(iter(settled.values()), None)
        return replace(checked, approved=frozenset(wanted), request=request)

    async def _yes(
        self, checked: Admitted, questions: Mapping[str, str], besides: Mapping[str, str], waiting: Waiting
    ) -> str:
        """`questions` has the rules that want it, each with its reason. Returns the request's id."""
        rule = next(iter(questions))
        reason = "; ".join(questions.values())
        key = replace(checked.rights, why="", ttl=0), frozenset(questions)
        reply = self._remembered.get(key)
        if reply is None:
            self._life.require_running()
            with waiting():
                reply = await self._ask(checked, questions, "; ".join([reason, *besides.values()]))
            if reply is None:
                raise Refusal(rule, f"{reason}, and the controller hung up before anybody answered")
            # Equal rights do not make two descriptors the same file.
            lasts = reply.scope is Scope.SANDBOX or (reply.scope is Scope.WORKSPACE and len(questions) > 1)
            if lasts and not checked.rights.handover and len(self._remembered) < MOST_REMEMBERED:
                self._remembered[key] = reply
        if not reply.allowed:
            raise NotApproved(rule, reason, f"{user_name(reply.uid)} said no")
        return reply.request

    async def _ask(self, checked: Admitted, questions: Mapping[str, str], reason: str) -> Approval:
        rule = next(iter(questions))
        if not self._queue.attended:
            raise _nobody_there(checked, questions)
        if len(self._queue.of_sandbox(self._life.id)) >= MOST_WAITING:
            raise Refusal(rule, f"{reason}, and a sandbox has at most {MOST_WAITING} requests waiting")
        asking = checked.asking
        request = Request(
            id=secrets.token_hex(4),
            sandbox=self._life.id,
            uid=self._asker.uid,
            workspace=self._asker.workspace,
            command=asking.command,
            intent=replace(asking.intent, why=checked.rights.why),
            by=asking.by,
            rule=rule,
            reason=reason,
            rights=listed(checked.rights),
            ttl=checked.rights.ttl,
            max_ttl=checked.rights.max_ttl,
            held=asking.held,
            seconds=self._rules.timeout,
            argv=list(asking.argv),
            task=self._asker.task,
            outside_mandate=MANDATE in questions,
            session=self._asker.session,
            approvers=self._approvers(),
        )
        held = asking.held_call
        argv = list(map(records.text, request.argv))
        self._log.write(
            records.ApprovalAsked(*asking.logged(rule), request.id, reason, as_logged(request.rights), held, argv)
        )

        def log_answer(reply: Approval | None) -> None:
            said = (reply.allowed, reply.scope, reply.uid) if reply else (False, Scope.ONCE, None)
            self._log.write(records.ApprovalAnswered(request.id, request.intent.name, *said))

        def remember(reply: Approval) -> None:
            if reply.scope is Scope.WORKSPACE:
                if not reply.allowed or not request.outside_mandate or checked.rights.handover:
                    raise IntentcageError("only a yes to an intent outside the mandate is remembered for a workspace")
                self._lasting.add(request.id, request.uid, request.workspace, _bare(asking.intent), reply.uid)

        pending = Pending(request, self._life, self._admits, log_answer, remember)
        if list(questions) == [MANDATE] and not self.somebody_listens:
            pending.give_up_unless_seen()
        self._queue.tell(self._admission.rules, request)
        await self._queue.wait(pending)
        if pending.reply is None:
            raise (_nobody_there(checked, questions) if pending.unseen else Unanswered(rule, reason, pending.silence))
        return pending.reply


def _bare(intent: Intent) -> Intent:
    params = {key: values for key, values in (intent.params or {}).items() if key not in ("why", "ttl")}
    return Intent(intent.name, params)


def _nobody_there(checked: Admitted, questions: Mapping[str, str]) -> Unanswered:
    remedy = "Run at a terminal, pass approve= to sandbox(), or use a daemon and `intentcage approvals`."
    if list(questions) == [MANDATE]:
        words = format_intent(_bare(checked.asking.intent))
        how = f"--mandate {shlex.quote(words)}, or mandate=[{words!r}]"
        remedy = f"Only the user can allow it, where the sandbox is made: {how}."
    reason = "; ".join(questions.values())
    return Unanswered(next(iter(questions)), reason, f"nobody is there to approve it. {remedy}")
