"""What both clients do, as steps. They differ only in how they wait."""

import contextlib
import io
import os
import signal
import termios
from collections.abc import Iterable, Sequence
from typing import TypeVar

from msgspec.structs import replace

from intentcage.client import history, streams, systems
from intentcage.client.approver import Approver
from intentcage.client.embedded import Embedded, StrPath
from intentcage.client.errands.runner import ErrandRunner, hosts_of_gh
from intentcage.client.options import (
    Approve,
    Argv,
    CommandOptions,
    ForkOptions,
    SandboxOptions,
    check_keywords,
    several,
    trace_of,
)
from intentcage.client.stage import StageCalls, stage_field
from intentcage.client.streams import Kept, OutputSource, Tap
from intentcage.client.values import (
    Denial,
    Duration,
    How,
    InferredIntents,
    Intent,
    Result,
    as_text,
    denial_of,
    seconds,
    size,
)
from intentcage.client.wire import Connection, Connections, LocalRoute, Route, Steps
from intentcage.protocol import history as h
from intentcage.protocol import messages as m
from intentcage.protocol import oversight as o
from intentcage.protocol import streams as s
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.framing import DEFAULT_SOCKET
from intentcage.protocol.inferring import warn

T = TypeVar("T")


def is_set_up() -> bool:
    try:
        return bool(os.environ.get("INTENTCAGE_SOCKET") or os.lstat(DEFAULT_SOCKET))
    except OSError as problem:
        return not isinstance(problem, FileNotFoundError)


def _messages(intents: Iterable[Intent | str]) -> tuple[list[m.Intent], list[int]]:
    listed = [intents] if isinstance(intents, Intent | str) else intents
    parsed = [(Intent.parse(intent) if isinstance(intent, str) else intent).message() for intent in listed]
    fds = []
    for values in [intent.params["fd"] for intent in parsed if intent.params and "fd" in intent.params]:
        try:
            (number,) = map(int, values)
            os.fstat(number)
        except (ValueError, OverflowError, OSError):
            raise IntentcageError(f"fd={','.join(values)} is not an open descriptor") from None
        fds.append(number)
    return parsed, fds


def _own_settings(options: ForkOptions) -> m.CreateSandbox:
    return m.CreateSandbox(
        name=options.get("name"),
        idle=seconds(options.get("idle")),
        mandate=_messages(options.get("mandate") or ())[0],
        task=options.get("task"),
        session=options.get("session"),
        env={as_text(name): as_text(value) for name, value in (options.get("env") or {}).items()} or None,
        memory=size(options.get("memory")),
        cpus=options.get("cpus"),
        lifetime=seconds(options.get("lifetime")),
    )


