"""Turns an intent into the rights that the rules grant for it, or refuses it."""

import re
from collections.abc import Iterator, Mapping, Sequence

import msgspec

from intentcage.policy import hosts, patterns, ports, remotes
from intentcage.policy.beyond import beside, forges, local
from intentcage.policy.network import READING_METHODS, Level, NetworkRules, Reach, RequestRule
from intentcage.policy.patterns import Pattern
from intentcage.policy.places import Had, Layer, Places
from intentcage.policy.public_indexes import paths_at
from intentcage.policy.rules import (
    COMMON_PARAMETERS,
    DESCRIPTOR_PARAMETERS,
    IGNORED,
    IMAGE,
    Access,
    Group,
    IntentRule,
    Limits,
    Rules,
)
from intentcage.policy.suggestions import suggestion
from intentcage.protocol.errands import Errand, ErrandKind
from intentcage.protocol.units import format_duration, parse_duration
from intentcage.protocol.words import shown

MOST_VALUES = 10_000
MOST_PORTS = 32
LONGEST_WHY = 8192
HIGHEST_DESCRIPTOR = 1023
NO_RULE = "none"

_NO_SIGNING = (
    "this sandbox cannot sign. That takes user.signingKey or commit.gpgSign in your git settings, a Python client or "
    "the command line on the daemon's machine, and no image, microVM or WebAssembly"
)
_DIRECTIONS = {"read": {Access.READ}, "write": {Access.WRITE}, "both": {Access.READ, Access.WRITE}}

Params = Mapping[str, Sequence[str]]


class Refusal(Exception):
    def __init__(self, rule: str, reason: str) -> None:
        super().__init__(reason)
        self.rule = rule
        self.reason = reason


class RuledOut(Refusal):
    """It follows from the rules, the intent and the sandbox's labels alone, so a replay can decide it again."""


class Handover(msgspec.Struct, frozen=True):
    """The right to one descriptor of the controller's."""

    number: int  # what it is called in a command that starts with it
    allowed: frozenset[Access]
    asked: frozenset[Access]  # empty: whatever the descriptor is open for, as far as allowed


class Rights(msgspec.Struct, frozen=True):
    intent: str
    rule: str
    ttl: float
    max_ttl: float
    why: str = ""
    uses: int | None = None
    read: tuple[Pattern, ...] = ()
    write: tuple[Pattern, ...] = ()
    ignored: int = 0  # so many at the end of `write` come from `{ignored}`, and hold but for `not_ignored`
    not_ignored: tuple[Pattern, ...] = ()
    named: tuple[Pattern, ...] = ()  # what the intent's own parameters name
    in_image: tuple[Pattern, ...] = ()  # what may be written, as far as `layer` holds it
    layer: Layer = Layer()
    exec: tuple[Pattern, ...] = ()
    placeholders: tuple[Pattern, ...] = ()
    reach: Reach = Reach()
    calls: frozenset[Group] = frozenset()
    capabilities: frozenset[str] = frozenset()
    limits: Limits = Limits()
    handover: Handover | None = None
    fresh_home: bool = False
    cache: bool = False
    labels: frozenset[str] = frozenset()
    outside: bool = False  # its paths get the workspace's forbids
    on_use: bool = False  # a call asked for them, and nobody else


def grant(rules: Rules, places: Places, name: str, params: Params, why: str, *, with_command: bool) -> Rights:
    """`with_command`: the lease comes with a command's start, so without a ttl it may last to max_ttl."""
    rule = rules.intents.get(name)
    if rule is None:
        raise RuledOut(NO_RULE, f"the rules have no intent {name[:80]!r}. {suggestion(name[:80], rules.intents)}")
    try:
        return _grant(rule, rules.network, places, params, why, with_command)
    except ValueError as problem:
        raise RuledOut(rule.rule, str(problem)) from None


