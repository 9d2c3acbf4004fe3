"""Whether the rules let an intent become a lease, and which of them want a person's yes first. It is pure."""

from collections.abc import Collection

import msgspec

from intentcage.daemon.leases.asking import Admitted, Asking, By
from intentcage.policy import intents
from intentcage.policy.intents import Refusal, Rights
from intentcage.policy.oversight import Combination
from intentcage.policy.patterns import is_under
from intentcage.policy.places import Places
from intentcage.policy.rules import Rules
from intentcage.protocol.words import shown


class Admission(msgspec.Struct, frozen=True):
    """Each method raises Refusal. `kept` are the labels that the sandbox keeps."""

    rules: Rules
    places: Places
    staged: bool = False

    def check(self, asking: Asking, kept: Collection[str], *, with_command: bool) -> Admitted:
        """All but a person's yes."""
        rights = self.rights_for(asking, with_command=with_command)
        self.questions(asking, rights, kept)
        return Admitted(asking, rights, with_command, self.rules.digest)

    def rights_for(self, asking: Asking, *, with_command: bool) -> Rights:
        intent = asking.intent
        if asking.by is By.AGENT:
            self._admit_agent(asking)
        rights = intents.grant(
            self.rules, self.places, intent.name, intent.params or {}, intent.why or "", with_command=with_command
        )
        if self.staged:
            _keep_host_untouched(rights, self.places)
        if asking.by is By.DENIAL and not self.rules.intents[intent.name].ask_on_denial:
            raise Refusal(rights.rule, "it is not asked for on a denial")
        if rights.handover and asking.descriptor is None:
            raise Refusal(rights.rule, "only the controller can hand over a descriptor")
        return rights

    def _admit_agent(self, asking: Asking) -> None:
        open_to_agents = self.rules.floor.agent_intents
        if asking.intent.name not in open_to_agents:
            allowed = ", ".join(sorted(open_to_agents)) or "none"
            raise Refusal("sandbox.agent_intents", f"an agent may declare only these for itself: {allowed}")
        if asking.only_declared:
            raise Refusal("sandbox.agent_intents", "this command gets only what its controller declares")

    def questions(self, asking: Asking, rights: Rights, kept: Collection[str]) -> dict[str, str]:
        """The rules that want a person's yes, each with its reason."""
        found = {}
        for combination in self.rules.oversight.combinations:
            if combination.completed_by(kept, rights.labels):
                if not combination.asks:
                    raise Refusal(combination.rule, _in_words(combination))
                found[combination.rule] = _in_words(combination)
        if asking.by is By.DENIAL:
            found[rights.rule] = "it would allow a call that is being held"
        elif (rule := self.rules.intents.get(rights.intent)) and rule.approval:
            found[rights.rule] = "its rule requires approval"
        return found

    def require_approved(self, admitted: Admitted, kept: Collection[str]) -> None:
        for rule, reason in self.questions(admitted.asking, admitted.rights, kept).items():
            if rule not in admitted.approved:
                raise Refusal(rule, f"{reason}, and nobody has approved that")

    def confirm(self, admitted: Admitted, kept: Collection[str]) -> None:
        """Just before the grant, since the rules and the labels may have changed meanwhile."""
        if self.rules.digest != admitted.digest:
            if self.rights_for(admitted.asking, with_command=admitted.with_command) != admitted.rights:
                raise Refusal(admitted.rights.rule, "its rule has just changed. Declare it again.")
        self.require_approved(admitted, kept)

    def regrant(self, admitted: Admitted, kept: Collection[str]) -> Rights:
        """What these rules give a lease that other rules granted, if that is no less."""
        rights = self.rights_for(admitted.asking, with_command=admitted.with_command)
        if not intents.gives_all(rights, admitted.rights):
            raise Refusal(rights.rule, "it no longer gives all that the lease has")
        self.require_approved(admitted, kept)
        return rights


def _in_words(combination: Combination) -> str:
    words = f"it would bring {' and '.join(sorted(combination.labels))} together"
    return f"{words} ({combination.about})" if combination.about else words


def _keep_host_untouched(rights: Rights, places: Places) -> None:
    """Refuse a lease that would reach the host past a stage's overlay."""
    for prefix in (pattern.prefix for pattern in rights.write if not is_under(pattern.prefix, places.workspace)):
        what = "the git folder" if any(is_under(prefix, folder) for folder in places.git) else "the path"
        raise Refusal(
            rights.rule,
            f"{what} {shown(prefix)} lies outside the workspace, and a staged sandbox leaves the host untouched. "
            "Apply the staged work, and take this step without a stage.",
        )
    for prefix in (pattern.prefix for pattern in rights.read if not is_under(pattern.prefix, places.workspace)):
        if is_under(places.workspace, prefix):
            raise Refusal(
                rights.rule, f"{shown(prefix)} holds the workspace, and would show it without the staged work"
            )
