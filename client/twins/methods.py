"""The methods of both clients, but for those that give a twin of their own kind."""

import signal
from collections.abc import Iterable
from typing import Self, Unpack

from intentcage.client import approver, core, history, systems
from intentcage.client.embedded import StrPath
from intentcage.client.files import LARGEST_FILE, FileCalls, FileInfo, Intents, Manner
from intentcage.client.options import MAX_OUTPUT
from intentcage.client.stage import Paths, StageCalls
from intentcage.client.twins.binding import cancellable, may_ask, shielded
from intentcage.client.values import Cell, Denial, Duration, How, Intent, Result, seconds
from intentcage.client.wire import Steps
from intentcage.protocol import messages as m
from intentcage.protocol import oversight as o
from intentcage.protocol import systems as y
from intentcage.protocol.history import Step, Undone
from intentcage.protocol.messages import CloseSandbox, LeaseEnd, Nothing, Unforeseen
from intentcage.protocol.stage import Change, ListStages, Stages, StageState
from intentcage.protocol.streams import Output
from intentcage.protocol.systems import Image, Images, ListImages, Prepared, Pruned


class LeaseMethods:
    def __init__(self, grant: core.LeaseCore) -> None:
        self._grant = grant
        self.id = grant.lease.id
        self.intent = grant.lease.intent
        self.path = grant.lease.path
        """Where a command opens a leased descriptor."""
        self.published = {int(inner): outer for inner, outer in grant.lease.published.items()}
        """The port on the host's loopback for each published port of the sandbox."""

    @property
    def ttl(self) -> float:
        """The seconds that it had when it was granted or last renewed."""
        return self._grant.lease.ttl

    @shielded
    def renew(self, ttl: Duration | None = None) -> Steps[None]:
        """Last for `ttl` from now. Raises IntentRefused past the rule's max_ttl, and LeaseEnded if it is over."""
        return self._grant.renew(ttl)

    @shielded
    def revoke(self) -> Steps[LeaseEnd | None]:
        """Returns once the kernel has confirmed that nothing holds what the lease gave."""
        return self._grant.revoke()

    @cancellable
    def undo(self, paths: Paths = None, *, force: bool = False, dry_run: bool = False) -> Steps[Undone]:
        """End it, and put back what was changed under it."""
        return self._grant.undo(How(paths, force, dry_run))


class CommandMethods:
    def __init__(self, process: core.CommandCore) -> None:
        self._process = process
        self.id = process.id

    def _read_ahead(self) -> tuple[bytes, bytes]:
        """What its two outputs have buffered."""
        raise NotImplementedError

    @shielded
    def kill(self) -> Steps[None]:
        """End its whole process tree."""
        return self._process.signal(signal.SIGKILL)

    @cancellable
    def wait(self, timeout: Duration | None = None) -> Steps[Result]:
        """Until its first process has exited and its leases have ended. Its output stays in `stdout` and `stderr`.

        After `timeout` it raises StillRunning, which is a TimeoutError, and the command runs on.
        """
        return (yield from self._process.wait(timeout)).undone_by(self._undo)

    @cancellable
    def communicate(self, input: bytes | str | None = None, max_output: int = MAX_OUTPUT) -> Steps[Result]:
        """Send `input`, wait, and return the output that has not been read yet. Cancelling it kills the command."""
        return (yield from self._process.communicate(input, max_output, self._read_ahead())).undone_by(self._undo)

    @cancellable
    def _undo(self, how: How) -> Steps[Undone]:
        return self._process.undo(how)

    @shielded
    def send_signal(self, number: int) -> Steps[None]:
        return self._process.signal(number)

    @shielded
    def lease_on_use(self, on: bool) -> Steps[Unforeseen]:
        """For a program that runs many steps: whether it gets leases on use. Turning that off ends them."""
        return self._process.lease_on_use(on)

    @shielded
    def take_denials(self) -> Steps[list[Denial]]:
        """Those so far, while it runs. Neither a later call nor its Result has them again."""
        return self._process.take_denials()

    def resize(self, rows: int, columns: int) -> None:
        self._process.resize(rows, columns)


class ShellMethods:
    def __init__(self, box: core.SandboxCore, name: str) -> None:
        self._box = box
        self.name = name

    @shielded
    def cwd(self, start: str | None = None) -> Steps[str]:
        """The folder in which the next script starts. For a shell that is new that is `start`, or the workspace."""
        return self._box.shell_folder(self.name, start)


