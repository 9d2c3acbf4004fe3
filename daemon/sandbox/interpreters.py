"""Interpreters: Jupyter kernels that last from cell to cell. inside/interpreter.py is their other end.

A kernel is one command, and a cell's leases are granted to it. When the cell ends they allow no more calls, but a file
that is still open stays open, until it is closed or its lease's time is up.
"""

import contextlib
import json
import math
import os
import signal
from collections.abc import Sequence

import msgspec
import trio

from intentcage.daemon.caller import Waiting
from intentcage.daemon.leases.asking import Asking
from intentcage.daemon.leases.lease import Lease
from intentcage.daemon.leases.leases import Leases
from intentcage.daemon.life import Life
from intentcage.daemon.log.log import SandboxLog
from intentcage.daemon.sandbox import declaring
from intentcage.daemon.sandbox.backend import Backend
from intentcage.daemon.sandbox.command import Command, shortened
from intentcage.daemon.sandbox.commands import Commands
from intentcage.daemon.sandbox.spawner import Spawner
from intentcage.daemon.threads import in_own_thread
from intentcage.protocol import messages as m
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.log import records
from intentcage.protocol.redaction import redacted_words
from intentcage.protocol.words import printable

MOST_INTERPRETERS = 16
PATIENCE_SECONDS = 5.0  # between an interrupt for a timeout and the kill
_LONGEST_ANSWER = 128 << 20
_LOGGED_CODE = 1 << 16
_GONE = "the interpreter has ended, and its variables are lost. The next cell starts a new one"


class _Answer(msgspec.Struct, frozen=True):
    text: str = ""
    results: list[dict[str, str]] = []
    error: m.CellError | None = None
    truncated: bool = False


class _Kernel:
    def __init__(self, command: Command, ends: Sequence[int]) -> None:
        self.command = command
        self._input, self._output = (trio.lowlevel.FdStream(os.dup(fd)) for fd in ends)
        self.retired: set[str] = set()
        self.is_busy = False
        self.said = bytearray()

    async def answer(self, code: str | None) -> _Answer | None:
        """None if it has ended, or has said something else."""
        self.said = said = bytearray()
        with contextlib.suppress(trio.BrokenResourceError, trio.ClosedResourceError, ValueError, msgspec.DecodeError):
            if code is not None:
                await self._input.send_all(json.dumps(code).encode() + b"\n")
            while len(said) < _LONGEST_ANSWER and (piece := await self._output.receive_some(1 << 20)):
                said += piece
                if said.endswith(b"}\n"):  # before its first answer, Python may have warned of something
                    self.said = bytearray()
                    return msgspec.json.decode(said[said.rfind(b"\n", 0, -1) + 1 :], type=_Answer)
        return None

    def close(self) -> None:
        self._input.close()
        self._output.close()