class ClientCore:
    def __init__(self, route: Route, embedded: Embedded | None = None) -> None:
        self.connections = Connections(route)
        self.embedded = embedded
        self.boxes: set[SandboxCore] = set()

    @classmethod
    def connect(cls, path: StrPath | None) -> "Steps[ClientCore]":
        address = os.fsdecode(path or os.environ.get("INTENTCAGE_SOCKET") or DEFAULT_SOCKET)
        if address.startswith("ssh://"):
            from intentcage.client.ssh import SshRoute

            daemon = cls((yield from SshRoute.open(address)))
        else:
            daemon = cls(LocalRoute(os.path.abspath(address)))
        try:
            yield from daemon.connections.greet()
        except BaseException:
            daemon.connections.close()
            raise
        return daemon

    @classmethod
    def embed(cls, rules: StrPath | None, log: StrPath | None) -> "Steps[ClientCore]":
        embedded = Embedded(rules, log)
        try:
            yield from embedded.started()
        except IntentcageError:
            yield from embedded.stop()
            raise
        return cls(LocalRoute(embedded.address), embedded)

    @classmethod
    def found(cls, rules: StrPath | None, log: StrPath | None) -> "Steps[ClientCore]":
        return cls.embed(rules, log) if rules is not None or not is_set_up() else cls.connect(None)

    def call(self, request: m.Strict, kind: type[T]) -> Steps[T]:
        return (yield from self.connections.call(request, kind))[0]

    def revoke(self, sandbox: str, lease: str | None) -> Steps[list[m.LeaseEnd]]:
        if lease is None:
            return (yield from self.call(o.RevokeAll(sandbox), o.RevokedAll)).ends
        end = (yield from self.call(m.Revoke(sandbox, lease), m.Revoked)).end
        return [end] if end else []

    @property
    def has_keys(self) -> bool:
        """Whether the user's keys and logins are on the daemon's machine. Ours are not for another."""
        return not self.connections.route.far

    def run_errands(self, sandbox: str, folders: list[str]) -> Steps[ErrandRunner | None]:
        with contextlib.ExitStack() as undo:
            runner = ErrandRunner(undo.enter_context(contextlib.closing(self.connections.take())), sandbox, folders)
            yield from runner.start()
            undo.pop_all()
        return runner

    def open(
        self, request: m.CreateSandbox | m.Attach, approve: Approve | None, fds: Sequence[int] = ()
    ) -> "Steps[SandboxCore]":
        with contextlib.ExitStack() as undo:
            owner = undo.enter_context(contextlib.closing(self.connections.take()))
            created, _ = yield from owner.call(request, m.Created, fds)
            box = SandboxCore(self, owner, created, request.name)
            if isinstance(request, m.CreateSandbox) and request.agent:
                box.sh = request.agent.real(box.sh)
            if created.errands and self.has_keys:
                box.errands = yield from self.run_errands(box.id, [box.workspace, *box.added])
            if approve:
                box.approver = Approver(
                    undo.enter_context(contextlib.closing(self.connections.take())), box.id, approve
                )
                yield from box.approver.start()
            undo.pop_all()
        self.boxes.add(box)
        return box

    def fork(self, parent: str, approve: Approve | None, options: ForkOptions) -> "Steps[SandboxCore]":
        check_keywords(options, ForkOptions.__optional_keys__)
        return self.open(replace(_own_settings(options), fork=parent), approve)

    def sandbox(
        self, workspace: StrPath | None, approve: Approve | None, options: SandboxOptions
    ) -> "Steps[SandboxCore]":
        check_keywords(options, SandboxOptions.__optional_keys__)
        absolute = self.connections.absolute
        log = options.get("log")
        workdir, user, snapshot = options.get("workdir"), options.get("user"), options.get("snapshot")
        far = self.connections.route.far
        tools = (yield from self.call(o.GetTools(), o.ToolsInForce)) if not far or options.get("image") else None
        is_hosted = bool(tools and tools.hosted)
        if workspace is None and workdir is None and snapshot is None and not (is_hosted and options.get("image")):
            workspace = "."
        request = replace(
            _own_settings(options),
            workspace=None if workspace is None else absolute(workspace, real=False),
            workdir=None if workdir is None else os.fsdecode(workdir),
            user=None if user is None else str(user),
            snapshot=snapshot,
            trees=[absolute(tree, real=False) for tree in options.get("show", ())],
            stage=stage_field(options.get("stage")),
            no_cache=not (cache := options.get("cache", True)),
            cache_name=cache if isinstance(cache, str) else None,
            agent=options.get("agent"),
            lasting_home=options.get("home"),
            login_shell=options.get("login_shell"),
            image=None if (image := options.get("image")) is None else systems.reference(self.connections, image),
            isolation=systems.kind(options.get("isolation")),
            trial=options.get("trial"),
            add_dirs=[self._added(each) for each in several(options.get("add_dirs"))] or None,
            errands=self.has_keys,
            host_ports=several(options.get("host_ports")) or None,
        )
        if far:
            request = replace(request, environ=far.environ, log_path=None if log is None else absolute(log))
            return (yield from self.open(request, approve))
        from intentcage.client import surroundings  # a client that only attaches starts faster without it

        if tools and not is_hosted:
            request = surroundings.added_to(request, os.environ, surroundings.rows_of(tools))
        request = replace(
            request, log=log is not None, forges=hosts_of_gh(os.environ), fetching=systems.environ(self.connections)
        )
        with contextlib.ExitStack() as stack:
            fds = []
            if log is not None:
                try:
                    fds.append(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o600))
                except OSError as problem:
                    raise IntentcageError(f"cannot open the log {log}: {problem.strerror}") from None
                stack.callback(os.close, fds[0])
            return (yield from self.open(request, approve, fds))

    def _added(self, text: str) -> str:
        folder, ending = (text[:-3], text[-3:]) if text.endswith((":ro", ":rw")) else (text, "")
        if not folder:
            raise IntentcageError("an added folder needs a path")
        return self.connections.absolute(os.path.expanduser(folder), real=False) + ending

    def allow(self, intents: Iterable[Intent | str], workspace: StrPath) -> Steps[list[o.RememberedAnswer]]:
        request = o.Allow(self.connections.absolute(workspace), _messages(intents)[0])
        return (yield from self.call(request, o.Remembered)).answers

    def clear_cache(self, workspace: StrPath | None, homes: bool) -> Steps[m.Cleared]:
        folder = None if workspace is None else self.connections.absolute(workspace)
        return self.call(m.ClearCache(folder, homes or None), m.Cleared)

    def close(self) -> Steps[None]:
        for box in list(self.boxes):
            yield from box.close()
        self.connections.close()
        if self.embedded:
            yield from self.embedded.stop()