class InterpreterMethods:
    def __init__(self, box: core.SandboxCore, name: str) -> None:
        self._box = box
        self.name = name

    @cancellable
    def run(
        self,
        code: str,
        *,
        intents: Iterable[Intent | str] = (),
        infer: bool = False,
        timeout: Duration | None = None,
        secrets: Iterable[str] = (),
    ) -> Steps[Cell]:
        """With `infer` it gets leases on use. A timeout interrupts it, as cancelling does, and the variables stay."""
        cell = Cell.answered((yield from self._box.run_cell(self.name, code, intents, infer, timeout, secrets)))
        return cell.undone_by(lambda how: self._undo(cell.selector, how))

    @cancellable
    def _undo(self, selector: str | None, how: How) -> Steps[Undone]:
        return self._box.undo(self._box.selector(command=selector), how)

    @shielded
    def interrupt(self) -> Steps[None]:
        """The cell that runs, if any, gets a KeyboardInterrupt."""
        yield from self._box.connections.call(m.InterruptCell(self._box.id, self.name), Nothing)

    @shielded
    def close(self) -> Steps[None]:
        """End its kernel. A later cell starts a new one."""
        yield from self._box.connections.call(m.EndInterpreter(self._box.id, self.name), Nothing)


class SandboxMethods:
    def __init__(self, box: core.SandboxCore) -> None:
        self._box = box
        self.id = box.id
        self.workspace = box.workspace
        self.added = box.added
        """The folders that it can write beside the workspace."""
        self.name = box.name
        self.warnings = box.warnings
        self.isolation = box.isolation
        self.image = box.image
        """The digest of its image, if it has one."""
        self.is_machine = box.is_machine
        """Its workspace is a folder of its image."""
        self.restarted = box.restarted
        """It had stopped, and was started again from its files. Its processes, shells and leases have gone."""

    @shielded
    def snapshot(self) -> Steps[y.Snapshot]:
        """Keep what it has changed in its image, and its labels. Its processes are paused meanwhile."""
        return (yield from self._box.connections.call(y.TakeSnapshot(self.id), y.OneSnapshot))[0].snapshot

    @shielded
    def renew(self, lifetime: Duration) -> Steps[None]:
        """Last for so long from now."""
        yield from self._box.connections.call(m.RenewSandbox(self.id, seconds(lifetime) or 0), Nothing)

    @shielded
    def detached(self) -> Steps[list[str]]:
        """The ids of the detached commands whose output is kept, oldest first."""
        return self._box.detached()

    @shielded
    def send_signal(self, command: str, number: int) -> Steps[None]:
        """To a command that another client may have started."""
        return self._box.signal(command, number)

    @cancellable
    def output(self, command: str, *, since: int = 0, wait: bool = False) -> Steps[Output]:
        """A detached command's output from the byte `since` on. With `wait`, once there is some, or it has ended."""
        return self._box.output(command, since, wait)

    @cancellable
    def changes(self, paths: Paths = None) -> Steps[list[Step]]:
        """What its commands have changed in the workspace and elsewhere on the host, oldest first."""
        return history.changes(self._box.connections, self._box.selector(), paths)

    @cancellable
    def undo(self, paths: Paths = None, *, force: bool = False, dry_run: bool = False) -> Steps[Undone]:
        """Put back all that its commands have changed. What was changed later is left alone, unless `force`."""
        return self._box.undo(self._box.selector(), How(paths, force, dry_run))

    @cancellable
    def redo(self, *, force: bool = False, dry_run: bool = False) -> Steps[Undone]:
        """Take the last undo in its workspace back."""
        return history.redo(
            self._box.connections, self.workspace, self._box.selector().machine, How(None, force, dry_run)
        )

    @shielded
    def label(self, *labels: str, why: str | None = None) -> Steps[None]:
        """For what the model saw elsewhere. Returns once the leases that the labels rule out have ended."""
        return self._box.label(labels, why)


