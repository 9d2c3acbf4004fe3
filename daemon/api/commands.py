"""Spawn, with the intents that are inferred for it, and the methods of io.intentcage.streams."""

import contextlib
import json
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from intentcage.daemon.api import oversight
from intentcage.daemon.caller import Waiting
from intentcage.daemon.jobs import Job, JobDied, JobKind
from intentcage.daemon.sandbox.sandbox import Sandbox
from intentcage.daemon.supervisor import Supervisor
from intentcage.daemon.threads import in_own_thread
from intentcage.protocol import messages as m
from intentcage.protocol import streams
from intentcage.protocol.errors import IntentcageError, IntentRefused
from intentcage.protocol.inferring import warning
from intentcage.protocol.oversight import Inferred


async def _inferred(supervisor: Supervisor, sandbox: Sandbox, request: m.Spawn) -> Inferred:
    """A job reads the command line, as the caller. If the parser dies of it, nothing is inferred."""
    cwd = request.cwd or (sandbox.spawner.shells.get(request.shell).folder if request.shell else None)
    arguments = request.argv, oversight.rules_for(supervisor, sandbox.caller), sandbox.workspace, cwd, request.env
    place = sandbox.backend.workplace
    job = Job(JobKind.INFER, place.user, (*arguments, request.reasoning), stays=True)
    try:
        async with sandbox.workplace() if place.is_an_overlay else contextlib.nullcontext():
            answer = await in_own_thread(lambda: supervisor.storage.jobs.run(job, [], str, view=place.view))
    except JobDied as problem:
        return Inferred(
            [], [], None, [warning("inferred nothing, since the parser failed on this command line", problem)]
        )
    return msgspec.convert(json.loads(answer), Inferred)


async def spawn(
    supervisor: Supervisor,
    sandbox: Sandbox,
    request: m.Spawn,
    fds: Sequence[int],
    outer: contextlib.ExitStack,
    waiting: Waiting,
) -> tuple[m.Spawned, list[int]]:
    if request.reasoning is not None and not request.infer:
        raise IntentcageError("reasoning is read only with infer")
    if request.detached and sandbox.name is None:
        raise IntentcageError("only a sandbox with a name outlasts its client, and so can have a detached command")
    inferred = await _inferred(supervisor, sandbox, request) if request.infer else Inferred([], [])
    request = replace(request, inferred=inferred.inference or request.inferred)
    optional, warnings = inferred.optional, [*inferred.warnings]
    while True:
        intents = [*(request.intents or ()), *inferred.needed, *optional][: m.MOST_INTENTS]
        try:
            spawned, ends = await sandbox.spawner.spawn(replace(request, intents=intents), fds, outer, waiting)
            return replace(spawned, warnings=warnings), ends
        except IntentRefused as refused:
            if optional == (optional := [each for each in optional if each.name != refused.intent]):
                raise
            warnings.append(warning(f"going on without the inferred intent {refused.intent}", refused))


async def perform(sandbox: Sandbox, request: streams.Call, waiting: Waiting) -> m.Value:
    carriers = sandbox.spawner.carriers
    match request:
        case streams.Read():
            carried = carriers.get(request.command)
            with waiting():
                output = await carried.read(request.since or 0, bool(request.at_once))
                if output.ended and not carried.detached:
                    carriers.forget(carried)
                return output
        case streams.Write():
            with waiting():
                found = carriers.find(request.command)
                return streams.Written(await found.write(request.data) if found else False)
        case streams.Close() if found := carriers.find(request.command):
            found.close(request.stream)
        case streams.Resize() if found := carriers.find(request.command):
            found.resize(request.size)
        case streams.ListDetached():
            return streams.Detached(carriers.detached())
    return m.Nothing()
