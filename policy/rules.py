"""The rules as values, after a rules file was read and checked."""

import enum

import msgspec

from intentcage.policy.hosts import HostPattern
from intentcage.policy.network import NetworkRules, Reach
from intentcage.policy.oversight import Oversight
from intentcage.policy.patterns import Pattern

GIT = "git"
"""`{git}` in a pattern: the git folders that belong to the workspace, wherever they lie."""

CAPABILITIES = ("net_bind_service", "net_raw")
COMMON_PARAMETERS = ("ttl", "uses", "why", "without")
DESCRIPTOR_PARAMETERS = ("fd", "to", "access")


class Access(enum.StrEnum):
    READ = "read"
    WRITE = "write"
    EXEC = "exec"
    CONNECT = "connect"
    CALL = "call"
    CAPABILITY = "capability"


class Group(enum.StrEnum):
    """System calls that rules can take out of the floor and lease back."""

    PROCESSES = "processes"
    PROGRAMS = "programs"
    SOCKETS = "sockets"
    TRACING = "tracing"


class Template(msgspec.Struct, frozen=True):
    """A pattern, beneath each value of a parameter if it begins with `{parameter}`."""

    pattern: Pattern
    parameter: str | None = None


class Limits(msgspec.Struct, frozen=True):
    """Zero stands for a limit that is not set here."""

    memory: int = 0
    cpus: float = 0
    processes: int = 0

    def raised(self, other: "Limits") -> "Limits":
        return Limits(max(self.memory, other.memory), max(self.cpus, other.cpus), max(self.processes, other.processes))


class Floor(msgspec.Struct, frozen=True):
    read: tuple[Pattern, ...] = ()
    limits: Limits = Limits(memory=4 * 2**30, cpus=4, processes=1024)
    stated: frozenset[str] = frozenset()  # which of those the rules set. Such a one is never dropped
    disk: int = 2 * 2**30
    written: int = 32 * 2**30  # into host trees, by the whole sandbox
    cpu_time: float = 0  # for each command. Zero stands for no limit
    strict: bool = False
    without: frozenset[Group] = frozenset()
    capabilities: frozenset[str] = frozenset()
    agent_intents: frozenset[str] = frozenset()


class Forbid(msgspec.Struct, frozen=True):
    rule: str
    about: str = ""
    read: tuple[Template, ...] = ()
    write: tuple[Template, ...] = ()
    excepted: tuple[Template, ...] = ()
    except_new: tuple[Template, ...] = ()
    unless: frozenset[str] = frozenset()


class PathParameter(msgspec.Struct, frozen=True):
    within: tuple[Pattern, ...]


class IntentRule(msgspec.Struct, frozen=True):
    name: str
    ttl: float
    max_ttl: float
    about: str = ""
    params: dict[str, PathParameter] = {}
    read: tuple[Template, ...] = ()
    write: tuple[Template, ...] = ()
    exec: tuple[Template, ...] = ()
    reach: Reach = Reach()
    host_params: dict[str, tuple[HostPattern, ...]] = {}  # each with its `within`
    uses_indexes: bool = False
    calls: frozenset[Group] = frozenset()
    capabilities: frozenset[str] = frozenset()
    descriptor: frozenset[Access] = frozenset()
    limits: Limits = Limits()
    fresh_home: bool = False
    approval: bool = False
    ask_on_denial: bool = False
    labels: frozenset[str] = frozenset()
    without_labels: frozenset[str] = frozenset()

    @property
    def rule(self) -> str:
        return f"intent.{self.name}"


class Rules(msgspec.Struct, frozen=True):
    digest: str = ""
    floor: Floor = Floor()
    network: NetworkRules = NetworkRules()
    forbids: tuple[Forbid, ...] = ()
    intents: dict[str, IntentRule] = {}
    oversight: Oversight = Oversight()

    def outside(self) -> list[tuple[Pattern, Access]]:
        """The most that leases could name outside the workspace."""
        found = []
        for rule in self.intents.values():
            for access, templates in ((Access.READ, rule.read + rule.write), (Access.WRITE, rule.write)):
                for template in templates:
                    if template.parameter in rule.params:
                        found += [(pattern, access) for pattern in rule.params[template.parameter].within]
                    elif template.parameter is None:
                        found.append((template.pattern, access))
        return [(pattern, access) for pattern, access in found if pattern.start != "workspace"]