class ClientMethods:
    def __init__(self, daemon: core.ClientCore) -> None:
        self._daemon = daemon

    @property
    def is_embedded(self) -> bool:
        return self._daemon.embedded is not None

    @shielded
    def stages(self) -> Steps[list[StageState]]:
        return (yield from self._daemon.call(ListStages(), Stages)).stages

    @cancellable
    def changes(
        self, paths: Paths = None, *, uid: int | None = None, **selection: Unpack[history.Selection]
    ) -> Steps[list[Step]]:
        """With `uid`, root reads that user's history."""
        connections = self._daemon.connections
        return history.changes(connections, history.selector(connections, selection), paths, uid)

    @cancellable
    def diff(self, step: Step, *, raw: bool = False, uid: int | None = None) -> Steps[str]:
        """A unified diff of one step. Unless `raw`, nothing in it can drive a terminal."""
        return history.diff(self._daemon.connections, step, raw, uid)

    @cancellable
    def undo(
        self, paths: Paths = None, *, force: bool = False, dry_run: bool = False, **selection: Unpack[history.Selection]
    ) -> Steps[Undone]:
        return history.undo(
            self._daemon.connections, history.selector(self._daemon.connections, selection), How(paths, force, dry_run)
        )

    @cancellable
    def redo(
        self, *, workspace: StrPath = ".", machine: str | None = None, force: bool = False, dry_run: bool = False
    ) -> Steps[Undone]:
        """Take the workspace's last undo back."""
        return history.redo(self._daemon.connections, workspace, machine, How(None, force, dry_run))

    @shielded
    def clear_cache(self, workspace: StrPath | None = ".", *, homes: bool = False) -> Steps[m.Cleared]:
        """Remove what the workspace's sandboxes have downloaded and compiled or, with None, all of the caller's."""
        return self._daemon.clear_cache(workspace, homes)

    @shielded
    def tell_of_embedded(self, workspace: str, rules: str, session: str) -> Steps[None]:
        """Have this daemon's log say that an agent runs under an embedded one, with those rules."""
        yield from self._daemon.call(o.TellOfEmbedded(workspace, rules, session), m.Nothing)

    @shielded
    def prepare(
        self,
        *,
        image: str | None = None,
        isolation: str | None = None,
        refresh: bool = False,
        progress: systems.OnProgress | None = None,
    ) -> Steps[Prepared]:
        """Fetch and build now what `sandbox` otherwise would. With `refresh` a registry is asked what a tag names."""
        return systems.prepare(self._daemon.connections, image, isolation, refresh, progress)

    @shielded
    def images(self) -> Steps[list[Image]]:
        return (yield from self._daemon.call(ListImages(), Images)).images

    @shielded
    def prune_images(self, names: Iterable[str] | None = None) -> Steps[Pruned]:
        """Remove those of these references or digests or, with None, all. One that a sandbox uses stays."""
        return systems.prune(self._daemon.connections, names)

    @shielded
    def snapshots(self) -> Steps[list[y.Snapshot]]:
        """The caller's, oldest first."""
        return (yield from self._daemon.call(y.ListSnapshots(), y.Snapshots)).snapshots

    @shielded
    def take_snapshot(self, sandbox: str) -> Steps[y.Snapshot]:
        return (yield from self._daemon.call(y.TakeSnapshot(sandbox), y.OneSnapshot)).snapshot

    @shielded
    def remove_snapshot(self, snapshot: str) -> Steps[None]:
        """Sandboxes that were started from it keep their files."""
        yield from self._daemon.call(y.RemoveSnapshot(snapshot), Nothing)

    @shielded
    def export_snapshot(self, snapshot: str, path: StrPath) -> Steps[None]:
        """Write it to an archive. That names its image by the digest, and does not hold it."""
        return systems.export_snapshot(self._daemon.connections, snapshot, path)

    @shielded
    def import_snapshot(self, path: StrPath) -> Steps[y.Snapshot]:
        return systems.import_snapshot(self._daemon.connections, path)

    @shielded
    def stopped(self) -> Steps[list[y.Stopped]]:
        """The caller's named sandboxes that do not run, and whose files are kept. `attach` starts one again."""
        return (yield from self._daemon.call(y.ListStopped(), y.StoppedSandboxes)).sandboxes

    @shielded
    def sandboxes(self) -> Steps[list[o.SandboxState]]:
        """The caller's sandboxes or, for an operator, all."""
        return (yield from self._daemon.call(o.List(), o.Listed)).sandboxes

    @shielded
    def revoke(self, sandbox: str, lease: str | None = None) -> Steps[list[LeaseEnd]]:
        """End one lease of a sandbox, or all. Here and below, `sandbox` is an id or a name."""
        return self._daemon.revoke(sandbox, lease)

    @shielded
    def freeze(self, sandbox: str) -> Steps[None]:
        yield from self._daemon.call(o.Freeze(sandbox), Nothing)

    @shielded
    def thaw(self, sandbox: str) -> Steps[None]:
        yield from self._daemon.call(o.Thaw(sandbox), Nothing)

    @shielded
    def kill(self, sandbox: str) -> Steps[None]:
        yield from self._daemon.call(CloseSandbox(sandbox), Nothing)

    @cancellable
    def requests(self, sandbox: str | None = None, *, known: list[str] | None = None) -> Steps[list[o.Request]]:
        """The requests for approval that wait. With `known` ids, it returns once they are others than those."""
        return (yield from self._daemon.call(o.ListRequests(sandbox, known), o.Requests)).requests

    @shielded
    def answer(
        self,
        request: str,
        allow: bool,
        *,
        for_sandbox: bool = False,
        for_workspace: bool = False,
        placeholders: bool = False,
        once: bool = False,
    ) -> Steps[None]:
        """Where a program has opened a secret, it lasts unless it is `once`. `placeholders` go with a no."""
        scope = approver.scope(for_sandbox, for_workspace, once)
        yield from self._daemon.call(o.Answer(request, allow, scope, placeholders or None), Nothing)

    @shielded
    def remembered(self) -> Steps[list[o.RememberedAnswer]]:
        """The answers that were given for a workspace."""
        return (yield from self._daemon.call(o.ListRemembered(), o.Remembered)).answers

    @shielded
    def allow(self, intents: Iterable[Intent | str], workspace: StrPath = ".") -> Steps[list[o.RememberedAnswer]]:
        """Remember a yes to these for that workspace. It is the user's word, so never put a model's choice here."""
        return self._daemon.allow(intents, workspace)

    @shielded
    def forget(self, answer: str) -> Steps[None]:
        yield from self._daemon.call(o.Forget(answer), Nothing)

    @shielded
    def rules(self) -> Steps[o.RulesInForce]:
        return self._daemon.call(o.GetRules(), o.RulesInForce)

    @shielded
    def stored_rules(self, digest: str) -> Steps[o.StoredRules]:
        """Those behind a digest in the log."""
        return self._daemon.call(o.GetStoredRules(digest), o.StoredRules)

    @shielded
    def log(self, *, sign: bool = False) -> Steps[o.DaemonLog]:
        """Where the daemon's log is, and its key. With `sign`, an operator gets a checkpoint of all that it has."""
        return self._daemon.call(o.GetLog(sign), o.DaemonLog)

    @shielded
    def reload(self) -> Steps[o.Reloaded]:
        return self._daemon.call(o.Reload(), o.Reloaded)

    @shielded
    def metrics(self) -> Steps[str]:
        return (yield from self._daemon.call(o.GetMetrics(), o.Metrics)).text


