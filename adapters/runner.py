"""One sandbox as the adapters use it: opened on first use, with intents chosen for each command."""

import contextlib
import contextvars
import copy
import functools
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import ParamSpec, Self, TypedDict, TypeVar, Unpack

from intentcage.adapters import output, wording
from intentcage.adapters.infer import optional
from intentcage.adapters.intents import BadRequest, Chooser, Intents, parsed
from intentcage.adapters.wording import FinishedCommand
from intentcage.client import Client, Command, Intent, IntentcageError, IntentRefused, Result, Sandbox
from intentcage.client.blocking import Files
from intentcage.client.embedded import StrPath
from intentcage.client.files import Manner
from intentcage.client.options import MAX_OUTPUT, Approve, CommandOptions
from intentcage.client.values import Duration, new_session, seconds
from intentcage.protocol.errors import ShellMoved
from intentcage.protocol.words import as_bytes

T = TypeVar("T")
P = ParamSpec("P")

TIMEOUT = 600.0
LONGEST_SCRIPT = 2**17 - 1  # MAX_ARG_STRLEN, execve(2)


class Setup(TypedDict, total=False):
    """The keywords that every adapter takes."""

    intents: Intents
    """Fixed intents for every command, or a callback that is given a Step. By default they are inferred."""
    mandate: Iterable[Intent | str] | None
    """The intents that the user allows in advance. Fixed `intents` are among them by themselves."""
    task: str | None
    """The user's own words. The hosts of the URLs in it join the mandate as `fetch`."""
    add_dirs: Iterable[StrPath]
    """More folders that are treated as the workspace is or, with `:ro` at the end, only shown."""
    host_ports: Iterable[int | StrPath]
    """Ports of the host that answer as `localhost`, and Unix sockets by their paths."""
    approve: Approve | None
    """Is asked about what lies outside the mandate, and about whatever else needs a person's yes."""
    cage: Client | None
    """By default, the daemon that is set up, or else an embedded one."""
    rules: StrPath | None
    """Embed a daemon with these rules."""
    log: StrPath | None
    name: str | None
    """Use the named sandbox, which outlasts this program."""
    session: str | None
    """Its name in the log and the history. By default the sandbox's `name`, or a new one."""
    image: str | None
    """The system that the sandbox has in place of the host's."""
    workdir: str | None
    """Makes it a machine, with this folder of the image as its workspace and none of the host's."""
    user: str | None
    """One of the image's users, such as `root`."""
    snapshot: str | None
    """Makes it a machine that starts from these files."""
    isolation: str | None
    """`namespace` or `vm`."""
    shell: str | None
    """Use that sandbox's shell of this name, which outlasts this program too."""
    env: Mapping[str, str] | None
    timeout: Duration | None
    """For commands that come without one."""
    secrets: Iterable[str]
    """To redact, beside the values of variables with names such as API_KEY."""
    limit: int
    """The characters of each stream that a model gets."""
    on_result: Callable[[Result], object] | None
    """Is given each command's Result, with the raw bytes."""


class _Cancellation:
    """Lets a task kill the command that its worker thread waits for, or is about to start."""

    def __init__(self) -> None:
        self.cancelled = False
        self.command: Command | None = None

    def kill_if_cancelled(self) -> None:
        if self.cancelled and self.command:
            with contextlib.suppress(IntentcageError):  # it has ended already
                self.command.kill()


_cancellation: contextvars.ContextVar[_Cancellation] = contextvars.ContextVar("cancellation")


async def in_thread(function: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
    """Await a blocking call of a Runner, on asyncio or trio. Cancelling it kills the command."""
    import anyio.to_thread

    cancellation = _Cancellation()

    def work() -> T:
        _cancellation.set(cancellation)
        return function(*arguments, **keywords)

    try:
        # A limiter of its own, so that long commands do not use up the threads of the whole program.
        return await anyio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1))
    except anyio.get_cancelled_exc_class():
        cancellation.cancelled = True
        cancellation.kill_if_cancelled()
        raise


