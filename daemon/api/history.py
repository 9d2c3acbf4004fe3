"""The methods of io.intentcage.history. Each is a job, which runs with the caller's rights."""

import json
import os
from collections.abc import Callable
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from intentcage.daemon.caller import Caller
from intentcage.daemon.jobs import Job, JobKind, Workplace
from intentcage.daemon.log.log import Log
from intentcage.daemon.sandbox.sandbox import Sandbox
from intentcage.daemon.settings import InForce
from intentcage.daemon.stores.history.orders import UndoOrder
from intentcage.daemon.stores.storage import Storage
from intentcage.daemon.threads import in_own_thread
from intentcage.kernel.files import PATH_MAX
from intentcage.policy.history import HistoryRules
from intentcage.protocol import history as m
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.log.records import HistoryUndone, Record, text
from intentcage.protocol.messages import Strict, Value
from intentcage.protocol.stage import Contents
from intentcage.protocol.words import os_bytes

V = TypeVar("V", bound=Value)

_LOGGED_PATHS = 100


def _path(given: str) -> bytes:
    path = os_bytes(given, "a path")
    if not 0 < len(path) < PATH_MAX:
        raise IntentcageError(f"a path has from 1 to {PATH_MAX - 1} bytes")
    return path


def _chosen(request: m.ListSteps | m.Undo) -> tuple[m.Selector, bytes, list[bytes] | None]:
    workspace = _path(request.selector.workspace)
    if not workspace.startswith(b"/"):
        raise IntentcageError("the workspace must be an absolute path")
    paths = None if request.paths is None else list(map(_path, request.paths))
    return request.selector, os.path.normpath(b"/" + workspace.lstrip(b"/")), paths


def reader(caller: Caller, request: Strict) -> Caller:
    """With whose rights the history is read. It holds a user's files, so not even an operator may read another's."""
    if not isinstance(request, m.ListSteps | m.ReadVersions) or request.uid in (None, caller.uid):
        return caller
    if caller.uid != 0 or request.uid is None:
        raise IntentcageError("only root may read another user's history")
    return Caller.named(request.uid, caller.ticket)


def machine_named(request: Strict) -> tuple[str | None, bool]:
    """The sandbox that a call names, and whether it says that this is a machine."""
    if isinstance(request, m.ReadVersions):
        return request.machine, bool(request.machine)
    assert isinstance(request, m.ListSteps | m.Undo)
    chosen = request.selector
    within = next(filter(None, ((each or "").rpartition("/")[0] for each in (chosen.command, chosen.lease))), None)
    return chosen.machine or chosen.sandbox or within, bool(chosen.machine)


async def in_machine(storage: Storage, machine: Sandbox, request: Strict) -> Value:
    """Its history is its own, and has the steps from before it was last started too."""
    if getattr(request, "uid", None) not in (None, machine.caller.uid):
        raise IntentcageError("a machine's history can be read only by its own user")
    if isinstance(request, m.ListSteps | m.Undo):
        chosen = replace(request.selector, workspace=machine.workspace, machine=None)
        if chosen.sandbox is not None and chosen.sandbox == machine.name:
            chosen = replace(chosen, sandbox=None, since=chosen.since or 0)
        request = replace(request, selector=chosen)
    async with machine.workplace() as place:
        reply = await _perform(storage, machine.log.write, place, machine.rules.history, request)
    return m.Steps([replace(each, machine=machine.id) for each in reply.steps]) if isinstance(reply, m.Steps) else reply


async def perform(storage: Storage, log: Log, caller: Caller, in_force: InForce, request: Strict) -> Value:
    place = Workplace(caller, None, lambda: storage.history.folder_of(caller))
    return await _perform(storage, lambda record: log.write(record, caller.uid), place, in_force.rules.history, request)


async def _perform(
    storage: Storage, write: Callable[[Record], object], place: Workplace, rules: HistoryRules, request: Strict
) -> Value:
    async def job(kind: JobKind, reply: type[V], *arguments: object) -> V:
        def run() -> V:
            with place.history() as folder:
                order = Job(kind, place.user, (rules, *arguments), as_owner=True)
                raw = storage.jobs.run(order, [folder], bytes, view=place.view)
            return msgspec.convert(json.loads(raw), reply)

        return await in_own_thread(run)

    if isinstance(request, m.ListSteps):
        return await job(JobKind.LIST_STEPS, m.Steps, *_chosen(request))
    if isinstance(request, m.ReadVersions):
        versions = [(_path(each.path), each.after) for each in request.files]
        return await job(
            JobKind.READ_VERSIONS, Contents, request.step, request.workspace and _path(request.workspace), versions
        )
    assert isinstance(request, m.Undo)
    if request.redo and request.selector != m.Selector(request.selector.workspace):
        raise IntentcageError("a redo takes back the last undo, so its selector has only a workspace")
    flags = bool(request.redo), bool(request.force), bool(request.dry_run)
    order = UndoOrder(*_chosen(request), *flags, os_bytes(request.search_path or "", "the PATH"))
    undone = await job(JobKind.UNDO, m.Undone, order)
    if not order.dry_run and (undone.restored or undone.left_alone):
        record = HistoryUndone(
            commands=[text(each.partition(":")[0]) for each in undone.undid[-_LOGGED_PATHS:]],
            restored=len(undone.restored),
            left_alone=len(undone.left_alone),
            forced=bool(request.force),
            paths=list(map(text, undone.restored[:_LOGGED_PATHS])),
            redone=undone.redone,
        )
        write(record)
    return undone
