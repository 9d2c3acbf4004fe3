"""Warnings about rules that load: those that can never apply, that a forbid cancels, or that are dangerously wide."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from intentcage.policy import hosts, patterns
from intentcage.policy.beyond import local
from intentcage.policy.files.document import Document
from intentcage.policy.files.source import Keys, Problem
from intentcage.policy.files.spelling import spelt
from intentcage.policy.hosts import HostPattern
from intentcage.policy.matcher import Matcher
from intentcage.policy.network import Level
from intentcage.policy.oversight import PRIVATE, WAY_OUT
from intentcage.policy.patterns import ANY_NAMES, Pattern, contains, may_overlap
from intentcage.policy.places import IMAGINED
from intentcage.policy.rules import GIT, STDLIB, Access, Forbid, Group, IntentRule, Rules, Template
from intentcage.protocol.units import format_duration

NEVER, CANCELLED, WIDE = "never applies", "cancelled", "wide"
_NOT_HTTP = {
    port: service
    for service, ports in {
        "FTP": [21], "ssh": [22], "SMTP": [25, 465, 587], "DNS": [53], "POP": [110, 995], "IMAP": [143, 993],
        "LDAP": [389, 636], "SQL Server": [1433], "Oracle": [1521], "MQTT": [1883, 8883], "MySQL": [3306],
        "PostgreSQL": [5432], "AMQP": [5671, 5672], "Redis": [6379], "Cassandra": [9042], "Kafka": [9092],
        "git's own protocol": [9418], "memcached": [11211], "MongoDB": [27017],
    }.items()
    for port in ports
}  # fmt: skip

_LONG_LEASE = 86400
_HOLDS_MUCH = tuple(map(patterns.parse, ("/home/*", "/root", "/var/lib", "/var/log", "/run", "~/.config", "~/.local")))
_SYSTEM = tuple(map(patterns.parse, ("/etc", "/usr", "/bin", "/sbin", "/lib", "/boot", "/var/spool")))


class _Finding(NamedTuple):
    keys: Keys
    kind: str
    message: str
    item: str | None = None


def _ceilings(rule: IntentRule, templates: Iterable[Template]) -> Iterator[tuple[Pattern, str | None]]:
    """The most that these can name, each with the parameter through which it does."""
    for template in templates:
        if template.parameter in rule.params:
            for within in rule.params[template.parameter].within:
                yield template.pattern.beneath(within), template.parameter
        else:
            yield _plain(template), None


def _plain(template: Template) -> Pattern:
    """With one of the paths that a built-in parameter stands for."""
    if template.parameter is None:
        return template.pattern
    name = {GIT: b".git", STDLIB: b"argparse.py"}.get(template.parameter, b"ignored")
    return template.pattern.beneath(Pattern(((name,),), "workspace"))


def _could_meet(one: Pattern, other: Pattern) -> bool:
    """A workspace may lie anywhere."""
    return one.start != other.start or may_overlap(one, other)


def _too_wide(pattern: Pattern, access: Access) -> str | None:
    if pattern.start == "workspace":
        return None
    if not pattern.names or len(pattern.names[0]) != 1:
        return "reaches all through " + ("the caller's home" if pattern.start == "home" else "the host")
    if any(contains(pattern, place) for place in _HOLDS_MUCH):
        return "holds much that belongs to other programs or people"
    if access is Access.WRITE and any(contains(place, pattern) for place in _SYSTEM):
        return "lets a command change what the host runs"
    return None


def _host_too_wide(pattern: HostPattern, *, fixed: bool) -> str | None:
    """The ceiling of a parameter may be any host, since each lease names its own."""
    network = pattern.network
    many_ports = pattern.ports[0][1] - pattern.ports[0][0] > 1000
    if network and network.prefixlen and hosts.is_metadata(network.network_address):
        return "is where a cloud hands out the machine's credentials"
    if pattern.name == hosts.HOST and many_ports:
        return "reaches most services of the host"
    if fixed and ((network and network.prefixlen < 8) or (pattern.name[:1] == "*" and pattern.name.count(".") < 2)):
        return "reaches hosts that anyone can set up"
    return None


class _Lint:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._forbidden = Matcher(
            (pattern, (number, pattern, access))
            for number, forbid in enumerate(rules.forbids)
            for access, templates in ((Access.READ, forbid.read), (Access.WRITE, forbid.write))
            for pattern in IMAGINED.expand(templates)
        )

    def _against(self, pattern: Pattern, access: Access) -> Iterator[Forbid]:
        """The forbids that cover all of a pattern."""
        bound = IMAGINED.bind(pattern)
        tags = self._forbidden.covering(b"/" + b"/".join(b"\0".join(name) or b"\0" for name in bound.names))
        for number in sorted({n for n, p, a in tags if a in (Access.READ, access) and contains(p, bound)}):
            forbid = self._rules.forbids[number]
            # One such as `**/node_modules` overlaps all patterns, and rescues none.
            if not any(
                contains(each, bound) or (ANY_NAMES not in each.names and may_overlap(each, bound))
                for each in IMAGINED.expand(forbid.excepted)
            ):
                yield forbid

    def _path(self, keys: Keys, pattern: Pattern, access: Access, intent: str = "") -> Iterator[_Finding]:
        shown = spelt(pattern)
        if forbid := next((each for each in self._against(pattern, access) if intent not in each.unless), None):
            way_out = "`unless`" if intent else "`except`"
            yield _Finding(keys, CANCELLED, f"{forbid.rule} forbids {shown}. Remove it, or use that {way_out}.", shown)
        elif reason := _too_wide(pattern, access):
            yield _Finding(keys, WIDE, f"{shown} {reason}. Name the folders that the work needs.", shown)

    def _paths(self, rule: IntentRule, keys: Keys) -> Iterator[_Finding]:
        lifted = [forbid for forbid in self._rules.forbids if rule.name in forbid.unless and forbid.read]
        for access, templates in ((Access.READ, rule.read), (Access.WRITE, rule.write)):
            for pattern, parameter in _ceilings(rule, templates):
                place = (*keys, "params", parameter) if parameter else (*keys, access)
                found = [] if rule.outside and rule.mandate else list(self._path(place, pattern, access, rule.name))
                shown = spelt(pattern)
                yield from found
                whole = pattern.start == "workspace" and all(not any(name) for name in pattern.names)
                if whole and not parameter and (access is Access.WRITE or lifted):
                    message = f'{shown} is the whole workspace. Take a parameter, as in {access} = ["{{paths}}"].'
                    yield _Finding(place, WIDE, message, shown)
                elif access is Access.READ and pattern.start == "workspace" and not lifted and not found:
                    message = f"the floor lets every command read {shown}. Remove it, or add a forbid with `unless`."
                    yield _Finding(place, NEVER, message, shown)

    def _network(self, rule: IntentRule, keys: Keys) -> Iterator[_Finding]:
        network = self._rules.network
        reach = rule.reach
        if network.level is Level.NONE and rule.has_network:
            yield _Finding(keys, CANCELLED, 'the network\'s level is "none", so it is always refused. Remove it.')
            return
        named = [(each, (*keys, "connect")) for each in reach.hosts]
        named += [(each, (*keys, "params", key)) for key, within in rule.host_params.items() for each in within]
        for pattern, place in named:
            fixed = place[-1] == "connect"
            if not network.admits(pattern) and (fixed or not any(map(pattern.overlaps, network.hosts))):
                yield _Finding(place, CANCELLED, f"[network] does not list {pattern}. Add it there.", str(pattern))
            elif reason := _host_too_wide(pattern, fixed=fixed):
                yield _Finding(place, WIDE, f"{pattern} {reason}. Name the host and the port.", str(pattern))
        servers: list[tuple[str, local.Server]] = [("connect", path) for path in reach.sockets]
        for key, server in servers + [("local", local.parse(text)) for text in rule.local if text[0] != "{"]:
            if local.objection(server):
                yield _Finding((*keys, key), WIDE, f"{local.spelt(server)} gives control of the host. Remove it.")
        if not rule.has_network:
            if reach.max_sent:
                yield _Finding((*keys, "max_sent"), NEVER, "the intent reaches no host. Give it `connect`.")
        elif PRIVATE in rule.labels and WAY_OUT in rule.labels and not rule.approval:
            if not any(each.labels <= rule.labels for each in self._rules.oversight.combinations):
                yield _Finding(keys, WIDE, "it gives private data and a way out at once. Set `approval = true`.")

    def _in_floor(self, rule: IntentRule, keys: Keys) -> Iterator[_Finding]:
        floor = self._rules.floor
        if rule.exec and Group.PROGRAMS not in floor.without:
            message = 'the floor runs any program. Put without = ["programs"] under [sandbox].'
            yield _Finding((*keys, "exec"), NEVER, message)
        for group in sorted(rule.calls - floor.without):
            yield _Finding((*keys, "calls"), NEVER, f"the floor has {group}. Add it to `without` under [sandbox].")
        for name in sorted(rule.capabilities & floor.capabilities):
            yield _Finding((*keys, "capabilities"), NEVER, f"the floor has {name}. Remove one of the two.")
        for key in rule.limits.__struct_fields__:
            if 0 < getattr(rule.limits, key) <= getattr(floor.limits, key):
                yield _Finding((*keys, key), NEVER, "a lease only raises a limit. Lower it under [sandbox].")

    def intent(self, rule: IntentRule) -> Iterator[_Finding]:
        keys = ("intent", rule.name)
        templates = rule.read + rule.write + rule.exec + rule.placeholders
        yield from self._paths(rule, keys)
        yield from self._network(rule, keys)
        yield from self._in_floor(rule, keys)
        for key in rule.params.keys() - {template.parameter for template in templates}:
            yield _Finding((*keys, "params", key), NEVER, f'nothing uses it. Write "{{{key}}}" where it should stand.')
        others = rule.has_network or rule.signs or rule.calls or rule.capabilities
        if not (templates or others or rule.descriptor or rule.fresh_home or rule.limits != type(rule.limits)()):
            yield _Finding(keys, NEVER, "it grants nothing. Give it `read`, `write` or `connect`.")
        if rule.max_ttl > _LONG_LEASE:
            message = f"a lease may last {format_duration(rule.max_ttl)}. Keep it to the length of one step."
            yield _Finding((*keys, "max_ttl"), WIDE, message)
        who = self._rules.oversight.approvals
        if (rule.approval or rule.ask_on_denial) and not (who.caller or who.operators or who.uids or who.gids):
            yield _Finding(keys, NEVER, "nobody may approve it. Name someone under [approvals].")
        if rule.name in self._rules.floor.agent_intents and PRIVATE in rule.labels and not rule.approval:
            message = f"an agent may give itself private data through {rule.name}. Let that intent need approval."
            yield _Finding(("sandbox", "agent_intents"), WIDE, message, rule.name)

    def forbid(self, forbid: Forbid) -> Iterator[_Finding]:
        keys = ("forbid", forbid.rule.partition(".")[2])
        covered = [
            (key, _plain(each)) for key, some in (("read", forbid.read), ("write", forbid.write)) for each in some
        ]
        for key, pattern in covered:
            shown = spelt(pattern)
            pieces = b"".join(piece for name in pattern.names for piece in name)
            if any(contains(IMAGINED.bind(_plain(each)), IMAGINED.bind(pattern)) for each in forbid.excepted):
                yield _Finding((*keys, key), CANCELLED, f"`except` takes back all of {shown}. Narrow that.", shown)
            elif b"*" in pieces or b"," in pieces:
                message = f"{shown} covers only a name with that very star or comma. Use `/`, and one pattern a string."
                yield _Finding((*keys, key), NEVER, message)
            elif pattern.start == "workspace" and len(pattern.names) == 1 and len(pattern.names[0]) > 1:
                if any(pattern.names[0]) and not pattern.names[0][0]:
                    message = f"{shown} covers only the top of the workspace. For any depth, write **/{shown}."
                    yield _Finding((*keys, key), NEVER + " below the top", message, shown)
        for excepted in (each.pattern for each in forbid.excepted if each.parameter is None):
            if not any(_could_meet(excepted, pattern) for _, pattern in covered):
                message = f"this forbid does not cover {spelt(excepted)}. Correct it, or remove it."
                yield _Finding((*keys, "except"), NEVER, message, spelt(excepted))
        for rule in (self._rules.intents[name] for name in sorted(forbid.unless) if name in self._rules.intents):
            reached = [pattern for pattern, _ in _ceilings(rule, rule.write + rule.read if forbid.read else rule.write)]
            if not any(_could_meet(one, other) for one in reached for _, other in covered):
                message = f"{rule.name} grants nothing that this forbid covers. Add those paths to it."
                yield _Finding((*keys, "unless"), NEVER, message, rule.name)

    def settings(self) -> Iterator[_Finding]:
        rules = self._rules
        for pattern in rules.floor.read:
            yield from self._path(("sandbox", "read"), pattern, Access.READ)
        if not any(forbid.read for forbid in rules.forbids):
            message = 'nothing forbids reading secrets such as .env. Add extends = "default".'
            yield _Finding(("version",), WIDE, message)
        for host in rules.network.private:
            if reason := _host_too_wide(host, fixed=False):
                yield _Finding(("network", "private"), WIDE, f"{host} {reason}. Remove it.", str(host))
        if 0 < rules.oversight.quota.memory < rules.floor.limits.memory:
            message = "it is less than one sandbox has, so none can start. Lower `memory` under [sandbox]."
            yield _Finding(("quota", "memory"), CANCELLED, message)
        given = frozenset[str]().union(*(rule.labels for rule in rules.intents.values()))
        for each in rules.oversight.combinations:
            if not each.labels & given:
                message = "no intent has any of these labels. Give them to the intents that they fit."
                yield _Finding(tuple(each.rule.split(".")), NEVER, message)


def warnings(rules: Rules, document: Document) -> list[Problem]:
    """Only of what stands in the document: its author cannot change what it extends."""
    lint = _Lint(rules)
    own = document.values
    found = list(lint.settings())
    for forbid in rules.forbids:
        found += lint.forbid(forbid)
    for rule in rules.intents.values():
        found += lint.intent(rule)
    if rules.floor.hosted:  # a machine has nothing of the host's, so only its way out can be too wide
        reaching = {("intent", name) for name, rule in rules.intents.items() if rule.reach or rule.uses_indexes}
        found = [each for each in found if each.kind != WIDE or tuple(each.keys[:2]) in reaching]
    return sorted(
        {
            document.locate(each.keys, f"{each.kind}: {each.message}", each.item)
            for each in found
            if each.keys[0] in own and (len(each.keys) == 1 or each.keys[1] in own[each.keys[0]])
        }
    )


def errors(rules: Rules, document: Document) -> list[Problem]:
    """What loads, since released rules may have it, and can never work."""
    found = []
    for rule in rules.intents.values():
        reachable = [*rule.reach.hosts, *(each for within in rule.host_params.values() for each in within)]
        for host in (each.host for each in rule.reach.credentials):
            for port, service in _NOT_HTTP.items():
                only = ((port, port),)
                ports = {each.ports for each in reachable if each.name == host.name}
                if host.ports == only or ports == {only}:
                    cause = f"the port {port} speaks {service}, and a credential can only be added to HTTP requests"
                    found.append(document.locate(("intent", rule.name, "credentials"), cause))
    return found