def _grant(
    rule: IntentRule, network: NetworkRules, places: Places, params: Params, why: str, with_command: bool
) -> Rights:
    known = [*rule.parameters, *COMMON_PARAMETERS]
    known += DESCRIPTOR_PARAMETERS if rule.descriptor else ["access"] if rule.host_params else ()
    for key in params:
        if key not in known:
            raise ValueError(f"it has no parameter {key[:80]!r}. {suggestion(key[:80], known)}")
    why = why or ",".join(params.get("why", ()))
    if len(why) > LONGEST_WHY:
        raise Refusal(rule.rule, f"why has at most {LONGEST_WHY} characters")
    ttl = rule.max_ttl if with_command else rule.ttl
    if "ttl" in params:
        ttl = parse_duration(_single(params, "ttl"))
        if ttl > rule.max_ttl:
            raise ValueError(f"ttl={format_duration(ttl)} is beyond its max_ttl of {format_duration(rule.max_ttl)}")
    values = {key: _paths(key, _several(params, key), rule, places) for key in rule.params}
    of_git = [template for template in rule.write if template.parameter == IGNORED and IGNORED not in values]
    ignored = places.expand(of_git)
    of_image = [each for each in rule.read + rule.write if each.parameter == IMAGE and IMAGE not in values]
    rights = Rights(
        intent=rule.name,
        rule=rule.rule,
        ttl=ttl,
        max_ttl=rule.max_ttl,
        why=why,
        uses=_whole(params, "uses", 1, 10**9) if "uses" in params else None,
        read=places.expand([template for template in rule.read if template not in of_image], values),
        write=places.expand([template for template in rule.write if template not in of_git + of_image], values)
        + ignored,
        in_image=places.expand(template for template in rule.write if template in of_image),
        layer=places.layer,
        ignored=len(ignored),
        not_ignored=places.ignored.excepted if ignored else (),
        named=tuple(pattern for some in values.values() for pattern in some),
        exec=places.expand(rule.exec, values),
        placeholders=places.expand(rule.placeholders, values),
        reach=_reach(rule, network, places, params),
        calls=rule.calls,
        capabilities=rule.capabilities,
        limits=rule.limits,
        handover=_handover(rule, params) if rule.descriptor else None,
        fresh_home=rule.fresh_home,
        cache=rule.cache,
        labels=rule.labels,
        outside=rule.outside,
    )
    for writing, some in ((False, rights.read), (True, rights.write)) if rule.outside else ():
        for path in dict.fromkeys(pattern.prefix for pattern in some):
            if reason := beside.objection_to_leasing(path, places, writing=writing):
                raise ValueError(f"{shown(path[:300])} {reason}")
    return _narrowed(rights, params.get("without", ()))


def _narrowed(rights: Rights, without: Sequence[str]) -> Rights:
    """The labels stay, so that asking for less never slips past a combination."""
    if set(without) - {"write", "network"} or (without and rights.handover):
        raise ValueError("without takes write and network, and not for a descriptor")
    if "write" in without:
        read = tuple(dict.fromkeys(rights.read + rights.write[: len(rights.write) - rights.ignored]))
        rights = msgspec.structs.replace(rights, read=read, write=(), in_image=(), ignored=0, cache=False)
    return msgspec.structs.replace(rights, reach=Reach()) if "network" in without else rights


def gives_all(new: Rights, old: Rights) -> bool:
    """Whether `new` has every right of `old`, for however long. Where that is hard to tell, the answer is no."""
    lists = ((new.read, old.read), (new.write, old.write), (new.exec, old.exec), (new.reach.hosts, old.reach.hosts))
    return (
        all(set(more) >= set(fewer) for more, fewer in (*lists, (new.in_image, old.in_image)))
        and set(new.placeholders) >= set(old.placeholders)
        and msgspec.structs.replace(new.reach, hosts=old.reach.hosts) == old.reach
        and new.calls >= old.calls
        and new.capabilities >= old.capabilities
        and new.limits.raised(old.limits) == new.limits
        and (new.handover, new.fresh_home) == (old.handover, old.fresh_home)
        and new.labels <= old.labels
    )


def _single(params: Params, key: str) -> str:
    if len(params.get(key, ())) != 1:
        raise ValueError(f"{key} needs exactly one value")
    return params[key][0]


