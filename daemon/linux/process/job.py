"""The life of a child that does one job: it takes the caller's ids for good, and only then reads anything."""

import os
import pickle
import select
import threading
from collections.abc import Callable
from typing import BinaryIO

import msgspec

from intentcage.daemon.files import truncation
from intentcage.daemon.jobs import Finished, Job
from intentcage.daemon.linux.process import job_functions
from intentcage.kernel import credentials, namespaces
from intentcage.kernel.channel import Channel
from intentcage.kernel.privilege import PRIVILEGE
from intentcage.monitor.ids import ACTING_ID
from intentcage.protocol.errors import IntentcageError, causes
from intentcage.protocol.words import as_bytes

IDLE_SECONDS = 300


def _wait(channel: Channel, event: int, seconds: float | None = None) -> bool:
    waiting = select.poll()
    waiting.register(channel.socket, event)
    return bool(waiting.poll(seconds and seconds * 1000))


def _end_with_daemon(channel: Channel) -> None:
    try:
        _wait(channel, select.POLLRDHUP)
    finally:
        os._exit(1)


def _perform(function: Callable[..., object], job: Job, fds: list[int], file: BinaryIO) -> Finished:
    with file:
        try:
            result = msgspec.msgpack.encode(function(*fds, *job.arguments))
            file.seek(0)
            file.truncate()
            file.write(result)
        except IntentcageError as problem:
            behind = (each.errno for each in causes(problem) if isinstance(each, OSError))
            return Finished(as_bytes(str(problem)), cause=next(behind, None))
        except OSError as problem:
            return Finished(as_bytes(problem.strerror or str(problem)), problem.errno or 0)
    return Finished()


def _receive(channel: Channel) -> tuple[Job, BinaryIO, int, list[int]]:
    _, (exchange, lock, *fds) = channel.receive()
    file = open(exchange, "r+b")  # noqa: SIM115
    file.seek(0)
    return pickle.load(file), file, lock, fds


def main(channel: Channel) -> None:
    credentials.set_name(b"intentcage-job")
    job, file, lock, fds = _receive(channel)
    function = job_functions.load(job.kind)
    truncation.prepare()
    namespaces.setns(view := fds.pop(), namespaces.CLONE_NEWNS)
    os.close(view)
    become = PRIVILEGE.become_owner if job.as_owner else credentials.become_user
    become(job.caller.uid, job.caller.gid, job.caller.groups, real=ACTING_ID)
    threading.Thread(target=_end_with_daemon, args=[channel], daemon=True).start()
    while True:
        channel.send(msgspec.msgpack.encode(_perform(function, job, fds, file)))
        if not job.stays or not _wait(channel, select.POLLIN, IDLE_SECONDS):
            return
        os.close(lock)
        job, file, lock, fds = _receive(channel)
        os.close(fds.pop())  # the view that we are in
