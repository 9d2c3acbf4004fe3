"""Runs an agent's commands in the tools' sandbox, each with leases of its own."""

import contextlib
import functools
import os
import re
import shlex
from collections.abc import Callable
from typing import Literal

import msgspec
from msgspec.structs import replace

from intentcage.adapters import wording
from intentcage.adapters.infer import optional
from intentcage.adapters.intents import asked_in
from intentcage.adapters.runner import Runner
from intentcage.cli.agent import carrying
from intentcage.cli.agent.programs.base import Program, Script
from intentcage.client import Command, Denial, Intent, IntentcageError
from intentcage.client.options import CommandOptions
from intentcage.client.values import InferredIntents
from intentcage.inside import shell
from intentcage.inside.shell import Line
from intentcage.protocol.messages import OWN_INTENT

# All that a command gets of the agent's environment.
_PASSED_ON = re.compile(
    r"TERM|COLORTERM|NO_COLOR|FORCE_COLOR|COLUMNS|LINES|LANG|LC_\w+|CI|CLAUDECODE|CODEX_CI|AI_AGENT"
    r"|(?:GIT_|GH_)?PAGER|GIT_EDITOR|GIT_(?:AUTHOR|COMMITTER)_\w+|(?:CLAUDE|GEMINI)_(?:PROJECT_DIR|PLUGIN_ROOT)|GEMINI_CLI|OPENCODE"
)
_LOGIN = re.compile(r"-[lic]+|--login|--noprofile|--norc")
_MOST_UNFORESEEN = 10_000


class ShellRequest(msgspec.Struct, frozen=True):
    shell: Literal["sh", "dash", "bash", "zsh", "git", "apart"]
    words: list[str]
    cwd: str
    env: dict[str, str]
    merged: bool
    size: tuple[int, int] | None = None

    @classmethod
    def read(cls, piece: bytes, prefix: str) -> "ShellRequest":
        """From a COMMAND. Claude Code puts `prefix`, the shell's other name, before each script."""
        name, cwd, merged, size, count, *rest = os.fsdecode(piece).split("\0")
        words, variables = rest[: int(count)], rest[int(count) :]
        with contextlib.suppress(ValueError, IndexError):
            if found := re.search(rf"(?:^|; )'?{re.escape(prefix)}'? (.*)", words[-1], re.DOTALL):
                (words[-1],) = shlex.split(found[1])
        fields = {"shell": name, "words": words, "cwd": cwd, "env": dict(each.split("=", 1) for each in variables)}
        return msgspec.convert(fields | {"merged": merged == "1", "size": [*map(int, size.split())] or None}, cls)


def _script_in(words: list[str]) -> str | None:
    """For `-c SCRIPT` in its usual spellings. A login's profile would only reset the PATH."""
    flags = words[:-1]
    return words[-1] if all(map(_LOGIN.fullmatch, flags)) and any(re.fullmatch("-.?.?c.?", x) for x in flags) else None


class ToolCommands:
    def __init__(
        self, runner: Runner, program: Program, given: list[Intent], after_each: Callable[[], None], *, attended: bool
    ) -> None:
        self._after_each = after_each
        self._attended = attended
        self._runner = runner
        self._program = program
        self._given = given
        self._shell = runner.box.shell()
        self.unforeseen: dict[str, None] = {}

    def _start(self, request: ShellRequest, script: Script | None) -> Command:
        runner = self._runner
        env = {name: value for name, value in request.env.items() if _PASSED_ON.fullmatch(name)} | runner.env
        options = CommandOptions(cwd=request.cwd, env=env, merge_output=request.merged, secrets=runner.secrets.values)
        options["terminal"] = request.size or False
        is_sh = request.shell in ("sh", "dash")  # hooks and other programs' own lines, which expect a fresh shell
        text = script and script.text
        argv = [
            "sh" if is_sh else "git" if request.shell == "git" else "bash",
            *(["-c", text] if text else request.words),
        ]
        choose = functools.partial(runner.chooser.for_command, workspace=runner.box.workspace, cwd=request.cwd)
        asked = [Intent.parse(each.strip()) for each in asked_in(text or "")]
        unasked = text and re.sub(r"#\s*intent:", "#", text, count=len(asked)) if asked else text
        inferred = choose(unasked or argv)
        intents = InferredIntents.like(inferred, [*self._given, *choose(argv, declared=asked), *inferred])

        def attempt(kept: list[Intent]) -> Command:
            told: CommandOptions = {**options, "intents": kept}
            return self._shell.spawn(text, **told) if text and not is_sh else runner.box.spawn(argv, **told)

        return optional.start(attempt, intents)

    def _worded(self, denial: Denial) -> Denial:
        """To ask for what lies outside the mandate is of use only where somebody can answer."""
        is_own = denial.intent and denial.intent.name == OWN_INTENT
        return replace(
            denial, intent=None if is_own else denial.intent, needs_user=denial.needs_user and not self._attended
        )

    def serve(self, request: ShellRequest, line: Line, pieces: carrying.Pieces) -> tuple[int, dict[str, str]]:
        """Returns the exit status, and the files that the agent expects its shell to have written."""
        secrets = self._runner.secrets
        wrapped = None if request.shell == "git" else _script_in(request.words)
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
        result = carrying.to_its_end(command, line, pieces)
        self._after_each()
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
        files = {script.cwd_file: f"{folder}\n", script.empty_file: ""} if script else {}
        return result.exit_code, {path: text for path, text in files.items() if path}