def _whole(params: Params, key: str, least: int, most: int) -> int:
    text = _single(params, key)
    if not re.fullmatch(r"[0-9]{1,10}", text) or not least <= int(text) <= most:
        raise ValueError(f"{key} must be a whole number from {least} to {most}, not {text[:40]!r}")
    return int(text)


def _several(params: Params, key: str) -> Sequence[str]:
    if not 0 < len(params.get(key, ())) <= MOST_VALUES:
        raise ValueError(f"it needs {key}=..., with 1 to {MOST_VALUES} values")
    return params[key]


def _reach(rule: IntentRule, network: NetworkRules, places: Places, params: Params) -> Reach:
    named = list(rule.reach.hosts)
    for key, within in rule.host_params.items():
        for pattern in map(hosts.parse, _several(params, key)):
            if not any(ceiling.contains(pattern) for ceiling in within):
                public = (
                    " (`*` is any name or public address)" if any(ceiling.name == "*" for ceiling in within) else ""
                )
                raise ValueError(f"{key}={pattern} is not within {', '.join(map(str, within))}{public}")
            named.append(pattern)
    if network.level is Level.NONE and rule.has_network:
        raise ValueError('the network\'s level is "none"')
    for pattern in named:
        if not network.admits(pattern):
            raise ValueError(f"{pattern} is not among the hosts that [network] lists")
    indexes = tuple(filter(network.admits, places.indexes)) if rule.uses_indexes else ()
    sources = [each for each in places.sources if rule.uses_indexes and network.admits(each) and each not in indexes]
    repositories, errands = _remotes(rule, network, places) if rule.remotes else ([], [])
    if rule.signs:
        if Errand(ErrandKind.SIGN) not in places.errands:
            raise Refusal(rule.rule, _NO_SIGNING)
        errands.append(Errand(ErrandKind.SIGN))
    servers = list(dict.fromkeys(_servers(rule, network, params)))
    on_loopback = [local.as_host(each) for each in servers if isinstance(each, int)]
    sockets = [each for each in servers if isinstance(each, bytes)]
    writing = rule.forge == forges.WRITE
    apis = _forges(rule, network, places) if rule.forge else []
    api_hosts = [host for _, host in apis]
    submodules = remotes.usable(places.submodules) if rule.remotes else []
    remote_hosts = tuple(dict.fromkeys(remote.host for remote in repositories))
    ceilings = [*rule.reach.hosts, *(ceiling for within in rule.host_params.values() for ceiling in within)]
    return msgspec.structs.replace(
        rule.reach,
        hosts=(*named, *indexes, *sources, *remote_hosts, *api_hosts, *on_loopback),
        sockets=(*rule.reach.sockets, *sockets),
        local=(*on_loopback, *sockets),
        errands=tuple(errands),
        forges=tuple(apis),
        publish=tuple(dict.fromkeys((*rule.reach.publish, *_ports(rule, params)))),
        requests=(
            *rule.reach.requests,
            *(RequestRule(x, READING_METHODS, paths_at(x, places.index_paths)) for x in (*indexes, *sources)),
            *(each for remote in repositories for each in remote.requests(rule.remotes)),
            *(each for remote in submodules if remote.host in remote_hosts for each in remote.requests(remotes.PULL)),
            *(each for forge in dict(apis) for each in forges.requests(forge, writing=writing)),
        ),
        private=(*network.private, *(pattern for pattern in ceilings if pattern.network)),
        indexes=indexes,
        remotes=(*remote_hosts, *api_hosts),
        only_reads=_only_reads(rule, params),
    )


def _only_reads(rule: IntentRule, params: Params) -> bool:
    if rule.descriptor or "access" not in params:
        return False
    if (text := _single(params, "access")) not in ("read", "write"):
        raise ValueError(f"access must be read or write, not {text[:40]!r}")
    return text == "read"


def _ports(rule: IntentRule, params: Params) -> Iterator[tuple[int, int]]:
    for key, within in rule.port_params.items():
        if len(texts := _several(params, key)) > MOST_PORTS:
            raise ValueError(f"{key} has at most {MOST_PORTS} values")
        for outer, inner in (ports.published(text[:40]) for text in texts):
            if outer and not any(first <= outer <= last for first, last in within):
                raise ValueError(f"{key}={outer} is not within {', '.join(map(ports.spelt, within))}")
            yield outer, inner


