"""Starts and stops a daemon: on its own socket, or embedded as a private child of one caller."""

import contextlib
import grp
import json
import os
import resource
import socket
import stat
import subprocess
import sys
from collections.abc import Callable, Mapping

from intentcage.daemon import features, rules_file, warm
from intentcage.daemon.cgroups import DaemonGroup
from intentcage.daemon.outside import Outside
from intentcage.kernel.files import links_and_end
from intentcage.protocol.errors import IntentcageError

DEFAULT_LOG = "/var/log/intentcage/decisions.jsonl"


def _listen(stack: contextlib.ExitStack, path: str, group: str | None) -> socket.socket:
    """Only root may connect, and the members of `group`."""
    try:
        gid = -1 if group is None else int(group) if group.isdigit() else grp.getgrnam(group).gr_gid
    except KeyError:
        raise IntentcageError(f"there is no group {group!r}") from None
    listening = stack.enter_context(socket.socket(socket.AF_UNIX))
    try:
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        with contextlib.suppress(FileNotFoundError), socket.socket(socket.AF_UNIX) as probe:
            if stat.S_ISSOCK(os.lstat(path).st_mode):
                if probe.connect_ex(path) == 0:
                    raise IntentcageError(f"a daemon is already listening on {path}")
                os.unlink(path)
        os.fchmod(listening.fileno(), 0o600)
        listening.bind(path)
        stack.callback(_unlink, os.path.abspath(path))
        os.chown(path, -1, gid)
        os.chmod(path, 0o600 if group is None else 0o660)
        listening.listen(socket.SOMAXCONN)
    except OSError as problem:
        raise IntentcageError(f"cannot listen on {path}: {problem.strerror or problem}") from None
    return listening


def _unlink(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def _stop(launcher: "subprocess.Popen[bytes]") -> None:
    launcher.kill()
    launcher.wait()


def _run(
    rules_path: str | None,
    log_path: str | None,
    listen: Callable[[contextlib.ExitStack], socket.socket],
    ready: Callable[[], object],
    *,
    socket_path: str | None,
    environ: Mapping[str, str],
) -> None:
    rules = rules_file.read(rules_path).default
    outside = Outside(rules, environ)
    features.require()
    os.umask(0o022)
    with contextlib.ExitStack() as stack:
        cgroup = DaemonGroup()
        stack.callback(cgroup.remove)
        launcher = warm.start()
        stack.callback(_stop, launcher[0])
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

        from intentcage.daemon import lifetime  # with trio, while the launcher warms up
        from intentcage.daemon.log import Log, LogFile

        log = Log(stack.enter_context(contextlib.closing(LogFile.open(log_path))) if log_path else None)
        listening = listen(stack)
        named = [os.fsencode(path) for path in (rules_path, log_path, socket_path, *outside.files) if path]
        own_files = sorted({each for path in named for each in links_and_end(path)})
        lifetime.run(rules, outside, log, launcher, cgroup, own_files, listening, ready, embedded=socket_path is None)


def run_daemon(rules: str | None, path: str, log: str | None, group: str | None) -> None:
    def ready() -> None:
        print(f"intentcage: listening on {path}, logging to {log or DEFAULT_LOG}", file=sys.stderr, flush=True)

    if log is None:
        with contextlib.suppress(OSError):  # opening the log says what is wrong
            os.makedirs(os.path.dirname(DEFAULT_LOG), 0o750, exist_ok=True)
    _run(
        rules,
        log or DEFAULT_LOG,
        lambda stack: _listen(stack, path, group),
        ready,
        socket_path=path,
        environ=os.environ,
    )


def _run_embedded() -> None:
    """Standard input is a socket to our caller. It brings our settings and takes one line back; its end is ours."""
    caller = socket.socket(fileno=os.dup(0))
    with caller, caller.makefile("rb") as lines:
        settings = json.loads(lines.readline())
        listening = socket.socket(fileno=settings["socket"])
        try:
            _run(
                settings["rules"],
                settings["log"],
                lambda _: listening,
                lambda: caller.sendall(b"null\n"),
                socket_path=None,
                environ=settings["environ"],
            )
        except IntentcageError as problem:
            caller.sendall(json.dumps(str(problem)).encode() + b"\n")


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError):
        _run_embedded()
    os._exit(0)  # all is cleared away, and the caller waits
