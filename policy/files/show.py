"""Writes rules out again, as one rules file that loads to the same rules."""

import itertools
import os
import re
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from intentcage.policy import ports
from intentcage.policy.files import load_tools, structs
from intentcage.policy.files.spelling import spelt
from intentcage.policy.files.structs import Value
from intentcage.policy.keys import Origin
from intentcage.policy.network import INDEXES, Level, NetworkRules, RequestRule
from intentcage.policy.oversight import Oversight
from intentcage.policy.patterns import Pattern
from intentcage.policy.rules import Floor, IntentRule, Limits, Rules
from intentcage.protocol.units import format_size

_WIDTH = 100
_RIGHTS = (
    "read",
    "write",
    "exec",
    "placeholders",
    "remotes",
    "forge",
    "signs",
    "local",
    "connect",
    "publish",
    "calls",
    "capabilities",
    "descriptor",
    *Limits.__struct_fields__,
)


def _quoted(text: str) -> str:
    if "\\" in text and "'" not in text and text.isprintable():
        return f"'{text}'"
    escaped = re.sub(r'["\\]', r"\\\g<0>", text)
    return '"' + "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in escaped) + '"'


def _entry(key: str, value: Value) -> str:
    if not isinstance(value, list):
        return f"{key} = {_quoted(value) if isinstance(value, str) else str(value).lower()}"
    items = [_quoted(item) for item in value]
    if len(line := f"{key} = [{', '.join(items)}]") <= _WIDTH:
        return line
    rows = [" "]
    for item in items:
        if rows[-1].strip() and len(rows[-1]) + len(item) + 2 > _WIDTH:
            rows.append(" ")
        rows[-1] += f" {item},"
    return "\n".join([f"{key} = [", *rows, "]"])


def table(name: str, entries: Mapping[str, Value]) -> str:
    """A TOML table of the entries that are set."""
    return "\n".join([f"[{name}]", *(_entry(key, value) for key, value in entries.items() if value is not None)]) + "\n"


def _connect(rule: IntentRule) -> list[str]:
    braced = [*rule.host_params, INDEXES] if rule.uses_indexes else list(rule.host_params)
    return [
        *map(str, rule.reach.hosts),
        *(f"{{{name}}}" for name in braced),
        *(f"unix:{os.fsdecode(path)}" for path in rule.reach.sockets),
    ]


def _intent_entries(rule: IntentRule) -> dict[str, Value]:
    entries = structs.entries(rule)
    fixed = entries["publish"] if isinstance(entries["publish"], list) else []
    entries["publish"] = [*fixed, *(f"{{{key}}}" for key in rule.port_params)] or None
    return {
        "about": entries.pop("about"),
        **{f"params.{key}.within": list(map(spelt, parameter.within)) for key, parameter in rule.params.items()},
        **{f"params.{key}.within": list(map(str, within)) for key, within in rule.host_params.items()},
        **{f"params.{key}.within": list(map(ports.spelt, within)) for key, within in rule.port_params.items()},
        **{f"params.{key}.within": list(within) for key, within in rule.local_params.items()},
        **{key: entries.pop(key) for key in ("read", "write", "exec")},
        "connect": _connect(rule) or None,
        **entries,
    }


def rights(rule: IntentRule) -> dict[str, list[str]]:
    """What an intent's rule grants, under the keys and in the spelling of a rules file."""
    granted = {key: value for key, value in _intent_entries(rule).items() if key in _RIGHTS and value}
    return {
        key: value if isinstance(value, list) else [str(value).lower() if value is True else str(value)]
        for key, value in granted.items()
    }


def request_words(rule: RequestRule) -> str:
    return " ".join(["|".join(sorted(rule.methods)), str(rule.host), *map(str, rule.paths), *sorted(rule.graphql)])


def conditions(rule: IntentRule) -> dict[str, list[str]]:
    """What the relay adds to an intent's traffic, and what it holds that to."""
    reach = rule.reach
    found = {
        "with a credential for": [f"{each.host} from {each.file or f'${each.variable}'}" for each in reach.credentials],
        "only the requests": list(map(request_words, reach.requests)),
        "sending at most": [format_size(reach.max_sent)] if reach.max_sent else [],
    }
    return {words: some for words, some in found.items() if some}


