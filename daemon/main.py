"""Starts and stops a daemon: on its own socket, or embedded as a private child of one caller."""

import contextlib
import functools
import json
import os
import resource
import socket
import stat
import subprocess
import sys
from collections.abc import Callable, Mapping

from intentcage.broker import native
from intentcage.daemon import activation
from intentcage.daemon.caller import Caller, explained
from intentcage.daemon.linux import rootless, stand_in
from intentcage.daemon.linux.probes.prepare import prepare
from intentcage.daemon.linux.process import warm
from intentcage.daemon.settings import Configuration, Settings
from intentcage.daemon.state import embedded_log, open_private
from intentcage.kernel import credentials
from intentcage.policy.files.values import group_id
from intentcage.protocol.errors import IntentcageError

DEFAULT_LOG = "/var/log/intentcage/decisions.jsonl"

_ONLY_ROOT = "root lacks CAP_SYS_ADMIN here, so the daemon becomes a plain user and serves only root"
_DEEPEST_CALLS = 4000  # a stage's deepest folders are walked and pickled by recursion


def _group_id(group: str | None) -> int | None:
    try:
        return None if group is None else group_id(group)
    except ValueError as problem:
        raise IntentcageError(str(problem)) from None


def _listen(stack: contextlib.ExitStack, path: str, gid: int | None) -> socket.socket:
    """Only root may connect, and the members of the group."""
    if gid is not None and os.geteuid() != 0:
        raise IntentcageError("only root's daemon can serve other users. Leave out --group, or use sudo.")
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
        os.chown(path, -1, -1 if gid is None else gid)
        os.chmod(path, 0o600 if gid is None else 0o660)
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
    settings: Settings,
    loaded: Configuration,
    listen: Callable[[contextlib.ExitStack], socket.socket],
    ready: Callable[[], object],
) -> None:
    native.is_wanted(settings.environ)  # a bad choice is refused before anything starts
    with contextlib.ExitStack() as stack:
        cgroup = prepare(stack)
        os.umask(0o022)
        sys.setrecursionlimit(_DEEPEST_CALLS)
        launcher = warm.start()
        stack.callback(_stop, launcher[0])
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

        from intentcage.daemon import lifetime  # with trio, while the launcher warms up
        from intentcage.daemon.log.ledger import Ledger
        from intentcage.daemon.log.log import Log, LogFile

        file = LogFile.open(settings.log) if settings.log else LogFile.bounded(embedded_log(settings.environ))
        ledger = stack.enter_context(contextlib.closing(Ledger(file.identity, settings.environ))) if file else None
        log = Log(stack.enter_context(contextlib.closing(file)) if file else None, ledger=ledger)
        listening = listen(stack)
        log.end_what_a_crash_left()
        lifetime.run(settings, loaded, log, launcher, cgroup, listening, ready)


def _listen_for_root(path: str, inherited: socket.socket | None) -> tuple[socket.socket, Mapping[str, str]]:
    """And become the user who stands in for root. That user cannot remove the socket, so a parent stays root."""
    if inherited and ((status := os.stat(path)).st_uid or status.st_mode & 0o077):
        raise IntentcageError(f"{_ONLY_ROOT}, but others can reach {path}. Set SocketUser=root and SocketMode=0600.")
    if not credentials.has(credentials.CAP_KILL):
        raise IntentcageError("root lacks CAP_KILL here, so it could not stop the daemon. Add it, or use --user.")
    with contextlib.ExitStack() as stack:
        listening = inherited or _listen(stack, path, None)
        removal = stack.pop_all()
    with rootless.in_a_child(afterwards=removal.close):
        return listening, stand_in.take_over(os.environ)


def _run_for_root(settings: Settings, path: str, inherited: socket.socket | None) -> None:
    loaded = settings.load()
    listening, environ = _listen_for_root(path, inherited)
    log = settings.log or embedded_log(environ)
    if not settings.log:
        with contextlib.suppress(OSError):  # opening the log says what is wrong
            os.close(open_private(os.fsencode(os.path.dirname(log))))
    try:
        _run(settings._replace(log=log, environ=environ), loaded, lambda _: listening, lambda: _announce(path, log))
    except IntentcageError as problem:
        raise IntentcageError(explained(str(problem))) from None


def _announce(path: str, log: str) -> None:
    user = f". Note that {Caller.standing_in}" if Caller.standing_in else ""
    print(f"intentcage: listening on {path}, logging to {log}{user}", file=sys.stderr, flush=True)


def run_daemon(
    rules: str | None,
    path: str,
    log: str | None,
    group: str | None,
    operators: str | None,
    spares: int,
    trial: str | None,
) -> None:
    if inherited := activation.inherited_socket():
        path = inherited.getsockname()
    if stand_in.is_needed():
        if group or operators:
            raise IntentcageError(f"{_ONLY_ROOT}. Leave out --group and --operators.")
        _run_for_root(Settings(rules, log, path, os.environ, None, spares, trial), path, inherited)
        return
    if log is None:
        with contextlib.suppress(OSError):  # opening the log says what is wrong
            os.makedirs(os.path.dirname(DEFAULT_LOG), 0o750, exist_ok=True)
    settings = Settings(rules, log or DEFAULT_LOG, path, os.environ, _group_id(operators), spares, trial)
    gid = _group_id(group or operators)
    ready = functools.partial(_announce, path, log or DEFAULT_LOG)
    _run(settings, settings.load(), lambda stack: inherited or _listen(stack, path, gid), ready)


def _run_embedded() -> None:
    """Standard input is a socket to our caller. It brings our settings and takes one line back; its end is ours."""
    caller = socket.socket(fileno=os.dup(0))
    with caller, caller.makefile("rb") as lines:
        settings = json.loads(lines.readline())
        listening = socket.socket(fileno=settings["socket"])
        try:
            embedded = Settings(settings["rules"], settings["log"], None, settings["environ"])
            loaded = embedded.load()
            if stand_in.is_needed():
                if not isinstance(listening.getsockname(), str):  # anyone can reach an abstract name
                    raise IntentcageError("the caller has CAP_SYS_ADMIN, and the daemon that it started has lost it")
                embedded = embedded._replace(environ=stand_in.take_over(embedded.environ))
            _run(embedded, loaded, lambda _: listening, lambda: caller.sendall(b"null\n"))
        except IntentcageError as problem:
            caller.sendall(json.dumps(explained(str(problem))).encode() + b"\n")


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError):
        _run_embedded()
    os._exit(0)  # all is cleared away, and the caller waits
