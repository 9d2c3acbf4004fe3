"""The types and methods of io.intentcage.systems: images, snapshots, and what a kind of isolation needs built."""

import re
from collections.abc import Mapping
from typing import Annotated

import msgspec

from intentcage.protocol.messages import Isolation, Nothing, Strict, Value

_FOR_FETCHING = re.compile(
    r"HOME|XDG_(?:CONFIG_HOME|RUNTIME_DIR)|DBUS_SESSION_BUS_ADDRESS|DOCKER_CONFIG|REGISTRY_AUTH_FILE|SSL_CERT_(?:FILE|DIR)"
    r"|CONTAINERS_REGISTRIES_CONF|(?i:(?:https?|no)_proxy)"
)


def for_fetching(environ: Mapping[str, str]) -> dict[str, str]:
    """What of a caller's environment skopeo and apt-get need. Never PATH, where a command may have left a program."""
    return {name: value for name, value in environ.items() if _FOR_FETCHING.fullmatch(name) and "\0" not in value}


class Progress(Value, frozen=True):
    step: str
    done: int
    total: int  # in bytes, or 0 where it is not known


class Image(Value, frozen=True):
    digest: str
    references: list[str]
    size: int
    used_at: float
    in_use: bool


class Prepare(Strict, frozen=True):
    image: str | None = None
    isolation: Isolation | None = None
    refresh: bool | None = None
    environ: dict[str, str] | None = None


class Prepared(Value, frozen=True):
    progress: Progress | None = None
    digest: str | None = None
    notes: list[str] = msgspec.field(default_factory=list)


class ListImages(Strict, frozen=True):
    pass


class Images(Value, frozen=True):
    images: list[Image]


class PruneImages(Strict, frozen=True):
    names: Annotated[list[str], msgspec.Meta(max_length=1024)] | None = None


class Pruned(Value, frozen=True):
    removed: list[Image]
    in_use: list[Image]


class Snapshot(Value, frozen=True):
    id: str
    created: float
    image: str
    digest: str
    workdir: str | None
    user: str | None
    labels: list[str]
    size: int  # of what differs from the image. Snapshots of one sandbox share most of that
    problem: str | None = None  # why it cannot be used


class TakeSnapshot(Strict, frozen=True):
    sandbox: str


class OneSnapshot(Value, frozen=True):
    snapshot: Snapshot


class ListSnapshots(Strict, frozen=True):
    pass


class Snapshots(Value, frozen=True):
    snapshots: list[Snapshot]
    used: int


class RemoveSnapshot(Strict, frozen=True):
    snapshot: str


class ExportSnapshot(Strict, frozen=True):
    snapshot: str


class ImportSnapshot(Strict, frozen=True):
    pass


class Stopped(Value, frozen=True):
    name: str
    created: float
    image: str
    workdir: str | None
    labels: list[str]
    problem: str | None


class ListStopped(Strict, frozen=True):
    pass


class StoppedSandboxes(Value, frozen=True):
    sandboxes: list[Stopped]


METHODS: dict[type[Strict], type[Value]] = {
    Prepare: Prepared,
    ListImages: Images,
    PruneImages: Pruned,
    TakeSnapshot: OneSnapshot,
    ListSnapshots: Snapshots,
    RemoveSnapshot: Nothing,
    ExportSnapshot: Nothing,
    ImportSnapshot: OneSnapshot,
    ListStopped: StoppedSandboxes,
}
