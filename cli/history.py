"""intentcage changes, undo and redo: what leases did to the host's files, and the way back."""

import argparse
import collections
import datetime
import itertools
import json
import os
import shlex
import stat
import sys
from collections.abc import Iterator

import msgspec

from intentcage.cli.log.moments import moment
from intentcage.cli.say import say
from intentcage.cli.stage import write_diff
from intentcage.client import Client
from intentcage.client.history import Selection
from intentcage.protocol import outputs
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.history import KeptChange, Step, Undone
from intentcage.protocol.log.words import counted
from intentcage.protocol.words import printable

_EXAMPLES = {
    "changes": """examples:
  intentcage changes                    what the last command did to this workspace
  intentcage changes --since 1h src     every command of the last hour, in src
  intentcage changes --diff
""",
    "undo": """examples:
  intentcage undo                       the last command. Once more, the one before it
  intentcage undo --dry-run             say what would happen
  intentcage undo notes.txt src         only these
  intentcage undo --since 20m           all of the last 20 minutes
  intentcage undo --command 3f9a/c2     as `intentcage changes` names it

The exit status is 1 if a file was left alone, or if the history no longer has a chosen command.
""",
    "redo": """examples:
  intentcage redo                       the last undo. Once more, the one before it

The exit status is 1 if a file was left alone.
""",
}
_MOST_NAMED = 50
_MOST_ALIKE = 10
_SELECTORS = "sandbox", "command", "lease", "session", "since"


