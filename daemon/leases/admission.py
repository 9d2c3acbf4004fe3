"""Whether the rules let an intent become a lease, and which of them want a person's yes first. It is pure."""

import contextlib
from collections.abc import Collection, Iterable, Iterator

import msgspec
from msgspec.structs import replace

from intentcage.daemon.leases.asking import Admitted, Asking, By
from intentcage.daemon.leases.offers import ON_USE_SECONDS
from intentcage.policy import intents, isolation, mandate
from intentcage.policy.intents import Refusal, Rights, RuledOut
from intentcage.policy.mandate import MANDATE, Allowed
from intentcage.policy.oversight import PRIVATE, UNTRUSTED, WAY_OUT, Combination
from intentcage.policy.patterns import is_under
from intentcage.policy.places import Places
from intentcage.policy.rules import Rules
from intentcage.protocol.errors import IntentcageError, IntentRefused
from intentcage.protocol.messages import NOT_APPROVED, Intent
from intentcage.protocol.words import format_intent, printable, shown


class Admission(msgspec.Struct, frozen=True):
    """Each method raises Refusal. `kept` are the labels that the sandbox keeps."""

    rules: Rules
    places: Places
    staged: bool = False
    mandate: tuple[Allowed, ...] = ()

    def check(self, asking: Asking, kept: Collection[str], *, with_command: bool) -> Admitted:
        """All but a person's yes."""
        rights = self.rights_for(asking, with_command=with_command)
        in_mandate = self.is_within(self.mandate, asking, rights)
        if not in_mandate and (reading := self._to_read(asking)):
            narrower = self.rights_for(reading, with_command=with_command)
            if in_mandate := self.is_within(self.mandate, reading, narrower):
                asking, rights = reading, narrower
        admitted = Admitted(asking, rights, with_command, self.rules.digest, in_mandate=in_mandate)
        self.questions(admitted, kept)
        return admitted

    def _to_read(self, asking: Asking) -> Asking | None:
        """An intent that leaves its `access` open gets what the mandate allows, and nobody is asked for more."""
        rule = self.rules.intents[asking.intent.name]
        params = asking.intent.params or {}
        if not rule.mandate or not rule.host_params or rule.descriptor or "access" in params:
            return None
        return replace(asking, intent=replace(asking.intent, params=params | {"access": ["read"]}))

    def is_within(self, allowed: Iterable[Allowed], asking: Asking, rights: Rights) -> bool:
        rule = self.rules.intents.get(rights.intent)
        return bool(rule and mandate.covers(allowed, rule, self.places, asking.intent.params or {}, rights))

    def needs_user(self, intent: Intent) -> bool:
        """Whether it would be put to a person, for lying outside the mandate."""
        rule = self.rules.intents.get(intent.name)
        with contextlib.suppress(Refusal):
            return bool(
                rule and rule.mandate and not self.check(Asking(intent, None), (), with_command=True).in_mandate
            )
        return False

    def with_the_mandate(self, rights: Rights, kept: Collection[str]) -> dict[str, str]:
        """The combinations that the mandate's own intents would complete, once this lease has been used."""
        found = {}
        for combination in self.rules.oversight.combinations:
            partners = [
                format_intent(Intent(name, {key: list(values) for key, values in params.items()}))
                for name, params in self.mandate
                if (rule := self.rules.intents.get(name))
                and rule.mandate
                and combination.completed_by({*kept, *rights.labels} - {WAY_OUT}, rule.labels)
                and not combination.completed_by(kept, rule.labels)
            ]
            if partners and combination.asks:
                found[combination.rule] = f"with the mandate's {' and '.join(partners)} {_in_words(combination)}"
        return found

    def with_installs(self, rights: Rights) -> list[str]:
        """The combinations that would ask about each install and each server, once this lease has been used."""
        asking = (each for each in self.rules.oversight.combinations if each.asks and each.labels & rights.labels)
        return [each.rule for each in asking if each.completed_by(rights.labels, frozenset({WAY_OUT, UNTRUSTED}))]

    def installs_or_serves(self, rights: Rights) -> bool:
        is_public = rights.reach.publish and self.rules.network.publish_to_everyone
        return rights.reach.only_installs_or_serves and not is_public and PRIVATE not in rights.labels

    def rights_for(self, asking: Asking, *, with_command: bool) -> Rights:
        intent = asking.intent
        if asking.by is By.AGENT:
            self._admit_agent(asking)
        rights = intents.grant(
            self.rules, self.places, intent.name, intent.params or {}, intent.why or "", with_command=with_command
        )
        isolation.check(rights, self.places)
        if self.staged:
            _keep_host_untouched(rights, self.places)
        if asking.by is By.DENIAL and not self.rules.intents[intent.name].ask_on_denial:
            raise Refusal(rights.rule, "it is not asked for on a denial")
        if rights.handover and asking.descriptor is None:
            raise Refusal(rights.rule, "only the controller can hand over a descriptor")
        if asking.for_file:
            if self.rules.floor.never_on_use or (rights.reach and not self.rules.leases_on_use(intent.name)):
                raise Refusal(rights.rule, "it is not leased on use")
            if not self.rules.leases_on_use(intent.name):
                return replace(rights, on_use=True)
        if (asking.inference or asking.by is By.USE) and self.rules.leases_on_use(intent.name):
            # A fresh home keeps a lease from what earlier commands left behind, which can have this one on use anyway.
            rights = replace(rights, fresh_home=False, on_use=asking.by is By.USE)
            if self.rules.intents[intent.name].mandate or "ttl" in (intent.params or {}):
                return rights
            # At an earlier deadline its next call would get it again, and a server would only lose its open files.
            seconds = max(rights.max_ttl, ON_USE_SECONDS)
            return replace(rights, ttl=seconds, max_ttl=seconds)
        if asking.by is By.USE:
            if not self.rules.asks_on_use(intent.name) and not self.rules.keeps_on_use(intent.name):
                raise Refusal(rights.rule, "it is not leased on use")
            return replace(rights, on_use=True)
        return rights

    def _admit_agent(self, asking: Asking) -> None:
        open_to_agents = self.rules.floor.agent_intents
        if asking.intent.name not in open_to_agents:
            allowed = ", ".join(sorted(open_to_agents)) or "none"
            raise Refusal("sandbox.agent_intents", f"an agent may declare only these for itself: {allowed}")
        if asking.only_declared:
            raise Refusal("sandbox.agent_intents", "this command gets only what its controller declares")

    def questions(self, admitted: Admitted, kept: Collection[str]) -> dict[str, str]:
        """The rules that want a person's yes, each with its reason."""
        rights = admitted.rights
        rule = self.rules.intents.get(rights.intent)
        found = {}
        for combination in self.rules.oversight.combinations:
            if combination.completed_by(kept, rights.labels):
                if not combination.asks:
                    raise RuledOut(combination.rule, _in_words(combination))
                found[combination.rule] = _in_words(combination)
        # With `on_use`, the user's word is all that an intent of the mandate waits for, whichever call it is at.
        if admitted.asking.by is By.DENIAL and not (rule and rule.mandate and self.rules.leases_on_use(rule.name)):
            found[rights.rule] = "it would allow a call that is being held"
        elif rule and rule.approval:
            found[rights.rule] = "its rule requires approval"
        if rule and rule.mandate and not admitted.in_mandate:
            found[MANDATE] = "it lies outside the sandbox's mandate"
        return found

    def require_approved(self, admitted: Admitted, kept: Collection[str]) -> None:
        for rule, reason in self.questions(admitted, kept).items():
            if rule not in admitted.approved:
                raise Refusal(rule, f"{reason}, {NOT_APPROVED}")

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


