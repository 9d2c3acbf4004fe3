"""The methods of io.intentcage.history. Each is a job, which runs with the caller's rights."""

import json
import os
from typing import TypeVar

import msgspec

from intentcage.daemon.caller import Caller
from intentcage.daemon.jobs import Job, JobKind
from intentcage.daemon.log.log import Log
from intentcage.daemon.settings import InForce
from intentcage.daemon.stores.history.orders import UndoOrder
from intentcage.daemon.stores.storage import Storage
from intentcage.daemon.threads import in_own_thread
from intentcage.kernel.files import PATH_MAX
from intentcage.protocol import history as m
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.log.records import HistoryUndone, text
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


async def perform(storage: Storage, log: Log, caller: Caller, in_force: InForce, request: Strict) -> Value:
    rules = in_force.rules.history

    async def job(kind: JobKind, reply: type[V], *arguments: object) -> V:
        def run() -> V:
            with storage.history.folder_of(caller) as folder:
                raw = storage.jobs.run(Job(kind, caller, (rules, *arguments), as_owner=True), [folder], bytes)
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
        log.write(record, caller.uid)
    return undone
