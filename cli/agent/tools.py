"""Runs an agent's commands in the tools' sandbox, each with leases of its own."""

import contextlib
import functools
import io
import json
import os
import queue
import re
import select
import threading
from collections.abc import Callable, Iterator

import msgspec
from msgspec.structs import replace

from intentcage.adapters import wording
from intentcage.adapters.infer import optional
from intentcage.adapters.intents import asked_in
from intentcage.adapters.runner import Runner
from intentcage.cli.agent.kit import OWN_INTENT
from intentcage.cli.agent.programs import Program, Script
from intentcage.client import Command, Denial, Intent, IntentcageError
from intentcage.client.options import CommandOptions
from intentcage.client.streams import CHUNK, read_some
from intentcage.client.values import InferredIntents
from intentcage.inside import shell
from intentcage.inside.shell import Line

# All that a command gets of the agent's environment.
_PASSED_ON = re.compile(
    r"TERM|COLORTERM|NO_COLOR|FORCE_COLOR|COLUMNS|LINES|LANG|LC_\w+|CI|CLAUDECODE|CODEX_CI|AI_AGENT"
    r"|(?:GIT_|GH_)?PAGER|GIT_EDITOR"
)
_LOGIN = re.compile(r"-[lic]+|--login|--noprofile|--norc")
_MOST_LATE = 1 << 21
_MOST_UNFORESEEN = 10_000


class ShellRequest(msgspec.Struct, frozen=True):
    words: list[str]
    cwd: str
    env: dict[str, str]
    merged: bool
    size: tuple[int, int] | None = None


def _script_in(words: list[str]) -> str | None:
    """For `-c SCRIPT` in its usual spellings. A login's profile would only reset the PATH."""
    flags = words[:-1]
    return words[-1] if all(map(_LOGIN.fullmatch, flags)) and any(re.fullmatch("-.?.?c.?", x) for x in flags) else None


class ToolCommands:
    def __init__(
        self, runner: Runner, program: Program, given: list[Intent], before: Callable[[], None], *, attended: bool
    ) -> None:
        self._attended = attended
        self._runner = runner
        self._program = program
        self._given = given
        self._before = before
        self._shell = runner.box.shell()
        self.unforeseen: dict[str, None] = {}

    def _start(self, request: ShellRequest, script: Script | None) -> Command:
        runner = self._runner
        env = {name: value for name, value in request.env.items() if _PASSED_ON.fullmatch(name)} | runner.env
        options = CommandOptions(cwd=request.cwd, env=env, merge_output=request.merged, secrets=runner.secrets.values)
        options["terminal"] = request.size or False
        argv = ["bash", *request.words]
        text = script and script.text
        self._before()
        choose = functools.partial(runner.chooser.for_command, workspace=runner.box.workspace, cwd=request.cwd)
        asked = [Intent.parse(each.strip()) for each in asked_in(text or "")]
        unasked = text and re.sub(r"#\s*intent:", "#", text, count=len(asked)) if asked else text
        inferred = choose(unasked or argv)
        intents = InferredIntents.like(inferred, [*self._given, *choose(argv, declared=asked), *inferred])

        def attempt(kept: list[Intent]) -> Command:
            told: CommandOptions = {**options, "intents": kept}
            return self._shell.spawn(text, **told) if text else runner.box.spawn(argv, **told)

        return optional.start(attempt, intents)

    def _worded(self, denial: Denial) -> Denial:
        """To ask for what lies outside the mandate is of use only where somebody can answer."""
        is_own = denial.intent and denial.intent.name == OWN_INTENT
        return replace(
            denial, intent=None if is_own else denial.intent, needs_user=denial.needs_user and not self._attended
        )

    def serve(
        self, request: ShellRequest, line: Line, pieces: Iterator[tuple[int, bytes]]
    ) -> tuple[int, dict[str, str]]:
        """Returns the exit status, and the files that the agent expects its shell to have written."""
        secrets = self._runner.secrets
        wrapped = _script_in(request.words)
        script = None if wrapped is None else self._program.unwrapped(wrapped)
        if script and not script.text:
            return int(script.text is None), {}
        try:
            command = self._start(request, script)
        except IntentcageError as problem:
            line.send(shell.ERRORS, f"{wording.not_run(problem, secrets).notes}\n".encode())
            return wording.NOT_RUN, {}
        if script and not script.has_input:
            command.stdin.close()
        over = threading.Event()
        threading.Thread(target=_heed, args=(command, line, pieces, over), daemon=True).start()
        with open(os.eventfd(0), "r+b", 0) as ended:
            (copying := threading.Thread(target=_copy, args=(command, line, ended.fileno()), daemon=True)).start()
            try:
                result = command.wait()
            finally:
                over.set()
                os.eventfd_write(ended.fileno(), 1)
                copying.join()
        if len(self.unforeseen) < _MOST_UNFORESEEN:
            self.unforeseen |= dict.fromkeys(result.unforeseen)
        advise = wording.not_possible if self._program.read_only else wording.by_comment
        lacks = [replace(each, needs_user=each.needs_user and not self._attended) for each in result.lacks]
        notes = self._runner.notes(
            replace(result, denials=list(map(self._worded, result.denials)), lacks=lacks), advise
        )
        if result.still_running and not result.background:
            notes += "\nintentcage: what it left running has lost its rights. Run a server in the foreground of a task."
        if notes:
            line.send(shell.ERRORS, f"{notes.strip()}\n".replace("\n", "\r\n" if request.size else "\n").encode())
        folder = result.cwd if result.cwd and result.exit_code == 0 else request.cwd
        return result.exit_code, {script.cwd_file: f"{folder}\n"} if script and script.cwd_file else {}


