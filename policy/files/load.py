"""Turns the bytes of a rules file into Rules, or says exactly what is wrong with them."""

import functools
import hashlib
from collections.abc import Callable, Collection
from importlib import resources

from msgspec.structs import replace

from intentcage.policy import hosts
from intentcage.policy.files import examples, load_network, load_oversight, spelling
from intentcage.policy.files.document import Document, Table, flag, number, one_of, string, suggestion
from intentcage.policy.files.source import RulesError, Source
from intentcage.policy.network import INDEXES
from intentcage.policy.patterns import Pattern
from intentcage.policy.rules import (
    CAPABILITIES,
    COMMON_PARAMETERS,
    DESCRIPTOR_PARAMETERS,
    GIT,
    Access,
    Floor,
    Forbid,
    Group,
    IntentRule,
    Limits,
    PathParameter,
    Rules,
)
from intentcage.policy.units import parse_duration, parse_size

VERSION = 1
PROFILES = ("default", "strict")
BUILT_IN = (*PROFILES, "coding-agent", "data-analyst", "reviewer")
SETTINGS = ("sandbox", "network", "approvals", "alerts", "budget", "quota")
NAMED = ("forbid", "intent", "combination", "example", "callers")  # each holds tables under names of the author's

_DEFAULT_TTL = 60.0
_LIMIT_KEYS = ("memory", "cpus", "processes")
# A running process cannot be given a capability, so a lease has only what the broker can use on its behalf.
LEASED_CAPABILITIES = ("net_bind_service",)


@functools.cache
def built_in(name: str = "default") -> Rules:
    return load(built_in_text(name), f"built-in:{name}")


def built_in_text(name: str) -> bytes:
    return resources.files("intentcage.policy").joinpath(f"{one_of(BUILT_IN)(name)}.toml").read_bytes()


def load(raw: bytes, source: str) -> Rules:
    """One file that stands alone. `load_book` reads those that name other files."""
    document = Document(Source(raw, source), [])
    for key in ("include", "callers"):
        if key in document.top:
            document.top.complain(key, "names other files, so these rules must be read from a file")
    rules = rules_of(document)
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
    floor, oversight = main.floor, main.oversight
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


def rules_of(document: Document, main: Rules | None = None) -> Rules:
    """They hold only if the document has no problems afterwards. With `main`, they are the rules of some callers."""
    top = document.top
    top.only("version", "extends", "include", *SETTINGS, *NAMED)
    check_version(top)
    base = top.value("extends", lambda name: built_in(one_of(BUILT_IN)(name)), Rules())
    base = _beneath(main, base) if main else base
    intents, known = _intents(top, base)
    whole = top.sound("extends", "include") and not document.failed & {(), ("intent",)}
    known_intent, live_intent = (one_of(known), one_of(intents)) if whole else (str, str)
    own = [_forbid(name, table, known_intent) for name, table in top.tables("forbid", several=True)]
    forbids = dict.fromkeys([*base.forbids, *own])
    return Rules(
        digest=digest(base.digest.encode(), *sorted(source.raw for source in document.sources)),
        floor=_floor(top.table("sandbox"), base.floor, live_intent),
        network=load_network.network_rules(top.table("network"), base.network),
        forbids=tuple(sorted(forbids, key=lambda forbid: forbid.rule)),
        intents={name: load_oversight.with_implied_labels(intents[name], forbids) for name in sorted(intents)},
        oversight=load_oversight.oversight(top, base.oversight),
    )


def _capability(allowed: Collection[str]) -> Callable[[str], str]:
    def check(text: str) -> str:
        name = text.lower().removeprefix("cap_")
        if name in CAPABILITIES and name not in allowed:
            raise ValueError(f"{text!r} cannot be taken back once used, so only [sandbox] can grant it")
        if name not in allowed:
            raise ValueError(f"{text!r} is not one that leaves the floor whole. Choose from: {', '.join(allowed)}.")
        return name

    return check


def _limits(table: Table, base: Limits) -> Limits:
    return Limits(
        memory=table.value("memory", parse_size, base.memory),
        cpus=table.value("cpus", number(0.01, 4096, int, float), base.cpus),
        processes=table.value("processes", number(1, 4_000_000, int), base.processes),
    )