def mandate_of(rules: Rules, places: Places, given: Iterable[Intent], task: str) -> tuple[Allowed, ...]:
    """An intent that the rules would never grant is a mistake. A host in the task that they would refuse is none."""
    allowed: list[Allowed] = [(intent.name, intent.params or {}) for intent in given]
    for name, params in allowed:
        try:
            intents.grant(rules, places, name, params, "", with_command=False)
        except Refusal as refusal:
            told = printable(f"the mandate cannot have {name[:80]}: {refusal.reason[:1000]}")
            raise IntentRefused(name[:80], refusal.rule, told) from None
    return (*allowed, *mandate.of_task(task))


def for_host_ports(rules: Rules, places: Places, servers: Iterable[str]) -> Iterator[Intent]:
    """The intents by which each command is to reach these, at the call that connects."""
    fitting = [rule for rule in rules.intents.values() if len(rule.parameters) == len(rule.local_params) == 1]
    fitting = [rule for rule in fitting if rules.leases_on_use(rule.name)]
    for server in servers:
        refusal = Refusal(intents.NO_RULE, "the rules lease no intent with `local` on use")
        for rule in fitting:
            params = {key: [server] for key in rule.local_params}
            try:
                isolation.check(intents.grant(rules, places, rule.name, params, "", with_command=False), places)
            except Refusal as problem:
                refusal = problem
            else:
                yield Intent(rule.name, params)
                break
        else:
            raise IntentcageError(printable(f"cannot reach the host's {server[:120]}: {refusal.reason[:1000]}"))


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