def intent(rule: IntentRule) -> Iterator[str]:
    yield table(rule.rule, _intent_entries(rule))
    for number, requests in enumerate(rule.reach.requests, 1):
        entries = structs.entries(requests)
        if requests.paths == (Pattern(()),):  # all, which is what leaving them out means
            del entries["paths"]
        yield table(f"{rule.rule}.requests.r{number}", entries)
    for number, credential in enumerate(rule.reach.credentials, 1):
        yield table(f"{rule.rule}.credentials.c{number}", structs.entries(credential))


def _floor(floor: Floor) -> str:
    """A limit that the rules state is required of the machine, so one that they leave alone is only a comment."""
    entries = structs.entries(floor)
    if not floor.strict:
        del entries["profile"]
    usual = {key: entries.pop(key) for key in Limits.__struct_fields__ if key not in floor.stated}
    comments = (f"# {_entry(key, value)} (the default)\n" for key, value in usual.items())
    return table("sandbox", entries) + "".join(comments)


def _network(network: NetworkRules, secrets: bool) -> str:
    entries = structs.entries(network)
    if network.proxy and not secrets:
        entries["proxy"] = re.sub(r"//[^/]*@", "//HIDDEN@", network.proxy)
    if network.level is Level.LISTED and not network.hosts:
        entries["hosts"] = []
    return table("network", entries)


def _adding_up(rules: list[tuple[str, dict[str, Value]]]) -> Iterator[str]:
    """Under `extends`, two rules can share a name. TOML writes those in double brackets."""
    seen = set[str]()
    shared = set[str]()
    for name, _ in rules:
        (shared if name in seen else seen).add(name)
    for name, entries in rules:
        yield table(f"[{name}]" if name in shared else name, entries)


def _oversight(oversight: Oversight, secrets: bool) -> Iterator[str]:
    yield from _adding_up([(each.rule, structs.entries(each)) for each in oversight.combinations])
    who = oversight.approvals
    by = [name for name, may in (("caller", who.caller), ("operators", who.operators)) if may]
    yield table("approvals", {"by": by, **structs.entries(who)})
    for each in oversight.receivers:
        yield table(each.rule, structs.entries(each)) if secrets else f"# [{each.rule}] is not shown\n"
    for kind, alert in oversight.alerts.items():
        yield table(f"alerts.{kind}", structs.entries(alert))
    for name, caps in (("budget", oversight.budget), ("quota", oversight.quota)):
        if any((entries := structs.entries(caps)).values()):
            yield table(name, entries)


def render(rules: Rules, *, secrets: bool = False) -> str:
    """Every caller may read this text, so `[notify]`, and the login in a proxy's URL, need `secrets`."""
    removed = rules.floor.agent_intents.union(*(forbid.unless for forbid in rules.forbids)) - set(rules.intents)
    parts = [
        f"# {rules.digest}\nversion = 1\n",
        _floor(rules.floor),
        _network(rules.network, secrets),
        table("history", structs.entries(rules.history)),
        *_adding_up([(forbid.rule, structs.entries(forbid)) for forbid in rules.forbids]),
        *(part for rule in rules.intents.values() for part in intent(rule)),
        *(table(f"intent.{name}", {"about": "Not in force", "enabled": False}) for name in sorted(removed)),
        *itertools.starmap(table, load_tools.tables(rules.tools)),
        *_oversight(rules.oversight, secrets),
    ]
    return "\n".join(parts)


def origins(rules: Rules) -> list[list[str]]:
    """What `render` leaves out, in its order."""
    return [list(each.origin.places) for each in rules.forbids] + [
        list(x.origin.places) for x in rules.intents.values()
    ]


def with_origins(rules: Rules, given: list[list[str]]) -> Rules:
    """For rules that were loaded from what `render` wrote."""
    each = itertools.chain((Origin(tuple(places)) for places in given), itertools.repeat(Origin()))
    forbids = tuple(replace(forbid, origin=next(each)) for forbid in rules.forbids)
    intents = {name: replace(rule, origin=next(each)) for name, rule in rules.intents.items()}
    return replace(rules, forbids=forbids, intents=intents)
