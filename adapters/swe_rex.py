"""A deployment for SWE-ReX. Nothing of SWE-ReX is installed in the sandbox."""

import logging
import shlex
import signal
from typing import Any, Unpack

from intentcage.adapters.extras import needing
from intentcage.adapters.runner import Runner, Setup, in_thread
from intentcage.adapters.wording import FinishedCommand
from intentcage.client import IntentcageError
from intentcage.client.embedded import StrPath

with needing("swe-rex"):
    from swerex import exceptions
    from swerex.deployment.abstract import AbstractDeployment
    from swerex.deployment.hooks.abstract import CombinedDeploymentHook, DeploymentHook
    from swerex.runtime import abstract as rex


class IntentcageRuntime(rex.AbstractRuntime):
    """A session keeps its folder, variables and functions, and each of its commands has leases of its own."""

    def __init__(self, runner: Runner) -> None:
        self.logger = logging.getLogger(__name__)
        self.runner = runner
        self._sessions: dict[str, Runner] = {}

    def _session(self, name: str) -> Runner:
        if name not in self._sessions:
            raise exceptions.SessionDoesNotExistError(f"there is no session {name!r}")
        return self._sessions[name]

    def _checked(self, ran: FinishedCommand, command: object, *, check: bool, context: str) -> tuple[str, str]:
        out, err = ran.exact(self.runner.secrets)
        if ran.timed_out:
            raise exceptions.CommandTimeoutError(f"the command {command!r} ran out of time")
        if check and ran.exit_code:
            failure = f"the command {command!r} failed with the exit code {ran.exit_code}:\n{out}{err}"
            raise exceptions.NonZeroExitCodeError(f"{context}: {failure}" if context else failure)
        return out, err

    async def is_alive(self, *, timeout: float | None = None) -> rex.IsAliveResponse:
        try:
            await in_thread(lambda: self.runner.box.detached())
        except IntentcageError as problem:
            return rex.IsAliveResponse(is_alive=False, message=str(problem))
        return rex.IsAliveResponse(is_alive=True)

    async def create_session(self, request: rex.CreateBashSessionRequest) -> rex.CreateBashSessionResponse:
        if request.session in self._sessions:
            raise exceptions.SessionExistsError(f"the session {request.session!r} exists already")
        self._sessions[request.session] = await in_thread(self.runner.with_own_shell)
        script = "\n".join(f"source {shlex.quote(path)}" for path in request.startup_source) or ":"
        said = await self.run_in_session(rex.BashAction(command=script, session=request.session, check="silent"))
        return rex.CreateBashSessionResponse(output=said.output)

    async def run_in_session(self, action: rex.BashAction | rex.BashInterruptAction) -> rex.BashObservation:
        session = self._session(action.session)
        if isinstance(action, rex.BashInterruptAction):
            if session.running:
                await in_thread(session.running.send_signal, signal.SIGINT)
            return rex.BashObservation(exit_code=0)
        if action.is_interactive_command or action.is_interactive_quit:
            raise exceptions.SwerexException("an intentcage session cannot run with is_interactive_command")
        ran = await in_thread(session.run, action.command, timeout=action.timeout, merge_output=True)
        said = self._checked(ran, action.command, check=action.check == "raise", context=action.error_msg)
        return rex.BashObservation(output="".join(said), exit_code=None if action.check == "ignore" else ran.exit_code)

    async def close_session(self, request: rex.CloseBashSessionRequest) -> rex.CloseBashSessionResponse:
        await in_thread(self._session(request.session).close)
        del self._sessions[request.session]
        return rex.CloseBashSessionResponse()

    async def execute(self, command: rex.Command) -> rex.CommandResponse:
        words = [command.command] if isinstance(command.command, str) else command.command
        ran = await in_thread(
            self.runner.run,
            ["sh", "-c", *words] if command.shell else words,
            cwd=command.cwd,
            env=command.env,
            timeout=command.timeout,
            merge_output=command.merge_output_streams,
        )
        out, err = self._checked(ran, command.command, check=command.check, context=command.error_msg)
        return rex.CommandResponse(stdout=out, stderr=err, exit_code=ran.exit_code)

    async def read_file(self, request: rex.ReadFileRequest) -> rex.ReadFileResponse:
        data = await in_thread(self.runner.files.read, request.path)
        return rex.ReadFileResponse(content=data.decode(request.encoding or "utf-8", request.errors or "strict"))

    async def write_file(self, request: rex.WriteFileRequest) -> rex.WriteFileResponse:
        await in_thread(self.runner.files.write, request.path, request.content)
        return rex.WriteFileResponse()

    async def upload(self, request: rex.UploadRequest) -> rex.UploadResponse:
        await in_thread(self.runner.files.upload, request.source_path, request.target_path)
        return rex.UploadResponse()

    async def close(self) -> rex.CloseResponse:
        for name in list(self._sessions):
            await self.close_session(rex.CloseBashSessionRequest(session=name))
        return rex.CloseResponse()


class IntentcageDeployment(AbstractDeployment):
    """`IntentcageDeployment(image="task:1", workdir="/testbed")`, with the keywords of every adapter."""

    def __init__(self, workspace: StrPath = ".", **setup: Unpack[Setup]) -> None:
        self.logger = logging.getLogger(__name__)
        self._hooks = CombinedDeploymentHook()
        self._new_runner = lambda: Runner(workspace, **setup)
        self._runtime: IntentcageRuntime | None = None

    def add_hook(self, hook: DeploymentHook) -> None:
        self._hooks.add_hook(hook)

    async def is_alive(self, *, timeout: float | None = None) -> rex.IsAliveResponse:
        return await self._runtime.is_alive() if self._runtime else rex.IsAliveResponse(is_alive=False)

    async def start(self, *_: Any, **__: Any) -> None:
        self._hooks.on_custom_step("Starting the sandbox")
        runtime = self._runtime = self._runtime or IntentcageRuntime(self._new_runner())  # type: ignore[no-untyped-call]
        await in_thread(lambda: runtime.runner.box)

    async def stop(self, *_: Any, **__: Any) -> None:
        runtime, self._runtime = self._runtime, None
        if runtime:
            await runtime.close()
            await in_thread(runtime.runner.close)

    @property
    def runtime(self) -> IntentcageRuntime:
        if not self._runtime:
            raise exceptions.DeploymentNotStartedError
        return self._runtime