def _whole_tree(text: str) -> Pattern:
    pattern = spelling.pattern(text)
    if pattern.start == "workspace" or not pattern.names or any(len(name) != 1 for name in pattern.names):
        raise ValueError(f"{text!r} must be one file or folder outside the workspace, such as /opt/toolchain/**")
    return pattern


def _floor(table: Table, base: Floor, intent: Callable[[str], str]) -> Floor:
    table.only(
        "read", *_LIMIT_KEYS, "disk", "written", "cpu_time", "profile", "without", "capabilities", "agent_intents"
    )
    strict = table.value("profile", one_of(PROFILES), "strict" if base.strict else "default") == "strict"
    return replace(
        base,
        read=base.read + table.each("read", _whole_tree),
        limits=_limits(table, base.limits),
        stated=base.stated.union(key for key in _LIMIT_KEYS if key in table),
        disk=table.value("disk", parse_size, base.disk),
        written=table.value("written", parse_size, base.written),
        cpu_time=table.value("cpu_time", parse_duration, base.cpu_time),
        strict=strict,
        without=base.without.union(Group if strict else (), table.each("without", one_of(list(Group)))),
        capabilities=base.capabilities.union(table.each("capabilities", _capability(CAPABILITIES))),
        agent_intents=base.agent_intents.union(table.each("agent_intents", intent)),
    )


def _forbid(name: str, table: Table, intent: Callable[[str], str]) -> Forbid:
    table.only("about", "read", "write", "except", "except_new", "unless")
    template = spelling.template(())
    forbid = Forbid(
        rule=f"forbid.{name}",
        about=table.value("about", string, ""),
        read=table.each("read", template),
        write=table.each("write", template),
        excepted=table.each("except", template),
        except_new=table.each("except_new", template),
        unless=frozenset(table.each("unless", intent)),
    )
    if not forbid.read and not forbid.write and table.sound("read", "write"):
        table.complain(None, "forbids nothing. Give it `read` or `write` patterns.")
    return forbid


def _intent(name: str, table: Table) -> IntentRule:
    rights = ("read", "write", "exec", *load_network.INTENT_KEYS, "calls", "capabilities", "descriptor", *_LIMIT_KEYS)
    table.only("about", "enabled", "params", "ttl", "max_ttl", "fresh_home", *load_oversight.INTENT_KEYS, *rights)
    reach, braced = load_network.reach(table)
    params, host_params = {}, {}
    for key, entry in table.tables("params"):
        entry.only("within")
        if key in (*COMMON_PARAMETERS, *DESCRIPTOR_PARAMETERS, GIT, INDEXES, "name"):
            entry.complain(None, "this name has a built-in meaning. Choose another.")
        if key in braced:
            host_params[key] = entry.each("within", hosts.parse)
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
    max_ttl = table.value("max_ttl", parse_duration, 0.0)
    ttl = table.value("ttl", parse_duration, min(_DEFAULT_TTL, max_ttl or _DEFAULT_TTL))
    if 0 < max_ttl < ttl:
        table.complain("max_ttl", "must not be shorter than ttl. Raise it, or lower ttl.")
    template = spelling.template(params if table.sound("params") else None)
    return IntentRule(
        name=name,
        ttl=ttl,
        max_ttl=max_ttl or ttl,
        about=table.value("about", string, ""),
        params=params,
        read=table.each("read", template),
        write=table.each("write", template),
        exec=table.each("exec", template),
        reach=reach,
        host_params=host_params,
        uses_indexes=INDEXES in braced,
        calls=frozenset(table.each("calls", one_of(list(Group)))),
        capabilities=frozenset(table.each("capabilities", _capability(LEASED_CAPABILITIES))),
        descriptor=frozenset(table.each("descriptor", one_of((Access.READ, Access.WRITE)))),
        limits=_limits(table, Limits()),
        fresh_home=table.value("fresh_home", flag, False),
        approval=table.value("approval", flag, False),
        ask_on_denial=table.value("ask_on_denial", flag, False),
        labels=load_oversight.labels(table, "labels"),
        without_labels=load_oversight.labels(table, "without_labels"),
    )
