"""Gets a person's yes for one sandbox's intents, and keeps the answers that were given for more than once."""

import contextlib
import secrets
import shlex
import time
from collections.abc import Collection, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from intentcage.daemon.caller import Waiting
from intentcage.daemon.leases.admission import Admission
from intentcage.daemon.leases.approval_queue import Approval, ApprovalQueue, Pending
from intentcage.daemon.leases.asking import Admitted, By, as_logged
from intentcage.daemon.life import Life
from intentcage.daemon.log.log import SandboxLog
from intentcage.daemon.stores.remembered import RememberedAnswers
from intentcage.daemon.threads import in_own_thread
from intentcage.policy.intents import Refusal, Rights
from intentcage.policy.mandate import MANDATE, Allowed
from intentcage.policy.oversight import Approvals, Person
from intentcage.policy.usage import listed
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.log import records
from intentcage.protocol.messages import Intent
from intentcage.protocol.oversight import RememberedAnswer, Request, Scope
from intentcage.protocol.people import group_name, user_name
from intentcage.protocol.words import format_intent

MOST_WAITING = 16
MOST_REMEMBERED = 1024
MOST_PLACEHOLDERS = 32  # intents that hold for one sandbox

_NO_ANSWER = False, Scope.ONCE, None, False
_INSTALLS = (
    "a yes also lets the sandbox install from the caller's indexes and publish ports, with the secret in it, "
    "and reach those of the host's ports that are allowed"
)


class NotApproved(Refusal):
    """`outcome` is what became of the request."""

    def __init__(self, rule: str, reason: str, outcome: str) -> None:
        super().__init__(rule, f"{reason}, and {outcome}")
        self.outcome = outcome


class Unanswered(NotApproved):
    pass


class NotOnUse(Refusal):
    """A lease on use lacks a person's yes. The call is denied as if there were no such leases."""


class Declined(NotOnUse):
    """`told` is for the denial. `instead` is what the person has chosen, and `now` whether they were just asked."""

    def __init__(self, rule: str, told: str, *, instead: Intent | None = None, now: bool = False) -> None:
        super().__init__(rule, told)
        self.told = told
        self.instead = instead
        self.now = now


