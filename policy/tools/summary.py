"""The effective policy on one page, for an auditor. Its wording is made from the rules alone."""

import itertools
from collections.abc import Iterable, Iterator

from intentcage.policy.files import show
from intentcage.policy.files.spelling import spelt, spelt_template
from intentcage.policy.oversight import PRIVATE, UNTRUSTED, Response
from intentcage.policy.rules import Forbid, IntentRule, Rules
from intentcage.protocol.log.words import counted
from intentcage.protocol.units import format_duration, format_size

_MOST_NAMED = 3
_BRACED = {"{indexes}": "the package indexes", "{ignored}": "what git ignores", "{image}": "the image"}
_IN_WORDS = {
    ("remotes", "pull"): "fetch from the repository's remotes",
    ("remotes", "push"): "push to the repository's remotes",
    ("forge", "read"): "read the forge's API",
    ("forge", "write"): "change through the forge's API",
    ("signs", "true"): "sign commits and tags",
}


def _some(items: Iterable[str]) -> str:
    """Those in braces stand for most, so they come first."""
    every = sorted(dict.fromkeys(items), key=lambda each: each not in _BRACED)
    more = f" and {len(every) - _MOST_NAMED} more" if len(every) > _MOST_NAMED else ""
    return ", ".join(_BRACED.get(each, each) for each in every[:_MOST_NAMED]) + more


def _intent(rules: Rules, rule: IntentRule) -> str:
    within = {key: list(map(spelt, each.within)) for key, each in rule.params.items()}
    within |= {key: list(map(str, each)) for key, each in (rule.host_params | rule.local_params).items()}
    within |= {key: [f"{low}-{high}" for low, high in each] for key, each in rule.port_params.items()}
    named = {f"{{{key}}}": f"the {key} named, within {' '.join(some)}" for key, some in within.items()}
    parts = [
        _IN_WORDS.get((kind, some[0])) or f"{kind} {_some(named.get(each, each) for each in some)}"
        for kind, some in show.rights(rule).items()
    ]
    parts += (f"{kind} {_some(some)}" for kind, some in show.conditions(rule).items())
    marks = ["always" if rules.leases_always(rule.name) else "on use"] * rules.leases_on_use(rule.name)
    marks += ["asks on use"] * rules.asks_on_use(rule.name) + ["from inside"] * (rule.name in rules.floor.agent_intents)
    marks.append(f"declared for up to {format_duration(rule.max_ttl)}")
    return f"  {rule.name}: {'; '.join(parts) or 'nothing'} ({', '.join(marks)})"


def _forbids(rules: Rules) -> Iterator[str]:
    for name, group in itertools.groupby(rules.forbids, lambda each: each.rule):
        some: list[Forbid] = list(group)
        read = _some(spelt_template(each) for forbid in some for each in forbid.read)
        write = _some(spelt_template(each) for forbid in some for each in forbid.write)
        parts = [f"read or change {read}"] * bool(read) + [f"change {write}"] * bool(write)
        unless = sorted({intent for forbid in some for intent in forbid.unless}.intersection(rules.intents))
        parts += [f"lifted by {', '.join(unless)}"] * bool(unless)
        ways = {
            counted(len({each for forbid in some for each in forbid.excepted}), "pattern"): any(
                x.excepted for x in some
            ),
            "files that a sandbox made": any(x.except_made or x.except_new for x in some),
            "committed files": any(x.committed for x in some),
            "settings without their logins": any(x.without_logins for x in some),
        }
        parts += [f"except {', '.join(filter(ways.get, ways))}"] * any(ways.values())
        yield f"  {name.removeprefix('forbid.')}: {'; '.join(parts)}"


def _network(rules: Rules, kept: tuple[str, ...]) -> Iterator[str]:
    found: dict[str, list[str]] = {"without asking": [], "within the mandate": [], "after a yes": [], "refused": []}
    for rule in (each for each in rules.intents.values() if each.has_network):
        against = [each for each in rules.oversight.combinations if each.completed_by(kept, rule.labels)]
        is_refused = rules.network.level == "none" or not all(each.asks for each in against)
        usual = "within the mandate" if rule.mandate else "without asking"
        found["refused" if is_refused else "after a yes" if against or rule.approval else usual].append(rule.name)
    told = "; ".join(f"{how}: {', '.join(names)}" for how, names in found.items() if names)
    yield f"  {'after ' + ' and '.join(kept) if kept else 'with no label'} - {told or 'no intent'}"


def _section(title: str, rows: Iterable[str]) -> Iterator[str]:
    yield from ("", title, *(list(rows) or ["  nothing"]))


def _floor(rules: Rules) -> Iterator[str]:
    floor = rules.floor
    shown = "its image" if floor.hosted else "the workspace, the system's folders and the user's toolchains"
    yield f"  read {', '.join([shown, *map(spelt, floor.read)])}; write a private /tmp and home; no network"
    if floor.without:
        yield f"  not these groups of calls: {', '.join(sorted(floor.without))}"
    if floor.capabilities:
        yield f"  capabilities inside the sandbox: {', '.join(sorted(floor.capabilities))}"
    limits = floor.limits
    memory = format_size(limits.memory)
    yield f"  at most {memory} of memory, {limits.cpus:g} processors and {limits.processes} processes"


def page(rules: Rules) -> Iterator[str]:
    def intents(*, mandate: bool | None, approval: bool) -> Iterator[str]:
        chosen = (x for x in rules.intents.values() if x.approval == approval and mandate in (None, x.mandate))
        return (_intent(rules, each) for each in chosen)

    yield f"Rules {rules.digest[:19]}. An intent that is marked `on use` needs no declaration in an inferred command."
    yield from _section("With no intent", _floor(rules))
    yield from _section("Without asking anyone", intents(mandate=False, approval=False))
    yield from _section("Within the user's mandate, or else after a yes", intents(mandate=True, approval=False))
    yield from _section("Only after a yes", intents(mandate=None, approval=True))
    yield from _section("Forbidden, whatever is granted", _forbids(rules))
    level = rules.network.level + "".join(f" {each}" for each in rules.network.hosts)
    labelled = (), (UNTRUSTED,), (PRIVATE,), (PRIVATE, UNTRUSTED)
    yield from _section(f"The network (level: {level})", (row for kept in labelled for row in _network(rules, kept)))
    who = rules.oversight.approvals
    people = ["the sandbox's user"] * who.caller + ["operators"] * who.operators
    people += [*(f"user {each}" for each in sorted(who.uids)), *(f"group {each}" for each in sorted(who.gids))]
    alerts = [f"{kind} ({each.then})" for kind, each in rules.oversight.alerts.items() if each.then is not Response.OFF]
    yield from ("", f"A yes comes from: {', '.join(people) or 'nobody'}. Alerts: {', '.join(alerts) or 'none'}.")
