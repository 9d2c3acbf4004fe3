"""intentcage stages, diff, apply and discard: what `run --stage` has kept from the host."""

import argparse
import datetime
import json
import os
import stat
import sys

import msgspec

from intentcage.cli.say import say
from intentcage.client import ApplyRefused, Client, Stage
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.stage import Change, StageState
from intentcage.protocol.words import printable

_EXAMPLES = {
    "stages": """examples:
  intentcage stages
  intentcage stages --json
""",
    "diff": """examples:
  intentcage diff                       all that is staged for this workspace
  intentcage diff --names src           one line for each change in src
  intentcage diff --raw > work.patch    for git apply
""",
    "apply": """examples:
  intentcage apply                      everything
  intentcage apply src README.md        the rest stays staged
  intentcage apply --force notes.txt    although it has changed on the host

The exit status is 1 if a change was refused. It stays staged.
""",
    "discard": """examples:
  intentcage discard
  intentcage discard --stage second-try
""",
}
_COLOURS = {"diff ": 1, "--- ": 1, "+++ ": 1, "+": 32, "-": 31, "@": 36, "#": 33}
_MOST_REFUSALS = 50


def add_arguments(name: str, parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EXAMPLES[name]
    parser.add_argument("--embedded", action="store_true", help="use no running daemon, as `run --rules` does")
    if name == "stages":
        parser.add_argument("--json", action="store_true", help="one JSON object for each stage")
        return
    parser.add_argument("--stage", metavar="NAME", help="the stage (default: the workspace's)")
    parser.add_argument("--workspace", default=".", metavar="DIR", help="default: this folder, or one above it")
    if name == "diff":
        form = parser.add_mutually_exclusive_group()
        form.add_argument("--names", action="store_true", help="only list the changed paths")
        form.add_argument("--raw", action="store_true", help="leave control characters in the files' text as they are")
    if name == "apply":
        parser.add_argument("--force", action="store_true", help="overwrite what has changed on the host meanwhile")
    if name != "discard":
        parser.add_argument("paths", nargs="*", metavar="PATH", help="only these files and folders")


def _count(changes: int) -> str:
    return f"{changes} change{'' if changes == 1 else 's'}"


def _list(stages: list[StageState], as_json: bool) -> None:
    if as_json:
        sys.stdout.writelines(json.dumps(msgspec.to_builtins(state)) + "\n" for state in stages)
        return
    if not stages:
        say("nothing is staged")
        return
    width = max(len(state.name) for state in stages) + 3
    print(f"{'STAGE':{width + 2}}CHANGES  IN USE  SINCE             WORKSPACE")
    for state in stages:
        since = f"{datetime.datetime.fromtimestamp(state.created):%Y-%m-%d %H:%M}" if state.created else "?"
        changes = "?" if state.problem else state.changes
        used = "yes" if state.in_use else "no"
        print(f"{state.name:{width + 2}}{changes:<9}{used:8}{since:18}{printable(state.workspace)}")
    for state in stages:
        if state.problem:
            say(state.problem)


def _line(change: Change) -> str:
    file = change.staged or change.host
    name = printable(change.path) + ("/" if file and stat.S_ISDIR(file.mode) else "")
    return f"{change.kind:9}{name}" + (f"  (conflict: {change.conflict})" if change.conflict else "")


def _coloured(line: str) -> str:
    colour = next((colour for start, colour in _COLOURS.items() if line.startswith(start)), None)
    return f"\x1b[{colour}m{line}\x1b[0m" if colour else line


def write_diff(text: str, *, colour: bool) -> None:
    if colour and sys.stdout.isatty() and not os.environ.get("NO_COLOR"):
        text = "\n".join(map(_coloured, text.split("\n")))
    sys.stdout.buffer.write(os.fsencode(text))


def _diff(stage: Stage, paths: list[str] | None, arguments: argparse.Namespace) -> None:
    if arguments.names:
        text = "".join(_line(change) + "\n" for change in stage.changes(paths))
    else:
        text = stage.diff(paths, raw=arguments.raw)
    write_diff(text, colour=not arguments.names and not arguments.raw)
    if not text:
        _say_nothing_staged(stage, paths)


def _say_nothing_staged(stage: Stage, paths: list[str] | None) -> None:
    say("nothing is staged there" if paths else f"nothing is staged for {stage.workspace}")


def _apply(stage: Stage, paths: list[str] | None, force: bool) -> int:
    try:
        applied = stage.apply(paths, force=force)
    except ApplyRefused as problem:
        for refused in problem.refused[:_MOST_REFUSALS]:
            say(f"did not apply {refused.path}: {refused.reason}")
        conflicts = any(refused.conflict for refused in problem.refused)
        advice = " --force overwrites what has changed on the host." if conflicts else ""
        say(f"applied {_count(len(problem.applied))} and refused {len(problem.refused)}.{advice}")
        return 1
    if applied:
        say(f"applied {_count(len(applied))} to {stage.workspace}")
    else:
        _say_nothing_staged(stage, paths)
    return 0


def _folder_within(stage: Stage) -> str:
    """This folder, if it lies in the workspace."""
    here = os.path.realpath("/proc/self/cwd")
    return here if (here + "/").startswith(stage.workspace + "/") else ""


def _paths(stage: Stage, given: list[str]) -> list[str] | None:
    """They start at this folder or, if that lies outside the workspace, at the workspace."""
    start = _folder_within(stage)
    return [path and os.path.join(start, path) for path in given] or None


def run(arguments: argparse.Namespace) -> int:
    with Client.embedded() if arguments.embedded else Client.found() as cage:
        if arguments.subcommand == "stages":
            _list(cage.stages(), arguments.json)
            return 0
        stage = cage.stage(arguments.stage, workspace=arguments.workspace)
        if arguments.subcommand == "apply":
            return _apply(stage, _paths(stage, arguments.paths), arguments.force)
        if arguments.subcommand == "diff":
            _diff(stage, _paths(stage, arguments.paths), arguments)
        elif stage.discard():
            say(f"discarded the stage {stage.name}")
        else:
            _say_nothing_staged(stage, None)
    return 0


def summary(stage: Stage, *, named: bool, own_daemon: bool) -> str:
    """What `run --stage` says at its end. A plain user's own daemon keeps its stages apart from the machine's."""
    try:
        changes = len(stage.changes())
    except IntentcageError as problem:  # the command's exit status still counts
        return str(problem)
    if not changes:
        return "nothing is staged."
    flags = (f" --stage {stage.name}" if named or not _folder_within(stage) else "") + (
        " --embedded" if own_daemon and os.geteuid() != 0 else ""
    )
    return f"{_count(changes)} staged. Next: intentcage diff{flags}, then apply or discard."
