"""Gets a person's yes for one sandbox's intents, and remembers the answers that were given for its whole life."""

import secrets
from collections.abc import Mapping

from msgspec.structs import replace

from intentcage.daemon.caller import Waiting
from intentcage.daemon.leases.approval_queue import Approval, ApprovalQueue, Pending
from intentcage.daemon.leases.asking import Admitted, as_logged
from intentcage.daemon.life import Life
from intentcage.daemon.log.log import SandboxLog
from intentcage.policy.intents import Refusal, Rights
from intentcage.policy.oversight import Approvals
from intentcage.policy.usage import listed
from intentcage.protocol.log import records
from intentcage.protocol.oversight import Request, Scope

MOST_WAITING = 16
MOST_REMEMBERED = 1024


class Unanswered(Refusal):
    pass


class SandboxApprovals:
    def __init__(
        self, queue: ApprovalQueue, life: Life, log: SandboxLog, uid: int, workspace: str, rules: Approvals
    ) -> None:
        self._queue = queue
        self._life = life
        self._log = log
        self._uid = uid
        self._workspace = workspace
        self._rules = rules
        self._remembered: dict[tuple[Rights, frozenset[str]], Approval] = {}
        life.on_end(self.withdraw)

    def set_rules(self, rules: Approvals) -> None:
        if rules != self._rules:
            self._remembered.clear()  # whoever gave them may have no say any more
        self._rules = rules

    def withdraw(self, command: str | None = None) -> None:
        self._queue.withdraw(self._life.id, command)

    async def obtain(self, checked: Admitted, questions: Mapping[str, str], waiting: Waiting) -> Admitted:
        """`questions` has the rules that want a yes, each with its reason. Raises Refusal without one."""
        rule = next(iter(questions))
        reason = "; ".join(questions.values())
        key = replace(checked.rights, why="", ttl=0), frozenset(questions)
        reply = self._remembered.get(key)
        if reply is None:
            self._life.require_running()
            with waiting():
                reply = await self._ask(checked, rule, reason)
            if reply is None:
                raise Refusal(rule, f"{reason}, and the controller hung up before anybody answered")
            # Equal rights do not make two descriptors the same file.
            if reply.scope is Scope.SANDBOX and not checked.rights.handover and len(self._remembered) < MOST_REMEMBERED:
                self._remembered[key] = reply
        if not reply.allowed:
            raise Refusal(rule, f"{reason}, and the user {reply.uid} said no")
        return replace(checked, approved=frozenset(questions), request=reply.request)

    async def _ask(self, checked: Admitted, rule: str, reason: str) -> Approval:
        if not self._queue.attended:
            raise Unanswered(
                rule,
                f"{reason}, and nobody is there to approve it. Run at a terminal, pass approve= to sandbox(), "
                "or use a daemon and `intentcage approvals`.",
            )
        if len(self._queue.of_sandbox(self._life.id)) >= MOST_WAITING:
            raise Refusal(rule, f"{reason}, and a sandbox has at most {MOST_WAITING} requests waiting")
        asking = checked.asking
        request = Request(
            id=secrets.token_hex(4),
            sandbox=self._life.id,
            uid=self._uid,
            workspace=self._workspace,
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
        )
        held = f"{asking.held.access} {records.text(asking.held.target)}" if asking.held else None
        self._log.write(
            records.ApprovalAsked(*asking.logged(rule), request.id, reason, as_logged(request.rights), held)
        )

        def log_answer(reply: Approval | None) -> None:
            said = (reply.allowed, reply.scope, reply.uid) if reply else (False, Scope.ONCE, None)
            self._log.write(records.ApprovalAnswered(request.id, request.intent.name, *said))

        pending = Pending(request, self._life, lambda person: self._rules.admits(person, self._uid), log_answer)
        await self._queue.wait(pending)
        if pending.reply is None:
            raise Unanswered(rule, f"{reason}, and {pending.silence}")
        return pending.reply
