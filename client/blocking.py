"""The blocking client. Any thread may use it."""

import contextlib
import io
import os
import signal
from collections.abc import Iterable, Iterator
from typing import Self, Unpack

from intentcage.client import approver, core, history, systems
from intentcage.client.embedded import StrPath
from intentcage.client.files import FileCalls, Files, Manner
from intentcage.client.options import MAX_OUTPUT, Approve, Argv, CommandOptions, SandboxOptions
from intentcage.client.stage import Paths, Stage, StageCalls
from intentcage.client.values import Denial, Duration, How, Intent, Result
from intentcage.client.wire import drive
from intentcage.protocol import messages as m
from intentcage.protocol import oversight as o
from intentcage.protocol.history import Step, Undone
from intentcage.protocol.messages import Attach, CloseSandbox, LeaseEnd, Nothing, Unforeseen
from intentcage.protocol.stage import ListStages, Stages, StageState
from intentcage.protocol.streams import Output
from intentcage.protocol.systems import Image, Images, ListImages, Prepared, Pruned


class Lease(core.LeaseFacts):
    def renew(self, ttl: Duration | None = None) -> None:
        """Last for `ttl` from now. Raises IntentRefused past the rule's max_ttl, and LeaseEnded if it is over."""
        drive(self._grant.renew(ttl))

    def revoke(self) -> LeaseEnd | None:
        """Returns once the kernel has confirmed that nothing holds what the lease gave."""
        return drive(self._grant.revoke())

    def undo(self, paths: Paths = None, *, force: bool = False, dry_run: bool = False) -> Undone:
        """End it, and put back what was changed under it."""
        return drive(self._grant.undo(How(paths, force, dry_run)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.revoke()


def _reader(source: io.FileIO) -> io.BufferedReader:
    return io.BufferedReader(io.BytesIO() if source.closed else source)


def _buffered(reader: io.BufferedReader) -> bytes:
    if reader.closed or not isinstance(reader.raw, io.FileIO):
        return b""
    os.set_blocking(reader.fileno(), False)
    return reader.read(len(reader.peek())) or b""


class Command:
    def __init__(self, process: core.CommandCore) -> None:
        self._process = process
        self.id = process.id
        self.leases = [Lease(grant) for grant in process.grants]
        self.stdin = process.stdin
        self.stdout = _reader(process.stdout)
        self.stderr = _reader(process.stderr)

    def wait(self, timeout: Duration | None = None) -> Result:
        """Until its first process has exited and its leases have ended. Its output stays in `stdout` and `stderr`.

        After `timeout` it raises StillRunning, which is a TimeoutError, and the command runs on.
        """
        return drive(self._process.wait(timeout)).undone_by(self._undo)

    def communicate(self, input: bytes | str | None = None, max_output: int = MAX_OUTPUT) -> Result:
        """Send `input`, wait, and return the output that has not been read yet."""
        buffered = _buffered(self.stdout), _buffered(self.stderr)
        return drive(self._process.communicate(input, max_output, buffered)).undone_by(self._undo)

    def _undo(self, how: How) -> Undone:
        return drive(self._process.undo(how))

    def kill(self) -> None:
        """End its whole process tree."""
        self.send_signal(signal.SIGKILL)

    def send_signal(self, number: int) -> None:
        drive(self._process.signal(number))

    def lease_on_use(self, on: bool) -> Unforeseen:
        """For an interpreter that runs many steps: whether it gets leases on use. Turning that off ends them."""
        return drive(self._process.lease_on_use(on))

    def take_denials(self) -> list[Denial]:
        """Those so far, while it runs. Neither a later call nor its Result has them again."""
        return drive(self._process.take_denials())

    def resize(self, rows: int, columns: int) -> None:
        self._process.resize(rows, columns)


class Shell:
    """Keeps its folder, variables and functions. Each script is a command of its own, with its own leases."""

    def __init__(self, box: core.SandboxCore, name: str) -> None:
        self._box = box
        self.name = name

    def spawn(self, script: str, **options: Unpack[CommandOptions]) -> Command:
        return Command(drive(self._box.spawn(["bash", "-c", script], options, self.name)))

    def run(
        self,
        script: str,
        *,
        input: bytes | str | None = None,
        max_output: int = MAX_OUTPUT,
        **options: Unpack[CommandOptions],
    ) -> Result:
        return self.spawn(script, **options).communicate(input, max_output)

    def cwd(self, start: str | None = None) -> str:
        """The folder in which the next script starts. For a shell that is new that is `start`, or the workspace."""
        return drive(self._box.shell_folder(self.name, start))

    def close(self) -> None:
        drive(self._box.end_shell(self.name))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Sandbox:
    def __init__(self, box: core.SandboxCore) -> None:
        self._box = box
        self.id = box.id
        self.workspace = box.workspace
        self.name = box.name
        self.warnings = box.warnings
        self.isolation = box.isolation
        self.image = box.image
        """The digest of its image, if it has one."""
        self.stage = Stage(box.stage, drive) if box.stage else None
        self.files = Files(FileCalls(box, Manner()), drive)

    def shell(self, name: str | None = None) -> Shell:
        """With a name, it is the same shell for every client of this sandbox."""
        return Shell(self._box, name or os.urandom(8).hex())

    def detached(self) -> list[str]:
        """The ids of the detached commands whose output is kept, oldest first."""
        return drive(self._box.detached())

    def send_signal(self, command: str, number: int) -> None:
        """To a command that another client may have started."""
        drive(self._box.signal(command, number))

    def output(self, command: str, *, since: int = 0, wait: bool = False) -> Output:
        """A detached command's output from the byte `since` on. With `wait`, once there is some, or it has ended."""
        return drive(self._box.output(command, since, wait))

    def spawn(self, argv: Argv, **options: Unpack[CommandOptions]) -> Command:
        return Command(drive(self._box.spawn(argv, options)))

    def run(
        self,
        argv: Argv,
        *,
        input: bytes | str | None = None,
        max_output: int = MAX_OUTPUT,
        **options: Unpack[CommandOptions],
    ) -> Result:
        """Run a command to its end. Of each output the first `max_output` bytes are kept."""
        return self.spawn(argv, **options).communicate(input, max_output)

    def declare(self, intent: Intent | str, command: Command | None = None) -> Lease:
        """A lease for one running command or, without `command`, for the whole sandbox."""
        return Lease(drive(self._box.declare(intent, command.id if command else None)))

    def changes(self, paths: Paths = None) -> list[Step]:
        """What its commands have changed on the host, oldest first."""
        return drive(history.changes(self._box.connections, self._box.selector(), paths))

    def undo(self, paths: Paths = None, *, force: bool = False, dry_run: bool = False) -> Undone:
        """Put back all that its commands have changed. What was changed later is left alone, unless `force`."""
        return drive(self._box.undo(self._box.selector(), How(paths, force, dry_run)))

    def redo(self, *, force: bool = False, dry_run: bool = False) -> Undone:
        """Take the last undo in its workspace back."""
        return drive(history.redo(self._box.connections, self.workspace, How(None, force, dry_run)))

    def label(self, *labels: str, why: str | None = None) -> None:
        """For what the model saw elsewhere. Returns once the leases that the labels rule out have ended."""
        drive(self._box.label(labels, why))

    def close(self) -> None:
        """End every command and lease in it or, if it has a name, only detach."""
        drive(self._box.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Client:
    def __init__(self, daemon: core.ClientCore) -> None:
        self._daemon = daemon

    @classmethod
    def connect(cls, path: StrPath | None = None) -> Self:
        """To the daemon at `path`, at INTENTCAGE_SOCKET or at the default socket. `ssh://user@host` is one too."""
        return cls(drive(core.ClientCore.connect(path)))

    @classmethod
    def embedded(cls, rules: StrPath | None = None, log: StrPath | None = None) -> Self:
        """With a daemon of its own, which ends with this client."""
        return cls(drive(core.ClientCore.embed(rules, log)))

    @classmethod
    def found(cls, rules: StrPath | None = None, log: StrPath | None = None) -> Self:
        """Connected to the daemon that is set up. With `rules`, or where none is, embedded: only then is `log` used."""
        return cls(drive(core.ClientCore.found(rules, log)))

    @property
    def is_embedded(self) -> bool:
        return self._daemon.embedded is not None

    def sandbox(
        self, workspace: StrPath = ".", *, approve: Approve | None = None, **options: Unpack[SandboxOptions]
    ) -> Sandbox:
        """`approve` is called with each of the sandbox's requests for approval, in a thread of its own."""
        return Sandbox(drive(self._daemon.sandbox(workspace, approve, options)))

    def attach(self, name: str, *, approve: Approve | None = None) -> Sandbox:
        return Sandbox(drive(self._daemon.open(Attach(name), approve)))

    def stages(self) -> list[StageState]:
        return (drive(self._daemon.call(ListStages(), Stages))).stages

    def stage(self, name: str | None = None, *, workspace: StrPath = ".") -> Stage:
        """The stage of this name or, without one, the workspace's."""
        return Stage(drive(StageCalls.find(self._daemon.connections, name, workspace)), drive)

    def changes(
        self, paths: Paths = None, *, uid: int | None = None, **selection: Unpack[history.Selection]
    ) -> list[Step]:
        """With `uid`, root reads that user's history."""
        connections = self._daemon.connections
        return drive(history.changes(connections, history.selector(connections, selection), paths, uid))

    def diff(self, step: Step, *, raw: bool = False, uid: int | None = None) -> str:
        """A unified diff of one step. Unless `raw`, nothing in it can drive a terminal."""
        return drive(history.diff(self._daemon.connections, step, raw, uid))

    def undo(
        self, paths: Paths = None, *, force: bool = False, dry_run: bool = False, **selection: Unpack[history.Selection]
    ) -> Undone:
        return drive(
            history.undo(
                self._daemon.connections,
                history.selector(self._daemon.connections, selection),
                How(paths, force, dry_run),
            )
        )

    def redo(self, *, workspace: StrPath = ".", force: bool = False, dry_run: bool = False) -> Undone:
        """Take the workspace's last undo back."""
        return drive(history.redo(self._daemon.connections, workspace, How(None, force, dry_run)))

    def clear_cache(self, workspace: StrPath | None = ".") -> m.Cleared:
        """Remove what the workspace's sandboxes have downloaded and compiled or, with None, all of the caller's."""
        return drive(self._daemon.clear_cache(workspace))

    def prepare(
        self,
        *,
        image: str | None = None,
        isolation: str | None = None,
        refresh: bool = False,
        progress: systems.OnProgress | None = None,
    ) -> Prepared:
        """Fetch and build now what `sandbox` otherwise would. With `refresh` a registry is asked what a tag names."""
        return drive(systems.prepare(self._daemon.connections, image, isolation, refresh, progress))

    def images(self) -> list[Image]:
        return (drive(self._daemon.call(ListImages(), Images))).images

    def prune_images(self, names: Iterable[str] | None = None) -> Pruned:
        """Remove those of these references or digests or, with None, all. One that a sandbox uses stays."""
        return drive(systems.prune(self._daemon.connections, names))

    def sandboxes(self) -> list[o.SandboxState]:
        """The caller's sandboxes or, for an operator, all."""
        return drive(self._daemon.call(o.List(), o.Listed)).sandboxes

    def revoke(self, sandbox: str, lease: str | None = None) -> list[LeaseEnd]:
        """End one lease of a sandbox, or all. Here and below, `sandbox` is an id or a name."""
        return drive(self._daemon.revoke(sandbox, lease))

    def freeze(self, sandbox: str) -> None:
        drive(self._daemon.call(o.Freeze(sandbox), Nothing))

    def thaw(self, sandbox: str) -> None:
        drive(self._daemon.call(o.Thaw(sandbox), Nothing))

    def kill(self, sandbox: str) -> None:
        drive(self._daemon.call(CloseSandbox(sandbox), Nothing))

    def requests(self, sandbox: str | None = None, *, known: list[str] | None = None) -> list[o.Request]:
        """The requests for approval that wait. With `known` ids, it returns once they are others than those."""
        return drive(self._daemon.call(o.ListRequests(sandbox, known), o.Requests)).requests

    def answer(
        self,
        request: str,
        allow: bool,
        *,
        for_sandbox: bool = False,
        for_workspace: bool = False,
        placeholders: bool = False,
        once: bool = False,
    ) -> None:
        """Where a program has opened a secret, it lasts unless it is `once`. `placeholders` go with a no."""
        scope = approver.scope(for_sandbox, for_workspace, once)
        drive(self._daemon.call(o.Answer(request, allow, scope, placeholders or None), Nothing))

    def remembered(self) -> list[o.RememberedAnswer]:
        """The answers that were given for a workspace."""
        return (drive(self._daemon.call(o.ListRemembered(), o.Remembered))).answers

    def forget(self, answer: str) -> None:
        drive(self._daemon.call(o.Forget(answer), Nothing))

    def rules(self) -> o.RulesInForce:
        return drive(self._daemon.call(o.GetRules(), o.RulesInForce))

    def stored_rules(self, digest: str) -> o.StoredRules:
        """Those behind a digest in the log."""
        return drive(self._daemon.call(o.GetStoredRules(digest), o.StoredRules))

    def log(self, *, sign: bool = False) -> o.DaemonLog:
        """Where the daemon's log is, and its key. With `sign`, an operator gets a checkpoint of all that it has."""
        return drive(self._daemon.call(o.GetLog(sign), o.DaemonLog))

    def reload(self) -> o.Reloaded:
        return drive(self._daemon.call(o.Reload(), o.Reloaded))

    def metrics(self) -> str:
        return drive(self._daemon.call(o.GetMetrics(), o.Metrics)).text

    def follow(self, sandbox: str | None = None) -> Iterator[o.Followed]:
        """The log's records as they are written. The first batch is empty, and none is missed after it."""
        with contextlib.closing(self._daemon.connections.take()) as connection:
            drive(connection.subscribe(o.Follow(sandbox)))
            while True:
                yield drive(connection.reply(o.Followed))[0]

    def close(self) -> None:
        drive(self._daemon.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