def _servers(rule: IntentRule, network: NetworkRules, params: Params) -> Iterator[local.Server]:
    yield from (local.parse(text) for text in rule.local if not text.startswith("{"))
    for key, within in rule.local_params.items():
        if len(texts := _several(params, key)) > MOST_PORTS:
            raise ValueError(f"{key} has at most {MOST_PORTS} values")
        for server in map(local.parse, texts):
            name = local.spelt(server)
            if not any(local.is_within(server, each) for each in within):
                raise ValueError(f"{key}={name} is not within {', '.join(within)}")
            if reason := local.objection(server):
                raise ValueError(f"no sandbox gets {key}={name}, since {reason}")
            is_listed = isinstance(server, int) and network.admits(local.as_host(server, hosts.HOST))
            if network.level is Level.LISTED and not is_listed:
                raise ValueError(f"{key}={name} is not among the ports of {hosts.HOST} that [network] lists")
            yield server


def _remotes(rule: IntentRule, network: NetworkRules, places: Places) -> tuple[list[remotes.WebRemote], list[Errand]]:
    """Those on the web, and the errands for those that the caller's ssh reaches."""
    on_the_web = remotes.usable(places.remotes)
    kinds = (ErrandKind.FETCH, ErrandKind.PUSH) if rule.remotes == remotes.PUSH else (ErrandKind.FETCH,)
    over_ssh = {each: host for each in places.errands if each.kind in kinds and (host := remotes.ssh_host(each.target))}
    if not (every := [*over_ssh.values(), *(remote.host for remote in on_the_web)]):
        raise Refusal(rule.rule, remotes.NONE_USABLE)
    if not any(map(network.admits, every)):
        raise ValueError(f"its remote's host {every[0]} is not among the hosts that [network] lists")
    errands = [each for each, host in over_ssh.items() if network.admits(host)]
    return [remote for remote in on_the_web if network.admits(remote.host)], errands


def _forges(rule: IntentRule, network: NetworkRules, places: Places) -> list[tuple[str, hosts.HostPattern]]:
    writing = rule.forge == forges.WRITE
    if not (found := [(each, host) for each in places.forges for host in forges.api_hosts(each, writing=writing)]):
        raise Refusal(rule.rule, forges.NONE_USABLE)
    if not (admitted := [each for each in found if network.admits(each[1])]):
        raise ValueError(f"{found[0][1]} is not among the hosts that [network] lists")
    return admitted


def _paths(key: str, texts: Sequence[str], rule: IntentRule, places: Places) -> list[Pattern]:
    within = rule.params[key].within
    ceilings = [*places.bind_all(within)]
    for folder in places.beside if not rule.write else ():
        if folder.had is Had.SHOWN:
            ceilings += (each.beneath(Pattern.exact(folder.path)) for each in within if each.start == "workspace")
    found = [places.bind(patterns.parse(text)) for text in texts]
    for text, pattern in zip(texts, found, strict=True):
        if not any(patterns.contains(ceiling, pattern) for ceiling in ceilings):
            allowed = ", ".join(
                str(each) if each.names or each.start != "workspace" else "the workspace" for each in within
            )
            raise ValueError(f"{key}={text!r} is not within {allowed}")
    return found


def _handover(rule: IntentRule, params: Params) -> Handover:
    _whole(params, "fd", 0, 2**31 - 1)
    asked: set[Access] = set()
    if "access" in params:
        text = _single(params, "access")
        if text not in _DIRECTIONS:
            raise ValueError(f"access must be read, write or both, not {text[:40]!r}")
        asked = _DIRECTIONS[text]
        if not asked <= rule.descriptor:
            raise ValueError(f"access={text} is more than it allows")
    number = _whole(params, "to" if "to" in params else "fd", 0, HIGHEST_DESCRIPTOR)
    return Handover(number, rule.descriptor, frozenset(asked))
