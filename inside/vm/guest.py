"""A guest's PID 1: mounts the sandbox's tree, runs one command, and tells the runner how it has ended."""

import contextlib
import errno
import fcntl
import marshal
import os
import resource
import signal
import socket
import termios
import time
from collections.abc import Iterator
from typing import Any, NoReturn

from intentcage.inside.vm import boot, link, special_files
from intentcage.inside.vm.link import Link

FAILED, CANNOT_RUN, NOT_FOUND = 125, 126, 127
LINGER_SECONDS = 2.0
AS_ROOT = b"INTENTCAGE_GUEST_ROOT"

_RECURSIVE = 0x4000
_NO_SET_ID = 0x2
_SYNCHRONOUS = 0x10
_OVER_9P = "trans=virtio,version=9p2000.L,msize=512000"

Start = dict[str, Any]


def _mount_tree(mounts: list[tuple[str, str, bool]]) -> None:
    # A write must reach the host while its lease lasts. From Linux 6.4 on, cache=mmap would hold it back.
    holds_back = tuple(map(int, os.uname().release.split(".")[:2])) >= (6, 4)
    boot.mount("live", "/live", "9p", _NO_SET_ID | _SYNCHRONOUS * holds_back, f"{_OVER_9P},cache=mmap")
    boot.mount("cached", "/cached", "9p", _NO_SET_ID, f"{_OVER_9P},cache=loose")
    for source, target, cached in mounts:
        boot.mount(("/cached" if cached else "/live") + source, "/new" + target, flags=boot.BIND)
    for own in ("/proc", "/sys", "/dev"):
        boot.mount(own, "/new" + own, flags=boot.BIND | _RECURSIVE)


class _Streams:
    def __init__(self, runner: Link, start: Start) -> None:
        self.inner: dict[int, int] = {}  # by the command's numbers
        self.files: dict[int, int] = {}  # by channel
        self.terminal: int | None = None
        self.outputs = 0
        for channel, stream in enumerate(start["streams"]):
            inner = self._connect(runner, channel, stream)
            os.fchown(inner, *start["ids"][:2])
            self.inner |= dict.fromkeys(stream["numbers"], inner)

    def _connect(self, runner: Link, channel: int, stream: dict[str, Any]) -> int:
        if stream["kind"] == "file":
            inner = os.open("/dev/shm", os.O_TMPFILE | os.O_RDWR, 0o600)
            os.pwrite(inner, stream["content"], 0)
            self.files[channel] = os.dup(inner)
            return inner
        if stream["kind"] == "input":
            inner, ours = os.pipe()
            runner.carry_to(channel, ours)
            return inner
        ours, inner = os.openpty() if stream["kind"] == "terminal" else os.pipe()
        if stream["kind"] == "terminal":
            self.terminal = os.dup(ours)
            termios.tcsetattr(inner, termios.TCSANOW, stream["modes"])
            fcntl.ioctl(inner, termios.TIOCSWINSZ, stream["size"])
            runner.carry_to(channel, os.dup(ours))
        runner.carry_from(channel, ours, awaited=True)
        self.outputs += 1
        return inner


def _say(fd: int, message: str) -> None:
    with contextlib.suppress(OSError):
        os.write(fd, b"intentcage: %b\n" % ascii(message)[1:-1].encode())


def _execute(argv: list[bytes], env: dict[bytes, bytes]) -> NoReturn:
    name = argv[0]
    code = errno.ENOENT
    for folder in [b""] if b"/" in name else env[b"PATH"].split(b":"):
        try:
            os.execve(path := os.path.join(folder, name), argv, env)
        except OSError as problem:
            if problem.errno == errno.ENOEXEC:
                os.execve(b"/bin/sh", [b"sh", path, *argv[1:]], env)
            if name and problem.errno not in (errno.ENOENT, errno.ENOTDIR):
                code = problem.errno or code
    cause = "no such program in the sandbox" if code == errno.ENOENT else os.strerror(code)
    _say(2, f"cannot run {os.fsdecode(name)}: {cause}")
    os._exit(NOT_FOUND if code == errno.ENOENT else CANNOT_RUN)


