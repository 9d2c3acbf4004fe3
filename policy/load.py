"""Turns the bytes of a rules file into Rules, or says exactly what is wrong with them."""

import functools
import hashlib
import re
from collections.abc import Callable, Collection
from importlib import resources

from msgspec.structs import replace

from intentcage.policy import hosts, load_network, load_oversight, patterns
from intentcage.policy.document import Table, flag, number, one_of, string, suggestion
from intentcage.policy.network import INDEXES
from intentcage.policy.patterns import Pattern
from intentcage.policy.rules import GIT, Access, Floor, Forbid, Group, IntentRule, Limits, Parameter, Rules, Template
from intentcage.policy.units import parse_duration, parse_size

VERSION = 1
BUILT_IN = ("default", "strict")
COMMON_PARAMETERS = ("ttl", "uses", "why")
DESCRIPTOR_PARAMETERS = ("fd", "to", "access")

_DEFAULT_TTL = 60.0
_LIMIT_KEYS = ("memory", "cpus", "processes")
# A running process cannot be given a capability, so a lease has only what the broker can use on its behalf.
_LEASED_CAPABILITIES = ("net_bind_service",)
_FLOOR_CAPABILITIES = (*_LEASED_CAPABILITIES, "net_raw")


@functools.cache
def built_in(name: str = "default") -> Rules:
    return load(resources.files(__package__).joinpath(f"{name}.toml").read_bytes(), f"built-in {name}")


def load(raw: bytes, source: str) -> Rules:
    top = Table.parse(raw, source)
    top.only("version", "extends", "sandbox", "network", "forbid", "intent", *load_oversight.TABLES)
    if top.value("version", repr, "") != str(VERSION):
        raise top.error("version", f"this release reads files that begin with `version = {VERSION}`")
    base = top.value("extends", lambda name: built_in(one_of(BUILT_IN)(name)), Rules())

    intents = dict(base.intents)
    known = set(intents)
    for name, table in top.tables("intent"):
        if table.value("enabled", flag, True):
            intents[name] = _intent(name, table)
        elif name not in intents and len(table) == 1:
            raise table.error("enabled", f"there is no such intent to remove. {suggestion(name, known)}")
        else:
            intents.pop(name, None)
        known.add(name)
    forbids = base.forbids + tuple(_forbid(name, table, known) for name, table in top.tables("forbid"))
    return Rules(
        digest="sha256:" + hashlib.sha256(base.digest.encode() + raw).hexdigest(),
        floor=_floor(top.table("sandbox"), base.floor, intents),
        network=load_network.network_rules(top.table("network")),
        forbids=tuple(sorted(forbids, key=lambda forbid: forbid.rule)),
        intents={name: load_oversight.with_implied_labels(intents[name], forbids) for name in sorted(intents)},
        oversight=load_oversight.oversight(top, base.oversight),
    )


def _capability(allowed: Collection[str]) -> Callable[[str], str]:
    def check(text: str) -> str:
        name = text.lower().removeprefix("cap_")
        if name in _FLOOR_CAPABILITIES and name not in allowed:
            raise ValueError(f"{text!r} cannot be taken back once used, so only [sandbox] can grant it")
        if name not in allowed:
            raise ValueError(f"{text!r} is not one that leaves the floor whole. Choose from: {', '.join(allowed)}.")
        return name

    return check


def _pattern(text: str) -> Pattern:
    """Rules are stricter than intents: a forbid with a stray space or a foreign `~` would cover nothing."""
    if re.match(r"\s|~[^/]|\$\{?HOME\b", text) or re.search(r"(?<!\\)\s$", text):
        raise ValueError(
            f"the pattern {text!r} begins or ends with a space, `~name` or `$HOME`. "
            "Write `~/` for the caller's home, or put a backslash before the character if it is part of the name."
        )
    return patterns.parse(text)


def _template(parameters: Collection[str]) -> Callable[[str], Template]:
    def parse(text: str) -> Template:
        match = re.fullmatch(r"\{([\w-]+)\}(/.*)?", text, re.DOTALL)
        rest = "." + (match[2] or "") if match else text
        for name in (*parameters, GIT):
            if re.search(rf"(?<!\\)\{{{name}\}}", rest):
                raise ValueError(f"in {text!r}, {{{name}}} must stand alone or come first, before a slash")
        return Template(_pattern(rest), one_of([*parameters, GIT])(match[1]) if match else None)

    return parse


