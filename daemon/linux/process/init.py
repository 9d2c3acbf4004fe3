"""A sandbox's PID 1. It builds the tree, makes the namespaces, starts commands and reaps processes.

When the daemon hangs up it exits, and the kernel ends every process of the sandbox with it.
"""

import contextlib
import os
import pickle
import resource
import select
import signal
import socket
from collections.abc import Iterator

import msgspec

from intentcage.broker.messages import AGENT_SOCKET
from intentcage.daemon.linux.process import start
from intentcage.daemon.linux.tree import layout
from intentcage.kernel import credentials, landlock, namespaces, seccomp
from intentcage.kernel.channel import Channel, close_each
from intentcage.kernel.privilege import PRIVILEGE
from intentcage.protocol.relay import RESOLVER


class Build(msgspec.Struct, frozen=True):
    steps: list[layout.LayoutStep]
    disk: int
    uid: int
    groups: tuple[int, ...]
    inside: tuple[int, int] | None  # as which user and group those show, if not as they are
    hostname: str
    agent: bool
    landlock_guards_sockets: bool
    exceptions: bytes  # the compiled filter
    most_processes: int  # or 0, where a cgroup sees to that


class Start(msgspec.Struct, frozen=True):
    command: str


class SendSignal(msgspec.Struct, frozen=True):
    command: str
    number: int


class Built(msgspec.Struct, frozen=True, tag=True):
    """With the resolver's socket, the Landlock ruleset, the root's writable twin, and any socket for the agent."""

    scratch_device: int
    own_devices: frozenset[int]


class Failed(msgspec.Struct, frozen=True, tag=True):
    message: str


class Exited(msgspec.Struct, frozen=True, tag=True):
    command: str
    status: int


FromInit = Built | Failed | Exited


def _build_tree(build: Build) -> tuple[Built, list[int]]:
    owner = build.uid, build.groups[0]
    os.umask(0o022)
    with layout.doing("make a mount namespace"):
        namespaces.unshare(namespaces.CLONE_NEWNS)
        builder = layout.Builder(build.disk, owner)
    builder.apply(build.steps)
    fds = []
    if build.agent:
        with layout.doing("make the agent's socket"):
            listening = socket.socket(socket.AF_UNIX)
            listening.bind(AGENT_SOCKET[1:])
            os.chown(AGENT_SOCKET[1:], *owner)
            listening.listen()
            fds.append(listening.detach())
    with layout.doing("enter the new root"):
        return Built(builder.scratch_device, builder.own_devices), [builder.finish(), *fds]


def _isolate(build: Build) -> int:
    """Returns the Landlock ruleset for commands."""
    with layout.doing("make a user namespace"):
        PRIVILEGE.enter_sandbox(build.uid, build.groups, build.inside)
        credentials.set_dumpable(False)
    with layout.doing("make the network, IPC, UTS and cgroup namespaces"):
        namespaces.unshare(
            namespaces.CLONE_NEWNET | namespaces.CLONE_NEWIPC | namespaces.CLONE_NEWUTS | namespaces.CLONE_NEWCGROUP
        )
        namespaces.raise_loopback()
        socket.sethostname(build.hostname)
    with layout.doing("make a Landlock ruleset"):
        # Nothing but a few devices can be written, made or removed: the broker does that, even in /tmp.
        rights = [(b"/", landlock.READING)]
        rights += [(path, landlock.WRITE_FILE) for path in (*layout.DEVICES, b"/dev/pts")]
        ruleset = landlock.ruleset(rights, unix_sockets=build.landlock_guards_sockets)
    with layout.doing("load a seccomp filter"):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        seccomp.load(build.exceptions)
    return ruleset


def main(channel: Channel) -> None:
    credentials.set_name(b"intentcage-init")
    payload, _ = channel.receive()
    build: Build = pickle.loads(payload)
    try:
        built, fds = _build_tree(build)
        ruleset = _isolate(build)
    except layout.StepFailed as problem:
        channel.send(msgspec.msgpack.encode(Failed(str(problem))))
        return
    start.rehearse()
    resolver = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    resolver.bind((RESOLVER, 53))
    with resolver:
        channel.send(msgspec.msgpack.encode(built), [resolver.fileno(), ruleset, *fds])
    close_each(fds)
    _serve(channel, ruleset, build.most_processes)


def _serve(channel: Channel, ruleset: int, most_processes: int) -> None:
    woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    events = select.poll()
    events.register(woken, select.POLLIN)
    events.register(channel.socket, select.POLLIN)
    commands: dict[int, str] = {}
    while True:
        for fd, _ in events.poll():
            if fd == woken:
                os.read(woken, 4096)
                for pid, status in _reap():
                    if pid in commands:
                        channel.send(msgspec.msgpack.encode(Exited(commands.pop(pid), status)))
                continue
            payload, fds = channel.receive()
            order: Start | SendSignal = pickle.loads(payload)
            if isinstance(order, SendSignal):
                for pid in [pid for pid, command in commands.items() if command == order.command]:
                    (os.killpg if os.getpgid(pid) == pid else os.kill)(pid, order.number)
                continue
            try:
                commands[os.fork() or start.start(fds, ruleset, most_processes)] = order.command
            except OSError:  # the daemon sees the status socket close
                channel.send(msgspec.msgpack.encode(Exited(order.command, start.FAILED << 8)))
            close_each(fds)


def _reap() -> Iterator[tuple[int, int]]:
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            yield ended