def _add_selectors(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("selectors", "With none, the last command that changed the workspace is meant.")
    group.add_argument("--lease", metavar="ID", help="such as l1, the last of that id, or SANDBOX/l1")
    group.add_argument("--command", metavar="ID", help="such as c1, the last of that id, or SANDBOX/c1")
    group.add_argument("--sandbox", help="a name, an id, or its first 4 or more digits")
    group.add_argument("--session", metavar="NAME", help="all sandboxes of that session")
    group.add_argument("--since", metavar="WHEN", help="10m (ago), yesterday, 14:30 (today), or 2026-01-31T14:30")
    parser.add_argument("paths", nargs="*", metavar="PATH", help="only these files and folders")


def add_arguments(name: str, parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EXAMPLES[name]
    if name != "redo":
        _add_selectors(parser)
    parser.add_argument("--workspace", default=".", metavar="DIR", help="default: this folder, or one above it")
    parser.add_argument("--machine", metavar="SANDBOX", help="in its place: the workspace of this machine")
    parser.add_argument("--embedded", action="store_true", help="use no running daemon, as `run --rules` does")
    parser.add_argument("--rules", metavar="FILE", help="embed a daemon with these rules, for their [history]")
    if name == "changes":
        form = parser.add_mutually_exclusive_group()
        form.add_argument("--diff", action="store_true", help="show the changed lines")
        form.add_argument("--json", action="store_true", help="one JSON object for each change")
    else:
        parser.add_argument("--force", action="store_true", help="overwrite what was changed later")
        parser.add_argument("--dry-run", action="store_true", help="say what would happen, and change nothing")


def _heading(step: Step) -> str:
    when = f"{datetime.datetime.fromtimestamp(step.time):%Y-%m-%d %H:%M:%S}"
    under = f"  under {step.intent} ({step.lease})" if step.lease else ""
    why = f"  for {step.why!r}" if step.why else ""
    running = "  still running" if step.running else ""
    return printable(f"{when}  {step.sandbox}/{step.command}  {shlex.join(step.argv)[:200]}{under}{why}{running}")


def _line(change: KeptChange) -> str:
    file = change.after or change.before
    end = "/" if file and stat.S_ISDIR(file.mode) else ""
    source = f"{printable(change.moved_from)}{end} -> " if change.moved_from else ""
    return f"  {change.kind:9}{source}{printable(change.path)}{end}"


def _is_gits(change: KeptChange) -> bool:
    return "/.git/" in f"/{change.path}"


def _lines(step: Step, *, every: bool) -> Iterator[str]:
    """Source comes first. A folder of output is one line, unless paths were asked for."""
    yield _heading(step)
    named, groups = (step.changes, {}) if every else outputs.folded(step.changes)
    yield from map(_line, named)
    for name, some in groups.items():
        yield f"  {'in':9}{printable(name)} ({outputs.tally(some)})"
    if step.omitted:
        yield f"  and {step.omitted} more. Name a folder to see those in it."
    for path in step.skipped:
        yield f"  {'skipped':9}{printable(path)} (the history does not keep it)"


def _as_json(step: Step) -> Iterator[str]:
    common = {
        key: value for key, value in msgspec.to_builtins(step).items() if key not in ("changes", "omitted", "skipped")
    }
    skipped = [{"path": path, "kind": "skipped"} for path in step.skipped]
    for change in [*msgspec.to_builtins(step.changes), *skipped]:
        yield json.dumps({**change, **common})


def _changes(cage: Client, steps: list[Step], arguments: argparse.Namespace) -> None:
    for step in steps:
        if arguments.diff:
            shown = [change for change in step.changes if arguments.paths or not _is_gits(change)]
            shown.sort(key=lambda change: outputs.group_of(change.path) is not None)
            write_diff(f"# {_heading(step)}\n{cage.diff(msgspec.structs.replace(step, changes=shown))}", colour=True)
        else:
            lines = _as_json(step) if arguments.json else _lines(step, every=bool(arguments.paths))
            sys.stdout.buffer.writelines(line.encode() + b"\n" for line in lines)


def _left_alone(undone: Undone, verb: str) -> Iterator[str]:
    by_reason = collections.defaultdict(list)
    for refused in undone.left_alone:
        by_reason[refused.reason].append(refused.path)
    for reason, paths in sorted(by_reason.items(), key=lambda each: len(each[1])):
        yield from (f"{verb} {path} alone: {reason}" for path in paths[:_MOST_ALIKE])
        if len(paths) > _MOST_ALIKE:
            yield f"and {len(paths) - _MOST_ALIKE} more for that reason"


def _outcome(undone: Undone, arguments: argparse.Namespace) -> Iterator[str]:
    put, left, keeps = ("would put", "would leave", "would keep") if arguments.dry_run else ("put", "left", "keeps")
    yield from itertools.islice(_left_alone(undone, left), _MOST_NAMED)
    for path in undone.merged[:_MOST_NAMED]:
        yield f"{path} {keeps} what was changed later in other lines"
    for path in undone.skipped[:_MOST_NAMED]:
        yield f"{path} stays as it is: the history does not keep it"
    what = undone.undid[0] if len(undone.undid) == 1 else counted(len(undone.undid), "command")
    if undone.restored:
        yield f"{put} back {counted(len(undone.restored), 'path')} {'as changed by' if undone.redone else 'of'} {what}"
    elif not undone.left_alone and not undone.lacking:
        yield f"nothing is left to put back of {what}"
    if undone.lacking:
        more = f" and {counted(len(undone.lacking) - 1, 'command')} more" if len(undone.lacking) > 1 else ""
        yield f"the history no longer has {undone.lacking[0]}{more}. Those changes stay."
    if undone.left_alone:
        advice = " --force overwrites what was changed later." if undone.forcible else ""
        yield f"{left} {counted(len(undone.left_alone), 'path')} alone.{advice}"
    if undone.undo and not undone.redone:
        place = [] if arguments.workspace == "." else ["--workspace", arguments.workspace]
        place = ["--machine", arguments.machine] if arguments.machine else place
        daemon = ["--rules", arguments.rules] if arguments.rules else ["--embedded"] if arguments.embedded else []
        yield f"to take this undo back: {shlex.join(['intentcage', 'redo', *place, *daemon])}"


def _report(undone: Undone, arguments: argparse.Namespace) -> int:
    if arguments.dry_run:
        sys.stdout.buffer.writelines(printable(path).encode() + b"\n" for path in undone.restored)
        sys.stdout.flush()
    for line in _outcome(undone, arguments):
        say(line)
    return 1 if undone.left_alone or undone.lacking else 0


def _absolute(path: str) -> str:
    """A link on the way is followed, as the shell would. One at the end is meant itself."""
    folder, name = os.path.split(path.rstrip("/") or path)
    return path and (
        os.path.realpath(path) if name in ("", ".", "..") else os.path.join(os.path.realpath(folder), name)
    )


def _client(arguments: argparse.Namespace) -> Client:
    return Client.embedded(arguments.rules) if arguments.embedded else Client.found(arguments.rules)


def _redo(arguments: argparse.Namespace) -> int:
    with _client(arguments) as cage:
        undone = cage.redo(
            workspace=arguments.workspace, machine=arguments.machine, force=arguments.force, dry_run=arguments.dry_run
        )
    if not undone.undid:
        raise IntentcageError("nothing was redone: no undo has followed this workspace's last change")
    return _report(undone, arguments)


def run(arguments: argparse.Namespace) -> int:
    if arguments.subcommand == "redo":
        return _redo(arguments)
    since = (
        None if arguments.since is None else datetime.datetime.fromtimestamp(max(moment("since", arguments.since), 0))
    )
    selection = Selection(
        workspace=arguments.workspace,
        machine=arguments.machine,
        sandbox=arguments.sandbox,
        command=arguments.command,
        lease=arguments.lease,
        session=arguments.session,
        since=since,
    )
    start = "" if arguments.workspace == "." else arguments.workspace
    paths = [_absolute(path and os.path.join(start, path)) for path in arguments.paths] or None
    with _client(arguments) as cage:
        if arguments.machine is None and (arguments.sandbox or arguments.command or arguments.lease):
            arguments.machine = next((step.machine for step in cage.changes(None, **selection)), None)
        if arguments.machine:  # paths start at its workspace
            paths = arguments.paths or None
        if arguments.subcommand == "changes":
            if steps := cage.changes(paths, **selection):
                _changes(cage, steps, arguments)
                return 0
        elif (undone := cage.undo(paths, force=arguments.force, dry_run=arguments.dry_run, **selection)).undid:
            return _report(undone, arguments)
    narrowed = paths or any(getattr(arguments, name) is not None for name in _SELECTORS)
    nothing = "the history has no such change" if narrowed else "the history has no change of this workspace"
    if arguments.subcommand == "undo":
        raise IntentcageError(f"nothing was undone: {nothing}" + ("" if narrowed else " that is not undone"))
    say(nothing)
    return 0
