"""Holds what a request chooses for its sandbox to the rules, and fills in what its image says. It is pure."""

import os

from msgspec.structs import replace

from intentcage.daemon.stores.systems.preparing import ONLY_MACHINES
from intentcage.daemon.stores.systems.system import System
from intentcage.policy.rules import Floor, Rules
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.messages import CreateSandbox, Index, Isolation
from intentcage.protocol.units import format_duration, format_size

USUAL_WORKDIR = "/workspace"  # for an image that names none

_NEED_THE_HOST = {"stage": "stage", "add_dirs": "add_dirs", "trees": "show", "lasting_home": "home", "agent": "agent"}


def require_lifetime(floor: Floor, seconds: float | None) -> None:
    if seconds and 0 < floor.lifetime < seconds:
        raise IntentcageError(
            f"sandbox.lifetime: the rules allow a lifetime of at most {format_duration(floor.lifetime)}"
        )


def require_allowed(floor: Floor, request: CreateSandbox) -> None:
    """Before anything is fetched."""
    if (request.memory or 0) > floor.limits.memory:
        raise IntentcageError(f"sandbox.memory: the rules allow at most {format_size(floor.limits.memory)}")
    if (request.cpus or 0) > floor.limits.cpus:
        raise IntentcageError(f"sandbox.cpus: the rules allow at most {floor.limits.cpus:g}")
    require_lifetime(floor, request.lifetime)
    is_machine = request.workspace is None
    if floor.hosted and not is_machine:
        raise IntentcageError(ONLY_MACHINES)
    if request.workdir is not None and not is_machine:
        raise IntentcageError(
            "workdir names a folder of the image as the workspace, so it takes no folder of the host's"
        )
    chosen = "workdir" if is_machine else "user" if request.user else "snapshot" if request.snapshot else None
    if chosen and request.image is None:
        raise IntentcageError(
            f"{chosen} needs an image" if request.workdir or request.user else "name a workspace or an image"
        )
    if chosen and (kind := request.isolation or floor.isolation or Isolation.NAMESPACE) != Isolation.NAMESPACE:
        raise IntentcageError(f"{chosen} cannot be used with the isolation {kind}. It needs the isolation namespace.")
    for field, word in _NEED_THE_HOST.items() if is_machine else ():
        if getattr(request, field) not in (None, []):
            raise IntentcageError(
                f"{word} needs a workspace on the host, and a sandbox with a workdir has no file of the host's"
            )


def completed(rules: Rules, request: CreateSandbox, system: System) -> CreateSandbox:
    request = replace(request, lifetime=request.lifetime or rules.floor.lifetime or None)
    if request.workspace is not None or not system.image or not (config := system.image.config):
        return request
    if rules.floor.hosted:
        request = replace(request, indexes=None, index_authorities=None, home_files=None, git_identity=None)
    tools = [Index(name, "") for name, row in rules.all_tools.items() if row.programs]  # an image may have any
    workdir = os.path.normpath("/" + os.path.join("/", config.workdir, request.workdir or "").lstrip("/"))
    return replace(
        request,
        workdir=USUAL_WORKDIR if workdir == "/" and not os.path.isabs(request.workdir or "") else workdir,
        user=request.user or config.user or "root",
        indexes=[*tools, *(each for each in request.indexes or () if each.url)],
    )
