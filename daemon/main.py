"""Starts and stops a daemon: on its own socket, or embedded as a private child of one caller."""

import contextlib
import functools
import json
import os
import resource
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping

from intentcage.broker import native
from intentcage.daemon import activation
from intentcage.daemon.caller import Caller, explained
from intentcage.daemon.host import host, use_monitor
from intentcage.daemon.linux import rootless, stand_in
from intentcage.daemon.linux.probes.prepare import prepare
from intentcage.daemon.linux.process import warm
from intentcage.daemon.settings import Configuration, Settings
from intentcage.daemon.start import DEFAULT_LOG, Options, gid_of, listen, make_default_logs_folder
from intentcage.daemon.state import embedded_log, open_private
from intentcage.kernel import capability_sets, credentials
from intentcage.kernel.network import socket_owners
from intentcage.protocol.errors import IntentcageError

_ONLY_ROOT = "root lacks CAP_SYS_ADMIN here, so the daemon becomes a plain user and serves only root"
_FAILED = 125
_DEEPEST_CALLS = 4000  # a stage's deepest folders are walked and pickled by recursion


def _stop(launcher: "subprocess.Popen[bytes]") -> None:
    launcher.kill()
    launcher.wait()


def _run(
    settings: Settings,
    loaded: Configuration,
    open_socket: Callable[[contextlib.ExitStack], socket.socket],
    ready: Callable[[], object],
) -> None:
    native.is_wanted(settings.environ)  # a bad choice is refused before anything starts
    host().confine(settings.own_files(loaded))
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
        listening = open_socket(stack)
        log.end_what_a_crash_left()
        lifetime.run(settings, loaded, log, launcher, cgroup, listening, ready)


def _listen_for_root(path: str, inherited: socket.socket | None) -> tuple[socket.socket, Mapping[str, str]]:
    """And become the user who stands in for root. That user cannot remove the socket, so a parent stays root."""
    if inherited and ((status := os.stat(path)).st_uid or status.st_mode & 0o077):
        raise IntentcageError(f"{_ONLY_ROOT}, but others can reach {path}. Set SocketUser=root and SocketMode=0600.")
    if not capability_sets.has(capability_sets.CAP_KILL):
        raise IntentcageError("root lacks CAP_KILL here, so it could not stop the daemon. Add it, or use --user.")
    with contextlib.ExitStack() as stack:
        listening = inherited or listen(stack, path, None)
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
        raise IntentcageError(explained(str(problem), problem)) from None


def _announce(path: str, log: str) -> None:
    user = f". Note that {Caller.standing_in}" if Caller.standing_in else ""
    print(f"intentcage: listening on {path}, logging to {log}{user}", file=sys.stderr, flush=True)


def _run_on_socket(options: Options, given: socket.socket | None) -> None:
    log = options.log or DEFAULT_LOG
    operators = gid_of(options.operators)
    settings = Settings(options.rules, log, options.socket, os.environ, operators, options.spares, options.trial)
    gid = gid_of(options.group or options.operators)
    ready = functools.partial(_announce, options.socket, log)
    _run(settings, settings.load(), lambda stack: given or listen(stack, options.socket, gid), ready)


def run_alone(options: Options, inherited: socket.socket | None) -> None:
    """With no monitor."""
    if stand_in.is_needed():
        if options.group or options.operators:
            raise IntentcageError(f"{_ONLY_ROOT}. Leave out --group and --operators.")
        settings = Settings(options.rules, options.log, options.socket, os.environ, None, options.spares, options.trial)
        _run_for_root(settings, options.socket, inherited)
        return
    if options.log is None:
        make_default_logs_folder()
    _run_on_socket(options, inherited)


def _run_under_monitor(words: str) -> int:
    """`words` are from daemon/start.py."""
    given = json.loads(words)
    activation.take_over(given["systemd"])
    (listening := socket.socket(fileno=given["listening"])).set_inheritable(False)
    try:
        _run_on_socket(Options(*given["options"]), listening)
    except IntentcageError as problem:
        print(f"intentcage: {problem}", file=sys.stderr, flush=True)
        return _FAILED
    return 0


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
            caller.sendall(json.dumps(explained(str(problem), problem)).encode() + b"\n")


def _main(words: list[str]) -> int:
    """A monitor passes its link, the channel that tells who owns a socket, and, unless we are embedded, our options."""
    if words:
        credentials.set_name(b"intentcage-daem")
        use_monitor(int(words[0]))
        if int(words[1]) >= 0:
            socket_owners.use(socket.socket(fileno=int(words[1])))
    if words[2:]:
        return _run_under_monitor(words[2])
    with contextlib.suppress(ConnectionError):
        _run_embedded()
    return 0


if __name__ == "__main__":
    os._exit(_main(sys.argv[1:]))  # all is cleared away, and the caller waits
