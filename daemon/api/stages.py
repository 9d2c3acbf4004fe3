"""The methods of io.intentcage.stage."""

import contextlib
import os
from collections.abc import Iterator

from intentcage.daemon.caller import Caller
from intentcage.daemon.files.tree import TOP, Tree, lineage
from intentcage.daemon.log.log import Log, SandboxLog
from intentcage.daemon.settings import InForce
from intentcage.daemon.stores.stage import layer, rewrite
from intentcage.daemon.stores.stage.layer import OverlayEntry
from intentcage.daemon.stores.stage.overlay import Overlay
from intentcage.daemon.stores.stage.store import UPPER, StageFolder, default_name
from intentcage.daemon.stores.stage.work import Work
from intentcage.daemon.stores.storage import Storage
from intentcage.daemon.threads import in_own_thread
from intentcage.kernel.files import PATH_MAX
from intentcage.policy.patterns import is_under
from intentcage.protocol import stage as m
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.log.records import StageApplied, StageDiscarded, StageRolledBack, text
from intentcage.protocol.messages import Nothing, Strict, Value
from intentcage.protocol.words import os_bytes, printable

_LOGGED_PATHS = 100


async def perform(storage: Storage, daemons_log: Log, caller: Caller, in_force: InForce, request: Strict) -> Value:
    call = _Call(storage, caller, in_force)
    reply = await in_own_thread(lambda: call.answer(request))
    log = SandboxLog(daemons_log, None, caller.uid, None, call.session)
    match request, reply:
        case m.Apply(stage, _, force), m.Applied(applied, refused) if applied or refused:
            paths = list(map(text, applied[:_LOGGED_PATHS]))
            log.write(StageApplied(stage, len(applied), len(refused), bool(force), paths))
        case m.Discard(stage), m.Discarded(True):
            log.write(StageDiscarded(stage))
        case m.RollBack(stage), _:
            log.write(StageRolledBack(stage))
    return reply


def _path(given: str) -> bytes:
    path = os_bytes(given, "a path")
    if not 0 < len(path) < PATH_MAX:
        raise IntentcageError(f"a path has from 1 to {PATH_MAX - 1} bytes")
    return path


def _inside(given: str, workspace: bytes) -> bytes:
    path = os.path.normpath(os.path.join(workspace, _path(given)))
    if not is_under(path, workspace):
        raise IntentcageError(f"{printable(given)} lies outside the workspace {printable(os.fsdecode(workspace))}")
    return path[len(workspace) + 1 :]


def _chosen(paths: list[str] | None, workspace: bytes) -> set[bytes]:
    return {TOP} if paths is None else {_inside(path, workspace) for path in paths}


