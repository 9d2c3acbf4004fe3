"""Which intents an inferred command can get at the call that needs them. It is pure."""

from collections.abc import Iterable

from intentcage.broker.messages import Offer
from intentcage.policy.mandate import Allowed
from intentcage.policy.places import Places
from intentcage.policy.rules import GIT, IntentRule, Rules

MOST_OFFERS = 128
ON_USE_SECONDS = 86400.0


def _widest(rule: IntentRule, places: Places) -> Offer:
    """One wide lease costs one round trip, and the history has the exact paths. The broker fills in a port."""
    paths = {
        key: dict.fromkeys(x for each in some.within for x in (each, *places.bind_all([each])[1:]))
        for key, some in rule.params.items()
    }
    within: dict[str, Iterable[object]] = {**paths, **rule.host_params}
    return Offer(rule.name, tuple((key, tuple(map(str, some))) for key, some in within.items()))


def _breadth(rule: IntentRule) -> tuple[bool, bool, bool, bool]:
    is_gits = any(template.parameter == GIT for template in rule.write)
    return rule.mandate, bool(rule.params), not is_gits, bool(rule.write)


def standing_offers(rules: Rules, places: Places) -> tuple[Offer, ...]:
    return tuple(_widest(rule, places) for name, rule in rules.intents.items() if rules.leases_always(name))


def kept_offers(rules: Rules, kept: Iterable[Allowed]) -> tuple[Offer, ...]:
    """A command gets these even if its intents were declared."""
    return tuple(Offer.of(name, params) for name, params in kept if rules.keeps_on_use(name))


def offers(rules: Rules, places: Places, allowed: Iterable[Allowed], kept: Iterable[Allowed]) -> tuple[Offer, ...]:
    """The narrowest first. `allowed` has what the user has said yes to, and `kept` the placeholders that hold."""
    open_to_use = {name: rule for name, rule in rules.intents.items() if rules.leases_on_use(name)}
    found = [_widest(rule, places) for rule in open_to_use.values() if not rule.mandate]
    for name, params in allowed:
        if name in open_to_use and open_to_use[name].mandate:
            found.append(Offer.of(name, params))
    found += [Offer(name, ()) for name in rules.intents if rules.asks_on_use(name)]
    found += kept_offers(rules, kept)
    return tuple(sorted(dict.fromkeys(found), key=lambda offer: _breadth(rules.intents[offer.intent]))[:MOST_OFFERS])
