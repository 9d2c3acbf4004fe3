"""Starts the daemon without root's rights, stands for it to whoever started us, and ends as it does.

Its first argument is a `Setup` as JSON. The others are the daemon's.
"""

import contextlib
import fcntl
import json
import os
import resource
import select
import signal
import socket
import sys
from collections.abc import Iterator

import msgspec

from intentcage.kernel import cgroups, channel, credentials
from intentcage.monitor import requests, views
from intentcage.monitor.ids import DAEMON_ID, Maps, Numbers
from intentcage.monitor.requests import Answer, Refused
from intentcage.monitor.serving import Monitor

FAILED = 125

_DAEMON = "intentcage.daemon.main"
_SOCK_DIAG = 4
_PASSED_ON = signal.SIGTERM, signal.SIGINT, signal.SIGHUP


class Setup(msgspec.Struct, frozen=True):
    listening: int
    unlink: str | None = None  # the socket's path
    user: tuple[int, int] = (DAEMON_ID, DAEMON_ID)
    # The users and groups whose real ids the daemon has. None: it serves only root, and has them all.
    real: tuple[list[int], list[int]] | None = None


@contextlib.contextmanager
def _or_fail(doing: str, *, embedded: bool) -> Iterator[None]:
    """An embedded daemon's caller waits for a line of JSON on our standard input."""
    try:
        yield
    except OSError as problem:
        said = f"cannot {doing}: {problem.strerror}. Run intentcage doctor. In a container, use no --cap-add SYS_ADMIN."
        os.write(0 if embedded else 2, f"{json.dumps(said) if embedded else 'intentcage: ' + said}\n".encode())
        sys.exit(FAILED)


def _become_daemon(maps: Maps, given: list[cgroups.CgroupFolder], link: int, lifeline: int, words: list[str]) -> None:
    """It starts with root's rights to files, to read its settings, and then asks for its own view."""
    # The kernel kills it when we die. PR_SET_PDEATHSIG would be cleared when a thread of its changes its ids.
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    os.setsid()
    for folder in given:
        folder.write(folder.door, 0)
    owners = -1
    with contextlib.suppress(OSError):  # through a socket that root has opened, the kernel names every socket's owner
        os.set_inheritable(owners := socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _SOCK_DIAG).detach(), True)
    for fd in (link, lifeline):
        os.set_inheritable(fd, True)
    here = os.readlink("/proc/self/cwd")
    # /proc/self/exe must not lead into root's view, or the daemon could make that program set-uid.
    python = sys.executable if maps.only_root else os.open(sys.executable, os.O_PATH)
    with _or_fail("use the mount calls, which the sandbox needs", embedded=not words):
        views.enter_own(maps, None, as_root=True)
    with contextlib.suppress(OSError):
        os.chdir(here)
    argv = [sys.executable, "-P", "-X", "utf8", "-m", _DAEMON, str(link), str(owners), *words]
    os.execve(python, argv, os.environ)


def _answer(monitor: Monitor, link: socket.socket) -> bool:
    """Returns False once the daemon has hung up."""
    packet, control, flags, _ = link.recvmsg(requests.LARGEST + 1, channel.CONTROL_BYTES, socket.MSG_CMSG_CLOEXEC)
    given = None
    with contextlib.ExitStack() as stack:
        try:
            stack.callback(channel.close_each, fds := channel.descriptors_in(control, flags))
            if not packet:
                return False
            answer, given = monitor.answer(request := requests.parse(packet, len(fds)), fds)
            if isinstance(request, requests.Release):
                return True
        except (Refused, ValueError) as refusal:  # ValueError: a NUL in a path
            answer = Answer(refusal=ascii(str(refusal))[1:-1])
        except OSError as problem:
            answer = Answer(errno=problem.errno or 0, refusal=ascii(problem.strerror or str(problem))[1:-1])
        stack.callback(channel.close_each, sent := [] if given is None else [given])
        link.sendmsg([msgspec.msgpack.encode(answer)], channel.control_for(sent))
    return True


def serve(listening: socket.socket, maps: Maps, link: socket.socket, daemon: int) -> int:
    """Until the daemon has exited. Returns its status."""
    woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    for number in _PASSED_ON:
        signal.signal(number, lambda number, _: os.kill(daemon, number))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {*_PASSED_ON, signal.SIGCHLD})
    table = os.open("/proc/self/mountinfo", os.O_RDONLY)
    events = select.poll()
    events.register(woken, select.POLLIN)
    events.register(link, select.POLLIN)
    events.register(table, select.POLLPRI)
    monitor = Monitor(listening, maps, events)
    while True:
        ready = dict(events.poll())
        for fd in ready.keys() - {woken, table, link.fileno()}:
            monitor.hung_up(fd)
        if table in ready:
            monitor.mounts_changed()
        if link.fileno() in ready:  # last, so that it is answered as things are now
            with contextlib.suppress(ConnectionError):
                if not _answer(monitor, link):
                    events.unregister(link)
        if woken in ready:
            os.read(woken, 4096)
            while (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)) and ended.si_pid != daemon:
                os.waitpid(ended.si_pid, 0)
            if ended:  # it is not reaped, so its pid stays its own
                return ended.si_status if ended.si_code == os.CLD_EXITED else 128 + ended.si_status


def main(setup: Setup, words: list[str]) -> int:
    credentials.set_name(b"intentcage")
    os.umask(0o022)
    most = resource.getrlimit(resource.RLIMIT_NOFILE)
    listening = socket.socket(fileno=setup.listening)
    real = setup.real or (None, None)
    with contextlib.ExitStack() as stack:
        if setup.unlink:
            stack.callback(_unlink, setup.unlink)
        with _or_fail("use user namespaces, which the sandbox needs", embedded=not words):
            maps = Maps(Numbers(setup.user[0], real[0]), Numbers(setup.user[1], real[1]))
        given = []
        with contextlib.suppress(cgroups.Unusable, OSError):  # the daemon finds that it has none, and says why
            for parent in dict.fromkeys(cgroups.parents().values()):
                folder = parent.inside(cgroups.name_of(os.getpid()))
                stack.callback(cgroups.clear, folder)
                cgroups.delegate(folder, *setup.user)
                given.append(folder)
        link, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        lifeline, _ = os.pipe()
        signal.pthread_sigmask(signal.SIG_BLOCK, {*_PASSED_ON, signal.SIGCHLD})
        if not (daemon := os.fork()):
            signal.pthread_sigmask(signal.SIG_SETMASK, [])
            try:
                with _or_fail("start the daemon without root's rights", embedded=not words):
                    os.makedirs(views.RUN, 0o755, exist_ok=True)
                    _become_daemon(maps, given, theirs.fileno(), lifeline, words)
            finally:
                os._exit(FAILED)
        theirs.close()
        os.close(lifeline)
        os.chdir("/")
        resource.setrlimit(resource.RLIMIT_NOFILE, (most[1], most[1]))
        return serve(listening, maps, link, daemon)


def _unlink(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


if __name__ == "__main__":
    os._exit(main(msgspec.convert(json.loads(sys.argv[1]), Setup), sys.argv[2:]))
