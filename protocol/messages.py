"""The types and methods of io.intentcage.varlink as structs. A test holds the two to each other."""

import enum
import os
import re
from typing import Annotated, Any, TypeVar

import msgspec

from intentcage.protocol.errors import INTERFACE, BadMessage, ServiceError

T = TypeVar("T")

MOST_INTENTS = 64
LONGEST_INFERRED = 1 << 20  # characters of a command, and of its reasoning
MOST_TREES = 128
MOST_SECRETS = 1024
LONGEST_TASK = 1 << 18
LARGEST_HOME_FILE = 1 << 20
LARGEST_TRIAL = 1 << 20
MOST_INDEXES = 128
MOST_LOGINS = 64
LASTING_HOME = "/run/intentcage/home"
OWN_INTENT = "agent-itself"
REAL_SHELLS = "/run/intentcage/shells"
INTERPRETER = "/run/intentcage/interpreter.py"
LONGEST_CELL = 1 << 20
NOT_APPROVED = "and nobody has approved that"
MOST_ADDED = 32

Seconds = Annotated[float, msgspec.Meta(gt=0, le=366 * 86400)]
Argv = Annotated[list[str], msgspec.Meta(min_length=1)]
ShellName = Annotated[str, msgspec.Meta(min_length=1, max_length=128)]
TIMED_OUT = 124  # the status of a command that a timeout or a deadline cut off

TRACEPARENT = r"\A00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}\Z"
Trace = Annotated[str, msgspec.Meta(pattern=TRACEPARENT)]
Side = Annotated[int, msgspec.Meta(ge=0, le=65535)]


class Value(msgspec.Struct, frozen=True):
    """A reply may gain fields in a later release, so unknown ones are ignored."""