class Interpreters:
    def __init__(
        self, life: Life, log: SandboxLog, backend: Backend, commands: Commands, leases: Leases, spawner: Spawner
    ) -> None:
        self._life = life
        self._log = log
        self._backend = backend
        self._commands = commands
        self._leases = leases
        self._spawner = spawner
        self._kernels: dict[str, _Kernel] = {}
        self._turns: dict[str, trio.StrictFIFOLock] = {}

    async def _start(self, name: str) -> _Kernel:
        if (isolation := self._backend.description.system.isolation) is not m.Isolation.NAMESPACE:
            raise IntentcageError(f"interpreter cannot be used with the isolation {isolation}")
        request = m.Spawn(self._life.id, ["python3", m.INTERPRETER], merge_output=True)
        with contextlib.ExitStack() as outer:
            spawned, ends = await self._spawner.spawn(request, [], outer, contextlib.nullcontext)
            kernel = self._kernels[name] = _Kernel(self._commands.get(spawned.command), ends)
        kernel.command.is_kernel = kernel.command.collected = True
        if await kernel.answer(None) is None:
            await self.end(name)
            cause = kernel.said[-1000:].decode(errors="replace").strip().rpartition("\n")[2]
            raise IntentcageError(f"cannot start the interpreter: {printable(kernel.command.killed or cause)}")
        return kernel

    async def end(self, name: str) -> None:
        if kernel := self._kernels.pop(name, None):
            kernel.close()
            await self._commands.kill(kernel.command, None)
            await kernel.command.finished.wait()

    def close(self) -> None:
        for kernel in self._kernels.values():
            kernel.close()

    async def interrupt(self, name: str) -> None:
        if (kernel := self._kernels.get(name)) and kernel.is_busy:
            await self._commands.signal(kernel.command, signal.SIGINT)

    async def _retire(self, kernel: _Kernel) -> None:
        """No lease of the kernel's allows another call afterwards, and the history's step is over."""
        command = kernel.command
        await self._spawner.offer(command, on_use=False)
        ending: list[Lease] = []
        for lease in [each for each in self._leases.granting() if each.command == command.id]:
            if not lease.rights.write or lease.rights.reach or not await lease.grant.is_held():
                ending.append(lease)
            elif lease.id not in kernel.retired:
                uses = await lease.grant.retire(None)
                if uses is None or uses != await lease.grant.retire(uses):  # a thread goes on using it
                    ending += [] if self._spawner.is_standing(lease) else [lease]
                else:
                    kernel.retired.add(lease.id)
        await self._leases.end_each(dict.fromkeys(ending), m.Cause.COMMAND_ENDED)
        kernel.retired &= self._leases.live.keys()
        command.used.clear()

    async def _execute(self, name: str, kernel: _Kernel, request: m.RunCell, waiting: Waiting) -> _Answer | None:
        """A cell whose client has gone is interrupted, as one that has run out of time."""
        done = trio.Event()

        async def stop_when_due() -> None:
            with waiting(), trio.move_on_after(request.timeout or math.inf) as patience:
                await done.wait()
            kernel.command.timed_out = patience.cancelled_caught
            with trio.move_on_after(PATIENCE_SECONDS):
                while not done.is_set():  # a kernel ignores a signal that comes before the cell has begun
                    await self.interrupt(name)
                    with trio.move_on_after(1):
                        await done.wait()
            if not done.is_set():
                await self._commands.kill(kernel.command, "its cell did not end when it was interrupted")

        async def stop_at_its_end() -> None:
            await kernel.command.exited.wait()
            kernel.close()

        async with trio.open_nursery() as nursery:
            kernel.is_busy = True
            nursery.start_soon(stop_when_due)
            nursery.start_soon(stop_at_its_end)
            answer = await kernel.answer(request.code)
            kernel.is_busy = False
            done.set()
            nursery.cancel_scope.cancel()
        return answer

    async def _run(self, request: m.RunCell, fds: Sequence[int], waiting: Waiting) -> m.Cell:
        name, notes = request.interpreter, []
        if (kernel := self._kernels.get(name)) and kernel.command.exited.is_set():
            await self.end(name)
            notes.append("the interpreter had ended, so this cell ran in a new one, without the earlier variables")
        kernel = self._kernels.get(name) or await self._start(name)
        command, id, given = kernel.command, self._spawner.next_id(), iter(fds)
        argv = await in_own_thread(lambda: redacted_words(["cell", request.code[:_LOGGED_CODE]], request.secrets or []))
        await self._retire(kernel)
        await command.processes.begin_step(id, shortened(argv), sorted(kernel.retired))
        await self._backend.flush(command.id)
        command.begin_cell(shortened(argv), f"{self._life.id}/{id}")
        answer = None
        try:
            for intent in request.intents or ():
                asking = Asking.of(intent, given, command.id, trace=request.trace)
                await declaring.declare(self._life, self._commands, self._leases, asking, waiting)
            await self._spawner.offer(command, on_use=bool(request.infer))
            logged = list(map(records.text, argv))
            place = records.text(self._backend.places.workspace)
            self._log.write(records.CommandStarted(id, command.processes.pid, logged, place, request.trace))
            answer = await self._execute(name, kernel, request, waiting)
            if answer is None:
                await self.end(name)
        finally:
            if not command.exited.is_set():
                await self._retire(kernel)
        if answer is None:
            answer = _Answer(error=m.CellError("InterpreterEnded", "; ".join([*command.limits, _GONE]), ""))
        else:
            await self._backend.flush(command.id)
            found = await command.processes.end_step(sorted(kernel.retired))
            await self._spawner.take_changes(command, found, on_use=bool(request.infer))
        outcome = command.end_cell(failed=answer.error is not None, notes=notes)
        self._spawner.log_end(id, command, outcome)
        command.timed_out = False
        return m.Cell(answer.text, answer.results, answer.error, answer.truncated, outcome)

    async def run(self, request: m.RunCell, fds: Sequence[int], waiting: Waiting) -> m.Cell:
        name = request.interpreter
        self._turns = {key: turn for key, turn in self._turns.items() if key in self._kernels or turn.locked()}
        if name not in self._turns and len(self._turns) >= MOST_INTERPRETERS:
            raise IntentcageError(f"a sandbox has at most {MOST_INTERPRETERS} interpreters. Close one first.")
        turn = self._turns.setdefault(name, trio.StrictFIFOLock())
        with waiting():
            await turn.acquire()
        if turn.statistics().owner is not trio.lowlevel.current_task():
            raise IntentcageError("the client has hung up")
        try:
            return await self._run(request, fds, waiting)
        finally:
            turn.release()
