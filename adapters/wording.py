"""Tells a model how a command went, and what it can do about a denial or a refusal."""

import json
import os
from collections.abc import Callable

import msgspec

from intentcage.adapters.output import Secrets, clean, mark
from intentcage.client import Denial, Intent, IntentcageError, IntentRefused, Result
from intentcage.client.values import Lack
from intentcage.protocol.messages import TIMED_OUT, Cause
from intentcage.protocol.words import listed, printable

MOST_DENIALS = 8
LONGEST_NOTE = 800
NOT_RUN = 125

Advice = Callable[[Intent], str]
"""Says how this model asks for an intent."""


_GIVE_UP = "Do without it, or tell the user."


def by_comment(intent: Intent) -> str:
    return f"If the task needs it, try again with this first line: # intent: {intent}"


def not_possible(intent: Intent) -> str:
    return f"It needs the intent `{intent}`, which you cannot ask for. Do without it, or tell the user."


class FinishedCommand(msgspec.Struct, frozen=True):
    """A command's end. `stdout` and `stderr` are cleaned, redacted and capped, and `notes` are intentcage's lines."""

    exit_code: int
    stdout: str
    stderr: str
    notes: str
    result: Result | None
    """With the raw bytes, for the controller. None if the command was not run."""

    @property
    def timed_out(self) -> bool:
        return self.result is not None and self.result.timed_out

    def marked(self) -> str:
        """The output as untrusted, and then the notes."""
        streams = {"stdout": self.stdout, "stderr": self.stderr}
        return "\n".join(filter(None, [*(mark(text, name) for name, text in streams.items() if text), self.notes]))

    def __str__(self) -> str:
        return f"exit code {self.exit_code}\n{self.marked()}".rstrip()

    def exact(self, secrets: Secrets) -> tuple[str, str]:
        """Both streams for a program to parse: only secrets are replaced, and the notes follow standard error."""
        raw = (self.result.stdout, self.result.stderr) if self.result else (b"", b"")
        out, err = (secrets.redact(each.decode(errors="replace")) for each in raw)
        return out, "\n".join(filter(None, [err.removesuffix("\n"), self.notes])) + "\n" if self.notes else err


def note(text: str, secrets: Secrets) -> str:
    """One short line, since a command chooses the names in it."""
    line = clean(printable(secrets.redact(text)), LONGEST_NOTE, secrets)
    return "intentcage: " + line.replace("\n", " ")


def not_run(problem: IntentcageError, secrets: Secrets) -> FinishedCommand:
    outside = isinstance(problem, IntentRefused) and problem.rule == "mandate"
    advice = "Do without it, or tell the user." if outside else "Change the request, or tell the user."
    text = f"{str(problem).rstrip('.')}. Nothing was run. {advice}"
    return FinishedCommand(NOT_RUN, "", "", note(text, secrets), None)


def _denied(denial: Denial, workspace: str, advise: Advice) -> str:
    target = json.dumps(denial.target.removeprefix(os.path.join(workspace, "")), ensure_ascii=False)
    if denial.intent is None:
        remedy = "No intent allows it. Do without it, or tell the user."
    elif denial.needs_user:
        remedy = f"Only the user can allow `{denial.intent}`. Do without it, or tell the user."
    else:
        remedy = advise(denial.intent)
    if (instead := denial.instead) and (advice := advise(instead)) != not_possible(instead):
        how = f"the first line `# intent: {instead}`" if advice == by_comment(instead) else f"the intent `{instead}`"
        offer = f"For its names with made-up values, with which most programs start, use {how}."
        remedy = f"{remedy} {offer}" if remedy.endswith(".") else f"{offer} {remedy}"  # an intent ends its line
    return f"denied {denial.access} {target}: {denial.reason.rstrip('.')}. {remedy}"


def _remedy(lack: Lack, advise: Advice) -> str:
    first, *wider = lack.intents
    changing = "".join(f"To change it takes `{each}`. " for each in wider)
    return f"Only the user can allow `{first}`. {changing}{_GIVE_UP}" if lack.needs_user else changing + advise(first)


def unforeseen(by: str, paths: list[str], selectors: list[str]) -> list[str]:
    undo = "; ".join(f"intentcage undo {each}" for each in selectors)
    return [
        f"it also changed what {by} does not name: {listed(paths, MOST_DENIALS)}.",
        f"if that was not meant, the user can undo it: {undo}",
    ]


def notes(result: Result, workspace: str, advise: Advice, secrets: Secrets) -> str:
    told = [denial for denial in result.denials if not denial.minor]
    distinct: dict[str, Denial] = {}
    for denial in told:
        distinct.setdefault(str(denial.intent or denial.hint), denial)
    lines = [_denied(denial, workspace, advise) for denial in list(distinct.values())[:MOST_DENIALS]]
    if len(distinct) > MOST_DENIALS:
        lines.append(f"and {len(distinct) - MOST_DENIALS + result.denials_omitted} more denials.")
    lines += [
        f"the lease for {end.intent} reached its deadline while the command ran."
        for end in result.lease_ends
        if end.cause is Cause.DEADLINE and (end.holders or told or result.exit_code == TIMED_OUT)
    ]
    if result.unforeseen:
        lines += unforeseen("the command line", result.unforeseen, [f"--command {result.selector}"])
    lines += [f"installed {path}, which Python runs at every start." for path in result.startup_files[:MOST_DENIALS]]
    remedies = {lack.note: _remedy(lack, advise) for lack in result.lacks}
    lines += [f"{each.partition('. ')[0]}. {remedies.get(each, _GIVE_UP)}" for each in result.notes]
    if result.timed_out:
        lines.append("the command ran out of time and was ended.")
    elif result.killed:
        lines.append(f"the command was killed: {result.killed}.")
    return "\n".join(note(line, secrets) for line in lines)
