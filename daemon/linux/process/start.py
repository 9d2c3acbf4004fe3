"""A command's first moments: a child of PID 1 gives up its rights and runs the program."""

import errno
import fcntl
import os
import pickle
import resource
import signal
from typing import NoReturn

import msgspec

from intentcage.kernel import capability_sets, landlock, namespaces, seccomp, terminals
from intentcage.kernel.channel import close_each
from intentcage.kernel.privilege import PRIVILEGE
from intentcage.protocol.errors import BadFolder
from intentcage.protocol.words import printable

FAILED, CANNOT_RUN, NOT_FOUND = 125, 126, 127

_NOT_DEFAULT = (signal.SIGCHLD, signal.SIGPIPE)  # in PID 1


class Launch(msgspec.Struct, frozen=True):
    """It travels in a memfd that only the child reads, so no argument or variable is ever in PID 1's memory.

    The descriptors are: that memfd, the status socket, one for each of `numbers`, then the cgroups to join.
    """

    argv: list[bytes]
    env: dict[bytes, bytes]
    cwd: bytes
    umask: int
    numbers: list[int]
    terminal: int | None  # the number of a descriptor that is the command's terminal
    program: bytes  # the compiled filter
    capabilities: frozenset[str]

    def with_streams(self, numbers: list[int], terminal: int | None) -> "Launch":
        return msgspec.structs.replace(self, numbers=numbers, terminal=terminal)


def rehearse() -> None:
    """For PID 1: what is the same for every command is done once, since each page touched after a fork costs."""
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, *_NOT_DEFAULT}:
        if signal.getsignal(number) is not signal.SIG_DFL:
            signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    seccomp.restarts_by_itself()
    capability_sets.empty_bounding_set(capability_sets.CAPABILITIES)
    pickle.loads(pickle.dumps(Launch([], {}, b"", 0, [], None, b"", frozenset())))


def start(fds: list[int], ruleset: int, most_processes: int) -> NoReturn:
    """On the status socket we say our notify descriptor's number, wait for a byte, and say why if we fail.

    The cause follows `?` if it is the folder, and `!` otherwise.
    """
    status = fds[1]
    try:
        launch: Launch = pickle.loads(os.pread(fds[0], os.lseek(fds[0], 0, os.SEEK_END), 0))
        os.close(fds[0])
        streams = fds[2 : 2 + len(launch.numbers)]
        cgroups = fds[2 + len(launch.numbers) :]
        namespaces.unshare(namespaces.CLONE_NEWNS)  # first: where there is no cgroup, we are known by it
        for cgroup in cgroups:
            os.write(cgroup, b"0")
        close_each(cgroups)
        namespaces.unshare(namespaces.CLONE_NEWCGROUP)
        if most_processes:
            inherited = resource.getrlimit(resource.RLIMIT_NPROC)[1]
            most = most_processes + 1  # PID 1 counts too
            most = most if inherited == resource.RLIM_INFINITY else min(most, inherited)
            resource.setrlimit(resource.RLIMIT_NPROC, (most, most))
        landlock.restrict_self(ruleset)
        status = fcntl.fcntl(status, fcntl.F_DUPFD_CLOEXEC, max(launch.numbers) + 1)
        os.close(fds[1])
        _arrange(launch, streams)
        capability_sets.leave_bounding_set(capability_sets.CAPABILITIES.keys() - launch.capabilities)
        capability_sets.drop_capabilities(launch.capabilities)
        PRIVILEGE.stay_open_to_daemon()
        os.write(status, b"%d" % _listen(launch.program))
        if os.read(status, 1):
            _enter(launch.cwd)
            _run(launch.argv, launch.env)
    except BaseException as problem:
        os.write(status, (b"?" if isinstance(problem, BadFolder) else b"!") + printable(str(problem)).encode()[:2000])
    finally:
        os._exit(FAILED)


def _arrange(launch: Launch, streams: list[int]) -> None:
    """Every other descriptor is close-on-exec."""
    signal.set_wakeup_fd(-1)
    for number in _NOT_DEFAULT:
        signal.signal(number, signal.SIG_DFL)
    high = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, max(launch.numbers) + 1) for fd in streams]
    close_each(streams)
    for fd, target in zip(high, launch.numbers, strict=True):
        os.dup2(fd, target)
    close_each(high)
    os.umask(launch.umask)
    os.setsid()
    if launch.terminal is not None:
        terminals.take_control(launch.terminal)


def _listen(program: bytes) -> int:
    try:
        return seccomp.load(program, listen=True)
    except OSError as problem:
        if problem.errno != errno.EBUSY:
            raise
        raise RuntimeError(
            "this host already has a seccomp listener (some container runtimes and WSL2's mirrored networking do), "
            "and the kernel allows only one"
        ) from None


def _enter(cwd: bytes) -> None:
    try:
        os.chdir(cwd)
    except OSError as problem:
        raise BadFolder(f"cannot start in {os.fsdecode(cwd)}: {problem.strerror}") from None


def _run(argv: list[bytes], env: dict[bytes, bytes]) -> NoReturn:
    """As execvp(3) does, and ending as env(1) does."""
    name = argv[0]
    paths = [name] if b"/" in name else [os.path.join(folder, name) for folder in env[b"PATH"].split(b":") if name]
    code = errno.ENOENT
    for path in paths:
        try:
            if b"/" in name or os.access(path, os.F_OK):  # stat(2) may be trapped, and no broker can read us yet
                os.execve(path, argv, env)
        except OSError as problem:
            if problem.errno == errno.ENOEXEC:
                os.execve(b"/bin/sh", [b"sh", path, *argv[1:]], env)
            if problem.errno not in (errno.ENOENT, errno.ENOTDIR):
                code = problem.errno or code
    cause = "no such program in the sandbox" if code == errno.ENOENT else os.strerror(code)
    os.write(2, f"intentcage: cannot run {printable(os.fsdecode(name))}: {cause}\n".encode())
    os._exit(NOT_FOUND if code == errno.ENOENT else CANNOT_RUN)
