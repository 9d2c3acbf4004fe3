"""Finds the files that a new sandbox starts from: a snapshot's, another sandbox's, or its own earlier ones."""

import os
import time
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from intentcage.daemon.api.systems import in_store
from intentcage.daemon.caller import Caller
from intentcage.daemon.sandbox.bounds import idle
from intentcage.daemon.stores.systems.machines import Header
from intentcage.daemon.stores.systems.preparing import reference_of
from intentcage.daemon.supervisor import Supervisor
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.messages import CreateSandbox

_OWN_IN_A_FORK = (
    "name",
    "idle",
    "log",
    "session",
    "env",
    "memory",
    "cpus",
    "lifetime",
    "mandate",
    "task",
    "fork",
    "fetching",
)


class Start(NamedTuple):
    request: CreateSandbox
    files: Header | None = None
    resumes: bool = False
    origin: str | None = None


def remedy_for(name: str | None) -> str:
    return f"Choose another name, or end it: intentcage kill {name}"


def require_same_machine(wanted: CreateSandbox, had: CreateSandbox) -> None:
    """What `wanted` leaves open fits."""
    workdir = os.path.normpath(wanted.workdir) if wanted.workdir and os.path.isabs(wanted.workdir) else None
    for key, value in {"workdir": workdir, "user": wanted.user, "snapshot": wanted.snapshot}.items():
        if value not in (None, old := getattr(had, key)):
            has = f"the {key} {old}" if old else f"no {key}"
            raise IntentcageError(f"the sandbox {wanted.name} was made with {has}. {remedy_for(wanted.name)}")
    if wanted.fork or (wanted.workspace is None) != (had.workspace is None):
        raise IntentcageError(f"you have another sandbox called {wanted.name}. {remedy_for(wanted.name)}")


async def stopped(supervisor: Supervisor, caller: Caller, name: str) -> Start | None:
    """The caller's sandbox of that name, if its files are kept. It must not be running in this daemon."""
    if not idle.is_name(name) or not supervisor.storage.machines.may_have(caller):
        return None
    files = await in_store(supervisor, caller, "cannot look for the sandbox's files", lambda x: x.named(name))
    if not files:
        return None
    known = {key: value for key, value in files.request.items() if key in CreateSandbox.__struct_fields__}
    try:
        request = msgspec.convert(known, CreateSandbox)
    except msgspec.ValidationError as problem:
        raise IntentcageError(
            f"the sandbox {name} is damaged ({problem}). To remove it: intentcage kill {name}"
        ) from None
    return Start(
        replace(request, lifetime=files.ends_at and max(files.ends_at - time.time(), 0.1)), files, True, "its own files"
    )


def resumed_as(request: CreateSandbox, found: Start) -> Start:
    """Its files, with the settings of the new request."""
    had = found.request
    require_same_machine(request, had)
    is_other_image = request.image is not None and reference_of(request.image) != reference_of(had.image or "")
    if is_other_image or request.workspace != had.workspace or not (request.image or request.snapshot):
        has = f"the image {had.image}" + (f" and the workspace {had.workspace}" if had.workspace else "")
        raise IntentcageError(f"the sandbox {request.name} is stopped, and has {has}. {remedy_for(request.name)}")
    kept = {"image": had.image, "workdir": had.workdir, "user": had.user, "snapshot": had.snapshot}
    return found._replace(request=replace(request, **kept, lifetime=request.lifetime or had.lifetime))


async def _forked(supervisor: Supervisor, caller: Caller, request: CreateSandbox, id: str) -> Start:
    given = {key: value for key, value in msgspec.structs.asdict(request).items() if value not in (None, [], False)}
    if other := sorted(given.keys() - set(_OWN_IN_A_FORK)):
        raise IntentcageError(f"a fork has the {other[0]} of the sandbox that it comes from")
    parent = supervisor.sandboxes.own(caller.uid, id)
    if not parent.backend.places.layer.is_whole:
        why = (
            "it lies on the host" if parent.backend.description.system.kit is None else "it is a microVM or WebAssembly"
        )
        raise IntentcageError(
            f"only a sandbox with a workdir in its image can be forked, and this one's workspace is none: {why}"
        )
    files = await parent.capture()
    inherited = replace(parent.request, name=None, idle=None, log=None, trial=None)
    env = (inherited.env or {}) | (request.env or {})
    return Start(replace(inherited, **given | {"fork": None, "env": env}), files, origin=f"the sandbox {parent.id}")


async def _of_snapshot(supervisor: Supervisor, caller: Caller, request: CreateSandbox, id: str) -> Start:
    if request.image is not None:
        raise IntentcageError("a snapshot has an image of its own, so name only one of the two")
    files = await in_store(supervisor, caller, "cannot read the snapshot", lambda x: x.snapshot(id))
    workdir = request.workdir or (files.workdir if request.workspace is None else None)
    return Start(
        replace(request, image=files.reference, workdir=workdir, user=request.user or files.user),
        files,
        origin=f"the snapshot {id}",
    )


async def start_for(supervisor: Supervisor, caller: Caller, request: CreateSandbox) -> Start:
    if request.name and (found := await stopped(supervisor, caller, request.name)):
        return resumed_as(request, found)
    if request.fork is not None:
        return await _forked(supervisor, caller, request, request.fork)
    if request.snapshot is not None:
        return await _of_snapshot(supervisor, caller, request, request.snapshot)
    return Start(request)
