"""Writes rules out again, as one rules file that loads to the same rules."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping

from intentcage.policy import hosts
from intentcage.policy.network import INDEXES, Level, NetworkRules
from intentcage.policy.oversight import Oversight
from intentcage.policy.patterns import Pattern
from intentcage.policy.rules import Floor, Forbid, IntentRule, Limits, Rules, Template
from intentcage.policy.units import format_duration, format_size, parse_duration

_WIDTH = 100

Value = str | float | list[str] | None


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
    return "\n".join([f"[{name}]", *(_entry(key, value) for key, value in entries.items() if value)]) + "\n"


def spelt(pattern: Pattern) -> str:
    """As a rule must spell it, where what is special to a shell needs a backslash."""
    if pattern == Pattern((), "home"):
        return "~"
    return re.sub(r"(\\.)|[{$?%]|^!|\[(?=[!^]?\w-\w)", lambda match: match[1] or "\\" + match[0], str(pattern))


def spelt_template(template: Template) -> str:
    rest = spelt(template.pattern)
    return rest if template.parameter is None else f"{{{template.parameter}}}" + f"/{rest}" * (rest != ".")


def _templates(templates: Iterable[Template]) -> list[str]:
    return [spelt_template(template) for template in templates]


def _words(values: Iterable[object]) -> list[str]:
    return [str(value) for value in values]


def _duration(seconds: float) -> Value:
    with contextlib.suppress(ValueError):
        if parse_duration(text := format_duration(seconds)) == seconds:
            return text
    return seconds


def _size(size: int | None) -> Value:
    return format_size(size) if size else None


def _limits(limits: Limits) -> dict[str, Value]:
    return {"memory": _size(limits.memory), "cpus": limits.cpus, "processes": limits.processes}


def _listed_rights(rule: IntentRule) -> dict[str, list[str]]:
    braced = [*rule.host_params, *[INDEXES] * rule.uses_indexes]
    return {
        "read": _templates(rule.read),
        "write": _templates(rule.write),
        "exec": _templates(rule.exec),
        "connect": [
            *_words(rule.reach.hosts),
            *(f"{{{name}}}" for name in braced),
            *(f"unix:{os.fsdecode(path)}" for path in rule.reach.sockets),
        ],
        "publish": [f"{outer}:{inner}" for outer, inner in rule.reach.publish],
        "calls": sorted(_words(rule.calls)),
        "capabilities": sorted(rule.capabilities),
        "descriptor": sorted(_words(rule.descriptor)),
    }


def rights(rule: IntentRule) -> dict[str, list[str]]:
    """What an intent's rule grants, under the keys and in the spelling of a rules file."""
    limits = {key: [str(value)] for key, value in _limits(rule.limits).items() if value}
    return {key: values for key, values in _listed_rights(rule).items() if values} | limits


def intent(rule: IntentRule) -> Iterator[str]:
    entries: dict[str, Value] = {
        "about": rule.about,
        **{f"params.{key}.within": list(map(spelt, parameter.within)) for key, parameter in rule.params.items()},
        **{f"params.{key}.within": _words(within) for key, within in rule.host_params.items()},
        **_listed_rights(rule),
        "max_sent": _size(rule.reach.max_sent),
        **_limits(rule.limits),
        "fresh_home": rule.fresh_home,
        "approval": rule.approval,
        "ask_on_denial": rule.ask_on_denial,
        "labels": sorted(rule.labels),
        "without_labels": sorted(rule.without_labels),
        "ttl": _duration(rule.ttl),
        "max_ttl": _duration(rule.max_ttl),
    }
    yield table(rule.rule, entries)
    for number, each in enumerate(rule.reach.requests, 1):
        entries = {"host": str(each.host), "methods": sorted(each.methods), "paths": _words(each.paths)}
        entries["paths"] = None if each.paths == (Pattern(()),) else entries["paths"]
        # Left out, either of the two would mean all.
        empty = "methods = []\n" * (not each.methods) + "paths = []\n" * (not each.paths)
        yield table(f"{rule.rule}.requests.r{number}", entries) + empty
    for number, credential in enumerate(rule.reach.credentials, 1):
        entries = {key: getattr(credential, key) for key in credential.__struct_fields__}
        yield table(f"{rule.rule}.credentials.c{number}", entries | {"host": str(credential.host)})


