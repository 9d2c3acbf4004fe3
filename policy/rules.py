"""The rules as values, after a rules file was read and checked."""

import enum
from typing import Annotated

import msgspec

from intentcage.policy.history import HistoryRules
from intentcage.policy.hosts import HostPattern
from intentcage.policy.keys import ABOUT, INLINE, Key, Kind, Origin
from intentcage.policy.network import NetworkRules, Reach
from intentcage.policy.oversight import Oversight
from intentcage.policy.patterns import Pattern
from intentcage.protocol.tools import Tool, in_force

GIT = "git"
"""`{git}` in a pattern: the git folders that belong to the workspace, wherever they lie."""

IGNORED = "ignored"
"""`{ignored}` in a pattern: what git ignored in the workspace when the sandbox began."""

IMAGE = "image"
"""`{image}` in a pattern: the folders of the sandbox's image, whose changes go to a layer of its own."""

STDLIB = "stdlib"
"""`{stdlib}` in a pattern: the files by which the workspace would newly hide a standard module of Python."""

CAPABILITIES = ("net_bind_service", "net_raw")
# A running process cannot be given a capability, so a lease has only what the broker can use on its behalf.
LEASED_CAPABILITIES = ("net_bind_service",)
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

    memory: Annotated[int, Key(Kind.SIZE, "Memory for all commands of a sandbox.")] = 0
    cpus: Annotated[float, Key(Kind.CPUS, "How many processors may be busy.")] = 0
    processes: Annotated[int, Key(Kind.PROCESSES, "Processes and threads.")] = 0

    def raised(self, other: "Limits") -> "Limits":
        return Limits(max(self.memory, other.memory), max(self.cpus, other.cpus), max(self.processes, other.processes))


class Floor(msgspec.Struct, frozen=True):
    read: Annotated[
        tuple[Pattern, ...], Key(Kind.TREES, "Folders outside the workspace to show read-only.", adds=True)
    ] = ()
    limits: Annotated[Limits, INLINE] = Limits(memory=4 * 2**30, cpus=4, processes=1024)
    stated: frozenset[str] = frozenset()  # which of those the rules set. Such a one is never dropped
    disk: Annotated[int, Key(Kind.SIZE, "The size of the private /tmp and home.")] = 2 * 2**30
    written: Annotated[int, Key(Kind.SIZE, "How much a sandbox may add to the host's disks.")] = 32 * 2**30
    cache: Annotated[int, Key(Kind.SIZE, "The disk space for all of one user's caches.")] = 20 * 2**30
    cpu_time: Annotated[float, Key(Kind.DURATION, "Processor time for each command.")] = 0
    strict: Annotated[bool, Key(Kind.PROFILE, "`strict` is for pure computation.", "profile")] = False
    without: Annotated[
        frozenset[Group], Key(Kind.GROUPS_OF_CALLS, "Groups of calls to take out of the floor.", adds=True)
    ] = frozenset()
    capabilities: Annotated[
        frozenset[str], Key(Kind.CAPABILITIES, "`net_bind_service` or `net_raw`, inside the sandbox.", adds=True)
    ] = frozenset()
    agent_intents: Annotated[
        frozenset[str], Key(Kind.INTENTS, "The intents that an agent may declare for itself.", adds=True)
    ] = frozenset()
    never_on_use: Annotated[bool, Key(Kind.FLAG, "Whether no intent is leased on use, whatever its rule says.")] = False
    isolation: Annotated[str, Key(Kind.ISOLATION, "The kind of isolation that every sandbox must have.")] = ""
    images: Annotated[
        tuple[str, ...],
        Key(Kind.IMAGES, "The images that may be used: names with stars, or digests.", empty_counts=True),
    ] = ("*",)
    image_size: Annotated[int, Key(Kind.SIZE, "The most that one image may unpack to.")] = 32 * 2**30
    layer: Annotated[int, Key(Kind.SIZE, "How much a sandbox may change in its image.")] = 16 * 2**30
    snapshots: Annotated[int, Key(Kind.SIZE, "The disk space for all of one user's snapshots and forks.")] = 64 * 2**30
    lifetime: Annotated[float, Key(Kind.DURATION, "The longest that a sandbox lasts before it must be renewed.")] = 0
    hosted: Annotated[
        bool, Key(Kind.FLAG, "Whether every sandbox is a machine, with none of its caller's settings or logins.")
    ] = False
    fuel: Annotated[int, Key(Kind.FUEL, "WebAssembly instructions for each command, roughly.")] = 10**12


