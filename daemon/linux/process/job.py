"""The life of a child that does one job: it takes the caller's ids for good, and only then reads anything."""

import importlib
import os
import pickle
import threading

import msgspec

from intentcage.daemon.caller import ACTING_ID
from intentcage.daemon.files import truncation
from intentcage.daemon.jobs import Job
from intentcage.kernel import credentials, namespaces
from intentcage.kernel.channel import Channel
from intentcage.kernel.privilege import PRIVILEGE
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.words import as_bytes


class Finished(msgspec.Struct, frozen=True):
    """Without an error, the result is in the file that the job came in."""

    error: bytes | None = None
    errno: int | None = None


def _end_with_daemon(channel: Channel) -> None:
    try:
        channel.socket.recv(1)
    finally:
        os._exit(1)


def main(channel: Channel) -> None:
    credentials.set_name(b"intentcage-job")
    _, (exchange, _lock, *fds) = channel.receive()
    with open(exchange, "r+b") as file:
        job: Job = pickle.load(file)
        function = getattr(importlib.import_module(job.module), job.function)
        truncation.prepare()
        if job.in_our_mounts:
            namespaces.setns(fds.pop(), namespaces.CLONE_NEWNS)
        become = PRIVILEGE.become_owner if job.as_owner else credentials.become_user
        become(job.caller.uid, job.caller.gid, job.caller.groups, real=ACTING_ID)
        threading.Thread(target=_end_with_daemon, args=[channel], daemon=True).start()
        finished = Finished()
        try:
            result = msgspec.msgpack.encode(function(*fds, *job.arguments))
            file.seek(0)
            file.truncate()
            file.write(result)
        except IntentcageError as problem:
            finished = Finished(as_bytes(str(problem)))
        except OSError as problem:
            finished = Finished(as_bytes(problem.strerror or str(problem)), problem.errno or 0)
    channel.send(msgspec.msgpack.encode(finished))
