"""The methods of io.intentcage.systems."""

import contextlib
import os
import stat
from collections.abc import Awaitable, Callable
from typing import TypeVar

from intentcage.daemon.caller import Caller, Waiting
from intentcage.daemon.jobs import JobKind
from intentcage.daemon.stores.systems import snapshots
from intentcage.daemon.stores.systems.machines import Header, Machines
from intentcage.daemon.stores.systems.preparing import Preparer, Tell
from intentcage.daemon.supervisor import Supervisor
from intentcage.daemon.threads import in_own_thread
from intentcage.protocol import messages as m
from intentcage.protocol import systems as s
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.log import records

T = TypeVar("T")


def preparer(supervisor: Supervisor, caller: Caller, waiting: Waiting, tell: Tell | None = None) -> Preparer:
    storage = supervisor.storage
    return Preparer(storage.systems, storage.jobs, supervisor.settings.environ, caller, waiting, tell)


async def in_store(supervisor: Supervisor, caller: Caller, failing: str, work: Callable[[Machines], T]) -> T:
    def run() -> T:
        with supervisor.storage.machines.using(caller, failing) as machines:
            return work(machines)

    return await in_own_thread(run)


def _described(id: str, header: Header) -> s.Snapshot:
    return s.Snapshot(
        id, header.created, header.reference, header.digest, header.workdir, header.user, header.labels, header.size
    )


def _listed(id: str, read: Callable[[str], Header | None]) -> s.Snapshot | None:
    try:
        return _described(id, header) if (header := read(id)) else None
    except IntentcageError as problem:
        return s.Snapshot(id, 0, "", "", None, None, [], 0, str(problem))


def _snapshots(machines: Machines) -> s.Snapshots:
    with machines.locked():
        found = filter(None, (_listed(id, machines.snapshot) for id in machines.snapshot_ids()))
        return s.Snapshots(sorted(found, key=lambda each: each.created), machines.used())


def _stopped(machines: Machines) -> s.StoppedSandboxes:
    found = filter(None, (_listed(name, machines.named) for name in machines.stopped()))
    return s.StoppedSandboxes([s.Stopped(x.id, x.created, x.image, x.workdir, x.labels, x.problem) for x in found])


def _images_in_use(machines: Machines) -> set[str]:
    with machines.locked():
        return machines.images_in_use()


def _archive(fds: list[int]) -> int:
    """A job would wait for ever on a pipe that nobody serves."""
    if not fds or not stat.S_ISREG(os.fstat(fds[0]).st_mode):
        raise IntentcageError("the call needs the descriptor of a regular file, for the archive")
    return fds[0]


async def _of_snapshots(supervisor: Supervisor, caller: Caller, request: m.Strict, fds: list[int]) -> m.Value:
    jobs = supervisor.storage.jobs

    async def doing(failing: str, work: Callable[[Machines], T]) -> T:
        return await in_store(supervisor, caller, failing, work)

    match request:
        case s.TakeSnapshot():
            sandbox = supervisor.sandboxes.own(caller.uid, request.sandbox)
            await doing("cannot take the snapshot", Machines.require_room_for_snapshot)
            header = await sandbox.capture()
            id = await doing("cannot take the snapshot", lambda machines: snapshots.keep(machines, header))
            sandbox.log.write(records.SnapshotTaken(id))
            return s.OneSnapshot(_described(id, header))
        case s.RemoveSnapshot():
            await doing("cannot remove the snapshot", lambda machines: machines.remove_snapshot(request.snapshot))
            supervisor.log.write(records.SnapshotOperated(request.snapshot, "remove"), caller.uid)
        case s.ExportSnapshot():
            target = _archive(fds)
            await doing(
                "cannot export the snapshot", lambda x: snapshots.export(x, jobs, caller, request.snapshot, target)
            )
            supervisor.log.write(records.SnapshotOperated(request.snapshot, "export"), caller.uid)
        case s.ImportSnapshot():
            source, most = _archive(fds), supervisor.in_force(caller).rules.floor.snapshots
            id = await doing("cannot import the archive", lambda x: snapshots.take_in(x, jobs, caller, source, most))
            supervisor.log.write(records.SnapshotOperated(id, "import"), caller.uid)
            return s.OneSnapshot(_described(id, await doing("cannot read the snapshot", lambda x: x.snapshot(id))))
        case s.ListSnapshots():
            return await doing("cannot list the snapshots", _snapshots)
        case s.ListStopped():
            if not supervisor.storage.machines.may_have(caller):
                return s.StoppedSandboxes([])
            return await doing("cannot list the stopped sandboxes", _stopped)
    return m.Nothing()


async def perform(
    supervisor: Supervisor,
    caller: Caller,
    request: m.Strict,
    fds: list[int],
    waiting: Waiting,
    send: Callable[[m.Value], Awaitable[None]] | None,
) -> m.Value:
    async def tell(progress: s.Progress) -> None:
        if send:
            await send(s.Prepared(progress))

    own = preparer(supervisor, caller, waiting, tell)
    match request:
        case s.Prepare():
            system = await own.system(supervisor.in_force(caller).rules.floor, request)
            return s.Prepared(None, system.digest, system.kit.notes if system.kit else [])
        case s.PruneImages():
            kept = await in_store(supervisor, caller, "cannot tell which images are in use", _images_in_use)
            return await own.run(JobKind.PRUNE_IMAGES, (kept, request.names), s.Pruned)
        case s.ListImages():
            kept = set()
            with contextlib.suppress(IntentcageError):  # `snapshots` says which header cannot be read
                kept = await in_store(supervisor, caller, "", _images_in_use)
            return await own.run(JobKind.LIST_IMAGES, (kept,), s.Images)
    return await _of_snapshots(supervisor, caller, request, fds)