class Forbid(msgspec.Struct, frozen=True):
    rule: str
    about: Annotated[str, ABOUT] = ""
    read: Annotated[tuple[Template, ...], Key(Kind.TEMPLATES, "Patterns that are neither read nor changed.")] = ()
    write: Annotated[tuple[Template, ...], Key(Kind.TEMPLATES, "Patterns that are not changed.")] = ()
    excepted: Annotated[
        tuple[Template, ...], Key(Kind.TEMPLATES, "Patterns that this forbid leaves alone.", "except")
    ] = ()
    except_new: Annotated[
        tuple[Template, ...],
        Key(Kind.TEMPLATES, "Folders that this forbid leaves alone, with all in them, if this sandbox made them."),
    ] = ()
    except_made: Annotated[
        tuple[Template, ...],
        Key(Kind.TEMPLATES, "Where a sandbox may make such a file, and use it while it has what a sandbox wrote."),
    ] = ()
    unless: Annotated[frozenset[str], Key(Kind.INTENTS, "Intents whose leases this forbid gives way to.")] = frozenset()
    committed: Annotated[
        bool, Key(Kind.FLAG, "Whether what an earlier commit has may be read all the same, and put back by git.")
    ] = False
    without_logins: Annotated[
        bool, Key(Kind.FLAG, "For settings such as .npmrc: whether they may be read with their logins left out.")
    ] = False
    placeholders: Annotated[
        tuple[Template, ...], Key(Kind.TEMPLATES, "Its dotenv files, which an intent may show with placeholders.")
    ] = ()
    discard: Annotated[
        bool, Key(Kind.FLAG, "For caches: whether such a file goes to the sandbox's cache, and is not denied.")
    ] = False
    origin: Origin = Origin()


class PathParameter(msgspec.Struct, frozen=True):
    within: tuple[Pattern, ...]


