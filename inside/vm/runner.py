"""A sandbox's command under the isolation vm: restores a guest, and stands for the program that runs in it."""

import _thread
import contextlib
import ctypes
import fcntl
import json
import marshal
import os
import signal
import socket
import stat
import sys
import termios
import time
from typing import Any, NoReturn

from intentcage.inside.vm import link, machine
from intentcage.inside.vm.link import Link

FAILED = 125
RESOLVER = "127.0.0.53", 53

_KIT = os.path.dirname(sys.prefix)
_PASSED_ON = signal.valid_signals() - {
    *(signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD, signal.SIGPIPE, signal.SIGCONT),
    *(signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL),
}
_LOOKUPS_AT_ONCE = 32
_SAID = 600
_MEMFD_CREATE, _CLOSE_ON_EXEC = 319, 1

Stream = dict[str, Any]


def _streams() -> list[Stream]:
    """What the command was started with. Numbers that lead to the same thing share a stream."""
    found: dict[tuple[int, int], Stream] = {}
    for number in range(1024):
        with contextlib.suppress(OSError):
            status = os.fstat(number)
            mode = fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE
            kind = "file" if stat.S_ISREG(status.st_mode) else "output" if mode else "input"
            stream = {"numbers": [], "kind": "terminal" if os.isatty(number) else kind}
            found.setdefault((status.st_dev, status.st_ino), stream)["numbers"].append(number)
    return list(found.values())


def _size(terminal: int) -> bytes:
    return fcntl.ioctl(terminal, termios.TIOCGWINSZ, bytes(8))


def _take_over(stream: Stream) -> None:
    """The standard error stays open for our own last words."""
    fd = stream["fd"] = os.dup(stream["numbers"][0])
    for number in set(stream["numbers"]) - {2}:
        os.close(number)
    if stream["kind"] == "file":
        stream["content"] = os.pread(fd, link.LARGEST_FILE, 0)
    elif stream["kind"] == "terminal":
        stream |= {"size": _size(fd), "modes": termios.tcgetattr(fd)}
        raw = termios.tcgetattr(fd)
        raw[0] = raw[1] = raw[3] = 0  # the guest's terminal does all the editing
        raw[6][termios.VMIN], raw[6][termios.VTIME] = 1, 0
        termios.tcsetattr(fd, termios.TCSANOW, raw)


def _carry(guest: Link, channel: int, kind: str, fd: int) -> None:
    if kind in ("input", "terminal"):
        guest.carry_from(channel, os.dup(fd) if kind == "terminal" else fd)
    if kind in ("output", "terminal"):
        guest.carry_to(channel, os.dup(fd) if kind == "terminal" else fd, awaited=True)


def _restore(ours: int, said: int) -> int:
    """Returns qemu's pid. It is in our process group, so that it is stopped with us, and blocks all other signals."""
    with open(f"{_KIT}/machine.json") as file:
        described = json.load(file)
    memory = ctypes.CDLL(None).syscall(_MEMFD_CREATE, b"guest", _CLOSE_ON_EXEC)  # conda's Pythons lack the function
    os.ftruncate(memory, described["memory"])
    state = os.open(f"{_KIT}/state", os.O_RDONLY)
    monitor, theirs = socket.socketpair()
    with theirs, open(f"{_KIT}/memory", "rb") as pages:
        for offset, size in described["extents"]:
            os.lseek(memory, offset, os.SEEK_SET)
            while size:
                size -= os.sendfile(memory, pages.fileno(), None, size)
        argv = machine.command_line(described, "/", "/proc/self/fd/3", 4, 5)
        given = [os.open(os.devnull, os.O_RDONLY), said, said, memory, ours, theirs.fileno(), state]
        high = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 512) for fd in given]
        actions = [(os.POSIX_SPAWN_DUP2, fd, number) for number, fd in enumerate(high)]
        pid = os.posix_spawn(argv[0], [*argv, "-incoming", "defer"], {}, file_actions=actions)
    for fd in (*high, given[0], memory, ours, state):
        os.close(fd)
    with contextlib.suppress(EOFError):  # then the link ends too
        machine.Monitor(monitor).call("migrate-incoming", uri="fd:6")
    return pid


def _pass_on_signals(guest: Link, terminal: int | None) -> NoReturn:
    while True:
        if (number := signal.sigwait(_PASSED_ON)) == signal.SIGWINCH and terminal is not None:
            with contextlib.suppress(OSError):
                guest.send(link.RESIZE, 0, _size(terminal))
        else:
            guest.send(link.SIGNAL, number)


def _look_up(guest: Link, channel: int, question: bytes, waiting: list[int]) -> None:
    """A connected socket tells the broker which command asks."""
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as resolver:
        resolver.settimeout(30)
        resolver.connect(RESOLVER)
        resolver.send(question)
        guest.send(link.DNS, channel, resolver.recv(4096))
    waiting.pop()


def _serve(guest: Link, streams: list[Stream]) -> int | None:
    """Returns the command's status, or None if the guest has gone without one."""
    waiting: list[int] = []
    for kind, channel, data in guest.frames():
        if kind == link.DNS and len(waiting) < _LOOKUPS_AT_ONCE:
            waiting.append(channel)
            link.spawn(_look_up, guest, channel, data[:4096], waiting)
        elif kind == link.FILE and channel < len(streams) and streams[channel]["kind"] == "file":
            os.pwrite(streams[channel]["fd"], data, 0)
        elif kind == link.EXIT:
            return channel
    return None


def _end_as(status: int) -> NoReturn:
    if os.WIFSIGNALED(status) and (number := os.WTERMSIG(status)) in signal.valid_signals():
        with contextlib.suppress(OSError):
            signal.signal(number, signal.SIG_DFL)
        if number not in (signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
            signal.pthread_kill(_thread.get_ident(), number)
    os._exit(os.WEXITSTATUS(status) if os.WIFEXITED(status) else FAILED)


def main() -> NoReturn:
    signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)
    streams = _streams()
    ours, theirs = (end.detach() for end in socket.socketpair())
    said, saying = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    guest = Link(ours, link.LARGEST_FILE)
    for stream in streams:
        for number in stream["numbers"]:
            os.set_inheritable(number, False)
    qemu = _restore(theirs, saying)
    for stream in streams:
        _take_over(stream)
    os.umask(umask := os.umask(0))
    start = json.loads(sys.argv[1]) | {
        "argv": list(map(os.fsencode, sys.argv[2:])),
        "env": {name[6:]: value for name, value in os.environb.items() if name.startswith(b"GUEST_")},
        "cwd": os.getcwdb(),
        "umask": umask,
        "ids": (os.getuid(), os.getgid(), os.getgroups()),
        "streams": streams,
        "time": time.time(),
        "entropy": os.urandom(64),
    }
    guest.send(link.START, 0, marshal.dumps(start))
    for channel, stream in enumerate(streams):
        _carry(guest, channel, stream["kind"], stream["fd"])
    link.spawn(_pass_on_signals, guest, next((each["fd"] for each in streams if each["kind"] == "terminal"), None))
    status = _serve(guest, streams)
    os.kill(qemu, signal.SIGKILL)
    guest.break_off()
    guest.wait_for(sum(stream["kind"] in ("output", "terminal") for stream in streams))
    os.waitpid(qemu, 0)
    if status is None:
        words = "it was killed, or its kernel has stopped"
        with contextlib.suppress(BlockingIOError):
            words = ascii(os.read(said, 1 << 16).decode(errors="replace").strip()[-_SAID:])
        os.write(2, f"intentcage: the microVM has ended before its command: {words}\n".encode())
    _end_as(signal.SIGKILL if status is None else status)