class SandboxCore:
    """A sandbox. Unless it has a name, it lives as long as `owner` stays open."""

    def __init__(self, daemon: ClientCore, owner: Connection, created: m.Created, name: str | None) -> None:
        self._daemon = daemon
        self._owner = owner
        self.connections = daemon.connections
        self.id = created.sandbox
        self.workspace = created.workspace
        self.name = name
        self.added = created.added
        self.warnings = created.warnings
        self.isolation = created.isolation
        self.image = created.image
        self.is_machine = created.machine
        self.restarted = created.restarted
        self.stage = StageCalls(self.connections, created.stage, self.workspace) if created.stage else None
        self.sh = "/bin/sh"
        self.approver: Approver | None = None
        self.errands: ErrandRunner | None = None

    def spawn(self, argv: Argv, options: CommandOptions, shell: str | None = None) -> "Steps[CommandCore]":
        if isinstance(argv, str | bytes):
            raise TypeError('argv is a list of words. For a command line, use ["sh", "-c", line].')
        check_keywords(options, CommandOptions.__optional_keys__)
        intents, fds = _messages(options.get("intents") or ())
        cwd = options.get("cwd")
        timeout = options.get("timeout")
        terminal = options.get("terminal")
        words = [os.fsdecode(word) for word in argv]
        secrets = options.get("secrets", ())
        said = "\0".join([*words, *(intent.why or "" for intent in intents), options.get("reasoning") or ""])
        request = m.Spawn(
            sandbox=self.id,
            argv=words,
            intents=intents,
            cwd=None if cwd is None else os.fsdecode(cwd),
            env={as_text(name): as_text(value) for name, value in (options.get("env") or {}).items()},
            timeout=seconds(timeout),
            terminal=m.TerminalSize(*((24, 80) if terminal is True else terminal)) if terminal else None,
            piped=sorted(set(options.get("piped", ()))),
            merge_output=options.get("merge_output"),
            fresh_home=options.get("fresh_home"),
            only_declared=options.get("only_declared"),
            secrets=[secret for secret in ([secrets] if isinstance(secrets, str) else secrets) if secret in said],
            carried=bool(self.connections.route.far) or None,
            detached=options.get("detach") or None,
            shell=shell,
            infer=options.get("infer") or None,
            reasoning=options.get("reasoning"),
            trace=trace_of(options.get("trace")),
            inferred=m.Inference.BY_FILE
            if options.get("by_file")
            else InferredIntents.inference_of(options.get("intents")),
        )
        spawned, ends = yield from self.connections.call(request, m.Spawned, fds)
        warn(*spawned.warnings)
        return CommandCore(self, request, spawned, ends, options.get("taps"))

    def run_cell(
        self,
        name: str,
        code: str,
        intents: Iterable[Intent | str],
        infer: bool,
        timeout: Duration | None,
        secrets: Iterable[str],
    ) -> Steps[m.Cell]:
        asked, fds = _messages(intents)
        hidden = [each for each in several(secrets) if each in code]
        request = m.RunCell(self.id, name, code, asked, infer, seconds(timeout), hidden, trace_of(None))
        return (yield from self.connections.call(request, m.Cell, fds))[0]

    def output(self, command: str, since: int, wait: bool) -> Steps[s.Output]:
        return self._daemon.call(s.Read(self.id, command, since, not wait), s.Output)

    def signal(self, command: str, number: int) -> Steps[None]:
        if not self.closed:
            yield from self._daemon.call(m.Signal(self.id, command, int(number)), m.Nothing)

    def detached(self) -> Steps[list[str]]:
        return (yield from self._daemon.call(s.ListDetached(self.id), s.Detached)).commands

    def shell_folder(self, shell: str, start: str | None) -> Steps[str]:
        return (yield from self._daemon.call(m.GetShell(self.id, shell, start), m.ShellState)).cwd

    def end_shell(self, shell: str) -> Steps[None]:
        if not self.closed:
            yield from self._daemon.call(m.EndShell(self.id, shell), m.Nothing)

    def declare(self, intent: Intent | str, command: str | None) -> "Steps[LeaseCore]":
        (message,), fds = _messages([intent])
        leased, _ = yield from self.connections.call(
            m.Declare(self.id, message, command, trace_of(None)), m.Leased, fds
        )
        return LeaseCore(self, leased.lease)

    def label(self, labels: Sequence[str], why: str | None) -> Steps[None]:
        yield from self.connections.call(o.Label(self.id, list(labels), why), m.Nothing)

    def selector(self, *, command: str | None = None, lease: str | None = None) -> h.Selector:
        if self.is_machine and not command and not lease:  # with the steps from before it was last started
            return h.Selector(self.workspace, since=0, machine=self.id)
        return h.Selector(self.workspace, self.id, command, lease)

    def fork(self, approve: Approve | None, options: ForkOptions) -> "Steps[SandboxCore]":
        return self._daemon.fork(self.id, approve, options)

    def undo(self, selector: h.Selector, how: How) -> Steps[h.Undone]:
        if self.stage:
            raise IntentcageError("a staged sandbox has changed nothing on the host. Use its stage's rollback().")
        return history.undo(self.connections, selector, how)

    @property
    def closed(self) -> bool:
        return self not in self._daemon.boxes

    def close(self) -> Steps[None]:
        if not self.closed:
            self._daemon.boxes.remove(self)
            if self.approver:
                self.approver.stop()
            if self.errands:
                self.errands.stop()
            # If the daemon has gone, so has the sandbox.
            with contextlib.closing(self._owner), contextlib.suppress(IntentcageError):
                if self.name is None:
                    yield from self._owner.call(m.CloseSandbox(self.id), m.Nothing)


