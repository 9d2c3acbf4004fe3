"""Turns the bytes of a rules file into Rules, or says exactly what is wrong with them."""

import functools
import hashlib
from collections.abc import Callable
from importlib import resources

from msgspec.structs import replace

from intentcage.policy import hosts, ports
from intentcage.policy.beyond import forges, local
from intentcage.policy.files import examples, load_network, load_oversight, load_tools, sets, spelling, structs
from intentcage.policy.files.document import Document, Sets, Table, flag, one_of
from intentcage.policy.files.kinds import PROFILES
from intentcage.policy.files.source import RulesError, Source
from intentcage.policy.keys import Kind
from intentcage.policy.network import INDEXES
from intentcage.policy.remotes import PULL, PUSH
from intentcage.policy.rules import (
    COMMON_PARAMETERS,
    DESCRIPTOR_PARAMETERS,
    GIT,
    Floor,
    Forbid,
    Group,
    IntentRule,
    Limits,
    PathParameter,
    Rules,
)
from intentcage.policy.suggestions import suggestion

VERSION = 1
BUILT_IN = (*PROFILES, "coding-agent", "data-analyst", "hosted", "reviewer")
SETTINGS = ("sandbox", "network", "history", "approvals", "alerts", "budget", "quota", sets.NAME)
NAMED = (
    "forbid",
    "intent",
    "combination",
    "notify",
    "example",
    "callers",
    "tool",
)  # each holds tables under names of the author's

_DEFAULT_TTL = 60.0


def built_in(name: str = "default", added: Sets = ()) -> Rules:
    """`added` is what the rules that extend these add to the sets."""
    return _built_in(name, added)


@functools.lru_cache(32)
def _built_in(name: str, added: Sets) -> Rules:
    return load(built_in_text(name), f"built-in:{name}", added)


def built_in_text(name: str) -> bytes:
    if name == sets.NAME:
        return sets.built_in_text()
    return resources.files("intentcage.policy").joinpath(f"{one_of(BUILT_IN)(name)}.toml").read_bytes()


def load(raw: bytes, source: str, added: Sets = ()) -> Rules:
    """One file that stands alone. `load_rulebook` reads those that name other files."""
    document = Document(Source(raw, source), [])
    for key in ("include", "callers"):
        if key in document.top:
            document.top.complain(key, "names other files, so these rules must be read from a file")
    rules = rules_of(document, added=added)
    examples.read(document.top)
    if document.problems:
        raise RulesError(*document.problems)
    return rules


def digest(*parts: bytes) -> str:
    return "sha256:" + hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()


def check_version(top: Table) -> None:
    if top.value("version", repr, "") != str(VERSION) and top.sound("version"):
        top.complain("version", f"this release reads files that begin with `version = {VERSION}`, with no quotes")


def _beneath(main: Rules, base: Rules) -> Rules:
    """What the rules of some callers start from: the intents of `base`, and all else of `main`."""
    floor = main.floor
    oversight = main.oversight
    return replace(
        main,
        digest=digest(main.digest.encode(), base.digest.encode()),
        floor=replace(floor, strict=floor.strict or base.floor.strict, agent_intents=base.floor.agent_intents),
        forbids=main.forbids + base.forbids,
        intents=base.intents,
        oversight=replace(oversight, combinations=oversight.combinations + base.oversight.combinations),
    )


def _intents(top: Table, base: Rules) -> tuple[dict[str, IntentRule], set[str]]:
    """Those in force, and the names of all that other rules may speak of."""
    intents = dict(base.intents)
    known = set(intents)
    for name, table in top.tables("intent"):
        if table.value("enabled", flag, True):
            intents[name] = _intent(name, table)
        elif intents.pop(name, None) is None and len(table) == 1 and top.sound("extends"):
            table.complain("enabled", f"there is no such intent to remove. {suggestion(name, known)}")
        known.add(name)
    return intents, known


def rules_of(document: Document, main: Rules | None = None, added: Sets = ()) -> Rules:
    """They hold only if the document has no problems afterwards. With `main`, they are the rules of some callers."""
    top = document.top
    top.only("version", "extends", "include", *SETTINGS, *NAMED)
    check_version(top)
    added += sets.own(document)
    document.sets = sets.built_in() + added
    to_built_in = tuple(each for each in added if each[0] in dict(sets.built_in()))
    base = top.value("extends", lambda name: built_in(one_of(BUILT_IN)(name), to_built_in), Rules())
    base = _beneath(main, base) if main else base
    intents, known = _intents(top, base)
    tools = load_tools.read(top, base.tools)
    intents = load_tools.with_their_files(top, intents, base.tools, tools)
    whole = top.sound("extends", "include") and not document.failed & {(), ("intent",)}
    known_intent, live_intent = (one_of(known), one_of(intents)) if whole else (str, str)
    own = [_forbid(name, table, known_intent) for name, table in top.tables("forbid", several=True)]
    forbids = dict.fromkeys([*base.forbids, *own])
    return Rules(
        digest=digest(base.digest.encode(), sets.built_in_text(), *sorted(source.raw for source in document.sources)),
        floor=_floor(top.table("sandbox"), base.floor, live_intent),
        network=load_network.network_rules(top.table("network"), base.network),
        forbids=tuple(sorted(forbids, key=lambda forbid: forbid.rule)),
        intents={name: load_oversight.with_implied_labels(intents[name], forbids) for name in sorted(intents)},
        oversight=load_oversight.oversight(top, base.oversight),
        history=structs.read(top.table("history"), base.history),
        tools=tools,
    )


