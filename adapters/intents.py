"""Which intents a step gets where the framework has no field for them: fixed ones, a callback's, or inferred ones."""

import copy
import itertools
import re
from collections.abc import Callable, Iterable, Sequence

import msgspec

from intentcage.adapters.infer import infer
from intentcage.client import Intent, IntentcageError
from intentcage.client.values import literal, named_in
from intentcage.protocol.oversight import IntentRule, RulesInForce

_ASKING = re.compile(r"#\s*intent:(.*)")


class BadRequest(IntentcageError):
    """What the model sent cannot be used. The message is for the model."""


class Step(msgspec.Struct, frozen=True):
    """What a callback is told. It has either a `command` or the real path of a `file` that is to be changed."""

    proposed: list[Intent]
    """What it would get by default."""
    command: str | Sequence[str] | None = None
    file: str | None = None
    cwd: str | None = None


Intents = Iterable[Intent | str] | Callable[[Step], Iterable[Intent | str]] | None


def parsed(intents: Iterable[Intent | str]) -> list[Intent]:
    listed = [intents] if isinstance(intents, Intent | str) else intents
    return [Intent.parse(intent) if isinstance(intent, str) else intent for intent in listed]


def asked_in(command: str | Sequence[str]) -> list[str]:
    """`# intent: edit paths=a.txt` among the comments that open a script. Further down it may be a file's text."""
    if not isinstance(command, str):
        command = command[command.index("-c") + 1] if "-c" in command[:-1] else ""
    opening = itertools.takewhile(lambda line: line[:1] in "#", map(str.strip, command.split("\n")))
    return [match[1] for match in map(_ASKING.match, opening) if match]


def _block_in(command: str | Sequence[str]) -> str:
    return "\n".join(["<intents>", *asked, "</intents>"]) if (asked := asked_in(command)) else ""


def _plainly_covers(pattern: str, path: str) -> bool:
    """Only the daemon matches patterns. This knows the forms `**`, `src/**` and `src`."""
    folder = pattern.removesuffix("/**").rstrip("/")
    return pattern in ("**", ".") or (bool(folder) and f"{literal(path)}/".startswith(f"{folder}/"))


class Chooser:
    def __init__(self, intents: Intents, rules: Callable[[], RulesInForce]) -> None:
        self._rules = rules
        self._callback = intents if callable(intents) else None
        self.fixed = None if intents is None or callable(intents) else parsed(intents)

    def for_command(
        self,
        command: str | Sequence[str],
        workspace: str,
        cwd: str | None = None,
        declared: list[Intent] | None = None,
        why: str | None = None,
    ) -> list[Intent]:
        """`declared` and `why` are the model's."""
        if self.fixed is not None:
            return self.fixed
        if (proposed := declared) is None:
            rules = self._rules()
            reasoning = f"{_block_in(command)}\n{why or ''}"
            try:
                proposed = infer(command, rules=rules, workspace=workspace, cwd=cwd, reasoning=reasoning)
            except IntentcageError as problem:
                raise BadRequest(str(problem)) from None
        if any("fd" in intent.params for intent in proposed):
            # The number would name one of the controller's own descriptors.
            raise BadRequest("only the controller can hand over a descriptor")
        return self._settle(Step(proposed, command=command, cwd=cwd))

    def for_file(self, file: str, folders: Sequence[str], why: str) -> list[Intent]:
        """A lease on just that file, and never more than fixed intents give. The private /tmp needs none."""
        path = named_in(file, folders) or ""
        inside = bool(path)
        if self.fixed is None:
            return self._settle(Step([Intent("edit", paths=literal(path), why=why)] if inside else [], file=file))
        for intent in self.fixed if inside else ():
            if intent.name == "edit" and any(_plainly_covers(each, path) for each in intent.params.get("paths", ())):
                return [Intent("edit", why=intent.why or why, **{**intent.params, "paths": [literal(path)]})]
        return self.fixed

    def askable(self) -> list[IntentRule]:
        """What a comment can ask for. Inference drops every intent that reads a secret."""
        if self.fixed is not None:
            return []
        return [rule for rule in self._rules().intents if rule.inferable]

    def _settle(self, step: Step) -> list[Intent]:
        """A callback that changes the intents has declared them, so the command gets nothing on use."""
        if self._callback is None:
            return step.proposed
        proposed = copy.deepcopy(step.proposed)
        answer = self._callback(step)
        return step.proposed if answer is step.proposed and answer == proposed else parsed(answer)
