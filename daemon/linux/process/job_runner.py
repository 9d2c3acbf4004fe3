"""The daemon's side of a job."""

import contextlib
import os
import pickle
from collections.abc import Sequence
from typing import TypeVar

import msgspec
import trio
from msgspec.structs import replace

from intentcage.daemon.caller import Caller
from intentcage.daemon.jobs import Finished, Job, JobDied, JobKind
from intentcage.daemon.linux.process import warm
from intentcage.daemon.linux.process.children import Child, Gone, Launcher
from intentcage.kernel.files import closing
from intentcage.kernel.inodes import memfd_create
from intentcage.kernel.libc import error
from intentcage.protocol.errors import IntentcageError

T = TypeVar("T")

PATIENCE_SECONDS = 3600  # an apply or an undo may copy a great deal

_MOST_STAYING = 16
_Key = tuple[JobKind, Caller, int]  # with its view's inode
_FINISHED = msgspec.msgpack.Decoder(Finished)


class JobRunner:
    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._token = trio.lowlevel.current_trio_token()
        self._staying: dict[_Key, Child] = {}

    def run(
        self, job: Job, fds: Sequence[int], result: type[T], lock: int | None = None, *, view: int | None = None
    ) -> T:
        with open(memfd_create(b"job"), "w+b") as exchange, contextlib.ExitStack() as stack:
            pickle.dump(job, exchange)
            exchange.seek(0)
            given = [exchange.fileno(), exchange.fileno() if lock is None else lock, *fds]
            if job.in_our_mounts:
                view = stack.enter_context(closing(os.open("/proc/thread-self/ns/mnt", os.O_RDONLY)))
            elif view is None:
                view = job.caller.view(stack)
            key = job.kind, replace(job.caller, ticket=0), os.fstat(view).st_ino
            finished = trio.from_thread.run(self._in_child, job, [*given, view], key, trio_token=self._token)
            if finished.errno is not None:
                raise OSError(finished.errno, os.fsdecode(finished.error or b""))
            if finished.error is not None:
                raise IntentcageError(os.fsdecode(finished.error)) from (
                    error(finished.cause) if finished.cause else None
                )
            with open(exchange.fileno(), "rb", buffering=0, closefd=False) as unbuffered:
                unbuffered.seek(0)
                return msgspec.msgpack.decode(unbuffered.read(), type=result)

    def dismiss(self, view: int) -> None:
        if keys := [key for key in list(self._staying) if key[2] == os.fstat(view).st_ino]:
            trio.from_thread.run(self._end, keys, trio_token=self._token)

    async def _end(self, keys: list[_Key]) -> None:
        for key in keys:
            if child := self._staying.pop(key, None):
                await child.aclose()

    async def _in_child(self, job: Job, fds: list[int], key: _Key) -> Finished:
        """A child that stays serves only jobs with its `key`."""
        if child := self._staying.pop(key, None):
            with contextlib.suppress(JobDied):  # it has left, or earlier jobs have used up its memory
                return await self._perform(child, job, fds, key)
        child = await self._launcher.fork(warm.JOB, "the process that works with your rights")
        return await self._perform(child, job, fds, key)

    async def _perform(self, child: Child, job: Job, fds: list[int], key: _Key) -> Finished:
        try:
            await child.send(None, fds)
            await child.until_it_speaks(PATIENCE_SECONDS)
            finished: Finished = (await child.receive(_FINISHED))[0]
        except BaseException as problem:
            await child.aclose()  # it may be in the middle of a step, under a lock that we are about to give up
            if isinstance(problem, Gone):
                raise JobDied(str(problem)) from None
            raise
        if not job.stays or self._staying.setdefault(key, child) is not child:
            child.let_go()
        if len(self._staying) > _MOST_STAYING:
            self._staying.pop(next(iter(self._staying))).let_go()
        return finished