def as_allowed(intent: Intent) -> Allowed:
    return intent.name, intent.params or {}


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
        self._installs: dict[str, str] = {}  # and those that an install or a published port may
        self._was_unseen = False  # a question on use has waited for nobody
        self.placeholders: dict[str, Intent] = {}  # they hold for later commands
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
            self._installs.clear()
        self._admission = admission

    def withdraw(self, command: str | None = None, *, but_on_use: bool = False) -> None:
        self._queue.withdraw(self._life.id, command, but_on_use=but_on_use)

    def keep_placeholders(self, intent: Intent) -> None:
        self.drop_placeholders(intent)
        self.placeholders[format_intent(bare(intent))] = bare(intent)
        if len(self.placeholders) > MOST_PLACEHOLDERS:
            del self.placeholders[next(iter(self.placeholders))]

    def drop_placeholders(self, intent: Intent) -> None:
        self.placeholders.pop(format_intent(bare(intent)), None)

    def standing_answers(self) -> list[RememberedAnswer]:
        """Those for the workspace, the oldest first. It reads the disk."""
        uid, workspace, *_ = self._asker
        with contextlib.suppress(IntentcageError):
            here = [answer for answer in self._lasting.of(uid) if answer.workspace == workspace]
            return [answer for answer in here if answer.by_uid != uid or self._rules.caller]
        return []

    async def _answer_for_workspace(self, checked: Admitted, *, allowed: bool) -> RememberedAnswer | None:
        def find() -> RememberedAnswer | None:
            for answer in reversed(self.standing_answers()):
                if answer.allowed is allowed:
                    if self._admission.is_within([as_allowed(answer.intent)], checked.asking, checked.rights):
                        return answer
            return None

        return await in_own_thread(find)

    async def covering(self, rights: Rights) -> dict[str, str]:
        """The combinations that a yes to a secret lets these rights complete, each with that request."""
        if not self._admission.installs_or_serves(rights):
            return {}
        asks = self._admission.rules.asks_on_use
        standing = [answer for answer in await in_own_thread(self.standing_answers) if asks(answer.intent.name)]
        return {rule: answer.id for answer in standing for rule in answer.covers} | self._installs

    async def obtain(self, checked: Admitted, kept: Collection[str], waiting: Waiting) -> Admitted:
        """With each yes that the rules want for it, in a sandbox that keeps these labels. Raises Refusal."""
        wanted = self._admission.questions(checked, kept)
        covered = await self.covering(checked.rights)
        cleared = self._cleared | covered if checked.in_mandate else covered
        settled = {rule: cleared[rule] for rule in wanted if rule in cleared}
        if MANDATE in wanted and (answer := await self._answer_for_workspace(checked, allowed=True)):
            settled[MANDATE] = answer.id
        request = next(iter(settled.values()), None)
        if questions := {rule: reason for rule, reason in wanted.items() if rule not in settled}:
            if checked.asking.by is By.USE and not (checked.asking.for_file and checked.asking.may_ask):
                await self._require_a_question(checked, questions)
            # One yes is to be enough for a step, so the person hears at once what else it leads to.
            besides = self._admission.with_the_mandate(checked.rights, kept) if MANDATE in questions else {}
            installs = self._installs_after(checked)
            request = await self._yes(checked, questions, [*besides.values(), *[_INSTALLS] * bool(installs)], waiting)
            self._cleared |= dict.fromkeys(besides, request)
            self._installs |= dict.fromkeys(installs, request)
        return replace(checked, approved=frozenset((*wanted, *covered)), request=request)

    def _installs_after(self, checked: Admitted) -> list[str]:
        return (
            self._admission.with_installs(checked.rights)
            if checked.asking.by is By.USE and not checked.asking.for_file
            else []
        )

    async def _require_a_question(self, checked: Admitted, questions: Mapping[str, str]) -> None:
        """Raises NotOnUse, unless a person may be asked about this lease on use, or has answered for the sandbox."""
        rights = checked.rights
        rule, reason = next(iter(questions.items()))
        if not self._admission.rules.asks_on_use(rights.intent) or questions.keys().isdisjoint((MANDATE, rights.rule)):
            raise NotOnUse(rule, reason)
        if _key(checked, questions) in self._remembered:
            return
        if answer := await self._answer_for_workspace(checked, allowed=False):
            way_back = f"to be asked again: intentcage approvals forget {answer.id}"
            told = f"{user_name(answer.by_uid)} has said no for this workspace ({way_back})"
            raise Declined(rule, f"For programs, {told}", instead=answer.instead)
        if not checked.asking.may_ask or not self._queue.attended or (self._was_unseen and not self.somebody_listens):
            raise NotOnUse(rule, reason)

    async def _yes(self, checked: Admitted, questions: Mapping[str, str], besides: list[str], waiting: Waiting) -> str:
        """`questions` has the rules that want it, each with its reason. Returns the request's id."""
        rule = next(iter(questions))
        reason = "; ".join(questions.values())
        key = _key(checked, questions)
        reply = earlier = self._remembered.get(key)
        if reply is None:
            self._life.require_running()
            with waiting():
                reply = await self._ask(checked, questions, "; ".join([reason, *besides]))
            if reply is None:
                raise Refusal(rule, f"{reason}, and the controller hung up before anybody answered")
            # Equal rights do not make two descriptors the same file.
            settles_all = len(questions) == 1 or not reply.allowed
            lasts = reply.scope is Scope.SANDBOX or (reply.scope is Scope.WORKSPACE and not settles_all)
            if lasts and not checked.rights.handover and len(self._remembered) < MOST_REMEMBERED:
                self._remembered[key] = reply
            if reply.placeholders and reply.scope is Scope.SANDBOX and checked.asking.instead:
                self.keep_placeholders(checked.asking.instead)
        if reply.allowed:
            return reply.request
        outcome = f"{user_name(reply.uid)} said no"
        if checked.asking.by is By.USE and not checked.asking.for_file:
            instead = checked.asking.instead if reply.placeholders else None
            raise Declined(rule, f"It waited for approval, and {outcome}", instead=instead, now=earlier is None)
        raise NotApproved(rule, reason, outcome)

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
            instead=asking.instead,
        )
        held = asking.held_call
        argv = list(map(records.text, request.argv))
        self._log.write(
            records.ApprovalAsked(*asking.logged(rule), request.id, reason, as_logged(request.rights), held, argv)
        )

        def log_answer(reply: Approval | None) -> None:
            said = (reply.allowed, reply.scope, reply.uid, reply.placeholders) if reply else _NO_ANSWER
            self._log.write(records.ApprovalAnswered(request.id, request.intent.name, *said))

        def remember(reply: Approval) -> None:
            if reply.scope is Scope.WORKSPACE:
                if not (request.outside_mandate if reply.allowed else request.is_on_use) or checked.rights.handover:
                    raise IntentcageError(
                        "only a yes to an intent outside the mandate is remembered for a workspace, "
                        "or a no to a program that has opened a secret"
                    )
                answer = RememberedAnswer(
                    request.id,
                    request.uid,
                    request.workspace,
                    bare(asking.intent),
                    reply.uid,
                    time.time(),
                    reply.allowed,
                    instead=asking.instead if reply.placeholders else None,
                    covers=self._installs_after(checked) if reply.allowed else [],
                )
                self._lasting.add(answer)

        pending = Pending(request, self._life, self._admits, log_answer, remember)
        if (list(questions) == [MANDATE] or request.is_on_use) and not self.somebody_listens:
            pending.give_up_unless_seen()
        self._queue.tell(self._admission.rules, request)
        await self._queue.wait(pending)
        if pending.reply is None and request.is_on_use:
            self._was_unseen |= pending.unseen
            raise Declined(rule, "" if pending.unseen else f"It waited for approval, and {pending.silence}", now=True)
        if pending.reply is None:
            raise (_nobody_there(checked, questions) if pending.unseen else Unanswered(rule, reason, pending.silence))
        return pending.reply


def _key(checked: Admitted, questions: Mapping[str, str]) -> tuple[Rights, frozenset[str]]:
    return replace(checked.rights, why="", ttl=0), frozenset(questions)


def bare(intent: Intent) -> Intent:
    params = {key: values for key, values in (intent.params or {}).items() if key not in ("why", "ttl")}
    return Intent(intent.name, params)


def _nobody_there(checked: Admitted, questions: Mapping[str, str]) -> Unanswered:
    remedy = "Run at a terminal, pass approve= to sandbox(), or use a daemon and `intentcage approvals`."
    if list(questions) == [MANDATE]:
        words = format_intent(bare(checked.asking.intent))
        how = f"--mandate {shlex.quote(words)}, or mandate=[{words!r}]"
        remedy = f"Only the user can allow it, where the sandbox is made: {how}."
    reason = "; ".join(questions.values())
    return Unanswered(next(iter(questions)), reason, f"nobody is there to approve it. {remedy}")
