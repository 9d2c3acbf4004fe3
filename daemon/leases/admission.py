"""All that stands between an intent and its lease: the rules, the sandbox's labels, a person's yes, and budgets."""

from typing import TYPE_CHECKING

from msgspec.structs import replace

from intentcage.daemon.caller import Waiting
from intentcage.daemon.leases.approvals import Approval
from intentcage.daemon.leases.lease import Admitted, Asking, By
from intentcage.policy import intents
from intentcage.policy.intents import Refusal, Rights
from intentcage.policy.oversight import Combination
from intentcage.protocol.oversight import Scope

if TYPE_CHECKING:
    from intentcage.daemon.sandbox.sandbox import Sandbox

MOST_REMEMBERED = 1024


def _in_words(combination: Combination) -> str:
    about = f" ({combination.about})" * bool(combination.about)
    return f"it would bring {' and '.join(sorted(combination.labels))} together{about}"


class Admission:
    """Each method raises Refusal."""

    def __init__(self, sandbox: "Sandbox") -> None:
        self._sandbox = sandbox
        self._remembered: dict[tuple[Rights, frozenset[str]], Approval] = {}

    def forget_answers(self) -> None:
        self._remembered.clear()

    def rights_for(self, asking: Asking, *, with_command: bool) -> Rights:
        intent, rules, places = asking.intent, self._sandbox.host.rules, self._sandbox.parts.site.places
        if asking.by is By.AGENT and intent.name not in rules.floor.agent_intents:
            allowed = ", ".join(sorted(rules.floor.agent_intents)) or "none"
            raise Refusal("sandbox.agent_intents", f"an agent may declare only these for itself: {allowed}")
        command = self._sandbox.commands.all.get(asking.command or "")
        if asking.by is By.AGENT and command and command.only_declared:
            raise Refusal("sandbox.agent_intents", "this command gets only what its controller declares")
        rights = intents.grant(
            rules, places, intent.name, intent.params or {}, intent.why or "", with_command=with_command
        )
        self._sandbox.parts.site.admit(rights)
        if asking.by is By.DENIAL and not rules.intents[intent.name].ask_on_denial:
            raise Refusal(rights.rule, "it is not asked for on a denial")
        if rights.handover and asking.descriptor is None:
            raise Refusal(rights.rule, "only the controller can hand over a descriptor")
        return rights

    def _questions(self, asking: Asking, rights: Rights, coming: frozenset[str] = frozenset()) -> dict[str, str]:
        """The rules that want a person's yes just now, each with its reason."""
        rules, found = self._sandbox.host.rules, {}
        for combination in rules.oversight.combinations:
            if combination.completed_by(self._sandbox.labels.kept | coming, rights.labels):
                if not combination.asks:
                    raise Refusal(combination.rule, _in_words(combination))
                found[combination.rule] = _in_words(combination)
        if asking.by is By.DENIAL:
            found[rights.rule] = "it would allow a call that is being held"
        elif (rule := rules.intents.get(rights.intent)) and rule.approval:
            found[rights.rule] = "its rule requires approval"
        return found

    def check(self, asking: Asking, *, with_command: bool) -> Admitted:
        """All but a person's yes."""
        rights = self.rights_for(asking, with_command=with_command)
        self._afford(asking, rights)
        self._questions(asking, rights)
        return Admitted(asking, rights, with_command, self._sandbox.host.rules.digest)

    async def approve(self, checked: Admitted, waiting: Waiting) -> Admitted:
        """It may wait for a person, so the caller holds no lock."""
        sandbox, asking, rights = self._sandbox, checked.asking, checked.rights
        if not (questions := self._questions(asking, rights)):
            return checked
        rule, reason = next(iter(questions)), "; ".join(questions.values())
        key = replace(rights, why="", ttl=0), frozenset(questions)
        if (reply := self._remembered.get(key)) is None:
            sandbox.require_running()
            with waiting():
                reply = await sandbox.host.desk.ask(sandbox, asking, rights, rule, reason)
            if reply is None:
                raise Refusal(rule, f"{reason}, and the controller hung up before anybody answered")
            # Equal rights do not make two descriptors the same file.
            if reply.scope is Scope.SANDBOX and not rights.handover and len(self._remembered) < MOST_REMEMBERED:
                self._remembered[key] = reply
        if not reply.allowed:
            raise Refusal(rule, f"{reason}, and the user {reply.uid} said no")
        return checked._replace(approved=frozenset(questions), request=reply.request)

    def confirm(self, admitted: Admitted) -> None:
        """The rules and the labels may have changed meanwhile. The lease must be live before the next await."""
        asking, rights = admitted.asking, admitted.rights
        reloaded = self._sandbox.host.rules.digest != admitted.digest
        if reloaded and self.rights_for(asking, with_command=admitted.with_command) != rights:
            raise Refusal(rights.rule, "its rule has just changed. Declare it again.")
        self.require_approved(admitted)
        self._afford(asking, rights)

    def require_approved(self, admitted: Admitted, coming: frozenset[str] = frozenset()) -> None:
        """`coming` are labels that the sandbox is about to keep."""
        for rule, reason in self._questions(admitted.asking, admitted.rights, coming).items():
            if rule not in admitted.approved:
                raise Refusal(rule, f"{reason}, and nobody has approved that")

    def _afford(self, asking: Asking, rights: Rights) -> None:
        sandbox = self._sandbox
        sandbox.budget.afford(rights.ttl if "ttl" in (asking.intent.params or {}) else 0, leases=1)
        if rights.limits.memory > sandbox.memory_limit:
            more = rights.limits.memory - sandbox.memory_limit
            if reason := sandbox.host.sandboxes.over_memory(sandbox.caller.uid, sandbox.host.rules, more):
                raise Refusal("quota.memory", reason)
