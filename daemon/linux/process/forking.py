"""What a launcher does: it is given a role and a socket, and forks. No controller's data is ever in its memory."""

import gc
import os
import select
import signal
import threading
from collections.abc import Callable
from typing import NoReturn

from intentcage.kernel import credentials, files, namespaces
from intentcage.kernel.channel import Channel, close_each
from intentcage.kernel.processes import pidfd_open


def live(role: Callable[[Channel], None], fds: list[int]) -> NoReturn:
    """The whole life of a child, with its socket and the doors of its cgroups."""
    fd, *doors = fds
    status = 1
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for door in doors:
            os.write(door, b"0")
        files.close_all_but({0, 1, 2, fd})
        first_order = select.poll()
        first_order.register(fd, select.POLLIN)
        if not first_order.poll(0):
            credentials.set_name(b"intentcage-idle")
            first_order.poll()
        role(Channel(fd))
        status = 0
    except (EOFError, ConnectionError):
        status = 0
    except BaseException as problem:
        os.write(2, f"intentcage: a process of a sandbox failed: {problem!r}\n".encode())
    finally:
        os._exit(status)


def first_process(role: Callable[[Channel], None], fds: list[int]) -> int:
    """Of a new PID namespace. A thread forks it, since we may have no right to return to our own namespace."""
    outcome: list[int | OSError] = []

    def fork() -> None:
        try:
            namespaces.unshare(namespaces.CLONE_NEWPID)
            outcome.append(os.fork() or live(role, fds))
        except OSError as problem:
            outcome.append(problem)

    (thread := threading.Thread(target=fork)).start()
    thread.join()
    if isinstance(outcome[0], OSError):
        raise outcome[0]
    return outcome[0]


def serve(fd: int, fork: Callable[[bytes, list[int]], int]) -> NoReturn:
    """Until the daemon hangs up. `fork` takes a role and the child's descriptors, and returns its pid."""
    channel = Channel(fd)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps; the daemon watches pidfds
    gc.freeze()
    try:
        while True:
            role, given = channel.receive()
            try:
                pid = fork(role, given)
                handle = pidfd_open(pid)
            except OSError as problem:
                channel.send(str(problem.strerror).encode())
            else:
                channel.send(b"%d" % pid, [handle])
                os.close(handle)
            close_each(given)
    except (EOFError, ConnectionError):
        os._exit(0)
