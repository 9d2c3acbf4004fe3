"""The messages by which people watch, approve and stop sandboxes: the interface io.intentcage.oversight."""

import enum
from typing import Annotated, Any

import msgspec

from intentcage.protocol.messages import Inference, Intent, Intents, LeaseEnd, Nothing, Strict, Value


class CommandState(Value, frozen=True):
    id: str
    pid: int
    argv: list[str]
    age: float
    denials: int


class LeaseState(Value, frozen=True):
    id: str
    intent: Intent
    command: str | None
    by: str
    ttl: float
    age: float
    rights: dict[str, list[str]]


class SandboxState(Value, frozen=True):
    id: str
    name: str | None
    uid: int
    workspace: str
    age: float
    frozen: bool
    labels: list[str]
    memory: int
    commands: list[CommandState]
    leases: list[LeaseState]
    session: str | None = None


class HeldCall(Value, frozen=True):
    access: str
    target: str


class Request(Value, frozen=True):
    """A request for approval. `intent.why` is the agent's own words, and `reason` is ours."""

    id: str
    sandbox: str
    uid: int
    workspace: str
    command: str | None
    intent: Intent
    by: str
    rule: str
    reason: str
    rights: dict[str, list[str]]
    ttl: float
    max_ttl: float
    held: HeldCall | None
    seconds: float
    may_answer: bool = False
    argv: list[str] = msgspec.field(default_factory=list)
    task: str = ""
    outside_mandate: bool = False
    session: str | None = None
    approvers: str = ""
    instead: Intent | None = None  # placeholders, which the person can give in its place

    @property
    def is_on_use(self) -> bool:
        """A program has opened a secret. Then an answer lasts unless it says otherwise, and a no can too."""
        return self.by == "use" and bool(self.held and self.held.access == "read")


class RememberedAnswer(Value, frozen=True):
    """For this user's sandboxes in this workspace. A yes is part of their mandate, and a no ends the asking."""

    id: str
    uid: int
    workspace: str
    intent: Intent
    by_uid: int
    time: float
    allowed: bool = True
    instead: Intent | None = None
    covers: list[str] = msgspec.field(default_factory=list)  # the combinations that installs and ports may complete


class Scope(enum.StrEnum):
    ONCE = "once"
    SANDBOX = "sandbox"
    WORKSPACE = "workspace"


class ParameterKind(enum.StrEnum):
    PATHS = "paths"
    HOSTS = "hosts"
    PORTS = "ports"
    OUTSIDE = "outside"
    SERVERS = "servers"


class Parameter(Value, frozen=True):
    kind: ParameterKind
    within: list[str]


class IntentRule(Value, frozen=True):
    """`rights` has patterns as the rules spell them, such as `{paths}`."""

    name: str
    about: str
    params: dict[str, Parameter]
    rights: dict[str, list[str]]
    ttl: float
    max_ttl: float
    approval: bool
    labels: list[str]
    mandate: bool = False
    inferable: bool = False  # it gives no secret, credential or descriptor


class Unreadable(Value, frozen=True):
    """A forbid on reading."""

    patterns: list[str]
    exceptions: list[str]


class List(Strict, frozen=True):
    pass


class Listed(Value, frozen=True):
    sandboxes: list[SandboxState]


class RevokeAll(Strict, frozen=True):
    sandbox: str


class RevokedAll(Value, frozen=True):
    ends: list[LeaseEnd]


class Freeze(Strict, frozen=True):
    sandbox: str


class Thaw(Strict, frozen=True):
    sandbox: str


class Label(Strict, frozen=True):
    sandbox: str
    labels: Annotated[list[str], msgspec.Meta(max_length=16)]
    why: Annotated[str, msgspec.Meta(max_length=8192)] | None = None


class ListRequests(Strict, frozen=True):
    sandbox: str | None = None
    known: list[str] | None = None
    onlooker: bool | None = None


class Requests(Value, frozen=True):
    requests: list[Request]


class Answer(Strict, frozen=True):
    request: str
    allow: bool
    scope: Scope | None = None
    placeholders: bool | None = None


class ListRemembered(Strict, frozen=True):
    pass


class Remembered(Value, frozen=True):
    answers: list[RememberedAnswer]


class Forget(Strict, frozen=True):
    answer: str


class Allow(Strict, frozen=True):
    workspace: str
    intents: Intents


class TellOfEmbedded(Strict, frozen=True):
    workspace: Annotated[str, msgspec.Meta(max_length=4096)]
    rules: Annotated[str, msgspec.Meta(max_length=4096)]
    session: Annotated[str, msgspec.Meta(max_length=128)]


class GetRules(Strict, frozen=True):
    pass


class RulesInForce(Value, frozen=True):
    digest: str
    intents: list[IntentRule]
    text: str
    origins: list[list[str]] = msgspec.field(default_factory=list)
    unreadable: list[Unreadable] = msgspec.field(default_factory=list)
    offline: bool = False
    tools: dict[str, Any] = msgspec.field(default_factory=dict)


class GetTools(Strict, frozen=True):
    pass


class ToolsInForce(Value, frozen=True):
    tools: dict[str, Any]
    hosted: bool = False


class GetStoredRules(Strict, frozen=True):
    digest: Annotated[str, msgspec.Meta(max_length=80)]


class StoredRules(Value, frozen=True):
    digest: str
    text: str


class GetLog(Strict, frozen=True):
    sign: bool | None = None


class DaemonLog(Value, frozen=True):
    path: str | None
    key: str | None
    checkpoint: dict[str, Any] | None


class Inferred(Value, frozen=True):
    """A job's answer. The command starts without those optional intents that are refused."""

    needed: list[Intent]
    optional: list[Intent]
    inference: Inference | None = None
    warnings: list[str] = msgspec.field(default_factory=list)


class Reload(Strict, frozen=True):
    pass


class Reloaded(Value, frozen=True):
    digest: str
    leases_ended: int
    sandboxes_ended: int


class Follow(Strict, frozen=True):
    sandbox: str | None = None


class Followed(Value, frozen=True):
    records: list[dict[str, Any]]
    dropped: int


class GetMetrics(Strict, frozen=True):
    pass


class Metrics(Value, frozen=True):
    text: str


METHODS: dict[type[Strict], type[Value]] = {
    List: Listed,
    RevokeAll: RevokedAll,
    Freeze: Nothing,
    Thaw: Nothing,
    Label: Nothing,
    ListRequests: Requests,
    Answer: Nothing,
    ListRemembered: Remembered,
    Forget: Nothing,
    Allow: Remembered,
    TellOfEmbedded: Nothing,
    GetRules: RulesInForce,
    GetTools: ToolsInForce,
    GetStoredRules: StoredRules,
    GetLog: DaemonLog,
    Reload: Reloaded,
    Follow: Followed,
    GetMetrics: Metrics,
}