class Strict(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What a caller sends. An unknown field is an error: it may have been meant to narrow something."""


class Intent(Strict, frozen=True):
    name: str
    params: dict[str, list[str]] | None = None
    why: str | None = None
    inferred: bool | None = None


class TerminalSize(Strict, frozen=True):
    rows: Side
    columns: Side


class Lease(Value, frozen=True):
    id: str
    intent: str
    ttl: float
    path: str | None = None
    published: dict[str, int] = {}


class Fate(enum.StrEnum):
    SEVERED = "severed"
    KILLED = "killed"


class Holder(Value, frozen=True):
    command: str
    pid: int
    program: str
    fate: Fate
    reason: str


class Cause(enum.StrEnum):
    DEADLINE = "deadline"
    REVOKED = "revoked"
    COMMAND_ENDED = "command_ended"
    SANDBOX_ENDED = "sandbox_ended"
    RULES_CHANGED = "rules_changed"
    LABELS = "labels"
    ALERT = "alert"
    BUDGET = "budget"
    CLOSED = "closed"


class LeaseEnd(Value, frozen=True):
    lease: str
    intent: str
    cause: Cause
    holders: list[Holder]
    reason: str | None = None
    left_behind: list[str] = []  # temporary neighbours that are still there, as a person would type them


class Denial(Value, frozen=True):
    access: str
    target: str
    rule: str
    reason: str
    hint: str
    intent: Intent | None
    minor: bool
    count: int
    needs_user: bool = False  # its intent lies outside the mandate
    instead: Intent | None = None  # it shows the file with placeholders


class Effect(enum.StrEnum):
    MADE = "made"
    CHANGED = "changed"
    MOVED = "moved"
    REMOVED = "removed"


class ChangedPath(Value, frozen=True):
    """Paths start at the workspace. One outside it is absolute."""

    path: str
    kind: Effect
    moved_from: str | None = None
    foreseen: bool = True  # false if neither the command line nor a declared intent named it


class ImageChange(Value, frozen=True):
    """How many paths a command has made, changed or removed beneath one folder of its image."""

    folder: str
    paths: int


class Lack(Value, frozen=True):
    """What one of a command's notes is about can be had with one of these intents. The narrowest comes first."""

    note: str
    intents: list[Intent]
    needs_user: bool


class Outcome(Value, frozen=True):
    exit_code: int
    signal: int | None
    timed_out: bool
    killed: str | None
    denials: list[Denial]
    denials_omitted: int
    lease_ends: list[LeaseEnd]
    limits: list[str] = []
    changes: list[ChangedPath] = []
    changes_omitted: int = 0
    still_running: list[str] = []
    startup_files: list[str] = []
    notes: list[str] = []
    cwd: str | None = None
    unforeseen: list[str] = []
    selector: str | None = None
    background: list[str] = []
    lacks: list[Lack] = []
    image_changes: list[ImageChange] = []


Intents = Annotated[list[Intent], msgspec.Meta(max_length=MOST_INTENTS)]
Secrets = Annotated[list[Annotated[str, msgspec.Meta(min_length=4)]], msgspec.Meta(max_length=MOST_SECRETS)]
Task = Annotated[str, msgspec.Meta(max_length=LONGEST_TASK)]
HomeText = Annotated[str, msgspec.Meta(max_length=3 * LARGEST_HOME_FILE)]


class Ping(Strict, frozen=True):
    pass


class Run(Strict, frozen=True):
    workspace: str
    argv: Argv
    intents: Intents | None = None
    env: dict[str, str] | None = None
    input: str | None = None
    timeout: Seconds | None = None
    mandate: Intents | None = None
    task: Task | None = None


class Ran(Value, frozen=True):
    outcome: Outcome
    stdout: str
    stderr: str
    truncated: bool


MOST_PATH_TOKENS = 8


class Index(Strict, frozen=True):
    tool: str
    url: str
    authorization: str | None = None
    path_tokens: Annotated[list[str], msgspec.Meta(max_length=MOST_PATH_TOKENS)] | None = None  # `url` has stand-ins


class Downloads(Strict, frozen=True):
    name: str
    folder: str
    manifests: Annotated[list[str], msgspec.Meta(max_length=16)]
    link: str | None = None
    variable: str | None = None


class ClearCache(Strict, frozen=True):
    workspace: str | None = None
    homes: bool | None = None


class Cleared(Value, frozen=True):
    freed: int
    in_use: int


class Isolation(enum.StrEnum):
    NAMESPACE = "namespace"
    VM = "vm"
    WASM = "wasm"


class TrialRules(Strict, frozen=True):
    file: Annotated[str, msgspec.Meta(max_length=4096)]
    text: Annotated[str, msgspec.Meta(max_length=LARGEST_TRIAL)]
    origins: list[list[Annotated[str, msgspec.Meta(max_length=4200)]]] | None = None


class Agent(Strict, frozen=True):
    models: Annotated[list[str], msgspec.Meta(max_length=MOST_LOGINS)]
    keys: str
    tools: str
    shell: str
    shells: Annotated[list[str], msgspec.Meta(max_length=16)]
    proxies: dict[str, str] | None = None
    authorities: str | None = None

    def real(self, program: str) -> str:
        """Where a program of the host's is in the agent's sandbox, which is elsewhere only for a shell."""
        path = os.path.realpath(program)
        return f"{REAL_SHELLS}/{os.path.basename(path)}" if path in self.shells else program


class CreateSandbox(Strict, frozen=True):
    workspace: str | None = None
    trees: Annotated[list[str], msgspec.Meta(max_length=MOST_TREES)] | None = None
    env: dict[str, str] | None = None
    git_identity: dict[str, str] | None = None
    log: bool | None = None
    indexes: Annotated[list[Index], msgspec.Meta(max_length=MOST_INDEXES)] | None = None
    index_authorities: str | None = None
    name: str | None = None
    idle: Seconds | None = None
    stage: str | None = None
    mandate: Intents | None = None
    task: Task | None = None
    home: str | None = None
    git_configs: Annotated[list[str], msgspec.Meta(max_length=16)] | None = None
    home_files: Annotated[dict[str, HomeText], msgspec.Meta(max_length=128)] | None = None
    downloads: Annotated[list[Downloads], msgspec.Meta(max_length=64)] | None = None
    java_stores: Annotated[list[str], msgspec.Meta(max_length=8)] | None = None
    no_cache: bool | None = None
    environ: dict[str, str] | None = None
    log_path: str | None = None
    lasting_home: str | None = None
    login_shell: str | None = None
    session: Annotated[str, msgspec.Meta(min_length=1, max_length=128)] | None = None
    image: str | None = None
    isolation: Isolation | None = None
    trial: TrialRules | None = None
    add_dirs: Annotated[list[str], msgspec.Meta(max_length=MOST_ADDED)] | None = None
    host_ports: Annotated[list[str], msgspec.Meta(max_length=MOST_ADDED)] | None = None
    errands: bool | None = None
    forges: Annotated[list[str], msgspec.Meta(max_length=MOST_LOGINS)] | None = None
    cache_name: Annotated[str, msgspec.Meta(max_length=256)] | None = None
    agent: Agent | None = None
    workdir: Annotated[str, msgspec.Meta(max_length=4000)] | None = None
    user: Annotated[str, msgspec.Meta(min_length=1, max_length=256)] | None = None
    snapshot: Annotated[str, msgspec.Meta(max_length=128)] | None = None
    fork: Annotated[str, msgspec.Meta(max_length=128)] | None = None
    memory: Annotated[int, msgspec.Meta(ge=1 << 24, le=1 << 50)] | None = None
    cpus: Annotated[float, msgspec.Meta(ge=0.01, le=4096)] | None = None
    lifetime: Seconds | None = None
    fetching: dict[str, str] | None = None


class Created(Value, frozen=True):
    sandbox: str
    workspace: str
    warnings: list[str] = []
    stage: str | None = None
    remotes: list[str] = []  # those that have no login in the repository's config
    remote_intents: list[str] = []
    isolation: Isolation = Isolation.NAMESPACE
    image: str | None = None  # its digest
    added: list[str] = []  # the folders that it can write beside the workspace
    errands: bool = False
    machine: bool = False
    restarted: bool = False  # this call has started it again from its files


class Login(Strict, frozen=True):
    url: str
    authorization: str


class GiveLogins(Strict, frozen=True):
    sandbox: str
    logins: Annotated[list[Login], msgspec.Meta(max_length=MOST_LOGINS)]


class Attach(Strict, frozen=True):
    name: str


class RenewSandbox(Strict, frozen=True):
    sandbox: str
    lifetime: Seconds


class CloseSandbox(Strict, frozen=True):
    sandbox: str


class Inference(enum.StrEnum):
    """What a command whose intents were inferred gets besides them."""

    ON_USE = "on_use"
    INSTALL = "install"  # nothing, since the only unknown code in it is other people's
    BY_FILE = "by_file"  # as on use, but it runs for long, so each file that it writes has a lease of its own


class Spawn(Strict, frozen=True):
    sandbox: str
    argv: Argv
    intents: Intents | None = None
    cwd: str | None = None
    env: dict[str, str] | None = None
    timeout: Seconds | None = None
    terminal: TerminalSize | None = None
    piped: list[Annotated[int, msgspec.Meta(ge=0, le=2)]] | None = None
    merge_output: bool | None = None
    fresh_home: bool | None = None
    only_declared: bool | None = None
    secrets: Secrets | None = None
    carried: bool | None = None
    detached: bool | None = None
    shell: ShellName | None = None
    infer: bool | None = None
    reasoning: str | None = None
    trace: Trace | None = None
    inferred: Inference | None = None


class RunCell(Strict, frozen=True):
    sandbox: str
    interpreter: ShellName
    code: Annotated[str, msgspec.Meta(max_length=LONGEST_CELL)]
    intents: Intents | None = None
    infer: bool | None = None
    timeout: Seconds | None = None
    secrets: Secrets | None = None
    trace: Trace | None = None


class CellError(Value, frozen=True):
    name: str
    message: str
    traceback: str


class Cell(Value, frozen=True):
    text: str
    results: list[dict[str, str]]
    error: CellError | None
    truncated: bool
    outcome: Outcome


class InterruptCell(Strict, frozen=True):
    sandbox: str
    interpreter: ShellName


class EndInterpreter(Strict, frozen=True):
    sandbox: str
    interpreter: ShellName


class LeaseOnUse(Strict, frozen=True):
    sandbox: str
    command: str
    on: bool


class Unforeseen(Value, frozen=True):
    """What leases on use have changed, outputs aside, and the selectors of those leases."""

    paths: list[str]
    leases: list[str]
    notes: list[str] = []  # that the step has read placeholders


class GetShell(Strict, frozen=True):
    sandbox: str
    shell: ShellName
    start: Annotated[str, msgspec.Meta(max_length=4095)] | None = None


class ShellState(Value, frozen=True):
    cwd: str


class EndShell(Strict, frozen=True):
    sandbox: str
    shell: ShellName


class Spawned(Value, frozen=True):
    command: str
    leases: list[Lease]
    warnings: list[str] = msgspec.field(default_factory=list)  # of inference


class Wait(Strict, frozen=True):
    sandbox: str
    command: str
    timeout: Annotated[float, msgspec.Meta(ge=0, le=366 * 86400)] | None = None


class Waited(Value, frozen=True):
    outcome: Outcome


class TakeDenials(Strict, frozen=True):
    sandbox: str
    command: str


class Denials(Value, frozen=True):
    denials: list[Denial]


class Signal(Strict, frozen=True):
    sandbox: str
    command: str
    signal: Annotated[int, msgspec.Meta(ge=1, le=64)]


class Declare(Strict, frozen=True):
    sandbox: str
    intent: Intent
    command: str | None = None
    trace: Trace | None = None


class Leased(Value, frozen=True):
    lease: Lease


class Renew(Strict, frozen=True):
    sandbox: str
    lease: str
    ttl: str | None = None


class Revoke(Strict, frozen=True):
    sandbox: str
    lease: str


class Revoked(Value, frozen=True):
    end: LeaseEnd | None


class Nothing(Value, frozen=True):
    pass


METHODS: dict[type[Strict], type[Value]] = {
    Ping: Nothing,
    Run: Ran,
    CreateSandbox: Created,
    Attach: Created,
    GiveLogins: Nothing,
    RenewSandbox: Nothing,
    CloseSandbox: Nothing,
    Spawn: Spawned,
    RunCell: Cell,
    InterruptCell: Nothing,
    EndInterpreter: Nothing,
    LeaseOnUse: Unforeseen,
    Wait: Waited,
    GetShell: ShellState,
    EndShell: Nothing,
    TakeDenials: Denials,
    Signal: Nothing,
    Declare: Leased,
    Renew: Leased,
    Revoke: Revoked,
    ClearCache: Cleared,
}


class Envelope(Value, frozen=True):
    method: str
    parameters: dict[str, Any] | None = None
    oneway: bool | None = None
    more: bool | None = None


def method_name(kind: type[Strict]) -> str:
    """Each module of messages is one interface."""
    module = kind.__module__.rpartition(".")[2]
    return ".".join([INTERFACE, *([module] if module != "messages" else []), kind.__name__])


def call_for(request: Strict) -> dict[str, Any]:
    return {"method": method_name(type(request)), "parameters": msgspec.to_builtins(request)}


def reply_for(value: Value) -> dict[str, Any]:
    return {"parameters": msgspec.to_builtins(value)}


def open_envelope(message: dict[str, Any]) -> Envelope:
    try:
        return msgspec.convert(message, Envelope)
    except (msgspec.ValidationError, UnicodeError) as problem:
        raise BadMessage(f"the message is not a varlink call: {problem}") from None


def parameters_as(kind: type[T], call: Envelope) -> T:
    try:
        return msgspec.convert(call.parameters or {}, kind)
    except (msgspec.ValidationError, UnicodeError) as problem:
        cause = str(problem)[:300]
        named = re.search(r"`\$\.(\w+)", cause) or re.search(r"field `(.*?)`", cause)
        raise ServiceError("InvalidParameter", f"{call.method}: {cause}", parameter=named[1] if named else "") from None