class IntentRule(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    about: Annotated[str, ABOUT] = ""
    params: dict[str, PathParameter] = {}
    read: Annotated[
        tuple[Template, ...], Key(Kind.TEMPLATES, "Patterns that may be read. One may begin with {parameter} or {git}.")
    ] = ()
    write: Annotated[
        tuple[Template, ...], Key(Kind.TEMPLATES, "Patterns that may be read and changed, spelt like those of `read`.")
    ] = ()
    for_tools: Annotated[
        str,
        Key(Kind.WORD, "`installs`, `builds` or `commits`: it also writes what the tools' rows list under that key."),
    ] = ""
    exec: Annotated[
        tuple[Template, ...], Key(Kind.TEMPLATES, "Programs that may be run, where the floor is without `programs`.")
    ] = ()
    placeholders: Annotated[
        tuple[Template, ...], Key(Kind.TEMPLATES, "Forbidden dotenv files that may be read with their values replaced.")
    ] = ()
    reach: Annotated[Reach, INLINE] = Reach()
    host_params: dict[str, tuple[HostPattern, ...]] = {}  # each with its `within`
    port_params: dict[
        str, tuple[tuple[int, int], ...]
    ] = {}  # each with the ranges of the host's ports that it may name
    uses_indexes: bool = False
    remotes: Annotated[
        str, Key(Kind.WORD, "`pull` or `push`: what it may do at the remotes that the repository already had.")
    ] = ""
    local: Annotated[
        tuple[str, ...],
        Key(Kind.LOCAL, "Ports or Unix sockets of the host, reached as the sandbox's own, or {parameter}."),
    ] = ()
    local_params: dict[str, tuple[str, ...]] = {}  # each with its `within`
    forge: Annotated[
        str, Key(Kind.WORD, "`read` or `write`: what it may do at GitHub's API, for the hosts of those remotes.")
    ] = ""
    signs: Annotated[bool, Key(Kind.FLAG, "Whether git may have commits and tags signed with the caller's key.")] = (
        False
    )
    outside: Annotated[
        bool, Key(Kind.FLAG, "Whether its paths lie outside the workspace, and get the workspace's forbids and guards.")
    ] = False
    calls: Annotated[frozenset[Group], Key(Kind.GROUPS_OF_CALLS, "Groups of calls to lease back.")] = frozenset()
    capabilities: Annotated[
        frozenset[str], Key(Kind.LEASED_CAPABILITIES, "`net_bind_service`, to bind a port below 1024.")
    ] = frozenset()
    descriptor: Annotated[
        frozenset[Access], Key(Kind.DIRECTIONS, "The most that a handed descriptor may be used for.")
    ] = frozenset()
    limits: Annotated[Limits, INLINE] = Limits()
    fresh_home: Annotated[bool, Key(Kind.FLAG, "Whether each command that it covers has an empty home.")] = False
    cache: Annotated[bool, Key(Kind.FLAG, "Whether a sandbox that had it saves its cache.")] = False
    mandate: Annotated[bool, Key(Kind.FLAG, "Whether a person is asked, unless it lies within the mandate.")] = False
    covered_by: Annotated[
        frozenset[str], Key(Kind.INTENTS, "Wider intents with the same parameters. A yes to one of them does for it.")
    ] = frozenset()
    approval: Annotated[bool, Key(Kind.FLAG, "Whether a person must approve it.")] = False
    ask_on_denial: Annotated[
        bool, Key(Kind.FLAG, "Whether a call that it would allow is held while a person decides.")
    ] = False
    on_use: Annotated[bool, Key(Kind.FLAG, "Whether an inferred command gets it at the call that needs it.")] = False
    always: Annotated[
        bool, Key(Kind.FLAG, "With `on_use`: whether every command gets it so, and not only inferred ones.")
    ] = False
    ask_on_use: Annotated[
        bool,
        Key(Kind.FLAG, "Whether a person is asked when an inferred command opens a file that it would let it read."),
    ] = False
    labels: Annotated[frozenset[str], Key(Kind.LABELS, "Labels that a sandbox gets by using it.")] = frozenset()
    without_labels: Annotated[frozenset[str], Key(Kind.LABELS, "Implied labels that it does not have.")] = frozenset()
    ttl: Annotated[float, Key(Kind.DURATION, "How long a declared lease lasts.")]
    max_ttl: Annotated[float, Key(Kind.DURATION, "The longest that a lease lasts.")]
    origin: Origin = Origin()

    @property
    def has_network(self) -> bool:
        named = self.host_params or self.port_params or self.local
        return bool(self.reach or named or self.uses_indexes or self.remotes or self.forge)

    @property
    def parameters(self) -> list[str]:
        return [*self.params, *self.host_params, *self.port_params, *self.local_params]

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
    history: HistoryRules = HistoryRules()
    tools: dict[str, Tool] = {}  # what the rules add to the built-in rows

    @property
    def all_tools(self) -> dict[str, Tool]:
        return in_force(self.tools)

    def place_of(self, rule: str) -> str | None:
        """FILE:LINE, if the rule is an intent's."""
        intent = self.intents.get(rule.partition("intent.")[2])
        return intent.origin.of() if intent else None

    def leases_on_use(self, name: str) -> bool:
        """With no question, so never for an intent that needs approval."""
        rule = self.intents.get(name)
        return bool(rule and rule.on_use and not (self.floor.never_on_use or rule.approval or rule.descriptor))

    def leases_always(self, name: str) -> bool:
        return self.leases_on_use(name) and self.intents[name].always

    def asks_on_use(self, name: str) -> bool:
        rule = self.intents.get(name)
        return bool(rule and rule.ask_on_use and not self.floor.never_on_use)

    def keeps_on_use(self, name: str) -> bool:
        """Whether, once it has been granted, a sandbox's later commands get it on use."""
        rule = self.intents.get(name)
        return bool(rule and rule.placeholders and not self.floor.never_on_use)

    def outside(self) -> list[tuple[Pattern, Access]]:
        """The most that leases could name outside the workspace, but for intents with `outside`, which name any."""
        found = []
        for rule in (each for each in self.intents.values() if not each.outside):
            for access, templates in ((Access.READ, rule.read + rule.write), (Access.WRITE, rule.write)):
                for template in templates:
                    if template.parameter in rule.params:
                        found += [(pattern, access) for pattern in rule.params[template.parameter].within]
                    elif template.parameter is None:
                        found.append((template.pattern, access))
        return [(pattern, access) for pattern, access in found if pattern.start != "workspace"]
