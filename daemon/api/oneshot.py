"""The Run method: one command from start to end, for callers that cannot take descriptors."""

import contextlib
import os

import trio

from intentcage.daemon.caller import Waiting
from intentcage.daemon.sandbox.sandbox import Sandbox
from intentcage.protocol import messages
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.words import as_bytes

KEPT_BYTES = 1 << 20


async def _feed(fd: int, data: bytes) -> None:
    async with trio.lowlevel.FdStream(fd) as stream:
        with contextlib.suppress(trio.BrokenResourceError):
            await stream.send_all(data)


async def _gather(fd: int, kept: bytearray) -> None:
    async with trio.lowlevel.FdStream(fd) as stream:
        async for data in stream:
            kept += data[: KEPT_BYTES + 1 - len(kept)]


async def run(sandbox: Sandbox, request: messages.Run, fds: list[int], waiting: Waiting) -> messages.Ran:
    spawn = messages.Spawn(sandbox.id, request.argv, request.intents, env=request.env, timeout=request.timeout)
    with contextlib.ExitStack() as outer:
        spawned, (stdin, stdout, stderr) = await sandbox.spawner.spawn(spawn, fds, outer, waiting)
        outer.pop_all()
    out = bytearray()
    err = bytearray()
    outcome = None
    command = sandbox.commands.get(spawned.command)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(_feed, stdin, as_bytes(request.input or ""))
        nursery.start_soon(_gather, stdout, out)
        nursery.start_soon(_gather, stderr, err)
        with waiting():
            outcome = await sandbox.commands.collect(command)
        sandbox.life.end("its command has ended")  # and with it whatever else holds the pipes
    if outcome is None:
        raise IntentcageError("the caller hung up")
    texts = (os.fsdecode(bytes(kept[:KEPT_BYTES])) for kept in (out, err))
    return messages.Ran(outcome, next(texts), next(texts), max(len(out), len(err)) > KEPT_BYTES)
