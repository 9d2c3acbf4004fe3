"""Holds a caller's choice of image and isolation to the rules, and has jobs fetch or build what is missing."""

import contextlib
import math
import os
from collections.abc import Awaitable, Callable, Mapping
from typing import TypeVar

import msgspec
import trio

from intentcage.daemon.caller import Caller, Waiting
from intentcage.daemon.jobs import Job, JobKind, Jobs
from intentcage.daemon.stores.systems.system import (
    FACTS,
    ImageFacts,
    Kit,
    System,
    facts_of,
    guest_memory,
    known_as,
    stamp_of,
)
from intentcage.daemon.stores.user_folders import UserFolders
from intentcage.daemon.threads import in_own_thread
from intentcage.policy import isolation
from intentcage.policy.rules import Floor
from intentcage.protocol import references
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.messages import Isolation
from intentcage.protocol.systems import Prepare, Progress, for_fetching

T = TypeVar("T")

Tell = Callable[[Progress], Awaitable[None]]

ONLY_MACHINES = "sandbox.hosted: the rules allow no folder of the host's. Name an image and a workdir in it"

_LONGEST_LINE = 4096


def reference_of(text: str) -> str:
    try:
        return references.parse(text)
    except ValueError as problem:
        raise IntentcageError(str(problem)) from None


def objection(floor: Floor, system: System) -> str | None:
    """Why these rules do not admit a sandbox that was made under others."""
    if floor.hosted and not system.is_machine:
        return ONLY_MACHINES
    if system.reference and system.image and not isolation.names_image(floor, system.reference):
        if system.image.digest not in isolation.digests(floor):
            return isolation.unadmitted(floor, system.reference)
    return isolation.objection(floor, system.isolation, with_image=bool(system.image))


class Preparer(msgspec.Struct, frozen=True):
    """For one call. `environ` is the daemon's own."""

    folders: UserFolders
    jobs: Jobs
    environ: Mapping[str, str]
    caller: Caller
    waiting: Waiting
    tell: Tell | None = None

    def _known(self, reference: str, digest: str | None) -> ImageFacts | None:
        with self.folders.folder_of(self.caller) as users:
            if digest:
                facts = facts_of(users, digest)
            else:
                with self.caller.acting() if references.is_local(reference) else contextlib.nullcontext():
                    stamp = stamp_of(reference)
                facts = known_as(users, reference, stamp)
            with contextlib.suppress(OSError):
                if facts:
                    os.utime(f"{facts.folder}/{FACTS}", dir_fd=users)
            return facts

    async def _image(
        self, floor: Floor, request: Prepare, reference: str, digest: str | None, with_config: bool
    ) -> ImageFacts:
        """With a `digest`, that very one."""
        only = None if isolation.names_image(floor, reference) else isolation.digests(floor)
        refusal = isolation.unadmitted(floor, reference)
        if only is not None and not (digest in only if digest else only):
            raise IntentcageError(refusal)
        if digest:
            only, refusal = [digest], f"it needs the image {digest}, and {reference} is no longer that one"
            reference = references.pinned(reference, digest)
        facts = None if request.refresh else await in_own_thread(lambda: self._known(reference, digest))
        facts = facts if facts and (only is None or facts.digest in only) else None
        if facts and (facts.config or not with_config):
            return facts
        arguments = reference, only, refusal, floor.image_size, for_fetching(request.environ or {}), facts
        return await self.run(JobKind.OBTAIN_IMAGE, arguments, ImageFacts)

    async def system(
        self, floor: Floor, request: Prepare, digest: str | None = None, *, with_config: bool = False
    ) -> System:
        kind = request.isolation or Isolation(floor.isolation or Isolation.NAMESPACE)
        if said := isolation.objection(floor, kind, with_image=request.image is not None):
            raise IntentcageError(said)
        reference = image = kit = None
        environ = for_fetching(request.environ or {})
        if request.image is not None:
            reference = reference_of(request.image)
            image = await self._image(floor, request, reference, digest, with_config)
        if kind is Isolation.VM:
            size = guest_memory(floor.limits.memory), math.ceil(floor.limits.cpus)
            chosen = self.environ.get("INTENTCAGE_KERNEL"), self.environ.get("INTENTCAGE_ACCELERATOR")
            kit = await self.run(JobKind.OBTAIN_VM, (*size, *chosen, environ), Kit)
        elif kind is Isolation.WASM:
            kit = await self.run(JobKind.OBTAIN_WASM, (), Kit)
        return System(kind, reference, image, kit)

    async def run(self, kind: JobKind, arguments: tuple[object, ...], result: type[T]) -> T:
        """The job says its progress into a pipe, and gives up once nobody reads that."""
        job = Job(kind, self.caller, arguments)
        reading, writing = os.pipe()
        outcome: list[T | Exception] = []

        def work() -> None:
            try:
                with self.folders.folder_of(self.caller) as folder:
                    outcome.append(self.jobs.run(job, [folder, writing], result))
            except Exception as problem:
                outcome.append(problem)
            finally:
                os.close(writing)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(in_own_thread, work)
            async with trio.lowlevel.FdStream(reading) as lines:
                with contextlib.suppress(OSError), self.waiting():
                    await self._pass_on(lines)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]

    async def _pass_on(self, lines: trio.abc.ReceiveStream) -> None:
        rest = b""
        async for data in lines:
            *whole, rest = (rest[-_LONGEST_LINE:] + data).split(b"\n")
            for line in whole:
                with contextlib.suppress(msgspec.DecodeError):
                    if self.tell:
                        await self.tell(msgspec.json.decode(line, type=Progress))