class CommandCore:
    """A command."""

    def __init__(
        self, box: SandboxCore, request: m.Spawn, spawned: m.Spawned, ends: list[int], taps: tuple[Tap, Tap] | None
    ) -> None:
        self._box = box
        self.id = spawned.command
        self._taps = taps or (None, None)
        self.grants = [LeaseCore(box, lease) for lease in spawned.leases]
        self._outcome: m.Outcome | None = None
        self._terminal = io.FileIO(ends[0], "r+") if request.terminal and ends else None
        self._carrier = None
        if request.detached:
            by_number = {0: os.open(os.devnull, os.O_WRONLY)}
        elif request.carried:
            from intentcage.client.carrier import Carrier

            self._carrier = Carrier(box.connections, request, self.id)
            by_number = self._carrier.start()
        else:
            places = s.ends_by_number(request).items()
            by_number = {n: os.dup(ends[0]) if self._terminal and not place else ends[place] for n, place in places}
        self.stdin = io.FileIO(by_number[0], "w")
        self.stdout, self.stderr = (OutputSource(by_number.get(number, os.devnull)) for number in (1, 2))
        for number, source in ((1, self.stdout), (2, self.stderr)):
            if number not in by_number:
                source.close()

    def resize(self, rows: int, columns: int) -> None:
        if self._carrier:
            self._carrier.resize(m.TerminalSize(rows, columns))
        elif self._terminal is None:
            raise IntentcageError("the command has no terminal")
        elif not self._terminal.closed:
            termios.tcsetwinsize(self._terminal, (rows, columns))

    def _ended(self, timeout: float | None = None) -> Steps[m.Outcome]:
        if self._outcome is None:
            waited, _ = yield from self._box.connections.call(m.Wait(self._box.id, self.id, timeout), m.Waited)
            self._outcome = waited.outcome
            if self._terminal:
                self._terminal.close()
        if self._carrier:
            yield from self._carrier.settled(timeout)
        return self._outcome

    def wait(self, timeout: Duration | None) -> Steps[Result]:
        return Result.of((yield from self._ended(seconds(timeout))))

    def communicate(self, data: bytes | str | None, limit: int, buffered: tuple[bytes, bytes]) -> Steps[Result]:
        """If the caller stops waiting, the command is killed."""
        out = Kept(self.stdout, limit, buffered[0], self._taps[0])
        err = Kept(self.stderr, limit, buffered[1], self._taps[1])
        try:
            outcome = yield from streams.exchange(self._ended(), self.stdin, os.fsencode(data or b""), [out, err])
        except BaseException:
            self._box.connections.tell(m.Signal(self._box.id, self.id, signal.SIGKILL))
            for stream in (self.stdin, self.stdout, self.stderr):
                stream.close()
            raise
        return Result.of(outcome, bytes(out.data), bytes(err.data), (out.truncated, err.truncated))

    def undo(self, how: How) -> Steps[h.Undone]:
        return self._box.undo(self._box.selector(command=self.id), how)

    def lease_on_use(self, on: bool) -> Steps[m.Unforeseen]:
        return (yield from self._box.connections.call(m.LeaseOnUse(self._box.id, self.id, on), m.Unforeseen))[0]

    def take_denials(self) -> Steps[list[Denial]]:
        taken, _ = yield from self._box.connections.call(m.TakeDenials(self._box.id, self.id), m.Denials)
        return list(map(denial_of, taken.denials))

    def signal(self, number: int) -> Steps[None]:
        return self._box.signal(self.id, number)


class LeaseCore:
    """A lease."""

    def __init__(self, box: SandboxCore, lease: m.Lease) -> None:
        self._box = box
        self.lease = lease

    def renew(self, ttl: Duration | None) -> Steps[None]:
        request = m.Renew(self._box.id, self.lease.id, None if ttl is None else as_text(ttl))
        self.lease = (yield from self._box.connections.call(request, m.Leased))[0].lease

    def revoke(self) -> Steps[m.LeaseEnd | None]:
        if self._box.closed:
            return None
        return (yield from self._box.connections.call(m.Revoke(self._box.id, self.lease.id), m.Revoked))[0].end

    def undo(self, how: How) -> Steps[h.Undone]:
        yield from self.revoke()
        return (yield from self._box.undo(self._box.selector(lease=self.lease.id), how))
