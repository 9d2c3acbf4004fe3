"""A workspace for pydantic-ai: `Agent(..., capabilities=[Intentcage("repo")])`."""

import contextlib
import contextvars
import os
import threading
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, Self, TypeVar, Unpack

from intentcage.adapters import output
from intentcage.adapters.extras import needing
from intentcage.adapters.runner import Runner, Setup, in_thread
from intentcage.adapters.wording import FinishedCommand
from intentcage.client import FileInfo, IntentcageError
from intentcage.client.embedded import StrPath
from intentcage.client.options import MAX_OUTPUT

with needing("pydantic-ai"):
    from pydantic_ai import RunContext, workspaces
    from pydantic_ai.capabilities import AbstractCapability
    from pydantic_ai.workspaces import CommandResult, FileEntry, WorkspaceCommand, WorkspaceRef

T = TypeVar("T")
P = ParamSpec("P")

PROVIDER = "intentcage"

_ran: contextvars.ContextVar[list[FinishedCommand]] = contextvars.ContextVar("ran")
"""The commands of the tool call that is under way."""


def _entry(entry: FileInfo) -> FileEntry:
    return FileEntry(name=os.path.basename(entry.path), path=entry.path, is_dir=entry.is_folder, size=entry.size)


class IntentcageBackend:
    """Its ref names a sandbox, which outlasts the run until it is destroyed or has been idle for an hour."""

    def __init__(self, workspace: StrPath = ".", *, ref: WorkspaceRef | None = None, **setup: Unpack[Setup]) -> None:
        self._ref = ref
        self._lock = threading.Lock()
        self._open = False
        self._name = setup["name"] = ref.id if ref else setup.get("name") or f"pydantic-ai-{uuid.uuid4().hex}"
        self.runner = Runner(workspace, **setup)

    @property
    def ref(self) -> WorkspaceRef | None:
        return self._ref

    def _exists(self) -> bool:
        """A ref may come from a message history, so it must not lead to another workspace."""
        with contextlib.suppress(IntentcageError):
            wanted = self._name, self.runner.folder
            return any((each.name, each.workspace) == wanted for each in self.runner.cage.sandboxes())
        return False

    def _check(self) -> None:
        if not self._exists():
            raise workspaces.WorkspaceUnavailableError(f"{self.runner.folder} has no sandbox {self._name!r} any more")

    def _workspace(self) -> str:
        with self._lock:
            if self._ref and not self._open:
                self._check()
            workspace = self.runner.box.workspace
            self._ref = WorkspaceRef(provider=PROVIDER, id=self._name)
            self._open = True
            return workspace

    async def _do(self, function: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
        def work() -> T:
            try:
                self._workspace()
                return function(*arguments, **keywords)
            except IntentcageError as problem:
                if self._open:
                    self._check()
                raise workspaces.WorkspaceError(str(problem)) from None

        return await in_thread(work)

    async def working_dir(self) -> str:
        return await self._do(self._workspace)

    async def run(
        self,
        command: WorkspaceCommand,
        *,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        return await self.run_in_directory(command, cwd=self.runner.folder, shell=shell, env=env, timeout=timeout)

    async def run_in_directory(
        self,
        command: WorkspaceCommand,
        *,
        cwd: str,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        if isinstance(command, str) != shell:
            raise TypeError("give a string with shell=True, or a list of words without it")
        workspaces.protocol.validate_timeout(timeout)
        ran = await self._do(self.runner.run, command, cwd=cwd, env=env, timeout=timeout)
        _ran.get([]).append(ran)
        if ran.result and (ran.result.killed or ran.result.signal):
            await in_thread(self._check)
        if ran.timed_out:
            raise workspaces.WorkspaceTimeoutError("the command ran out of time", stdout=ran.stdout, stderr=ran.stderr)
        if ran.result and ran.result.truncated:
            message = f"the command wrote more than {MAX_OUTPUT} bytes"
            raise workspaces.WorkspaceOutputLimitError(message, limit=MAX_OUTPUT, stdout=ran.stdout, stderr=ran.stderr)
        stdout, stderr = ran.exact(self.runner.secrets)
        return CommandResult(exit_code=ran.exit_code, stdout=stdout, stderr=stderr)

    async def read_bytes(self, path: str) -> bytes:
        return await self._do(lambda: self.runner.files.read(path))

    async def write_bytes(self, path: str, data: bytes) -> None:
        await self._do(lambda: self.runner.files.write(path, data))

    async def stat(self, path: str) -> FileEntry:
        return _entry(await self._do(lambda: self.runner.files.stat(path)))

    async def list_dir(self, path: str) -> Sequence[FileEntry]:
        return [_entry(entry) for entry in await self._do(lambda: self.runner.files.list(path))]

    async def make_dir(self, path: str) -> None:
        await self._do(lambda: self.runner.files.make_folder(path))

    async def remove(self, path: str) -> None:
        await self._do(lambda: self.runner.files.remove(path))

    async def realpath(self, path: str) -> str:
        return await self._do(lambda: self.runner.files.resolve(path))

    async def exists(self, path: str) -> bool:
        try:
            await self.stat(path)
        except OSError:
            return False
        return True

    def destroy(self) -> None:
        """End the sandbox, for all who hold its ref."""
        if self._ref and self._exists():
            self.runner.cage.kill(self._name)
        self.runner.close()


class Intentcage(AbstractCapability[Any]):
    """Gives an agent's runs one sandbox as `ctx.workspace`, and marks what its tools return from commands."""

    def __init__(self, workspace: StrPath = ".", **setup: Unpack[Setup]) -> None:
        self.backend = IntentcageBackend(workspace, **setup)
        self._setup = setup
        self._attached: dict[str, IntentcageBackend] = {}

    def get_workspace(self, ctx: RunContext[Any], *, ref: WorkspaceRef | None) -> IntentcageBackend | None:
        if ref is None or ref == self.backend.ref:
            return self.backend
        if ref.provider != PROVIDER:
            return None
        return self._attached.setdefault(ref.id, IntentcageBackend(self.backend.runner.folder, ref=ref, **self._setup))

    async def wrap_tool_execute(self, ctx: RunContext[Any], *, args: Any, handler: Any, **_: Any) -> Any:
        ran: list[FinishedCommand] = []
        token = _ran.set(ran)
        try:
            returned = await handler(args)
        finally:
            _ran.reset(token)
        if ran and isinstance(returned, CommandResult) and len(ran) == 1:
            return str(ran[0])
        if not ran or not isinstance(returned, str | CommandResult):
            return returned
        text = str(returned)
        notes = [each.notes for each in ran if each.notes]
        for each in notes:  # they are ours, so they belong outside the mark
            text = text.replace(each, "")
        runner = self.backend.runner
        return "\n".join([output.mark(output.clean(text, runner.limit, runner.secrets)), *notes])

    def close(self) -> None:
        """Ends its own sandbox, but not one that it was given by `name=` or by a ref."""
        if not self._setup.get("name"):
            self.backend.destroy()
        for backend in (self.backend, *self._attached.values()):
            backend.runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
