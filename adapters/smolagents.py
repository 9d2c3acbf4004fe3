"""An executor for smolagents: `CodeAgent(..., executor=IntentcageExecutor("repo"))`."""

import contextlib
import json
import math
import os
import select
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self, Unpack

import msgspec

from intentcage.adapters import output, wording
from intentcage.adapters.extras import needing
from intentcage.adapters.intents import BadRequest
from intentcage.adapters.runner import Runner, Setup
from intentcage.client import Command, IntentcageError, IntentRefused, Result
from intentcage.client.embedded import StrPath
from intentcage.client.streams import CHUNK
from intentcage.client.values import InferredIntents
from intentcage.protocol.messages import Inference

with needing("smolagents"):
    from smolagents.local_python_executor import CodeOutput, InterpreterError, PythonExecutor

LONGEST_MESSAGE = 16 * 2**20
_PIPE = 1 << 20  # the most that an unprivileged program can make a pipe hold, pipe(7)


class _Reply(msgspec.Struct, frozen=True):
    """A call of a tool, or else the step's end. The model's code can forge one, so it decides nothing about rights."""

    tool: str | None = None
    arguments: list[Any] = []
    keywords: dict[str, Any] = {}
    value: str | None = None
    failed: bool = False


class _Lost(Exception):
    """The interpreter cannot be used again. The message says why."""


class _Interpreter:
    def __init__(self, command: Command) -> None:
        self.command = command
        self._orders, self._replies, self._printed = fds = [
            stream.fileno() for stream in (command.stdin, command.stdout, command.stderr)
        ]
        for fd in fds:
            os.set_blocking(fd, False)

    def ask(self, message: Mapping[str, object], printed: output.Output, deadline: float) -> _Reply:
        unsent = memoryview(json.dumps(message, default=str, skipkeys=True).encode() + b"\n")
        line = bytearray()
        events = select.poll()
        events.register(self._orders, select.POLLOUT)
        events.register(self._replies, select.POLLIN)
        events.register(self._printed, select.POLLIN)
        try:
            while not line.endswith(b"\n"):
                if (left := deadline - time.monotonic()) <= 0:
                    raise _Lost("the step ran out of time")
                for fd, _ in events.poll(min(left, 3600) * 1000):
                    if fd == self._orders:
                        if not (unsent := unsent[os.write(fd, unsent[:CHUNK]) :]):
                            events.unregister(fd)
                    elif not (data := os.read(fd, CHUNK)):
                        raise BrokenPipeError
                    elif fd == self._printed:
                        printed.feed(data)
                    else:
                        line += data
                if len(line) > LONGEST_MESSAGE:
                    raise _Lost(f"a value that leaves the sandbox has at most {LONGEST_MESSAGE} bytes")
            return msgspec.convert(json.loads(line), _Reply)
        except BrokenPipeError:
            raise _Lost("the interpreter has exited") from None
        except (ValueError, RecursionError, msgspec.ValidationError):
            raise _Lost("the interpreter's reply cannot be read") from None
        finally:
            with contextlib.suppress(BlockingIOError):
                printed.feed(os.read(self._printed, _PIPE))


