"""Gets a session's diffs from the history."""

import os
from typing import NamedTuple

from msgspec.structs import replace

from intentcage.cli.log.report.deeds import Deeds
from intentcage.cli.log.selection import Selection
from intentcage.client import Client, IntentcageError, Step
from intentcage.protocol.people import user_name
from intentcage.protocol.redaction import redacted
from intentcage.protocol.words import unescaped

MOST_FILES = 300
MOST_LINES = 20_000

_APPLY = "apply"


class Diffs(NamedTuple):
    shown: list[tuple[Step, list[str]]]
    notes: list[str]


def _steps(cage: Client, deeds: Deeds, uid: int | None) -> list[Step]:
    workspaces = {each.workspace for each in deeds.started.values()}
    if deeds.session.session and len(deeds.started) == len(deeds.entries):
        folders = [os.fsdecode(unescaped(each)) for each in workspaces]
        found = [cage.changes(workspace=each, session=deeds.session.session, uid=uid) for each in folders]
    else:
        found = [cage.changes(workspace="/", sandbox=each, uid=uid) for each in deeds.entries]
    ours = {x.id: x for some in found for x in some if x.sandbox in deeds.entries or x.command == _APPLY}
    return sorted(ours.values(), key=lambda x: x.time)


def _may_hold_a_secret(step: Step, deeds: Deeds) -> bool:
    """Unless its command had ended before its sandbox could read one."""
    if step.command == _APPLY:
        return any(each.stage and id in deeds.private_since for id, each in deeds.started.items())
    if step.sandbox not in deeds.started:
        return True
    ends = (x.time for x in deeds.entries[step.sandbox] if x.text("command") == step.command)
    return step.sandbox in deeds.private_since and max(ends, default=float("inf")) >= deeds.private_since[step.sandbox]


def _fetch(cage: Client, deeds: Deeds, wanted: Selection, uid: int | None) -> Diffs:
    diffs = Diffs([], [])
    files, room = MOST_FILES, MOST_LINES
    withheld = cut = False
    steps = [step for step in _steps(cage, deeds, uid) if wanted.is_in_time(step.time)]
    for step in steps:
        changes = [change for change in step.changes if "/.git/" not in f"/{change.path}/"]
        if changes and _may_hold_a_secret(step, deeds):
            withheld = True
        elif changes:
            chosen = changes[: files if room else 0]
            lines = cage.diff(replace(step, changes=chosen), uid=uid).splitlines() if chosen else []
            cut |= len(chosen) < len(changes) or len(lines) > room
            if lines := [redacted(line[:2000]) for line in lines[:room]]:
                diffs.shown.append((step, lines))
            files, room = files - len(chosen), room - len(lines)
    if not steps:
        diffs.notes.append("The history has no diffs of this session. They may have expired, or be another daemon's.")
    if withheld:
        diffs.notes.append("What a sandbox wrote once it could read a secret is left out of the diffs.")
    if cut:
        diffs.notes.append(f"The diffs end after {MOST_FILES} files or {MOST_LINES:,} lines.")
    return diffs


def fetch(deeds: Deeds, wanted: Selection) -> Diffs:
    uid = deeds.session.uid
    if os.geteuid() not in (0, uid):
        return Diffs([], [f"Only {user_name(uid)} and root can see the diffs, by making this report themselves."])
    try:
        with Client.found() as cage:
            return _fetch(cage, deeds, wanted, None if uid == os.geteuid() else uid)
    except IntentcageError as problem:
        return Diffs([], [f"There are no diffs: {problem}"])