def _floor(floor: Floor) -> str:
    """A limit that the rules state is required of the machine, so one that they leave alone is only a comment."""
    limits = _limits(floor.limits)
    entries: dict[str, Value] = {
        "profile": "strict" if floor.strict else None,
        "read": list(map(spelt, floor.read)),
        **{key: value for key, value in limits.items() if key in floor.stated},
        "disk": _size(floor.disk),
        "written": _size(floor.written),
        "cpu_time": _duration(floor.cpu_time),
        "without": sorted(_words(floor.without)),
        "capabilities": sorted(floor.capabilities),
        "agent_intents": sorted(floor.agent_intents),
    }
    usual = (f"# {_entry(key, value)} (the default)\n" for key, value in limits.items() if key not in floor.stated)
    return table("sandbox", entries) + "".join(usual)


def _network(network: NetworkRules, secrets: bool) -> str:
    proxy = network.proxy if secrets else re.sub(r"//[^/]*@", "//HIDDEN@", network.proxy or "")
    entries: dict[str, Value] = {
        "level": str(network.level),
        "hosts": _words(network.hosts),
        "private": _words(network.private),
        "dns": [hosts.join(*server) for server in network.dns],
        "proxy": proxy,
        "authorities": list(network.authorities),
    }
    return table("network", entries) + "hosts = []\n" * (network.level is Level.LISTED and not network.hosts)


def _forbid(forbid: Forbid) -> dict[str, Value]:
    return {
        "about": forbid.about,
        "read": _templates(forbid.read),
        "write": _templates(forbid.write),
        "except": _templates(forbid.excepted),
        "except_new": _templates(forbid.except_new),
        "unless": sorted(forbid.unless),
    }


def _adding_up(rules: list[tuple[str, dict[str, Value]]]) -> Iterator[str]:
    """Under `extends`, two rules can share a name. TOML writes those in double brackets."""
    seen, shared = set[str](), set[str]()
    for name, _ in rules:
        (shared if name in seen else seen).add(name)
    for name, entries in rules:
        yield table(f"[{name}]" if name in shared else name, entries)


def _oversight(oversight: Oversight) -> Iterator[str]:
    yield from _adding_up(
        [
            (each.rule, {"about": each.about, "labels": sorted(each.labels), "then": "ask" if each.asks else "refuse"})
            for each in oversight.combinations
        ]
    )
    who, budget, quota = oversight.approvals, oversight.budget, oversight.quota
    by = ["caller"] * who.caller + ["operators"] * who.operators
    users, groups = _words(sorted(who.uids)), _words(sorted(who.gids))
    entries: dict[str, Value] = {"by": by, "users": users, "groups": groups, "timeout": _duration(who.timeout)}
    yield table("approvals", entries) + "by = []\n" * (not by)
    for sign, alert in oversight.alerts.items():
        yield table(f"alerts.{sign}", {"count": alert.count, "within": _duration(alert.within), "then": alert.then})
    if budget.leases or budget.time:
        yield table("budget", {"leases": budget.leases, "time": _duration(budget.time)})
    if quota.sandboxes or quota.memory or quota.requests:
        yield table("quota", {"sandboxes": quota.sandboxes, "memory": _size(quota.memory), "requests": quota.requests})


def render(rules: Rules, *, secrets: bool = False) -> str:
    """Every caller may read this text, so the user and the password in a proxy's URL need `secrets`."""
    removed = rules.floor.agent_intents.union(*(forbid.unless for forbid in rules.forbids)) - set(rules.intents)
    parts = [
        f"# {rules.digest}\nversion = 1\n",
        _floor(rules.floor),
        _network(rules.network, secrets),
        *_adding_up([(forbid.rule, _forbid(forbid)) for forbid in rules.forbids]),
        *(part for rule in rules.intents.values() for part in intent(rule)),
        *(table(f"intent.{name}", {"about": "Not in force"}) + "enabled = false\n" for name in sorted(removed)),
        *_oversight(rules.oversight),
    ]
    return "\n".join(parts)