class IntentcageExecutor(PythonExecutor):
    """One interpreter in the sandbox runs every step, and each step's leases end with it. Tools run outside."""

    def __init__(self, workspace: StrPath = ".", **setup: Unpack[Setup]) -> None:
        self.runner = Runner(workspace, **setup)
        self._interpreter: _Interpreter | None = None
        self._tools: dict[str, Callable[..., Any]] = {}
        self._variables: dict[str, Any] = {}
        self._variables_sent = False
        self._unforeseen: list[str] = []  # the notes on the last step

    def send_tools(self, tools: Mapping[str, Any]) -> None:
        self._tools = dict(tools)

    def send_variables(self, variables: dict[str, Any]) -> None:
        for name, value in variables.items():
            try:
                json.dumps(value)
            except (TypeError, ValueError):
                raise IntentcageError(f"the variable {name!r} cannot enter the sandbox: it is not JSON") from None
        self._variables = dict(variables)
        self._variables_sent = False

    def __call__(self, code_action: str) -> CodeOutput:
        runner = self.runner
        answers = list[Any]()
        self._unforeseen = []
        printed = output.Output(runner.limit, runner.secrets)
        try:
            reply = self._step(code_action, printed, answers)
        except (IntentRefused, BadRequest) as problem:
            raise InterpreterError(wording.not_run(problem, runner.secrets).notes) from None
        except _Lost as problem:
            self._stop()
            lost = wording.note(f"{problem}. The next step starts a new one, without your variables.", runner.secrets)
            raise InterpreterError(f"{output.mark(printed.finish())}\n{lost}") from None
        text = printed.finish()
        logs = (output.mark(text) + "\n" if text else "") + self._notes()
        if reply.failed:
            raise InterpreterError(logs)
        if answers:
            return CodeOutput(answers[-1], logs, is_final_answer=True)
        value = reply.value and output.mark(output.clean(reply.value, runner.limit // 2, runner.secrets), "value")
        return CodeOutput(value, logs, is_final_answer=False)

    def _step(self, code: str, printed: output.Output, answers: list[Any]) -> _Reply:
        runner = self.runner
        box = self.runner.box
        intents = runner.chooser.for_command(["python3", "-c", code], box.workspace)
        if self._interpreter is None:
            source = Path(__file__).with_name("python_worker.py").read_text()
            self._interpreter = _Interpreter(box.spawn(["python3", "-u", "-c", source], env=runner.env))
            self._variables_sent = False
        interpreter = self._interpreter
        with contextlib.ExitStack() as leases:
            for intent in intents:
                leases.enter_context(box.declare(intent, interpreter.command))
            if InferredIntents.inference_of(intents) is Inference.ON_USE:
                interpreter.command.lease_on_use(True)
            leases.callback(self._end_leases_on_use, interpreter.command)
            variables = {} if self._variables_sent else self._variables
            self._variables_sent = True
            deadline = time.monotonic() + (runner.timeout or math.inf)
            try:
                order = {"code": code, "tools": list(self._tools), "variables": variables}
                reply = interpreter.ask(order, printed, deadline)
                while reply.tool is not None:
                    began = time.monotonic()
                    returned = self._call_tool(reply.tool, reply, answers)
                    deadline += time.monotonic() - began
                    reply = interpreter.ask(returned, printed, deadline)
            except KeyboardInterrupt:
                self._stop()
                raise
            return reply

    def _end_leases_on_use(self, command: Command) -> None:
        with contextlib.suppress(IntentcageError):  # it has ended, and they with it
            changed = command.lease_on_use(False)
            selectors = [f"--lease {id}" for id in changed.leases[::-1]]
            lines = wording.unforeseen("an intent", changed.paths, selectors) if changed.paths else []
            self._unforeseen = [wording.note(line, self.runner.secrets) for line in (*lines, *changed.notes)]

    def _call_tool(self, name: str, call: _Reply, answers: list[Any]) -> dict[str, object]:
        try:
            value = self._tools[name](*call.arguments, **call.keywords)
        except Exception as problem:
            return {"error": f"{name} failed: {problem!r}"}
        if name == "final_answer":
            answers.append(value)
        return {"value": value}

    def _notes(self) -> str:
        """The step's denials, which its command has had since the step before, and its unforeseen changes."""
        assert self._interpreter
        denials = self._interpreter.command.take_denials()
        notes = self.runner.notes(Result(0, b"", b"", False, False, None, False, None, denials, 0, []))
        return "".join(line + "\n" for line in (notes, *self._unforeseen) if line)

    def _stop(self) -> None:
        if self._interpreter:
            command = self._interpreter.command
            self._interpreter = None
            with contextlib.suppress(IntentcageError):  # the sandbox may have ended
                command.kill()
                command.communicate()

    def cleanup(self) -> None:
        self._stop()
        self.runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cleanup()