def _feed(command: Command, line: Line, waiting: queue.Queue[bytes]) -> None:
    with command.stdin:
        while data := waiting.get():
            with contextlib.suppress(OSError, ValueError):  # it reads no more, and so is sent no more
                while data:
                    data = data[command.stdin.write(data) :]
                line.send(shell.TAKEN, b"")


def _heed(command: Command, line: Line, pieces: Iterator[tuple[int, bytes]], over: threading.Event) -> None:
    """If the agent's end goes before the command's, the command goes too."""
    waiting = queue.Queue[bytes]()
    threading.Thread(target=_feed, args=(command, line, waiting), daemon=True).start()
    for kind, data in pieces:
        with contextlib.suppress(ValueError, TypeError, OSError, IntentcageError):
            if kind == shell.SIGNAL:
                command.send_signal(json.loads(data))
            elif kind == shell.SIZE:
                command.resize(*json.loads(data))
            elif waiting.qsize() <= shell.AHEAD:
                waiting.put(data)
    if not over.is_set():
        with contextlib.suppress(IntentcageError):
            command.kill()
    waiting.put(b"")


def _copy(command: Command, line: Line, ended: int) -> None:
    """Once the command has ended, only what is there already. What a background process writes later is dropped."""
    sources = {1: command.stdout, 2: command.stderr}
    kinds = {}
    for kind, source in sources.items():
        with contextlib.suppress(OSError):  # it is merged with the other
            kinds[source.fileno()] = kind
    late = 0
    events = select.poll()
    for fd in (ended, *kinds):
        events.register(fd, select.POLLIN)
    while kinds and late < _MOST_LATE and (ready := dict(events.poll())).keys() != {ended}:
        for fd in ready.keys() & kinds:
            if data := read_some(fd):
                late += len(data) if ended in ready else 0
                with contextlib.suppress(OSError):
                    line.send(kinds[fd], data)
            else:
                events.unregister(fd)
                sources[kinds.pop(fd)].close()
    for kind in kinds.values():
        threading.Thread(target=_drop, args=[sources[kind]], daemon=True).start()


def _drop(source: io.BufferedReader) -> None:
    with source:
        while source.read1(CHUNK):
            pass