def _floor(table: Table, base: Floor, intent: Callable[[str], str]) -> Floor:
    floor = structs.read(table, base, parsers={Kind.INTENTS: intent})
    return replace(
        floor,
        stated=base.stated.union(key for key in Limits.__struct_fields__ if key in table),
        without=frozenset(Group) if floor.strict else floor.without,
    )


def _forbid(name: str, table: Table, intent: Callable[[str], str]) -> Forbid:
    forbid = structs.read(table, Forbid(f"forbid.{name}"), parsers={Kind.INTENTS: intent})
    if not forbid.read and not forbid.write and table.sound("read", "write"):
        table.complain(None, "forbids nothing. Give it `read` or `write` patterns.")
    return replace(forbid, origin=table.origin())


def _intent(name: str, table: Table) -> IntentRule:
    other_keys = "enabled", "params", *load_network.INTENT_KEYS
    structs.refuse_unknown(table, IntentRule, *other_keys)  # first, so that a misspelt key gives one error
    reach, braced = load_network.reach(table)
    params = {}
    host_params = {}
    port_params = {}
    local_params = {}
    reached = table.each("local", str)
    publishing = [text[1:-1] for text in table.each("publish", str) if text.startswith("{") and text.endswith("}")]
    for key, entry in table.tables("params"):
        entry.only("within")
        if key in (*COMMON_PARAMETERS, *DESCRIPTOR_PARAMETERS, GIT, INDEXES, "name"):
            entry.complain(None, "this name has a built-in meaning. Choose another.")
        if key in braced:
            host_params[key] = entry.each("within", hosts.parse)
        elif key in publishing:
            port_params[key] = entry.each("within", ports.span)
        elif f"{{{key}}}" in reached:
            local_params[key] = entry.each("within", local.ceiling)
        else:
            params[key] = PathParameter(entry.each("within", spelling.pattern))
        if entry.sound("within") and not entry.each("within", str):
            entry.complain(None, 'needs `within`, the most that it may name, such as { within = ["src/**"] }')
    for key in set(braced) - {*host_params, INDEXES} if table.sound("params") else ():
        table.complain("connect", f"{{{key}}} is not one of its params. {suggestion(key, [*params, INDEXES])}")
    reachable = [*reach.hosts, *(pattern for within in host_params.values() for pattern in within)]
    for key, narrowing in (("requests", reach.requests), ("credentials", reach.credentials)):
        for each in narrowing:  # a misspelt host would leave the real one wide open
            named = each.host != hosts.HostPattern("") and table.sound("connect", "params")
            if named and INDEXES not in braced and not any(map(each.host.overlaps, reachable)):
                close = suggestion(str(each.host), list(map(str, reachable)))
                table.complain(key, f"{each.host} is not a host that `connect` reaches. {close}")
    rule = IntentRule(name=name, params=params, reach=reach, ttl=0, max_ttl=0)
    rule = replace(rule, host_params=host_params, port_params=port_params, uses_indexes=INDEXES in braced)
    rule = replace(rule, local_params=local_params)
    template = spelling.template(params if table.sound("params") else None)

    def fixed_port(text: str) -> tuple[int, int] | None:
        return None if text[1:-1] in port_params else ports.published(text)

    def server(text: str) -> str:
        return text if text.startswith("{") and text[1:-1] in local_params else local.spelt(local.parse(text))

    parsers: structs.Parsers = {Kind.TEMPLATES: template, Kind.PORTS: fixed_port, Kind.LOCAL: server}
    rule = structs.read(table, rule, *other_keys, parsers=parsers)
    rule = replace(rule, reach=replace(rule.reach, publish=tuple(filter(None, rule.reach.publish))))
    if rule.remotes not in ("", PULL, PUSH):
        table.complain("remotes", f'must be "{PULL}" or "{PUSH}"')
    if rule.forge not in ("", forges.READ, forges.WRITE):
        table.complain("forge", f'must be "{forges.READ}" or "{forges.WRITE}"')
    reaches = rule.has_network or rule.signs
    others = rule.read, rule.write, rule.exec, reaches, rule.calls, rule.capabilities, rule.descriptor
    if rule.placeholders and (any(others) or rule.limits != Limits()):
        table.complain("placeholders", "holds for the whole sandbox, so its intent may grant nothing else.")
    if rule.ask_on_use and (any(others[1:]) or not rule.read or not (rule.mandate or rule.approval)):
        table.complain("ask_on_use", "is for an intent that grants only `read`, and has `mandate` or `approval`.")
    if rule.always and (not rule.on_use or rule.mandate or rule.approval):
        table.complain("always", "is for an intent with `on_use`, and with neither `mandate` nor `approval`.")
    ttl = rule.ttl or min(_DEFAULT_TTL, rule.max_ttl or _DEFAULT_TTL)
    if 0 < rule.max_ttl < ttl:
        table.complain("max_ttl", "must not be shorter than ttl. Raise it, or lower ttl.")
    return replace(rule, ttl=ttl, max_ttl=rule.max_ttl or ttl, origin=table.origin())