class Runner:
    """Any thread may use it. Given a Sandbox and its `cage`, it uses that one and leaves it open."""

    def __init__(self, workspace: StrPath | Sandbox = ".", **setup: Unpack[Setup]) -> None:
        if unknown := setup.keys() - Setup.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        if setup.get("cage") and setup.get("rules"):
            raise IntentcageError("a cage has its rules already. Give either cage= or rules=.")
        if isinstance(workspace, Sandbox) and not setup.get("cage"):
            raise IntentcageError("with a Sandbox, give the Client that it belongs to as cage=")
        if isinstance(workspace, Sandbox) and any(setup.get(key) for key in ("mandate", "task", "approve")):
            raise IntentcageError("a Sandbox has its mandate already. Give mandate=, task= and approve= to sandbox().")
        if isinstance(workspace, Sandbox) and (setup.get("add_dirs") or setup.get("host_ports")):
            raise IntentcageError("a Sandbox has its folders and ports already. Give them to sandbox().")
        self._setup = setup
        self.session = setup.get("session") or setup.get("name") or new_session("agent")
        self._cage = setup.get("cage")
        self._box = workspace if isinstance(workspace, Sandbox) else None
        self.folder = workspace.workspace if isinstance(workspace, Sandbox) else os.path.realpath(workspace)
        self._opened = contextlib.ExitStack()
        self._lock = threading.RLock()
        self._closed = False
        self.env = dict(setup.get("env") or {})
        self.limit = setup.get("limit", output.LIMIT)
        self.timeout = seconds(setup.get("timeout", TIMEOUT))
        self._shell = setup.get("shell") or os.urandom(8).hex()
        self._has_shell = False
        self.running: Command | None = None
        given = setup.get("secrets", ())
        known = [*output.secrets_in(os.environ), *output.secrets_in(self.env)]
        self.secrets = output.Secrets([*([given] if isinstance(given, str) else given), *known])
        self.chooser = Chooser(setup.get("intents"), lambda: self.cage.rules())
        fixed = [intent for intent in self.chooser.fixed or () if "fd" not in intent.params]
        self._mandate = [*parsed(setup.get("mandate") or ()), *fixed]

    @property
    def cage(self) -> Client:
        with self._lock:
            if self._closed:
                raise IntentcageError("the sandbox has been closed")
            if self._cage is None:
                self._cage = self._opened.enter_context(Client.found(self._setup.get("rules")))
            return self._cage

    @property
    def box(self) -> Sandbox:
        with self._lock:
            cage = self.cage
            if self._box is None:
                setup = self._setup
                box = cage.sandbox(
                    None if setup.get("workdir") or setup.get("snapshot") else self.folder,
                    workdir=setup.get("workdir"),
                    user=setup.get("user"),
                    snapshot=setup.get("snapshot"),
                    log=setup.get("log"),
                    name=setup.get("name"),
                    approve=setup.get("approve"),
                    mandate=self._mandate,
                    task=setup.get("task"),
                    session=self.session,
                    image=setup.get("image"),
                    isolation=setup.get("isolation"),
                    add_dirs=setup.get("add_dirs", ()),
                    host_ports=setup.get("host_ports", ()),
                )
                self._box = self._opened.enter_context(box)
            return self._box

    @property
    def files(self) -> Files:
        """With the intents that are chosen here, and failures in words for a model."""

        def explain(told: Result | IntentRefused) -> str:
            if isinstance(told, IntentRefused):
                return wording.note(str(told), self.secrets)
            return wording.notes(told, self.box.workspace, wording.not_possible, self.secrets)

        return self.box.files.done(Manner(self.chooser.for_file, explain, self.timeout, self.secrets.values))

    @functools.cached_property
    def _shell_program(self) -> str:
        try:
            self.box.files.stat("/bin/bash") if self.box.image else os.stat("/bin/bash")
        except OSError:
            return "sh"
        return "bash"

    def perform(
        self,
        command: str | Sequence[str],
        input: bytes | str | None,
        max_output: int,
        **options: Unpack[CommandOptions],
    ) -> Result:
        """Under exactly the intents that are given. Text is a script for the shell that lasts."""
        cancellation = _cancellation.get(_Cancellation())
        options["secrets"] = self.secrets.values
        if isinstance(command, str):
            self._has_shell = True
            cancellation.command = self.box.shell(self._shell).spawn(command, **options)
        else:
            cancellation.command = self.box.spawn(command, **options)
        cancellation.kill_if_cancelled()
        self.running = cancellation.command
        try:
            return cancellation.command.communicate(input, max_output)
        finally:
            self.running = None

    def with_own_shell(self) -> "Runner":
        """Another for the same sandbox. Closing it leaves that open."""
        twin = copy.copy(self)
        twin._cage, twin._box, twin._opened = self.cage, self.box, contextlib.ExitStack()
        twin._shell, twin._has_shell = os.urandom(8).hex(), False
        twin._setup = self._setup | Setup(shell=None)
        return twin

    def run_cell(
        self,
        code: str,
        *,
        timeout: float | None = None,
        declared: list[Intent] | None = None,
        advise: wording.Advice | None = None,
    ) -> tuple[FinishedCommand, list[dict[str, str]]]:
        """With its results by MIME type. Unless intents are fixed or declared, it gets leases on use."""
        try:
            intents = self.chooser.for_command(code, self.box.workspace, None, declared or [])
            infer = declared is None and self.chooser.fixed is None
            interpreter = self.box.interpreter(self._shell)
            cell = interpreter.run(
                code, intents=intents, infer=infer, timeout=timeout or self.timeout, secrets=self.secrets.values
            )
        except (IntentRefused, BadRequest) as problem:
            return wording.not_run(problem, self.secrets), []
        failure = (cell.error.traceback or cell.error.message) if cell.error else ""
        out, err = (output.clean(text, self.limit, self.secrets) for text in (cell.text, failure))
        return FinishedCommand(
            cell.exit_code, out, err, self.notes(cell, advise or wording.not_possible), cell
        ), cell.results

    def run(
        self,
        command: str | Sequence[str],
        *,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        input: bytes | str | None = None,
        timeout: float | None = None,
        merge_output: bool = False,
        max_output: int = MAX_OUTPUT,
        limit: int | None = None,
        declared: list[Intent] | None = None,
        why: str | None = None,
        advise: wording.Advice | None = None,
    ) -> FinishedCommand:
        """A script for bash, or a list of words. A refusal comes back in words, like a denial.

        A script with no `cwd` starts with the folder and the variables that the last such one ended with.
        """
        workspace = self.box.workspace
        out, err = (output.Output(self.limit if limit is None else limit, self.secrets) for _ in range(2))
        try:
            argv = _argv([self._shell_program, "-c", command] if isinstance(command, str) else command)
            lasting = isinstance(command, str) and cwd is None and argv[0] == "bash"
            start = self.box.shell(self._shell).cwd() if lasting else cwd
            perform = functools.partial(
                self.perform,
                command if lasting else argv,
                input,
                max_output,
                cwd=cwd,
                env={**self.env, **(env or {})},
                timeout=timeout or self.timeout,
                merge_output=merge_output,
                taps=(out.feed, err.feed),
            )
            place = None if start == workspace and lasting else start
            intents = self.chooser.for_command(command, workspace, place, declared, why)
            result = optional.start(lambda kept: perform(intents=kept), intents)
        except (IntentRefused, BadRequest, ShellMoved) as problem:
            return wording.not_run(problem, self.secrets)
        if on_result := self._setup.get("on_result"):
            on_result(result)
        return FinishedCommand(result.exit_code, out.finish(), err.finish(), self.notes(result, advise), result)

    def notes(self, result: Result, advise: wording.Advice | None = None) -> str:
        return wording.notes(result, self.box.workspace, advise or self._advise, self.secrets)

    def _advise(self, intent: Intent) -> str:
        askable = any(rule.name == intent.name for rule in self.chooser.askable())
        return wording.by_comment(intent) if askable else wording.not_possible(intent)

    def close(self) -> None:
        with self._lock:
            if self._has_shell and not self._closed and not self._setup.get("shell"):
                with contextlib.suppress(IntentcageError):  # the sandbox has ended
                    self.box.shell(self._shell).close()
            self._closed = True
            self._opened.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _argv(argv: Sequence[str]) -> Sequence[str]:
    if any("\0" in word for word in argv):
        raise BadRequest("a command cannot hold a NUL character")
    if any(len(as_bytes(word)) > LONGEST_SCRIPT for word in argv):
        raise BadRequest(f"a script or an argument has at most {LONGEST_SCRIPT} bytes")
    return argv
