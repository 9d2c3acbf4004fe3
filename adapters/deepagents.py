"""A back end for LangChain's deepagents: `create_deep_agent(..., backend=IntentcageSandbox("repo"))`."""

import errno
import os
from collections.abc import Callable
from typing import Self, Unpack

from intentcage.adapters import wording
from intentcage.adapters.extras import needing
from intentcage.adapters.runner import Runner, Setup, in_thread
from intentcage.client import Intent, IntentRefused
from intentcage.client.embedded import StrPath
from intentcage.client.options import MAX_OUTPUT

with needing("deepagents"):
    from deepagents.backends import protocol
    from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
    from deepagents.backends.sandbox import BaseSandbox

_CODES = {errno.ENOENT: "file_not_found", errno.EISDIR: "is_directory", errno.EACCES: "permission_denied"}


class _FileTools(BaseSandbox):
    """deepagents' own scripts for files, under exactly the given intents."""

    def __init__(self, runner: Runner, intents: list[Intent] | None = None) -> None:
        self.runner = runner
        self._intents = intents
        self.notes = ""

    @property
    def id(self) -> str:
        return self.runner.box.id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        runner = self.runner
        # Or a json.py of the workspace would run in place of the standard library's.
        env = {"PYTHONSAFEPATH": "1"}
        argv = ["/bin/sh", "-c", command]
        result = runner.perform(
            argv, None, MAX_OUTPUT, intents=self._intents, env=env, timeout=timeout or runner.timeout, merge_output=True
        )
        self.notes = wording.notes(result, runner.box.workspace, wording.not_possible, runner.secrets)
        text = runner.secrets.redact(result.stdout.decode(errors="replace"))
        return ExecuteResponse(text, result.exit_code, result.truncated)

    def explain(self, error: str | None) -> str | None:
        return f"{error}\n{self.notes}" if error and self.notes else error

    def _transfer(self, path: str, act: Callable[[], bytes | None]) -> tuple[bytes | None, str | None]:
        try:
            return (act(), None) if os.path.isabs(path) else (None, "invalid_path")
        except OSError as problem:
            return None, _CODES.get(problem.errno or 0, problem.strerror)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [FileUploadResponse(path, self._upload(path, data)) for path, data in files]

    def _upload(self, path: str, data: bytes) -> str | None:
        return self._transfer(path, lambda: self.runner.files.write(path, data))[1]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [self._download(path) for path in paths]

    def _download(self, path: str) -> FileDownloadResponse:
        return FileDownloadResponse(path, *self._transfer(path, lambda: self.runner.files.read(path)))


class IntentcageSandbox(_FileTools):
    def __init__(self, workspace: StrPath = ".", **setup: Unpack[Setup]) -> None:
        super().__init__(Runner(workspace, **setup))

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        """For programs: the output is whole, and it starts in the workspace."""
        ran = self.runner.run(command, cwd=".", timeout=timeout, merge_output=True)
        stdout, notes = ran.exact(self.runner.secrets)
        text = "\n".join(filter(None, [stdout, notes]))
        return ExecuteResponse(text, ran.exit_code, bool(ran.result and ran.result.truncated))

    def execute_with_offload(
        self, command: str, capture_path: str, *, timeout: int | None = None, **_: int | None
    ) -> protocol.ExecuteOffloadResult:
        """For the model: deepagents' `execute` tool calls this, and nothing else does."""
        ran = self.runner.run(command, timeout=timeout, merge_output=True)
        return protocol.ExecuteOffloadResult(offloaded=False, response=ExecuteResponse(ran.marked(), ran.exit_code))

    def ls(self, path: str) -> protocol.LsResult:
        return _FileTools(self.runner).ls(path)

    def read(self, file_path: str, offset: int = 0, limit: int = 2000) -> protocol.ReadResult:
        tools = _FileTools(self.runner)
        result = tools.read(file_path, offset, limit)
        result.error = tools.explain(result.error)
        return result

    def grep(
        self, pattern: str, path: str | None = None, glob: str | None = None, *, max_count: int | None = None
    ) -> protocol.GrepResult:
        return _FileTools(self.runner).grep(pattern, path, glob, max_count=max_count)

    def glob(self, pattern: str, path: str | None = None) -> protocol.GlobResult:
        """Without a path it searches the workspace, where deepagents would search from the root."""
        return _FileTools(self.runner).glob(pattern, path or self.runner.box.workspace)

    def write(self, file_path: str, content: str) -> protocol.WriteResult:
        try:
            self.runner.files.write(file_path, content.encode())
        except OSError as problem:
            return protocol.WriteResult(error=f"Error: {problem}")
        return protocol.WriteResult(path=file_path)

    def edit(self, file_path: str, old_string: str, new_string: str, replace_all: bool = False) -> protocol.EditResult:
        try:
            real, workspace = self.runner.files.resolve(file_path), self.runner.box.workspace
            tools = _FileTools(
                self.runner,
                self.runner.chooser.for_file(real, [workspace, *self.runner.box.added], "edit it for a file tool"),
            )
            result = tools.edit(file_path, old_string, new_string, replace_all)
        except (OSError, IntentRefused) as problem:
            return protocol.EditResult(error=f"Error: {problem}")
        result.error = tools.explain(result.error)
        return result

    def delete(self, file_path: str) -> protocol.DeleteResult:
        try:
            self.runner.files.remove(file_path)
        except (OSError, ValueError) as problem:
            return protocol.DeleteResult(error=f"Error: {problem}")
        return protocol.DeleteResult(path=file_path)

    # BaseSandbox's async methods would go through `execute`, and so under a command's intents.

    async def aexecute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        return await in_thread(self.execute, command, timeout=timeout)

    async def aexecute_with_offload(
        self, command: str, capture_path: str, *, timeout: int | None = None, **_: int | None
    ) -> protocol.ExecuteOffloadResult:
        return await in_thread(self.execute_with_offload, command, capture_path, timeout=timeout)

    async def als(self, path: str) -> protocol.LsResult:
        return await in_thread(self.ls, path)

    async def aread(self, file_path: str, offset: int = 0, limit: int = 2000) -> protocol.ReadResult:
        return await in_thread(self.read, file_path, offset, limit)

    async def agrep(
        self, pattern: str, path: str | None = None, glob: str | None = None, *, max_count: int | None = None
    ) -> protocol.GrepResult:
        return await in_thread(self.grep, pattern, path, glob, max_count=max_count)

    async def aglob(self, pattern: str, path: str | None = None) -> protocol.GlobResult:
        return await in_thread(self.glob, pattern, path)

    async def awrite(self, file_path: str, content: str) -> protocol.WriteResult:
        return await in_thread(self.write, file_path, content)

    async def aedit(
        self, file_path: str, old_string: str, new_string: str, replace_all: bool = False
    ) -> protocol.EditResult:
        return await in_thread(self.edit, file_path, old_string, new_string, replace_all)

    def close(self) -> None:
        self.runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
