"""Makes layers of a sandbox's files, and snapshots of layers. Jobs do the copying. For a thread of its own."""

import os
import time

from msgspec.structs import replace

from intentcage.daemon.caller import Caller
from intentcage.daemon.jobs import Job, JobKind, Jobs
from intentcage.daemon.stores.systems.machines import (
    LAYERS,
    MOST_LAYERS,
    NEW,
    Header,
    Machine,
    Machines,
    decoded,
    encoded,
)
from intentcage.kernel.inodes import sync_file_system
from intentcage.policy.oversight import LABELS
from intentcage.protocol.errors import IntentcageError


def _paths(layers: list[str]) -> list[bytes]:
    return [LAYERS + b"/" + name.encode() for name in layers]


def capture(machine: Machine, jobs: Jobs, caller: Caller, most: int) -> None:
    """While no command runs. Afterwards the header's `captured` shows the sandbox's files.

    A new layer has what changed since the last one. Once there are too many, it has all that the sandbox has changed,
    or all that differs from the image.
    """
    machines, header = machine.machines, machine.header
    goes_on = 0 < len(header.captured) < MOST_LAYERS
    beneath = header.captured if goes_on else header.layers
    joined = beneath if not goes_on and len(beneath) >= MOST_LAYERS * 3 // 4 else []
    arguments = machine.path, _paths(joined), goes_on, most - machines.used(), most
    captured: list[str] = []  # after a failure the job's manifest may be ahead of the layers
    try:
        size = jobs.run(Job(JobKind.CAPTURE_LAYER, caller, arguments, as_owner=True), [machines.tree.fd], int)
        with machines.locked():
            new = [machines.add_layer(machine.path + b"/" + NEW, size)] if size else []
            machine.save(replace(machine.header, captured=[*beneath[len(joined) :], *new]))
            captured = machine.header.captured
    finally:
        machine.header = replace(machine.header, captured=captured)
        machines.tree.clear(machine.path + b"/" + NEW)
    if header.captured and not goes_on:
        machines.sweep()


def of_last_capture(machine: Machine) -> Header:
    return replace(
        machine.header, created=time.time(), layers=machine.header.captured, captured=[], request={}, ends_at=None
    )


def keep(machines: Machines, header: Header) -> str:
    sync_file_system(machines.tree.fd)  # or a crash could leave empty files under a header that says they are whole
    with machines.locked():
        machines.require_room_for_snapshot()
        if not all(map(machines.tree.lstat, _paths(header.layers))):
            raise IntentcageError("the sandbox has ended, and its files are gone")
        return machines.add_snapshot(header)


def export(machines: Machines, jobs: Jobs, caller: Caller, id: str, archive: int) -> None:
    header = machines.snapshot(id)
    job = Job(JobKind.EXPORT_SNAPSHOT, caller, (_paths(header.layers), encoded(header)), as_owner=True)
    jobs.run(job, [machines.tree.fd, archive], bool)


def take_in(machines: Machines, jobs: Jobs, caller: Caller, archive: int, most: int) -> str:
    machines.require_room_for_snapshot()
    with machines.working() as work:
        job = Job(JobKind.IMPORT_SNAPSHOT, caller, (work, most - machines.used(), most), as_owner=True)
        raw, sizes = jobs.run(job, [machines.tree.fd, archive], tuple[bytes, list[int]])
        header = decoded(raw, "the archive's header")
        if len(sizes) != len(header.layers) or not set(header.labels) <= set(LABELS):
            raise IntentcageError("the archive's header does not fit its files")
        sync_file_system(machines.tree.fd)
        with machines.locked():
            layers = [machines.add_layer(os.path.join(work, b"%d" % n), size) for n, size in enumerate(sizes)]
            return machines.add_snapshot(replace(header, layers=layers, captured=[], request={}, ends_at=None))
