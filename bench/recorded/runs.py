"""Reads mini-swe-agent's recorded runs, and finds the commit at which each began."""

import json
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

_ACTION = re.compile(r"```bash\s*\n(.*?)\n```", re.DOTALL)
_STATUS = re.compile(r"<returncode>(-?\d+)</returncode>")
_KILLED = re.compile(r"The last command <command>.*?</command> timed out", re.DOTALL)
_OLD_BLOB = re.compile(r"(?m)^diff --git a/(\S+) .*\n(?:.* mode .*\n)*index (?!0+\.)(\w+)\.\.")


class Command(NamedTuple):
    text: str
    recorded: int | None  # its status, if the recording has one


class Run(NamedTuple):
    name: str
    checkout: Path
    commit: str
    commands: list[Command]
    env: dict[str, str]
    timeout: float


def _commands(messages):
    """The agent ran a reply only if it held exactly one block. What it killed after a time has no result to compare."""
    for message, after in zip(messages, [*messages[1:], {"content": ""}], strict=True):
        if message["role"] == "assistant" and len(blocks := _ACTION.findall(message["content"] or "")) == 1:
            status = _STATUS.match(after["content"])
            if not _KILLED.match(after["content"]):
                yield Command(blocks[0].strip(), int(status[1]) if status else None)


def _start(checkout, submission):
    """A recording names no commit, but its last diff names the blobs that it changed. The newest that has them."""

    def git(*words, **keywords):
        return subprocess.check_output(["git", "-C", checkout, *words], text=True, **keywords).splitlines()

    commits, known = git("rev-list", "HEAD"), False
    for path, blob in _OLD_BLOB.findall(submission):
        found = git("cat-file", "--batch-check", input="".join(f"{commit}:{path}\n" for commit in commits))
        # A file that the recording's image had changed already is in no commit.
        if having := [commit for commit, line in zip(commits, found, strict=True) if line.startswith(blob)]:
            commits, known = having, True
    return commits[0] if known else None


def recordings(folder, prefix):
    """The files of the runs whose names begin so, by their numbers."""
    paths = (path for path in folder.rglob("*.traj.json") if path.name.startswith(prefix))
    return sorted(paths, key=lambda path: [int(number) for number in re.findall(r"\d+", path.name)])


def read(path, checkout):
    """None if the checkout has no commit at which the run can have begun."""
    recording = json.loads(path.read_bytes())
    if not (commit := _start(checkout, recording["info"]["submission"] or "")):
        return None
    setup = recording["info"]["config"]["environment"]
    commands = list(_commands(recording["messages"]))
    return Run(path.name.removesuffix(".traj.json"), checkout, commit, commands, setup["env"], setup["timeout"])