def _become_command(start: Start, streams: _Streams) -> NoReturn:
    try:
        high = {number: fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 512) for number, fd in streams.inner.items()}
        os.setsid()
        for number, fd in high.items():
            os.dup2(fd, number)
            if os.isatty(number):
                fcntl.ioctl(number, termios.TIOCSCTTY, 0)
        for number in (signal.SIGINT, signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        _mount_tree(start["mounts"])
        os.chroot("/new")
        resource.setrlimit(resource.RLIMIT_NPROC, (start["processes"],) * 2)
        resource.setrlimit(resource.RLIMIT_NOFILE, (1 << 16,) * 2)
        if not start["env"].get(AS_ROOT):
            uid, gid, groups = start["ids"]
            os.setgroups(groups)
            os.setgid(gid)
            os.setuid(uid)
        os.umask(start["umask"])
        os.chdir(start["cwd"])
        _execute(start["argv"], start["env"])
    except BaseException as problem:
        _say(2, f"cannot start the command in its microVM: {problem}")
    os._exit(FAILED)


def _obey(
    runner: Link, frames: Iterator[tuple[int, int, bytes]], pid: int, streams: _Streams, dns: socket.socket
) -> None:
    for kind, channel, data in frames:
        with contextlib.suppress(OSError):
            if kind == link.SIGNAL and channel == signal.SIGTERM:  # as a timeout's does, it reaches them all
                os.kill(-1, channel)
            elif kind == link.SIGNAL:
                (os.killpg if os.getpgid(pid) == pid else os.kill)(pid, channel)
            elif kind == link.RESIZE and streams.terminal is not None:
                fcntl.ioctl(streams.terminal, termios.TIOCSWINSZ, data)
            elif kind == link.DNS:
                dns.sendto(data, ("127.0.0.1", channel))


def _pass_on_lookups(runner: Link, dns: socket.socket) -> NoReturn:
    while True:
        question, (_, port) = dns.recvfrom(4096)
        runner.send(link.DNS, port, question)


def _pour(source: socket.socket, target: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := source.recv(link.CHUNK):
            target.sendall(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_WR)


def _pass_on_port(listening: socket.socket) -> NoReturn:
    while True:
        with contextlib.suppress(OSError):
            near = listening.accept()[0]
            (far := socket.socket()).connect((boot.HOST, listening.getsockname()[1]))
            link.spawn(_pour, near, far)
            link.spawn(_pour, far, near)
        near = far = listening  # so that they close with their threads


def _others_outlast(seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    with contextlib.suppress(ChildProcessError):
        while time.monotonic() < deadline:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                time.sleep(0.02)
        return True
    return False


def _run(runner: Link, frames: Iterator[tuple[int, int, bytes]], start: Start, dns: socket.socket) -> int:
    time.clock_settime(time.CLOCK_REALTIME, start["time"])
    boot.reseed(start["entropy"])
    for port in start["ports"]:
        link.spawn(_pass_on_port, socket.create_server(("127.0.0.1", port)))
    streams = _Streams(runner, start)
    if not (pid := os.fork()):
        _become_command(start, streams)
    errors = os.dup(streams.inner[2])
    for fd in set(streams.inner.values()):
        os.close(fd)
    link.spawn(_obey, runner, frames, pid, streams, dns)
    while (ended := os.wait())[0] != pid:
        pass
    if _others_outlast(float("inf") if start["detached"] else LINGER_SECONDS):
        os.kill(-1, signal.SIGKILL)
        _others_outlast(LINGER_SECONDS)
        _say(errors, "what the command left running has ended with its microVM. For a server, detach the command")
    with open("/proc/vmstat") as counts:
        if "oom_kill 0\n" not in counts.read():
            _say(
                errors,
                f"the microVM's {start['memory'] >> 20}MiB of memory ran out. To allow more, raise sandbox.memory",
            )
    os.close(errors)
    special_files.remove_links(b"/new")
    os.sync()
    for channel, fd in streams.files.items():
        runner.send(link.FILE, channel, os.pread(fd, link.LARGEST_FILE, 0))
    runner.wait_for(streams.outputs)
    return ended[1]


def main() -> NoReturn:
    runner = Link(boot.boot(), 1 << 26)
    dns = socket.socket(type=socket.SOCK_DGRAM)
    dns.bind(("127.0.0.53", 53))
    link.spawn(_pass_on_lookups, runner, dns)
    special_files.provide()
    runner.send(link.READY)
    frames = runner.frames()
    runner.send(link.EXIT, _run(runner, frames, marshal.loads(next(frames)[2]), dns))
    while True:
        signal.pause()
