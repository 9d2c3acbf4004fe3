"""Plays one run on both sides, command by command, each on a copy of its own."""

import contextlib
import os
import select
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from bench.everyday import compare
from bench.everyday.machine import DATES
from bench.figures import timed
from bench.peers.contenders import bubblewrap
from bench.recorded.place import TESTBED, mounted
from bench.recorded.runs import Command
from intentcage.client import IntentcageError
from tests.support import SYSTEM_PATH

_GITCONFIG = "[user]\nname = Dana\nemail = dana@example.com\n"
_STEADY = {**DATES, "PYTHONHASHSEED": "0"}
TIMED_OUT = 124
_HISTORY = 50  # commits


class BrokenRun(Exception):
    """The run could not be set up."""


class Outcome(NamedTuple):
    status: int
    output: str
    seconds: float


class Played(NamedTuple):
    command: Command
    theirs: Outcome
    ours: Outcome
    denials: list[str]
    files: list[str]  # the differences that this command brought
    unsteady: list[str]  # the files among them that differ between two replays under bubblewrap too

    @property
    def differences(self):
        same = self.ours.status == self.theirs.status
        return self.files if same else [f"status {self.ours.status} instead of {self.theirs.status}", *self.files]


class Replay(NamedTuple):
    name: str
    played: list[Played]
    overhead: float  # the seconds to make the sandbox and to end it


class _Bubblewrapped:
    """A copy at /testbed, with a /tmp and a home that last for the run and lie on tmpfs, as a sandbox's do."""

    def __init__(self, stack, folder, run, environment):
        self.tree, self._timeout = folder / "tree", run.timeout
        private = stack.enter_context(mounted(folder / "private", "-t", "tmpfs", "private"))
        for name in ("tmp", "home"):
            (private / name).mkdir()
        (private / "home/.gitconfig").write_text(_GITCONFIG)
        # A virtualenv's Python lies in another folder.
        readable = {str(environment), str((environment / "bin/python").resolve().parents[1])} - {"/usr"}
        self._line = ["bwrap", "--bind", private / "tmp", "/tmp", "--bind", private / "home", "/home/user"]
        self._line += [*bubblewrap(sorted(readable)), "--uid", "1000", "--gid", "1000"]
        self._line += ["--bind", self.tree, TESTBED, "--chdir", TESTBED]
        self._env = {**os.environ, **run.env, **_STEADY, "HOME": "/home/user"}

    def run(self, text):
        with tempfile.TemporaryFile() as output:
            line, start = [*self._line, "bash", "-c", text], time.perf_counter()
            with subprocess.Popen(line, env=self._env, stdin=subprocess.DEVNULL, stdout=output, stderr=output) as child:
                ended = os.pidfd_open(child.pid)  # `wait` with a timeout polls, which would add to the time
                if not (in_time := select.select([ended], [], [], self._timeout)[0]):
                    child.kill()
                os.close(ended)
            seconds = time.perf_counter() - start
            output.seek(0)
            return Outcome(child.returncode if in_time else TIMED_OUT, output.read().decode(errors="replace"), seconds)


def _caged(box, run, text):
    options = {"env": {**run.env, **_STEADY}, "timeout": run.timeout, "merge_output": True}
    start = time.perf_counter()
    try:
        result = box.run(["bash", "-c", text], infer=True, **options)
    except IntentcageError as problem:
        return Outcome(125, str(problem), time.perf_counter() - start), [str(problem)]
    seconds = time.perf_counter() - start
    denials = [denial.hint for denial in result.denials if not denial.minor]
    return Outcome(result.exit_code, result.stdout.decode(errors="replace"), seconds), denials


def _check_out(run, side, prepare):
    side.tree.mkdir()
    for words in (
        ["init", "-qb", "main"],
        ["fetch", "-q", f"--depth={_HISTORY}", run.checkout, run.commit],
        ["reset", "-q", "--hard", run.commit],
    ):
        subprocess.run(["git", *words], cwd=side.tree, check=True)
    if prepare and (done := side.run(prepare)).status:
        raise BrokenRun(f"{run.name}: `{prepare}` failed:\n{done.output}")


def _copy(source, target):
    subprocess.run(["cp", "-a", source, target], check=True)
    # Each file has a new inode, which git's index would take for a change.
    subprocess.run(["git", "update-index", "-q", "--refresh"], cwd=target)


def _facts(tree):
    """Each entry of the index is a fact of its own, so that one unsteady file hides no other."""
    facts = compare.tree_facts(tree)
    entries = (line.partition("\t") for line in facts.pop(".git (index)", "").splitlines())
    return facts | {f"{path} (in the index)": entry for entry, _, path in entries}


def _differing(expected, found):
    names = (name for name in {**expected, **found} if expected.get(name) != found.get(name))
    return {name: (expected.get(name), found.get(name)) for name in names}


def _judge(news, again):
    """A file whose content differs between two replays under bubblewrap only has to be there."""
    unsteady = [name for name, pair in news.items() if None not in pair and again.get(name) not in (None, pair[0])]
    expected, found = (
        {name: pair[side] for name, pair in news.items() if pair[side] is not None and name not in unsteady}
        for side in (0, 1)
    )
    return compare.differences(expected, found), unsteady


def replay(cage, scratch, run, environment, prepare):
    # The client takes the toolchains from here.
    os.environ["PATH"] = f"{environment}/bin:{SYSTEM_PATH}"
    (Path.home() / ".gitconfig").write_text(_GITCONFIG)
    with contextlib.ExitStack() as stack:
        top = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=scratch)))
        start, theirs, control = (_Bubblewrapped(stack, top / name, run, environment) for name in "abc")
        _check_out(run, start, prepare)
        for tree in (theirs.tree, control.tree, top / "ours"):
            _copy(start.tree, tree)
        stack.enter_context(mounted(TESTBED, "--bind", top / "ours"))
        began = time.perf_counter()
        box = stack.enter_context(cage.sandbox(TESTBED))
        overhead = time.perf_counter() - began
        played, known, behind = [], {}, []
        for number, command in enumerate(run.commands):
            # The sides take turns to go first.
            first = theirs.run(command.text) if number % 2 else None
            ours, denials = _caged(box, run, command.text)
            outcome = first or theirs.run(command.text)
            differing = _differing(_facts(theirs.tree), _facts(TESTBED))
            news = {name: pair for name, pair in differing.items() if known.get(name) != pair}
            known, again = differing, {}
            behind.append(command.text)
            if news:
                while behind:
                    control.run(behind.pop(0))
                again = _facts(control.tree)
            played.append(Played(command, outcome, ours, denials, *_judge(news, again)))
        overhead += timed(box.close)
        # The next run has the same path, and starts with no cache too.
        cage.clear_cache(TESTBED)
        return Replay(run.name, played, overhead)
