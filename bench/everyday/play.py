"""Runs a project's cases with no sandbox and in each mode, every time from the same state."""

import contextlib
import enum
import http.client
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request

import msgspec

from bench.everyday import compare
from bench.everyday.cases import Case, Project
from bench.everyday.machine import DATES, BrokenCase

_INTENTCAGE = [sys.executable, "-P", "-m", "intentcage.cli"]
_HINT = re.compile(r"intentcage: denied .*To ask: ((?: ?-i (?:'[^']*'|\"'\"|[\w=/-])+)+)")
_COMMAND_SECONDS = 120
_SERVER_SECONDS = 15


class Mode(enum.StrEnum):
    INTENT = "intent"
    INFER = "infer"
    CONTROL = "control"  # a second run with no sandbox


class Hint(msgspec.Struct, frozen=True):
    command: int  # which of the case's commands printed it
    options: str


class Attempt(msgspec.Struct, frozen=True):
    facts: dict[str, str]
    statuses: list[int | None]  # None for a server that ran until it was stopped
    hint: Hint | None
    transcript: str


class Verdict(msgspec.Struct, frozen=True):
    differences: list[str]
    silent: bool  # a wrong result, though every status was 0
    hint: Hint | None
    mended: bool
    transcript: str

    @property
    def passed(self):
        return not self.differences


class Result(msgspec.Struct, frozen=True):
    name: str
    project: Project
    case: Case
    transcript: str  # of the run with no sandbox
    verdicts: dict[Mode, Verdict]


def named(project):
    return {f"{project.name}/{number:02}": case for number, case in enumerate(project.cases, 1)}


def _argv(text):
    """A plain command is given as its words, and anything else to a shell, as a person would do."""
    unquoted = re.sub(r"""'[^']*'|"[^"$`\\]*\"""", "", text)
    if re.search(r"""[|&;<>()$`*?{\\"\n]| ~|^\w+=""", unquoted):
        return ["bash", "-c", text]
    return shlex.split(text)


def _fetch(url, server):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + _SERVER_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError, http.client.HTTPException), opener.open(url, timeout=5) as reply:
            return reply.read().decode(errors="replace")
        time.sleep(0.1)
    return "no answer"


def _stop(process):
    """Ctrl-C, and then harder. The process leads a group of its own."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, number)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(5)


def _run(argv, folder, env, url):
    """Returns the status, the two outputs and the page."""
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
        # Through a shell, so that a missing program is a status like any other.
        process = subprocess.Popen(
            ["bash", "-c", 'exec "$@"', "bash", *argv], cwd=folder, env=env, start_new_session=True, **streams
        )
        page = ""
        try:
            if url:
                page = _fetch(url, process)
                status = process.poll()
            else:
                status = process.wait(_COMMAND_SECONDS)
        except subprocess.TimeoutExpired:
            status = 124
        finally:
            if process.poll() is None:
                _stop(process)
        out.seek(0)
        err.seek(0)
        return status, out.read().decode(errors="replace"), err.read().decode(errors="replace"), page


def _attempt(machine, case, mode, added=None):
    facts, statuses, hint, transcript = {}, [], None, ""
    for number, command in enumerate(case.commands):
        options = ["--infer", "--show-inferred"]
        if mode == Mode.INTENT:
            options = [word for intent in command.intents for word in ("-i", intent)]
        if added and added.command == number:
            options += shlex.split(added.options)
        if mode == Mode.CONTROL:
            argv, env, shown = _argv(command.text), machine.environment | DATES, command.text
        else:
            dates = [word for name, value in DATES.items() for word in ("--env", f"{name}={value}")]
            argv, env = [*_INTENTCAGE, "run", *dates, *options, "--", *_argv(command.text)], machine.environment
            shown = shlex.join(["intentcage", "run", *options, "--", *_argv(command.text)])
        started = time.monotonic()
        status, out, err, page = _run(argv, machine.workspace, env, command.page)
        transcript += f"$ {shown}\n{out}{err}[status {status}, {time.monotonic() - started:.1f} s]\n"
        statuses.append(status)
        suffix = f" of command {number + 1}" if len(case.commands) > 1 else ""
        facts[f"the status{suffix}"] = "still serving" if status is None else str(status)
        if command.stdout:
            facts[f"the output{suffix}"] = out
        if command.page:
            facts[f"the page{suffix}"] = page
        if not hint and (asked := _HINT.search(err)):
            hint = Hint(number, asked[1])
    return Attempt(facts | compare.facts(machine.code, machine.remotes), statuses, hint, transcript)


def _checked(machine, case, attempt):
    if not case.check:
        return attempt
    done = machine.host(case.check, check=False)
    facts = {**attempt.facts, "the check on the host": f"status {done.returncode}\n{done.stdout}"}
    transcript = f"{attempt.transcript}host$ {case.check}\n{done.stdout}{done.stderr}[status {done.returncode}]\n"
    return msgspec.structs.replace(attempt, facts=facts, transcript=transcript)


def _require_success(name, case, attempt):
    expected = [None if command.page else command.status for command in case.commands]
    check = attempt.facts.get("the check on the host", "status 0\n")
    if attempt.statuses != expected or "no answer" in attempt.facts.values() or not check.startswith("status 0\n"):
        raise BrokenCase(f"{name} fails with no sandbox:\n{attempt.transcript}")


def _judge(machine, case, mode, bare, hints):
    def again(added=None):
        machine.restore("before")
        return _checked(machine, case, _attempt(machine, case, mode, added))

    attempt = again()
    differences = compare.differences(bare.facts, attempt.facts)
    if not differences:
        return Verdict([], False, None, False, attempt.transcript)
    mended, transcript = False, attempt.transcript
    if hints and attempt.hint:
        second = again(attempt.hint)
        left = compare.differences(bare.facts, second.facts)
        mended = not left
        transcript += f"With the hint:\n{second.transcript}" + "".join(f"still differs: {line}\n" for line in left[:5])
    return Verdict(differences, set(attempt.statuses) == {0}, attempt.hint, mended, transcript)


def play(machine, project, chosen, modes, hints):
    """Yields a result for each chosen name. The cases before it run with no sandbox, to make its starting state."""
    machine.start(project)
    for name, case in named(project).items():
        if name > max(chosen):
            return
        if case.before:
            machine.host(case.before)
        if name not in chosen:
            _attempt(machine, case, Mode.CONTROL)
            continue
        machine.save("before")
        bare = _attempt(machine, case, Mode.CONTROL)
        machine.save("after")
        bare = _checked(machine, case, bare)
        _require_success(name, case, bare)
        verdicts = {mode: _judge(machine, case, mode, bare, hints) for mode in modes}
        yield Result(name, project, case, bare.transcript, verdicts)
        machine.restore("after")