def _limits(table: Table, base: Limits) -> Limits:
    return Limits(
        memory=table.value("memory", parse_size, base.memory),
        cpus=table.value("cpus", number(0.01, 4096, int, float), base.cpus),
        processes=table.value("processes", number(1, 4_000_000, int), base.processes),
    )


def _whole_tree(text: str) -> Pattern:
    pattern = _pattern(text)
    if pattern.start == "workspace" or not pattern.names or any(len(name) != 1 for name in pattern.names):
        raise ValueError(f"{text!r} must be one file or folder outside the workspace, such as /opt/toolchain/**")
    return pattern


def _floor(table: Table, base: Floor, intents: Collection[str]) -> Floor:
    table.only(
        "read", *_LIMIT_KEYS, "disk", "written", "cpu_time", "profile", "without", "capabilities", "agent_intents"
    )
    strict = table.value("profile", one_of(BUILT_IN), "strict" if base.strict else "default") == "strict"
    return replace(
        base,
        read=base.read + table.each("read", _whole_tree),
        limits=_limits(table, base.limits),
        disk=table.value("disk", parse_size, base.disk),
        written=table.value("written", parse_size, base.written),
        cpu_time=table.value("cpu_time", parse_duration, base.cpu_time),
        strict=strict,
        without=base.without.union(Group if strict else (), table.each("without", one_of(list(Group)))),
        capabilities=base.capabilities.union(table.each("capabilities", _capability(_FLOOR_CAPABILITIES))),
        agent_intents=base.agent_intents.union(table.each("agent_intents", one_of(intents))),
    )


def _forbid(name: str, table: Table, intents: Collection[str]) -> Forbid:
    table.only("about", "read", "write", "except", "except_new", "unless")
    template = _template(())
    forbid = Forbid(
        rule=f"forbid.{name}",
        about=table.value("about", string, ""),
        read=table.each("read", template),
        write=table.each("write", template),
        excepted=table.each("except", template),
        except_new=table.each("except_new", template),
        unless=frozenset(table.each("unless", one_of(intents))),
    )
    if not forbid.read and not forbid.write:
        raise table.error(None, "forbids nothing. Give it `read` or `write` patterns.")
    return forbid


def _intent(name: str, table: Table) -> IntentRule:
    rights = ("read", "write", "exec", *load_network.INTENT_KEYS, "calls", "capabilities", "descriptor", *_LIMIT_KEYS)
    table.only("about", "enabled", "params", "ttl", "max_ttl", "fresh_home", *load_oversight.INTENT_KEYS, *rights)
    reach, braced = load_network.reach(table)
    params, host_params = {}, {}
    for key, entry in table.tables("params"):
        entry.only("within")
        if key in (*COMMON_PARAMETERS, *DESCRIPTOR_PARAMETERS, GIT, INDEXES, "name"):
            raise entry.error(None, "this name has a built-in meaning. Choose another.")
        if key in braced:
            host_params[key] = entry.each("within", hosts.parse)
        else:
            params[key] = Parameter(entry.each("within", _pattern))
        if not entry.each("within", str):
            raise entry.error(None, 'needs `within`, the most that it may name, such as { within = ["src/**"] }')
    for key in set(braced) - {*host_params, INDEXES}:
        raise table.error("connect", f"{{{key}}} is not one of its params. {suggestion(key, [*params, INDEXES])}")
    reachable = [*reach.hosts, *(pattern for within in host_params.values() for pattern in within)]
    for key, narrowing in (("requests", reach.requests), ("credentials", reach.credentials)):
        for each in narrowing:  # a misspelt host would leave the real one wide open
            if INDEXES not in braced and not any(map(each.host.overlaps, reachable)):
                raise table.error(key, f"{each.host} is not a host that `connect` reaches")
    max_ttl = table.value("max_ttl", parse_duration, 0.0)
    ttl = table.value("ttl", parse_duration, min(_DEFAULT_TTL, max_ttl or _DEFAULT_TTL))
    if 0 < max_ttl < ttl:
        raise table.error("max_ttl", "must not be shorter than ttl")
    template = _template(params)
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
        capabilities=frozenset(table.each("capabilities", _capability(_LEASED_CAPABILITIES))),
        descriptor=frozenset(table.each("descriptor", one_of((Access.READ, Access.WRITE)))),
        limits=_limits(table, Limits()),
        fresh_home=table.value("fresh_home", flag, False),
        approval=table.value("approval", flag, False),
        ask_on_denial=table.value("ask_on_denial", flag, False),
        labels=load_oversight.labels(table, "labels"),
        without_labels=load_oversight.labels(table, "without_labels"),
    )