class _Call:
    def __init__(self, storage: Storage, caller: Caller, in_force: InForce) -> None:
        self._storage = storage
        self._in_force = in_force
        self._store = storage.stages
        self._jobs = storage.jobs
        self._live = storage.live
        self._caller = caller
        self.session: str | None = None  # of what is applied

    def _layer(self, live: Overlay) -> OverlayEntry:
        with live.folder.open(UPPER) as upper:
            return layer.read(Tree(upper), live.header, self._jobs, self._caller)

    def answer(self, request: Strict) -> Value:
        match request:
            case m.ListStages():
                return m.Stages([state for stage in self._stages() if (state := self._state(stage))])
            case m.FindStage():
                return self._find(request)
        assert isinstance(request, m.ListChanges | m.Read | m.Apply | m.Discard | m.Checkpoint | m.RollBack)
        with self._store.locked(self._caller.uid, request.stage) as stage, contextlib.ExitStack() as stack:
            live = self._live.get((self._caller.uid, request.stage))
            if isinstance(request, m.Checkpoint | m.RollBack):
                if not live:
                    raise IntentcageError(f"checkpoints need a sandbox, and the stage {request.stage} has none here")
                if isinstance(request, m.Checkpoint):
                    rewrite.checkpoint(live, self._layer(live))
                elif live.checkpoint:
                    rewrite.roll_back(live, self._layer(live), live.checkpoint)
                else:
                    raise IntentcageError("there is no checkpoint to roll back to. Applying or discarding ends one.")
                return Nothing()
            if not stage:
                return _nothing_staged(request)
            if isinstance(request, m.Apply | m.Discard) and not live and stage.in_use:
                raise IntentcageError(f"a sandbox of another daemon is working on {stage.name}. Wait for its end.")
            if isinstance(request, m.Discard):
                if live:
                    live.checkpoint = None
                    rewrite.roll_back(live, self._layer(live), OverlayEntry.on_host(TOP))
                else:
                    stage.remove()
                return m.Discarded(True)
            return self._with_workspace(Work(stack, stage, self._caller, self._jobs, live), request)

    def _with_workspace(self, work: Work, request: m.ListChanges | m.Read | m.Apply) -> Value:
        if isinstance(request, m.Read):
            sides = [(_inside(side.path, work.header.workspace), bool(side.staged)) for side in request.files]
            return m.Contents(work.read(sides))
        paths = _chosen(request.paths, work.header.workspace)
        if isinstance(request, m.ListChanges):
            return m.Changes([change.message() for change in work.compare(paths).changes])
        self.session = work.stage.session()
        own_files = self._in_force.own_files + self._storage.own_files(self._caller, self._caller.home)
        with self._storage.history.folder_of(self._caller) as history:
            exported = work.apply(paths, self._in_force.rules, own_files, history, force=bool(request.force))
        return m.Applied(
            [os.fsdecode(path) or "." for path in exported.applied],
            [
                m.Refused(os.fsdecode(path) or ".", reason, path in exported.conflicts)
                for path, reason in sorted(exported.refused.items())
            ],
        )

    def _stages(self) -> Iterator[StageFolder]:
        for name in self._store.names(self._caller.uid):
            with self._store.locked(self._caller.uid, name) as stage:
                if stage:
                    yield stage

    def _state(self, stage: StageFolder) -> m.StageState | None:
        workspace = ""
        created = 0.0
        in_use = stage.in_use
        try:
            header = stage.header()
            workspace = os.fsdecode(header.workspace)
            created = header.created
            with contextlib.ExitStack() as stack:
                changes = len(Work(stack, stage, self._caller, self._jobs).settle())
        except (IntentcageError, OSError) as problem:
            return m.StageState(stage.name, workspace, created, in_use, 0, str(problem))
        return m.StageState(stage.name, workspace, created, in_use, changes, None) if changes or in_use else None

    def _find(self, request: m.FindStage) -> m.Found:
        here = os.path.normpath(_path(request.workspace))
        if not here.startswith(b"/"):
            raise IntentcageError("the workspace must be an absolute path")
        workspaces = {}
        for stage in self._stages():
            workspaces[stage.name] = b""  # one that cannot be read can still be discarded
            with contextlib.suppress(IntentcageError):
                workspaces[stage.name] = stage.header().workspace
        if request.stage is not None:
            if request.stage not in workspaces:
                name = printable(request.stage[:80])
                raise IntentcageError(f"you have no stage {name}. It may have been applied or discarded.")
            return m.Found(request.stage, os.fsdecode(workspaces[request.stage]))
        for folder in filter(None, lineage(here)):
            names = [name for name, workspace in workspaces.items() if workspace == folder]
            names = [default_name(folder)] if default_name(folder) in workspaces else names
            if len(names) > 1:
                raise IntentcageError(f"the workspace has several stages. Name one of them: {', '.join(names)}")
            if names:
                return m.Found(names[0], os.fsdecode(folder))
        return m.Found(default_name(here), os.fsdecode(here))


def _nothing_staged(request: m.ListChanges | m.Read | m.Apply | m.Discard) -> Value:
    match request:
        case m.ListChanges():
            return m.Changes([])
        case m.Apply():
            return m.Applied([], [])
        case m.Discard():
            return m.Discarded(False)
    raise IntentcageError(f"you have no stage {request.stage}. It may have been applied or discarded.")
