"""The warm, single-threaded process from which each sandbox's PID 1 and broker fork.

It is given a role and a socket, and nothing else: no controller's data is ever in its memory.
"""

import gc
import os
import resource
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from intentcage.broker import main as broker
from intentcage.broker import traps
from intentcage.daemon import init
from intentcage.daemon.warm import BROKER
from intentcage.kernel import files, namespaces
from intentcage.kernel.channel import Channel
from intentcage.policy.decide import Policy
from intentcage.policy.load import built_in
from intentcage.policy.places import Places
from intentcage.policy.rules import Access


def _live(role: Callable[[Channel], None], fd: int) -> NoReturn:
    status = 1
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        files.close_all_but({0, 1, 2, fd})
        role(Channel(fd))
        status = 0
    except (EOFError, ConnectionError):
        status = 0
    except BaseException as problem:
        os.write(2, f"intentcage: a process of a sandbox failed: {problem!r}\n".encode())
    finally:
        os._exit(status)


def _broker(channel: Channel) -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    broker.main(channel)


def _fork(role: bytes, fd: int, own_pid_namespace: int) -> int:
    if role == BROKER:
        return os.fork() or _live(_broker, fd)
    namespaces.unshare(namespaces.CLONE_NEWPID)
    try:
        return os.fork() or _live(init.main, fd)
    finally:
        namespaces.setns(own_pid_namespace, namespaces.CLONE_NEWPID)


def _warm_up() -> None:
    """What is compiled and cached here, every broker has at once, and shares."""
    traps.handlers(frozenset())
    policy = Policy(built_in(), Places(b"/workspace", b"/home"))
    for path in (b"/usr/lib/x", b"/workspace/x", b"/workspace/.git/x"):
        policy.forbidding(Access.WRITE, path)


def main(fd: int) -> None:
    channel = Channel(fd)
    own_pid_namespace = os.open("/proc/self/ns/pid", os.O_RDONLY)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps; the daemon watches pidfds
    _warm_up()
    gc.freeze()
    while True:
        role, (given,) = channel.receive()
        try:
            pid = _fork(role, given, own_pid_namespace)
            handle = os.pidfd_open(pid)
        except OSError as problem:
            channel.send(str(problem.strerror).encode())
        else:
            channel.send(b"%d" % pid, [handle])
            os.close(handle)
        os.close(given)


if __name__ == "__main__":
    try:
        main(int(sys.argv[1]))
    except (EOFError, ConnectionError):
        os._exit(0)