class StageMethods:
    def __init__(self, calls: StageCalls) -> None:
        self._calls = calls
        self.name = calls.name
        self.workspace = calls.workspace

    @shielded
    def changes(self, paths: Paths = None) -> Steps[list[Change]]:
        return self._calls.changes(paths)

    @shielded
    def diff(self, paths: Paths = None, *, raw: bool = False) -> Steps[str]:
        """A unified diff from the host to the stage. Unless `raw`, nothing in it can drive a terminal."""
        return self._calls.diff(paths, raw)

    @shielded
    def apply(self, paths: Paths = None, *, force: bool = False) -> Steps[list[str]]:
        """Write changes to the workspace, and return their paths. Raises ApplyRefused if some had to stay staged."""
        return self._calls.apply(paths, force)

    @shielded
    def discard(self) -> Steps[bool]:
        """Drop every change. Returns whether there was a stage."""
        return self._calls.discard()

    @shielded
    def checkpoint(self) -> Steps[None]:
        """Remember the staged files as they are, in place of the last checkpoint. It lasts as long as the sandbox."""
        return self._calls.checkpoint()

    @shielded
    def rollback(self) -> Steps[None]:
        """Put the staged files back as they were at the checkpoint."""
        return self._calls.rollback()


class FileMethods:
    def __init__(self, calls: FileCalls) -> None:
        self._calls = calls

    def done(self, manner: Manner) -> Self:
        """The same files, with another choice of intents and other words for a denial."""
        return type(self)(FileCalls(self._calls.box, manner))

    @may_ask
    def read(self, path: StrPath, limit: int = LARGEST_FILE, *, intents: Intents = None) -> Steps[bytes]:
        """Past `limit` bytes, it fails with EFBIG."""
        return self._calls.read(path, limit, intents)

    @may_ask
    def write(self, path: StrPath, data: bytes | str, *, intents: Intents = None) -> Steps[None]:
        """Makes the missing folders, and writes through a symbolic link."""
        return self._calls.write(path, data, intents)

    @may_ask
    def stat(self, path: StrPath) -> Steps[FileInfo]:
        return self._calls.stat(path)

    @may_ask
    def make_folder(self, path: StrPath, *, intents: Intents = None) -> Steps[None]:
        return self._calls.make_folder(path, intents)

    @may_ask
    def remove(self, path: StrPath, *, intents: Intents = None) -> Steps[None]:
        """A file, a symbolic link itself, or a folder with all that is in it."""
        return self._calls.remove(path, intents)

    @may_ask
    def resolve(self, path: StrPath) -> Steps[str]:
        """Without symbolic links. It need not exist."""
        return self._calls.resolve(path)

    @may_ask
    def upload(self, local: StrPath, path: StrPath, *, intents: Intents = None) -> Steps[None]:
        """Copy a file or a folder of the caller's to `path`."""
        return self._calls.upload(local, path, intents)

    @may_ask
    def download(self, path: StrPath, local: StrPath, *, intents: Intents = None) -> Steps[None]:
        """Copy a file or a folder of the sandbox's to `local`. If one file is denied, nothing is written."""
        return self._calls.download(path, local, intents)

    @may_ask
    def list(self, path: StrPath = ".") -> Steps[list[FileInfo]]:
        return self._calls.entries(path)
